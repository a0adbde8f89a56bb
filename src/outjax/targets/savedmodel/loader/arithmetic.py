"""Elementwise ops, reductions and products."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.errors import Refusal
from outjax.loading.arithmetic import (
    compute,
    cumulative,
    divide,
    reduce,
    remainder,
)
from outjax.loading.values import (
    Value,
    canonical,
    cast,
    is_float,
    is_known,
    namespace,
    number,
    numbers,
)
from outjax.targets.savedmodel.loader.interpreter import translates


def _with_gradient_of(value: Callable[..., Array], like: Callable[..., Array]) -> Any:
    """JAX's function, with the derivative that TensorFlow takes at its kink."""
    function = jax.custom_jvp(value)
    function.defjvp(lambda xs, tangents: (function(*xs), jax.jvp(like, xs, tangents)[1]))
    return lambda *xs: function(*xs) if is_float(xs[0].dtype) else value(*xs)


_maximum = _with_gradient_of(lambda x, y: jnp.maximum(x, y), lambda x, y: jnp.where(x >= y, x, y))
_minimum = _with_gradient_of(lambda x, y: jnp.minimum(x, y), lambda x, y: jnp.where(x <= y, x, y))


def _computed(name: str) -> Callable[..., Value]:
    return functools.partial(compute, name)


def _extreme(name: str, on_arrays: Callable[..., Array]) -> Callable[..., Value]:
    return lambda x, y: compute(name, x, y) if is_known(x) else on_arrays(x, y)


def _floor_divide(x: Value, y: Value) -> Value:
    return namespace(x).floor(x / y) if is_float(x.dtype) else compute("floor_divide", x, y)


def _unless_zero(test: int, function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """Zero, with no NaN in the gradient either, wherever operand `test` is."""

    def guarded(*xs: Array) -> Array:
        is_zero = xs[test] == 0
        return jnp.where(is_zero, 0, function(xs[0], jnp.where(is_zero, 1, xs[1])))

    return guarded


def _shift(shift: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda x, amount: shift(x, jnp.clip(amount, 0, 8 * x.dtype.itemsize - 1))


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add AddV2": _computed("add"),
    "AddN": lambda *xs: functools.reduce(_computed("add"), xs),
    "Sub": _computed("subtract"),
    "Mul": _computed("multiply"),
    "Neg": _computed("negative"),
    "FloorDiv": _floor_divide,
    "FloorMod": _computed("mod"),
    "Div RealDiv": divide,
    "Mod TruncateMod": remainder,
    "Maximum": _extreme("maximum", _maximum),
    "Minimum": _extreme("minimum", _minimum),
    "Equal": _computed("equal"),
    "NotEqual": _computed("not_equal"),
    "Less": _computed("less"),
    "LessEqual": _computed("less_equal"),
    "Greater": _computed("greater"),
    "GreaterEqual": _computed("greater_equal"),
}

_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "TruncateDiv": lambda x, y: jnp.trunc(x / y) if is_float(x.dtype) else divide(x, y),
    "DivNoNan": _unless_zero(1, operator.truediv),
    "MulNoNan": lambda x, y: jnp.where((y == 0) & ~jnp.isfinite(x), 0, x) * y,
    "Xdivy": _unless_zero(0, operator.truediv),
    "Xlogy": jax.scipy.special.xlogy,
    "Xlog1py": jax.scipy.special.xlog1py,
    "Pow": jnp.power,
    "Square": jnp.square,
    "SquaredDifference": lambda x, y: (x - y) * (x - y).conj(),
    "Reciprocal Inv": lambda x: divide(jnp.ones_like(x), x),
    "Abs": _with_gradient_of(lambda x: jnp.abs(x), lambda x: x * jnp.sign(x)),
    "ClipByValue": lambda x, low, high: _maximum(_minimum(x, high), low),
    "Sign": jnp.sign,
    "Floor": jnp.floor,
    "Ceil": jnp.ceil,
    "Round Rint": jnp.round,
    "Sqrt": jnp.sqrt,
    "Rsqrt": lax.rsqrt,
    "Exp": jnp.exp,
    "Expm1": jnp.expm1,
    "Log": jnp.log,
    "Log1p": jnp.log1p,
    "Sigmoid": lax.logistic,
    "Sin": jnp.sin,
    "Cos": jnp.cos,
    "Tan": jnp.tan,
    "Asin": jnp.arcsin,
    "Acos": jnp.arccos,
    "Atan": jnp.arctan,
    "Atan2": jnp.arctan2,
    "Sinh": jnp.sinh,
    "Cosh": jnp.cosh,
    "Tanh": jnp.tanh,
    "Asinh": jnp.arcsinh,
    "Acosh": jnp.arccosh,
    "Atanh": jnp.arctanh,
    "Erf": lax.erf,
    "Erfc": lax.erfc,
    "Erfinv": lax.erf_inv,
    "Ndtri": jax.scipy.special.ndtri,
    "Lgamma": lax.lgamma,
    "Digamma": lax.digamma,
    "Igamma": jax.scipy.special.gammainc,
    "Igammac": jax.scipy.special.gammaincc,
    "IsFinite": jnp.isfinite,
    "IsInf": jnp.isinf,
    "IsNan": jnp.isnan,
    "LogicalAnd BitwiseAnd": operator.and_,
    "LogicalOr BitwiseOr": operator.or_,
    "LogicalNot Invert": operator.invert,
    "BitwiseXor": operator.xor,
    "LeftShift": _shift(operator.lshift),
    "RightShift": _shift(operator.rshift),
    "Complex": lambda x, y: lax.complex(*jnp.broadcast_arrays(x, y)),
    "ComplexAbs": jnp.abs,
    "Real": jnp.real,
    "Imag": jnp.imag,
    "Conj": jnp.conj,
    "Angle": jnp.angle,
    "FFT": jnp.fft.fft,
    "IFFT": jnp.fft.ifft,
    "FFT2D": jnp.fft.fft2,
    "IFFT2D": jnp.fft.ifft2,
    "L2Loss": lambda x: jnp.sum(x * x) / 2,
    "TanhGrad": lambda y, dy: dy * (1 - y * y).conj(),
    "SigmoidGrad": lambda y, dy: dy * (y * (1 - y)).conj(),
    "SqrtGrad": lambda y, dy: dy / (2 * y).conj(),
    "RsqrtGrad": lambda y, dy: dy * (-0.5 * y * y * y).conj(),
    "ReciprocalGrad": lambda y, dy: -dy * (y * y).conj(),
}


