"""The order of the passes."""

from outjax import ops
from outjax.ir import Graph, rewrite
from outjax.passes.contractions import lower_einsum
from outjax.passes.layout import layout_rules
from outjax.passes.legalise import legalise
from outjax.passes.simplify import CANONICAL
from outjax.passes.simplify.control import drop_unread_results
from outjax.passes.support import Support


def optimise(graph: Graph) -> Graph:
    """Simplify, and find the high-level ops. The result suits every target."""
    graph = drop_unread_results(rewrite(graph, CANONICAL), CANONICAL)
    return rewrite(
        graph, CANONICAL, lambda b, n: lower_einsum(b, n) if n.op is ops.einsum else None
    )


def prepare(graph: Graph, support: Support, *, channels_last: bool) -> Graph:
    """Tune an optimised graph for a target, and leave only nodes that it supports."""
    return legalise(graph, support, layout_rules(channels_last))
