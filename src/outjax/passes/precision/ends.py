"""A file's inputs and outputs, in other dtypes than it computes in."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outjax import ops
from outjax.ir import Builder, Graph, Node
from outjax.ir.types import F32
from outjax.passes.precision.grids import Grid
from outjax.passes.simplify import CANONICAL


class End(NamedTuple):
    """A port. With a grid, its integers stand for floats."""

    dtype: np.dtype
    grid: Grid | None = None

    def encode(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.grid.encode(values, self.dtype) if self.grid else values.astype(self.dtype)

    def decode(self, values: np.ndarray) -> np.ndarray:
        return self.grid.decode(values) if self.grid else values


def with_ends(graph: Graph, ends: Sequence[End]) -> Graph:
    """`ends` are the inputs and then the outputs."""
    b = Builder(CANONICAL)

    def taken(x: Node, end: End) -> Node:
        port = b.input(x.type.with_dtype(end.dtype))
        return b(ops.convert, end.grid.dequantize(b, port) if end.grid else port, dtype=x.dtype)

    def given(y: Node, end: End) -> Node:
        if end.grid:
            return end.grid.quantize(b, b(ops.convert, y, dtype=F32), end.dtype)
        return b(ops.convert, y, dtype=end.dtype)

    outputs = b.inline(graph, [*map(taken, graph.inputs, ends)])
    return b.finish(map(given, outputs, ends[len(graph.inputs) :]))
