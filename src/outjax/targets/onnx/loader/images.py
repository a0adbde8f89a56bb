"""Convolutions and pools. The layout is batch, channels, space."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax.errors import Refusal
from outjax.ir.sizes import Dim
from outjax.loading import windows
from outjax.loading.arithmetic import bounds
from outjax.loading.graphs import Context, Rule
from outjax.loading.values import Value, numbers
from outjax.targets.onnx.loader.layers import per_channel
from outjax.targets.onnx.loader.table import RULES

Ints = Sequence[int]


class Window(NamedTuple):
    """How a kernel moves over the spatial axes."""

    shape: Ints
    strides: Ints
    dilations: Ints
    padding: list[tuple[Dim, Dim]]

    @classmethod
    def over(
        cls,
        sizes: Sequence[Dim],
        kernel_shape: Ints,
        strides: Ints = (),
        dilations: Ints = (),
        pads: Ints = (),
        auto_pad: str = "NOTSET",
    ) -> "Window":
        rank = len(kernel_shape)
        pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
        window = cls(
            kernel_shape,
            strides or [1] * rank,
            dilations or [1] * rank,
            list(zip(pads, pads[rank:])),
        )
        if auto_pad.startswith("SAME"):
            same = map(windows.same_padding, sizes, window.extents, window.strides)
            window.padding[:] = [pair if auto_pad == "SAME_UPPER" else pair[::-1] for pair in same]
        return window

    @property
    def extents(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.shape, self.dilations)]

    def counts(self, sizes: Sequence[Dim]) -> list[Dim]:
        moves = zip(sizes, self.padding, self.extents, self.strides)
        return [(size + sum(pair) - extent) // stride + 1 for size, pair, extent, stride in moves]

    def rounded_up(self, sizes: Sequence[Dim]) -> "Window":
        """With the padding for one more, partial window, unless that starts beyond the input."""
        padding = []
        for size, (low, high), extent, stride in zip(
            sizes, self.padding, self.extents, self.strides
        ):
            last = -((extent - size - low - high) // stride)
            last = jax.core.min_dim(last, (size + low - 1) // stride)
            padding.append((low, last * stride + extent - size - low))
        return self._replace(padding=padding)

    def on_all_axes(self) -> tuple[Ints, Ints, windows.Padding, Ints]:
        padding = [(0, 0), (0, 0), *self.padding]
        return (1, 1, *self.shape), (1, 1, *self.strides), padding, (1, 1, *self.dilations)

    def positions(self, sizes: Ints) -> tuple[np.ndarray, np.ndarray]:
        """For each tap of each window, its flat position and whether that lies in the input."""
        rank = len(sizes)
        grid = np.indices((*self.shape, *self.counts(sizes)), sparse=True)
        moves = zip(grid, grid[rank:], self.dilations, self.strides, self.padding)
        axes = np.broadcast_arrays(*(tap * d + at * s - low for tap, at, d, s, (low, _) in moves))
        inside = np.all([(axis >= 0) & (axis < size) for axis, size in zip(axes, sizes)], axis=0)
        shape = (math.prod(self.shape), *self.counts(sizes))
        return np.ravel_multi_index(axes, sizes, "clip").reshape(shape), inside.reshape(shape)


@RULES.add("Conv")
def convolve(x: Array, kernel: Array, bias: Value = None, *, group: int = 1, **moves: Any) -> Array:
    window = Window.over(x.shape[2:], **{**moves, "kernel_shape": kernel.shape[2:]})
    windows.expect_room(x.shape[2:], window.extents, window.padding)
    y = windows.convolve(
        x, kernel, window.strides, window.padding, None, window.dilations, None, group
    )
    return y if bias is None else y + per_channel(bias, y)


@RULES.add("ConvTranspose")
def _load_conv_transpose(
    x: Array,
    kernel: Array,
    bias: Value = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    sizes, space = x.shape[2:], kernel.shape[2:]
    window = Window.over(sizes, space, strides, dilations, pads)
    wanted = output_shape[-len(sizes) :]
    if not wanted and auto_pad.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(sizes, window.strides)]
    padding = []
    for axis, extent in enumerate(window.extents):
        (low, high), extra = window.padding[axis], output_padding[axis] if output_padding else 0
        if wanted:
            total = window.strides[axis] * (sizes[axis] - 1) + extra + extent - wanted[axis]
            low = jax.core.max_dim(
                total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0
            )
            high = total - low
        padding.append((extent - 1 - low, extent - 1 - high + extra))
    inputs, outputs = kernel.shape[0] // group, kernel.shape[1]
    turned = kernel.reshape(group, inputs, outputs, *space).swapaxes(1, 2)
    turned = jnp.flip(turned.reshape(group * outputs, inputs, *space), range(2, x.ndim))
    y = windows.convolve(
        x, turned, [1] * len(sizes), padding, window.strides, window.dilations, None, group
    )
    return y if bias is None else y + per_channel(bias, y)


def _winners(x: Array, window: Window, storage_order: int) -> Array:
    """The flat position of each window's maximum."""
    batch, channels, *sizes = x.shape
    positions, inside = window.positions(sizes)
    taps = jnp.where(inside, x.reshape(batch, channels, -1)[..., positions], bounds(x.dtype)[0])
    if storage_order:
        positions = np.ravel_multi_index(np.unravel_index(positions, sizes), sizes, order="F")
    chosen = jnp.take_along_axis(
        jnp.asarray(positions)[None, None], jnp.argmax(taps, 2, keepdims=True), 2
    )
    planes = jnp.arange(batch * channels).reshape(batch, channels, *[1] * len(sizes))
    return chosen[:, :, 0] + planes * math.prod(sizes)


