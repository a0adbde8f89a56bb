"""Elementary float functions from arithmetic, `exp`, `log`, `tanh`, `sin` and `cos`.

The case near zero is the last operand of its `where`, in which ONNX Runtime keeps the sign of -0.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ops import elementwise as ops
from outjax.ops.definitions.numerics import (
    elementwise,
    fitted,
    in_full_precision,
    is_negative,
    with_sign_of,
)

_LOG_2 = math.log(2)
_HUGE = 2.0**28  # beyond it, x² + 1 is x² even in float64


@ops.ceil.define
def _define_ceil(x: Array) -> Array:
    return -jnp.floor(-x)


@ops.round_even.define
@in_full_precision
def _define_round_even(x: Array) -> Array:
    below = jnp.floor(x)
    fraction = x - below
    odd = jnp.floor(below * 0.5) != below * 0.5
    return jnp.where((fraction > 0.5) | ((fraction == 0.5) & odd), below + 1, below)


@ops.expm1.define
@in_full_precision
def _define_expm1(x: Array) -> Array:
    grown = jnp.exp(x)
    return jnp.where(jnp.abs(x) > 0.5, grown - 1, jnp.tanh(x * 0.5) * (grown + 1))


@fitted(-0.125, 0.125)
def _log1p_over_x(x: np.ndarray) -> np.ndarray:
    return np.log1p(x) / x


@ops.log1p.define
@in_full_precision
def _define_log1p(x: Array) -> Array:
    return jnp.where(jnp.abs(x) > 0.125, jnp.log(x + 1), x * _log1p_over_x(x))


@elementwise("exp2")
def exp2(x: Array) -> Array:
    return ops.power(jnp.full((), 2, x.dtype), x)


@elementwise("log2")
def log2(x: Array) -> Array:
    estimate = jnp.log(x) / _LOG_2
    # Powers of two give whole numbers exactly, since users take the floor of them.
    whole = ops.round_even(estimate)
    return jnp.where(exp2(whole) == x, whole, estimate)


@elementwise("exp2m1")
def exp2m1(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < 1, jnp.expm1(x * _LOG_2), exp2(x) - 1)


@elementwise("log2p1")
def log2p1(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < 0.5, jnp.log1p(x) / _LOG_2, log2(x + 1))


@elementwise("cbrt")
def cbrt(x: Array) -> Array:
    size = jnp.abs(x)
    root = size ** (1 / 3)
    # One step of Newton's method removes the error of the rounded exponent.
    better = root + (size / (root * root) - root) / 3
    return with_sign_of(x, jnp.where(better == better, better, root))


@elementwise("fma")
def fma(x: Array, y: Array, z: Array) -> Array:
    """Dekker's product recovers what rounding `x * y` loses, which matters when `z` cancels it."""

    def halves(value: Array) -> tuple[Array, Array]:
        spread = value * (2.0 ** (np.finfo(value.dtype).nmant // 2 + 1) + 1)
        high = spread - (spread - value)
        return high, value - high

    product, (x_high, x_low), (y_high, y_low) = x * y, halves(x), halves(y)
    lost = x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
    return product + z + jnp.where(jnp.isfinite(lost), lost, 0)


@elementwise("fmuladd")
def fmuladd(x: Array, y: Array, z: Array) -> Array:
    return x * y + z


@ops.tan.define
@in_full_precision
def _define_tan(x: Array) -> Array:
    return jnp.sin(x) / jnp.cos(x)


def _half_turns(x: Array) -> tuple[Array, Array]:
    """`x` less its nearest whole number, and -1 to the power of that number."""
    whole = ops.round_even(x)
    return x - whole, 1 - 4 * (whole * 0.5 - jnp.floor(whole * 0.5))


@elementwise("sinpi")
def sinpi(x: Array) -> Array:
    rest, sign = _half_turns(x)
    return sign * jnp.sin(math.pi * rest)


@elementwise("cospi")
def cospi(x: Array) -> Array:
    rest, sign = _half_turns(x)
    return jnp.where(jnp.abs(rest) == 0.5, 0, sign * jnp.sin(math.pi * (0.5 - jnp.abs(rest))))


@elementwise("tanpi")
def tanpi(x: Array) -> Array:
    return sinpi(x) / cospi(x)


@fitted(0, 1)
def _atan_over_x(square: np.ndarray) -> np.ndarray:
    return np.arctan(np.sqrt(square)) / np.sqrt(square)


@ops.atan.define
@in_full_precision
def _define_atan(x: Array) -> Array:
    steep = jnp.abs(x) > 1
    slope = jnp.where(steep, 1 / x, x)
    angle = slope * _atan_over_x(slope * slope)
    return jnp.where(steep, lax.sign(x) * (math.pi / 2) - angle, angle)


@ops.atan2.define
@in_full_precision
def _define_atan2(y: Array, x: Array) -> Array:
    rise, run = jnp.abs(y), jnp.abs(x)
    # Two zeros have the slope 0, and two infinities the slope 1.
    angle = jnp.arctan(jnp.where(rise == run, lax.sign(rise), rise / run))
    angle = jnp.where(is_negative(x), math.pi - angle, angle)
    return jnp.where(is_negative(y), -angle, angle)


@ops.asin.define
@in_full_precision
def _define_asin(x: Array) -> Array:
    return 2 * jnp.arctan(x / (1 + jnp.sqrt((1 - x) * (1 + x))))


@ops.acos.define
@in_full_precision
def _define_acos(x: Array) -> Array:
    return 2 * jnp.arctan(jnp.sqrt((1 - x) / (1 + x)))


@elementwise("asinpi")
def asinpi(x: Array) -> Array:
    return jnp.arcsin(x) / math.pi


@elementwise("acospi")
def acospi(x: Array) -> Array:
    return jnp.arccos(x) / math.pi


@elementwise("atanpi")
def atanpi(x: Array) -> Array:
    return jnp.arctan(x) / math.pi


@elementwise("atan2pi")
def atan2pi(y: Array, x: Array) -> Array:
    return jnp.arctan2(y, x) / math.pi


@ops.cosh.define
@in_full_precision
def _define_cosh(x: Array) -> Array:
    # exp(|x|) itself overflows a little before the result does.
    root = jnp.exp(0.5 * jnp.abs(x))
    half = 0.5 * root * root
    return half + 0.25 / half


@ops.sinh.define
@in_full_precision
def _define_sinh(x: Array) -> Array:
    return jnp.tanh(x) * jnp.cosh(x)


@ops.asinh.define
@in_full_precision
def _define_asinh(x: Array) -> Array:
    size, square = jnp.abs(x), x * x
    near = jnp.log1p(size + square / (1 + jnp.sqrt(square + 1)))
    return with_sign_of(x, jnp.where(size > _HUGE, jnp.log(size) + _LOG_2, near))


@ops.acosh.define
@in_full_precision
def _define_acosh(x: Array) -> Array:
    root = jnp.sqrt(x - 1)
    return jnp.where(x > _HUGE, jnp.log(x) + _LOG_2, jnp.log1p(root * (root + jnp.sqrt(x + 1))))


@ops.atanh.define
@in_full_precision
def _define_atanh(x: Array) -> Array:
    size = jnp.abs(x)
    return with_sign_of(x, 0.5 * jnp.log1p(2 * size / (1 - size)))
