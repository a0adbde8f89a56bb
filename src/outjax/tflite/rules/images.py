"""Convolutions, pools and resizing. The kernels take `[batch, height, width, channels]`."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax import ops
from outjax.ir import Node, Op, Shape
from outjax.ir.sizes import is_static
from outjax.ir.types import F32
from outjax.ops.images import window_counts, window_taps
from outjax.ops.shapes import Axes, Padding
from outjax.passes.ranges import value_range
from outjax.passes.support import constant_operand, dtypes, requires, static_shapes
from outjax.tflite.model import Tensor
from outjax.tflite.rules.products import add_remaining_bias, constant_bias
from outjax.tflite.rules.shapes import padded, sliced
from outjax.tflite.rules.table import rules
from outjax.tflite.writer import Operand, Writer

_channels_last = dtypes(F32) & requires("channels last", lambda node: node.attrs["channels_last"])
_planar = _channels_last & requires("one or two axes of space", lambda node: node.rank in (3, 4))
_solid = _channels_last & requires("three axes of space or more", lambda node: node.rank > 4)
_undilated = requires("no dilation", lambda node: set(node.attrs["dilation"]) == {1})


def _pair(values: tuple, filler: Any = 1) -> tuple:
    """One axis of space is the width of an image of height 1."""
    return (filler,) * (2 - len(values)) + tuple(values)


def _image_shape(shape: Shape) -> Shape:
    return (shape[0], *_pair(shape[1:-1]), shape[-1])


def _as_image(out: Writer, x: Node) -> Tensor:
    return out.reshape(x, _image_shape(x.shape))


def _padding_mode(
    space: Shape, window: Shape, strides: Axes, padding: Padding, dilation: Axes
) -> str | None:
    """The kernels' name for a padding, if they have one that gives the same windows."""
    counts = window_counts(space, window, strides, padding, dilation)
    reach = [(size - 1) * step + 1 for size, step in zip(window, dilation)]
    for mode in ("VALID", "SAME"):
        named = tuple(lax.padtype_to_pads(space, reach, strides, mode))
        same_starts = all(a[0] == b[0] for a, b in zip(named, padding))
        if same_starts and window_counts(space, window, strides, named, dilation) == counts:
            return mode
    return None


def _window_attrs(node: Node) -> tuple[Axes, Padding, Axes]:
    attrs = node.attrs
    return _pair(attrs["strides"]), _pair(attrs["padding"], (0, 0)), _pair(attrs["dilation"])


def _pad_space(out: Writer, x: Tensor, padding: Padding, value: Operand = None) -> Tensor:
    return padded(out, x, ((0, 0), *padding, (0, 0)), value)


def _unclamped(out: Writer, y: Tensor) -> Tensor:
    """Built-in convolutions clamp infinities to the largest float, which alone overflows here."""
    nudged = out.elementwise("ADD", y, out.elementwise("MUL", y, 2.0**-23))
    return out.elementwise("ADD", y, out.elementwise("MUL", nudged, 2.0**-60))


_fixed_kernel = requires("a kernel of fixed size", lambda node: is_static(node.inputs[1].shape))