def _pool(
    kind: str,
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    context: Context,
) -> Any:
    stated = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = stated.rounded_up(x.shape[2:]) if ceil_mode else stated
    windows.expect_room(x.shape[2:], window.extents, window.padding)
    if kind == "lp":
        return windows.sum_pool(jnp.abs(x) ** p, *window.on_all_axes()) ** (1 / p)
    if kind == "average":
        if count_include_pad and window != stated and max(window.dilations) > 1:
            raise Refusal("is dilated and rounds up, and runtimes disagree on what it counts then")
        counted = stated.on_all_axes()[2] if count_include_pad else None
        return windows.average_pool(x, *window.on_all_axes(), counted)
    values = windows.max_pool(x, *window.on_all_axes())
    return [values, _winners(x, window, storage_order)] if context.wants(1) else values


RULES["MaxPool"] = Rule(functools.partial(_pool, "max"))
RULES["AveragePool"] = Rule(functools.partial(_pool, "average"))
RULES["LpPool"] = Rule(functools.partial(_pool, "lp"))
RULES["GlobalMaxPool"] = Rule(lambda x: jnp.max(x, range(2, x.ndim), keepdims=True))
RULES["GlobalAveragePool"] = Rule(lambda x: jnp.mean(x, range(2, x.ndim), keepdims=True))
RULES["GlobalLpPool"] = Rule(
    lambda x, *, p=2: jnp.sum(jnp.abs(x) ** p, range(2, x.ndim), keepdims=True) ** (1 / p)
)


@RULES.add("MaxUnpool", static=(2,))
def _load_max_unpool(
    x: Array,
    indices: Array,
    shape: Value = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    window = Window.over(x.shape[2:], kernel_shape, strides, (), pads)
    moves = zip(x.shape[2:], window.strides, window.shape, window.padding)
    inferred = (*x.shape[:2], *((n - 1) * stride + k - sum(pair) for n, stride, k, pair in moves))
    sizes = inferred if shape is None else numbers(shape)
    return jnp.zeros(math.prod(sizes), x.dtype).at[indices].set(x).reshape(sizes)


@RULES.add("Col2Im", static=(1, 2))
def _load_col2im(
    columns: Array,
    image: Value,
    block: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    sizes = numbers(image)
    positions, inside = Window.over(sizes, numbers(block), strides, dilations, pads).positions(
        sizes
    )
    taps = jnp.where(inside, columns.reshape(columns.shape[0], -1, *positions.shape), 0)
    flat = jnp.zeros((*taps.shape[:2], math.prod(sizes)), taps.dtype).at[..., positions].add(taps)
    return flat.reshape(*taps.shape[:2], *sizes)
