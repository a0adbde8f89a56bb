"""Sorting and selection, all by way of `ordered_top_k`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.errors import Refusal
from outjax.ir import Dim, Trait
from outjax.ir.types import F32, is_complex, is_float
from outjax.ops.declare import primitive
from outjax.ops.definitions.arithmetic import signed_in_order
from outjax.ops.definitions.axes import as_index, positions, take_along
from outjax.ops.definitions.numerics import is_narrow_float, sign_bit
from outjax.ops.indexing import lookup
from outjax.ops.reductions import ordered_top_k


@ordered_top_k.define
def _define_ordered_top_k(x: Array, *, k: Dim) -> tuple[Array, Array]:
    """A bitonic network in which every exchange points the same way, so any length will do."""
    axis, length = x.ndim - 1, as_index(x.shape[-1])
    here = positions(x.shape[-1])

    def exchange(state: tuple[Array, ...]) -> tuple[Array, ...]:
        block, stride, values, origins = state
        # A block's first exchange mirrors it; the later ones halve the distance.
        partner = here ^ jnp.where(stride == block, 2 * block - 1, stride)
        partner = jnp.where(partner < length, partner, here)
        others, their_origins = (lookup(y, partner, axis=axis) for y in (values, origins))
        other_first = (others > values) | ((others == values) & (their_origins < origins))
        swap = other_first == (here < partner)
        merged = stride == 1
        return (
            jnp.where(merged, 2 * block, block),
            jnp.where(merged, 2 * block, lax.div(stride, np.int32(2))),
            jnp.where(swap, others, values),
            jnp.where(swap, their_origins, origins),
        )

    start: tuple[Array, ...] = (as_index(1), as_index(1), x, jnp.broadcast_to(here, x.shape))
    _, _, values, origins = lax.while_loop(lambda state: state[0] < length, exchange, start)
    return lax.slice_in_dim(values, 0, k, axis=axis), lax.slice_in_dim(origins, 0, k, axis=axis)


def _finite_in_order(x: Array) -> Array:
    """Each float moved one step towards zero, which leaves the infinities free to stand for NaN."""
    x = x.astype(F32) if is_narrow_float(x.dtype) else x
    info = np.finfo(x.dtype)
    return jnp.clip(x * (1 - info.epsneg), info.min, info.max)


def _ascending(key: Array, has_nan: bool) -> Array:
    """The positions that sort the last axis stably. Zeros are equal, and NaN comes last."""
    if not has_nan and key.dtype == F32:
        rank = jnp.where(key == 0, 0, -key)
    elif is_float(key.dtype):
        rank = jnp.where(key == key, jnp.where(key == 0, 0, -_finite_in_order(key)), -jnp.inf)
    else:
        rank = ~signed_in_order(key)
    return ordered_top_k(rank, k=key.shape[-1])[1]


@primitive("sort")
def sort(
    *operands: Array, dimension: int, num_keys: int, has_nan: bool = True
) -> tuple[Array, ...]:
    """One stable pass for each key, the least significant first."""
    if operands[0].size == 0:
        return operands
    rows = [jnp.moveaxis(x, dimension, -1) for x in operands]
    parts = ((x.real, x.imag) if is_complex(x.dtype) else (x,) for x in rows[:num_keys])
    *earlier, last = [key for keys in parts for key in keys]
    order = _ascending(last, has_nan)
    for key in reversed(earlier):
        order = take_along(order, _ascending(take_along(key, order), has_nan))
    return tuple(jnp.moveaxis(take_along(x, order), -1, dimension) for x in rows)


# JAX binds these three only in its sorting order, on operands with one zero and one NaN.


@primitive("lt_to", traits=Trait.ELEMENTWISE)
def sorts_before(x: Array, y: Array) -> Array:
    return (x < y) | ((x == x) & (y != y))


@primitive("le_to", traits=Trait.ELEMENTWISE)
def sorts_no_later(x: Array, y: Array) -> Array:
    return (x <= y) | (y != y)


@primitive("eq_to", traits=Trait.ELEMENTWISE)
def sorts_together(x: Array, y: Array) -> Array:
    return (x == y) | ((x != x) & (y != y))


def _total_order(x: Array, has_nan: bool) -> Array:
    """Ranks that put -NaN < -inf < -0 < 0 < inf < NaN."""
    if not is_float(x.dtype):
        return signed_in_order(x)
    if not has_nan and x.dtype == F32:
        return jnp.where(sign_bit(x), jnp.minimum(x, -np.finfo(F32).tiny), x)
    rank = _finite_in_order(x)
    is_number = x == x
    negative = jnp.where(is_number, jnp.minimum(rank, -np.finfo(rank.dtype).tiny), -jnp.inf)
    return jnp.where(sign_bit(x), negative, jnp.where(is_number, rank, jnp.inf))


@primitive("top_k")
def top_k(x: Array, *, k: Dim, axis: int = -1, has_nan: bool = True) -> tuple[Array, Array]:
    rows = jnp.moveaxis(x, axis, -1)
    if k == 0 or x.size == 0:
        order = jnp.zeros((*rows.shape[:-1], k), np.int32)
        values = order.astype(x.dtype)
    else:
        order = ordered_top_k(_total_order(rows, has_nan), k=k)[1]
        values = take_along(rows, order)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(order, -1, axis)


@primitive("approx_top_k")
def approx_top_k(
    x: Array,
    *,
    k: Dim,
    reduction_dimension: int,
    recall_target: float,
    is_max_k: bool,
    reduction_input_size_override: int,
    aggregate_to_topk: bool,
) -> tuple[Array, Array]:
    """Exact, as it is on the CPU."""

    def approximate(operand: Any) -> Any:
        options = (recall_target, reduction_input_size_override, aggregate_to_topk)
        return lax.approx_max_k(operand, k, reduction_dimension, *options)

    if not is_float(x.dtype):
        raise Refusal(f"approx_max_k and approx_min_k need floats, not {x.dtype}.")
    axis = reduction_dimension % x.ndim
    count = jax.eval_shape(approximate, x)[0].shape[axis]
    values, order = top_k(x if is_max_k else -x, k=count, axis=axis)
    return values if is_max_k else -values, order
