"""Which of a value's edge cases change what its readers compute, through loops and branches too."""

import enum
from collections import defaultdict
from collections.abc import Iterator

from outjax import ops
from outjax.ir import CONSTANT, PART, Graph, Node, Trait
from outjax.ir.types import is_float
from outjax.passes.analysis.magnitudes import LAYERS
from outjax.passes.analysis.ranges import value_range


class Edge(enum.Flag):
    NONE = 0
    TAIL = enum.auto()  # the digits of tiny values, and the very ends of a range
    NAN = enum.auto()  # whether it is NaN or infinite
    ROUNDING = enum.auto()  # that it is rounded to its dtype; a layer's own rounding hides that


_NEAR_ZERO = 1e-3
_STEEP_AT_ZERO = {ops.log: 0, ops.sqrt: 0, ops.rsqrt: 0, ops.power: 0, ops.div: 1}
DISCONTINUOUS = {
    *("eq", "ne", "lt", "le", "sign", "floor", "ceil", "round_even", "to_integer", "rem"),
    *("argmax", "argmin", "top_k", "approx_top_k", "sort", "bitcast"),
    *("log1p", "asin", "acos", "atanh", "acosh", "erf_inv", "atan2"),
}
# Only the absolute error of their operands matters.
_FLATTEN = (ops.exp, ops.cos, ops.sigmoid, ops.softplus, ops.softmax, ops.log_softmax)


def edges_read(graph: Graph) -> dict[Node, Edge]:
    read: dict[Node, Edge] = defaultdict(lambda: Edge.NONE)
    pending = [(y, Edge.ROUNDING) for y in graph.outputs]
    flows: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.walk():
        pending += _own_needs(node)
        for reader, value in _region_flows(node):
            flows[reader].append(value)
    while pending:
        node, edges = pending.pop()
        if not (new := edges & ~read[node]):
            continue
        read[node] |= new
        pending += [(x, new) for x in flows.get(node, ())]
        if not node.regions and (passed := new & _passes_on(node)):
            pending += [(x, passed) for x in node.data_inputs]
    return read


def _own_needs(node: Node) -> Iterator[tuple[Node, Edge]]:
    op = node.op
    if op is ops.is_finite or (op in (ops.eq, ops.ne) and node.inputs[0] is node.inputs[1]):
        yield node.inputs[0], Edge.NAN
    elif op in (ops.eq, ops.ne) and any(_is_infinity(x) for x in node.inputs):
        yield from ((x, Edge.NAN) for x in node.inputs)
    elif op.name in DISCONTINUOUS:
        yield from ((x, Edge.TAIL | Edge.ROUNDING) for x in node.inputs if is_float(x.dtype))
    elif op in _STEEP_AT_ZERO:
        yield node.inputs[_STEEP_AT_ZERO[op]], Edge.TAIL


def _is_infinity(x: Node) -> bool:
    return x.op is CONSTANT and x.size == 1 and abs(x.array.item()) == float("inf")


def _passes_on(node: Node) -> Edge:
    """What a reader's need of this node makes it need of its operands."""
    if node.type is None or node.op is PART:
        return Edge.NAN if node.op in LAYERS else ~Edge.NONE
    if not is_float(node.dtype):
        return Edge.NONE
    if node.op in LAYERS:
        is_mixture = node.op in (ops.matmul, ops.linear, ops.conv, ops.einsum) and all(
            x.op is not CONSTANT or value_range(x)[0] >= 0 for x in node.inputs
        )
        return Edge.NAN | Edge.TAIL if is_mixture else Edge.NAN
    is_bounded_away = node.op.has(Trait.ELEMENTWISE) and value_range(node)[0] >= _NEAR_ZERO
    return ~Edge.TAIL if node.op in _FLATTEN or is_bounded_away else ~Edge.NONE


def _region_flows(node: Node) -> Iterator[tuple[Node, Node]]:
    """Pairs of a value and one that it is a copy of, across the edge of a region."""
    if node.op is PART:
        for name, region in node.inputs[0].regions.items():
            if name != "condition" and node.attrs["index"] < len(region.outputs):
                yield node, region.outputs[node.attrs["index"]]
    for region in node.regions.values() if node.attrs else ():
        yield from zip(region.inputs[::-1], node.inputs[::-1])
        if node.op in (ops.scan, ops.while_loop):
            carried = node.attrs.get("carries", len(node.types))
            yield from zip(region.inputs[:carried], node.attrs["body"].outputs)
