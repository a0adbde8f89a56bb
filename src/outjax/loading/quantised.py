"""Quantised tensors. They are computed with as the real numbers that they stand for."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax.loading.values import Value, canonical, is_float, namespace


@jax.custom_jvp
def straight_through(value: Array, surrogate: Array) -> Array:
    """`value`, with the derivative of `surrogate`, of which an export keeps nothing."""
    return value


@straight_through.defjvp
def _differentiate_surrogate(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return straight_through(*primals), tangents[1]


def per_element(parameter: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or zero point, for a whole tensor, an axis or blocks, to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if parameter.ndim == x.ndim and not block:
        return parameter
    axis = range(x.ndim)[axis]
    if block:
        repeated = namespace(parameter).repeat(parameter, block, axis)
        return repeated[(slice(None),) * axis + (slice(x.shape[axis]),)]
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis))


def dequantize(x: Value, scale: Value, zero: Value = None, axis: int = 0, block: int = 0) -> Value:
    """In float32. It takes NumPy's arrays or JAX's."""
    steps = x.astype(np.float32)
    if zero is not None:
        steps = steps - per_element(zero.astype(np.float32), x, axis, block)
    return steps * per_element(scale.astype(np.float32), x, axis, block)


def saturate(whole: Array, dtype: Any) -> Array:
    limits = jnp.iinfo(dtype)
    return jnp.clip(whole, float(limits.min), float(limits.max)).astype(dtype)


def snapped(
    x: Array, steps: Array, scale: Value, zero: Value = None, axis: int = 0, block: int = 0
) -> Array:
    """The real numbers for `steps`, which is `x` quantised. Gradients pass where it is in range."""
    limits: Any = (jnp.finfo if is_float(steps.dtype) else jnp.iinfo)(steps.dtype)
    unrounded = x / per_element(scale, x, axis, block)
    if zero is not None:
        unrounded += per_element(zero.astype(np.float32), x, axis, block)
    inside = (unrounded >= float(limits.min) - 0.5) & (unrounded <= float(limits.max) + 0.5)
    real = dequantize(steps, scale, zero, axis, block)
    return straight_through(real, jnp.where(inside, x, 0).astype(real.dtype))


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["values", "scale", "zero"],
    meta_fields=["axis", "block", "dtype"],
)
@dataclass(frozen=True, eq=False)
class Packed:
    """A weight as its file holds it, so that an export can keep it small.

    Without a scale, its values are floats of fewer bits.
    """

    values: Value
    scale: Value = None
    zero: Value = None
    axis: int = 0
    block: int = 0
    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009 - immutable

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


def unpacked(tensor: Value) -> Value:
    if not isinstance(tensor, Packed):
        return tensor
    if tensor.scale is None:
        return tensor.values.astype(canonical(tensor.dtype))
    real = dequantize(tensor.values, tensor.scale, tensor.zero, tensor.axis, tensor.block)
    return real.astype(canonical(tensor.dtype))
