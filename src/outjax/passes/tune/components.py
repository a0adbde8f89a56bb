"""Computing on each component of a short vector apart, where it is stacked and then indexed.

Dynamics are written as `stack([f(x[0], x[1]), ...])`, and `vmap` and `jacfwd` put rows before that
axis. Apart, the components need no shuffles, vectors run along the rows, and a component does not
wait for its neighbours.
"""

import functools
import math
from collections.abc import Sequence

from outjax import ops
from outjax.ir import Builder, Graph, Node, Rule, rewrite
from outjax.ir.sizes import estimated_size, is_static
from outjax.ir.types import F32, F64
from outjax.passes.matching import is_constant, replaced, reshaped, sliced, transposed
from outjax.passes.simplify import CANONICAL

_MOST_COMPONENTS = 16
_LANES = 4
_OPS_A_MOVE = 6  # they fuse in pairs and run side by side, while a move is waited for
_ARITHMETIC = (ops.add, ops.sub, ops.mul, ops.neg)


def _width(x: Node) -> int:
    """The length of a short last axis of floats, or 0."""
    if x.type is None or not x.rank or x.dtype not in (F32, F64) or not is_static(x.shape[-1:]):
        return 0
    return x.shape[-1] if x.shape[-1] <= _MOST_COMPONENTS else 0


def _stacks(node: Node) -> bool:
    if node.op is ops.pad:
        *others, last = node.attrs["padding"]
        return is_static(last) and all(edges == (0, 0) for edges in others)
    return node.op is ops.concat and node.attrs["axis"] == node.rank - 1


def _can_split(node: Node) -> bool:
    if node.op in _ARITHMETIC or _stacks(node):
        return _width(node) > 1
    if node.op is ops.transpose:
        return _width(node.inputs[0]) > 1 and node.attrs["order"][-1] != node.rank - 1
    if node.op is ops.strided_slice:
        can = _width(node) > 0 and is_static(node.attrs["starts"])
    elif node.op is ops.reduce_sum:
        can = node.attrs["axes"] == (node.rank - 1,)
    else:
        can = node.op is ops.matmul and node.rank == 2 and node.inputs[1].shape[1:] == (1,)
    return can and _width(node.inputs[0]) > 1


def _operands(node: Node) -> list[Node]:
    """Those that are read by the component."""
    inputs = node.inputs[:1] if node.op is ops.matmul else node.inputs
    return [x for x in inputs if _width(x) > 1]


def _is_apart(node: Node) -> bool:
    """Whether a node that is split leaves its result in components."""
    return _width(node) > 1 and node.op is not ops.transpose


def _gain(graph: Graph, group: set[Node]) -> float:
    """In moves of one element into or out of a whole array."""
    entering = {x for node in group for x in _operands(node) if x not in group or not _is_apart(x)}
    gain = -float(sum(estimated_size(x.shape) for x in entering if not is_constant(x)))
    for node in group:
        width, rows = _width(node), estimated_size(node.shape[:-1])
        if _is_apart(node) and (node in graph.outputs or not group.issuperset(graph.readers[node])):
            gain -= width * rows
        if node.op in _ARITHMETIC:
            further = width * math.ceil(rows / _LANES) - math.ceil(width * rows / _LANES)
            gain -= further / _OPS_A_MOVE
        elif _stacks(node):
            gain += rows * sum(n for x in node.inputs if (n := _width(x)) < _LANES)
        elif node.op is ops.strided_slice and width < _LANES:
            gain += rows * width
    return gain


def _plan(graph: Graph) -> set[Node]:
    """What follows from a stack, and what only that reads, in the groups that gain by it."""
    groups: dict[Node, set[Node]] = {}

    def join(node: Node, neighbours: Sequence[Node]) -> None:
        *others, largest = sorted([{node}, *(groups[x] for x in neighbours)], key=len)
        joining = {node}.union(*(group for group in others if group is not largest))
        largest |= joining
        groups.update(dict.fromkeys(joining, largest))

    candidates = [*filter(_can_split, graph.nodes)]
    for node in candidates:
        apart = [x for x in _operands(node) if x in groups and _is_apart(x)]
        if apart or _stacks(node):
            join(node, apart)
    for node in reversed(candidates):
        is_free = node.op in _ARITHMETIC and node not in groups and node not in graph.outputs
        if is_free and all(y in groups and node in _operands(y) for y in graph.readers[node]):
            join(node, graph.readers[node])
    distinct = {id(group): group for group in groups.values()}.values()
    return set().union(*(group for group in distinct if _gain(graph, group) > 0))


def _component(b: Builder, x: Node, index: int) -> Node:
    """Of a concatenation, the canonical rules make this one of its pieces."""
    return sliced(b, x, x.rank - 1, index, 1) if _width(x) > 1 else x


def _split(b: Builder, node: Node) -> Node | None:
    if not _can_split(node):
        return None
    x, last = node.inputs[0], node.rank - 1
    if node.op in _ARITHMETIC:
        each = ([_component(b, y, n) for y in node.inputs] for n in range(_width(node)))
        return b(ops.concat, *(b.remake(node, *operands) for operands in each), axis=last)
    if node.op is ops.concat:
        return None
    parts = [_component(b, x, n) for n in range(_width(x))]
    if node.op is ops.pad:
        edge = b(ops.broadcast, node.inputs[1], shape=replaced(node.shape, last, 1))
        low, high = node.attrs["padding"][-1]
        return b(ops.concat, *[edge] * low, *parts, *[edge] * high, axis=last)
    if node.op is ops.transpose:
        order = node.attrs["order"]
        return b(ops.concat, *(transposed(b, y, order) for y in parts), axis=order.index(last))
    if node.op is ops.strided_slice:
        starts, sizes = node.attrs["starts"], replaced(node.shape, last, 1)
        kept = parts[starts[-1] :: node.attrs["strides"][-1]][: _width(node)]
        cut = (b.remake(node, y, starts=replaced(starts, last, 0), sizes=sizes) for y in kept)
        return b(ops.concat, *cut, axis=last)
    if node.op is ops.matmul:
        factors = (reshaped(b, sliced(b, node.inputs[1], 0, n, 1), ()) for n in range(len(parts)))
        parts = [b(ops.mul, y, factor) for y, factor in zip(parts, factors)]
    return functools.reduce(functools.partial(b, ops.add), parts)


def split_into_components(graph: Graph) -> Graph:
    regions = (region for node in graph.walk() for region in node.regions.values())
    rules: dict[Node, Rule] = {node: _split for x in (graph, *regions) for node in _plan(x)}
    return rewrite(graph, CANONICAL, rules, settled=True) if rules else graph
