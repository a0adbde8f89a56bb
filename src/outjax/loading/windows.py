"""Pooling and resampling along chosen axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir.sizes import Dim, is_static
from outjax.loading.arithmetic import bounds, widened
from outjax.loading.obstacles import expect
from outjax.loading.values import Value, is_float, is_known, namespace

Padding: TypeAlias = Sequence[tuple[Dim, Dim]]


def same_padding(size: Dim, extent: int, stride: int) -> tuple[Dim, Dim]:
    """What gives `ceil(size / stride)` windows, with the odd element at the end."""
    total = jax.core.max_dim(((size + stride - 1) // stride - 1) * stride + extent - size, 0)
    return total // 2, total - total // 2


def expect_room(sizes: Sequence[Dim], extents: Sequence[int], padding: Padding = ()) -> None:
    """Runtimes refuse a window that does not fit once."""
    for size, extent, pair in zip(sizes, extents, padding or [(0, 0)] * len(sizes)):
        expect(size + sum(pair), extent)


def convolve(
    x: Array,
    kernel: Array,
    strides: Sequence[int],
    padding: Padding,
    spread: Sequence[int] | None,
    dilations: Sequence[int] | None,
    layout: Any,
    *groups: Any,
    **options: Any,
) -> Array:
    """`lax.conv_general_dilated`, whose padding cannot depend on free sizes unless it is SAME."""
    layout, stated = lax.conv_dimension_numbers(x.shape, kernel.shape, layout), padding
    axes, ones = layout.lhs_spec[2:], [1] * len(padding)
    if not all(map(is_static, padding)):
        extents = [
            (kernel.shape[n] - 1) * d + 1 for n, d in zip(layout.rhs_spec[2:], dilations or ones)
        ]
        same = lax.padtype_to_pads([x.shape[n] for n in axes], extents, strides, "SAME")
        own = list(map(same_padding, (x.shape[n] for n in axes), extents, strides))
        if list(padding) in (same, own) and list(spread or ones) == ones:
            stated, spread = "SAME", None  # type: ignore[assignment]
        else:
            widths = {n: (*pair, gap - 1) for n, pair, gap in zip(axes, padding, spread or ones)}
            x = lax.pad(
                x, jnp.zeros((), x.dtype), [widths.get(n, (0, 0, 0)) for n in range(x.ndim)]
            )
            stated, spread = [(0, 0)] * len(axes), None
    return lax.conv_general_dilated(
        x, kernel, strides, stated, spread, dilations, layout, *groups, **options
    )


def max_pool(x: Array, window: Any, strides: Any, padding: Padding, dilations: Any = None) -> Array:
    least = np.array(bounds(x.dtype)[0], x.dtype)
    return lax.reduce_window(x, least, lax.max, window, strides, padding, None, dilations)


def sum_pool(x: Array, window: Any, strides: Any, padding: Padding, dilations: Any = None) -> Array:
    zero = np.zeros((), x.dtype)
    return lax.reduce_window(x, zero, lax.add, window, strides, padding, None, dilations)


def average_pool(
    x: Array,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    dilations: Any = None,
    counted: Padding | None = None,
) -> Array:
    """Divides by the elements of `x` in each window, and of the `counted` part of the padding."""
    total = sum_pool(x, window, strides, padding, dilations)
    counted = counted or [(0, 0)] * x.ndim
    rest = [(low - a, high - b) for (low, high), (a, b) in zip(padding, counted)]
    if all(pair == (0, 0) for pair in rest):
        return total / int(np.prod(window))
    sizes = [
        1 if (extent, stride, tuple(pair)) == (1, 1, (0, 0)) else size + sum(extra)
        for size, extra, extent, stride, pair in zip(x.shape, counted, window, strides, padding)
    ]
    return total / sum_pool(jnp.ones(sizes, x.dtype), window, strides, rest, dilations)


def as_floats(before: Dim, after: Dim) -> tuple[Any, Any, Value]:
    """An axis's old and new lengths as numbers, and the new positions."""
    if is_static([before, after]):
        return before, after, np.arange(after, dtype=np.float64)
    return (
        jnp.asarray(before, jnp.float32),
        jnp.asarray(after, jnp.float32),
        jnp.arange(after, dtype=jnp.float32),
    )


def whole_factor(before: Dim, after: Dim) -> int | None:
    factor = after // before
    return factor if isinstance(factor, int) and factor * before == after else None


def take_nearest(x: Array, axis: int, rounded: Value) -> Array:
    """The elements at whole-numbered positions, clamped to the axis."""
    size = x.shape[axis]
    indices = namespace(rounded).clip(rounded.astype(np.int32), 0, size - 1)
    if is_known(indices) and size and len(indices) % size == 0:
        factor = len(indices) // size
        if np.array_equal(indices, np.arange(len(indices)) // factor):
            return x if factor == 1 else jnp.repeat(x, factor, axis)
    return jnp.take(x, indices, axis, mode="clip")


def triangle(distance: Value) -> Value:
    return namespace(distance).maximum(1 - abs(distance), 0)


def cubic(distance: Value, a: float) -> Value:
    d, where = abs(distance), namespace(distance).where
    far = where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0)
    return where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, far)


def interpolate(
    x: Array,
    axis: int,
    positions: Value,
    kernel: Callable[[Value], Value] = triangle,
    reach: int = 1,
    exclude_outside: bool = False,
) -> Array:
    """Weigh the `reach` elements on each side of each position. The edges repeat."""
    xp = namespace(positions)
    taps = xp.floor(positions) + np.arange(1 - reach, reach + 1)[:, None]
    weights = kernel(taps - positions)
    if exclude_outside:
        weights = xp.where((taps >= 0) & (taps < x.shape[axis]), weights, 0)
    weights = (weights / weights.sum(0)).astype(x.dtype if is_float(x.dtype) else np.float32)
    along_axis = (slice(None),) + (None,) * (x.ndim - 1 - axis)
    terms = (take_nearest(x, axis, tap) * weight[along_axis] for tap, weight in zip(taps, weights))
    return functools.reduce(jnp.add, terms)


def local_response_norm(
    x: Array, axis: int, before: int, after: int, bias: float, alpha: float, beta: float
) -> Array:
    window, padding = [1] * x.ndim, [(0, 0)] * x.ndim
    window[axis], padding[axis] = before + after + 1, (before, after)
    squares = sum_pool(jnp.square(widened(x)), window, [1] * x.ndim, padding)
    return (x / (bias + alpha * squares) ** beta).astype(x.dtype)
