"""Pools and resizing."""

import math
from typing import Any

import numpy as np
from jax import Array, lax

from outjax import ops
from outjax.ir import Node, Op, Shape
from outjax.ir.sizes import is_static
from outjax.ir.types import F32
from outjax.passes.analysis import value_range
from outjax.passes.legalise.support import dtypes, requires
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.table import RULES
from outjax.targets.tflite.rules.windows import (
    as_image,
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


def _pool(out: Writer, name: str, x: Tensor, node: Node, mode: str | None) -> Tensor:
    window, strides = pair(node.attrs["window"]), pair(node.attrs["strides"])
    y = out.builtin(
        name,
        [x],
        node.type.with_shape(planar_shape(node.shape)),
        padding=mode or "VALID",
        stride_h=strides[0],
        stride_w=strides[1],
        filter_height=window[0],
        filter_width=window[1],
    )
    return out.reshape(y, node.shape)


def _pool_mode(node: Node) -> str | None:
    space = pair(node.inputs[0].shape[1:-1])
    return padding_mode(space, pair(node.attrs["window"]), *window_attrs(node))


def _has_real_window(node: Node) -> bool:
    return is_static(node.attrs["window"]) and math.prod(node.attrs["window"]) > 1


_pooled = undilated & requires("a fixed window of several elements", _has_real_window)


@RULES.emits(ops.max_pool, when=planar & _pooled)
def _emit_max_pool(out: Writer, node: Node) -> Tensor:
    x, mode = as_image(out, node.inputs[0]), _pool_mode(node)
    if not mode:
        x = _pad_below_all(out, x, node)
    return _pool(out, "MAX_POOL_2D", x, node, mode)


def _pad_below_all(out: Writer, x: Tensor, node: Node) -> Tensor:
    """XNNPACK pads only with zeros."""
    padding, window = window_attrs(node)[1], pair(node.attrs["window"])
    amounts = [(n, size) for edges, size in zip(padding, window) for n in edges]
    each_window_meets_data = all(isinstance(n, int) and n < size for n, size in amounts)
    if each_window_meets_data and value_range(node.inputs[0])[0] >= 0:
        return pad_space(out, x, padding)
    if not each_window_meets_data or not is_static(x.shape[1:3]):
        return pad_space(out, x, padding, np.float32(-np.inf))
    border = np.pad(np.zeros(x.shape[1:3], F32), padding, constant_values=-np.inf)
    return out.elementwise("ADD", pad_space(out, x, padding), border[None, :, :, None])


_counts_as_the_kernel_does = requires(
    "counted or standard padding", lambda node: node.attrs["count_padding"] or _pool_mode(node)
)


@RULES.emits(ops.avg_pool, when=planar & _pooled & _counts_as_the_kernel_does)
def _emit_avg_pool(out: Writer, node: Node) -> Tensor:
    x, mode = as_image(out, node.inputs[0]), _pool_mode(node)
    if node.attrs["count_padding"] and mode != "VALID":
        x, mode = pad_space(out, x, window_attrs(node)[1]), None
    return _pool(out, "AVERAGE_POOL_2D", x, node, mode)


def _pool_by_parts(pool: Op) -> None:
    @RULES.lowers(pool, when=solid)
    def _lower_pool(x: Array, **attrs: Any) -> Array:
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


@RULES.emits(ops.resize, when=dtypes(F32) & requires("a plane to resize", _kernel_can_resize))
def _emit_resize(out: Writer, node: Node) -> Tensor:
    axis = _resized_plane(node)
    assert axis is not None

    def as_planes(shape: Shape) -> Shape:
        return (math.prod(shape[:axis]), *shape[axis : axis + 2], math.prod(shape[axis + 2 :]))

    [x], shape = node.inputs, as_planes(node.shape)
    name = "RESIZE_NEAREST_NEIGHBOR" if node.attrs["method"] == "nearest" else "RESIZE_BILINEAR"
    operands = [out.reshape(x, as_planes(x.shape)), out.sizes(shape[1:3])]
    y = out.builtin(name, operands, node.type.with_shape(shape), half_pixel_centers=True)
    return out.reshape(y, node.shape)
