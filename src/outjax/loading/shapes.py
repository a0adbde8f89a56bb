"""Moving elements about, for known and traced arrays with fixed or symbolic sizes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir.sizes import Dim, is_static, is_symbolic, surely_le
from outjax.loading.graphs import Context, Rule
from outjax.loading.obstacles import expect
from outjax.loading.values import (
    NeedsValue,
    Undecided,
    Value,
    has_symbols,
    is_known,
    is_small,
    namespace,
    number,
    numbers,
    to_jax,
)

# No axis is this long, so a bound beyond it means "to the end".
ENDLESS = 2**31 - 1


def _fixed(x: Value, sizes: Sequence[Dim]) -> None:
    if is_known(x) and not is_static(sizes):
        raise Undecided


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    _fixed(x, shape)
    return x.reshape(tuple(shape))


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    if is_known(x) and is_small(shape):
        return np.broadcast_to(x, shape)
    return jnp.broadcast_to(to_jax(x), tuple(shape))


def _tile(x: Value, counts: Value) -> Value:
    repeats = numbers(counts)
    if is_known(x) and is_small([*x.shape, *repeats]):
        return np.tile(x, repeats)
    return jnp.tile(to_jax(x), tuple(repeats))


TILE = Rule(_tile, folds=True, static=(1,))


def _range_length(distance: Any, step: Any) -> Dim:
    if isinstance(distance, float) or isinstance(step, float):
        return max(math.ceil(distance / step), 0)
    if step < 0:
        distance, step = -distance, -step
    return jax.core.max_dim((distance + step - 1) // step, 0)


def _range(start: Value, limit: Value, delta: Value, *, context: Context, **_: Any) -> Value:
    step = number(delta)
    if any(isinstance(bound, jax.core.Tracer) for bound in (start, limit)):
        [distance] = context.distances(0, 1)
    else:
        distance = number(limit) - number(start)
    if distance is None:
        raise NeedsValue
    count = _range_length(distance, step)
    if is_known(start) and not has_symbols(start, delta) and is_static([count]):
        if is_small([count]):
            return (number(start) + np.arange(count) * step).astype(start.dtype)
        to_jax(np.array(number(start) + (count - 1) * step, start.dtype))  # the last must fit too
    first, stride = to_jax(start).reshape(()), to_jax(delta).reshape(())
    return first + lax.iota(first.dtype, count) * stride


RANGE = Rule(_range, static=(0, 1, 2))


def _clamped(bound: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    if isinstance(bound, int) and abs(bound) >= ENDLESS:
        return high if bound > 0 else low
    return jax.core.min_dim(jax.core.max_dim(bound + size if bound < 0 else bound, low), high)


def slice_axis(x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Value:
    """Python's `x[start:stop:step]` along an axis."""
    axis = range(x.ndim)[axis]
    if is_known(x):
        _fixed(x, [start, stop])
        return x[(slice(None),) * axis + (slice(start, stop, step),)]
    size = x.shape[axis]
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first, last = (low, high) if step > 0 else (high, low)
    first = first if start is None else _clamped(start, size, low, high)
    last = last if stop is None else _clamped(stop, size, low, high)
    if step < 0:
        x, first, last, step = lax.rev(x, [axis]), size - 1 - first, size - 1 - last, -step
    if (first, last, step) == (0, size, 1):
        return x
    return lax.slice_in_dim(x, first, jax.core.max_dim(first, last), min(step, ENDLESS), axis)


def moving_slice(x: Value, axis: int, start: Value, length: Dim | None, step: int = 1) -> Array:
    """A slice of a fixed length at a traced position."""
    if length is None or step < 0:
        raise NeedsValue
    axis, length = range(x.ndim)[axis], jax.core.min_dim(length, x.shape[axis])
    return slice_axis(lax.dynamic_slice_in_dim(to_jax(x), start, length, axis), axis, 0, None, step)


