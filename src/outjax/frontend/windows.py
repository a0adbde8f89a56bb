"""Rules for convolutions and windowed reductions."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax import ops
from outjax.frontend.arithmetic import accumulation_dtype, cast
from outjax.frontend.importer import Importer, expand, plain, rule
from outjax.ir import Node, Shape
from outjax.ir.sizes import is_static, surely_le
from outjax.ir.types import is_float
from outjax.ops.images import conv_by_products, image_shape, space_of, unfold, window_taps
from outjax.ops.shapes import Axes, Padding


def _never_negative(padding: Padding) -> bool:
    return all(surely_le(0, amount) for edges in padding for amount in edges)


def _convolution(
    x: Array,
    kernel: Array,
    *,
    layouts: tuple[Axes, Axes, Axes],
    strides: Axes,
    padding: Padding,
    input_dilation: Axes,
    dilation: Axes,
    groups: int,
    batch_groups: int,
) -> Array:
    last = layouts[0][1] == x.ndim - 1
    x_order, kernel_order, y_order = (image_shape(n, c, space, last) for n, c, *space in layouts)
    x, kernel, zero = x.transpose(x_order), kernel.transpose(kernel_order), jnp.zeros((), x.dtype)
    if batch_groups != 1:
        channel_axis = x.ndim - 1 if last else 1
        x = x.reshape(batch_groups, x.shape[0] // batch_groups, *x.shape[1:])
        x = jnp.moveaxis(x, 0, channel_axis)
        x, groups = lax.collapse(x, channel_axis, channel_axis + 2), batch_groups
    attrs = {"dilation": dilation, "groups": groups, "channels_last": last}
    # No runtime's operator takes these as operands.
    is_fixed = is_static((*strides, *input_dilation, *dilation, groups))
    if is_fixed and any(step > 1 for step in input_dilation):
        reach = [(size - 1) * step for size, step in zip(space_of(kernel.shape, last), dilation)]
        crop = tuple((r - low, r - high) for r, (low, high) in zip(reach, padding))
        kernel = lax.rev(kernel, space_of(range(x.ndim), last))
        y = ops.conv_transpose(x, kernel, zero, strides=input_dilation, crop=crop, **attrs)
        y = lax.slice(y, (0,) * y.ndim, y.shape, image_shape(1, 1, strides, last))
    else:
        if not _never_negative(padding) or any(step != 1 for step in input_dilation):
            edges = [(low, high, step - 1) for (low, high), step in zip(padding, input_dilation)]
            x = lax.pad(x, zero, image_shape((0, 0, 0), (0, 0, 0), edges, last))
            padding = ((0, 0),) * len(padding)
        convolve = ops.conv if is_fixed else conv_by_products
        y = convolve(x, kernel, zero, strides=strides, padding=padding, **attrs)
    return y.transpose(np.argsort(y_order))


@rule("conv_general_dilated")
def _import_conv_general_dilated(b: Importer, x: Node, kernel: Node, **params: Any) -> Node:
    [result] = b.results
    if 0 in (result.size, x.size, kernel.size):
        return b.filled(0, result)
    dtype = accumulation_dtype(x, kernel, result.dtype)
    x, kernel = cast(b, x, dtype), cast(b, kernel, dtype)
    layouts = plain(tuple(params["dimension_numbers"]))
    window = {
        "strides": params["window_strides"],
        "padding": params["padding"],
        "input_dilation": params["lhs_dilation"],
        "dilation": params["rhs_dilation"],
    }
    if x.rank == 2:
        x, kernel = (b(ops.reshape, a, shape=(*a.shape, 1)) for a in (x, kernel))
        layouts = tuple((*layout, 2) for layout in layouts)
        window = dict.fromkeys(window, (1,)) | {"padding": ((0, 0),)}
    groups = {"groups": params["feature_group_count"], "batch_groups": params["batch_group_count"]}
    [y] = expand(b, _convolution, x, kernel, layouts=layouts, **window, **groups)
    return cast(b, y, result.dtype)


def _neutral(combine: str, dtype: np.dtype) -> Any:
    if combine == "sum":
        return 0
    if dtype.kind == "b":
        return combine == "min"
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.inf if combine == "min" else -np.inf
    return getattr(jnp.iinfo(dtype), "max" if combine == "min" else "min")


def _pool(x: Array, combine: str, moving: list[int], **window: tuple) -> Array:
    """Axes before the moving ones become the batch, and one side of them the channels."""
    last = x.ndim - 1 not in moving
    first, end = moving[0], moving[-1] + 1
    if x.ndim == 4 and first >= (1 if last else 2):
        first, end = (1, 3) if last else (2, 4)
    before, space, after = x.shape[:first], x.shape[first:end], x.shape[end:]
    batch, channels = (before, after) if last else (before[:-1], before[-1:])
    image = x.reshape(image_shape(math.prod(batch), math.prod(channels), space, last))
    attrs = {name: value[first:end] for name, value in window.items()}
    if combine == "min":
        pooled = -ops.max_pool(-image, **attrs, channels_last=last)
    else:
        pool = ops.sum_pool if combine == "sum" else ops.max_pool
        pooled = pool(image, **attrs, channels_last=last)
    return pooled.reshape(*before, *space_of(pooled.shape, last), *after)


def _windowed(
    x: Array,
    *,
    combine: str,
    window: Shape,
    strides: Axes,
    padding: Padding,
    input_dilation: Axes,
    dilation: Axes,
) -> Array:
    free = [n for n in range(x.ndim) if not is_static((window[n], strides[n], dilation[n]))]
    pads_itself = is_float(x.dtype) and not free and _never_negative(padding)
    if not pads_itself or any(step != 1 for step in input_dilation):
        edges = [(low, high, step - 1) for (low, high), step in zip(padding, input_dilation)]
        x = lax.pad(x, jnp.asarray(_neutral(combine, x.dtype), x.dtype), edges)
        padding = ((0, 0),) * x.ndim
    for n in free:
        x = unfold(x, n, window[n], strides[n], dilation[n])
        x = getattr(jnp, combine)(x, n + 1).astype(x.dtype)
        window, strides, dilation = ((*v[:n], 1, *v[n + 1 :]) for v in (window, strides, dilation))
    moving = [n for n in range(x.ndim) if (window[n], strides[n], padding[n]) != (1, 1, (0, 0))]
    if all((window[n], padding[n]) == (x.shape[n], (0, 0)) for n in moving):
        return getattr(jnp, combine)(x, moving, keepdims=True).astype(x.dtype)
    if not is_float(x.dtype):
        pair = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}[combine]
        return functools.reduce(pair, window_taps(x, window, strides, dilation))
    return _pool(
        x, combine, moving, window=window, strides=strides, padding=padding, dilation=dilation
    )


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _import_reduce_window(b: Importer, x: Node, **params: Any) -> Node | list[Node]:
    combine = b.eqn.primitive.name.removeprefix("reduce_window_")
    if 0 in (x.size, b.results[0].size):
        return b.filled(_neutral(combine, x.dtype), b.results[0])
    return expand(
        b,
        _windowed,
        x,
        combine=combine,
        window=params["window_dimensions"],
        strides=params["window_strides"],
        padding=params["padding"],
        input_dilation=params["base_dilation"],
        dilation=params["window_dilation"],
    )
