"""Windowed reductions by any function, and the gradient of a max pool."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir import Graph, Shape
from outjax.ir.sizes import is_static
from outjax.ir.types import BOOL, is_float
from outjax.ops.declare import primitive
from outjax.ops.definitions.axes import as_index, positions, repeat
from outjax.ops.definitions.reductions import mapped
from outjax.ops.images import window_counts, window_taps
from outjax.ops.indexing import dynamic_slice, lookup, scatter_rows
from outjax.ops.shapes import Axes, Padding, reshape, slice_limits

_MOST_UNROLLED_TAPS = 32


def _fold_windows(
    step: Callable[[list[Array], list[Array]], list[Array]],
    state: list[Array],
    arrays: Sequence[Array],
    window: Shape,
    strides: Axes,
    dilation: Axes,
    slowest: int = 0,
) -> list[Array]:
    """`step(state, taps)` at each position in the window: row-major, but `slowest` axis first."""
    order = sorted(range(len(window)), key=lambda axis: axis != slowest)
    if is_static((*window, *strides, *dilation)) and math.prod(window) <= _MOST_UNROLLED_TAPS:
        taps = list(zip(*(window_taps(x, window, strides, dilation) for x in arrays)))
        for position in np.arange(len(taps)).reshape(window).transpose(order).flat:
            state = step(state, list(taps[position]))
        return state
    counts = state[0].shape
    moving = [n for n in range(len(window)) if (window[n], strides[n]) != (1, 1)]

    def visit(position: Array, state: list[Array]) -> list[Array]:
        starts = [position] * len(window)
        for axis in reversed(order):
            starts[axis] = lax.rem(position, as_index(window[axis])) * as_index(dilation[axis])
            position = lax.div(position, as_index(window[axis]))
        if is_static((*counts, *strides)):
            origin = (0,) * len(window)
            span = slice_limits(origin, counts, strides)
            blocks = (dynamic_slice(x, *starts, sizes=span) for x in arrays)
            return step(state, [lax.slice(block, origin, span, strides) for block in blocks])
        taps = list(arrays)
        for n in moving:
            indices = starts[n] + positions(counts[n]) * as_index(strides[n])
            taps = [lookup(x, indices, axis=n) for x in taps]
        return step(state, taps)

    return repeat(math.prod(window), visit, state)


@primitive("reduce_window")
def reduce_window(
    *operands: Array,
    jaxpr: Graph,
    window_dimensions: Shape,
    window_strides: Axes,
    padding: Padding,
    base_dilation: Axes,
    window_dilation: Axes,
) -> tuple[Array, ...]:
    """Padding and the holes of a dilation are skipped, as XLA's CPU kernel skips them."""
    count = len(operands) // 2
    xs, initial, combine = operands[:count], operands[count:], mapped(jaxpr)
    edges = [(low, high, step - 1) for (low, high), step in zip(padding, base_dilation)]
    present = lax.pad(jnp.ones(xs[0].shape, BOOL), False, edges)
    padded = [lax.pad(x, value, edges) for x, value in zip(xs, initial)]
    window = (window_dimensions, window_strides)
    shape = window_counts(present.shape, *window, ((0, 0),) * present.ndim, window_dilation)
    state = [jnp.broadcast_to(value, shape) for value in initial]

    def step(state: list[Array], taps: list[Array]) -> list[Array]:
        return [jnp.where(taps[0], new, old) for old, new in zip(state, combine(state, taps[1:]))]

    if 0 in shape:
        return tuple(state)
    # XLA's order, which decides whose derivative a tie in a max pool takes.
    slowest = max((axis for axis, size in enumerate(window_dimensions) if size != 1), default=0)
    return tuple(_fold_windows(step, state, [present, *padded], *window, window_dilation, slowest))


def _extreme(dtype: np.dtype, *, highest: bool) -> Array:
    if dtype == BOOL:
        return jnp.asarray(highest)
    low, high = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return jnp.asarray(high if highest else low, dtype)


@primitive("select_and_scatter_add")
def select_and_scatter_add(
    source: Array,
    x: Array,
    *,
    select_prim: Any,
    window_dimensions: Shape,
    window_strides: Axes,
    padding: Padding,
) -> Array:
    """Adds each source element where its window of `x` has its first maximum, or minimum."""
    if 0 in (source.size, x.size):
        return jnp.zeros(x.shape, source.dtype)
    worst = _extreme(x.dtype, highest=select_prim.name == "le")
    x = lax.pad(x, worst, [(low, high, 0) for low, high in padding])

    # A winner is known by how far it lies from its window's corner, in the flattened array.
    def step(state: list[Array], taps: list[Array]) -> list[Array]:
        best, offset, position = state
        stays = select_prim.bind(best, taps[0])
        moved = jnp.where(stays, offset, offsets.at[position].get(mode="promise_in_bounds"))
        return [jnp.where(stays, best, taps[0]), moved, position + 1]

    offsets = _flat_positions(x.shape, window_dimensions, (1,) * x.ndim).ravel()
    start = [jnp.full(source.shape, worst), jnp.zeros(source.shape, np.int32), as_index(0)]
    _, offset, _ = _fold_windows(step, start, [x], window_dimensions, window_strides, (1,) * x.ndim)
    winners = _flat_positions(x.shape, source.shape, window_strides) + offset
    winners, updates = (reshape(y, shape=(source.size,)) for y in (winners, source))
    zeros, combine = jnp.zeros(x.size, source.dtype), "max" if source.dtype == BOOL else "add"
    total = scatter_rows(zeros, winners, updates, combine=combine).reshape(x.shape)
    return lax.pad(total, jnp.zeros((), total.dtype), [(-low, -high, 0) for low, high in padding])


def _flat_positions(shape: Shape, counts: Shape, strides: Axes) -> Array:
    """Where the points of a grid lie in a flattened array of `shape`."""
    total = as_index(0)
    for size, count, stride in zip(shape, counts, strides):
        total = (total * as_index(size))[..., None] + positions(count) * as_index(stride)
    return total
