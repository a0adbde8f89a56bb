"""Core ops in terms of other core ops, for a consumer that lacks a kernel which runtimes all have.

They are no op's definition, since two of them may each need the other's kernel.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from outjax import ops
from outjax.ir import Op, Shape
from outjax.ir.sizes import is_static
from outjax.ir.types import BOOL, I32, is_float
from outjax.ops.definitions.axes import as_index, positions
from outjax.ops.definitions.reductions import lifted, reduce_with
from outjax.ops.shapes import Axes
from outjax.passes.analysis import dtype_range

_PAIRWISE: dict[str, Callable[..., Array]] = {
    "set": lambda _, new: new,
    "add": jnp.add,
    "multiply": jnp.multiply,
    "min": jnp.minimum,
    "max": jnp.maximum,
}
_LARGEST_DENSE_SCATTER = 1 << 16


def _along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape([vector.size if n == axis else 1 for n in range(rank)])


def reduce_in_pairs(x: Array, *, op: Op, axes: Axes) -> Array:
    lowest, highest = dtype_range(x.dtype)
    combine, start = {
        ops.reduce_sum: (jnp.add, 0),
        ops.reduce_prod: (jnp.multiply, 1),
        ops.reduce_max: (jnp.maximum, lowest),
        ops.reduce_min: (jnp.minimum, highest),
    }[op]
    return lax.expand_dims(reduce_with(lifted(combine), [x], [start], axes)[0], axes)


def position_of_extreme(x: Array, *, op: Op, axes: Axes) -> Array:
    """`argmax` or `argmin`, as the least position that holds the extreme or a NaN."""
    extreme = (ops.reduce_max if op is ops.argmax else ops.reduce_min)(x, axes=axes)
    is_found = (x == extreme) | (x != x) if is_float(x.dtype) else x == extreme
    length = x.shape[axes[0]]
    places = _along(positions(length), axes[0], x.ndim)
    return ops.reduce_min(jnp.where(is_found, places, as_index(length - 1)), axes=axes)


def slice_by_lookup(x: Array, *starts: Array, sizes: Shape) -> Array:
    for axis, (start, size) in enumerate(zip(starts, sizes)):
        if size != x.shape[axis]:
            x = ops.lookup(x, start + positions(size), axis=axis)
    return x


def update_by_select(x: Array, update: Array, *starts: Array) -> Array:
    inside = jnp.ones((), BOOL)
    for axis, (start, size) in enumerate(zip(starts, update.shape)):
        if size != x.shape[axis]:
            offsets = positions(x.shape[axis]) - start
            nearest = jnp.clip(offsets, 0, as_index(size - 1))
            update = update if size == 1 else ops.lookup(update, nearest, axis=axis)
            inside &= _along(offsets == nearest, axis, x.ndim)
    return jnp.where(inside, update, x)


def pad_by_concat(x: Array, value: Array, *, padding: tuple) -> Array:
    for axis, amounts in enumerate(padding):
        before, after = (
            jnp.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), value) for n in amounts
        )
        x = jnp.concatenate([before, x, after], axis)
    return x


def scatter_without_kernel(x: Array, rows: Array, updates: Array, *, combine: str) -> Array:
    """If the updates are few, each row selects its own. Otherwise a loop makes them in turn."""
    count, lowest, highest = rows.shape[0], *dtype_range(x.dtype)

    def combined(old: Array, numbers: Array) -> Array:
        is_own = numbers[:, None] == rows
        if combine == "set":
            last = jnp.where(is_own, positions(count), -1).max(1)
            new = ops.lookup(updates, jnp.maximum(last, 0), axis=0)
            return jnp.where(_along(last >= 0, 0, old.ndim), new, old)
        reduce: Op
        reduce, neutral = {
            "add": (ops.reduce_sum, 0),
            "multiply": (ops.reduce_prod, 1),
            "min": (ops.reduce_min, highest),
            "max": (ops.reduce_max, lowest),
        }[combine]
        mask = is_own.reshape(is_own.shape + (1,) * (x.ndim - 1))
        own = jnp.where(mask, updates[None], jnp.asarray(neutral, x.dtype))
        return _PAIRWISE[combine](old, reduce(own, axes=(1,)).reshape(old.shape))

    work = x.shape[0] * (count if combine == "set" else math.prod(updates.shape))
    if is_static([work]) and work <= _LARGEST_DENSE_SCATTER:
        return combined(x, positions(x.shape[0]))

    def step(x: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        row, update = item
        new = _PAIRWISE[combine](ops.lookup(x, row, axis=0), update)
        return ops.dynamic_update_slice(x, new[None], row, *[I32.type(0)] * (x.ndim - 1)), None

    return lax.scan(step, x, (rows, updates))[0]