def split(x: Value, sizes: Sequence[Dim], axis: int) -> list[Value]:
    if sum(sizes) != x.shape[axis]:
        raise ValueError(f"cannot split an axis of {x.shape[axis]} into {list(sizes)}")
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return [slice_axis(x, axis, start, start + size) for start, size in zip(starts, sizes)]


def take(x: Value, indices: Value, axis: int) -> Value:
    """Negative indices count from the end, and those out of range are clamped."""
    axis = range(x.ndim)[axis]
    if is_known(indices) and not has_symbols(indices):
        if not is_symbolic(length := x.shape[axis]):
            indices = np.clip(indices, -length, length - 1)
        if indices.ndim == 0:
            return x[(slice(None),) * axis + (int(indices),)]
        if namespace(x, indices) is np:
            return np.take(x, indices, axis)
    return _read(to_jax(x), axis, (to_jax(indices),))


def _read(x: Array, first: int, indices: Sequence[Array]) -> Array:
    """Index the axes from `first` on. JAX reads none that may be empty, so such a one is padded."""
    at = list(indices)
    for n, size in enumerate(x.shape[first : first + len(at)]):
        if is_symbolic(size) and not surely_le(1, size):
            at[n] = jnp.where(at[n] < 0, at[n] + size, at[n])
            x = pad(x, [(0, int(axis == first + n)) for axis in range(x.ndim)], None)
    return x.at[(*[slice(None)] * first, *at)].get(mode="clip")


def grid(shape: Sequence[Dim]) -> list[Array]:
    """As `jnp.indices`, which takes no free sizes."""
    return [lax.broadcasted_iota(np.int32, shape, axis) for axis in range(len(shape))]


def coordinates(indices: Array) -> tuple[Array, ...]:
    """The last axis of `indices`, as an index into the leading axes of an array."""
    return tuple(indices[..., position] for position in range(indices.shape[-1]))


def over_batch(function: Any, batch_axes: int) -> Any:
    for _ in range(batch_axes):
        function = jax.vmap(function)
    return function


def gather_nd(x: Array, indices: Array, batch_axes: int = 0) -> Array:
    return over_batch(lambda x, at: _read(x, 0, coordinates(at)), batch_axes)(x, indices)


def pad(x: Value, widths: Sequence[tuple[Dim, Dim]], fill: Value) -> Array:
    """With a constant. Negative widths crop."""
    x = to_jax(x)
    value = jnp.zeros((), x.dtype) if fill is None else to_jax(fill).reshape(()).astype(x.dtype)
    return lax.pad(x, value, [(low, high, 0) for low, high in widths])


def pad_with_own(x: Array, widths: Sequence[tuple[Dim, Dim]], mode: str) -> Array:
    """With the elements at the edges, in one of NumPy's modes."""
    for size, width in ((size, width) for size, pair in zip(x.shape, widths) for width in pair):
        if mode != "edge" and width != 0:
            expect(size - (mode == "reflect"), width)
    return jnp.pad(x, widths, mode)


def unique(x: np.ndarray, axis: int | None, in_order: bool) -> list[np.ndarray]:
    """The distinct values, where each first stands, which each element is, and their counts."""
    values, first, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(first)) if in_order else np.argsort(first)
    return [
        values.take(order, axis),
        first[order],
        np.argsort(order)[inverse.ravel()],
        counts[order],
    ]


def reverse_sequences(x: Array, lengths: Array, time_axis: int, batch_axis: int) -> Array:
    """Reverse the first `lengths[b]` steps of each sequence."""
    moved = jnp.moveaxis(x, (time_axis, batch_axis), (0, 1))
    time = jnp.arange(moved.shape[0])[:, None]
    source = jnp.where(time < lengths, lengths - 1 - time, time)
    turned = moved[source, jnp.arange(moved.shape[1])]
    return jnp.moveaxis(turned, (0, 1), (time_axis, batch_axis))
