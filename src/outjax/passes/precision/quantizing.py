"""Putting `quantize` and `dequantize` into a file's graphs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from outjax import ops
from outjax.ir import PART, Builder, Graph, Node, Trait
from outjax.ir.types import F32
from outjax.passes.matching import constant_of, is_constant, splat
from outjax.passes.pipeline import Arithmetic
from outjax.passes.precision.calibration import Measurements
from outjax.passes.precision.floats import CONTROL
from outjax.passes.precision.grids import Grid
from outjax.passes.precision.integers import Integers, float_operands
from outjax.passes.precision.layers import PRODUCTS, Reading, layer_sources, matching, readings
from outjax.passes.precision.losses import layer_loss
from outjax.passes.precision.options import Options
from outjax.passes.precision.running import Arrays
from outjax.passes.precision.sensitivity import too_sensitive
from outjax.passes.precision.weights import Use, store_weights, with_bias
from outjax.passes.simplify import CANONICAL
from outjax.passes.weights import Oriented, Quantized, is_weights


@dataclass
class Outcome:
    graphs: list[Graph]
    grids: list[dict[int, Grid]] = field(default_factory=list)  # by port, inputs first
    kept: set[str] = field(default_factory=set)  # the names that `keep_float` matched
    losses: dict[str, float] = field(default_factory=dict)  # by the layer's name
    stored: Counter[str] = field(default_factory=Counter)  # weights, by their new type
    left_in_float: Counter[str] | None = None  # None if no activation is an integer


class _Function:
    """One graph of the file, with what was measured of it."""

    def __init__(self, graph: Graph, samples: Sequence[Arrays], is_calibrated: bool) -> None:
        self.graph, self.sources = graph, layer_sources(graph)
        self.readings = list(readings(graph))
        self.is_calibrated, self.samples = is_calibrated, samples
        self.measured = Measurements(graph, samples, ranges=is_calibrated)
        self.integers = Integers(Graph((), ()), self.measured, (), (), whatever_the_loss=False)

    def choose_integers(
        self, rounded: Sequence[Reading], arithmetic: Arithmetic, whatever_the_loss: bool
    ) -> None:
        products = {node for node in self.graph.walk() if node.op in PRODUCTS}
        exempt = products - {reading.layer for reading in rounded if reading.is_product}
        choose = partial(
            Integers,
            self.graph,
            self.measured,
            arithmetic.integer_kernels,
            whatever_the_loss=whatever_the_loss,
            is_symmetric=arithmetic.is_symmetric,
        )
        self.integers = choose(exempt)
        if not whatever_the_loss:
            self.integers = choose(exempt | too_sensitive(self.graph, self.integers, self.samples))

    def name(self, layer: Node) -> str:
        return self.sources[layer].label if layer in self.sources else ""

    def input_grid(self, reading: Reading) -> Grid | None:
        is_integer = reading.is_product and reading.layer in self.integers.nodes
        return self.integers.grid(reading.layer.inputs[0]) if is_integer else None

    def losses(self, stored: Mapping[Reading, object]) -> Iterator[tuple[str, float]]:
        """Weights that arrived quantised lose nothing, but their layer's input may."""
        for layer in self.sources:
            for place, x in enumerate(layer.inputs):
                reading = Reading(layer, place)
                arrived = Quantized.of(x) if reading.is_product else None
                if isinstance(narrow := stored.get(reading, arrived), Quantized):
                    exact = np.asarray(arrived) if arrived else x.array
                    rows = self.measured.rows(layer) if reading.is_product else None
                    loss = layer_loss(layer, exact, narrow, rows, self.input_grid(reading))
                    yield self.name(layer), loss


