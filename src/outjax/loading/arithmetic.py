"""Elementwise arithmetic that serves JAX arrays, NumPy arrays and symbolic sizes alike."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from outjax.errors import Refusal
from outjax.ir.sizes import Dim, surely_le
from outjax.loading.graphs import ALL_OPERANDS, Rule
from outjax.loading.values import (
    NEEDS_X64,
    Undecided,
    Value,
    canonical,
    has_symbols,
    is_float,
    is_known,
    namespace,
    saturated,
    to_jax,
)


def _equal(left: Dim, right: Dim) -> bool:
    """`==` on symbolic sizes is silently false where it cannot tell."""
    if surely_le(left + 1, right) or surely_le(right + 1, left):
        return False
    if surely_le(left, right) and surely_le(right, left):
        return True
    raise Undecided


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "floor_divide": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "negative": lambda a: -a,
    "abs": lambda a: jax.core.max_dim(a, -a),
    "maximum": lambda a, b: jax.core.max_dim(a, b),
    "minimum": lambda a, b: jax.core.min_dim(a, b),
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "equal": _equal,
    "not_equal": lambda a, b: not _equal(a, b),
}
_COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
# A stored tensor that is subtracted is a mean, and one under a root a variance.
_UNTRAINED = {"subtract": (1,), "sqrt": (0,), "reciprocal": (0,)}


def compute(name: str, *operands: Value) -> Value:
    """The function of this name in NumPy or `jax.numpy`, whichever the operands belong to."""
    if not has_symbols(*operands):
        return getattr(namespace(*operands), name)(*operands)
    if name not in _ON_SIZES:
        raise Undecided
    result = np.empty(np.broadcast_shapes(*(x.shape for x in operands)), object)
    try:
        np.frompyfunc(_ON_SIZES[name], len(operands), 1)(*operands, out=result)
    except jax.errors.InconclusiveDimensionOperation:
        raise Undecided from None
    return result.astype(bool) if name in _COMPARISONS else result


def rule(name: str) -> Rule:
    affine = name in ("add", "subtract", "multiply", "negative")
    untrained = (0, 1) if name in _COMPARISONS else _UNTRAINED.get(name, ())
    return Rule(functools.partial(compute, name), folds=True, affine=affine, untrained=untrained)


def extreme(name: str, *operands: Value) -> Value:
    """The "maximum" or "minimum" of unconverted operands. A bound that never binds may be huge."""

    def narrowed(x: Value) -> Value:
        harmless = is_known(x) and not has_symbols(x) and np.all((x > 0) == (name == "minimum"))
        return to_jax(saturated(x) if harmless else x)

    if namespace(*operands) is jnp:
        operands = tuple(map(narrowed, operands))
    return functools.reduce(functools.partial(compute, name), operands)


MAXIMUM, MINIMUM = (
    Rule(functools.partial(extreme, name), folds=True, raw=ALL_OPERANDS, untrained=ALL_OPERANDS)
    for name in ("maximum", "minimum")
)
WHERE = Rule(lambda *operands: namespace(*operands).where(*operands), folds=True)


def divide(x: Value, y: Value) -> Value:
    """Integers round towards zero."""
    if is_float(x.dtype) or x.dtype.kind == "c":
        return x / y
    if has_symbols(x, y):
        if not all(surely_le(1, size) for size in y.flat):
            raise Undecided
        above, below = (
            compute("maximum", part, np.array(0)) for part in (x, compute("negative", x))
        )
        return compute("subtract", *(compute("floor_divide", part, y) for part in (above, below)))
    if is_known(x):
        return (x - np.fmod(x, y)) // y
    return lax.div(*jnp.broadcast_arrays(*_promoted(x, y)))


DIVIDE = Rule(divide, folds=True, untrained=(1,))


def remainder(x: Value, y: Value) -> Value:
    """With the sign of `x`."""
    if has_symbols(x, y):
        if not all(surely_le(0, size) for size in (*x.flat, *y.flat)):
            raise Undecided
        return compute("mod", x, y)
    return np.fmod(x, y) if is_known(x) else lax.rem(*jnp.broadcast_arrays(*_promoted(x, y)))


def _promoted(*operands: Value) -> list[Value]:
    return [x.astype(jnp.result_type(*operands)) for x in operands]


def _power(x: Value, exponent: Value) -> Value:
    """Of unconverted operands. A whole exponent keeps the gradient finite at negative `x`."""
    if has_symbols(x, exponent):
        x, exponent = to_jax(x), to_jax(exponent)
    if namespace(x, exponent) is np:
        with np.errstate(all="ignore"):
            return np.power(x, exponent * 1.0 if np.any(exponent < 0) else exponent).astype(x.dtype)
    x = to_jax(x)
    if is_known(exponent) and exponent.size == 1 and exponent.ndim <= x.ndim:
        value = float(exponent.item())
        if value.is_integer() and 0 <= value <= 64:
            return x ** int(value)
    return jnp.power(x, to_jax(exponent)).astype(x.dtype)


POWER = Rule(_power, folds=True, static=(1,), raw=(0,))


def reduce(name: str, x: Value, axes: tuple[int, ...] | None, keepdims: bool) -> Value:
    """NumPy's "sum", "prod", "max" or "min", keeping the type, also over no elements."""
    if has_symbols(x) and name in ("max", "min"):
        raise Undecided
    function = getattr(namespace(x), name)
    if name in ("sum", "prod"):
        return function(x, axes, dtype=x.dtype, keepdims=keepdims)
    if x.size != 0:
        return function(x, axes, keepdims=keepdims)
    return function(x, axes, keepdims=keepdims, initial=bounds(x.dtype)[name == "min"])


def widened(x: Value) -> Value:
    """Sums and squares overflow in floats of fewer than 32 bits."""
    return x.astype(jnp.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def bounds(dtype: Any) -> tuple[Any, Any]:
    """The least and the greatest value of a type."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return -np.inf, np.inf
    return (False, True) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)


def cumulative(
    name: str, x: Value, axis: int, exclusive: bool = False, reverse: bool = False
) -> Value:
    """A "cumsum" or "cumprod"."""
    axis %= x.ndim
    result = getattr(lax, name)(x, axis, reverse=bool(reverse))
    if not exclusive:
        return result
    shift = [(0, 0, 0)] * x.ndim
    shift[axis] = (-1, 1, 0) if reverse else (1, -1, 0)
    return lax.pad(result, jnp.asarray(name == "cumprod", x.dtype), shift)


def clip(x: Value, low: Value, high: Value) -> Value:
    """Of unconverted operands; a bound may be `None`."""
    ends = [bound.item() for bound in (low, high) if is_known(bound) and bound.size == 1]
    if ends == [0, 6] and not is_known(x) and is_float(x.dtype):
        return jax.nn.relu6(x)
    x = x if low is None else extreme("maximum", x, low)
    return x if high is None else extreme("minimum", x, high)


def bitcast(x: Value, dtype: np.dtype) -> Value:
    """Of an unconverted operand. Where the widths differ, a last axis comes or goes."""
    if is_known(x) and not has_symbols(x) and x.dtype.itemsize == dtype.itemsize:
        return x.view(dtype)
    x = to_jax(x)
    if canonical(dtype) != dtype:
        raise Refusal(f"needs the bits of {dtype}", NEEDS_X64)
    if np.bool_ in (x.dtype, dtype):
        return x.astype(dtype)
    return lax.bitcast_convert_type(x, dtype)
