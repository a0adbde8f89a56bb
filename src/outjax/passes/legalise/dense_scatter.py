"""Scatters without a scatter kernel: each row of the result picks out its own updates.

That takes time in proportion to rows times updates. A loop over blocks of rows bounds the memory.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from outjax import ops
from outjax.frontend import expand
from outjax.ir import Builder, Node, Rule
from outjax.ir.sizes import estimated_size, is_static
from outjax.ir.types import is_float
from outjax.ops.definitions.axes import positions
from outjax.passes.analysis import dtype_range, is_tame

_PAIRWISE = {"add": jnp.add, "multiply": jnp.multiply, "min": jnp.minimum, "max": jnp.maximum}


def _last_updates(is_own: Array) -> Array:
    return jnp.where(is_own, positions(is_own.shape[1]), -1).max(1, keepdims=True)


def _reduced(is_own: Array, updates: Array, combine: str) -> Array:
    lowest, highest = dtype_range(updates.dtype)
    reduce, neutral = {
        "add": (ops.reduce_sum, 0),
        "multiply": (ops.reduce_prod, 1),
        "min": (ops.reduce_min, highest),
        "max": (ops.reduce_max, lowest),
    }[combine]
    own = jnp.where(is_own[:, :, None], updates, jnp.asarray(neutral, updates.dtype))
    return reduce(own, axes=(1,))[:, 0]  # type: ignore[operator]


def _scatter(
    x: Array, rows: Array, updates: Array, *, combine: str, most: int, is_finite: bool
) -> Array:
    length, width = x.shape[0], math.prod(x.shape[1:])
    flat = updates.reshape(rows.shape[0], width)

    def by_row(function: Callable[[Array], Array], elements_each: int) -> Array:
        block = max(1, most // elements_each)
        if is_static([length]) and length <= block:
            return function(positions(length)[:, None] == rows)
        numbers = positions((length + block - 1) // block * block).reshape(-1, block, 1)
        blocks = lax.map(lambda own: function(own == rows), numbers)
        return lax.slice_in_dim(lax.collapse(blocks, 0, 2), 0, length)

    def summed(columns: Array) -> Array:
        return by_row(
            lambda own: ops.matmul(own.astype(x.dtype), columns), estimated_size(rows.shape)
        )

    if combine == "set":
        last = by_row(_last_updates, estimated_size(rows.shape))
        new = ops.lookup(flat, jnp.maximum(last[:, 0], 0), axis=0)
        return jnp.where(last >= 0, new, x.reshape(length, width)).reshape(x.shape)
    if combine != "add" or not is_float(x.dtype):
        total = by_row(lambda own: _reduced(own, flat, combine), estimated_size(flat.shape))
    elif is_finite:
        total = summed(flat)
    else:
        # A product would spread NaN and infinity to all rows, so they are counted apart.
        is_high, is_low = ~(flat < jnp.inf), ~(flat > -jnp.inf)
        parts = [jnp.where(is_high | is_low, 0, flat), is_high, is_low]
        total, highs, lows = jnp.split(summed(jnp.concatenate(parts, 1, x.dtype)), 3, 1)
        special = jnp.where(lows > 0, jnp.where(highs > 0, jnp.nan, -jnp.inf), jnp.inf)
        total = jnp.where(highs + lows > 0, special.astype(x.dtype), total)
    return _PAIRWISE[combine](x, total.reshape(x.shape))


def dense_scatter(most: int) -> Rule:
    """The rule, for blocks of about this many elements."""

    def rule(b: Builder, node: Node) -> list[Node]:
        is_finite = is_tame(node.inputs[2])
        return expand(b, _scatter, *node.inputs, most=most, is_finite=is_finite, **node.attrs)

    return rule
