"""Operator versions: the oldest kernel that has every feature an operator uses.

Runtimes refuse a version that they do not know, and delegates one newer than they implement.
"""

from collections.abc import Sequence

from outjax.ir.types import BF16, BOOL, F16, F64, I4, I8, I16, I32, I64, U16, U32
from outjax.targets.tflite.delegation import listing
from outjax.targets.tflite.model import Operator

_LOWEST = {"BROADCAST_TO": 2}

_INT8_SINCE_2 = (
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "BATCH_MATMUL", "MAXIMUM", "MINIMUM", "MEAN", "SUM"),
    *("REDUCE_MAX", "GELU", "LOGISTIC", "LOG_SOFTMAX", "RELU", "RELU6", "SOFTMAX", "TANH"),
)

# The version that brought a dtype, among operands or results.
_BY_DTYPE = {
    **{name: {I8: 2} for name in _INT8_SINCE_2},
    **{name: {I8: 3} for name in ("CONV_2D", "DEPTHWISE_CONV_2D")},
    "EMBEDDING_LOOKUP": {I4: 4},
    "FULLY_CONNECTED": {I8: 4},
    "ABS": {I32: 5},
    "ADD": {I8: 2, I64: 4},
    "ARG_MAX": {BOOL: 3},
    "BROADCAST_TO": {I8: 3, I16: 3},
    "CAST": {U32: 2, I8: 3, U16: 4, F16: 5, F64: 5, BF16: 7},
    "CONCATENATION": {I8: 2, I16: 3, U32: 4, F16: 6},
    "DEQUANTIZE": {I8: 2, F16: 3, I4: 6},
    "DYNAMIC_UPDATE_SLICE": {F16: 3, I16: 4},
    "FILL": {BOOL: 2, I8: 3, I16: 3, F16: 4},
    "GATHER": {I8: 2, BOOL: 3, I16: 4},
    "GATHER_ND": {I16: 3, BOOL: 5},
    "MUL": {I8: 3, I64: 5, U32: 7},
    "PAD": {I8: 2, I16: 3, BOOL: 5},
    "PADV2": {I8: 2, I16: 3, BOOL: 5},
    "REVERSE_V2": {BOOL: 2, I8: 3},
    "SELECT_V2": {U32: 2},
    "SIGN": {I32: 2},
    "SLICE": {I8: 2, I16: 4, U32: 6, F16: 8},
    "STRIDED_SLICE": {I8: 2, BOOL: 3, U32: 7},
    "SUB": {I8: 2, I64: 4},
    "TRANSPOSE": {I8: 2, BOOL: 3, I16: 5, F16: 9},
}

# The version that brought more than four axes.
_BY_RANK = {
    "DIV": 2,
    "MAXIMUM": 3,
    "MINIMUM": 3,
    "PAD": 4,
    "PADV2": 4,
    "SLICE": 5,
    "STRIDED_SLICE": 4,
    "SUB": 3,
    "TRANSPOSE": 4,
}

# The first release of LiteRT that runs each version which tflite-runtime 2.14 lacks.
_FIRST_RELEASE = {
    ("CAST", 7): "1.2",
    ("FULLY_CONNECTED", 12): "1.0",
    ("STABLEHLO_COMPOSITE", 1): "1.0",
}


def _by_feature(operator: Operator) -> int:
    options, operands = operator.options, operator.operands
    match operator.name:
        case "CONV_2D" if operands[0].shape[3] != operands[1].shape[3]:
            return 6  # groups
        case "DEPTHWISE_CONV_2D" if options["dilation_h_factor"] * options["dilation_w_factor"] > 1:
            return 2
        case "DEQUANTIZE" if operands[0].scaling and operands[0].scaling.scales.array.size > 1:
            return 5
        case "FULLY_CONNECTED" if options.get("asymmetric_quantize_inputs"):
            return 12  # float inputs, and weights with a scale for each channel
        case "FULLY_CONNECTED" if options["keep_num_dims"]:
            return 5
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR":
            return 3  # half-pixel centres
        case "TRANSPOSE" if len(operands[0].shape) > 5:
            return 6
        case "TRANSPOSE_CONV":
            return 4 if "fused_activation_function" in options else 3  # 3 brought the bias
    return 1


def version_of(operator: Operator) -> int:
    name = operator.name
    version = max(_LOWEST.get(name, 1), _by_feature(operator))
    if by_dtype := _BY_DTYPE.get(name):
        tensors = (*operator.operands, *operator.outputs)
        version = max(version, *(by_dtype.get(tensor.dtype, 1) for tensor in tensors))
    if name in _BY_RANK and len(operator.outputs[0].shape) > 4:
        version = max(version, _BY_RANK[name])
    return version


def _first_release(operator: Operator) -> str | None:
    if any(x.dtype == I4 for x in operator.operands):
        return "2.4"
    return _FIRST_RELEASE.get((operator.name, version_of(operator)))


def runtime_notes(operators: Sequence[Operator]) -> list[str]:
    """What keeps a file from tflite-runtime 2.14."""
    newer = {x: release for x in operators if (release := _first_release(x))}
    if not newer:
        return []
    release = max(newer.values())
    causes = listing(x for x in newer if newer[x] == release)
    note = f"The file needs LiteRT {release} or later, for {causes}."
    return [note + " Earlier ones may load 4-bit weights and misread them." * (release == "2.4")]
