"""What the definitions of float functions share: precision, signs and fitted polynomials."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import chebyshev

from outjax.ir import Op, Trait
from outjax.ir.types import BOOL, F32, F64, is_float
from outjax.ops.declare import Function, broadcast_alike, defined_op, primitive
from outjax.ops.elementwise import bitcast

_FITTED_TERMS = 64


def is_narrow_float(dtype: np.dtype) -> bool:
    return is_float(dtype) and dtype.itemsize < 4


def in_full_precision(function: Function) -> Function:
    """Decorator: narrow floats are computed in float32 and rounded once, as XLA does."""

    @functools.wraps(function)
    def widened(*arrays: Array, **attrs: Any) -> Any:
        dtype = arrays[0].dtype
        if not is_narrow_float(dtype):
            return function(*arrays, **attrs)
        results = function(*(x.astype(F32) if x.dtype == dtype else x for x in arrays), **attrs)
        return jax.tree.map(lambda y: y.astype(dtype) if y.dtype == F32 else y, results)

    return widened


def elementwise(name: str) -> Callable[[Function], Op]:
    """Decorator: an elementwise primitive whose result has the dtype of its operands."""

    def declare(function: Function) -> Op:
        op = primitive(name, traits=Trait.ELEMENTWISE)(in_full_precision(function))
        op.infer = broadcast_alike
        return op

    return declare


def integer_type(kind: str, like: np.dtype) -> np.dtype:
    """The signed ("i") or unsigned ("u") integer as wide as `like`."""
    return np.dtype(f"{kind}{like.itemsize}")


def is_negative(x: Array) -> Array:
    """True of -0 too, and never of NaN."""
    return (x < 0) | (1 / x < 0)


@defined_op(lambda x: x.with_dtype(BOOL), Trait.ELEMENTWISE)
def sign_bit(x: Array) -> Array:
    """Of a float, NaN included."""
    return bitcast(x, dtype=integer_type("i", x.dtype)) < 0


def with_sign_of(x: Array, magnitude: Array) -> Array:
    """The value of an odd function at `x`, given its value at `|x|`."""
    return magnitude * lax.sign(x)


def horner(coefficients: Sequence[Any], x: Array) -> Array:
    """The polynomial with these coefficients, lowest power first."""
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


def fitted(low: float, high: float) -> Callable[[Function], Callable[[Array], Array]]:
    """Decorator: a smooth NumPy function becomes a polynomial, exact to rounding on an interval.

    The degree follows from the dtype, so that one definition serves float32 and float64.
    """
    centre, radius = (high + low) / 2, (high - low) / 2

    def decorate(function: Function) -> Callable[[Array], Array]:
        @functools.cache
        def series(dtype: np.dtype) -> list[float]:
            # In extended precision, or the sum's own rounding would hide the last terms.
            angles = np.arccos(np.longdouble(-1)) * (np.arange(_FITTED_TERMS) + 0.5) / _FITTED_TERMS
            values = function(centre + radius * np.cos(angles).astype(F64))
            terms = np.cos(np.outer(np.arange(_FITTED_TERMS), angles)) @ values * 2 / _FITTED_TERMS
            terms[0] /= 2
            negligible = np.abs(values).min() * np.finfo(dtype).eps / 2
            return chebyshev.chebtrim(terms.astype(F64), negligible).tolist()

        def evaluate(x: Array) -> Array:
            terms = series(x.dtype)
            if x.dtype == F32:
                powers = chebyshev.cheb2poly(terms) / radius ** np.arange(len(terms))
                return horner(powers.tolist(), x - centre if centre else x)
            # At float64's degrees the powers would cancel, which Clenshaw's recurrence avoids.
            t = (x - centre) / radius
            current = later = jnp.zeros((), x.dtype)
            for term in terms[:0:-1]:
                current, later = 2 * t * current - later + term, current
            return t * current - later + terms[0]

        return evaluate

    return decorate
