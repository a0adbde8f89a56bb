"""Patterns that look like a high-level op and are not one. They still export, in pieces."""

from outjax import ops
from outjax.ir import Graph, Node
from outjax.ir.types import is_float
from outjax.passes.matching import splat
from outjax.passes.recognise.attention import read_scores
from outjax.passes.recognise.products import kept_dims
from outjax.passes.recognise.statistics import normalised_exponential


def _beneath(node: Node) -> Node:
    while node.op in (ops.reshape, ops.transpose, ops.convert):
        node = node.inputs[0]
    return node


def _is_within(node: Node, steps: int, *kinds: object) -> bool:
    return node.op in kinds or (
        steps > 0 and any(_is_within(x, steps - 1, *kinds) for x in node.inputs)
    )


def _miss(node: Node) -> tuple[str, str] | None:
    """The op that a node resembles, and why it is not that op."""
    if node.op is ops.div and is_float(node.dtype):
        top, bottom = node.inputs[0], kept_dims(node.inputs[1])
        if normalised_exponential(node):
            return "softmax", "it does not subtract the maximum along its axis, so it can overflow"
        if bottom.op is ops.add and splat(bottom.inputs[1]) is not None:
            inner = bottom.inputs[0]
            if top.op is ops.exp and inner.op is ops.reduce_sum and inner.inputs[0] is top:
                return "softmax", "a constant is added to its denominator"
            if inner.op is ops.sqrt and inner.inputs[0].op in (ops.variance, ops.mean):
                kind = "layer_norm" if inner.inputs[0].op is ops.variance else "rms_norm"
                return kind, "epsilon is added outside the square root"
    if node.op in (ops.log, ops.log1p):
        [x] = node.inputs
        if x.op is ops.softmax:
            return "log_softmax", "log(softmax(x)) can underflow to -inf; use jax.nn.log_softmax"
        if (
            x.op is ops.reduce_sum
            and x.inputs[0].op is ops.exp
            and x.inputs[0].inputs[0].op is not ops.sub
        ):
            return "logsumexp", "it does not subtract the maximum, so it can overflow"
        shifted = x.inputs[0] if x.op is ops.add and splat(x.inputs[1]) == 1 else None
        if (x if node.op is ops.log1p else shifted or node).op is ops.exp:
            return "softplus", "log(1 + exp(x)) can overflow; use jax.nn.softplus"
    if node.op is ops.matmul:
        for weights in (x for x in map(_beneath, node.inputs) if x.op is ops.softmax):
            scores = _beneath(read_scores(weights.inputs[0]).product)
            if scores.op is ops.matmul:
                return "attention", "its scores are reshaped between the two products"
            if scores.op is not ops.linear and _is_within(scores, 4, ops.matmul):
                return "attention", f"its scores pass through {scores.op.name}"
    return None


def near_misses(graph: Graph) -> list[str]:
    misses = (
        f"{miss[0]}{f' at {node.source}' if node.source else ''}: {miss[1]}"
        for node in graph.walk()
        if (miss := _miss(node))
    )
    return list(dict.fromkeys(misses))
