"""Cumulative ops, and reductions by any associative function."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir import Graph, Op, Trait, evaluate
from outjax.ir.types import BOOL, I32
from outjax.ops.declare import like_first, primitive
from outjax.ops.definitions.axes import as_index, positions
from outjax.ops.definitions.numerics import in_full_precision
from outjax.ops.indexing import lookup
from outjax.ops.reductions import cumsum
from outjax.ops.shapes import Axes

# Takes the earlier operands and the later ones, and gives one result for each.
Combine = Callable[[Sequence[Array], Sequence[Array]], list[Array]]


def lifted(function: Callable[[Array, Array], Array]) -> Combine:
    return lambda earlier, later: [function(earlier[0], later[0])]


def mapped(region: Graph) -> Combine:
    """A user's function of scalars, applied to whole arrays."""

    def combine(earlier: Sequence[Array], later: Sequence[Array]) -> list[Array]:
        def on_scalars(*scalars: Array) -> list[Array]:
            return evaluate(region, scalars, staged=True)

        on_arrays = functools.reduce(lambda f, _: jax.vmap(f), earlier[0].shape, on_scalars)
        return on_arrays(*earlier, *later)

    return combine


def _running(combine: Combine, operands: Sequence[Array], axis: int) -> list[Array]:
    """Every prefix, in rounds that each double the reach (Hillis and Steele)."""
    shape = operands[0].shape
    here = positions(shape[axis])

    def widen(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        reach, xs = state
        earlier = [lookup(x, jnp.maximum(here - reach, 0), axis=axis) for x in xs]
        inside = (here >= reach).reshape(shape[axis], *[1] * (len(shape) - axis - 1))
        return reach * 2, [jnp.where(inside, y, x) for x, y in zip(xs, combine(earlier, xs))]

    if not isinstance(shape[axis], int):
        end = as_index(shape[axis])
        return lax.while_loop(lambda state: state[0] < end, widen, (as_index(1), [*operands]))[1]
    xs, reach = list(operands), 1
    while reach < shape[axis]:
        earlier = [lax.slice_in_dim(x, 0, shape[axis] - reach, axis=axis) for x in xs]
        later = combine(earlier, [lax.slice_in_dim(x, reach, None, axis=axis) for x in xs])
        done = (lax.slice_in_dim(x, 0, reach, axis=axis) for x in xs)
        xs, reach = [lax.concatenate(pair, axis) for pair in zip(done, later)], reach * 2
    return xs


def _cumulative(name: str, function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def accumulate(x: Array, *, axis: int, reverse: bool) -> Array:
        flipped = (axis,) if reverse else ()
        return lax.rev(_running(lifted(function), [lax.rev(x, flipped)], axis)[0], flipped)

    accumulate.__name__ = name
    return in_full_precision(accumulate)


def _cumulative_op(name: str, function: Callable[[Array, Array], Array]) -> Op:
    op = primitive(name, traits=Trait.ALONG_AXES)(_cumulative(name, function))
    op.infer = like_first
    return op


cumsum.define(_cumulative("cumsum", jnp.add))
cumprod = _cumulative_op("cumprod", jnp.multiply)
cummax = _cumulative_op("cummax", jnp.maximum)
cummin = _cumulative_op("cummin", jnp.minimum)
cumlogsumexp = _cumulative_op("cumlogsumexp", jnp.logaddexp)


def reduce_with(
    combine: Combine, operands: Sequence[Array], initial: Sequence[Any], axes: Axes
) -> list[Array]:
    """Combines neighbours in rounds. Order is kept, and the initial values enter once, first."""
    shape = operands[0].shape
    kept = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    length = math.prod(shape[axis] for axis in axes)
    starts = [jnp.full(kept, value, x.dtype) for x, value in zip(operands, initial)]
    if length == 0:
        return starts
    xs = [jnp.moveaxis(x, sorted(axes), range(len(axes))).reshape(length, *kept) for x in operands]
    if not isinstance(length, int):
        xs = [jnp.concatenate([start[None], x]) for start, x in zip(starts, xs)]
        return [lax.index_in_dim(x, -1, keepdims=False) for x in _running(combine, xs, 0)]
    while length > 1:
        even = length - length % 2
        pairs = combine(*([lax.slice_in_dim(x, n, even, 2) for x in xs] for n in range(2)))
        xs = [jnp.concatenate([y, x[even:]]) for x, y in zip(xs, pairs)]
        length -= even // 2
    return combine(starts, [x[0] for x in xs])


@primitive("reduce")
def reduce(*operands: Array, jaxpr: Graph, dimensions: Axes) -> tuple[Array, ...]:
    count = len(operands) // 2
    return tuple(reduce_with(mapped(jaxpr), operands[:count], operands[count:], dimensions))


@primitive("reduce_and")
def reduce_and(x: Array, *, axes: Axes) -> Array:
    return reduce_with(lifted(lax.bitwise_and), [x], [~np.zeros((), x.dtype)], axes)[0]


@primitive("reduce_or")
def reduce_or(x: Array, *, axes: Axes) -> Array:
    return reduce_with(lifted(lax.bitwise_or), [x], [0], axes)[0]


@primitive("reduce_xor")
def reduce_xor(x: Array, *, axes: Axes) -> Array:
    if x.dtype == BOOL:
        return jnp.sum(x, axes, dtype=I32) & 1 == 1
    return reduce_with(lifted(lax.bitwise_xor), [x], [0], axes)[0]
