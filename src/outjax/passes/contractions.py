"""Turning each einsum into the best matrix product, with no broadcast or repeat written out."""

import math
import string
from typing import NamedTuple

from outjax import ops
from outjax.ir import Builder, Dim, Node, Rewrites
from outjax.ir.sizes import estimated_size
from outjax.ir.types import is_float
from outjax.ops.products import split_spec
from outjax.passes.matching import is_constant, regroup, reorders, reshaped, transposed
from outjax.passes.weights import is_weights

CONTRACTIONS = Rewrites()


class Term(NamedTuple):
    """An array with a label for each axis."""

    node: Node
    labels: str

    @property
    def lengths(self) -> dict[str, Dim]:
        return dict(zip(self.labels, self.node.shape))

    def order(self, labels: str) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def permuted(self, b: Builder, *groups: str) -> Node:
        """With one axis for each group of labels. Labels that it lacks count as length 1."""
        present = "".join(label for label in "".join(groups) if label in self.labels)
        lengths = self.lengths
        shape = [math.prod(lengths.get(label, 1) for label in group) for group in groups]
        return reshaped(b, transposed(b, self.node, self.order(present)), shape)

    def cost_of(self, labels: str) -> int:
        """How many elements are copied at run time to reach this order."""
        if is_weights(self.node) or not reorders(self.node.shape, self.order(labels)):
            return 0
        return estimated_size(self.node.shape)


def only(labels: str, among: str) -> str:
    return "".join(label for label in labels if label in among)


def without(labels: str, among: str) -> str:
    return "".join(label for label in labels if label not in among)


@CONTRACTIONS.on(ops.einsum)
def lower_einsum(b: Builder, node: Node) -> Node:
    left, right, result = split_spec(node.attrs["spec"])
    x, y = Term(node.inputs[0], left), Term(node.inputs[1], right)
    x, y, result = _unmerge(b, x, y, result)
    y, x, result = _unmerge(b, y, x, result)
    lengths = x.lengths | y.lengths
    x = _shrink(b, x, y.labels + result)
    y = _shrink(b, y, x.labels + result)
    x, y = _sum_unmatched(b, x, y, result), _sum_unmatched(b, y, x, result)
    product = _multiply(b, x, y, only(result, x.labels + y.labels)).permuted(b, *result)
    return reshaped(
        b, b(ops.broadcast, product, shape=tuple(lengths[n] for n in result)), node.shape
    )


def _unmerge(b: Builder, x: Term, other: Term, result: str) -> tuple[Term, Term, str]:
    """Split the axes that a reshape merged, to expose a `repeat` or a transpose beneath it."""
    if x.node.op is not ops.reshape:
        return x, other, result
    [source] = x.node.inputs
    flattened = source.op is ops.transpose and is_weights(other.node)
    groups = regroup(source.shape, x.node.shape)
    if not (flattened or source.op is ops.broadcast) or not groups:
        return x, other, result
    if any(len(merged) > 1 for _, merged in groups):
        return x, other, result
    unused = iter(without(string.ascii_letters, x.labels + other.labels))
    parts, lengths = {}, x.lengths | other.lengths
    for axes, (merged,) in groups:
        parts[ord(x.labels[merged])] = labels = "".join(next(unused) for _ in axes)
        lengths |= {label: source.shape[axis] for label, axis in zip(labels, axes)}

    def split(term: Term) -> Term:
        labels = term.labels.translate(parts)
        node = reshaped(b, term.node, [lengths[label] for label in labels])
        if node.op is not ops.transpose:
            return Term(node, labels)
        order = node.attrs["order"]
        return Term(node.inputs[0], "".join(labels[order.index(n)] for n in range(node.rank)))

    return split(x), split(other), result.translate(parts)


def _shrink(b: Builder, x: Term, elsewhere: str) -> Term:
    """Without the axes that it is only broadcast along. A uniform weight matrix stays one."""
    if x.node.op is not ops.broadcast or is_constant(x.node):
        return x
    [small] = x.node.inputs
    kept = [n for n, size in enumerate(small.shape) if size == x.node.shape[n]]
    if without(x.labels, elsewhere):
        return x  # the sum counts every copy
    labels = "".join(x.labels[n] for n in kept)
    return Term(reshaped(b, small, [small.shape[n] for n in kept]), labels)


def _sum_unmatched(b: Builder, x: Term, other: Term, result: str) -> Term:
    unmatched = without(x.labels, other.labels + result)
    if not unmatched:
        return x
    kept = without(x.labels, unmatched)
    total = b(ops.reduce_sum, x.node, axes=tuple(x.order(unmatched)))
    return Term(reshaped(b, total, [x.lengths[label] for label in kept]), kept)


def _roles(x: Term, y: Term, result: str) -> tuple[str, str, str, str]:
    """The batch, row, summed and column labels, in the order that the larger operand has."""
    leader = max(
        x, y, key=lambda term: (not is_weights(term.node), estimated_size(term.node.shape))
    )
    shared = only(leader.labels, only(x.labels, y.labels))
    rows, columns = without(x.labels, shared), without(y.labels, shared)
    return only(shared, result), rows, without(shared, result), columns


def _cost(x: Term, y: Term, result: str) -> tuple[float, bool]:
    batch, rows, summed, columns = _roles(x, y, result)
    lengths, labels = x.lengths | y.lengths, batch + rows + columns
    shape = tuple(lengths[label] for label in labels)
    reordered = reorders(shape, [labels.index(label) for label in result])
    if is_weights(y.node) and not batch and not x.cost_of(rows + summed):
        return -1, False  # a layer; under vmap its result's transpose soon cancels
    # Runtimes read the right-hand matrix transposed at little cost.
    right = min(y.cost_of(batch + summed + columns), y.cost_of(batch + columns + summed))
    copied = x.cost_of(batch + rows + summed) + right + (estimated_size(shape) if reordered else 0)
    # Weights on the right are packed once; on the left they are read as they come.
    weights = estimated_size(x.node.shape) if is_weights(x.node) else 0
    return copied + weights, is_weights(x.node)


def _multiply(b: Builder, x: Term, y: Term, result: str) -> Term:
    if _cost(y, x, result) < _cost(x, y, result):
        x, y = y, x
    batch, rows, summed, columns = _roles(x, y, result)
    lengths, labels = x.lengths | y.lengths, batch + rows + columns
    if all(lengths[label] == 1 for label in summed):
        operands = [
            reshaped(b, t.permuted(b, *labels, summed), _broadcast_shape(t, labels)) for t in (x, y)
        ]
        product = b(ops.mul, *operands)
    elif batch:
        left, right = x.permuted(b, *batch, rows, summed), y.permuted(b, *batch, summed, columns)
        product = b(ops.matmul, left, right)
    else:
        left, right = x.permuted(b, *(rows or [""]), summed), y.permuted(b, summed, columns)
        is_layer = is_weights(right) and is_float(right.dtype)
        product = b(ops.linear, left, right, 0) if is_layer else b(ops.matmul, left, right)
    return Term(reshaped(b, product, [lengths[label] for label in labels]), labels)


def _broadcast_shape(term: Term, labels: str) -> list[Dim]:
    return [term.lengths.get(label, 1) for label in labels]
