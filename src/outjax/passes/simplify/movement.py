"""Identities of the ops that rearrange elements."""

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Rewrites
from outjax.ir.sizes import surely_le
from outjax.passes.matching import (
    carried_shape,
    reorders,
    replaced,
    reshaped,
    splat,
    transposed,
)

RULES = Rewrites()


@RULES.on(ops.reshape, ops.broadcast, ops.strided_slice, ops.pad)
def _same_shape(b: Builder, node: Node) -> Node | None:
    return node.inputs[0] if node.shape == node.inputs[0].shape else None


@RULES.on(ops.reshape)
def _reshape(b: Builder, node: Node) -> Node | None:
    [x] = node.inputs
    if x.op is ops.reshape:
        return b.remake(node, x.inputs[0])
    # The legaliser broadcasts on few axes and then adds more, which must stay that way round.
    return broadcast_after_reshape(b, node) if node.rank <= max(x.rank, 3) else None


def broadcast_after_reshape(b: Builder, node: Node) -> Node | None:
    [x] = node.inputs
    if x.op is not ops.broadcast:
        return None
    shape = carried_shape(x.inputs[0].shape, x.shape, node.shape)
    if shape is None:
        return None
    return b(ops.broadcast, reshaped(b, x.inputs[0], shape), shape=node.shape)


@RULES.on(ops.broadcast)
def _broadcast(b: Builder, node: Node) -> Node | None:
    [x] = node.inputs
    if x.op is ops.broadcast or (x.op is ops.reshape and x.inputs[0].rank == 0):
        return b.remake(node, x.inputs[0])
    return reshaped(b, x, node.shape) if node.size == 1 and x.op is not CONSTANT else None


@RULES.on(ops.transpose)
def _transpose(b: Builder, node: Node) -> Node | None:
    [x], order = node.inputs, node.attrs["order"]
    if x.op is ops.broadcast:
        return b(ops.broadcast, transposed(b, x.inputs[0], order), shape=node.shape)
    if not reorders(x.shape, order):
        return reshaped(b, x, node.shape)
    if x.op is ops.transpose:
        return transposed(b, x.inputs[0], [x.attrs["order"][axis] for axis in order])
    return None


@RULES.on(ops.strided_slice)
def _slice(b: Builder, node: Node) -> Node | None:
    [x], starts, strides = node.inputs, node.attrs["starts"], node.attrs["strides"]
    if any(stride != 1 and size == 1 for stride, size in zip(strides, node.shape)):
        return b.remake(
            node, strides=tuple(1 if n == 1 else s for s, n in zip(strides, node.shape))
        )
    if x.op is ops.strided_slice:
        firsts, steps = x.attrs["starts"], x.attrs["strides"]
        return b.remake(
            node,
            x.inputs[0],
            starts=tuple(first + start * step for first, start, step in zip(firsts, starts, steps)),
            strides=tuple(stride * step for stride, step in zip(strides, steps)),
        )
    if x.op is ops.broadcast:
        [small] = x.inputs
        if small.rank:
            small = b.remake(
                node,
                small,
                starts=tuple(0 if n == 1 else start for n, start in zip(small.shape, starts)),
                sizes=tuple(1 if n == 1 else size for n, size in zip(small.shape, node.shape)),
            )
        return b(ops.broadcast, small, shape=node.shape)
    if x.op is ops.concat:
        axis = x.attrs["axis"]
        start, span = starts[axis], (node.shape[axis] - 1) * strides[axis] + 1
        for piece in x.inputs:
            if surely_le(0, start) and surely_le(start + span, piece.shape[axis]):
                return b.remake(node, piece, starts=replaced(starts, axis, start))
            start -= piece.shape[axis]
    return None


@RULES.on(ops.concat)
def _concat(b: Builder, node: Node) -> Node | None:
    axis = node.attrs["axis"]
    pieces = [x for x in node.inputs if x.shape[axis] != 0]
    if len(pieces) == 1:
        return pieces[0]
    if 0 < len(pieces) < len(node.inputs):
        return b.remake(node, *pieces)
    first = node.inputs[0]
    if first.op is not ops.strided_slice or first.attrs["strides"][axis] != 1:
        return None
    # Neighbouring slices of one array are one slice.
    starts = first.attrs["starts"]
    for piece in pieces:
        expected = {**first.attrs, "starts": starts, "sizes": piece.shape}
        if (piece.op, piece.inputs, piece.attrs) != (first.op, first.inputs, expected):
            return None
        starts = replaced(starts, axis, starts[axis] + piece.shape[axis])
    return b.remake(first, sizes=node.shape)


@RULES.on(ops.pad)
def _pad(b: Builder, node: Node) -> Node | None:
    x, value = node.inputs
    uniform = 0 in x.shape or (x.op is ops.broadcast and x.inputs[0] is value)
    return b(ops.broadcast, value, shape=node.shape) if uniform else None


@RULES.on(ops.reverse)
def _reverse(b: Builder, node: Node) -> Node | None:
    [x] = node.inputs
    axes = {axis for axis in node.attrs["axes"] if x.shape[axis] != 1}
    if x.op is ops.reverse:
        x, axes = x.inputs[0], axes ^ set(x.attrs["axes"])
    if not axes or splat(x) is not None:
        return x
    return b.remake(node, x, axes=tuple(sorted(axes)))


@RULES.on(ops.einsum, ops.matmul)
def _empty_sum(b: Builder, node: Node) -> Node | None:
    if 0 in node.inputs[0].shape:
        return b(ops.broadcast, b.constant(0, node.dtype), shape=node.shape)
    return None
