"""Indexing by run-time values.

The core ops require indices that are in range and not negative. The others add JAX's rules.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir import Dim, Shape, Trait, Type
from outjax.ir.types import I32
from outjax.ops.declare import core_op, defined_op, high_level_op, like_first

_MAX_RANK = 64


def _taken(x: Type, indices: Type, *_: Type, axis: int, **__: object) -> Type:
    return x.with_shape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@core_op(
    _taken, Trait.MOVES_DATA, controls=(1,), fold=lambda x, i, axis: x.take(i, axis, mode="clip")
)
def lookup(x: Array, indices: Array, *, axis: int) -> Array:
    """`numpy.take`, with int32 indices."""
    return jnp.take(x, indices, axis, mode="clip")


@core_op(
    lambda x, indices: x.with_shape((*indices.shape[:-1], *x.shape[indices.shape[-1] :])),
    Trait.MOVES_DATA,
    controls=(1,),
)
def gather_nd(x: Array, indices: Array) -> Array:
    """The last axis of the int32 `indices` addresses the leading axes of `x`."""
    return x[tuple(jnp.moveaxis(indices, -1, 0))]


@gather_nd.define
def _define_gather_nd(x: Array, indices: Array) -> Array:
    depth = indices.shape[-1]
    row = indices[..., 0]
    for axis in range(1, depth):
        row = row * jnp.asarray(x.shape[axis], I32) + indices[..., axis]
    return lookup(lax.collapse(x, 0, depth), row, axis=0)


@core_op(like_first, controls=(1,))
def scatter_rows(x: Array, rows: Array, updates: Array, *, combine: str) -> Array:
    """`x.at[rows].<combine>(updates)` for int32 `rows [n]`: set, add, multiply, min or max.

    Of several updates that set one row, the last wins.
    """
    return getattr(x.at[rows], combine)(updates)


@core_op(
    lambda x, *starts, sizes: x.with_shape(sizes), Trait.MOVES_DATA, controls=range(1, _MAX_RANK)
)
def dynamic_slice(x: Array, *starts: Array, sizes: Shape) -> Array:
    """With one int32 scalar for each axis."""
    return lax.dynamic_slice(x, starts, sizes)


@core_op(like_first, Trait.MOVES_DATA, controls=range(2, _MAX_RANK))
def dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    return lax.dynamic_update_slice(x, update, starts)


@defined_op(like_first)
def clamp_into(index: Array, *, last: Dim) -> Array:
    """An op of its own until `simplify`, so that `assume_valid` can tell it from a user's clip."""
    return jnp.minimum(jnp.maximum(index, 0), jnp.asarray(last, I32))


def clamp_index(index: Array, last: Dim) -> Array:
    """An index of any integer type as an int32 in `[0, last]`."""
    if not np.can_cast(index.dtype, I32):
        limits = np.iinfo(I32)
        index = jnp.clip(index, 0 if index.dtype.kind == "u" else limits.min, limits.max)
    return clamp_into(index.astype(I32), last=last)


@high_level_op(_taken, controls=(1,))
def take(x: Array, indices: Array, fill: Array, *, axis: int, wrap: bool, clip: bool) -> Array:
    """Int32 indices count from the end if `wrap`. Out of range they `clip`, or give `fill`."""
    length = jnp.asarray(x.shape[axis], I32)
    if wrap:
        indices = jnp.where(indices < 0, indices + length, indices)
    inside = clamp_index(indices, x.shape[axis] - 1)
    found = lookup(x, inside, axis=axis)
    if clip:
        return found
    trailing = (1,) * (x.ndim - axis - 1)
    return jnp.where((inside == indices).reshape(indices.shape + trailing), found, fill)


@high_level_op(lambda ids, *, length, dtype: Type((*ids.shape, length), dtype))
def one_hot(ids: Array, *, length: Dim, dtype: np.dtype) -> Array:
    return (ids[..., None] == lax.iota(ids.dtype, length)).astype(dtype)


def _scatter_with_spare_row(x: Array, rows: Array, updates: Array, combine: str) -> Array:
    """`rows` lie in `[0, length]`, and the last of those collects what is dropped."""
    axis = rows.ndim - 1
    length = x.shape[axis]
    spare = jnp.pad(x, [(0, int(n == axis)) for n in range(x.ndim)])
    if axis:
        rows = rows + jnp.arange(rows.shape[0], dtype=I32)[:, None] * jnp.asarray(length + 1, I32)
    flat = [lax.collapse(array, 0, axis + 1) for array in (spare, rows, updates)]
    result = scatter_rows(*flat, combine=combine).reshape(spare.shape)
    return lax.slice_in_dim(result, 0, length, axis=axis)


@defined_op(like_first, controls=(1,))
def scatter(x: Array, rows: Array, updates: Array, *, combine: str) -> Array:
    """`scatter_rows` that drops rows out of range. With `rows [batch, n]`, all have that batch."""
    end = jnp.asarray(x.shape[rows.ndim - 1], I32)
    rows = jnp.where(rows < 0, end, jnp.minimum(rows, end))
    return _scatter_with_spare_row(x, rows, updates, combine)


def _summed(data: Type, ids: Type, *, length: Dim) -> Type:
    return data.with_shape((*ids.shape[:-1], length, *data.shape[ids.rank :]))


@high_level_op(_summed, controls=(1,))
def segment_sum(data: Array, ids: Array, *, length: Dim) -> Array:
    """Over int32 `ids [n]` or `[batch, n]`. Negative and large ids are dropped."""
    totals = jnp.zeros(*_summed(Type.of(data), Type.of(ids), length=length))
    return scatter(totals, ids, data, combine="add")


@high_level_op(
    lambda ids, weights, *, length: weights.with_shape((*ids.shape[:-1], length)), controls=(0,)
)
def bincount(ids: Array, weights: Array, *, length: Dim) -> Array:
    """Of int32 `ids [n]` or `[batch, n]`. Negative ids count as 0 and large ones are dropped."""
    totals = jnp.zeros((*ids.shape[:-1], length), weights.dtype)
    weights = jnp.broadcast_to(weights, ids.shape)
    return _scatter_with_spare_row(totals, clamp_index(ids, length), weights, "add")
