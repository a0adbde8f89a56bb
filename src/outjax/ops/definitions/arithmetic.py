"""Comparison, sign and division for the dtypes on which a runtime lacks them."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.errors import Refusal
from outjax.ir.types import BOOL, I32, U32, is_float
from outjax.ops import elementwise as ops
from outjax.ops.definitions.numerics import in_full_precision, integer_type


def signed_in_order(x: Array) -> Array:
    """Booleans or unsigned integers as signed integers that compare alike."""
    if x.dtype == BOOL or (x.dtype.kind == "u" and x.dtype.itemsize < 4):
        return x.astype(I32)
    if x.dtype.kind != "u":
        return x
    signed = integer_type("i", x.dtype)
    return x.astype(signed) + signed.type(np.iinfo(signed).min)


@ops.lt.define
def _define_lt(x: Array, y: Array) -> Array:
    if x.dtype.kind not in "bu":
        raise Refusal(f"The runtime cannot compare {x.dtype} values.")
    return signed_in_order(x) < signed_in_order(y)


@ops.le.define
def _define_le(x: Array, y: Array) -> Array:
    return (x < y) | (x == y)


@ops.maximum.define
def _define_maximum(x: Array, y: Array) -> Array:
    return jnp.where((y < x) | (x != x), x, y)


@ops.minimum.define
def _define_minimum(x: Array, y: Array) -> Array:
    return jnp.where((x < y) | (x != x), x, y)


@ops.absolute.define
def _define_absolute(x: Array) -> Array:
    return jnp.where(x <= 0, 0 - x, x)


@ops.sign.define
def _define_sign(x: Array) -> Array:
    above = jnp.where(x > 0, 1, x)
    return above if x.dtype.kind == "u" else jnp.where(x < 0, -1, above)


@ops.div.define
def _define_div(x: Array, y: Array) -> Array:
    if is_float(x.dtype):
        raise Refusal(f"The runtime cannot divide {x.dtype} values.")
    if x.dtype.itemsize < 4:
        return ops.div(x.astype(I32), y.astype(I32)).astype(x.dtype)
    if x.dtype == U32:
        return _divide_by_halving(x, y)
    if x.dtype.kind == "u":
        return _long_division(x, y)
    unsigned = integer_type("u", x.dtype)
    size = _long_division(jnp.abs(x).astype(unsigned), jnp.abs(y).astype(unsigned)).astype(x.dtype)
    return jnp.where((x < 0) != (y < 0), -size, size)


def _divide_by_halving(x: Array, y: Array) -> Array:
    """Half of a uint32 fits an int32, and twice its quotient is at most one too small."""
    half, divisor = ops.shift_right_logical(x, U32.type(1)).astype(I32), y.astype(I32)
    estimate = jnp.where(divisor < 0, 0, ops.div(half, divisor)).astype(U32) * 2
    return estimate + (x - estimate * y >= y).astype(U32)


def _long_division(x: Array, y: Array) -> Array:
    """Of unsigned integers. The quotient's bits enter `x` from below as its own leave above."""
    signed = integer_type("i", x.dtype)

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        bits, rest = state
        overflows = rest.astype(signed) < 0
        rest = rest + rest + (bits.astype(signed) < 0).astype(x.dtype)
        fits = overflows | (rest >= y)
        return bits + bits + fits.astype(x.dtype), jnp.where(fits, rest - y, rest)

    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, y.shape))
    return lax.fori_loop(0, 8 * x.dtype.itemsize, step, (x, jnp.zeros_like(x)))[0]


@ops.rem.define
def _define_rem(x: Array, y: Array) -> Array:
    return _float_remainder(x, y) if is_float(x.dtype) else x - ops.div(x, y) * y


@in_full_precision
def _float_remainder(x: Array, y: Array) -> Array:
    """Long division, in which every subtraction is exact."""
    defined = jnp.isfinite(x) & (jnp.abs(y) > 0)
    size, unit = jnp.where(defined, jnp.abs(x), 0), jnp.where(defined, jnp.abs(y), 1)
    largest = lax.while_loop(
        lambda step: jnp.any(step * 2 <= size),
        lambda step: jnp.where(step * 2 <= size, step * 2, step),
        unit,
    )

    def subtract(state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, step = state
        return jnp.where(step <= rest, rest - step, rest), jnp.maximum(step * 0.5, unit)

    rest, _ = lax.while_loop(lambda state: jnp.any(state[0] >= unit), subtract, (size, largest))
    return jnp.where(defined, rest * lax.sign(x), jnp.nan)
