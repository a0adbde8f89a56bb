"""Running a graph in JAX: the meaning that every pass must keep."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from outjax.ir import sizes
from outjax.ir.graph import CONSTANT, PART, Graph, Node


def evaluate(graph: Graph, arguments: Sequence[Any], *, staged: bool = False) -> list[Any]:
    """The graph's outputs. Works under `jax.jit`.

    Definitions pass `staged`, so that the ops of a region stay whole when it is traced again.
    """
    if not staged and graph.size_variables and all(sizes.is_static(np.shape(x)) for x in arguments):
        shapes = [node.shape for node in graph.inputs]
        variables = sizes.bind(shapes, lambda i, axis: arguments[i].shape[axis])
        # Otherwise it is a region, traced while its caller's sizes are still free.
        if variables.keys() >= set(graph.size_variables):
            graph = specialise(graph, variables)
    values = dict(zip(graph.inputs, map(jnp.asarray, arguments), strict=True))
    for node in graph.nodes:
        function = node.op if staged and node.op not in (CONSTANT, PART) else node.op.compute
        result = function(*[values[x] for x in node.inputs], **node.attrs)
        values[node] = result if node.type is None else jnp.asarray(result)
    return [values[output] for output in graph.outputs]


def specialise(graph: Graph, variables: Mapping[str, int]) -> Graph:
    """The graph at fixed values of its free sizes."""

    def fixed(value: Any) -> Any:
        if isinstance(value, Graph):
            return specialise(value, variables)
        return sizes.substitute(value, variables)

    made: dict[Node, Node] = {}
    for node in (*graph.inputs, *graph.nodes):
        types = [result.with_shape(fixed(result.shape)) for result in node.types]
        made[node] = Node(
            node.op,
            tuple(made[x] for x in node.inputs),
            {name: fixed(value) for name, value in node.attrs.items()},
            types if node.type is None else types[0],
            node.source,
        )
    return Graph([made[x] for x in graph.inputs], [made[x] for x in graph.outputs])
