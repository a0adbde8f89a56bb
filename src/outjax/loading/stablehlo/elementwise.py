"""Elementwise operations. Those that JAX computes free sizes with also take known values."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from outjax.ir.sizes import surely_le
from outjax.loading import arithmetic
from outjax.loading.graphs import ALL_OPERANDS, SAME, Context, Rule
from outjax.loading.stablehlo.table import ELEMENTWISE, RULES
from outjax.loading.values import Value, cast, has_symbols, is_float, is_known, to_jax

_IN_NUMPY = {name: name for name in ("abs", "add", "multiply", "subtract")}
_IN_NUMPY |= {name: f"bitwise_{name}" for name in ("and", "not", "or", "xor")}
_IN_NUMPY |= {"negate": "negative"}

_IN_LAX: dict[str, Callable[..., Array]] = {
    **{
        name: getattr(lax, name)
        for name in (
            *(
                "atan2",
                "cbrt",
                "ceil",
                "complex",
                "floor",
                "is_finite",
                "logistic",
                "rsqrt",
                "sign",
            ),
            *("shift_left", "shift_right_arithmetic", "shift_right_logical", "sqrt", "tan", "tanh"),
            "log",
        )
    },
    **{
        f"{dialect}.{name}": getattr(lax, name)
        for dialect in ("chlo", "mhlo")
        for name in ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "sinh", "tan")
    },
    **{
        f"{platform}_{name}_ffi": getattr(lax, name)
        for platform in ("cpu", "cu", "hip")
        for name in ("digamma", "lgamma")
    },
    "cosine": lax.cos,
    "count_leading_zeros": lax.clz,
    "exponential": lax.exp,
    "exponential_minus_one": lax.expm1,
    "imag": jnp.imag,
    "log_plus_one": lax.log1p,
    "popcnt": lax.population_count,
    "power": lambda x, y: lax.pow(x, y) if jnp.issubdtype(x.dtype, jnp.inexact) else x**y,
    "real": jnp.real,
    "reduce_precision": lambda x, *, exponent_bits, mantissa_bits: lax.reduce_precision(
        x, exponent_bits, mantissa_bits
    ),
    "round_nearest_afz": lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "round_nearest_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "sine": lax.sin,
}
_COMPARISONS = {"EQ": "equal", "NE": "not_equal", "LT": "less", "LE": "less_equal"}
_COMPARISONS |= {"GT": "greater", "GE": "greater_equal"}


def _in_total_order(x: Array) -> Array:
    """Integers that are ordered as the floats are, with -0 before 0 and NaN at the ends."""
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _compare(x: Value, y: Value, *, comparison_direction: str, compare_type: str = "") -> Value:
    if compare_type == "TOTALORDER":
        x, y = _in_total_order(to_jax(x)), _in_total_order(to_jax(y))
    return arithmetic.compute(_COMPARISONS[comparison_direction], x, y)


def _convert(x: Value, *, context: Context) -> Value:
    dtype = context.step.details[0].dtype
    if is_known(x) and not is_float(x.dtype) and x.dtype.kind != "c":
        return cast(x, dtype)
    x = to_jax(x)
    return lax.convert_element_type(
        x.real if dtype.kind != "c" and x.dtype.kind == "c" else x, dtype
    )


def _select(condition: Value, x: Value, y: Value) -> Value:
    return arithmetic.WHERE.function(condition, x, y)


def _clamp(low: Value, x: Value, high: Value) -> Value:
    return arithmetic.clip(x, low, high)


def _divide(name: str, x: Value, y: Value) -> Value:
    """Integers that NumPy might divide by zero are left to JAX, which defines the result."""
    if is_known(y) and not has_symbols(y) and not y.all():
        x, y = to_jax(x), to_jax(y)
    return getattr(arithmetic, name)(x, y)


def divide_down(name: str, x: Value, y: Value) -> Value:
    """ "floor_divide" or "mod"."""
    if is_known(y) and not all(surely_le(1, size) for size in y.ravel().tolist()):
        x, y = to_jax(x), to_jax(y)
    return arithmetic.compute(name, x, y)


_RULES: dict[str, Any] = {
    **{name: arithmetic.rule(function) for name, function in _IN_NUMPY.items()},
    **{name: Rule(function) for name, function in _IN_LAX.items()},
    "clamp": Rule(_clamp, folds=True, raw=ALL_OPERANDS),
    "compare": Rule(_compare, folds=True),
    "convert": Rule(_convert, folds=True, affine=True),
    "divide": Rule(functools.partial(_divide, "divide"), folds=True),
    "maximum": Rule(functools.partial(arithmetic.compute, "maximum"), folds=True),
    "minimum": Rule(functools.partial(arithmetic.compute, "minimum"), folds=True),
    "remainder": Rule(functools.partial(_divide, "remainder"), folds=True),
    "select": Rule(_select, folds=True),
    "bitcast_convert": Rule(
        lambda x, *, context: lax.bitcast_convert_type(x, context.step.details[0].dtype)
    ),
}
RULES.update(_RULES)
ELEMENTWISE.update(_RULES)

# These say how to lay values out, or what not to optimise.
for _name in ("Sharding", "sdy.sharding_constraint", "sdy.reshard", "LayoutConstraint"):
    RULES[_name] = SAME
RULES["annotate_device_placement"] = SAME
RULES["optimization_barrier"] = Rule(lambda *xs: list(xs), raw=ALL_OPERANDS)
