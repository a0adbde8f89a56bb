"""Take, one-hot, segment sum and bincount."""

import numpy as np

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Rewrites
from outjax.ir.types import is_integer
from outjax.passes.matching import is_unit_reshape, real_axes, reshaped, splat, transposed

RULES = Rewrites()


def _before_reshape(node: Node) -> Node:
    return node.inputs[0] if node.op is ops.reshape else node


def counting_axis(node: Node) -> int | None:
    """The axis along which a node holds 0, 1, 2 and so on, if that is all it holds."""
    axes = real_axes(node.shape)
    if len(axes) != 1 or not is_integer(node.dtype):
        return None
    if node.op is CONSTANT:
        return axes[0] if (node.array.ravel() == np.arange(node.size)).all() else None
    return axes[0] if (node.inputs[0] if is_unit_reshape(node) else node).op is ops.iota else None


@RULES.on(ops.take)
def _negative_indices(b: Builder, node: Node) -> Node | None:
    x, indices, fill = node.inputs
    wrapped = _before_reshape(indices)
    if wrapped.op is not ops.select or node.attrs["wrap"]:
        return None
    is_negative, from_the_end, plain = wrapped.inputs
    length = b(ops.free_size, value=x.shape[node.attrs["axis"]], dtype=plain.dtype)
    if is_negative is b(ops.lt, plain, 0) and from_the_end is b(ops.add, plain, length):
        return b.remake(node, x, reshaped(b, plain, indices.shape), fill, wrap=True)
    return None


@RULES.on(ops.convert)
def _one_hot(b: Builder, node: Node) -> Node | None:
    [test] = node.inputs
    for ids, classes in (test.inputs, test.inputs[::-1]) if test.op is ops.eq else ():
        axis = counting_axis(classes)
        if axis is None or (ids.rank and ids.shape[axis] != 1):
            continue
        ids = reshaped(b, ids, node.shape[:axis] + node.shape[axis + 1 :])
        hot = b(ops.one_hot, ids, length=node.shape[axis], dtype=node.dtype)
        return transposed(b, hot, [*range(axis), ids.rank, *range(axis, ids.rank)])
    return None


@RULES.on(ops.scatter)
def _sum_into_zeros(b: Builder, node: Node) -> Node | None:
    x, ids, data = node.inputs
    if splat(x) != 0 or node.attrs["combine"] != "add":
        return None
    length, clipped = x.shape[ids.rank - 1], _before_reshape(ids)
    if data.rank == ids.rank and clipped.op is ops.maximum and splat(clipped.inputs[1]) == 0:
        weights = data if splat(data) is None else b.constant(splat(data), data.dtype)
        return b(ops.bincount, reshaped(b, clipped.inputs[0], ids.shape), weights, length=length)
    return b(ops.segment_sum, data, ids, length=length)
