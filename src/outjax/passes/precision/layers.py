"""Layers: the nodes that read weights, their names, and the inputs that they multiply them by."""

import dataclasses
import fnmatch
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from outjax import ops
from outjax.errors import Source, UsageError
from outjax.ir import CONSTANT, Graph, Node
from outjax.ir.types import F32
from outjax.ops.images import image_shape, space_of
from outjax.passes.matching import real_axes
from outjax.passes.precision.floats import needing_digits
from outjax.passes.precision.grids import SENTINEL
from outjax.passes.weights import FEWEST_WEIGHTS, Quantized

PRODUCTS = (ops.linear, ops.conv, ops.conv_transpose)
_NOWHERE = Source("model", 0, "layer")
_NAMES_SHOWN = 3


class Reading(NamedTuple):
    """A float32 constant as an operand."""

    layer: Node
    place: int

    @property
    def array(self) -> np.ndarray:
        return self.layer.inputs[self.place].array

    @property
    def is_product(self) -> bool:
        return self.layer.op in PRODUCTS and self.place == 1

    @property
    def is_table(self) -> bool:
        picks = self.layer.op in (ops.lookup, ops.take) and self.layer.attrs["axis"] == 0
        return picks and self.place == 0 and self.array.ndim == 2

    @property
    def channel_axis(self) -> int | None:
        """The axis whose elements each want a scale of their own, if the layer has one."""
        if self.layer.op in (ops.linear, ops.lstm, ops.gru) and self.place in (1, 2):
            return self.array.ndim - 1
        return 0 if self.is_product or self.is_table else None


def readings(graph: Graph) -> Iterator[Reading]:
    """Of the constants that may be rounded: large ones and products' own, but no mask."""
    exact = needing_digits(graph)
    for node in dict.fromkeys(x for x in graph.walk() if x not in exact):
        for place, x in enumerate(node.inputs):
            if x.op is not CONSTANT or x.dtype != F32 or "bits" in node.attrs:
                continue
            is_candidate = x.size >= FEWEST_WEIGHTS or (Reading(node, place).is_product and x.size)
            if is_candidate and x.array.min() > -SENTINEL and x.array.max() < SENTINEL:
                yield Reading(node, place)


def is_matrix(array: np.ndarray) -> bool:
    """Vectors are biases and gains, which one scale would serve badly."""
    return len(real_axes(array.shape)) > 1


def layer_sources(graph: Graph) -> dict[Node, Source]:
    """A source for each layer whose label is its own: those from one line are numbered."""
    nodes = {x.layer for x in readings(graph) if x.is_product or is_matrix(x.array)}
    layers = [
        node
        for node in dict.fromkeys(graph.walk())
        if node in nodes or (node.op in PRODUCTS and Quantized.of(node.inputs[1]))
    ]
    counts = Counter((node.source or _NOWHERE).label for node in layers)
    sources, seen = {}, Counter[str]()
    for node in layers:
        source = node.source or _NOWHERE
        function = f"{source.function}#{seen[source.label]}"
        seen[source.label] += 1
        is_alone = counts[source.label] == 1
        sources[node] = source if is_alone else dataclasses.replace(source, function=function)
    return sources


def _matches(pattern: str, name: str) -> bool:
    """A wildcard pattern for the name, some whole words of it, or the name of one of its nodes."""
    words = re.compile(rf"(?<![^\W_]){re.escape(pattern)}(?![^\W_])")
    is_node = pattern.startswith(f"{name}/")
    return fnmatch.fnmatchcase(name, pattern) or bool(words.search(name)) or is_node


def matching(patterns: Sequence[str], names: Sequence[str]) -> set[str]:
    found = [{name for name in names if _matches(pattern, name)} for pattern in patterns]
    for pattern, matched in zip(patterns, found):
        if not matched:
            shown = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
            raise UsageError(
                f"keep_float: {pattern!r} matches no layer."
                + (f" The layers are named {shown}" if names else " There is none with weights.")
            )
    return set().union(*found)


def input_rows(layer: Node, x: np.ndarray, most: int, random: np.random.Generator) -> np.ndarray:
    """`[groups, rows, width]`: some of the vectors that each output channel is multiplied by."""
    is_dense = layer.op is ops.linear
    windows = x.reshape(-1, 1, x.shape[-1]) if is_dense else _windows(layer, x)
    positions = windows.shape[: 1 if is_dense else x.ndim - 1]
    count = int(np.prod(positions))
    chosen = np.unravel_index(random.permutation(count)[:most], positions)
    rows = windows[chosen]
    if layer.op is ops.conv:
        rows = rows.reshape(len(rows), layer.attrs["groups"], -1, *rows.shape[2:])
        rows = np.moveaxis(rows, 2, -1) if layer.attrs["channels_last"] else rows
    return rows.reshape(*rows.shape[:2], int(np.prod(rows.shape[2:]))).swapaxes(0, 1)


def _windows(conv: Node, x: np.ndarray) -> np.ndarray:
    """`[batch, *positions, channels, *window]`. Padding that follows a free size is left out."""
    attrs, last = conv.attrs, conv.attrs["channels_last"]
    window = space_of(conv.inputs[1].shape, last)
    reach = [(size - 1) * step + 1 for size, step in zip(window, attrs["dilation"])]
    x = x if last else np.moveaxis(x, 1, -1)
    fixed = [[n if isinstance(n, int) else 0 for n in edges] for edges in attrs["padding"]]
    padding = [
        (low, max(high, size - length - low))
        for (low, high), size, length in zip(fixed, reach, x.shape[1:])
    ]
    x = np.pad(x, image_shape((0, 0), (0, 0), padding, True))
    windows = sliding_window_view(x, reach, tuple(range(1, x.ndim - 1)))
    steps = (1, *attrs["strides"], 1, *attrs["dilation"])
    return windows[*(slice(None, None, step) for step in steps)]
