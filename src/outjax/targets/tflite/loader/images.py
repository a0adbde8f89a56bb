"""Convolutions, pools and resizing. The layout is batch, space, channels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from outjax.loading import windows
from outjax.loading.graphs import Rule
from outjax.loading.values import Value, namespace, numbers
from outjax.targets.tflite.loader.table import RULES

_LAYOUTS = {4: ("NHWC", "HWIO", "NHWC"), 5: ("NDHWC", "DHWIO", "NDHWC")}
_PADDINGS = ("SAME", "VALID")


def _biased(y: Array, bias: Value) -> Array:
    return y if bias is None else y + bias


def _convolve(
    x: Array,
    kernel: Array,
    bias: Value = None,
    *,
    padding: int = 0,
    stride_d: int = 1,
    stride_h: int = 1,
    stride_w: int = 1,
    dilation_d_factor: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
) -> Array:
    """The kernel's axes are space, inputs, outputs."""
    strides = (stride_d, stride_h, stride_w)[5 - x.ndim :]
    dilations = (dilation_d_factor, dilation_h_factor, dilation_w_factor)[5 - x.ndim :]
    if _PADDINGS[padding] == "VALID":
        windows.expect_room(x.shape[1:], [(k - 1) * d + 1 for k, d in zip(kernel.shape, dilations)])
    layout, groups = _LAYOUTS[x.ndim], x.shape[-1] // kernel.shape[-2]
    y = lax.conv_general_dilated(
        x, kernel, strides, _PADDINGS[padding], None, dilations, layout, groups
    )
    return _biased(y, bias)


RULES["CONV_3D"] = Rule(_convolve)


@RULES.add("CONV_2D")
def _load_conv_2d(x: Array, kernel: Array, bias: Value = None, **window: int) -> Array:
    return _convolve(x, kernel.transpose(1, 2, 3, 0), bias, **window)


@RULES.add("DEPTHWISE_CONV_2D")
def _load_depthwise_conv_2d(x: Array, kernel: Array, bias: Value = None, **window: int) -> Array:
    return _convolve(x, kernel.transpose(1, 2, 0, 3), bias, **window)


def _transposed(
    shape: Value,
    kernel: Array,
    x: Array,
    bias: Value = None,
    *,
    padding: int = 0,
    stride_d: int = 1,
    stride_h: int = 1,
    stride_w: int = 1,
) -> Array:
    """The kernel's axes are space, outputs, inputs."""
    strides = (stride_d, stride_h, stride_w)[5 - x.ndim :]
    amounts = []
    for size, length, extent, stride in zip(x.shape[1:], numbers(shape)[1:], kernel.shape, strides):
        low = windows.same_padding(length, extent, stride)[0] if _PADDINGS[padding] == "SAME" else 0
        amounts.append((extent - 1 - low, length + low - (size - 1) * stride - 1))
    flipped, ones = jnp.flip(kernel.mT, range(len(strides))), [1] * len(strides)
    y = windows.convolve(x, flipped, ones, amounts, strides, None, _LAYOUTS[x.ndim])
    return _biased(y, bias)


RULES["CONV_3D_TRANSPOSE"] = Rule(_transposed, static=(0,))


@RULES.add("TRANSPOSE_CONV", static=(0,))
def _load_transpose_conv(shape: Value, kernel: Array, *others: Value, **window: Any) -> Array:
    return _transposed(shape, kernel.transpose(1, 2, 0, 3), *others, **window)


@RULES.add("Convolution2DTransposeBias (custom)")
def _load_media_pipe_transpose_conv(
    x: Array, kernel: Array, bias: Array, *, output_shape: list[int], **window: Any
) -> Array:
    return _load_transpose_conv(output_shape, kernel, x, bias, **window)


def _pool(
    function: Any,
    x: Array,
    *,
    filter_height: int,
    filter_width: int,
    padding: int = 0,
    stride_h: int = 1,
    stride_w: int = 1,
) -> Array:
    window, strides = (1, filter_height, filter_width, 1), (1, stride_h, stride_w, 1)
    if _PADDINGS[padding] == "VALID":
        windows.expect_room(x.shape, window)
    return function(
        x, window, strides, lax.padtype_to_pads(x.shape, window, strides, _PADDINGS[padding])
    )


def _root_mean_square(x: Array, *window: Any) -> Array:
    return jnp.sqrt(windows.average_pool(x * x, *window))


RULES["MAX_POOL_2D"] = Rule(functools.partial(_pool, windows.max_pool))
RULES["AVERAGE_POOL_2D"] = Rule(functools.partial(_pool, windows.average_pool))
RULES["L2_POOL_2D"] = Rule(functools.partial(_pool, _root_mean_square))


def _sources(size: Any, length: Any, align_corners: bool, offset: float) -> Value:
    """In float32, as the kernels have it, since rounding decides which element is nearest."""
    before, after, index = windows.as_floats(size, length)
    xp = namespace(index)
    if align_corners:
        before, after = xp.where(after > 1, before - 1, before), xp.maximum(after - 1, 1)
    return (index.astype(xp.float32) + offset) * (xp.float32(before) / xp.float32(after))


@RULES.add("RESIZE_BILINEAR", static=(1,))
def _load_resize_bilinear(
    x: Array, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    if half_pixel_centers:
        return jax.image.resize(x, (x.shape[0], *numbers(size), x.shape[3]), "linear", False)
    for axis, length in enumerate(numbers(size), 1):
        x = windows.interpolate(x, axis, _sources(x.shape[axis], length, align_corners, 0))
    return x


@RULES.add("RESIZE_NEAREST_NEIGHBOR", static=(1,))
def _load_resize_nearest_neighbor(
    x: Array, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    for axis, length in enumerate(numbers(size), 1):
        if not align_corners and (factor := windows.whole_factor(x.shape[axis], length)):
            x = jnp.repeat(x, factor, axis)
            continue
        sources = _sources(x.shape[axis], length, align_corners, 0.5 * half_pixel_centers)
        x = windows.take_nearest(x, axis, namespace(sources).floor(sources + 0.5 * align_corners))
    return x
