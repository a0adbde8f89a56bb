"""Array types and the dtypes that they hold."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from outjax.ir.sizes import Dim, Shape

BOOL = np.dtype(bool)
I8, I16, I32, I64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
F16, F32, F64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BF16, I4 = np.dtype(jnp.bfloat16), np.dtype(jnp.int4)
C64, C128 = np.dtype("complex64"), np.dtype("complex128")

SIGNED = (I8, I16, I32, I64)
UNSIGNED = (U8, U16, U32, U64)


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


@functools.cache
def is_integer(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def is_complex(dtype: np.dtype) -> bool:
    return dtype.kind == "c"


def nan_or_highest(dtype: Any) -> Any:
    """What stands in for a value that has none."""
    if is_float(dtype) or dtype.kind == "c":
        return jnp.nan
    return True if dtype.kind == "b" else jnp.iinfo(dtype).max


def dtype_name(dtype: np.dtype) -> str:
    name = dtype.name
    for long, short in (("uint", "u"), ("int", "i"), ("float", "f"), ("complex", "c")):
        name = name.replace(long, short)
    return name


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype

    @classmethod
    def of(cls, array: Any) -> "Type":
        return cls(tuple(array.shape), np.dtype(array.dtype))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    def with_shape(self, shape: Iterable[Dim]) -> "Type":
        return Type(tuple(shape), self.dtype)

    def with_dtype(self, dtype: Any) -> "Type":
        return Type(self.shape, np.dtype(dtype))

    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The result of an elementwise op. Operands are scalars, or share one rank."""
    result: Shape = ()
    for shape in shapes:
        if not result:
            result = shape
        elif shape and shape != result:
            pairs = list(zip(result, shape, strict=True))
            if any(a != b and a != 1 and b != 1 for a, b in pairs):
                raise TypeError(f"shapes {shapes} do not broadcast")
            result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def needs_x64(dtypes: Iterable[Any]) -> bool:
    return any(dtype in (I64, U64, F64, C128) for dtype in dtypes if isinstance(dtype, np.dtype))
