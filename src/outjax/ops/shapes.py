"""Ops that rearrange elements, and those that make arrays out of sizes."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from outjax.ir import Dim, Shape, Trait, Type
from outjax.ir.types import broadcast_shapes
from outjax.ops.declare import core_op, like_first

Axes = tuple[int, ...]
Padding = tuple[tuple[Dim, Dim], ...]


def _reshaped(x: Type, *, shape: Shape) -> Type:
    if x.size != math.prod(shape) and all(isinstance(n, int) for n in (*shape, *x.shape)):
        raise TypeError(f"cannot reshape {x} to {shape}")
    return x.with_shape(shape)


@core_op(_reshaped, Trait.MOVES_DATA, fold=lambda x, shape: x.reshape(shape))
def reshape(x: Array, *, shape: Shape) -> Array:
    return lax.reshape(x, shape)


@core_op(
    lambda x, *, order: x.with_shape(x.shape[axis] for axis in order),
    Trait.MOVES_DATA,
    fold=lambda x, order: x.transpose(order),
)
def transpose(x: Array, *, order: Axes) -> Array:
    return lax.transpose(x, order)


@core_op(lambda x, *, shape: x.with_shape(broadcast_shapes(x.shape, shape)), Trait.MOVES_DATA)
def broadcast(x: Array, *, shape: Shape) -> Array:
    """Stretches a scalar, or the axes of length 1 of an array of the same rank."""
    return jnp.broadcast_to(x, shape)


def _sliced(x: Type, *, starts: Shape, sizes: Shape, strides: Axes) -> Type:
    return x.with_shape(sizes)


def slice_limits(starts: Shape, sizes: Shape, strides: Axes) -> Shape:
    """One past the last element that a slice reads, on each axis."""
    return tuple(
        start + ((count - 1) * stride + 1 if count != 0 else 0)
        for start, count, stride in zip(starts, sizes, strides)
    )


def _fold_slice(x: np.ndarray, *, starts: Shape, sizes: Shape, strides: Axes) -> np.ndarray:
    return x[tuple(map(slice, starts, slice_limits(starts, sizes, strides), strides))]


@core_op(_sliced, Trait.MOVES_DATA, fold=_fold_slice)
def strided_slice(x: Array, *, starts: Shape, sizes: Shape, strides: Axes) -> Array:
    """`sizes` is the result's shape. Strides are positive."""
    return lax.slice(x, starts, slice_limits(starts, sizes, strides), strides)


def _joined(*types: Type, axis: int) -> Type:
    shape = types[0].shape
    length = sum(part.shape[axis] for part in types)
    return types[0].with_shape((*shape[:axis], length, *shape[axis + 1 :]))


@core_op(_joined, Trait.MOVES_DATA, fold=lambda *xs, axis: np.concatenate(xs, axis))
def concat(*arrays: Array, axis: int) -> Array:
    return lax.concatenate(arrays, axis)


def _padded(x: Type, value: Type, *, padding: Padding) -> Type:
    return x.with_shape(low + length + high for length, (low, high) in zip(x.shape, padding))


@core_op(
    _padded,
    Trait.MOVES_DATA,
    fold=lambda x, value, padding: np.pad(x, padding, constant_values=value),
)
def pad(x: Array, value: Array, *, padding: Padding) -> Array:
    """Adds a scalar at the edges. No amount is negative."""
    return lax.pad(x, value, [(low, high, 0) for low, high in padding])


@core_op(like_first, Trait.MOVES_DATA | Trait.ALONG_AXES, fold=lambda x, axes: np.flip(x, axes))
def reverse(x: Array, *, axes: Axes) -> Array:
    return lax.rev(x, axes)


@core_op(
    lambda *, length, dtype: Type((length,), dtype),
    fold=lambda length, dtype: np.arange(length).astype(dtype),
)
def iota(*, length: Dim, dtype: np.dtype) -> Array:
    return lax.iota(dtype, length)


@core_op(lambda *, value, dtype: Type((), dtype))
def free_size(*, value: Dim, dtype: np.dtype) -> Any:
    """A symbolic size as an int32 or int64 scalar."""
    return jnp.asarray(value, dtype)
