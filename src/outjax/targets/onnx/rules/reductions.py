"""Reductions. ONNX Runtime's skip NaN, and add and multiply integers as doubles."""

import math

import jax.numpy as jnp
from jax import Array, lax

from outjax import ops
from outjax.ir import Node
from outjax.ir.sizes import is_static, surely_le
from outjax.ir.types import F32, F64, I32, I64
from outjax.ops.shapes import Axes
from outjax.passes.analysis import needs_nan_guard, value_range
from outjax.passes.legalise.support import dtypes, requires
from outjax.targets.onnx.rules.table import FLOATS, RULES, is_float, is_orderable
from outjax.targets.onnx.writer import Writer

_OPERATORS = {
    ops.reduce_sum: "ReduceSum",
    ops.reduce_prod: "ReduceProd",
    ops.reduce_max: "ReduceMax",
    ops.reduce_min: "ReduceMin",
    ops.mean: "ReduceMean",
    ops.logsumexp: "ReduceLogSumExp",
}
_MOST_FUSED_SQUARES = 1024  # up to here a node costs more than its loop
_MOST_COORDINATES = 8
_is_wide_integer = dtypes(I32, I64)


def _reduce(out: Writer, node: Node, x: Node | str, operator: str, keepdims: int = 1) -> str:
    axes = node.attrs["axes"]
    if out.opset < 18 and operator != "ReduceSum":
        return out(operator, x, axes=axes, keepdims=keepdims)
    return out(operator, x, out.ints(axes), keepdims=keepdims)


def _sum_of_magnitudes(out: Writer, node: Node) -> str:
    """NaN exactly when an element is."""
    [x] = node.inputs
    if x.dtype == F64:  # ONNX Runtime 1.19 has no such ReduceL1
        return _reduce(out, node, out("Abs", x), "ReduceSum")
    return _reduce(out, node, x, "ReduceL1")


def _sums_few_squares(node: Node) -> bool:
    """As for the lengths of a few points."""
    [x] = node.inputs
    is_square = x.op is ops.mul and x.inputs[0] is x.inputs[1] and x.dtype == F32
    is_short = surely_le(x.size, _MOST_COORDINATES * node.size)
    is_small = is_short and surely_le(x.size, _MOST_FUSED_SQUARES)
    return node.op is ops.reduce_sum and is_square and is_small


def reduce_directly(out: Writer, node: Node, keepdims: int = 1) -> str | None:
    """The reduction as one node, if one is enough."""
    [x] = node.inputs
    if node.op not in _OPERATORS or (
        node.op in (ops.reduce_max, ops.reduce_min) and needs_nan_guard(x)
    ):
        return None
    if out.shared.for_cpu and _sums_few_squares(node) and out.graph.uses[x] == 1:
        return _reduce(out, node, x.inputs[0], "ReduceSumSquare", keepdims)
    return _reduce(out, node, x, _OPERATORS[node.op], keepdims)


def _cannot_overflow(node: Node) -> bool:
    [x] = node.inputs
    lengths = [x.shape[axis] for axis in node.attrs["axes"]]
    largest = max(map(abs, value_range(x)))
    return largest <= 1 or (is_static(lengths) and largest * math.prod(lengths) < 2**31)


RULES.emits(ops.reduce_sum, ops.reduce_prod, ops.mean, ops.logsumexp, when=is_float)(
    reduce_directly
)
RULES.emits(ops.reduce_sum, when=_is_wide_integer & requires("no overflow", _cannot_overflow))(
    reduce_directly
)


def _rows(x: Array, axes: Axes) -> tuple[Array, tuple]:
    """The reduced axes merged into a last one, and the result's shape."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    count = math.prod(x.shape[axis] for axis in axes)
    return jnp.moveaxis(x, axes, range(-len(axes), 0)).reshape(math.prod(shape), count), shape


@RULES.lowers(ops.reduce_sum, when=_is_wide_integer)
def _lower_reduce_sum(x: Array, *, axes: Axes) -> Array:
    rows, shape = _rows(x, axes)
    return ops.cumsum(rows, axis=1, reverse=False)[:, -1].reshape(shape)


@RULES.lowers(ops.reduce_prod, when=_is_wide_integer)
def _lower_reduce_prod(x: Array, *, axes: Axes) -> Array:
    rows, shape = _rows(x, axes)
    if not is_static(rows.shape[1:]):
        ones = jnp.ones(rows.shape[0], x.dtype)
        return lax.scan(lambda total, column: (total * column, None), ones, rows.T)[0].reshape(
            shape
        )
    while rows.shape[1] > 1:
        rows = jnp.pad(rows, ((0, 0), (0, rows.shape[1] % 2)), constant_values=1)
        rows = jnp.multiply(*jnp.split(rows, 2, axis=1))
    return rows.reshape(shape)


@RULES.emits(ops.reduce_max, ops.reduce_min, when=is_orderable)
def _emit_reduce_max(out: Writer, node: Node) -> str:
    if direct := reduce_directly(out, node):
        return direct
    [x] = node.inputs
    total = _sum_of_magnitudes(out, node)
    extreme = _reduce(out, node, x, _OPERATORS[node.op])
    return out("Where", out("Equal", total, total), extreme, total)


@RULES.emits(ops.argmax, ops.argmin, when=is_orderable)
def _emit_argmax(out: Writer, node: Node) -> str:
    [x], [axis] = node.inputs, node.attrs["axes"]
    position = out("ArgMax" if node.op is ops.argmax else "ArgMin", x, axis=axis)
    if needs_nan_guard(x):
        first_nan = out("ArgMax", out.cast(out("IsNaN", x), I32), axis=axis)
        any_nan = out("IsNaN", _sum_of_magnitudes(out, node))
        position = out("Where", any_nan, first_nan, position)
    return out.cast(position, I32)


@RULES.emits(ops.cumsum, when=dtypes(I32, I64, F32, F64))
def _emit_cumsum(out: Writer, node: Node) -> str:
    axis = out.size(node.attrs["axis"])
    return out("CumSum", *node.inputs, axis, reverse=int(node.attrs["reverse"]))


@RULES.emits(ops.ordered_top_k, when=dtypes(I32, I64, *FLOATS))
def _emit_ordered_top_k(out: Writer, node: Node) -> list[str]:
    values, positions = out.several("TopK", 2, *node.inputs, out.ints([node.attrs["k"]]))
    return [values, out.cast(positions, I32)]
