"""The stages between a traced program and a target's writer. Every output goes through them.

    import -> simplify -> recognise                            `optimise`, alike for all targets
           -> tune -> precision -> guard -> legalise -> hoist  `prepare`, as a `Backend` asks
           -> a target's writer, or the code generator

Where the user asks for another precision, `precision.narrow` does the first two steps of `prepare`.
With `OUTJAX_DUMP=folder`, the graph is verified and written there after each.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from outjax import ops
from outjax.errors import Problem
from outjax.ir import Graph, Op, rewrite
from outjax.ir.builder import collector_paused
from outjax.ir.dump import dumped
from outjax.ir.types import I8
from outjax.passes.legalise.driver import legalise
from outjax.passes.legalise.guards import ROUNDED_HALVES, add_guards
from outjax.passes.legalise.layout import layout_rules
from outjax.passes.legalise.support import Support
from outjax.passes.recognise import recognise
from outjax.passes.simplify import CANONICAL
from outjax.passes.simplify.control import drop_unread_results
from outjax.passes.tune import AFTER_EXPANSION, Tuning, hoist, tune

Stage = Callable[[Graph], Graph]


@dataclass(frozen=True)
class Arithmetic:
    """What a runtime can compute in, besides float32."""

    computes_in_half: bool = False
    integer_kernels: frozenset[Op] = frozenset()  # between a `dequantize` and a `quantize`
    activations: np.dtype = I8  # the dtype that those take
    largest_pair: int = 254  # the largest sum of two neighbouring weights that they take
    is_symmetric: bool = False  # whether activations must have a zero point of 0


class Narrowed(Graph):
    """A graph that has been through `tune` and `precision`, with the rest of its file."""

    in_half = False  # its float16 is the user's choice, so need not round as JAX's does


@dataclass(frozen=True)
class Backend:
    """What a target asks of the pipeline."""

    support: Support
    tunings: Tuning
    channels_last: bool
    arithmetic: Arithmetic = Arithmetic()


def _run(graph: Graph, **stages: Stage | None) -> Graph:
    with collector_paused():
        for name, stage in stages.items():
            graph = dumped(name, stage(graph)) if stage else graph
    return graph


def simplify(graph: Graph) -> Graph:
    return drop_unread_results(rewrite(graph, CANONICAL), CANONICAL)


def optimise(imported: Graph) -> Graph:
    """Bring a graph to canonical form, and find its high-level ops."""
    return _run(dumped("import", imported), simplify=simplify, recognise=recognise)


def _warn_of_lost_errors(graph: Graph, support: Support) -> None:
    if ops.error not in support.emitters:
        cause = "This format cannot raise: where equinox.error_if would, its values become NaN."
        for source in {node.source for node in graph.walk() if node.op is ops.error}:
            warnings.warn(str(Problem(cause, source)), stacklevel=2)


def prepare(optimised: Graph, backend: Backend, beside: Sequence[Graph] = ()) -> Graph:
    """Leave only nodes that the target supports, in the forms that it runs best.

    `beside` holds the graphs of the same file, with which this one may share weights.
    """
    _warn_of_lost_errors(optimised, backend.support)
    others = [other for other in beside if other is not optimised]
    is_tuned = isinstance(optimised, Narrowed)
    in_half = isinstance(optimised, Narrowed) and optimised.in_half
    guards = [x for x in backend.support.guards if not (in_half and x is ROUNDED_HALVES)]
    while_expanding = layout_rules(backend.channels_last) + AFTER_EXPANSION
    return _run(
        optimised,
        tune=None if is_tuned else lambda graph: tune(graph, backend.tunings, others),
        guard=lambda graph: add_guards(graph, guards),
        legalise=lambda graph: legalise(graph, backend.support, while_expanding),
        hoist=hoist if Tuning.HOIST_AGAIN in backend.tunings else None,
    )
