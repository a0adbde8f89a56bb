"""Ops on the representation of floats."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.dtypes import itemsize_bits

from outjax.errors import Refusal
from outjax.ir import Trait
from outjax.ir.types import BF16, F16, F32, F64, I32, I64, is_float
from outjax.ops import elementwise as ops
from outjax.ops.declare import primitive
from outjax.ops.definitions.bits import shifted_down
from outjax.ops.definitions.numerics import integer_type, is_negative
from outjax.ops.indexing import lookup

_ON_BITS = Trait.ELEMENTWISE | Trait.BIT_LEVEL


def _working_types(dtype: np.dtype) -> tuple[np.dtype, np.dtype]:
    if dtype not in (F16, BF16, F32, F64):
        raise Refusal(f"The runtime cannot read or write the bits of {dtype} values.")
    return (F64, I64) if dtype == F64 else (F32, I32)


def _scales(dtype: np.dtype) -> np.ndarray:
    """What each value of the exponent field multiplies the significand by."""
    info = jnp.finfo(dtype)
    exponents = [info.minexp, *range(info.minexp, info.maxexp)]
    return np.array([*(2.0**e for e in exponents), math.inf], _working_types(dtype)[0])


@ops.bitcast.define
def _define_bitcast(x: Array, *, dtype: np.dtype) -> Array:
    """By arithmetic, which cannot see the sign or payload of a NaN."""
    return _bits_of(x).astype(dtype) if is_float(x.dtype) else _float_from(x, dtype)


def _bits_of(x: Array) -> Array:
    info, scales = jnp.finfo(x.dtype), _scales(x.dtype)
    real, integer = _working_types(x.dtype)
    x = x.astype(real)
    finite = jnp.isfinite(x)
    size = jnp.where(finite, jnp.abs(x), 0)
    # Rounding the logarithm gives the right exponent or one more, however inexact it is.
    estimate = jnp.log(jnp.maximum(size, float(info.tiny))) / math.log(2) + (1.5 - info.minexp)
    field = ops.convert(jnp.minimum(estimate, len(scales) - 2), dtype=I32)
    field = jnp.maximum(field - (size < lookup(scales, field, axis=0)).astype(I32), 1)
    significand = size / lookup(scales, field, axis=0) * 2.0**info.nmant
    bits = (field - 1).astype(integer) * 2**info.nmant + ops.convert(significand, dtype=integer)
    infinity = integer.type((len(scales) - 1) << info.nmant)
    special = jnp.where(x == x, infinity, infinity + 2 ** (info.nmant - 1))
    sign = is_negative(x).astype(integer) * integer.type(-(2 ** (info.bits - 1)))
    return jnp.where(finite, bits, special) + sign


def _float_from(bits: Array, dtype: np.dtype) -> Array:
    info, scales = jnp.finfo(dtype), _scales(dtype)
    real, integer = _working_types(dtype)
    bits = bits.astype(integer_type("u", dtype))
    head = shifted_down(bits, info.nmant).astype(I32)  # the sign and the exponent
    fraction = (bits & bits.dtype.type(2**info.nmant - 1)).astype(integer).astype(real)
    leading = np.tile(np.arange(len(scales)) > 0, 2).astype(real)
    scale = lookup(np.concatenate([scales, -scales]), head, axis=0)
    value = (lookup(leading, head, axis=0) + fraction * 2.0**-info.nmant) * scale
    return jnp.where((jnp.abs(scale) == jnp.inf) & (fraction > 0), jnp.nan, value).astype(dtype)


def _reinterpreted(x: Array, dtype: np.dtype) -> Array:
    if is_float(x.dtype) or is_float(dtype):
        return ops.bitcast(x, dtype=dtype)
    return x.astype(dtype)


@primitive("bitcast_convert_type", traits=Trait.BIT_LEVEL)
def bitcast_across_widths(x: Array, *, new_dtype: np.dtype) -> Array:
    """The narrower type has a last axis for the pieces, least significant first."""
    if any(not is_float(dtype) and dtype.kind not in "iu" for dtype in (x.dtype, new_dtype)):
        raise Refusal(f"A bitcast from {x.dtype} to {new_dtype} cannot be exported.")
    source, result = integer_type("u", x.dtype), integer_type("u", new_dtype)
    narrow, wide = sorted((source, result), key=lambda dtype: dtype.itemsize)
    offsets = 8 * np.arange(0, wide.itemsize, narrow.itemsize, dtype=wide)
    bits = _reinterpreted(x, source).astype(wide)
    if source == wide:
        pieces = [shifted_down(bits, offset).astype(result) for offset in offsets]
        return _reinterpreted(jnp.stack(pieces, -1), new_dtype)
    return _reinterpreted(jnp.sum(bits * (1 << offsets), -1, dtype=wide), new_dtype)


def unpack_fields(x: Array, *, dtype: np.dtype) -> Array:
    """A bitcast to a dtype of fewer than 8 bits."""
    width, words = itemsize_bits(dtype), _reinterpreted(x, integer_type("u", x.dtype))
    offsets = range(0, 8 * x.dtype.itemsize, width)
    fields = [(shifted_down(words, n) & (2**width - 1)).astype(jnp.uint8) for n in offsets]
    codes = jnp.stack(fields, -1)
    return (
        ops.bitcast(codes.astype(f"uint{width}"), dtype=dtype)
        if is_float(dtype)
        else codes.astype(dtype)
    )


@primitive("nextafter", traits=_ON_BITS)
def nextafter(x: Array, toward: Array) -> Array:
    integer = integer_type("i", x.dtype)
    bits = ops.bitcast(x, dtype=integer)
    stepped = jnp.where((x < toward) == (x > 0), bits + 1, bits - 1)
    smallest = jnp.where(toward < 0, integer.type(np.iinfo(integer).min + 1), integer.type(1))
    moved = ops.bitcast(jnp.where(x == 0, smallest, stepped), dtype=x.dtype)
    return jnp.where((x != x) | (toward != toward), jnp.nan, jnp.where(x == toward, toward, moved))


@primitive("reduce_precision", traits=_ON_BITS)
def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    """Rounds to even, overflows to infinity, and flushes what would be subnormal."""
    info, unsigned = jnp.finfo(x.dtype), integer_type("u", x.dtype)
    rounded = x
    if (dropped := info.nmant - mantissa_bits) > 0:
        bits = ops.bitcast(x, dtype=unsigned)
        bits = bits + (shifted_down(bits, dropped) & 1) + unsigned.type(2 ** (dropped - 1) - 1)
        rounded = ops.bitcast(bits & ~unsigned.type(2**dropped - 1), dtype=x.dtype)
    if exponent_bits < info.nexp:
        size, bias = jnp.abs(rounded), 2 ** (exponent_bits - 1) - 1
        rounded = jnp.where(size < 2.0 ** (1 - bias), rounded * 0, rounded)
        rounded = jnp.where(size >= 2.0 ** (bias + 1), rounded * jnp.inf, rounded)
    return jnp.where(x == x, rounded, x)
