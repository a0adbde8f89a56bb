"""Ops that make, move and index elements."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from outjax import ops
from outjax.ir import Node, Shape
from outjax.ir.types import I32, I64, U8, is_float
from outjax.ops.shapes import slice_limits
from outjax.passes.legalise.support import dtypes, max_rank, requires
from outjax.targets.savedmodel.compat import Tensor, tf
from outjax.targets.savedmodel.writer import FLOATS, INTEGERS, RULES, Writer, raw

_MOST_BROADCAST_AXES = 5
_MOST_INDEXED_AXES = 7
_SUMMABLE = dtypes(*INTEGERS, *FLOATS)


def _broadcast(out: Writer, x: Node, shape: Shape) -> Tensor:
    if x.shape == shape:
        return out[x]
    if x.rank == 0:
        return raw.Fill(dims=out.vector(shape), value=out[x])
    if x.rank <= _MOST_BROADCAST_AXES:
        return raw.BroadcastTo(input=out[x], shape=out.vector(shape))
    repeats = [1 if have == want else want for have, want in zip(x.shape, shape)]
    return raw.Tile(input=out[x], multiples=out.vector(repeats))


def broadcast_operands(out: Writer, node: Node) -> list[Tensor]:
    """An elementwise op's operands, broadcast where its kernel could not do that itself."""
    if node.rank <= _MOST_BROADCAST_AXES:
        return out.operands(node)
    return [_broadcast(out, x, node.shape) for x in node.inputs]


@RULES.emits(ops.select)
def _emit_select(out: Writer, node: Node) -> Tensor:
    condition, on_true, on_false = broadcast_operands(out, node)
    return raw.SelectV2(condition=condition, t=on_true, e=on_false)


@RULES.emits(ops.broadcast)
def _emit_broadcast(out: Writer, node: Node) -> Tensor:
    return _broadcast(out, node.inputs[0], node.shape)


@RULES.emits(ops.reshape)
def _emit_reshape(out: Writer, node: Node) -> Tensor:
    return out.reshaped(out[node.inputs[0]], node.shape)


@RULES.emits(ops.transpose)
def _emit_transpose(out: Writer, node: Node) -> Tensor:
    return out.transposed(node.inputs[0], node.attrs["order"])


@RULES.emits(ops.strided_slice, when=max_rank(8))
def _emit_strided_slice(out: Writer, node: Node) -> Tensor:
    x, starts, strides = out[node.inputs[0]], node.attrs["starts"], node.attrs["strides"]
    if set(strides) <= {1}:
        return raw.Slice(input=x, begin=out.vector(starts), size=out.vector(node.shape))
    limits = out.vector(slice_limits(**node.attrs))
    return raw.StridedSlice(input=x, begin=out.vector(starts), end=limits, strides=list(strides))


@RULES.emits(ops.concat)
def _emit_concat(out: Writer, node: Node) -> Tensor:
    return tf.concat(out.operands(node), node.attrs["axis"])


@RULES.emits(ops.pad, when=max_rank(6))
def _emit_pad(out: Writer, node: Node) -> Tensor:
    x, value = out.operands(node)
    return out.padded(x, node.attrs["padding"], value)


@RULES.emits(ops.reverse, when=max_rank(8))
def _emit_reverse(out: Writer, node: Node) -> Tensor:
    return raw.ReverseV2(tensor=out[node.inputs[0]], axis=out.vector(node.attrs["axes"]))


@RULES.emits(ops.iota)
def _emit_iota(out: Writer, node: Node) -> Tensor:
    return tf.cast(raw.Range(start=0, limit=out.size(node.attrs["length"]), delta=1), node.dtype)


@RULES.emits(ops.free_size)
def _emit_free_size(out: Writer, node: Node) -> Tensor:
    return tf.cast(out.size(node.attrs["value"]), node.dtype)


@RULES.emits(ops.lookup)
def _emit_lookup(out: Writer, node: Node) -> Tensor:
    x, indices = out.operands(node)
    return raw.GatherV2(params=x, indices=indices, axis=node.attrs["axis"])


