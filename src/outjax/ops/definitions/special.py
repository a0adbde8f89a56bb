"""Error and gamma functions. SciPy supplies the values that their polynomials are fitted to."""

import functools
import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir.types import F32
from outjax.ops import elementwise as ops
from outjax.ops.definitions.elementary import sinpi, tanpi
from outjax.ops.definitions.numerics import (
    elementwise,
    fitted,
    horner,
    in_full_precision,
    with_sign_of,
)

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4...


def _scipy() -> Any:
    return importlib.import_module("scipy.special")  # slow to import, and seldom needed


@fitted(0, 1)
def _erf_over_x(square: np.ndarray) -> np.ndarray:
    return _scipy().erf(np.sqrt(square)) / np.sqrt(square)


@fitted(0, 1)
def _scaled_erfc(t: np.ndarray) -> np.ndarray:
    """exp(x²) erfc(x) / t, where t = 3 / (3 + x) brings all x >= 0 into the interval."""
    return _scipy().erfcx(3 / t - 3) / t


def _tail(size: Array) -> Array:
    t = 3 / (3 + size)
    return jnp.exp(-(size * size)) * (t * _scaled_erfc(t))


@ops.erf.define
@in_full_precision
def _define_erf(x: Array) -> Array:
    size = jnp.abs(x)
    return jnp.where(size > 1, with_sign_of(x, 1 - _tail(size)), x * _erf_over_x(x * x))


@ops.erfc.define
@in_full_precision
def _define_erfc(x: Array) -> Array:
    tail = _tail(jnp.abs(x))
    return jnp.where(x < 0, 2 - tail, tail)


def _erf_inv_over_x(t: np.ndarray) -> np.ndarray:
    """As a function of t = sqrt(1 - log(1 - x²)), in which it is close to a straight line."""
    log_gap = (1 - t) * (1 + t)
    x = np.sqrt(-np.expm1(log_gap))
    far = _scipy().erfcinv(np.exp(log_gap) / (1 + x))
    return np.where(x < 0.5, _scipy().erfinv(x), far) / x


# Each interval ends just beyond the t of the largest float below 1.
_ERF_INV_SINGLE = fitted(1, 4.12)(_erf_inv_over_x)
_ERF_INV_DOUBLE = fitted(1, 6.09)(_erf_inv_over_x)


@elementwise("erf_inv")
def erf_inv(x: Array) -> Array:
    gap = (1 - x) * (1 + x)
    ratio = (_ERF_INV_SINGLE if x.dtype == F32 else _ERF_INV_DOUBLE)(jnp.sqrt(1 - jnp.log(gap)))
    return x * jnp.where(gap == 0, jnp.inf, ratio)


def _asymptotic(dtype: np.dtype) -> tuple[int, list[tuple[int, float]]]:
    """From which argument Stirling's series is exact to rounding, and its terms (2k, B2k)."""
    start, count = (5, 3) if dtype == F32 else (10, 8)
    return start, list(zip(range(2, 2 * count + 1, 2), _BERNOULLI))


@fitted(1, 2)
def _lgamma_between_roots(x: np.ndarray) -> np.ndarray:
    return _scipy().gammaln(x) / ((x - 1) * (x - 2))


@elementwise("lgamma")
def lgamma(x: Array) -> Array:
    start, terms = _asymptotic(x.dtype)
    size = jnp.abs(x)
    series = horner([b / (k * (k - 1)) for k, b in terms], 1 / (size * size)) / size
    far = (size - 0.5) * (jnp.log(size) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    # Γ(x + 1) = x Γ(x) moves a small argument into [1, 2).
    reduced = size - jnp.floor(size) + 1
    factors = math.prod(jnp.maximum(size - n, 1) for n in range(1, start - 1))
    near = (reduced - 1) * (reduced - 2) * _lgamma_between_roots(reduced)
    near = near + jnp.where(size < 1, -1, 1) * jnp.log(jnp.where(size < 1, size, factors))
    positive = jnp.where(size < start, near, far)
    reflected = math.log(math.pi) - jnp.log(jnp.abs(sinpi(x))) - jnp.log(size) - positive
    return jnp.where(size == jnp.inf, jnp.inf, jnp.where(x < 0, reflected, positive))


@functools.cache
def _digamma_of_zero_is_nan() -> bool:
    """JAX's releases disagree."""
    with jax.ensure_compile_time_eval():
        return bool(np.isnan(lax.digamma(np.float32(0))))


@elementwise("digamma")
def digamma(x: Array) -> Array:
    start, terms = _asymptotic(x.dtype)
    positive = jnp.where(x < 0, 1 - x, x)
    far = positive + start
    inverse_square = 1 / (far * far)
    series = horner([b / k for k, b in terms], inverse_square) * inverse_square
    value = jnp.log(far) - 0.5 / far - series - sum(1 / (positive + n) for n in range(start))
    value = jnp.where(x < 0, value - math.pi / tanpi(x), value)
    pole = (x <= 0 if _digamma_of_zero_is_nan() else x < 0) & (x == jnp.floor(x))
    return jnp.where(pole, jnp.nan, jnp.where(x == 0, -1 / x, value))


@elementwise("zeta")
def zeta(s: Array, q: Array) -> Array:
    """Hurwitz's, by the Euler-Maclaurin formula after the first terms of the sum."""
    direct = 10
    far = q + direct
    correction, factor = 0.5 + far / (s - 1), s / far
    for k, b in zip(range(2, 17, 2), _BERNOULLI):
        correction = correction + factor * (b / math.factorial(k))
        factor = factor * (s + (k - 1)) * (s + k) / (far * far)
    weight = far**-s
    total = sum((q + n) ** -s for n in range(direct)) + jnp.where(
        weight == 0, 0, weight * correction
    )
    whole_s, even_s = s == jnp.floor(s), s * 0.5 == jnp.floor(s * 0.5)
    total = jnp.where((q <= 0) & (q == jnp.floor(q)), jnp.where(even_s, jnp.inf, jnp.nan), total)
    return jnp.where(s == 1, jnp.inf, jnp.where((s < 1) | ((q <= 0) & ~whole_s), jnp.nan, total))


@elementwise("polygamma")
def polygamma(order: Array, x: Array) -> Array:
    sign = 4 * (order * 0.5 - jnp.floor(order * 0.5)) - 1
    value = sign * jnp.exp(lax.lgamma(order + 1)) * zeta(order + 1, x)
    value = jnp.where(order == 0, digamma(x), value)
    return jnp.where((order < 0) | (order != jnp.floor(order)), jnp.nan, value)


def _scaled_bessel(order: int) -> Any:
    """exp(-x) I(x) for x >= 0, as x^order times one polynomial, or another over sqrt(x)."""

    def exact(x: np.ndarray) -> np.ndarray:
        return getattr(_scipy(), f"i{order}e")(x)

    near = fitted(0, 4)(lambda x: exact(x) / x**order)
    far = fitted(0, 0.25)(lambda inverse: exact(1 / inverse) / np.sqrt(inverse))
    return lambda x: jnp.where(x < 4, near(x) * x**order, far(1 / x) / jnp.sqrt(x))


_I0E, _I1E = _scaled_bessel(0), _scaled_bessel(1)


@elementwise("bessel_i0e")
def bessel_i0e(x: Array) -> Array:
    return _I0E(jnp.abs(x))


@elementwise("bessel_i1e")
def bessel_i1e(x: Array) -> Array:
    return with_sign_of(x, _I1E(jnp.abs(x)))