def _positional(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hides a library function's keywords, which are no attributes of the op."""
    return lambda *xs: function(*xs)


for _table in (_ON_SIZES, _ON_ARRAYS):
    for _names, _function in _table.items():
        translates(*_names.split(), folds=_table is _ON_SIZES)(_positional(_function))


@translates("Cast", folds=True)
def _load_cast(x: Value, *, DstT: np.dtype) -> Value:
    return cast(x.real if x.dtype.kind == "c" and DstT.kind != "c" else x, DstT)


@translates("Bitcast")
def _load_bitcast(x: Array, *, type: np.dtype) -> Array:
    return lax.bitcast_convert_type(x, type)


@translates("Sum", "Prod", "Max", "Min", "All", "Any", "Mean", folds=True, raw=[1])
def _load_reduction(x: Value, along: Value, *, keep_dims: bool, op: Any) -> Value:
    axes = tuple(sorted({axis % x.ndim for axis in numbers(along)}))
    if op.type != "Mean":
        return reduce(
            {"All": "min", "Any": "max"}.get(op.type, op.type.lower()), x, axes, keep_dims
        )
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        raise Refusal("of integers")
    return x.mean(axes, keepdims=keep_dims)


@translates("ArgMax", "ArgMin", raw=[1])
def _load_arg_max(x: Array, axis: Value, *, output_type: np.dtype, op: Any) -> Array:
    search = jnp.argmax if op.type == "ArgMax" else jnp.argmin
    return search(x, number(axis)).astype(canonical(output_type))


@translates("Cumsum", "Cumprod", raw=[1])
def _load_cumsum(x: Array, axis: Value, *, exclusive: bool, reverse: bool, op: Any) -> Array:
    return cumulative(op.type.lower(), x, number(axis), exclusive, reverse)


@translates("TopKV2", raw=[1])
def _load_top_kv2(x: Array, k: Value, *, index_type: np.dtype) -> tuple[Array, Array]:
    values, positions = lax.top_k(x, number(k))
    return values, positions.astype(canonical(index_type))


@translates("MatMul")
def _load_mat_mul(x: Array, y: Array, *, transpose_a: bool, transpose_b: bool) -> Array:
    return (x.T if transpose_a else x) @ (y.T if transpose_b else y)


@translates("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _load_batch_mat_mul(x: Array, y: Array, *, adj_x: bool, adj_y: bool, op: Any) -> Array:
    dtype = canonical(op.outputs[0].dtype.as_numpy_dtype)
    x, y = (a.mT.conj() if adjoint else a for a, adjoint in ((x, adj_x), (y, adj_y)))
    return x.astype(dtype) @ y.astype(dtype)


@translates("Einsum")
def _load_einsum(*xs: Array, equation: str) -> Array:
    return jnp.einsum(equation, *xs)


@translates("RFFT", "RFFT2D", "IRFFT", "IRFFT2D", raw=[1])
def _load_rfft(x: Array, lengths: Value, *, op: Any) -> Array:
    transform = jnp.fft.irfftn if op.type.startswith("I") else jnp.fft.rfftn
    return transform(x, numbers(lengths), range(-lengths.size, 0))
