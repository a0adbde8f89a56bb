"""What convolutions and pools share. Their kernels take `[batch, height, width, channels]`."""

from typing import Any

from jax import lax

from outjax.ir import Node, Shape
from outjax.ir.types import F32
from outjax.ops.images import window_counts
from outjax.ops.shapes import Axes, Padding
from outjax.passes.legalise.support import dtypes, requires
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.shapes import padded
from outjax.targets.tflite.writer import Operand, Writer

float_image = dtypes(F32) & requires("channels last", lambda node: node.attrs["channels_last"])
planar = float_image & requires("one or two axes of space", lambda node: node.rank in (3, 4))
solid = float_image & requires("three axes of space or more", lambda node: node.rank > 4)
undilated = requires("no dilation", lambda node: set(node.attrs["dilation"]) == {1})


def pair(values: tuple, filler: Any = 1) -> tuple:
    """One axis of space is the width of an image of height 1."""
    return (filler,) * (2 - len(values)) + tuple(values)


def planar_shape(shape: Shape) -> Shape:
    return (shape[0], *pair(shape[1:-1]), shape[-1])


def as_image(out: Writer, x: Node) -> Tensor:
    return out.reshape(x, planar_shape(x.shape))


def padding_mode(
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


def window_attrs(node: Node) -> tuple[Axes, Padding, Axes]:
    attrs = node.attrs
    return pair(attrs["strides"]), pair(attrs["padding"], (0, 0)), pair(attrs["dilation"])


def pad_space(out: Writer, x: Tensor, padding: Padding, value: Operand = None) -> Tensor:
    return padded(out, x, ((0, 0), *padding, (0, 0)), value)
