"""The values of an interpreter.

A value is a JAX array, or a NumPy array if it is known while tracing. NumPy keeps shape
arithmetic in true int64 whatever JAX's x64 flag says, and holds symbolic sizes as objects.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax.errors import OutjaxError, Refusal, UnsupportedOpError
from outjax.files.description import LoadError
from outjax.ir.sizes import Dim, is_static

Value: TypeAlias = Any

# Larger arrays are left to JAX, so that a broadcast or a dequantised weight is not stored.
_LARGEST_FOLDED = 1024
NEEDS_X64 = 'Turn on 64-bit types: jax.config.update("jax_enable_x64", True)'


class NeedsValue(Refusal):
    """A shape depends on the contents of an array that is being traced."""

    operator = ""  # the first to need it

    def __init__(self) -> None:
        super().__init__(
            "needs the values of an array to know a shape, and JAX is tracing that array",
            "Call the function outside jit and vmap, or close over the inputs that give sizes."
            " A shape that depends on an input's values cannot be exported.",
        )


@dataclass(frozen=True)
class Items:
    """A list of arrays, of a length that is known while tracing."""

    arrays: tuple[Value, ...]


class Undecided(Exception):
    """NumPy cannot do this with symbolic sizes, so JAX must."""


def is_known(value: Value) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def has_symbols(*values: Value) -> bool:
    return any(is_known(value) and value.dtype == object for value in values)


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def dtype_of(value: Value) -> np.dtype:
    return np.dtype(np.int64) if has_symbols(value) else value.dtype


def canonical(dtype: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(dtype)


def from_sizes(sizes: Sequence[Dim], dtype: Any = np.int64) -> np.ndarray:
    vector = np.empty(len(sizes), dtype if is_static(sizes) else object)
    for index, size in enumerate(sizes):
        vector[index] = size
    return vector


def known(value: Value) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise NeedsValue
    return np.asarray(value)


def numbers(value: Value) -> list[Any]:
    """The Python numbers or symbolic sizes in an operand that must be known, or an attribute."""
    return known(value).reshape(-1).tolist()


def number(value: Value) -> Any:
    [only] = numbers(value)
    return only


def is_small(shape: Sequence[Dim]) -> bool:
    return is_static(shape) and np.prod(shape, dtype=object) <= _LARGEST_FOLDED


def namespace(*values: Value) -> Any:
    return np if all(is_known(value) for value in values if value is not None) else jnp


def fits(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether narrowing to `dtype` does no more than round."""
    if array.dtype == dtype or not array.size:
        return True
    if dtype.kind in "iu" and array.dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return limits.min <= int(array.min()) and int(array.max()) <= limits.max
    with np.errstate(over="ignore"):
        return bool(np.all(np.isfinite(array.astype(dtype)) == np.isfinite(array)))


def to_jax(value: Value) -> Array:
    if not is_known(value):
        return value
    if has_symbols(value):
        sizes = [jnp.asarray(size, canonical(np.int64)) for size in value.flat]
        return jnp.stack(sizes).reshape(value.shape)
    dtype = canonical(value.dtype)
    if not fits(np.asarray(value), dtype):
        largest = max(numbers(value[np.isfinite(value)]), key=abs)
        raise Refusal(
            f"needs the {value.dtype} value {largest}, which does not fit in {dtype}",
            NEEDS_X64,
        )
    return jnp.asarray(value.astype(dtype, copy=False))


def saturated(bound: Value) -> Value:
    """A bound, such as the largest int64 for "no limit", moved into the range that JAX has."""
    if not is_known(bound) or has_symbols(bound) or canonical(bound.dtype) == bound.dtype:
        return bound
    dtype = canonical(bound.dtype)
    limits: Any = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
    return np.asarray(np.where(np.isinf(bound), bound, np.clip(bound, limits.min, limits.max)))


def _tidied(result: Any) -> Value:
    """A rule's result, with NumPy scalars and bare sizes as arrays."""
    if result is None or isinstance(result, Array | Items):
        return result
    if not is_known(result):
        return from_sizes([result], type(result)).reshape(())
    if has_symbols(result):
        return from_sizes(list(result.flat)).reshape(result.shape)
    return np.asarray(result)


def _is_wide(value: Value) -> bool:
    return isinstance(value, Array) and canonical(value.dtype) != value.dtype


def apply_rule(
    rule: Callable[..., Any], operands: Sequence[Value], *, folds: bool, raw: Sequence[int]
) -> list[Value]:
    """Call `rule` on JAX arrays, but on NumPy arrays if it `folds` and all of them are known.

    The operands at the positions `raw`, such as shapes and axes, are passed as they are.
    """

    def call(arguments: Sequence[Value]) -> list[Value]:
        results = rule(*arguments)
        return list(map(_tidied, results if isinstance(results, list | tuple) else [results]))

    data = [x for index, x in enumerate(operands) if x is not None and index not in raw]
    if folds and all(is_known(x) and is_small(x.shape) for x in data):
        with contextlib.suppress(Undecided), np.errstate(all="ignore"):
            return call(operands)
    # Only `cast` makes a 64-bit array while x64 is off; what is computed from it stays wide.
    with jax.enable_x64(True) if any(map(_is_wide, operands)) else contextlib.nullcontext():
        return call([x if index in raw else to_jax(x) for index, x in enumerate(operands)])


def cast(x: Value, dtype: Any, wide: bool = False) -> Value:
    """With `wide`, a 64-bit integer type is kept even while x64 is off."""
    dtype = np.dtype(dtype)
    if has_symbols(x):
        return x if dtype in (np.int32, np.int64) else cast(to_jax(x), dtype)
    if is_known(x):
        return x.astype(dtype)
    # Files widen unsigned integers to do arithmetic that int32 cannot hold, such as hashing.
    if dtype == np.uint64 or (dtype == np.int64 and (wide or x.dtype == np.uint32)):
        with jax.enable_x64(True):
            return x.astype(dtype)
    return x.astype(canonical(dtype))


@contextlib.contextmanager
def blaming(operator: str) -> Iterator[None]:
    """Turn what goes wrong in one operator into an error that names it."""
    try:
        yield
    except OutjaxError:
        raise
    except NeedsValue as need:
        need.operator = need.operator or operator
        raise
    except Refusal as refusal:
        raise UnsupportedOpError(f"{operator} {refusal.at(None)}") from None
    except jax.errors.InconclusiveDimensionOperation as error:
        cause = str(error).partition("\n")[0]
        remedy = "Fix that size, or bound it with constraints=."
        raise UnsupportedOpError(
            f"{operator} needs more of a free size: {cause}\n  {remedy}"
        ) from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0][:300]
        if bound := re.search(r"min\((\w+), (\d+)\)", cause):
            cause += (
                f'\n  The model has a limit. State it: constraints=["{bound[1]} <= {bound[2]}"]'
            )
        raise LoadError(f"{operator} cannot be applied to its inputs: {cause}") from error
