"""The table of rules, and the conditions and helpers that its families share."""

import numpy as np

from outjax.ir import CONSTANT, Node, Op
from outjax.ir.sizes import is_symbolic
from outjax.ir.types import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, SIGNED, U8, UNSIGNED
from outjax.passes.legalise import guards
from outjax.passes.legalise.support import Condition, Support, dtypes, max_rank
from outjax.targets.tflite.delegation import MOST_AXES
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.writer import Operand, Writer

RULES = Support("TFLite")
RULES.guards += [guards.NAN_IN_POOLS, guards.LONG_SUMS]

STORED = (BOOL, *SIGNED, *UNSIGNED, F16, BF16, F32, F64)
COPIED = (BOOL, I8, I16, I32, I64, U8, F16, F32)  # what every kernel that moves data has

# With more axes, floats leave XNNPACK for built-in kernels that clamp infinities.
few_axes = max_rank(MOST_AXES)
floats = dtypes(F32) & few_axes
numbers = dtypes(F32, I32, I64) & few_axes

_WORTH_FILLING = 16


def emit_as(builtins: dict[Op, str], when: Condition) -> None:
    """Each op is one builtin without options."""

    @RULES.emits(*builtins, when=when)
    def _emit_builtins(out: Writer, node: Node) -> Tensor:
        return out.builtin(builtins[node.op], node.inputs, node.type)


def is_number(node: Node) -> bool:
    """Whether the node is a constant with one element."""
    return node.op is CONSTANT and node.size == 1


def is_positive_zero(value: np.ndarray) -> bool:
    return not any(value.tobytes())


def is_for_cpu(out: Writer) -> bool:
    """Whether to spend memory and operators on the speed of LiteRT's CPU kernels."""
    return out.support is RULES


def at_full_size(out: Writer, x: Node | np.generic, result: Node) -> Operand:
    """For kernels that are vectorised only between equal shapes: a scalar, filled out."""
    is_large = is_symbolic(result.size) or result.size >= _WORTH_FILLING
    if x.size == 1 and is_large and x.dtype in (F32, I32, I64) and is_for_cpu(out):
        return out.filled(result.shape, x)
    return x
