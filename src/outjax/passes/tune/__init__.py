"""Rewrites that keep the meaning and make a program faster. A target says which it wants."""

import enum
import functools
from collections.abc import Sequence

from outjax.ir import Graph, Rewrites, rewrite
from outjax.passes.contractions import CONTRACTIONS
from outjax.passes.recognise import layers, quantized
from outjax.passes.simplify import sweep
from outjax.passes.tune import arithmetic, counters, hoisting, unrolling
from outjax.passes.tune.caches import follow_caches
from outjax.passes.tune.columns import split_into_columns
from outjax.passes.tune.components import split_into_components
from outjax.passes.tune.demand import compute_only_what_is_read
from outjax.passes.tune.weights import merge_siblings, weight_rules

__all__ = ["AFTER_EXPANSION", "FOR_INTERPRETERS", "Tuning", "hoist", "tune"]


class Tuning(enum.Flag):
    BOUND_COUNTERS = enum.auto()  # so that indexing by a scan's counter needs no guard
    UNROLL = enum.auto()  # very short scans, and those over stacked layers
    HOIST_INVARIANTS = enum.auto()
    HOIST_AGAIN = enum.auto()  # after legalising, for the invariant parts of definitions
    BATCH_STEPS = enum.auto()  # do what needs no state for all steps at once, which takes memory
    NARROW_TO_DEMAND = enum.auto()  # compute only the rows that a slice keeps
    FOLD_INTO_WEIGHTS = enum.auto()  # batch norms and scales
    MERGE_LAYERS = enum.auto()  # small ones that read one vector
    SPLIT_COLUMNS = enum.auto()  # of tall, narrow arrays that are broadcast against
    SPLIT_COMPONENTS = enum.auto()  # of short vectors that are stacked and then indexed
    FOLLOW_CACHES = enum.auto()  # attend only to the part in use, which makes sizes vary


# A runtime that interprets a graph pays for each operator, and components are many.
FOR_INTERPRETERS = ~(Tuning.SPLIT_COMPONENTS | Tuning.FOLLOW_CACHES | Tuning.HOIST_AGAIN)
# Rules that still pay once definitions have been expanded.
AFTER_EXPANSION = arithmetic.RULES

_ON_LOOPS = {
    Tuning.UNROLL: unrolling.RULES,
    Tuning.BATCH_STEPS: hoisting.STEPS,  # which hoists too, so it comes first
    Tuning.HOIST_INVARIANTS: hoisting.INVARIANTS,
}


def tune(graph: Graph, wanted: Tuning = FOR_INTERPRETERS, others: Sequence[Graph] = ()) -> Graph:
    if Tuning.BOUND_COUNTERS in wanted:
        graph = sweep(graph, counters.RULES)
    if Tuning.SPLIT_COLUMNS in wanted:
        graph = split_into_columns(graph)
    on_loops = sum((rules for tuning, rules in _ON_LOOPS.items() if tuning in wanted), Rewrites())
    if (reshaped := sweep(graph, on_loops)) is not graph:
        graph = functools.reduce(sweep, (quantized.RULES, CONTRACTIONS, layers.RULES), reshaped)
    if Tuning.NARROW_TO_DEMAND in wanted:
        graph = compute_only_what_is_read(graph)
    folding = weight_rules(graph, others) if Tuning.FOLD_INTO_WEIGHTS in wanted else Rewrites()
    graph = sweep(graph, folding + arithmetic.AS_XLA_DOES + arithmetic.RULES)
    if Tuning.SPLIT_COMPONENTS in wanted:
        graph = split_into_components(graph)
    graph = follow_caches(graph) if Tuning.FOLLOW_CACHES in wanted else graph
    return merge_siblings(graph, others) if Tuning.MERGE_LAYERS in wanted else graph


def hoist(legal: Graph) -> Graph:
    """With no other rule, so that it stays legal."""
    if not any(node.regions for node in legal.nodes):
        return legal
    return rewrite(legal, Rewrites(), hoisting.SMALL_INVARIANTS.first_match, settled=True)
