"""The portable profile: what older ONNX Runtime, OpenVINO, OpenCV, tract and TensorRT all take.

TensorRT's limits are those of its list of operators. The others' were found by running them.
"""

import functools
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax import ops
from outjax.errors import Refusal
from outjax.ir import CONSTANT, Builder, Graph, Node, Trait, rewrite
from outjax.ir.sizes import is_static, surely_le
from outjax.ir.types import BOOL, F16, F32, I8, I32, U8
from outjax.ops.declare import broadcast_alike, core_op
from outjax.passes.analysis import lies_within
from outjax.passes.legalise import substitutes
from outjax.passes.legalise.bit_arithmetic import add_bit_arithmetic
from outjax.passes.legalise.floats_for_integers import compute_in_floats, is_exact_in_floats
from outjax.passes.legalise.support import Support, combines, dtypes, requires, static_shapes
from outjax.passes.legalise.words import hold_in_words
from outjax.passes.matching import splat
from outjax.passes.simplify.control import Loop
from outjax.passes.tune.unrolling import as_scan, unrolled
from outjax.passes.weights import Quantized
from outjax.targets.onnx import opsets
from outjax.targets.onnx.portable_scan import emit_scan
from outjax.targets.onnx.rules import quantized
from outjax.targets.onnx.rules.control import has_steps
from outjax.targets.onnx.rules.indexing import is_scattered_update
from outjax.targets.onnx.rules.shapes import emit_slice_by_gather
from outjax.targets.onnx.writer import Writer

NEWEST_OPSET = 20  # TensorRT 10.0's
ARITHMETIC = replace(
    quantized.ARITHMETIC,
    integer_kernels=quantized.ARITHMETIC.integer_kernels - {ops.softmax},
    activations=I8,
    is_symmetric=True,
)
PORT_DTYPES = (BOOL, U8, I32, F16, F32)
_NEWEST_BY_DEFAULT = 17
_MOST_UNROLLED_NODES = 2000  # consumers take minutes to load several times as many
_LEAVE_THE_PROFILE = "Pass opset=17 in place of the profile, if your consumer can."

_words, _floats = dtypes(I32), dtypes(F16, F32)


@core_op(broadcast_alike, Trait.ELEMENTWISE)
def rough_div(x: Array, y: Array) -> Array:
    """Of integers, by a kernel that may divide them as floats."""
    return lax.div(x, y)


def _exact_div(x: Array, y: Array) -> Array:
    """What a rough quotient leaves is small enough to divide, if perhaps of the wrong sign."""
    quotient = rough_div(x, y)
    quotient += rough_div(x - quotient * y, y)
    overshoots = (x - quotient * y) * jnp.sign(x) < 0
    return jnp.where(overshoots, quotient - jnp.sign(x) * jnp.sign(y), quotient)


def _is_large(node: Node) -> bool:
    return not all(lies_within(x, -(2**23), 2**23) for x in node.inputs)


def _unbounded_sum(_: Builder, node: Node) -> Node:
    free = Graph(node.inputs, ()).size_variables
    bounds = ", ".join(f'"{name} <= 4096"' for name in free)
    raise Refusal(
        "The portable profile counts in floats, as OpenVINO does, which needs a bound.",
        f"Bound the free sizes, as in constraints=[{bounds}], or sum floats.",
    )


def _counts_freely(node: Node) -> bool:
    [x] = node.inputs
    is_free = not is_static([x.shape[axis] for axis in node.attrs["axes"]])
    return is_free and lies_within(x, -1, 1) and not is_exact_in_floats(node)


