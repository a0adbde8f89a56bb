"""Making a decoding step's cost follow the tokens so far, and not the room in its cache.

Attention reads the new keys apart from the old cache, and of that only as many as its mask shows.
The cache is then written once, at the end, which a runtime can do in place.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from outjax import ops
from outjax.frontend import expand
from outjax.ir import Builder, Dim, Graph, Node, Rewrites
from outjax.ir.sizes import is_static, is_symbolic, surely_le
from outjax.ir.types import F16, F32, I32
from outjax.ops.caches import cached_attention
from outjax.ops.products import SWALLOWING_FILL, score_offsets
from outjax.passes.legalise.caches import KEYS, KeyView
from outjax.passes.matching import (
    constant_of,
    is_constant,
    is_unit_reshape,
    real_axes,
    replaced,
    reshaped,
    splat,
)
from outjax.passes.simplify import sweep

_READS, _BYPASSES, _WRITES, _FILLS = (Rewrites() for _ in range(4))
_FEWEST_KEYS = 96  # with fewer, the ops that this adds cost more than they save
_FEWEST_VALUES = 24_000  # at 16,384 they cost ONNX Runtime 8% more than they save
_HIDING = -1e8


def _is_apart(update: Node, starts: Sequence[Any], sizes: Sequence[Dim]) -> bool:
    """Whether a window, some of whose starts are known, misses what an update writes."""
    written = zip(map(splat, update.inputs[2:]), update.inputs[1].shape)
    return any(
        None not in (start, first)
        and (surely_le(start + size, first) or surely_le(first + count, start))
        for start, size, (first, count) in zip(starts, sizes, written)
    )


class _Cache(NamedTuple):
    old: Node
    new: Node | None = None
    position: Node | None = None


def _taken_apart(b: Builder, x: Node) -> _Cache:
    """Keys or values as the cache before this step, and what the step writes into it."""
    view = KeyView.of(x)
    base, first = view.base, view.steps[0][0] if view.steps else None
    starts, sizes = (0,) * base.rank, base.shape
    if first and first.op is ops.strided_slice:  # one layer of a stack
        starts, sizes, view = (
            first.attrs["starts"],
            first.shape,
            view._replace(steps=view.steps[1:]),
        )

    def window(array: Node, starts: Sequence[Dim], sizes: Sequence[Dim]) -> Node:
        attrs = {"starts": tuple(starts), "sizes": tuple(sizes), "strides": (1,) * array.rank}
        return view.applied(b, b(ops.strided_slice, array, **attrs))

    def bypassed(node: Node) -> Node:
        while node.op is ops.dynamic_update_slice and _is_apart(node, starts, sizes):
            node = node.inputs[0]
        return node

    if (base := bypassed(base)).op is ops.dynamic_update_slice:
        old, new, *corner = base.inputs
        known = replaced([*map(splat, corner)], view.axis, 0)
        within = [None if at is None else start - at for start, at in zip(starts, known)]
        counts = replaced(sizes, view.axis, new.shape[view.axis])
        fits = zip(within, counts, new.shape)
        if all(at is not None and surely_le(0, at) and surely_le(at + n, m) for at, n, m in fits):
            old = window(bypassed(old), starts, sizes)
            return _Cache(old, window(new, within, counts), corner[view.axis])
    return _Cache(window(base, starts, sizes))


def _offsets_and_length(
    bias: Array, mask: Array, *position: Array, square: tuple, fill: float, causal: bool, count: Dim
) -> tuple[Array, Array]:
    """A row that sees no key is a mean over all of them, so it needs the whole cache."""
    offsets, mask = score_offsets(bias, mask, square, fill, causal)
    offsets, is_seen = (
        jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, (1, 1, 1, square[1])))
        for x in (offsets, mask & ~(bias <= _HIDING))
    )
    places, is_blind = lax.iota(I32, square[1]), ~is_seen.any(3).all()
    if position:
        [start], zero = position, jnp.int32(0)
        is_new = (places >= start) & (places < start + jnp.asarray(count, I32))
        new = ops.dynamic_slice(offsets, zero, zero, zero, start, sizes=(*offsets.shape[:3], count))
        offsets = jnp.concatenate([new, jnp.where(is_new, -jnp.inf, offsets)], 3)
        is_seen &= ~is_new
    return offsets, jnp.where(is_blind, square[1], jnp.where(is_seen, places + 1, 1).max())


def _is_large(cache: Node, axis: int) -> bool:
    if is_symbolic(keys := cache.shape[axis]) or keys < _FEWEST_KEYS:
        return False
    return not is_static(cache.shape) or cache.size >= _FEWEST_VALUES


@_READS.on(ops.attention)
def _read_the_part_in_use(b: Builder, node: Node) -> Node | None:
    (q, k, v, bias, mask), attrs = node.inputs, node.attrs
    # float16 has no fill that outweighs every score, and its lowest stands for one.
    fill = -1e30 if attrs["fill"] == float(jnp.finfo(F16).min) else attrs["fill"]
    if not _is_large(k, KEYS) or fill > SWALLOWING_FILL or node.dtype.itemsize > 4:
        return None
    keys, values = _taken_apart(b, k), _taken_apart(b, v)
    count = keys.new.shape[KEYS] if keys.new else 0
    if keys.position is not values.position or (values.new and values.new.shape[KEYS] != count):
        keys, values, count = _Cache(k), _Cache(v), 0
    if is_constant(bias) and is_constant(mask):
        # A prompt that is read into an empty cache sees only itself.
        is_plain = attrs["causal"] and splat(mask) is True and splat(bias) == 0
        is_prompt = keys.position and splat(keys.position) == 0 and count == q.shape[KEYS]
        if is_plain and is_prompt and keys.new and values.new:
            return b.remake(node, q, keys.new, values.new, bias, mask)
        return None
    if not keys.new and not surely_le(4 * q.shape[KEYS], k.shape[KEYS]):
        return None
    position = [keys.position] if keys.position else []
    square = q.shape[KEYS], k.shape[KEYS]
    how = {"square": square, "fill": fill, "causal": attrs["causal"], "count": count}
    offsets, length = expand(
        b, _offsets_and_length, b(ops.convert, bias, dtype=F32), mask, *position, **how
    )
    arrays = q, keys.old, values.old, keys.new, values.new
    q, *parts = (b(ops.convert, x, dtype=F32) for x in arrays if x)
    mixed = b(cached_attention, q, offsets, length, *parts, scale=attrs["scale"])
    return b(ops.convert, mixed, dtype=node.dtype)


@_READS.on(ops.select)
def _write_one_position(b: Builder, node: Node) -> Node | None:
    """`where(arange(n) == position, new, cache)`."""
    flags, new, old = node.inputs
    test, axes = flags.inputs[0] if is_unit_reshape(flags) else flags, real_axes(flags.shape)
    if test.op is not ops.eq or len(axes) != 1 or old.shape != node.shape or old.rank < 3:
        return None
    [axis], (position, places) = axes, sorted(test.inputs, key=is_constant)
    counts = constant_of(places)
    if not _is_large(old, axis) or position.size != 1 or position.dtype != I32 or counts is None:
        return None
    if counts.ravel().tolist() != [*range(old.shape[axis])] or new.shape[axis : axis + 1] > (1,):
        return None
    position = reshaped(b, position, ())
    inside = b(ops.minimum, b(ops.maximum, position, 0), old.shape[axis] - 1)
    corner = replaced([b.constant(0, I32)] * old.rank, axis, inside)
    kept = b(ops.dynamic_slice, old, *corner, sizes=replaced(old.shape, axis, 1))
    written = b(ops.select, b(ops.eq, inside, position), new, kept)
    return b(ops.dynamic_update_slice, old, written, *corner)


@_BYPASSES.on(ops.dynamic_slice)
def _read_past_updates(b: Builder, node: Node) -> Node | None:
    x, *corner = node.inputs
    while x.op is ops.dynamic_update_slice and _is_apart(x, [*map(splat, corner)], node.shape):
        x = x.inputs[0]
    return b.remake(node, x, *corner)


def _as_update(b: Builder, piece: Node) -> Sequence[Node] | None:
    """The operands of an update, in the shape that axes of length 1 have given its result."""
    update = piece.inputs[0] if is_unit_reshape(piece) else piece
    if update.op is not ops.dynamic_update_slice:
        return None
    old, new, *corner = update.inputs
    axes = dict(zip(real_axes(piece.shape), real_axes(update.shape)))
    shape = [new.shape[axes[n]] if n in axes else 1 for n in range(piece.rank)]
    starts = [corner[axes[n]] if n in axes else b.constant(0, I32) for n in range(piece.rank)]
    return reshaped(b, old, piece.shape), reshaped(b, new, shape), *starts


@_WRITES.on(ops.concat)
def _update_the_stack(b: Builder, node: Node) -> Node | None:
    """Layers that were cut from one stack, and are each written at the same place."""
    axis, updates = node.attrs["axis"], []
    for piece in node.inputs:
        update = _as_update(b, piece)
        if not update or update[1].shape[axis] != piece.shape[axis]:
            return None
        updates.append(update)
    olds, news, *corners = zip(*updates)
    shapes = {replaced(new.shape, axis, 0) for new in news}
    if len(shapes) > 1 or any(len({*starts}) > 1 for starts in corners):
        return None
    is_uniform = len({*olds}) == 1 and olds[0].op is ops.broadcast and splat(olds[0]) is not None
    old = b.remake(olds[0], shape=node.shape) if is_uniform else b.remake(node, *olds)
    if old.op is ops.concat:
        return None
    return b(ops.dynamic_update_slice, old, b.remake(node, *news), *updates[0][2:])


@_FILLS.on(ops.dynamic_update_slice)
def _fill_the_rest(b: Builder, node: Node) -> Node | None:
    old, new, *corner = node.inputs
    if (value := splat(old)) is None or any(splat(start) != 0 for start in corner):
        return None
    padding = tuple((0, length - count) for length, count in zip(old.shape, new.shape))
    return b(ops.pad, new, value, padding=padding)


@_WRITES.on(ops.dynamic_update_slice)
def _join_updates(b: Builder, node: Node) -> Node | Sequence[Node] | None:
    """Of neighbouring layers, one after the other."""
    before, second, *corner = node.inputs
    if before.op is not node.op or b.is_shared(before):
        return None
    old, first, *start = before.inputs
    axes = [axis for axis in range(node.rank) if start[axis] is not corner[axis]]
    if len(axes) != 1 or None in (at := splat(start[axes[0]]), splat(corner[axes[0]])):
        return None
    [axis] = axes
    is_next = at + first.shape[axis] == splat(corner[axis])
    if not is_next or replaced(first.shape, axis, 0) != replaced(second.shape, axis, 0):
        return None
    pieces = first.inputs if first.op is ops.concat and first.attrs["axis"] == axis else [first]
    joined = b.remake(node, old, b(ops.concat, *pieces, second, axis=axis), *start)
    return (joined.op is node.op and _join_updates(b, joined)) or joined


def follow_caches(graph: Graph) -> Graph:
    attentions = (node for node in graph.walk() if node.op is ops.attention)
    if not any(_is_large(node.inputs[1], KEYS) for node in attentions):
        return graph
    if (read := sweep(graph, _READS)) is graph:
        return graph
    return functools.reduce(sweep, (_BYPASSES, _WRITES, _FILLS), read)
