"""The precision stage: what a file's floats are stored and computed in.

It follows `tune`, which folds scales into weights, and takes all the graphs of a file together,
since they share those weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outjax import ops
from outjax.errors import UsageError
from outjax.ir import Graph, Node
from outjax.ir.builder import collector_paused
from outjax.ir.dump import dumped
from outjax.ir.types import BF16, C64, C128, F16, F32, F64, is_float
from outjax.passes.pipeline import Backend, Narrowed, simplify
from outjax.passes.precision.ends import End, with_ends
from outjax.passes.precision.floats import Recasting, converter, expanded
from outjax.passes.precision.grids import Grid
from outjax.passes.precision.halves import in_float16
from outjax.passes.precision.options import Options
from outjax.passes.precision.quantizing import Outcome, quantize_graphs
from outjax.passes.precision.running import Arrays
from outjax.passes.recognise import recognise
from outjax.passes.tune import Tuning, tune

_HALVES = {F16: F32, BF16: F32}
# No runtime has an integer kernel for these, but they have for the parts.
_IN_PARTS = (ops.batch_norm, ops.silu, ops.hard_sigmoid, ops.take)


class Source(NamedTuple):
    """A function of the file, before its precision changes."""

    graph: Graph
    ports: Sequence[str | None]  # the inputs' and outputs' names; None if one keeps its dtype
    examples: Arrays
    calibration: Sequence[Arrays] | None


class Result(NamedTuple):
    graph: Narrowed
    ends: list[End]
    meaning: Graph  # what the file should give, before any rounding to float16


def _tuned(sources: Sequence[Source], options: Options, backend: Backend) -> list[Graph]:
    graphs = [source.graph for source in sources]
    if options.precision or options.quantize:
        dtypes = _HALVES | ({F64: F32, C128: C64} if options.precision else {})
        recasting = Recasting(dtypes, converter())
        # Casts hide patterns, and constants that are widened now can be folded.
        graphs = [
            recognise(simplify(recasting.graph(graph, with_ports=True)))
            if any(x.dtype in dtypes for node in (*graph.inputs, *graph.walk()) for x in node.types)
            else graph
            for graph in graphs
        ]
    tunings = backend.tunings
    if options.quantize:
        tunings &= ~Tuning.MERGE_LAYERS  # which would have one name, and one grid
        cells = [op for op in (ops.lstm, ops.gru) if op not in backend.support.emitters]
        graphs = [expanded(graph, lambda node: node.op in cells) for graph in graphs]
    graphs = [tune(x, tunings, [other for other in graphs if other is not x]) for x in graphs]
    if options.is_calibrated and backend.arithmetic.integer_kernels:
        graphs = [expanded(graph, lambda node: node.op in _IN_PARTS) for graph in graphs]
    return [dumped("tune", graph) for graph in graphs]


def _end(name: str | None, type: np.dtype, options: Options, grid: Grid | None) -> End:
    if name is None or not is_float(type):
        return End(type)
    dtype = np.dtype(options.io_dtype or options.precision or type)
    if options.has_integer_ends and grid is None:
        raise UsageError(
            f"{name} cannot be {dtype}: it is float64, or on the calibration data it is empty,"
            " not finite, or beyond 10,000."
        )
    return End(dtype, grid if options.has_integer_ends else None)


def _in_dtypes(arrays: Arrays, graph: Graph) -> Arrays:
    return [array.astype(x.dtype, copy=False) for array, x in zip(arrays, graph.inputs)]


@collector_paused()
def narrow(
    sources: Sequence[Source], options: Options, backend: Backend, *, tells_losses: bool
) -> tuple[list[Result], Outcome]:
    graphs = _tuned(sources, options, backend)
    in_half = options.precision == "float16" and backend.arithmetic.computes_in_half
    outcome = Outcome(graphs)
    if options.stored:
        tells_losses = tells_losses and options.stored != "float16"
        samples = [
            [_in_dtypes(x, graph) for x in source.calibration or [source.examples] * tells_losses]
            for source, graph in zip(sources, graphs)
        ]
        calibrated = [bool(source.calibration) for source in sources]
        outcome = quantize_graphs(graphs, samples, calibrated, options, backend.arithmetic)
    results, convert = [], converter()

    def is_kept(node: Node) -> bool:
        return bool(node.source and node.source.label in outcome.kept and not options.quantize)

    for n, (source, graph) in enumerate(zip(sources, outcome.graphs)):
        grids = outcome.grids[n] if outcome.grids else {}
        types = [x.dtype for x in (*source.graph.inputs, *source.graph.outputs)]
        ends = [
            _end(*port, options, grids.get(at)) for at, port in enumerate(zip(source.ports, types))
        ]
        meaning = final = with_ends(graph, ends)
        if in_half:
            examples = [_in_dtypes(source.examples, graph)]
            final = with_ends(in_float16(graph, examples, backend.support, convert, is_kept), ends)
        final = dumped("precision", simplify(final))
        results.append(Result(Narrowed(final.inputs, final.outputs), ends, meaning))
        results[-1].graph.in_half = in_half
    return results, outcome