def _integers(support: Support) -> None:
    """OpenVINO divides, reduces and shifts them as floats. TensorRT has no bitwise operator."""
    bitwise = (ops.bit_and, ops.bit_or, ops.bit_xor, ops.bit_not)
    support.withholds(*bitwise, when=_words)
    add_bit_arithmetic(support)
    support.substitutes(ops.shift_left.definition, ops.shift_left, when=_words)
    support.emits(rough_div)(lambda out, node: out("Div", *node.inputs))
    large = _words & requires("large values", _is_large)
    support.substitutes(_exact_div, ops.div, when=large)
    support.withholds(ops.rem, when=large)
    reductions = (ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min)
    compute_in_floats(support, *reductions, ops.cumsum, ops.matmul, ops.scatter_rows)
    unbounded = _words & requires("a free length", _counts_freely)
    support.replaces(ops.reduce_sum, when=unbounded)(_unbounded_sum)
    support.withholds(ops.minimum, when=_words)
    support.emits(ops.minimum, when=_words)(lambda out, node: out("Min", *node.inputs))
    square = _words & requires("a square", lambda node: node.inputs[0] is node.inputs[1])
    support.substitutes(lambda x, _: x * (x + 1) - x, ops.mul, when=square)  # tract's is in floats
    support.withholds(ops.eq, ops.pad, when=dtypes(BOOL))


def _has_few_rows(node: Node) -> bool:
    """OpenCV takes no more updates than the operand has rows."""
    return not surely_le(node.inputs[1].size, node.shape[0])


def _pads_with_a_plain_number(node: Node) -> bool:
    value = splat(node.inputs[1])
    return value is not None and (node.dtype != I32 or abs(value) <= 2**24)


def _indexing(support: Support) -> None:
    # OpenCV's threads race where rows repeat, and TensorRT's ScatterND does not combine.
    combining = dtypes(I32, F32) & combines("add", "multiply", "min", "max")
    support.replaces(ops.scatter_rows, when=combining)(opsets.DENSE_SCATTER)
    few_rows = dtypes(BOOL, I32, F32) & combines("set") & requires("few rows", _has_few_rows)
    support.replaces(ops.scatter_rows, when=few_rows)(opsets.DENSE_SCATTER)
    strided = requires("strides", lambda n: max(n.attrs["strides"]) > 1) & static_shapes
    support.emitters[ops.strided_slice].insert(0, (strided, emit_slice_by_gather))  # tract's fails
    # tract loses track of a shape that is sliced at run time.
    support.substitutes(substitutes.slice_by_lookup, ops.dynamic_slice)
    spliced = requires("many rows", lambda node: not is_scattered_update(node))
    support.substitutes(substitutes.update_by_select, ops.dynamic_update_slice, when=spliced)
    odd_fill = requires("another fill", lambda node: not _pads_with_a_plain_number(node))
    support.substitutes(substitutes.pad_by_concat, ops.pad, when=odd_fill)
    free = requires("a free amount", lambda node: not all(map(is_static, node.attrs["padding"])))
    support.substitutes(substitutes.pad_by_concat, ops.pad, when=free)  # tract needs numbers
    # OpenVINO's TopK does not keep ties in order.
    support.substitutes(substitutes.top_k_without_kernel, ops.ordered_top_k)


def _pool_as_image(x: Array, *, op: Any, **attrs: Any) -> Array:
    idle = {"window": 1, "strides": 1, "dilation": 1, "padding": (0, 0)}
    attrs |= {name: (value, *attrs[name]) for name, value in idle.items()}
    axis = 1 if attrs["channels_last"] else 2
    return op(jnp.expand_dims(x, axis), **attrs).squeeze(axis)


def _emit_broadcasting_add(out: Writer, node: Node) -> str:
    """OpenCV takes an Add after a Conv for a residual, which cannot broadcast."""
    return out("Add", *(out("Identity", x) if x.op is ops.conv else x for x in node.inputs))


def _broadcasts_variables(node: Node) -> bool:
    x, y = node.inputs
    return x.shape != y.shape and y.op is not CONSTANT


def _layers(support: Support) -> None:
    broadcasts = _floats & requires("a broadcast", _broadcasts_variables)
    support.emitters[ops.add].insert(0, (broadcasts, _emit_broadcasting_add))
    support.withholds(ops.hard_swish, ops.mish)
    support.withholds(ops.linear, when=dtypes(F16))  # tract's Gemm gives float32
    support.withholds(ops.logsumexp)  # tract's overflows
    support.withholds(ops.filtered_resize)  # most ignore or refuse `antialias`
    pools = (ops.max_pool, ops.avg_pool)
    support.withholds(*pools, when=requires("dilation", lambda n: max(n.attrs["dilation"]) > 1))
    support.substitutes(_pool_as_image, *pools, when=requires("one axis", lambda n: n.rank == 3))


