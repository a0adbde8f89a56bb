"""Elementwise ops.

A few are partial, as the runtimes' kernels are: an integer divisor is never 0 and never overflows,
a shift is shorter than the width, and a float converted to an integer fits. The frontend guards
them, so that guards which range analysis proves idle can be dropped.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.errors import Refusal
from outjax.ir import Op, Trait, Type
from outjax.ir.types import BOOL, F32, broadcast_shapes, is_float, is_integer
from outjax.ops.declare import PRIMITIVE_OPS, broadcast_alike, core_op, defined_op, like_first

_RING = Trait.SIGN_AGNOSTIC
_SYMMETRIC_RING = Trait.SIGN_AGNOSTIC | Trait.COMMUTATIVE


def _op(
    name: str,
    compute: Callable[..., Any],
    fold: Callable[..., Any] | None = None,
    traits: Trait = Trait.NONE,
    *,
    infer: Callable[..., Type] = broadcast_alike,
    primitive: str | None = None,
) -> Op:
    op = Op(name, compute, infer, traits | Trait.ELEMENTWISE, fold=fold)
    PRIMITIVE_OPS[primitive or name] = op
    return op


def _boolean(*types: Type) -> Type:
    return broadcast_alike(*types).with_dtype(BOOL)


def _real_part(x: Type) -> Type:
    return x.with_dtype(np.zeros((), x.dtype).real.dtype)


def _fold_div(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x - np.fmod(x, y)) // y if is_integer(x.dtype) else x / y


def _fold_shift_right(kind: str) -> Callable[..., np.ndarray]:
    def fold(x: np.ndarray, amount: np.ndarray) -> np.ndarray:
        dtype = np.dtype(f"{kind}{x.dtype.itemsize}")
        return x.astype(dtype) >> amount.astype(dtype)

    return fold


add = _op("add", lax.add, np.add, _SYMMETRIC_RING)
sub = _op("sub", lax.sub, np.subtract, _RING)
mul = _op("mul", lax.mul, np.multiply, _SYMMETRIC_RING)
div = _op("div", lax.div, _fold_div)  # truncates integers
rem = _op("rem", lax.rem, np.fmod)  # takes the dividend's sign
power = _op("power", lax.pow, np.power, primitive="pow")
maximum = _op("maximum", lax.max, np.maximum, Trait.COMMUTATIVE, primitive="max")
minimum = _op("minimum", lax.min, np.minimum, Trait.COMMUTATIVE, primitive="min")
neg = _op("neg", lax.neg, np.negative, _RING)
absolute = _op("absolute", lax.abs, np.abs, infer=_real_part, primitive="abs")
sign = _op("sign", lax.sign, np.sign)
floor = _op("floor", lax.floor, np.floor)
ceil = _op("ceil", lax.ceil, np.ceil)
round_even = _op("round_even", jnp.round, np.rint)

sqrt = _op("sqrt", lax.sqrt, np.sqrt)
rsqrt = _op("rsqrt", lax.rsqrt, lambda x: 1 / np.sqrt(x))
exp = _op("exp", lax.exp, np.exp)
expm1 = _op("expm1", lax.expm1, np.expm1)
log = _op("log", lax.log, np.log)
log1p = _op("log1p", lax.log1p, np.log1p)
sigmoid = _op("sigmoid", lax.logistic, lambda x: 1 / (1 + np.exp(-x)), primitive="logistic")
erf = _op("erf", lax.erf)
erfc = _op("erfc", lax.erfc)
sin = _op("sin", lax.sin, np.sin)
cos = _op("cos", lax.cos, np.cos)
tan = _op("tan", lax.tan, np.tan)
asin = _op("asin", lax.asin, np.arcsin)
acos = _op("acos", lax.acos, np.arccos)
atan = _op("atan", lax.atan, np.arctan)
atan2 = _op("atan2", lax.atan2, np.arctan2)
sinh = _op("sinh", lax.sinh, np.sinh)
cosh = _op("cosh", lax.cosh, np.cosh)
tanh = _op("tanh", lax.tanh, np.tanh)
asinh = _op("asinh", lax.asinh, np.arcsinh)
acosh = _op("acosh", lax.acosh, np.arccosh)
atanh = _op("atanh", lax.atanh, np.arctanh)

eq = _op("eq", lax.eq, np.equal, _SYMMETRIC_RING, infer=_boolean)
ne = _op("ne", lax.ne, np.not_equal, _SYMMETRIC_RING, infer=_boolean)
lt = _op("lt", lax.lt, np.less, infer=_boolean)
le = _op("le", lax.le, np.less_equal, infer=_boolean)
is_finite = _op("is_finite", lax.is_finite, np.isfinite, infer=_boolean)

# These four are the logical ops on booleans.
bit_and = _op("bit_and", lax.bitwise_and, np.bitwise_and, _SYMMETRIC_RING, primitive="and")
bit_or = _op("bit_or", lax.bitwise_or, np.bitwise_or, _SYMMETRIC_RING, primitive="or")
bit_xor = _op("bit_xor", lax.bitwise_xor, np.bitwise_xor, _SYMMETRIC_RING, primitive="xor")
bit_not = _op("bit_not", lax.bitwise_not, np.invert, _RING, primitive="not")
shift_left = _op("shift_left", lax.shift_left, np.left_shift, _RING)
shift_right_logical = _op(
    "shift_right_logical", lax.shift_right_logical, _fold_shift_right("u"), Trait.BIT_LEVEL | _RING
)
shift_right_arithmetic = _op(
    "shift_right_arithmetic",
    lax.shift_right_arithmetic,
    _fold_shift_right("i"),
    Trait.BIT_LEVEL | _RING,
)

real = _op("real", lax.real, np.real, infer=_real_part)
imag = _op("imag", lax.imag, np.imag, infer=_real_part)
make_complex = _op(
    "make_complex",
    lax.complex,
    infer=lambda re, im: broadcast_alike(re, im).with_dtype(np.result_type(re.dtype, 1j)),
    primitive="complex",
)


def _selected(condition: Type, on_true: Type, on_false: Type) -> Type:
    result = broadcast_alike(on_true, on_false)
    return result.with_shape(broadcast_shapes(condition.shape, result.shape))


def _retyped(x: Type, *, dtype: np.dtype) -> Type:
    return x.with_dtype(dtype)


@core_op(_selected, Trait.ELEMENTWISE | Trait.MOVES_DATA, fold=np.where, controls=(0,))
def select(condition: Array, on_true: Array, on_false: Array) -> Array:
    return jnp.where(condition, on_true, on_false)


@core_op(_retyped, Trait.ELEMENTWISE, fold=lambda x, dtype: x.astype(dtype))
def convert(x: Array, *, dtype: np.dtype) -> Array:
    """Integers wrap and floats truncate. Never to bool, which is `x != 0`."""
    return lax.convert_element_type(x, dtype)


@core_op(_retyped, Trait.ELEMENTWISE | Trait.BIT_LEVEL, fold=lambda x, dtype: x.view(dtype))
def bitcast(x: Array, *, dtype: np.dtype) -> Array:
    """Between a float and an integer of the same width."""
    return lax.bitcast_convert_type(x, dtype)


@defined_op(_retyped, Trait.ELEMENTWISE)
def to_integer(x: Array, *, dtype: np.dtype) -> Array:
    """JAX's conversion of floats: it saturates, and NaN gives 0."""
    x = x.astype(F32) if x.dtype.itemsize < 4 else x
    limits = jnp.iinfo(dtype)
    beyond = x.dtype.type(limits.max + 1)
    inside = jnp.clip(jnp.where(x == x, x, 0), float(limits.min), np.nextafter(beyond, beyond / 2))
    result = convert(inside, dtype=dtype)
    if limits.bits <= jnp.finfo(x.dtype).nmant:
        return result
    return jnp.where(x >= beyond, dtype.type(limits.max), result)


