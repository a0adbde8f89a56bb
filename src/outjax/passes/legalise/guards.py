"""Guards for kernels that are right on ordinary values only. A target lists those that it needs.

Each goes only where analysis cannot rule its case out.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, core, lax

from outjax import ops
from outjax.frontend import expand
from outjax.ir import INPUT, Builder, Dim, Graph, Node, Op, Rule, Trait, rewrite
from outjax.ir.sizes import is_symbolic, surely_le
from outjax.ir.types import F16, F32, is_float
from outjax.ops.reductions import element_count
from outjax.ops.shapes import Axes
from outjax.passes.analysis import (
    Edge,
    edges_read,
    follows_layer,
    is_tame,
    may_be_nan,
    value_range,
)
from outjax.passes.legalise import widen
from outjax.passes.legalise.support import Guard
from outjax.passes.simplify import CANONICAL

# A running float32 sum of this many equal terms drifts by about 1e-4 of itself.
_LONGEST_SUM = 8192
_BLOCK = 1024


def add_guards(graph: Graph, guards: Sequence[Guard]) -> Graph:
    read = None
    for guard in guards:
        if candidates := [node for node in graph.walk() if guard.concerns(node)]:
            read = read or edges_read(graph)
            if rules := {node: guard.rule for node in candidates if guard.is_needed(node, read)}:
                graph, read = rewrite(graph, CANONICAL, rules, settled=True), None
    return graph


def _on(*chosen: Op) -> Callable[[Node], bool]:
    return lambda node: node.op in chosen and is_float(node.dtype)


def _traced(function: Callable[..., Array]) -> Rule:
    return lambda b, node: expand(b, function, *node.inputs, op=node.op, **node.attrs)


def _tail_is_read(node: Node, read: Mapping[Node, Edge]) -> bool:
    return Edge.TAIL in read[node]


def _quotient(x: Array, *, op: Op) -> Array:
    return 1 / (1 + jnp.exp(-x))


def _clipped(x: Array, *, op: Op) -> Array:
    return jnp.clip(op(x), -1, 1)


# For a kernel that is good to 1e-7 absolutely, which a logarithm, a divisor or a ranking magnifies.
PRECISE_SIGMOID = Guard(_on(ops.sigmoid), _tail_is_read, _traced(_quotient))
# For a kernel that passes 1 in its last bit.
BOUNDED_TANH = Guard(_on(ops.tanh), _tail_is_read, _traced(_clipped))


def _at_half_scale(x: Array, *, op: Op, **window: Any) -> Array:
    """The lowest float doubles to -inf, and no halved element is the lowest float."""
    return op(x * 0.5, **window) * 2


def _pool_may_be_infinite(node: Node, _: Mapping[Node, Edge]) -> bool:
    return value_range(node)[0] == -math.inf and not is_tame(node)


def _with_nan(x: Array, *, op: Op, count_padding: bool | None = None, **window: Any) -> Array:
    counted = {} if count_padding is None else {"count_padding": count_padding}
    has_nan = ops.max_pool(jnp.isnan(x).astype(x.dtype), **window) > 0
    return jnp.where(has_nan, jnp.nan, op(x, **window, **counted))


# For a max pool that starts from the lowest float.
INFINITY_IN_POOLS = Guard(_on(ops.max_pool), _pool_may_be_infinite, _traced(_at_half_scale))
NAN_IN_POOLS = Guard(
    _on(ops.max_pool, ops.avg_pool),
    lambda node, read: Edge.NAN in read[node] and may_be_nan(node.inputs[0]),
    _traced(_with_nan),
)
# For a kernel that gives numbers in a row that JAX fills with NaN.
NAN_IN_SOFTMAX = Guard(
    _on(ops.softmax),
    lambda node, read: Edge.NAN in read[node],
    lambda b, node: expand(b, node.op.compute, *node.inputs, **node.attrs),
)


def _computes_in_half(node: Node) -> bool:
    moves = node.op.has(Trait.MOVES_DATA) or not node.inputs or node.inputs[0].type is None
    return not moves and node.data_dtype == F16 and widen.is_low_precision(node)


def _rounding_is_read(node: Node, read: Mapping[Node, Edge]) -> bool:
    values = [node] if node.type and node.dtype == F16 else node.data_inputs

    def matters(x: Node) -> bool:
        is_exposed = Edge.TAIL in read[x] or not follows_layer(x)
        return Edge.NAN in read[x] or (Edge.ROUNDING in read[x] and is_exposed)

    return any(map(matters, values))


# For a runtime that computes float16 in float32, and rounds only at casts that the file spells out.
ROUNDED_HALVES = Guard(_computes_in_half, _rounding_is_read, widen.in_float32)


def _is_long(length: Dim) -> bool:
    return not surely_le(length, _LONGEST_SUM)


def _in_blocks(x: Array, axis: int) -> Array:
    """The axis as two, padded with zeros. A short one is one block."""
    length = x.shape[axis]
    least = core.max_dim(length, 1)
    size, count = core.min_dim(least, _BLOCK), (least + _BLOCK - 1) // _BLOCK
    edges = [(0, (size * count - length) * (n == axis), 0) for n in range(x.ndim)]
    padded = lax.pad(x, jnp.zeros((), x.dtype), edges)
    return ops.reshape(padded, shape=(*x.shape[:axis], count, size, *x.shape[axis + 1 :]))


def _reduced_in_steps(x: Array, *, op: Op, axes: Axes, two_pass: bool = True) -> Array:
    if op is ops.variance:
        centre = _reduced_in_steps(x, op=ops.mean, axes=axes)
        spread = _reduced_in_steps(
            jnp.square(x - centre if two_pass else x), op=ops.mean, axes=axes
        )
        return spread if two_pass else jnp.maximum(spread - jnp.square(centre), 0)
    # Beside other free axes, as in an image, each is taken to be short.
    is_image = sum(is_symbolic(x.shape[axis]) for axis in axes) > 1
    for axis in axes:
        if is_image or not _is_long(x.shape[axis]):
            x = op(x, axes=(axis,))
            continue
        blocks = _in_blocks(x, axis)
        total = op(op(blocks, axes=(axis + 1,)), axes=(axis,)).squeeze(axis)
        padding = element_count(blocks, (axis, axis + 1)) / element_count(x, (axis,))
        x = total * padding if op is ops.mean else total
    return x


def _scanned_in_steps(x: Array, *, op: Op, axis: int, reverse: bool) -> Array:
    blocks = op(_in_blocks(x, axis), axis=axis + 1, reverse=reverse)
    last = 0 if reverse else blocks.shape[axis + 1] - 1
    ends = op(lax.slice_in_dim(blocks, last, last + 1, axis=axis + 1), axis=axis, reverse=reverse)
    shift = (-1, 1, 0) if reverse else (1, -1, 0)
    edges = [shift if n == axis else (0, 0, 0) for n in range(blocks.ndim)]
    whole = lax.collapse(blocks + lax.pad(ends, jnp.zeros((), x.dtype), edges), axis, axis + 2)
    return ops.strided_slice(whole, starts=(0,) * x.ndim, sizes=x.shape, strides=(1,) * x.ndim)


def _sum_is_long(node: Node, _: Mapping[Node, Edge]) -> bool:
    [x], axes = node.inputs, node.attrs.get("axes") or (node.attrs["axis"],)
    if node.dtype != F32 or not _is_long(math.prod(x.shape[axis] for axis in axes)):
        return False
    # A table made from sizes alone, such as the weights of a resize, has few terms that count.
    return any(source.op is INPUT for source in Graph((), [x]).nodes)


def _in_steps(b: Builder, node: Node) -> Any:
    return _traced(_scanned_in_steps if node.op is ops.cumsum else _reduced_in_steps)(b, node)


# For kernels that add one term after another. XLA adds in a tree.
LONG_SUMS = Guard(_on(ops.reduce_sum, ops.mean, ops.variance, ops.cumsum), _sum_is_long, _in_steps)
LONG_RUNNING_SUMS = LONG_SUMS._replace(concerns=_on(ops.cumsum))
