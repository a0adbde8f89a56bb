"""Convolutions, pools and resizing.

Arrays are `[batch, channels, *space]`, or `[batch, *space, channels]` with `channels_last`. A
kernel is laid out like its input, with output channels in the batch's place. A bias is `[out]` or
a scalar. No padding is negative.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, core, lax

from outjax.ir import Dim, Shape, Trait, Type
from outjax.ir.sizes import is_static
from outjax.ir.types import I32
from outjax.ops.declare import core_op, defined_op, high_level_op
from outjax.ops.indexing import lookup
from outjax.ops.shapes import Axes, Padding, reshape, strided_slice


def space_of(shape: Sequence[Any], channels_last: bool) -> tuple[Any, ...]:
    return tuple(shape[1:-1] if channels_last else shape[2:])


def channels_of(shape: Sequence[Any], channels_last: bool) -> Any:
    return shape[-1 if channels_last else 1]


def image_shape(batch: Any, channels: Any, space: Sequence[Any], channels_last: bool) -> Shape:
    return (batch, *space, channels) if channels_last else (batch, channels, *space)


def window_counts(
    space: Shape, window: Shape, strides: Axes, padding: Padding, dilation: Axes
) -> Shape:
    """How many windows fit along each axis."""
    return tuple(
        core.max_dim(0, (length + low + high - (size - 1) * step - 1) // stride + 1)
        for length, size, stride, (low, high), step in zip(
            space, window, strides, padding, dilation
        )
    )


def window_taps(x: Array, window: Shape, strides: Axes, dilation: Axes) -> Iterator[Array]:
    """For each position within a window over all axes, that element of every window."""
    counts = window_counts(x.shape, window, strides, ((0, 0),) * x.ndim, dilation)
    for position in itertools.product(*map(range, window)):
        starts = [offset * step for offset, step in zip(position, dilation)]
        yield strided_slice(x, starts=tuple(starts), sizes=counts, strides=tuple(strides))


def unfold(x: Array, axis: int, window: Dim, stride: Dim, dilation: Dim) -> Array:
    """One axis as two: the windows, and the elements of each. Any of the sizes may be free."""
    [count] = window_counts((x.shape[axis],), (window,), (stride,), ((0, 0),), (dilation,))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if window == stride and dilation == 1:
        whole = (*before, count * window, *after)
        x = strided_slice(x, starts=(0,) * x.ndim, sizes=whole, strides=(1,) * x.ndim)
        return reshape(x, shape=(*before, count, window, *after))
    firsts, offsets = (
        lax.iota(I32, n) * jnp.asarray(step, I32)
        for n, step in ((count, stride), (window, dilation))
    )
    return lookup(x, firsts[:, None] + offsets, axis=axis)


def _with_bias(y: Array, bias: Array, channels_last: bool) -> Array:
    return y + (bias if channels_last else bias.reshape(bias.shape + (1,) * (y.ndim - 2)))


def _convolve(x: Array, kernel: Array, channels_last: bool, **options: Any) -> Array:
    axes = range(x.ndim)
    layout = (0, channels_of(axes, channels_last), *space_of(axes, channels_last))
    numbers = lax.ConvDimensionNumbers(layout, layout, layout)
    return lax.conv_general_dilated(x, kernel, dimension_numbers=numbers, **options)


def _conv_type(
    x: Type, kernel: Type, bias: Type, *, groups: int, channels_last: bool, **window: Any
) -> Type:
    space = window_counts(*(space_of(a.shape, channels_last) for a in (x, kernel)), **window)
    return x.with_shape(image_shape(x.shape[0], kernel.shape[0], space, channels_last))


@core_op(_conv_type, Trait.HIGH_LEVEL | Trait.SIGN_AGNOSTIC)
def conv(
    x: Array,
    kernel: Array,
    bias: Array,
    *,
    strides: Axes,
    padding: Padding,
    dilation: Axes,
    groups: int,
    channels_last: bool,
) -> Array:
    y = _convolve(
        x,
        kernel,
        channels_last,
        window_strides=strides,
        padding=padding,
        rhs_dilation=dilation,
        feature_group_count=groups,
    )
    return _with_bias(y, bias, channels_last)


@conv.define
def conv_by_products(
    x: Array,
    kernel: Array,
    bias: Array,
    *,
    strides: Axes,
    padding: Padding,
    dilation: Axes,
    groups: int,
    channels_last: bool,
) -> Array:
    """One matrix product for each position in the kernel, or one for all if that is not fixed."""
    if not channels_last:
        x, kernel = jnp.moveaxis(x, 1, -1), jnp.moveaxis(kernel, 1, -1)
    x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    outputs, *window, inputs = kernel.shape
    weights = reshape(kernel, shape=(groups, outputs // groups, math.prod(window), inputs))
    if is_static((*window, *strides, *dilation)):
        taps = window_taps(x, (1, *window, 1), (1, *strides, 1), (1, *dilation, 1))
        grouped = (reshape(tap, shape=(*tap.shape[:-1], groups, inputs)) for tap in taps)
        products = (
            jnp.einsum("...gi,goi->...go", tap, weights[:, :, n]) for n, tap in enumerate(grouped)
        )
        y = functools.reduce(jnp.add, products)
    else:
        for axis, sizes in enumerate(zip(window, strides, dilation)):
            x = unfold(x, 1 + 2 * axis, *sizes)
        x = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1)
        patches = reshape(x, shape=(*x.shape[: 1 + len(window)], math.prod(window), groups, inputs))
        y = jnp.einsum("...kgi,goki->...go", patches, weights)
    y = reshape(y, shape=(*y.shape[:-2], outputs)) + bias
    return y if channels_last else jnp.moveaxis(y, -1, 1)


def _conv_transpose_type(
    x: Type,
    kernel: Type,
    bias: Type,
    *,
    strides: Axes,
    crop: Padding,
    dilation: Axes,
    groups: int,
    channels_last: bool,
) -> Type:
    lengths, window = (space_of(a.shape, channels_last) for a in (x, kernel))
    space = [
        (length - 1) * stride + (size - 1) * step + 1 - low - high
        for length, size, stride, (low, high), step in zip(lengths, window, strides, crop, dilation)
    ]
    return x.with_shape(image_shape(x.shape[0], kernel.shape[0], space, channels_last))


@high_level_op(_conv_transpose_type, Trait.SIGN_AGNOSTIC)
def conv_transpose(
    x: Array,
    kernel: Array,
    bias: Array,
    *,
    strides: Axes,
    crop: Padding,
    dilation: Axes,
    groups: int,
    channels_last: bool,
) -> Array:
    """Adds `x[i] * kernel[k]` at `i * stride + k * dilation`. A negative `crop` adds zeros."""
    reach = [
        (size - 1) * step for size, step in zip(space_of(kernel.shape, channels_last), dilation)
    ]
    dilated = [(r - low, r - high, s - 1) for r, (low, high), s in zip(reach, crop, strides)]
    x = lax.pad(
        x, jnp.zeros((), x.dtype), image_shape((0, 0, 0), (0, 0, 0), dilated, channels_last)
    )
    return conv(
        x,
        lax.rev(kernel, space_of(range(x.ndim), channels_last)),
        bias,
        strides=(1,) * len(strides),
        padding=((0, 0),) * len(strides),
        dilation=dilation,
        groups=groups,
        channels_last=channels_last,
    )


def _pool_type(x: Type, *, channels_last: bool, count_padding: bool = True, **window: Any) -> Type:
    space = window_counts(space_of(x.shape, channels_last), **window)
    channels = channels_of(x.shape, channels_last)
    return x.with_shape(image_shape(x.shape[0], channels, space, channels_last))


def _pool_taps(
    x: Array, fill: Any, *, padding: Padding, channels_last: bool, **window: Any
) -> Iterator[Array]:
    x = jnp.pad(x, image_shape((0, 0), (0, 0), padding, channels_last), constant_values=fill)
    return window_taps(
        x, **{name: image_shape(1, 1, value, channels_last) for name, value in window.items()}
    )


@high_level_op(_pool_type)
def max_pool(x: Array, **attrs: Any) -> Array:
    """Of floats. Attributes: `window`, `strides`, `padding`, `dilation`, `channels_last`."""
    return functools.reduce(jnp.maximum, _pool_taps(x, -np.inf, **attrs))


@defined_op(_pool_type)
def sum_pool(x: Array, *, window: Shape, **attrs: Any) -> Array:
    """Not an average scaled back up, which would spoil sums of whole numbers."""
    last = attrs["channels_last"]
    channels = channels_of(x.shape, last)
    if not isinstance(channels, int):
        return functools.reduce(jnp.add, _pool_taps(x, 0, window=window, **attrs))
    ones = jnp.ones(image_shape(channels, 1, window, last), x.dtype)
    return conv(x, ones, jnp.zeros((), x.dtype), groups=channels, **attrs)


@high_level_op(_pool_type)
def avg_pool(x: Array, *, count_padding: bool, **attrs: Any) -> Array:
    """With the attributes of `max_pool`; `count_padding` says whether padding is averaged too."""
    total = sum_pool(x, **attrs)
    if count_padding:
        return total / math.prod(attrs["window"])
    last = attrs["channels_last"]
    ones = jnp.ones(image_shape(1, 1, space_of(x.shape, last), last), x.dtype)
    return total / functools.reduce(jnp.add, _pool_taps(ones, 0, **attrs))
