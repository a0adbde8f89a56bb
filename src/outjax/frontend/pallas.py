"""Pallas kernels as JAX's interpreter runs them, and the primitives that it leaves in them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from outjax.frontend import private


def _call(*arrays: Array, interpret: Any, **params: Any) -> list[Array]:
    return private.interpret_pallas(*arrays, **params)


def _reciprocal(x: Array, *, approx: bool, **_: Any) -> Array:
    return (1 / x.astype(jnp.bfloat16)).astype(x.dtype) if approx else 1 / x


def _roll(x: Array, shift: Array, *, axis: int, stride: int | None, stride_axis: int) -> Array:
    """With a stride, each step along `stride_axis` rolls that much further."""
    if stride is None:
        return jnp.roll(x, shift, axis)
    here, step = (lax.broadcasted_iota(jnp.int32, x.shape, n) for n in (axis, stride_axis))
    return jnp.take_along_axis(x, (here - shift - step * stride) % x.shape[axis], axis)


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "pallas_call": _call,
    "reciprocal": _reciprocal,
    "roll": _roll,
    **dict.fromkeys(("multiple_of", "max_contiguous"), lambda x, **_: x),
}
