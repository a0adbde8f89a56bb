"""Ops that rearrange elements."""

import math

import numpy as np
from jax import Array, core

from outjax import ops
from outjax.ir import Builder, Node, Shape, Trait
from outjax.ir.sizes import is_static, is_symbolic, surely_le
from outjax.ir.types import BOOL, F16, F32, I8, I32, I64, U8, U32, U64
from outjax.ops.declare import core_op
from outjax.ops.shapes import slice_limits
from outjax.passes.analysis import may_be_empty
from outjax.passes.legalise.support import dtypes, requires
from outjax.targets.onnx.rules.reductions import reduce_directly
from outjax.targets.onnx.rules.table import FLOATS, RULES, SINCE_OPSET, is_storable
from outjax.targets.onnx.writer import Writer


def reshape(out: Writer, x: Node | str, old: Shape, new: Shape) -> str:
    """With a constant shape wherever ONNX's 0 (as before) and -1 (the rest) allow."""
    short = [
        0 if is_symbolic(n) and old[axis : axis + 1] == (n,) else n for axis, n in enumerate(new)
    ]
    free = [size for size in short if is_symbolic(size)]
    has_elements = all(surely_le(1, size) for size in new)
    if has_elements and len(free) <= 1:
        return out("Reshape", x, out.ints(-1 if is_symbolic(size) else size for size in short))
    if has_elements:
        return out("Reshape", x, out.ints(new))
    return out("Reshape", x, out.ints(new), allowzero=1)


def _has_elements(node: Node) -> bool:
    return not any(map(may_be_empty, node.shape))


@RULES.rewrites(ops.reshape, when=is_storable)
def _reshape_with_elements(b: Builder, node: Node) -> Node | None:
    """Before `allowzero`, a size of 0 means "as before". So each axis is given an element."""
    [x], shape = node.inputs, tuple(core.max_dim(size, 1) for size in node.shape)
    if _has_elements(node):
        return None
    flat = b(flattened, x)
    padded = b(ops.pad, flat, 0, padding=((0, math.prod(shape) - x.size),))
    starts, strides = (0,) * node.rank, (1,) * node.rank
    whole = b(ops.reshape, padded, shape=shape)
    return b(ops.strided_slice, whole, starts=starts, sizes=node.shape, strides=strides)


@RULES.emits(ops.reshape, when=is_storable & requires("elements", _has_elements))
@SINCE_OPSET[14].emits(ops.reshape, when=is_storable)
def _emit_reshape(out: Writer, node: Node) -> str:
    [x] = node.inputs
    if x.op.has(Trait.REDUCTION) and out.graph.uses[x] == 1:
        squeezed = tuple(n for axis, n in enumerate(x.shape) if axis not in x.attrs["axes"])
        if squeezed == node.shape and (direct := reduce_directly(out, x, keepdims=0)):
            return direct
    return reshape(out, x, x.shape, node.shape)


@core_op(lambda x: x.with_shape((x.size,)), Trait.MOVES_DATA)
def flattened(x: Array) -> Array:
    return x.ravel()


@RULES.emits(flattened, when=is_storable)
def _emit_flattened(out: Writer, node: Node) -> str:
    return out("Reshape", *node.inputs, out.ints([-1]))


@RULES.emits(ops.transpose, when=is_storable)
def _emit_transpose(out: Writer, node: Node) -> str:
    return out("Transpose", *node.inputs, perm=node.attrs["order"])


@RULES.emits(ops.broadcast, when=is_storable)
def _emit_broadcast(out: Writer, node: Node) -> str:
    [x] = node.inputs
    kept = x.shape or (1,) * node.rank
    shape = out.ints(1 if old == new else new for old, new in zip(kept, node.shape))
    # Some 16-bit kernels are missing, and the legaliser's cast would move ahead of the broadcast.
    if x.dtype.itemsize == 2 and x.dtype != F16:
        return out.cast(out("Expand", out.cast(x, F32), shape), x.dtype)
    return out("Expand", x, shape)


def _tiling_slices(out: Writer, node: Node, axis: int) -> list[Node] | None:
    """The slices that, with this one, cut an axis of their operand into consecutive pieces."""
    [x] = node.inputs
    pieces, position = [], 0
    siblings = [
        other
        for other in out.graph.readers[x]
        if other.op is ops.strided_slice and _cut_axes(other) == [axis]
        if other.attrs["strides"][axis] == 1
        if is_static((other.attrs["starts"][axis], other.shape[axis]))
    ]
    for piece in sorted(siblings, key=lambda other: other.attrs["starts"][axis]):
        if piece.attrs["starts"][axis] == position:
            pieces.append(piece)
            position += piece.shape[axis]
    return pieces if position == x.shape[axis] and node in pieces else None


def _cut_axes(node: Node) -> list[int]:
    return [axis for axis in range(node.rank) if node.shape[axis] != node.inputs[0].shape[axis]]


@RULES.emits(ops.strided_slice, when=is_storable)
def _emit_strided_slice(out: Writer, node: Node) -> str:
    [x], axes = node.inputs, _cut_axes(node)
    if len(axes) == 1 and out.graph.uses[x] <= 16 and (pieces := _tiling_slices(out, node, *axes)):
        lengths = out.ints(piece.shape[axes[0]] for piece in pieces)
        return out.several("Split", len(pieces), x, lengths, axis=axes[0])[pieces.index(node)]
    starts, strides = node.attrs["starts"], node.attrs["strides"]
    limits = slice_limits(starts, node.shape, strides)
    vectors = (starts, limits, range(node.rank), strides)
    return out("Slice", x, *(out.ints(vector[axis] for axis in axes) for vector in vectors))


def emit_slice_by_gather(out: Writer, node: Node) -> str:
    """For a consumer whose Slice falls short. Sizes are fixed."""
    result, attrs = out.value(node.inputs[0]), node.attrs
    for axis in _cut_axes(node):
        indices = attrs["starts"][axis] + attrs["strides"][axis] * np.arange(node.shape[axis])
        result = out("Gather", result, out.constant(indices, I32), axis=axis)
    return result


@RULES.emits(ops.concat, when=is_storable)
def _emit_concat(out: Writer, node: Node) -> str:
    return out("Concat", *node.inputs, axis=node.attrs["axis"])


@RULES.emits(ops.pad, when=dtypes(BOOL, I8, U8, I32, U32, I64, U64, *FLOATS))
def _emit_pad(out: Writer, node: Node) -> str:
    (x, value), (lows, highs) = node.inputs, zip(*node.attrs["padding"])
    return out("Pad", x, out.ints(lows + highs), value)


@RULES.emits(ops.reverse, when=is_storable)
def _emit_reverse(out: Writer, node: Node) -> str:
    axes = node.attrs["axes"]
    last, before_first = (out.ints([n] * len(axes)) for n in (-1, np.iinfo(I64).min))
    return out("Slice", *node.inputs, last, before_first, out.ints(axes), last)


@RULES.emits(ops.iota, when=dtypes(I32, I64))
def _emit_iota(out: Writer, node: Node) -> str:
    return out.cast(out("Range", out.size(0), out.size(node.size), out.size(1)), node.dtype)


@RULES.emits(ops.free_size)
def _emit_free_size(out: Writer, node: Node) -> str:
    return out.cast(out.size(node.attrs["value"]), node.dtype)
