"""Attention, norms and softmax on a block of rows at a time, so that the passes stay in the cache.

Threads share the blocks out, and attention never stores more than one block's scores each.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from outjax import ops
from outjax.codegen import arrays
from outjax.codegen.arrays import Array, Counter, Expr, Layout, Position, Source, View, item
from outjax.codegen.fusion.reductions import softmax
from outjax.codegen.fusion.region import Region
from outjax.codegen.fusion.table import RULES
from outjax.codegen.kernels import Repeat
from outjax.codegen.maths.arithmetic import exp_of_negative
from outjax.frontend import expand
from outjax.ir import Builder, Dim, Node, Type
from outjax.ir.sizes import estimated_size, is_symbolic
from outjax.ir.types import BOOL, F32, F64, I32
from outjax.ops.products import SWALLOWING_FILL
from outjax.passes.legalise.driver import legalise
from outjax.passes.legalise.support import dtypes, requires

_BLOCK_ELEMENTS = 1 << 13
_LEAST_ELEMENTS = 1 << 17  # fewer stay in the cache as they are
_FEWEST_QUERIES = 24  # in a block, over which the reading of keys and values is spread


def _block_rows(rows: Dim, most: int) -> int:
    """A divisor of the rows if one is near, since a rest needs its own code."""
    if is_symbolic(rows):
        return most
    return next((n for n in range(most, most // 2, -1) if rows % n == 0), min(most, rows))


def shared_out(region: Region, trips: Dim, body: Callable[[Region, Position], None]) -> None:
    """A loop of independent trips, which threads share unless they share one round it."""
    if trips == 1:
        return body(region, 0)
    counter, worker = Counter(), None if region.worker else Counter()
    inner = region.inner(worker=worker)
    body(inner, counter)
    return region.steps.append(Repeat(counter, trips, inner.steps, worker))


def _in_blocks(
    region: Region,
    function: Callable[..., jax.Array],
    by_rows: Sequence[Array],
    whole: Sequence[Array],
    most: int,
) -> None:
    """`by_rows[0] = function(*by_rows[1:], *whole)`, of matrices that have the same batch axes."""
    *batch, rows, _ = by_rows[0].shape
    height = _block_rows(rows, most)
    count, rest = divmod(rows, height)

    def block(outer: Region, parts: Sequence[Any], others: Sequence[Array]) -> None:
        b, operands = Builder(), [*parts[1:], *others]
        graph = b.finish(expand(b, function, *(b.input(Type(x.shape, x.dtype)) for x in operands)))
        inner = outer.inner()
        inner.store(parts[0], *inner.run(legalise(graph, region.context.support), operands))
        outer.steps += inner.steps

    def matrix(outer: Region, at: dict[int, Position]) -> None:
        if pending := [axis for axis in range(len(batch)) if axis not in at]:
            axis = max(pending, key=lambda axis: estimated_size([batch[axis]]))
            shared_out(outer, batch[axis], lambda inner, n: matrix(inner, at | {axis: n}))
            return
        index = [at[axis] for axis in range(len(batch))]
        parts, others = ([item(x, index) for x in side] for side in (by_rows, whole))
        blocks = [arrays.split(x, 0, count, height) for x in parts]
        shared_out(
            outer, count, lambda inner, n: block(inner, [item(x, [n]) for x in blocks], others)
        )
        if rest != 0:
            ends = [arrays.window(x, [rows - rest], (rest, x.shape[1])) for x in parts]
            block(outer, ends, others)

    matrix(region, {})


def _attend(
    q: jax.Array, bias: jax.Array, mask: jax.Array, keys: jax.Array, v: jax.Array, **attrs: Any
) -> jax.Array:
    scores, fill = ops.matmul(q * attrs["scale"], keys), attrs["fill"]
    scores = scores if fill <= SWALLOWING_FILL else scores * mask.astype(q.dtype)
    scores += jnp.where(mask, bias, jnp.asarray(fill, q.dtype))
    weights = exp_of_negative(scores - ops.reduce_max(scores, axes=(1,)))
    return ops.matmul(weights, v) * (1 / ops.reduce_sum(weights, axes=(1,)))


@functools.cache
def _bound(function: Callable[..., Any], **attrs: Any) -> Callable[..., Any]:
    """The same object each time, so that it is traced once for each shape."""
    return functools.partial(function, **attrs)


def _has_many_scores(node: Node) -> bool:
    q, k = node.inputs[:2]
    is_free = any(map(is_symbolic, (q.shape[2], k.shape[2])))
    is_large = is_free or estimated_size([*q.shape[:3], k.shape[2]]) >= _LEAST_ELEMENTS
    return is_large and (is_symbolic(q.shape[2]) or q.shape[2] >= _FEWEST_QUERIES)


@RULES.emits(ops.attention, when=dtypes(F32, F64) & requires("many scores", _has_many_scores))
def _emit_attention(region: Region, node: Node, *operands: Array) -> Array:
    q, k, v, bias, mask = operands
    (batch, heads, queries, _), (_, shared, keys, _) = q.shape, k.shape
    square, attrs = (batch, heads, queries, keys), node.attrs
    bias, mask = (region.broadcast(x, square) for x in (bias, mask))
    if attrs["causal"]:
        row, column = (View(Source.POSITION, I32, Layout(square, (0, 0, n, 1 - n))) for n in (1, 0))
        mask = Expr(ops.bit_and, [mask, Expr(ops.le, [column, row], BOOL)], BOOL)
    # The result lies as the next product reads it, with the heads side by side.
    result = region.allocate(Type((batch, queries, heads, v.shape[3]), node.dtype))
    result = arrays.permute(result, (0, 2, 1, 3))
    group = heads // shared
    by_rows = [arrays.split(x, 1, shared, group) for x in (result, q, bias, mask)]
    whole = [
        arrays.permute(x, (0, 1, None, 2, 3), (batch, shared, group, *x.shape[2:]))
        for x in (arrays.permute(region.materialise(k), (0, 1, 3, 2)), region.materialise(v))
    ]
    most = max(_FEWEST_QUERIES, _BLOCK_ELEMENTS // estimated_size([keys]) // 12 * 12)
    _in_blocks(
        region, _bound(_attend, scale=attrs["scale"], fill=attrs["fill"]), by_rows, whole, most
    )
    return result


def _has_many_rows(node: Node) -> bool:
    axes = node.attrs.get("axes") or (node.attrs["axis"],)
    rows, length = node.shape[:-1], node.shape[-1]
    is_large = estimated_size(node.shape) >= max(_LEAST_ELEMENTS, 4 * estimated_size([length]))
    return axes == (len(rows),) and not is_symbolic(length) and is_large


_ALONG_ROWS = {
    ops.softmax: softmax,
    **{op: op.definition for op in (ops.log_softmax, ops.layer_norm, ops.rms_norm)},
}


@RULES.emits(*_ALONG_ROWS, when=dtypes(F32, F64) & requires("many rows", _has_many_rows))
def _emit_along_rows(region: Region, node: Node, x: Array, *others: Array) -> Array:
    result, shape = region.allocate(node.type), (math.prod(node.shape[:-1]), node.shape[-1])
    operands = [region.materialise(x), *(region.broadcast(y, node.shape) for y in others)]
    attrs = {**node.attrs, **({"axes": (1,)} if "axes" in node.attrs else {"axis": 1})}
    by_rows = [region.reshaped(y, shape) for y in (result, *operands)]
    most = max(1, _BLOCK_ELEMENTS // shape[1])
    _in_blocks(region, _bound(_ALONG_ROWS[node.op], **attrs), by_rows, (), most)
    return result