@dataclass
class _Rebuilding:
    function: _Function
    stored: dict[Reading, Quantized | np.ndarray]
    dtype: np.dtype  # of integer activations
    kept: set[str]
    rounds_rows: bool
    left_in_float: Counter[str]

    def region(self, graph: Graph) -> Graph:
        b, integers = Builder(CANONICAL), self.function.integers
        values = {x: b.input(x.type) for x in graph.inputs}
        for node in graph.nodes:
            b.source = self.function.sources.get(node, node.source)
            inputs = [
                self._operand(b, node, place, values[x]) for place, x in enumerate(node.inputs)
            ]
            if node in integers.nodes and (integer := self._in_integers(b, node, inputs)):
                values[node] = integer
                continue
            if self._is_dynamic(node) and (weights := Quantized.of(inputs[1])):
                operands = inputs[0], *weights.operands(b), inputs[2]
                values[node] = b(ops.quantized_linear, *operands, bits=weights.bits)
            else:
                regions = node.regions if node.op in CONTROL else {}
                attrs = {**node.attrs, **{name: self.region(x) for name, x in regions.items()}}
                values[node] = b.make(node.op, inputs, attrs, node.result)
            computes = not node.op.has(Trait.MOVES_DATA) and node.op is not PART
            if computes and node.type and node.dtype == F32 and not is_weights(node):
                self.left_in_float[node.op.name] += 1
        return b.finish(values[y] for y in graph.outputs)

    def _is_dynamic(self, node: Node) -> bool:
        is_kept = self.function.name(node) in self.kept
        return self.rounds_rows and node.op is ops.linear and node.dtype == F32 and not is_kept

    def _operand(self, b: Builder, node: Node, place: int, value: Node) -> Node:
        stored = self.stored.get(Reading(node, place))
        if isinstance(stored, Quantized):
            return stored.node(b)
        return value if stored is None else b(ops.convert, b.constant(stored), dtype=F32)

    def _snapped(self, b: Builder, value: Node, grid: Grid) -> Node:
        return grid.dequantize(b, grid.quantize(b, value, self.dtype))

    def _in_integers(self, b: Builder, node: Node, inputs: list[Node]) -> Node | None:
        integers, inputs = self.function.integers, list(inputs)
        if node.op in PRODUCTS:
            weights = Quantized.of(inputs[1])
            axis = int(node.op is ops.linear)
            if not weights or not (weights.is_symmetric and weights.has_channels_along(axis)):
                return None  # tied to a layer that reads it the other way round
            weights, bias = with_bias(node, weights, integers.grid(node.inputs[0]))
            inputs[1:] = weights.node(b), inputs[2] if splat(inputs[2]) == 0 else bias.node(b)
        for place, x in enumerate(node.inputs[: 1 if node.op in (*PRODUCTS, ops.pad) else None]):
            if x not in float_operands(node) or x in integers.clamped:
                continue
            if is_constant(x):
                values = np.asarray(constant_of(x))
                inputs[place] = integers.grid(x).constant(values, self.dtype).node(b)
            else:
                inputs[place] = self._snapped(b, inputs[place], integers.grid(x))
        result = b.remake(node, *inputs)
        return result if node in integers.clamped else self._snapped(b, result, integers.grid(node))


def quantize_graphs(
    graphs: Sequence[Graph],
    samples: Sequence[Sequence[Arrays]],
    calibrated: Sequence[bool],
    options: Options,
    arithmetic: Arithmetic,
) -> Outcome:
    """`samples` hold, for each graph, its calibration data or else examples to tell its losses."""
    assert options.stored
    names = [source.label for graph in graphs for source in layer_sources(graph).values()]
    kept = matching(options.keep_float, list(dict.fromkeys(names)))
    functions = list(map(_Function, graphs, samples, calibrated))
    exempt = {
        Oriented.of(reading.array).base
        for function in functions
        for reading in function.readings
        if function.name(reading.layer) in kept
    }
    uses = []
    for function in functions:
        own = [x for x in function.readings if Oriented.of(x.array).base not in exempt]
        if function.is_calibrated:
            function.choose_integers(own, arithmetic, options.has_integer_ends)
        uses += [
            Use(x, function.input_grid(x), partial(function.measured.rows, x.layer)) for x in own
        ]
    stored = store_weights(uses, options.stored, arithmetic.largest_pair, options.is_calibrated)
    outcome = Outcome([], kept=kept)
    left_in_float = Counter[str]()
    for function in functions:
        rounds_rows = options.stored != "float16"
        rebuilding = _Rebuilding(
            function, stored, arithmetic.activations, kept, rounds_rows, left_in_float
        )
        outcome.graphs.append(rebuilding.region(function.graph))
        ports = enumerate((*function.graph.inputs, *function.graph.outputs))
        outcome.grids.append(
            {
                n: function.integers.grid(x)
                for n, x in ports
                if function.is_calibrated and x.dtype == F32
                if function.measured.histogram(x).fits_integers
            }
        )
    for narrow in stored.values():
        outcome.stored[f"int{narrow.bits}" if isinstance(narrow, Quantized) else "float16"] += 1
    for function in functions if any(samples) else ():
        for name, loss in function.losses(stored):
            if name not in kept:
                outcome.losses[name] = max(loss, outcome.losses.get(name, 0))
    if any(function.integers.nodes for function in functions):
        outcome.left_in_float = left_in_float
    return outcome
