"""Operator versions: the oldest kernel that has every feature an operator uses.

Runtimes refuse a version that they do not know, and delegates one newer than they implement.
"""

from outjax.ir.types import BF16, BOOL, F16, F64, I8, I16, I32, I64, U16, U32
from outjax.targets.tflite.model import Operator

_LOWEST = {"BROADCAST_TO": 2}

# The version that brought a dtype, among operands or results.
_BY_DTYPE = {
    "ABS": {I32: 5},
    "ADD": {I64: 4},
    "ARG_MAX": {BOOL: 3},
    "BROADCAST_TO": {I8: 3, I16: 3},
    "CAST": {U32: 2, I8: 3, U16: 4, F16: 5, F64: 5, BF16: 7},
    "CONCATENATION": {I8: 2, I16: 3, U32: 4, F16: 6},
    "DEQUANTIZE": {F16: 3},
    "DYNAMIC_UPDATE_SLICE": {F16: 3, I16: 4},
    "FILL": {BOOL: 2, I8: 3, I16: 3, F16: 4},
    "GATHER": {I8: 2, BOOL: 3, I16: 4},
    "GATHER_ND": {I16: 3, BOOL: 5},
    "MUL": {I64: 5, U32: 7},
    "PAD": {I8: 2, I16: 3, BOOL: 5},
    "PADV2": {I8: 2, I16: 3, BOOL: 5},
    "REVERSE_V2": {BOOL: 2, I8: 3},
    "SELECT_V2": {U32: 2},
    "SIGN": {I32: 2},
    "SLICE": {I8: 2, I16: 4, U32: 6, F16: 8},
    "STRIDED_SLICE": {I8: 2, BOOL: 3, U32: 7},
    "SUB": {I64: 4},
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


def _by_feature(operator: Operator) -> int:
    options, operands = operator.options, operator.operands
    match operator.name:
        case "CONV_2D" if operands[0].shape[3] != operands[1].shape[3]:
            return 6  # groups
        case "DEPTHWISE_CONV_2D" if options["dilation_h_factor"] * options["dilation_w_factor"] > 1:
            return 2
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
