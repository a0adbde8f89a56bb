"""The order of the passes."""

from collections.abc import Sequence

from outjax.ir import Graph, rewrite
from outjax.ir.builder import collector_paused
from outjax.passes.guards import add_guards
from outjax.passes.layout import layout_rules
from outjax.passes.legalise import legalise
from outjax.passes.recognise import recognise
from outjax.passes.simplify import CANONICAL
from outjax.passes.simplify.control import drop_unread_results
from outjax.passes.support import Support
from outjax.passes.tune import AFTER_EXPANSION, tune


@collector_paused()
def optimise(graph: Graph) -> Graph:
    """Simplify, and find the high-level ops. The result suits every target."""
    return recognise(drop_unread_results(rewrite(graph, CANONICAL), CANONICAL))


@collector_paused()
def prepare(
    graph: Graph, support: Support, *, channels_last: bool, beside: Sequence[Graph] = ()
) -> Graph:
    """Tune an optimised graph for a target, and leave only nodes that it supports.

    `beside` holds the graphs of the same file, with which this one may share weights.
    """
    tuned = tune(graph, [other for other in beside if other is not graph])
    guarded = add_guards(tuned, support.guards)
    return legalise(guarded, support, layout_rules(channels_last) + AFTER_EXPANSION)
