"""Rewrites that make new weights out of old ones."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from outjax import ops
from outjax.ir import CONSTANT, Builder, Graph, Node, Rewrites, rewrite
from outjax.ir.types import F32, F64
from outjax.passes.analysis import has_digits_to_spare
from outjax.passes.matching import (
    carried_shape,
    is_constant,
    real_axes,
    replaced,
    reshaped,
    sliced,
    unbroadcast,
)
from outjax.passes.recognise.layers import add_to_bias, as_bias, feature_axes, layer_and_parameter
from outjax.passes.simplify import CANONICAL

_LAYERS = (ops.linear, ops.conv, ops.conv_transpose)
# Each rewrite copies a weight, which a model larger than this cannot afford.
_MOST_COPIED_BYTES = 1 << 30
# Merging saves a kernel call, which only matters beside a product this small.
_LARGEST_MERGED = 1 << 18


def _readings(graph: Graph) -> list[Node]:
    return [x for node in graph.walk() for x in node.inputs if x.op is CONSTANT and x.rank > 1]


def _memory(weights: Node) -> tuple[int, int]:
    return weights.array.ctypes.data, weights.size


def _changeable_weights(graph: Graph, others: Sequence[Graph] = ()) -> set[Node]:
    """Weights that one layer reads. A changed copy of a tied one would be stored twice."""
    readings = _readings(graph)
    if sum(x.array.nbytes for x in set(readings)) > _MOST_COPIED_BYTES:
        return set()
    counts = Counter(map(_memory, itertools.chain(readings, *map(_readings, others))))
    return {x for x in readings if counts[_memory(x)] == 1 and x.dtype in (F32, F64)}


def weight_rules(graph: Graph, others: Sequence[Graph]) -> Rewrites:
    """Fold batch norms and other constant scales into the layer before them."""
    rules, changeable = Rewrites(), _changeable_weights(graph)
    # A batch norm folds alike in every function of a file, which a scale need not.
    shared = changeable - _changeable_weights(graph, others) if others else set()

    def scaled(b: Builder, layer: Node, scale: Node, shift: Node | float = 0) -> Node | None:
        x, kernel, bias = layer.inputs
        if kernel not in changeable or not is_constant(scale) or not is_constant(bias):
            return None
        scale = as_bias(b, scale)
        factors = unbroadcast(scale).array
        if not np.isfinite(factors).all() or not has_digits_to_spare(
            unbroadcast(bias).array, factors
        ):
            return None
        outputs = replaced((1,) * kernel.rank, 1 if layer.op is ops.linear else 0, scale.size)
        kernel = b(ops.mul, kernel, reshaped(b, scale, outputs))
        changeable.add(kernel)
        return b.remake(layer, x, kernel, b(ops.add, b(ops.mul, bias, scale), shift))

    @rules.on(ops.mul)
    def _scale(b: Builder, node: Node) -> Node | None:
        found = layer_and_parameter(b, node, *_LAYERS)
        layer = scaled(b, *found) if found and found[0].inputs[1] not in shared else None
        return reshaped(b, layer, node.shape) if layer else None

    rules.on(ops.add)(add_to_bias)  # what is added after a scale that has just been folded

    @rules.on(ops.batch_norm)
    def _batch_norm(b: Builder, node: Node) -> Node | None:
        x, *parameters = node.inputs
        layer = x.inputs[0] if x.op is ops.reshape else x
        if layer.op not in _LAYERS or b.is_shared(layer) or not all(map(is_constant, parameters)):
            return None
        shape = carried_shape(parameters[0].shape, x.shape, layer.shape)
        if shape is None or tuple(real_axes(shape)) != feature_axes(layer):
            return None
        centre, scale, bias = (as_bias(b, parameter) for parameter in parameters)
        if not has_digits_to_spare(unbroadcast(centre).array, unbroadcast(scale).array):
            return None
        folded = scaled(b, layer, scale, b(ops.sub, bias, b(ops.mul, centre, scale)))
        return reshaped(b, folded, node.shape) if folded else None

    @rules.on(ops.attention)
    def _query_scale(b: Builder, node: Node) -> Node | None:
        path = [node.inputs[0]]
        while path[-1].op in (ops.reshape, ops.transpose):
            path.append(path[-1].inputs[0])
        if path[-1].op is not ops.linear or path[-1].inputs[1] in shared:
            return None
        if any(map(b.is_shared, path)):
            return None
        if (q := scaled(b, path.pop(), b.constant(node.attrs["scale"], node.dtype))) is None:
            return None
        for step in reversed(path):
            q = b.remake(step, q)
        return b.remake(node, q, *node.inputs[1:], scale=1.0)

    return rules


def merge_siblings(graph: Graph, others: Sequence[Graph]) -> Graph:
    """Small layers that read one vector, as in a decoding step or a loop, become one layer."""
    changeable = _changeable_weights(graph, others)
    siblings: dict[Node, list[Node]] = defaultdict(list)
    for node in dict.fromkeys(graph.walk()):
        if node.op is ops.linear and node.inputs[1] in changeable and is_constant(node.inputs[2]):
            siblings[node.inputs[0]].append(node)
    # Keyed by the weights, which stay the same nodes while the graph is rebuilt.
    families = {
        member.inputs[1]: family
        for x, family in siblings.items()
        if len(family) > 1 and x.size == x.shape[-1]
        if sum(member.inputs[1].size for member in family) <= _LARGEST_MERGED
        for member in family
    }

    def visit(b: Builder, node: Node) -> Node | None:
        if node.op is not ops.linear or not (family := families.get(node.inputs[1])):
            return None
        weights = [member.inputs[1] for member in family]
        biases = [b(ops.broadcast, member.inputs[2], shape=member.shape[-1:]) for member in family]
        merged = b.remake(
            node, node.inputs[0], b(ops.concat, *weights, axis=1), b(ops.concat, *biases, axis=0)
        )
        start = sum(w.shape[1] for w in weights[: weights.index(node.inputs[1])])
        return sliced(b, merged, node.rank - 1, start, node.shape[-1])

    return rewrite(graph, CANONICAL, visit, settled=True) if families else graph
