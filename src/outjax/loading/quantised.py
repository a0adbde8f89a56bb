"""Quantised tensors. They are computed with as the real numbers that they stand for."""

import contextvars
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax import ops
from outjax.loading.values import Value, canonical, is_float, is_known, namespace
from outjax.passes.pipeline import Arithmetic


class Kernels(NamedTuple):
    """The integer kernels of the runtime that a quantised file is being converted for.

    They round in their own ways, so they stand in for the file's own rounding only on request.
    """

    arithmetic: Arithmetic
    has_grids: bool  # the file's activations have fixed scales


_COARSEST = 100  # a larger step is a mask's, and overflows a kernel's fixed-point multiplier
KERNELS: contextvars.ContextVar[Kernels | None] = contextvars.ContextVar("kernels", default=None)


def takes_kernel(dtype: Any, scale: Value) -> bool:
    """Whether integers of this type and scale are to be made and read by the runtime's own ops."""
    kernels = KERNELS.get()
    if kernels is None or not kernels.has_grids or dtype not in (np.int8, np.uint8):
        return False
    is_plain = is_known(scale) and scale.size == 1 and scale.dtype == np.float32
    return is_plain and 0 < scale.item() < _COARSEST


def _scalars(scale: Value, zero: Value, dtype: Any) -> tuple[Value, Value]:
    return scale.reshape(()), np.zeros((), dtype) if zero is None else zero.reshape(()).astype(
        dtype
    )


def quantize_by_kernel(x: Array, scale: Value, zero: Value, dtype: Any) -> Array:
    return ops.quantize(x.astype(np.float32), *_scalars(scale, zero, dtype))


def dequantize_by_kernel(x: Array, scale: Value, zero: Value) -> Array:
    return ops.dequantize(x, *_scalars(scale, zero, x.dtype), bits=8, fused=True)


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
    if takes_kernel(steps.dtype, scale):
        return dequantize_by_kernel(steps, scale, zero)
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


def _for_kernel(weight: Packed, kernels: Kernels) -> Array | None:
    """Symmetric weights of 8 bits, with a scale for each channel at most."""
    if not kernels.has_grids or weight.block or len(weight.shape) < 2 or weight.dtype != np.float32:
        return None
    if weight.values.dtype not in (np.int8, np.uint8) or weight.scale.ndim > 1:
        return None
    zero = 0 if weight.zero is None else per_element(weight.zero, weight.values, weight.axis)
    codes = weight.values.astype(np.int16) - np.int16(zero)
    if (largest := np.abs(codes).max(initial=0)) > 127:
        return None
    scale = per_element(weight.scale, codes, weight.axis)
    scale = scale.reshape((1,) * (codes.ndim - scale.ndim) + scale.shape) if scale.ndim else scale
    # Where signed weights this large would overflow a kernel, unsigned ones do not.
    offset = np.uint8(128) if 2 * largest > kernels.arithmetic.largest_pair else np.int8(0)
    codes = (codes + offset).astype(offset.dtype)
    return ops.dequantize(codes, scale, offset, bits=8, fused=True)


def unpacked(tensor: Value) -> Value:
    if not isinstance(tensor, Packed):
        return tensor
    if kernels := KERNELS.get():
        if (fused := _for_kernel(tensor, kernels)) is not None:
            return fused
        tensor = jax.tree.map(jnp.asarray, tensor)
    if tensor.scale is None:
        return tensor.values.astype(canonical(tensor.dtype))
    real = dequantize(tensor.values, tensor.scale, tensor.zero, tensor.axis, tensor.block)
    return real.astype(canonical(tensor.dtype))
