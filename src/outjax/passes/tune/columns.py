"""Computing on the columns of a tall, narrow array, such as boxes, one at a time.

A runtime that broadcasts or reduces along a last axis of two starts its loop afresh for each row.
"""

import functools

from outjax import ops
from outjax.ir import Builder, Graph, Node, Rule, Trait, rewrite
from outjax.ir.sizes import is_static
from outjax.passes.matching import sliced
from outjax.passes.simplify import CANONICAL

_MOST_COLUMNS = 4
_FEWEST_ROWS = 256
_PAIRWISE = {
    ops.reduce_sum: ops.add,
    ops.reduce_prod: ops.mul,
    ops.reduce_max: ops.maximum,
    ops.reduce_min: ops.minimum,
}


def _is_narrow(x: Node) -> bool:
    if x.type is None or x.rank < 2 or not is_static(x.shape[-1:]) or x.dtype == bool:
        return False
    if not is_static(x.shape):  # it may be short, where each further column costs
        return x.shape[-1] == 2
    return 1 < x.shape[-1] <= _MOST_COLUMNS and x.size >= _FEWEST_ROWS * x.shape[-1]


def _reads_columns(node: Node) -> bool:
    if node.op in _PAIRWISE:
        return node.attrs["axes"] == (node.rank - 1,)
    return node.op is ops.strided_slice and node.shape == (*node.inputs[0].shape[:-1], 1)


def _plan(graph: Graph) -> set[Node]:
    """Elementwise nodes that are read only by the column, from one that broadcasts onwards."""
    by_column: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = graph.readers[node]
        is_free = node not in graph.outputs and node.op.has(Trait.ELEMENTWISE) and _is_narrow(node)
        if is_free and all(y in by_column or _reads_columns(y) for y in readers):
            by_column.add(node)
    slow: set[Node] = set()
    for node in filter(by_column.__contains__, graph.nodes):
        if any(x in slow or x.size not in (1, node.size) for x in node.inputs):
            slow.add(node)
    return slow


def _graphs(graph: Graph) -> list[Graph]:
    return [graph, *(region for node in graph.walk() for region in node.regions.values())]


def split_into_columns(graph: Graph) -> Graph:
    planned = set().union(*map(_plan, _graphs(graph)))
    split: set[Node] = set()  # what those have become

    def note(b: Builder, node: Node) -> None:
        split.add(node)

    @functools.cache
    def column(b: Builder, x: Node, index: int) -> Node:
        if not x.rank or x.shape[-1] == 1:
            return x
        if x not in split:
            return sliced(b, x, x.rank - 1, index, 1)
        return b.remake(x, *(column(b, operand, index) for operand in x.inputs))

    def by_columns(b: Builder, node: Node) -> Node | None:
        [x] = node.inputs
        if x not in split:
            return None
        if node.op is ops.strided_slice:
            return column(b, x, node.attrs["starts"][-1])
        columns = (column(b, x, index) for index in range(x.shape[-1]))
        return functools.reduce(functools.partial(b, _PAIRWISE[node.op]), columns)

    rules: dict[Node, Rule] = dict.fromkeys(planned, note)
    rules |= {y: by_columns for y in graph.walk() if _reads_columns(y) and y.inputs[0] in planned}
    return rewrite(graph, CANONICAL, rules, settled=True) if planned else graph