@RULES.emits(
    ops.gather_nd,
    when=requires("short indices", lambda node: node.inputs[1].shape[-1] <= _MOST_INDEXED_AXES),
)
def _emit_gather_nd(out: Writer, node: Node) -> Tensor:
    x, indices = out.operands(node)
    return raw.GatherNd(params=x, indices=indices)


@RULES.emits(ops.dynamic_slice, when=max_rank(8))
def _emit_dynamic_slice(out: Writer, node: Node) -> Tensor:
    x, *starts = out.operands(node)
    return raw.Slice(input=x, begin=tf.stack(starts), size=out.vector(node.shape)) if starts else x


@RULES.lowers(ops.dynamic_update_slice)
def _lower_dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    """A scatter of rows, since XLA's strided update wants its position constant."""
    partial = [axis for axis in range(x.ndim) if update.shape[axis] != x.shape[axis]]
    if not partial:
        return update
    depth = partial[-1] + 1
    rows = jnp.int32(0)
    for axis in range(depth):
        positions = starts[axis] + lax.iota(I32, update.shape[axis])
        rows = rows[..., None] * jnp.asarray(x.shape[axis], I32) + positions
    flat_x, rows, update = (lax.collapse(array, 0, depth) for array in (x, rows, update))
    return ops.scatter_rows(flat_x, rows, update, combine="set").reshape(x.shape)


def _combines(*names: str) -> Any:
    return requires(" or ".join(names), lambda node: node.attrs["combine"] in names)


@RULES.emits(ops.scatter_rows, when=_SUMMABLE & _combines("add", "min", "max"))
@RULES.emits(ops.scatter_rows, when=_combines("set"))
def _emit_scatter_rows(out: Writer, node: Node) -> Tensor:
    x, rows, updates = out.operands(node)
    combine, indices = node.attrs["combine"], tf.expand_dims(rows, 1)
    kernel = getattr(tf, f"tensor_scatter_nd_{'update' if combine == 'set' else combine}")
    result = kernel(x, indices, updates)
    if combine in ("min", "max") and is_float(node.dtype):
        # These kernels may drop a NaN, so the NaNs of both sides are added afterwards.
        x, updates = (tf.where(raw.IsNan(x=a), a, tf.zeros((), a.dtype)) for a in (x, updates))
        return raw.AddV2(x=result, y=tf.tensor_scatter_nd_add(x, indices, updates))
    return result


@RULES.emits(ops.scatter_rows, when=_SUMMABLE & _combines("multiply"))
def _emit_scatter_product(out: Writer, node: Node) -> Tensor:
    x, rows, updates = out.operands(node)
    return raw.Mul(x=x, y=tf.math.unsorted_segment_prod(updates, rows, out.size(node.shape[0])))


def _sum_by_bin(out: Writer, data: Tensor, bins: Tensor, node: Node) -> Tensor:
    """The kernel drops a negative bin, but fails on a large one."""
    length = out.size(node.attrs["length"])
    bins = raw.SelectV2(condition=raw.Less(x=bins, y=length), t=bins, e=-1)
    return raw.UnsortedSegmentSum(data=data, segment_ids=bins, num_segments=length)


@RULES.emits(
    ops.segment_sum, when=_SUMMABLE & requires("no batch", lambda node: node.inputs[1].rank == 1)
)
def _emit_segment_sum(out: Writer, node: Node) -> Tensor:
    return _sum_by_bin(out, out[node.inputs[0]], out[node.inputs[1]], node)


@RULES.emits(ops.bincount, when=_SUMMABLE & max_rank(1))
def _emit_bincount(out: Writer, node: Node) -> Tensor:
    ids, weights = node.inputs
    bins = raw.Maximum(x=out[ids], y=0)
    return _sum_by_bin(out, _broadcast(out, weights, ids.shape), bins, node)


@RULES.emits(
    ops.one_hot, when=requires("plain ids", lambda node: node.inputs[0].dtype in (U8, I32, I64))
)
def _emit_one_hot(out: Writer, node: Node) -> Tensor:
    off, on = (tf.constant(node.dtype.type(value), node.dtype) for value in (0, 1))
    depth = out.size(node.attrs["length"])
    return raw.OneHot(indices=out[node.inputs[0]], depth=depth, on_value=on, off_value=off)
