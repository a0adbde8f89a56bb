"""Graphs as text: one line an op, with its type and the user's line."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from outjax.ir.graph import CONSTANT, PART, Graph, Node
from outjax.ir.types import dtype_name

_LONGEST_LITERAL = 4


def format_graph(graph: Graph, name: str = "main", input_names: Sequence[str] = ()) -> str:
    return "\n".join(_lines(graph, name, input_names, itertools.count()))


def _lines(
    graph: Graph, name: str, input_names: Sequence[str], numbers: Iterator[int]
) -> Iterator[str]:
    names = dict(zip(graph.inputs, input_names or (f"%{next(numbers)}" for _ in graph.inputs)))
    yield f"{name}({', '.join(f'{names[x]}: {x.type}' for x in graph.inputs)}):"
    for node in graph.nodes:
        if node.op is CONSTANT:
            names[node] = _literal(node)
        elif node.op is PART:
            names[node] = f"{names[node.inputs[0]]}.{node.attrs['index']}"
        else:
            names[node] = f"%{next(numbers)}"
            attrs = [
                f"{key}={_attribute(value)}"
                for key, value in node.attrs.items()
                if not isinstance(value, Graph)
            ]
            arguments = ", ".join([*(names[x] for x in node.inputs), *attrs])
            types = ", ".join(map(str, node.types))
            where = f"  # {node.source}" if node.source else ""
            yield f"  {names[node]}: {types} = {node.op.name}({arguments}){where}"
            for key, region in node.regions.items():
                yield from (f"    {line}" for line in _lines(region, key, (), numbers))
    yield f"  return {', '.join(names[x] for x in graph.outputs)}"


def _literal(node: Node) -> str:
    if node.rank > 1 or node.size > _LONGEST_LITERAL:
        return f"<{node.type}>"
    items = ", ".join(str(item) for item in node.array.flat)
    return f"[{items}]" if node.rank else items


def _attribute(value: Any) -> str:
    if isinstance(value, np.dtype):
        return dtype_name(value)
    return f"{value:.7g}" if isinstance(value, float) else str(value)
