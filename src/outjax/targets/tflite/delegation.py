"""Which operators LiteRT's XNNPACK delegate leaves to the slower built-in kernels.

LiteRT tells this only for a file's first subgraph, and only after packing every weight, so its
rules are restated here. A test compares the two.
"""

from collections import defaultdict
from collections.abc import Iterable

from outjax.errors import Source
from outjax.ir.types import F16, F32
from outjax.targets.tflite.model import Operator

MOST_AXES = 6
MOST_JOINED = 5
_MOST_LINES = 3

# For each builtin that XNNPACK has, the operands that must be constant.
_CONSTANT_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"), ()),
    **dict.fromkeys(("ABS", "CEIL", "FLOOR", "ROUND", "SQUARE", "SQRT", "RSQRT"), ()),
    **dict.fromkeys(("EXP", "LOG", "SIN", "COS", "TANH", "LOGISTIC", "SOFTMAX"), ()),
    **dict.fromkeys(("RELU", "RELU6", "LEAKY_RELU", "ELU", "GELU", "HARD_SWISH"), ()),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "BATCH_MATMUL", "CONCATENATION"), ()),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), (1,)),
    **dict.fromkeys(("RESHAPE", "TRANSPOSE", "PAD", "RESIZE_BILINEAR"), (1,)),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "SLICE"), (1, 2)),
    "DEQUANTIZE": (0,),
    "FULLY_CONNECTED": (1,),
    "STRIDED_SLICE": (1, 2, 3),
    "TRANSPOSE_CONV": (0, 1, 3),
}
_ON_INTEGERS = {
    *("ADD", "SUB", "MUL", "MEAN", "ELU", "LEAKY_RELU", "LOGISTIC", "TANH", "QUANTIZE"),
    *("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"),
    *("CONCATENATION", "PAD", "RESHAPE", "SLICE", "STRIDED_SLICE", "TRANSPOSE"),
    *("DEQUANTIZE", "MAX_POOL_2D", "RESIZE_BILINEAR"),
}


def is_delegated(operator: Operator) -> bool:
    constants, operands = _CONSTANT_OPERANDS.get(operator.name), operator.operands
    if any(x.scaling and not x.data for x in (*operands, *operator.outputs)):
        constants = (constants or ()) if operator.name in _ON_INTEGERS else None
        constants = () if operator.name == "DEQUANTIZE" else constants
    elif constants is None or operator.outputs[0].dtype not in (F16, F32):
        return False
    if constants is None:
        return False
    if any(len(x.shape) > MOST_AXES or 0 in x.shape for x in (*operands, *operator.outputs)):
        return False
    if operator.name == "STRIDED_SLICE" and (strides := operands[3].data):
        return bool((strides.array == 1).all()) and all(x.data for x in operands[1:])
    return len(operands) <= MOST_JOINED and all(
        x.is_constant for n, x in enumerate(operands) if n in constants
    )


def listing(operators: Iterable[Operator]) -> str:
    sources: dict[str, list[Source | None]] = defaultdict(list)
    for operator in operators:
        sources[operator.name].append(operator.source)
    entries = []
    for name, found in sorted(sources.items(), key=lambda entry: -len(entry[1])):
        lines = list(dict.fromkeys(str(source) for source in found if source))
        shown = ", ".join([*lines[:_MOST_LINES], *["..."] * (len(lines) > _MOST_LINES)])
        entries.append(f"{len(found)} {name}" + (f" ({shown})" if shown else ""))
    return "; ".join(entries)


def delegation_notes(operators: list[Operator]) -> list[str]:
    left = [operator for operator in operators if not is_delegated(operator)]
    if not left:
        return ["XNNPACK takes the whole graph."]
    return [f"XNNPACK does not take {len(left)} of {len(operators)} operators: {listing(left)}."]
