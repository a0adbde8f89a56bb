"""Convolutions and their transposes."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax import ops
from outjax.ir import Node
from outjax.ir.sizes import is_static
from outjax.ops.images import window_taps
from outjax.ops.shapes import Axes, Padding
from outjax.passes.legalise.support import requires, static_shapes
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.shapes import sliced
from outjax.targets.tflite.rules.table import RULES
from outjax.targets.tflite.rules.weights import (
    add_remaining_bias,
    as_float32,
    constant_bias,
    constant_weights,
    weights_of,
)
from outjax.targets.tflite.rules.windows import (
    as_image,
    float_image,
    pad_space,
    padding_mode,
    pair,
    planar,
    planar_shape,
    solid,
    undilated,
    window_attrs,
)
from outjax.targets.tflite.writer import Writer

_MOST_PHASES = 16
_WHOLE_KERNELS = (3, 4, 9, 25)


def _unclamped(out: Writer, y: Tensor) -> Tensor:
    """Built-in convolutions clamp infinities to the largest float, which alone overflows here."""
    nudged = out.elementwise("ADD", y, out.elementwise("MUL", y, 2.0**-23))
    return out.elementwise("ADD", y, out.elementwise("MUL", nudged, 2.0**-60))


_fixed_kernel = requires("a kernel of fixed size", lambda node: is_static(node.inputs[1].shape))


def _kernel(out: Writer, node: Node, order: Axes = (0, 1, 2, 3)) -> Tensor:
    kernel = node.inputs[1]
    if (weights := weights_of(kernel)) is None:
        return out.transpose(as_image(out, kernel), order)
    return as_float32(out, weights.reshape(planar_shape(kernel.shape)).transpose(order))


def _spreads_nan(node: Node) -> bool:
    """With one channel, XNNPACK fills a short kernel up with zeros, which a NaN beside it meets."""
    x, kernel, _ = node.inputs
    is_filled_up = kernel.size < max(_WHOLE_KERNELS) and kernel.size not in _WHOLE_KERNELS
    is_single = x.shape[-1] == node.shape[-1] == 1
    return is_single and is_filled_up and weights_of(kernel) is not None


@RULES.lowers(ops.conv, when=planar & _fixed_kernel & requires("one channel", _spreads_nan))
def _with_a_spare_channel(x: Array, kernel: Array, bias: Array, **attrs: Any) -> Array:
    return ops.conv(x, jnp.concatenate([kernel, kernel]), bias.reshape(()), **attrs)[..., :1]


@RULES.emits(
    ops.conv, when=planar & _fixed_kernel & requires("channels", lambda n: not _spreads_nan(n))
)
def _emit_conv(out: Writer, node: Node) -> Tensor:
    x, kernel = as_image(out, node.inputs[0]), _kernel(out, node)
    strides, padding, dilation = window_attrs(node)
    mode = padding_mode(x.shape[1:3], kernel.shape[1:3], strides, padding, dilation)
    x = x if mode else pad_space(out, x, padding)
    name, options, channels = "CONV_2D", {}, kernel.shape[0]
    if node.attrs["groups"] > 1 and kernel.shape[3] == 1:
        name, options = "DEPTHWISE_CONV_2D", {"depth_multiplier": channels // x.shape[3]}
        kernel = _kernel(out, node, (3, 1, 2, 0))
    y = out.builtin(
        name,
        [x, kernel, constant_bias(node.inputs[2], channels)],
        node.type.with_shape(planar_shape(node.shape)),
        padding=mode or "VALID",
        stride_h=strides[0],
        stride_w=strides[1],
        dilation_h_factor=dilation[0],
        dilation_w_factor=dilation[1],
        **options,
    )
    y = y if kernel.is_constant else _unclamped(out, y)
    return add_remaining_bias(out, out.reshape(y, node.shape), node.inputs[2])


@RULES.lowers(ops.conv, when=solid & _fixed_kernel)
def _by_planes(x: Array, kernel: Array, bias: Array, **attrs: Any) -> Array:
    """A sum over the kernel's first axis, with the input's first axis in the batch."""
    first = {name: attrs[name][0] for name in ("strides", "padding", "dilation")}
    others = {**attrs, **{name: attrs[name][1:] for name in first}}
    ones = (1,) * (x.ndim - 2)
    x = jnp.pad(x, ((0, 0), first["padding"], *((0, 0),) * len(ones)))
    window = (kernel.shape[1], first["strides"], first["dilation"])
    planes = list(window_taps(x, *((1, value, *ones) for value in window)))
    terms = [
        ops.conv(lax.collapse(plane, 0, 2), kernel[:, n], jnp.zeros(()) if n else bias, **others)
        for n, plane in enumerate(planes)
    ]
    return functools.reduce(jnp.add, terms).reshape(*planes[0].shape[:2], *terms[0].shape[1:])


def _is_plain_transpose(node: Node) -> bool:
    window, strides = node.inputs[1].shape[1:-1], node.attrs["strides"]
    crops = all(low >= 0 and high >= 0 for low, high in node.attrs["crop"])
    return node.attrs["groups"] == 1 and crops and all(s <= k for s, k in zip(strides, window))


@RULES.emits(
    ops.conv_transpose,
    when=planar
    & static_shapes
    & undilated
    & constant_weights
    & requires("one group, and windows that leave no gap", _is_plain_transpose),
)
def _emit_conv_transpose(out: Writer, node: Node) -> Tensor:
    x, kernel = as_image(out, node.inputs[0]), _kernel(out, node)
    strides, crop = pair(node.attrs["strides"]), pair(node.attrs["crop"], (0, 0))
    shape = batch, *space, channels = planar_shape(node.shape)
    # SAME is the padding of the convolution that this one transposes.
    is_same = tuple(lax.padtype_to_pads(space, kernel.shape[1:3], strides, "SAME")) == crop
    is_same &= all(-(-n // s) == length for n, s, length in zip(space, strides, x.shape[1:3]))
    whole = (batch, *(low + n + high for n, (low, high) in zip(space, crop)), channels)
    written = shape if is_same else whole
    y = out.builtin(
        "TRANSPOSE_CONV",
        [out.sizes(written), kernel, x, constant_bias(node.inputs[2], channels)],
        node.type.with_shape(written),
        padding="SAME" if is_same else "VALID",
        stride_h=strides[0],
        stride_w=strides[1],
    )
    if written != shape:
        y = sliced(out, y, (0, crop[0][0], crop[1][0], 0), shape, (1, 1, 1, 1))
    return add_remaining_bias(out, out.reshape(y, node.shape), node.inputs[2])


_has_few_phases = requires(
    "small strides", lambda node: 1 < math.prod(node.attrs["strides"]) <= _MOST_PHASES
)


@RULES.lowers(ops.conv_transpose, when=float_image & undilated & _fixed_kernel & _has_few_phases)
def _by_phases(
    x: Array, kernel: Array, bias: Array, *, strides: Axes, crop: Padding, **attrs: Any
) -> Array:
    """Results a stride apart come from one convolution, with the taps that lie a stride apart."""
    window, rank = kernel.shape[1:-1], len(strides)
    reach = [(size - 1) // stride for size, stride in zip(window, strides)]
    counts = [length + extra for length, extra in zip(x.shape[1:-1], reach)]

    def phase(offsets: Axes) -> Array:
        taps = kernel[:, *(slice(offset, None, step) for offset, step in zip(offsets, strides))]
        if not taps.size:
            return jnp.zeros((x.shape[0], *counts, kernel.shape[0]), x.dtype)
        padding = tuple((size - 1, extra) for size, extra in zip(taps.shape[1:-1], reach))
        flipped, zero = lax.rev(taps, range(1, rank + 1)), jnp.zeros((), x.dtype)
        return ops.conv(x, flipped, zero, strides=(1,) * rank, padding=padding, **attrs)

    y = jnp.concatenate([phase(offsets) for offsets in np.ndindex(strides)], -1)
    y = y.reshape(x.shape[0], *counts, *strides, kernel.shape[0])
    y = y.transpose(0, *(1 + axis + shift for axis in range(rank) for shift in (0, rank)), -1)
    y = y.reshape(x.shape[0], *(n * stride for n, stride in zip(counts, strides)), kernel.shape[0])
    surplus = [(extra + 1) * stride - size for extra, stride, size in zip(reach, strides, window)]
    edges = [(-low, -high - extra, 0) for (low, high), extra in zip(crop, surplus)]
    return lax.pad(y, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)]) + bias
