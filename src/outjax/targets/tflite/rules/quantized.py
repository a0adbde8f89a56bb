"""Quantised ops, by LiteRT's specification of 8-bit quantisation.

The other rules write float builtins. A `quantize` then writes those before it again on integers,
as far back as the `dequantize`s, and the float ones are dropped if nothing else reads them.
"""

import numpy as np

from outjax import ops
from outjax.ir import Data, Node, Type
from outjax.ir.types import F32, I4, I8, I32
from outjax.passes.legalise.support import dtypes, requires
from outjax.passes.matching import splat
from outjax.passes.pipeline import Arithmetic
from outjax.passes.weights import Quantized
from outjax.targets.tflite.model import Operator, Scaling, Tensor
from outjax.targets.tflite.rules.codes import by_channel, decoded, in_blocks
from outjax.targets.tflite.rules.table import RULES, floats
from outjax.targets.tflite.rules.weights import add_remaining_bias, constant_bias
from outjax.targets.tflite.writer import Writer

ARITHMETIC = Arithmetic(
    integer_kernels=frozenset(
        [
            *(ops.linear, ops.conv, ops.conv_transpose, ops.matmul),
            *(ops.add, ops.sub, ops.mul, ops.maximum, ops.minimum),
            *(ops.relu, ops.relu6, ops.leaky_relu, ops.hard_swish, ops.elu, ops.gelu),
            *(ops.sigmoid, ops.tanh, ops.softmax, ops.log_softmax),
            *(ops.mean, ops.reduce_sum, ops.reduce_max, ops.max_pool, ops.avg_pool, ops.resize),
            *(ops.concat, ops.pad, ops.reshape, ops.strided_slice, ops.transpose),
        ]
    )
)