def _without_loop(b: Builder, node: Node) -> list[Node]:
    if (scanned := as_scan(b, node)) is not None:
        return scanned
    raise Refusal(
        "The portable profile has no loop of an unknown length, since tract cannot run one.",
        f"Use lax.scan, or a fixed number of steps. {_LEAVE_THE_PROFILE}",
    )


def _holds_a_loop(node: Node) -> bool:
    return any(x.op is ops.scan for x in node.attrs["body"].walk())


def _without_inner_loops(b: Builder, node: Node) -> Node:
    """OpenVINO takes no Scan inside another."""

    def unroll(inner: Builder, x: Node) -> list[Node] | None:
        if x.op is not ops.scan:
            return None
        loop = Loop.of(x)
        if not surely_le(loop.length * len(loop.body.nodes), _MOST_UNROLLED_NODES):
            raise Refusal(
                "The portable profile has no long loop inside another, which OpenVINO refuses.",
                _LEAVE_THE_PROFILE,
            )
        return unrolled(inner, loop)

    return b.remake(node, body=rewrite(node.attrs["body"], b.rewrites, unroll, settled=True))


def _both_branches(b: Builder, node: Node) -> list[Node]:
    """tract takes a branch's constant for the result of If, and OpenCV gets it wrong in a Scan."""
    condition, *operands = node.inputs
    sides = (b.inline(node.attrs[side], operands) for side in ("on_true", "on_false"))
    return [b(ops.select, condition, x, y) for x, y in zip(*sides)]


def _control(support: Support) -> None:
    support.replaces(ops.cond)(_both_branches)
    support.withholds(ops.composite)
    support.replaces(ops.while_loop)(_without_loop)
    support.withholds(ops.scan)
    support.emits(ops.scan, when=has_steps)(emit_scan)
    support.replaces(ops.scan, when=requires("an inner loop", _holds_a_loop))(_without_inner_loops)


def _is_on_codes(node: Node) -> bool:
    """TensorRT's zero points are 0."""
    if node.op in (ops.quantize, ops.dequantize):
        return bool(Quantized.of(node)) or splat(node.inputs[2]) == 0
    return node.op in (ops.reshape, ops.transpose) and node.dtype == I8


def _is_by_channel(node: Node) -> bool:
    weights = Quantized.of(node)
    axis = int(np.argmax(weights.scales.shape or 0)) if weights else 0
    return bool(
        weights and weights.bits == 8 and weights.is_symmetric and weights.has_channels_along(axis)
    )


def _quantization(support: Support) -> None:
    """TensorRT takes int8 only in DequantizeLinear, and int32 not even there."""
    support.withholds(ops.quantized_linear)
    of_codes = requires("codes", lambda node: node.inputs[0].op is ops.dequantize)
    support.withholds(ops.softmax, when=of_codes)  # tract's integer kernel is wrong
    support.substitutes(substitutes.lookup_after_decoding, ops.quantized_lookup)
    by_channel = dtypes(I8) & requires("float32", lambda x: x.dtype == F32 and _is_by_channel(x))
    is_bias = dtypes(I32) & requires("constants", Quantized.of)
    support.emitters[ops.dequantize][:0] = [
        (by_channel, quantized.emit_dequantize_linear),
        (is_bias, lambda out, node: out.constant(Quantized.of(node), node.dtype)),
    ]


@functools.cache
def support_for(opset: int | None) -> Support:
    support = Support("Portable ONNX", opsets.support_for(opset or _NEWEST_BY_DEFAULT))
    for narrow in (_indexing, _integers, _layers, _control, _quantization):
        narrow(support)
    substitutes.keep_nan_in_extremes(support)
    hold_in_words(
        support,
        (I32, F16, F32),
        PORT_DTYPES,
        lambda out, x: out.cast(*x.inputs, x.dtype),
        _is_on_codes,
    )
    return support
