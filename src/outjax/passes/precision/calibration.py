"""What a graph's values are on samples: their histograms, and the inputs of its layers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from outjax import ops
from outjax.ir import Graph, Node
from outjax.ir.sizes import is_static
from outjax.ir.types import F32
from outjax.passes.matching import constant_of
from outjax.passes.precision.floats import regions_of
from outjax.passes.precision.grids import Histogram
from outjax.passes.precision.layers import input_rows
from outjax.passes.precision.running import Arrays, observe
from outjax.passes.weights import is_weights

_MOST_KEPT = 1 << 28  # input values, over all layers
_FEWEST_ROWS, _MOST_ROWS = 256, 16384


class Measurements:
    """Without `ranges`, only a few inputs of each layer are kept, to tell what it loses."""

    def __init__(self, graph: Graph, samples: Sequence[Arrays], *, ranges: bool) -> None:
        self._histograms: dict[Node, Histogram] = defaultdict(Histogram)
        self._rows: dict[Node, list[np.ndarray]] = defaultdict(list)
        sums = [(x, region) for region in regions_of(graph) for x in _rectified_sums(region)]
        self._sums = {node for node, _ in sums}
        self._terms = {x: np.zeros(()) for node in self._sums for x in node.inputs}
        self._trimmed = {x for node, region in sums for x in node.inputs if region.uses[x] == 1}
        layers: dict[Node, list[Node]] = defaultdict(list)
        for node in dict.fromkeys(graph.walk()):
            is_layer = node.op in (ops.linear, ops.conv) and is_weights(node.inputs[1])
            if is_layer and node.dtype == F32 and is_static(node.inputs[1].shape):
                layers[node.inputs[0]].append(node)
        width = sum(_width(layer) for each in layers.values() for layer in each)
        most = np.clip(
            _MOST_KEPT // max(width, 1), _FEWEST_ROWS, _MOST_ROWS if ranges else _FEWEST_ROWS
        )
        counts: dict[Node, int] = defaultdict(int)
        random = np.random.default_rng(0)

        def watch(node: Node, values: np.ndarray) -> np.ndarray:
            if ranges:
                self._count(node, values)
            for layer in layers.get(node, ()):
                if counts[layer] < most and values.size:
                    rows = input_rows(layer, values, -(-most // len(samples)), random)
                    self._rows[layer].append(rows)
                    counts[layer] += rows.shape[1]
            return values

        nodes = (x for region in regions_of(graph) for x in (*region.inputs, *region.nodes))
        floats = {x for x in nodes if x.type and x.dtype == F32 and not is_weights(x)}
        if samples and (watched := floats if ranges else floats.intersection(layers)):
            observe(graph, samples, watched, watch)

    def _count(self, node: Node, values: np.ndarray) -> None:
        """In `relu(x + y)`, all values of `x` below `-y` are alike, so they need no range."""
        if node in self._terms:
            self._terms[node] = values
            if node in self._trimmed:
                return
        if node in self._sums:
            for x, y in (node.inputs, node.inputs[::-1]):
                if x in self._trimmed:
                    self._histograms[x].add(np.maximum(self._terms[x], -self._terms[y].clip(0)))
        self._histograms[node].add(values)

    def histogram(self, node: Node) -> Histogram:
        if node not in self._histograms and (values := constant_of(node)) is not None:
            self._histograms[node].add(values)
        return self._histograms[node]

    def rows(self, layer: Node) -> np.ndarray | None:
        """`[groups, rows, width]`, if the layer ran."""
        return np.concatenate(rows, 1) if (rows := self._rows.get(layer)) else None


def _rectified_sums(region: Graph) -> Iterator[Node]:
    for node in region.nodes:
        total = node.inputs[0] if node.op is ops.relu and node.dtype == F32 else node
        is_own = total is not node and total.op is ops.add and region.uses[total] == 1
        if is_own and all(x.shape == node.shape and not is_weights(x) for x in total.inputs):
            yield total


def _width(layer: Node) -> int:
    weights = layer.inputs[1]
    if layer.op is ops.linear:
        return weights.shape[0]
    return weights.size // weights.shape[0] * layer.attrs["groups"]
