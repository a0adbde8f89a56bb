"""Rules that keep every value, NaN included, and bring equal programs to one form."""

from outjax.ir import Graph, Rewrites, rewrite
from outjax.passes.simplify import algebra, constants, control, indexing, movement, sinking, weights

# These never undo what the legaliser does about dtypes and ranks.
LOCAL = constants.RULES + algebra.RULES + movement.RULES + indexing.RULES + control.RULES
LOCAL += weights.RULES
CANONICAL = LOCAL + algebra.REASSOCIATING + sinking.RULES + weights.SINKING


def sweep(graph: Graph, rules: Rewrites) -> Graph:
    """Try the rules once on each node of a canonical graph, and keep it canonical."""
    if not any(rules[node.op] for node in graph.walk()):
        return graph
    return rewrite(graph, CANONICAL, rules.first_match, settled=True)
