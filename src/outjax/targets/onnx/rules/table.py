"""The tables that ONNX rules are entered in, and the dtypes that kernels tend to take."""

from collections import defaultdict

from outjax.ir.types import BF16, BOOL, F16, F32, F64, I8, I32, I64, SIGNED, U8, UNSIGNED
from outjax.passes.legalise import guards
from outjax.passes.legalise.support import Support, dtypes

RULES = Support("ONNX")
RULES.guards += [
    *(guards.PRECISE_SIGMOID, guards.BOUNDED_TANH, guards.INFINITY_IN_POOLS, guards.NAN_IN_POOLS),
    *(guards.ROUNDED_HALVES, guards.LONG_SUMS),
]
SINCE_OPSET: dict[int, Support] = defaultdict(lambda: Support("ONNX"))

OPSETS = range(13, 27)
BITCAST_OPSET = 26

SINGLE = (F16, F32)
FLOATS = (*SINGLE, F64)
INTEGERS = (*SIGNED, *UNSIGNED)
STORABLE = (BOOL, *INTEGERS, *FLOATS, BF16)

is_single = dtypes(*SINGLE)
is_float = dtypes(*FLOATS)
is_number = dtypes(*INTEGERS, *FLOATS)
is_orderable = dtypes(I8, U8, I32, I64, *FLOATS)
is_storable = dtypes(*STORABLE)
