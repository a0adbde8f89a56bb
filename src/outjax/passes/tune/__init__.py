"""Rewrites that keep the meaning and make every runtime faster."""

from collections.abc import Sequence

from outjax.ir import Graph
from outjax.passes.contractions import CONTRACTIONS
from outjax.passes.recognise import layers
from outjax.passes.simplify import sweep
from outjax.passes.tune import arithmetic, counters, hoisting, unrolling
from outjax.passes.tune.demand import compute_only_what_is_read
from outjax.passes.tune.weights import merge_siblings, weight_rules

__all__ = ["AFTER_EXPANSION", "tune"]

# Rules that still pay once definitions have been expanded.
AFTER_EXPANSION = arithmetic.RULES


def tune(graph: Graph, others: Sequence[Graph] = ()) -> Graph:
    graph = sweep(graph, counters.RULES)
    reshaped_loops = sweep(graph, unrolling.RULES + hoisting.RULES)
    if reshaped_loops is not graph:
        graph = sweep(sweep(reshaped_loops, CONTRACTIONS), layers.RULES)
    graph = compute_only_what_is_read(graph)
    rules = weight_rules(graph, others) + arithmetic.AS_XLA_DOES + arithmetic.RULES
    return merge_siblings(sweep(graph, rules), others)