# They only move or pick values, so all their tensors share a scale and a zero point.
_KEEP_SCALING = {
    *("RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "PAD", "PADV2", "CONCATENATION"),
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "REDUCE_MAX", "MAXIMUM", "MINIMUM"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}
# Where the input and the bias are among the operands. The weights are the second.
_WEIGHTED = {
    **dict.fromkeys(("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"), (0, 2)),
    "TRANSPOSE_CONV": (2, 3),
}
_COMPUTE = {
    *("ADD", "SUB", "MUL", "SQUARE", "BATCH_MATMUL", "MEAN", "SUM", "SOFTMAX", "LOG_SOFTMAX"),
    *("RELU", "RELU6", "LEAKY_RELU", "HARD_SWISH", "ELU", "GELU", "LOGISTIC", "TANH"),
}
# The kernels of these give their results on one grid only.
_FIXED = {
    **dict.fromkeys(("SOFTMAX", "LOGISTIC"), Scaling.of(1 / 256, -128)),
    "TANH": Scaling.of(1 / 128, 0),
    "LOG_SOFTMAX": Scaling.of(1 / 16, 127),
}


def _scaling(node: Node) -> Scaling:
    return Scaling.of(node.inputs[1].array, node.inputs[2].array)


def _constant(values: np.ndarray, scaling: Scaling) -> Tensor:
    steps = np.rint(values / scaling.scales.array) + scaling.zero_point
    codes = np.asarray(steps.clip(-128, 127), I8)
    return Tensor(Type.of(codes), Data(codes), scaling=scaling)


def _rescaled(out: Writer, x: Tensor, dtype: np.dtype, scaling: Scaling) -> Tensor:
    if (x.dtype, x.scaling) == (dtype, scaling):
        return x
    return out.builtin("QUANTIZE", [x], x.type.with_dtype(dtype), scaling=scaling)


def _again(out: Writer, operator: Operator, inputs: list, scaling: Scaling | None) -> Tensor | None:
    if any(new is None and old for new, old in zip(inputs, operator.inputs)) or scaling is None:
        return None
    name, result = operator.name, operator.outputs[0].type.with_dtype(I8)
    name, inputs = ("MUL", inputs * 2) if name == "SQUARE" else (name, inputs)
    out.source = operator.source
    return out.builtin(name, inputs, result, scaling=scaling, **operator.options)


def _is_border(operator: Operator) -> bool:
    """An addition that puts minus infinity round a max pool's input."""
    border = operator.operands[-1].data if operator.name == "ADD" else None
    return bool(border and np.isin(border.array, (0, -np.inf)).all())


def _moved(out: Writer, operator: Operator, wanted: Scaling | None) -> Tensor | None:
    variables = [x for x in operator.operands if x.dtype == F32 and not x.data]
    found = {x: _integers(out, x, None) or _integers(out, x, wanted) for x in variables}
    if not (own := [x.scaling for x in found.values() if x]) or len(own) < len(found):
        return None
    if (scaling := own[0] if len(set(own)) == 1 else wanted) is None:
        return None

    def operand(x: Tensor) -> Tensor:
        if x.dtype != F32:
            return x
        if x.data and _is_border(operator):
            return _constant(x.data.array, Scaling.of(scaling.scales.array * 4, 0))
        return (
            _rescaled(out, found[x] or x, I8, scaling)
            if not x.data
            else _constant(x.data.array, scaling)
        )

    return _again(out, operator, [*map(operand, operator.operands)], scaling)


def _weighted(out: Writer, operator: Operator, wanted: Scaling | None) -> Tensor | None:
    inputs, (first, last) = list(operator.inputs), _WEIGHTED[operator.name]
    x, decoding = _integers(out, operator.operands[first], None), operator.operands[1].producer
    weights = decoding.operands[0] if decoding and decoding.name == "DEQUANTIZE" else None
    if not (x and x.scaling and weights and weights.scaling and weights.data):
        return None
    if weights.scaling.zero_point:  # which the kernels would take for 0
        return None
    inputs[first], inputs[1] = x, weights
    if (bias := inputs[last]) and bias.data:
        scales = weights.scaling.scales.array * x.scaling.scales.array
        codes = np.rint(bias.data.array / scales).astype(I32)
        inputs[last] = Tensor(Type.of(codes), Data(codes), scaling=Scaling.of(scales, 0))
    return _again(out, operator, inputs, wanted)


def _integers(out: Writer, x: Tensor, wanted: Scaling | None) -> Tensor | None:
    """The float tensor in int8, if its operators have kernels. One that computes needs `wanted`."""
    if x.dtype != F32 or (operator := x.producer) is None:
        return None if x.dtype == F32 else x
    if operator.name == "DEQUANTIZE":
        [codes] = operator.operands
        if not codes.scaling or codes.scaling.scales.array.size > 1 or codes.dtype == I4:
            return None
        if codes.dtype == I8:
            return codes
        shifted = Scaling.of(codes.scaling.scales.array, codes.scaling.zero_point - 128)
        return _rescaled(out, codes, I8, shifted)
    if operator.name in _KEEP_SCALING or _is_border(operator):
        return _moved(out, operator, wanted)
    if wanted and operator.name in _WEIGHTED:
        return _weighted(out, operator, wanted)
    if wanted and operator.name in _COMPUTE and _FIXED.get(operator.name, wanted) == wanted:
        return _again(out, operator, [_integers(out, y, None) for y in operator.operands], wanted)
    return None


@RULES.emits(ops.quantize, when=dtypes(F32))
def _emit_quantize(out: Writer, node: Node) -> Tensor:
    x, scaling = out.tensor(node.inputs[0]), _scaling(node)
    signed = Scaling.of(scaling.scales.array, scaling.zero_point - 128 * (node.dtype != I8))
    return _rescaled(out, _integers(out, x, signed) or x, node.dtype, scaling)


def _has_scaling(node: Node) -> bool:
    return node.attrs["fused"] and not Quantized.of(node)


@RULES.emits(ops.dequantize, when=requires("a quantised activation", _has_scaling))
def _emit_dequantize(out: Writer, node: Node) -> Tensor:
    x, scaling = out.tensor(node.inputs[0]), _scaling(node)
    if x.scaling == scaling:
        return out.builtin("DEQUANTIZE", [x], node.type)
    # The builtin takes its scale from its operand, and a loaded model's integers may have none.
    steps = out.elementwise("SUB", out.builtin("CAST", [x], node.type), scaling.zero_point)
    return out.elementwise("MUL", steps, scaling.scales.array.item())


@RULES.emits(ops.dequantize, when=requires("constant weights", Quantized.of))
def _emit_weights(out: Writer, node: Node) -> Tensor:
    weights = Quantized.of(node)
    assert weights
    return decoded(out, weights)


def _matrix(node: Node) -> Tensor | None:
    """`[out, in]`, as the kernels take it."""
    if (weights := Quantized.of(node)) is None or not weights.is_symmetric:
        return None
    weights = weights.T if node.op is ops.quantized_linear else weights
    return by_channel(weights, 0) or in_blocks(weights)


@RULES.emits(ops.quantized_linear, when=floats & requires("scales that it takes", _matrix))
def _emit_quantized_linear(out: Writer, node: Node) -> Tensor:
    x, bias = node.inputs[0], node.inputs[4]
    added = None if splat(bias) == 0 else constant_bias(bias, node.shape[-1])
    options = {"keep_num_dims": node.rank > 2, "asymmetric_quantize_inputs": True}
    y = out.builtin("FULLY_CONNECTED", [x, _matrix(node), added], node.type, **options)
    return add_remaining_bias(out, y, bias)


_in_four_bits = requires("4 bits", lambda node: (table := _matrix(node)) and table.dtype == I4)


@RULES.emits(ops.quantized_lookup, when=_in_four_bits)
def _emit_quantized_lookup(out: Writer, node: Node) -> Tensor:
    indices = node.inputs[0]
    rows = node.type.with_shape((indices.size, node.shape[-1]))
    operands = [out.reshape(indices, (indices.size,)), _matrix(node)]
    return out.reshape(out.builtin("EMBEDDING_LOOKUP", operands, rows), node.shape)
