"""Quantised ops, in standard operators and in the forms that ONNX Runtime runs fastest.

It joins a DequantizeLinear to an integer kernel beside it, but runs any other on every call. So
other weights are decoded by Cast and Mul, which it folds once, when it loads the file.
"""

import functools
from collections import Counter

import numpy as np

from outjax import ops
from outjax.ir import Data, Graph, Node
from outjax.ir.types import F16, F32, I4, I8, I32, U8
from outjax.passes.legalise.support import Condition, dtypes, requires
from outjax.passes.matching import splat
from outjax.passes.pipeline import Arithmetic
from outjax.passes.weights import Quantized, packed
from outjax.targets.onnx.rules.table import RULES, SINCE_OPSET
from outjax.targets.onnx.writer import Writer

ARITHMETIC = Arithmetic(
    computes_in_half=True,
    integer_kernels=frozenset(
        [
            *(ops.linear, ops.conv, ops.matmul, ops.add, ops.mul, ops.mean),
            *(ops.relu, ops.relu6, ops.leaky_relu, ops.sigmoid, ops.softmax),
            *(ops.max_pool, ops.avg_pool, ops.resize),
            *(ops.concat, ops.pad, ops.reshape, ops.strided_slice, ops.transpose),
        ]
    ),
    activations=U8,
    # On x86 without VNNI, the kernels add each two neighbouring products in 16 bits.
    largest_pair=128,
)
_KERNEL_BLOCKS = (16, 32, 64, 128, 256)


def _weights(node: Node) -> Quantized:
    weights = Quantized.of(node)
    assert weights
    return weights


def _of_weights(what: str, holds: object) -> Condition:
    return requires(what, lambda node: (found := Quantized.of(node)) and holds(found))  # type: ignore[operator]


@RULES.emits(ops.quantize, when=dtypes(F32))
def _emit_quantize(out: Writer, node: Node) -> str:
    return out("QuantizeLinear", *node.inputs)


@RULES.emits(ops.dequantize, when=requires("a kernel to join", lambda node: node.attrs["fused"]))
def emit_dequantize_linear(out: Writer, node: Node) -> str:
    if (weights := Quantized.of(node)) is None:
        return out("DequantizeLinear", *node.inputs)
    shape = (-1,) if weights.scales.size > 1 else ()
    zero_points = np.broadcast_to(weights.zero_points, weights.scales.shape)
    operands = weights.codes, weights.scales.reshape(shape), zero_points.reshape(shape)
    axis = int(np.argmax(weights.scales.shape)) if shape else 0
    return out("DequantizeLinear", *map(out.constant, operands), axis=axis)


def _scales(out: Writer, scales: np.ndarray) -> str:
    """Stored in float16 if they are many, and it holds them exactly."""
    with np.errstate(over="ignore"):
        halves = scales.astype(F16)
    is_halved = scales.dtype != F16 and min(scales.shape) > 1 and (halves == scales).all()
    return out.cast(out.constant(halves), scales.dtype) if is_halved else out.constant(scales)


def _unpacked(out: Writer, codes: np.ndarray) -> str:
    """Floats from half bytes, by operators that every opset has."""
    pairs = out.cast(out.constant(packed(codes + I8.type(8))[:, None]), F32)
    sixteen, eight = (out.constant(n, F32) for n in (16, 8))
    high = out("Floor", out("Div", pairs, sixteen))
    both = out("Concat", out("Sub", pairs, out("Mul", high, sixteen)), high, axis=1)
    return out("Sub", both, eight)


@RULES.emits(ops.dequantize, when=_of_weights("constant weights", bool))
def _emit_decoded_weights(out: Writer, node: Node) -> str:
    weights = _weights(node).with_block_axes()
    if weights.bits == 4 and node.size % 2 == 0:
        y = out("Reshape", _unpacked(out, weights.codes), out.ints(weights.shape))
    else:
        y = out.cast(out.constant(weights.codes), F32)
    if weights.zero_points.any():
        y = out("Sub", y, out.cast(out.constant(weights.zero_points), F32))
    y = out("Mul", y, out.constant(weights.scales, F32))
    y = y if weights.shape == node.shape else out("Reshape", y, out.ints(node.shape))
    return y if node.dtype == F32 else out.cast(y, node.dtype)


@functools.lru_cache(maxsize=1)
def _readers_of_codes(graph: Graph) -> Counter[Data]:
    """Counts the products outside loops once, and all other readers twice."""
    counts = Counter[Data]()
    own = set(graph.nodes)
    for node in graph.walk():
        if weights := Quantized.of(node):
            counts[Data(weights.codes)] += 1 + (
                node not in own or node.op is not ops.quantized_linear
            )
    return counts


