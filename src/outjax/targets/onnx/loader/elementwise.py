"""Elementwise operators and casts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.errors import Refusal
from outjax.loading import arithmetic
from outjax.loading.graphs import ALL_OPERANDS, Rule
from outjax.loading.values import (
    Value,
    cast,
    dtype_of,
    is_float,
    namespace,
    to_jax,
)
from outjax.targets.onnx.loader.reading import dtype_of_code
from outjax.targets.onnx.loader.table import RULES

_IN_NUMPY = {
    "Abs": "abs",
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseNot": "bitwise_not",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Ceil": "ceil",
    "Equal": "equal",
    "Floor": "floor",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "IsNaN": "isnan",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "logical_not",
    "Or": "logical_or",
    "Reciprocal": "reciprocal",
    "Round": "rint",
    "Sign": "sign",
    "Sqrt": "sqrt",
    "Sub": "subtract",
    "Xor": "logical_xor",
}
RULES.update({name: arithmetic.rule(function) for name, function in _IN_NUMPY.items()})

_UNARY: dict[str, Callable[[Array], Array]] = {
    "Acos": jnp.arccos,
    "Acosh": jnp.arccosh,
    "Asin": jnp.arcsin,
    "Asinh": jnp.arcsinh,
    "Atan": jnp.arctan,
    "Atanh": jnp.arctanh,
    "Cos": jnp.cos,
    "Cosh": jnp.cosh,
    "Erf": lax.erf,
    "Exp": jnp.exp,
    "Expm1": jnp.expm1,
    "HardSwish": jax.nn.hard_swish,
    "Log": jnp.log,
    "Log1p": jnp.log1p,
    "Mish": jax.nn.mish,
    "Relu": jax.nn.relu,
    "Sigmoid": jax.nn.sigmoid,
    "Sin": jnp.sin,
    "Sinh": jnp.sinh,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
    "Tan": jnp.tan,
    "Tanh": jnp.tanh,
}
RULES.update({name: Rule(function) for name, function in _UNARY.items()})

RULES["Div"] = arithmetic.DIVIDE
RULES["Pow"] = arithmetic.POWER
RULES["Max"], RULES["Min"], RULES["Where"] = (
    arithmetic.MAXIMUM,
    arithmetic.MINIMUM,
    arithmetic.WHERE,
)
RULES["Sum"] = Rule(lambda *operands: functools.reduce(jnp.add, operands))
RULES["Mean"] = Rule(lambda *operands: functools.reduce(jnp.add, operands) / len(operands))
RULES["PRelu"] = Rule(lambda x, slope: jnp.where(x >= 0, x, slope * x))
RULES["LeakyRelu"] = Rule(lambda x, *, alpha=0.01: jax.nn.leaky_relu(x, alpha))
RULES["Elu"] = Rule(lambda x, *, alpha=1.0: jax.nn.elu(x, alpha))
RULES["Celu"] = Rule(lambda x, *, alpha=1.0: jax.nn.celu(x, alpha))
RULES["ThresholdedRelu"] = Rule(lambda x, *, alpha=1.0: jnp.where(x > alpha, x, 0))
RULES["Gelu"] = Rule(lambda x, *, approximate="none": jax.nn.gelu(x, approximate == "tanh"))


@RULES.add("Selu")
def _load_selu(
    x: Array, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Array:
    return gamma * jax.nn.elu(x, alpha)


@RULES.add("HardSigmoid")
def _load_hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    if (np.float32(alpha), beta) == (np.float32(1 / 6), 0.5):
        return jax.nn.hard_sigmoid(x)
    return jnp.clip(alpha * x + beta, 0, 1)


@RULES.add("Swish")
def _load_swish(x: Array, *, alpha: float = 1.0) -> Array:
    return jax.nn.silu(x) if alpha == 1 else x * jax.nn.sigmoid(alpha * x)


@RULES.add("Clip", folds=True, raw=ALL_OPERANDS, untrained=(1, 2))
def _load_clip(x: Value, min: Value = None, max: Value = None) -> Value:
    return arithmetic.clip(
        x, *(np.array(b, x.dtype) if isinstance(b, float) else b for b in (min, max))
    )


@RULES.add("Mod", folds=True)
def _load_mod(x: Value, y: Value, *, fmod: int = 0) -> Value:
    if fmod:
        return arithmetic.remainder(x, y)
    result = arithmetic.compute("mod", x, y)
    return namespace(x, y).copysign(result, y) if is_float(x.dtype) else result


@RULES.add("BitShift", folds=True)
def _load_bit_shift(x: Value, amount: Value, *, direction: str) -> Value:
    return arithmetic.compute("left_shift" if direction == "LEFT" else "right_shift", x, amount)


@RULES.add("IsInf")
def _load_is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return jnp.isinf(x) & jnp.where(x > 0, bool(detect_positive), bool(detect_negative))


def _to_powers_of_two(x: Array, saturate: int, round_mode: str) -> Array:
    """The type float8e8m0 holds only a biased exponent."""
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) & 0x7FFFFFFF
    carry = {"up": (1 << 23) - 1, "nearest": 1 << 22, "down": 0}[round_mode]
    exponent = (bits >> 23) + (((bits & 0x7FFFFF) + carry) >> 23)
    exponent = jnp.where(jnp.isnan(x), 255, jnp.minimum(exponent, 254 if saturate else 255))
    return lax.bitcast_convert_type(exponent.astype(jnp.uint8), jnp.float8_e8m0fnu)


def convert(x: Value, dtype: Any, saturate: int = 1, round_mode: str = "up") -> Value:
    if dtype_of(x) == dtype:
        return x
    if dtype.name.startswith("float6_"):
        raise Refusal(f"needs the type {dtype}, which JAX cannot compute with")
    if dtype.name == "float8_e8m0fnu":
        return _to_powers_of_two(to_jax(x), saturate, round_mode)
    if dtype.name.startswith("float8") and saturate:
        largest = float(jnp.finfo(dtype).max)
        x = jnp.clip(to_jax(x).astype(jnp.float32), -largest, largest)
    if dtype.name in ("int4", "uint4", "int2", "uint2"):
        limits, whole = jnp.iinfo(dtype), cast(x, np.int32)  # so that integers wrap
        # The standard leaves floats out of range undefined; its reference gives zero.
        inside = (int(limits.min) <= whole) & (whole <= int(limits.max))
        x = whole * inside if is_float(x.dtype) else whole
    return cast(x, dtype)


@RULES.add("Cast", folds=True, affine=True)
def _load_cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, dtype_of_code(to), saturate, round_mode)


@RULES.add("CastLike", folds=True, raw=(1,))
def _load_cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, np.dtype(dtype_of(like)), saturate, round_mode)


@RULES.add("BitCast", raw=(0,))
def _load_bit_cast(x: Value, *, to: int) -> Value:
    return arithmetic.bitcast(x, dtype_of_code(to))