@rules.emits(ops.conv, when=_planar & _fixed_kernel)
def _(out: Writer, node: Node) -> Tensor:
    x, kernel = (_as_image(out, operand) for operand in node.inputs[:2])
    strides, padding, dilation = _window_attrs(node)
    mode = _padding_mode(x.shape[1:3], kernel.shape[1:3], strides, padding, dilation)
    x = x if mode else _pad_space(out, x, padding)
    name, options, channels = "CONV_2D", {}, kernel.shape[0]
    if node.attrs["groups"] > 1 and kernel.shape[3] == 1:
        name, options = "DEPTHWISE_CONV_2D", {"depth_multiplier": channels // x.shape[3]}
        kernel = out.transpose(kernel, (3, 1, 2, 0))
    y = out.builtin(
        name,
        [x, kernel, constant_bias(node.inputs[2], channels)],
        node.type.with_shape(_image_shape(node.shape)),
        padding=mode or "VALID",
        stride_h=strides[0],
        stride_w=strides[1],
        dilation_h_factor=dilation[0],
        dilation_w_factor=dilation[1],
        **options,
    )
    y = y if kernel.data else _unclamped(out, y)
    return add_remaining_bias(out, out.reshape(y, node.shape), node.inputs[2])


@rules.lowers(ops.conv, when=_solid & _fixed_kernel)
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


@rules.emits(
    ops.conv_transpose,
    when=_planar
    & static_shapes
    & _undilated
    & constant_operand(1)
    & requires("one group, and windows that leave no gap", _is_plain_transpose),
)
def _(out: Writer, node: Node) -> Tensor:
    x, kernel = (_as_image(out, operand) for operand in node.inputs[:2])
    strides, crop = _pair(node.attrs["strides"]), _pair(node.attrs["crop"], (0, 0))
    shape = batch, *space, channels = _image_shape(node.shape)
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


def _pool(out: Writer, name: str, x: Tensor, node: Node, mode: str | None) -> Tensor:
    window, strides = _pair(node.attrs["window"]), _pair(node.attrs["strides"])
    y = out.builtin(
        name,
        [x],
        node.type.with_shape(_image_shape(node.shape)),
        padding=mode or "VALID",
        stride_h=strides[0],
        stride_w=strides[1],
        filter_height=window[0],
        filter_width=window[1],
    )
    return out.reshape(y, node.shape)


def _pool_mode(node: Node) -> str | None:
    space = _pair(node.inputs[0].shape[1:-1])
    return _padding_mode(space, _pair(node.attrs["window"]), *_window_attrs(node))


def _has_real_window(node: Node) -> bool:
    return is_static(node.attrs["window"]) and math.prod(node.attrs["window"]) > 1


_pooled = _undilated & requires("a fixed window of several elements", _has_real_window)


@rules.emits(ops.max_pool, when=_planar & _pooled)
def _(out: Writer, node: Node) -> Tensor:
    x, mode = _as_image(out, node.inputs[0]), _pool_mode(node)
    if not mode:
        x = _pad_below_all(out, x, node)
    return _pool(out, "MAX_POOL_2D", x, node, mode)


def _pad_below_all(out: Writer, x: Tensor, node: Node) -> Tensor:
    """XNNPACK pads only with zeros."""
    padding, window = _window_attrs(node)[1], _pair(node.attrs["window"])
    amounts = [(n, size) for pair, size in zip(padding, window) for n in pair]
    each_window_meets_data = all(isinstance(n, int) and n < size for n, size in amounts)
    if each_window_meets_data and value_range(node.inputs[0])[0] >= 0:
        return _pad_space(out, x, padding)
    if not each_window_meets_data or not is_static(x.shape[1:3]):
        return _pad_space(out, x, padding, np.float32(-np.inf))
    border = np.pad(np.zeros(x.shape[1:3], F32), padding, constant_values=-np.inf)
    return out.elementwise("ADD", _pad_space(out, x, padding), border[None, :, :, None])


_counts_as_the_kernel_does = requires(
    "counted or standard padding", lambda node: node.attrs["count_padding"] or _pool_mode(node)
)


@rules.emits(ops.avg_pool, when=_planar & _pooled & _counts_as_the_kernel_does)
def _(out: Writer, node: Node) -> Tensor:
    x, mode = _as_image(out, node.inputs[0]), _pool_mode(node)
    if node.attrs["count_padding"] and mode != "VALID":
        x, mode = _pad_space(out, x, _window_attrs(node)[1]), None
    return _pool(out, "AVERAGE_POOL_2D", x, node, mode)


def _pool_by_parts(pool: Op) -> None:
    @rules.lowers(pool, when=_solid)
    def _(x: Array, **attrs: Any) -> Array:
        """All axes of space but the first, and then that one."""
        names = ("window", "strides", "padding", "dilation")
        y = pool(lax.collapse(x, 0, 2), **{**attrs, **{name: attrs[name][1:] for name in names}})
        lines = y.reshape(*x.shape[:2], math.prod(y.shape[1:]))
        z = pool(lines, **{**attrs, **{name: attrs[name][:1] for name in names}})
        return z.reshape(*z.shape[:2], *y.shape[1:])


_pool_by_parts(ops.max_pool)
_pool_by_parts(ops.avg_pool)


def _resized_plane(node: Node) -> int | None:
    """The first of two neighbouring axes that hold all the change of size."""
    before = node.inputs[0].shape
    changed = [axis for axis in range(node.rank) if before[axis] != node.shape[axis]]
    if not changed or changed[-1] - changed[0] > 1 or node.rank < 2:
        return None
    if node.rank == 4 and set(changed) <= {1, 2}:
        return 1
    return min(changed[0], node.rank - 2)


def _kernel_can_resize(node: Node) -> bool:
    if _resized_plane(node) is None:
        return False
    # Only whole factors keep clear of ties, which the kernel rounds in its own way.
    whole = all(new % old == 0 for old, new in zip(node.inputs[0].shape, node.shape))
    return node.attrs["method"] != "nearest" or whole


@rules.emits(ops.resize, when=dtypes(F32) & requires("a plane to resize", _kernel_can_resize))
def _(out: Writer, node: Node) -> Tensor:
    axis = _resized_plane(node)
    assert axis is not None

    def as_image(shape: Shape) -> Shape:
        return (math.prod(shape[:axis]), *shape[axis : axis + 2], math.prod(shape[axis + 2 :]))

    [x], shape = node.inputs, as_image(node.shape)
    name = "RESIZE_NEAREST_NEIGHBOR" if node.attrs["method"] == "nearest" else "RESIZE_BILINEAR"
    operands = [out.reshape(x, as_image(x.shape)), out.sizes(shape[1:3])]
    y = out.builtin(name, operands, node.type.with_shape(shape), half_pixel_centers=True)
    return out.reshape(y, node.shape)
