"""Elementwise builtins, casts and reductions."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from outjax.loading import arithmetic
from outjax.loading.graphs import SAME, Context, Rule
from outjax.loading.values import Value, cast, is_float, namespace, number, numbers
from outjax.targets.tflite.loader.table import ACTIVATIONS, RULES

_IN_NUMPY = {
    "ADD": "add",
    "MUL": "multiply",
    "NEG": "negative",
    "SUB": "subtract",
    "FLOOR_DIV": "floor_divide",
    "FLOOR_MOD": "mod",
    "STABLEHLO_ADD": "add",
    "STABLEHLO_AND": "bitwise_and",
    "STABLEHLO_MULTIPLY": "multiply",
    "STABLEHLO_OR": "bitwise_or",
    "STABLEHLO_SHIFT_LEFT": "left_shift",
    "STABLEHLO_SUBTRACT": "subtract",
    "ROUND": "rint",
}
for _builtin in (
    *("ABS", "CEIL", "FLOOR", "SIGN", "SQRT", "SQUARE", "BITWISE_XOR", "RIGHT_SHIFT"),
    *("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"),
    *("LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR"),
):
    _IN_NUMPY[_builtin] = _builtin.lower()
RULES.update({name: arithmetic.rule(function) for name, function in _IN_NUMPY.items()})

_IN_JAX: dict[str, Callable[..., Array]] = {
    **ACTIVATIONS,
    "ADD_N": lambda *operands: functools.reduce(jnp.add, operands),
    "ATAN2": jnp.arctan2,
    "COMPLEX_ABS": jnp.abs,
    "COS": jnp.cos,
    "ELU": jax.nn.elu,
    "EXP": jnp.exp,
    "GELU": lambda x, *, approximate=False: jax.nn.gelu(x, approximate),
    "HARD_SWISH": jax.nn.hard_swish,
    "IMAG": jnp.imag,
    "LEAKY_RELU": lambda x, *, alpha=0.0: jax.nn.leaky_relu(x, alpha),
    "LOG": jnp.log,
    "LOGISTIC": jax.nn.sigmoid,
    "PRELU": lambda x, slope: jnp.where(x >= 0, x, slope * x),
    "REAL": jnp.real,
    "RELU_0_TO_1": lambda x: jnp.clip(x, 0, 1),
    "SIN": jnp.sin,
    "SQUARED_DIFFERENCE": lambda x, y: jnp.square(x - y),
    "STABLEHLO_CBRT": jnp.cbrt,
    "BUCKETIZE": lambda x, *, boundaries: jnp.searchsorted(jnp.array(boundaries), x, "right"),
}
RULES.update({name: Rule(function) for name, function in _IN_JAX.items()})

RULES["DIV"] = RULES["STABLEHLO_DIVIDE"] = arithmetic.DIVIDE
RULES["STABLEHLO_REMAINDER"] = Rule(arithmetic.remainder, folds=True)
RULES["RSQRT"] = Rule(lax.rsqrt, untrained=(0,))
RULES["POW"] = arithmetic.POWER
RULES["MAXIMUM"] = RULES["STABLEHLO_MAXIMUM"] = arithmetic.MAXIMUM
RULES["MINIMUM"] = RULES["STABLEHLO_MINIMUM"] = arithmetic.MINIMUM
RULES["SELECT_V2"] = arithmetic.WHERE
RULES["BITCAST"] = Rule(lambda x, *, context: arithmetic.bitcast(x, context.step.details), raw=(0,))
# Quantised tensors are held as real numbers, and rounded after the step that gives them.
RULES["QUANTIZE"] = RULES["DEQUANTIZE"] = Rule(lambda x: x.astype(jnp.float32))
RULES["DENSIFY"] = SAME  # a sparse tensor is read as a dense one


@RULES.add("CAST", folds=True, affine=True)
def _load_cast(x: Value, *, wide: bool = False, context: Context) -> Value:
    return cast(x, context.step.details, wide)


@RULES.add("SELECT", folds=True)
def _load_select(condition: Value, x: Value, y: Value) -> Value:
    """A vector of conditions chooses whole rows."""
    aligned = condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim))
    return namespace(condition, x, y).where(aligned, x, y)


def _reduce(name: str, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    distinct = tuple(sorted({range(x.ndim)[axis] for axis in numbers(axes)})) if x.ndim else ()
    if name != "mean":
        return arithmetic.reduce(name, x, distinct, keep_dims)
    if is_float(x.dtype):
        return jnp.mean(x, distinct, keepdims=keep_dims)
    total = jnp.sum(x, distinct, x.dtype, keepdims=keep_dims)
    return arithmetic.divide(total, jnp.asarray(x.size // total.size, x.dtype))


_REDUCTIONS = {"SUM": "sum", "MEAN": "mean", "REDUCE_ALL": "min", "REDUCE_ANY": "max"}
_REDUCTIONS |= {f"REDUCE_{name.upper()}": name for name in ("max", "min", "prod")}
for _builtin, _name in _REDUCTIONS.items():
    RULES[_builtin] = Rule(functools.partial(_reduce, _name), folds=_name != "mean", static=(1,))

RULES["ARG_MAX"] = Rule(lambda x, axis: jnp.argmax(x, number(axis)), static=(1,))
RULES["ARG_MIN"] = Rule(lambda x, axis: jnp.argmin(x, number(axis)), static=(1,))


@RULES.add("CUMSUM", static=(1,))
def _load_cumsum(x: Array, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Array:
    return arithmetic.cumulative("cumsum", x, number(axis), exclusive, reverse)