@defined_op(like_first, Trait.ELEMENTWISE)
def round_to(x: Array, *, dtype: np.dtype) -> Array:
    """Float32 values as they are after a round trip through a narrower float."""
    info = jnp.finfo(dtype)
    if info.min >= 0:
        raise Refusal(f"{dtype} has no sign and no zero, so it cannot be computed in float32.")
    steps = 2.0 ** np.arange(info.minexp - info.nmant, info.maxexp - info.nmant, dtype=F32)
    # Where the logarithm is inexact, at a power of two, either step gives that power.
    binade = jnp.log(jnp.clip(jnp.abs(x), float(info.tiny), float(info.max))) / np.log(2)
    step = jnp.take(steps, (binade - info.minexp).astype(np.int32), mode="clip")
    rounded = jnp.round(x / step) * step
    beyond = float(np.array(np.inf).astype(dtype))
    return jnp.where(jnp.abs(rounded) > float(info.max), jnp.sign(x) * beyond, rounded)


@rsqrt.define
def _define_rsqrt(x: Array) -> Array:
    return 1 / jnp.sqrt(x)


@sigmoid.define
def _define_sigmoid(x: Array) -> Array:
    return 1 / (1 + jnp.exp(-x))


@ne.define
def _define_ne(x: Array, y: Array) -> Array:
    return ~(x == y)


@neg.define
def _define_neg(x: Array) -> Array:
    return x * -1 if is_float(x.dtype) else 0 - x


@is_finite.define
def _define_is_finite(x: Array) -> Array:
    return jnp.abs(x) < jnp.inf
