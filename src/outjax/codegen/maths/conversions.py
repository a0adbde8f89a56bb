"""Between dtypes. A register holds a narrow integer extended, and a 16-bit float as its bits."""

import jax.numpy as jnp
import numpy as np

from outjax.codegen.loops.ir import Value, register_dtype
from outjax.ir.types import BF16, BOOL, F16, F32, I32, U32, is_float


def _from_float16(bits: Value) -> Value:
    b, magnitude = bits.builder, (bits & 0x7FFF) << 13
    normal = b.bitcast(magnitude + (112 << 23), F32)
    special = b.bitcast(magnitude | 0x7F800000, F32)
    subnormal = b.bitcast(magnitude + (113 << 23), F32) - 2.0**-14
    signed = b.bitcast(magnitude, I32)
    value = b.select(signed < (1 << 23), subnormal, b.select(signed < (31 << 23), normal, special))
    return b.bitcast(b.bitcast(value, U32) | ((bits & 0x8000) << 16), F32)


def _to_float16(x: Value) -> Value:
    """Rounds to nearest, ties to even."""
    b, size = x.builder, abs(x)
    bits = b.bitcast(size, U32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Beside a half, a float32 has the steps of a subnormal float16.
    subnormal = b.bitcast(size + 0.5, U32) - 0x3F000000
    special = b.select(x.differs(x), bits.like(0x7E00), 0x7C00)
    half = b.select(size < 2.0**-14, subnormal, b.select(size < 65536, normal, special))
    return half | ((b.bitcast(x, U32) >> 16) & 0x8000)


def _to_bfloat16(x: Value) -> Value:
    bits = x.builder.bitcast(x, U32)
    return x.builder.select(x.differs(x), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


def _wrapped(x: Value, dtype: np.dtype) -> Value:
    x, spare = x.builder.convert(x, register_dtype(dtype)), 32 - 8 * dtype.itemsize
    if spare <= 0:
        return x
    return (x << spare) >> spare if x.is_signed else x & ((1 << 8 * dtype.itemsize) - 1)


def convert(x: Value, source: np.dtype, dtype: np.dtype) -> Value:
    b = x.builder
    if source == dtype:
        return x
    if source in (F16, BF16):
        return convert(_from_float16(x) if source == F16 else b.bitcast(x << 16, F32), F32, dtype)
    if dtype in (F16, BF16):
        return (_to_float16 if dtype == F16 else _to_bfloat16)(convert(x, source, F32))
    if dtype == BOOL:
        return x.differs(0)
    if source == BOOL:
        return b.select(x, b.constant(1, register_dtype(dtype), x.lanes), 0)
    if is_float(dtype):
        return b.convert(b.bitcast(x, I32) if source.itemsize < 4 else x, dtype)
    if is_float(source):
        # JAX's own saturation has been applied. This keeps whatever else arrives defined.
        limits = jnp.iinfo(I32 if dtype.itemsize < 4 else dtype)
        fits = (x >= float(limits.min)) & (x < float(limits.max + 1))
        x = b.convert(b.select(fits, x, 0), np.dtype(limits.dtype))
    return (
        x
        if source.itemsize < dtype.itemsize < 4 and source.kind == dtype.kind
        else _wrapped(x, dtype)
    )


def bitcast(x: Value, dtype: np.dtype) -> Value:
    return _wrapped(x, dtype) if dtype.itemsize < 4 else x.builder.bitcast(x, dtype)