def _matrix(out: Writer, node: Node, parameters: list[str], **attrs: int) -> str:
    """The runtime joins this to a product only if nothing else reads its constants, and they lie
    in the same graph. A slice that keeps everything is folded into such a copy."""
    weights = _weights(node)
    is_packed = "block_size" in attrs and weights.bits == 4
    operands = [out.constant(weights.codes, I4 if is_packed else None), *parameters]
    if _readers_of_codes(out.outermost)[Data(weights.codes)] > 1 or _has_equal_scales(out, node):
        bounds = out.ints([0]), out.ints([max(weights.shape) + next(out.shared.numbers)])

        def copied(x: str, is_int4: bool) -> str:
            whole = out("Slice", out.cast(x, I8) if is_int4 else x, *bounds)
            return out.cast(whole, I4) if is_int4 else whole

        operands = [copied(x, is_packed and n != 1) for n, x in enumerate(operands)]
    return out("DequantizeLinear", *operands, **attrs)


def _has_equal_scales(out: Writer, node: Node) -> bool:
    others = (x for x in out.graph.nodes if x.op is node.op and x is not node)
    return any(x.inputs[2] is node.inputs[2] for x in others)


def _product(out: Writer, node: Node, matrix: str) -> str:
    y, bias = out("MatMul", node.inputs[0], matrix), node.inputs[4]
    return y if splat(bias) == 0 else out("Add", y, out.filled(bias, node.shape[-1:]))


def _emit_by_channel(out: Writer, node: Node) -> str:
    scales = np.broadcast_to(_weights(node).scales[0], node.shape[-1:])
    return _product(out, node, _matrix(out, node, [out.constant(scales)], axis=1))


def _is_by_channel(weights: Quantized) -> bool:
    return weights.is_symmetric and weights.has_channels_along(1)


_by_channel = _of_weights("a scale for each channel", _is_by_channel)
RULES.emits(ops.quantized_linear, when=dtypes(F32) & _by_channel)(_emit_by_channel)
SINCE_OPSET[19].emits(ops.quantized_linear, when=dtypes(F16) & _by_channel)(
    functools.partial(_emit_by_channel)
)


def _is_in_blocks(weights: Quantized) -> bool:
    fits = weights.bits == 8 or -8 <= weights.zero_points.min() <= weights.zero_points.max() < 8
    return fits and weights.block[0] in _KERNEL_BLOCKS and weights.scales.shape[0] > 1


@SINCE_OPSET[21].emits(ops.quantized_linear, when=_of_weights("blocks", _is_in_blocks))
def _emit_in_blocks(out: Writer, node: Node) -> str:
    weights = _weights(node)
    size = weights.block[0]
    shape = weights.shape[0] // size, weights.shape[1]
    scales, zero_points = (_spread(x, shape) for x in (weights.scales, weights.zero_points))
    parameters = [_scales(out, scales)]
    if zero_points.any():
        parameters.append(out.constant(zero_points, I4 if weights.bits == 4 else None))
    return _product(out, node, _matrix(out, node, parameters, axis=0, block_size=size))


def _spread(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    for axis, (own, wanted) in enumerate(zip(values.shape, shape)):
        values = values if own == wanted else values.repeat(wanted // own, axis)
    return values


def _has_rows_in_blocks(weights: Quantized) -> bool:
    return weights.bits == 4 and weights.is_symmetric and weights.block[0] == 1


@SINCE_OPSET[21].emits(ops.quantized_lookup, when=_of_weights("4 bits", _has_rows_in_blocks))
def _emit_lookup_in_blocks(out: Writer, node: Node) -> str:
    """Gather takes no int4, so the runtime keeps a copy in int8."""
    weights, indices = _weights(node), node.inputs[0]
    codes = out("Gather", out.cast(out.constant(weights.codes, I4), I8), indices, axis=0)
    scales = out("Gather", _scales(out, weights.scales), indices, axis=0)
    return out("DequantizeLinear", codes, scales, axis=indices.rank, block_size=weights.block[1])


def _has_bytes(node: Node) -> bool:
    is_narrow = all(x.op is ops.convert and x.data_dtype in (I8, U8) for x in node.inputs)
    return is_narrow and node.inputs[1].rank == 2


@RULES.emits(ops.matmul, when=dtypes(I32) & requires("8-bit factors", _has_bytes))
def _emit_integer_matmul(out: Writer, node: Node) -> str:
    """Unsigned on both sides, which is the one form that is fast and never saturates on x86."""
    factors, zero_points = [], []
    for wide in node.inputs:
        [x] = wide.inputs
        shifted = out.cast(out("Add", wide, out.constant(128, I32)), U8)
        factors.append(shifted if x.dtype == I8 else out.value(x))
        zero_points.append(out.constant(128 * (x.dtype == I8), U8))
    return out("MatMulInteger", *factors, *zero_points)
