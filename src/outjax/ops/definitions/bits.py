"""Bit operations on integers."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir import Trait
from outjax.ir.types import BOOL, I32, U32
from outjax.ops import elementwise as ops
from outjax.ops.declare import primitive
from outjax.ops.definitions.numerics import integer_type
from outjax.ops.indexing import lookup

_ON_BITS = Trait.ELEMENTWISE | Trait.BIT_LEVEL


def _width(x: Array) -> int:
    return 8 * x.dtype.itemsize


def _unsigned(x: Array) -> Array:
    return x.astype(integer_type("u", x.dtype))


def shifted_down(x: Array, amount: int) -> Array:
    """A logical shift by less than the width."""
    return ops.shift_right_logical(x, x.dtype.type(amount))


def _power_of_two(exponent: Array) -> Array:
    powers = (np.uint64(1) << np.arange(_width(exponent), dtype=np.uint64)).astype(exponent.dtype)
    return lookup(powers, exponent.astype(I32), axis=0)


@ops.shift_left.define
def _define_shift_left(x: Array, amount: Array) -> Array:
    return x * _power_of_two(amount)


@ops.shift_right_logical.define
def _define_shift_right_logical(x: Array, amount: Array) -> Array:
    return ops.div(_unsigned(x), _power_of_two(_unsigned(amount))).astype(x.dtype)


@ops.shift_right_arithmetic.define
def _define_shift_right_arithmetic(x: Array, amount: Array) -> Array:
    negative = x.astype(integer_type("i", x.dtype)) < 0
    shifted = ops.shift_right_logical(jnp.where(negative, ~x, x), amount)
    return jnp.where(negative, ~shifted, shifted)


@ops.bit_not.define
def _define_bit_not(x: Array) -> Array:
    return x.astype(I32) == 0 if x.dtype == BOOL else np.array(-1).astype(x.dtype) - x


@ops.bit_and.define
def _define_bit_and(x: Array, y: Array) -> Array:
    if x.dtype == BOOL:
        return x.astype(I32) + y.astype(I32) == 2
    # x + y = (x ^ y) + 2 (x & y), taken on the halves so that the top bit is not lost.
    half_x, half_y = shifted_down(x, 1), shifted_down(y, 1)
    return half_x + half_y - (half_x ^ half_y) + (x - 2 * half_x) * (y - 2 * half_y)


@ops.bit_or.define
def _define_bit_or(x: Array, y: Array) -> Array:
    return ~(~x & ~y) if x.dtype == BOOL else x + y - (x & y)


@ops.bit_xor.define
def _define_bit_xor(x: Array, y: Array) -> Array:
    if x.dtype == BOOL:
        return (x | y) & ~(x & y)
    if _width(x) < 64:
        return x + y - 2 * (x & y)
    high = shifted_down(x, 32).astype(U32) ^ shifted_down(y, 32).astype(U32)
    return high.astype(x.dtype) * 2**32 + (x.astype(U32) ^ y.astype(U32)).astype(x.dtype)


@primitive("population_count", traits=_ON_BITS)
def population_count(x: Array) -> Array:
    """Sums pairs of bits, then nibbles, then bytes."""
    bits = _unsigned(x) if _width(x) >= 32 else _unsigned(x).astype(U32)

    def in_every_byte(pattern: int) -> np.ndarray:
        return np.array(int.from_bytes(bytes([pattern]) * bits.dtype.itemsize), bits.dtype)

    bits = bits - (shifted_down(bits, 1) & in_every_byte(0x55))
    bits = (bits & in_every_byte(0x33)) + (shifted_down(bits, 2) & in_every_byte(0x33))
    bits = (bits + shifted_down(bits, 4)) & in_every_byte(0x0F)
    return shifted_down(bits * in_every_byte(1), _width(bits) - 8).astype(x.dtype)


@primitive("clz", traits=_ON_BITS)
def count_leading_zeros(x: Array) -> Array:
    for step in range(_width(x).bit_length() - 1):
        x = x | shifted_down(x, 2**step)
    return lax.population_count(~x)


@primitive("mulhi", traits=_ON_BITS)
def multiply_high(x: Array, y: Array) -> Array:
    """The upper half of the full product, by long multiplication of halves."""
    half = _width(x) // 2

    def halves(value: Array) -> tuple[Array, Array]:
        return shifted_down(value, half), value & value.dtype.type(2**half - 1)

    (x_high, x_low), (y_high, y_low) = halves(_unsigned(x)), halves(_unsigned(y))
    carry, middle = halves(x_high * y_low + shifted_down(x_low * y_low, half))
    high = (x_high * y_high + carry + shifted_down(x_low * y_high + middle, half)).astype(x.dtype)
    if x.dtype.kind == "u":
        return high
    return high - jnp.where(x < 0, y, 0) - jnp.where(y < 0, x, 0)
