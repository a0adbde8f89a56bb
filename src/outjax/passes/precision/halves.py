"""Computing in float16, but for the values that need more range or more digits."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from outjax import ops
from outjax.ir import CONSTANT, Builder, Graph, Node, Rewrites, Trait, rewrite
from outjax.ir.types import F16, F32, is_complex, is_integer
from outjax.ops.caches import cached_attention
from outjax.passes.analysis import value_range
from outjax.passes.analysis.magnitudes import LAYERS
from outjax.passes.legalise.support import Support
from outjax.passes.matching import is_constant, real_axes, splat, unbroadcast
from outjax.passes.precision.floats import Recasting, expanded, needing_digits, regions_of
from outjax.passes.precision.running import Arrays, observe

_LARGEST, _SMALLEST = 2.0**15, 2.0**-14  # with a bit to spare; the least with all its digits
_LARGEST_WHOLE = 2048
_LOWEST_FILL = -(2.0**14)  # two such masks still add up to a float16
_SUMS = (ops.reduce_sum, ops.reduce_prod, ops.cumsum, ops.variance, ops.segment_sum, ops.bincount)
_SOFTMAXES = (ops.softmax, ops.log_softmax, ops.attention, cached_attention)


def _with_smaller_fills(graph: Graph) -> Graph:
    """A mask's fill need only be far below the scores that a softmax sets beside it."""
    masking: set[Node] = set()
    for region in regions_of(graph):
        for node in reversed(region.nodes):
            readers = region.readers[node]
            passes_on = node.op in (ops.select, ops.add, ops.mul) or node.op.has(Trait.MOVES_DATA)
            is_hidden = node not in region.outputs and masking.issuperset(readers)
            if node.op in _SOFTMAXES or (passes_on and is_hidden):
                masking.add(node)

    def raised(b: Builder, x: Node) -> Node:
        if x.op is not CONSTANT or x.dtype != F32 or not x.size or x.array.min() > -1e5:
            return x
        return b.constant(np.where(np.isinf(x.array), x.array, x.array.clip(_LOWEST_FILL)))

    def rule(b: Builder, node: Node) -> Node:
        inputs = [raised(b, x) for x in node.inputs]
        if node.op is not ops.attention or splat(inputs[4]) is True:
            return b.remake(node, *inputs)
        fill = max(node.attrs["fill"], _LOWEST_FILL)
        bias = b(ops.select, inputs[4], inputs[3], fill)
        return b.remake(node, *inputs[:3], bias, b.constant(True), fill=-math.inf)

    return rewrite(graph, Rewrites(), dict.fromkeys(masking, rule))


def _peak(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _is_square(node: Node) -> bool:
    return node.op is ops.mul and node.inputs[0] is node.inputs[1]


def _may_grow(node: Node, readers: Sequence[Node]) -> bool:
    if node.op in _SUMS:
        return True
    return _is_square(node) and any(x.op.has(Trait.REDUCTION) for x in readers)


def _settles(node: Node, large: set[Node]) -> bool:
    """Whether the result is of ordinary size again, as when a norm divides by its sum."""
    if node.op in (*LAYERS, ops.log) or max(map(abs, value_range(node))) < _LARGEST:
        return True
    axes = len(real_axes(node.shape))
    return all(len(real_axes(x.shape)) < axes for x in node.inputs if x.type and x in large)


def _wide_nodes(graph: Graph, peaks: dict[Node, float]) -> set[Node]:
    """Those to compute in float32."""
    wide: set[Node] = set()
    large: set[Node] = set()  # their readers are wide too
    for region in regions_of(graph):
        for node in (*region.inputs, *region.nodes):
            if any(is_complex(type.dtype) for x in (node, *node.inputs) for type in x.types):
                wide.add(node)
            is_fed = not node.regions and any(x in large for x in node.inputs)
            if is_fed:
                wide.add(node)
            if node.type is None or node.dtype != F32:
                continue
            peak = _peak(unbroadcast(node).array) if is_constant(node) else peaks.get(node, 0)
            is_count = node.op is ops.convert and is_integer(node.data_dtype)
            is_beyond = peak > (_LARGEST_WHOLE if is_count else _LARGEST) or 0 < peak < _SMALLEST
            stays_large = is_fed and not _settles(node, large)
            if is_beyond or stays_large or _may_grow(node, region.readers[node]):
                large.add(node)
    return wide | large | needing_digits(graph)


def in_float16(
    graph: Graph,
    examples: Sequence[Arrays],
    support: Support,
    convert: Callable,
    kept: Callable[[Node], bool],
) -> Graph:
    """Takes a graph in float32, and keeps its ports so. The examples show what would overflow."""
    # The legaliser would widen an op that has no kernel, rather than compute its parts in float16.
    graph = expanded(
        _with_smaller_fills(graph),
        lambda node: node.op not in support.lowerings and not support.emitter(node),
    )
    peaks: dict[Node, float] = {}

    def watch(node: Node, values: np.ndarray) -> np.ndarray:
        peaks[node] = max(peaks.get(node, 0), _peak(values))
        return values

    nodes = (x for region in regions_of(graph) for x in (*region.inputs, *region.nodes))
    floats = (x for x in nodes if x.type and x.dtype == F32 and not is_constant(x))
    observe(graph, examples, {x for x in floats if x.op is not ops.dequantize}, watch)
    wide = _wide_nodes(graph, peaks)
    recasting = Recasting({F32: F16}, convert, lambda node: node in wide or kept(node))
    return recasting.graph(graph, with_ports=False)
