"""Which stretches of a network lose too much in integers, found by trying each on samples."""

import itertools
from collections.abc import Sequence

import numpy as np

from outjax import ops
from outjax.ir import Graph, Node
from outjax.ir.sizes import estimated_size
from outjax.ir.types import F32, I8
from outjax.passes.precision.integers import Integers, float_operands
from outjax.passes.precision.layers import PRODUCTS
from outjax.passes.precision.losses import relative_error
from outjax.passes.precision.running import Arrays, Runner
from outjax.passes.weights import is_weights
from outjax.system.progress import progress

_HARMLESS = 0.025  # of the outputs' spread, for all the rounding of activations together
_MOST_STRETCHES, _MOST_SAMPLES = 12, 8
# A dense layer keeps an 8-bit kernel without a fixed range, but a convolution does not.
_MOST_SLOWED = 1 / 3  # of the work


def _work(node: Node) -> int:
    weights = node.inputs[1]
    channels = weights.shape[1 if node.op is ops.linear else 0]
    return estimated_size(node.shape) * weights.size // channels


def _stretches(nodes: Sequence[Node]) -> list[list[Node]]:
    """Each has about as many products, with what follows them."""
    counts = [*itertools.accumulate(node.op in PRODUCTS for node in nodes)]
    stretches: list[list[Node]] = [[] for _ in range(_MOST_STRETCHES)]
    for node, count in zip(nodes, counts):
        stretches[max(count - 1, 0) * _MOST_STRETCHES // max(counts[-1], 1)].append(node)
    return [stretch for stretch in stretches if stretch]


class _Trials:
    """Runs the float graph with the activations of some nodes rounded."""

    def __init__(self, graph: Graph, integers: Integers, samples: Sequence[Arrays]) -> None:
        self.integers, self.samples = integers, [*samples[:: -(-len(samples) // _MOST_SAMPLES)]]
        # A fixed range serves faint inputs worst, and samples seldom hold any.
        self.samples[1::2] = (
            [np.asarray(x / 2) if x.dtype == F32 else x for x in sample]
            for sample in self.samples[1::2]
        )
        self.rounded: set[Node] = set()
        # Classes and tokens tell little, so the scores behind them are compared.
        scores = [node for node in graph.nodes if node.op in PRODUCTS][-1:]
        outputs = [y for y in graph.outputs if y.dtype == F32] or scores
        watched = self._values_of(list(integers.nodes))
        self.run = Runner(Graph(graph.inputs, outputs), watched, self._round)
        self.expected = self._outputs()

    def _values_of(self, nodes: Sequence[Node]) -> set[Node]:
        taken = {x for node in nodes for x in float_operands(node)} - self.integers.nodes
        return {x for x in (*taken, *nodes) if not is_weights(x)} - self.integers.clamped

    def _round(self, node: Node, values: np.ndarray) -> np.ndarray:
        grid = self.integers.grid(node)
        return grid.decode(grid.encode(values, I8)) if node in self.rounded else values

    def _outputs(self) -> list[np.ndarray]:
        results = zip(*(self.run(*sample) for sample in self.samples))
        return [np.concatenate([y.ravel() for y in each]) for each in results]

    def squared_error(self, nodes: Sequence[Node]) -> float:
        self.rounded = self._values_of(nodes)
        return min(max(map(relative_error, self._outputs(), self.expected), default=0), 1e3) ** 2


def too_sensitive(graph: Graph, integers: Integers, samples: Sequence[Arrays]) -> set[Node]:
    """The nodes to leave without a fixed range: those that lose most for the time they save."""
    nodes = [node for node in dict.fromkeys(graph.walk()) if node in integers.nodes]
    if not nodes:
        return set()
    with progress("Trying the layers in integers", None):
        trials = _Trials(graph, integers, samples)
        if (remaining := trials.squared_error(nodes)) <= _HARMLESS**2:
            return set()
        stretches = _stretches(nodes)
        errors = np.array([*map(trials.squared_error, stretches)])
    shares = errors / (errors.sum() or 1)
    total = sum(_work(node) for node in nodes if node.op in PRODUCTS) or 1
    costs = [sum(_work(x) for x in each if x.op in PRODUCTS[1:]) / total for each in stretches]
    left: set[Node] = set()
    whole, spent = remaining, 0.0
    worst_first = sorted(range(len(stretches)), key=lambda n: -shares[n] / (costs[n] + 0.01))
    for n in worst_first[:-1]:  # calibration was asked for, so some of it stays
        pays = shares[n] > costs[n] and spent + costs[n] <= _MOST_SLOWED
        if pays and remaining > _HARMLESS**2:
            left.update(stretches[n])
            remaining, spent = remaining - whole * shares[n], spent + costs[n]
    return left
