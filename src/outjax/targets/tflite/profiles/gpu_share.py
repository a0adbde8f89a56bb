"""Which operators of a file for the GPU still run on the CPU.

The accelerator tells this only where there is a GPU, so its rules are restated here for the
operators that the profile writes. A test compares the two.
"""

from collections import defaultdict
from collections.abc import Sequence

from outjax.targets.tflite.delegation import listing
from outjax.targets.tflite.model import Operator, Subgraph

_ONLY_ON_CPU = {
    *("WHILE", "IF", "BITWISE_XOR", "EMBEDDING_LOOKUP"),
    *("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"),
}


def _is_taken(operator: Operator) -> bool:
    variables = [x for x in operator.operands if not x.is_constant]
    if operator.name in _ONLY_ON_CPU or len(set(variables)) < len(variables):
        return False
    if operator.name == "DEQUANTIZE":
        return True
    return bool(variables) and all(len(x.shape) <= 4 for x in (*variables, *operator.outputs))


def _on_cpu(subgraph: Subgraph) -> list[Operator]:
    """The accelerator takes one run of operators: the longest that needs nothing in between."""
    turn: dict[Operator | None, int] = {}
    runs = defaultdict(list)
    starts_taken = bool(subgraph.operators) and _is_taken(subgraph.operators[0])
    for operator in subgraph.operators:
        earliest = max((turn.get(x.producer, 0) for x in operator.operands), default=0)
        is_taken = _is_taken(operator)
        turn[operator] = earliest + ((earliest % 2 == 0) != (is_taken == starts_taken))
        if is_taken:
            runs[turn[operator]].append(operator)
    on_gpu = set(max(runs.values(), key=len, default=()))
    return [operator for operator in subgraph.operators if operator not in on_gpu]


def notes(subgraphs: Sequence[Subgraph]) -> list[str]:
    total = sum(len(subgraph.operators) for subgraph in subgraphs)
    left = [operator for subgraph in subgraphs for operator in _on_cpu(subgraph)]
    share = f"{len(left)} of {total} operators run on the CPU"
    if not left:
        return [f"{share}: the GPU takes the whole graph."]
    refused = listing(operator for operator in left if not _is_taken(operator))
    return [f"{share}, since the GPU takes one stretch of a graph, and not: {refused}."]
