"""Pallas kernels as JAX's interpreter runs them, and the primitives that it leaves in them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from outjax.errors import Refusal
from outjax.frontend import compat, private


def _call(*arrays: Array, interpret: Any, **params: Any) -> list[Array]:
    return private.interpret_pallas(*arrays, **params)


def _run_scoped(*arrays: Array, jaxpr: Any, collective_axes: Any, **_: Any) -> list[Array]:
    """The jaxpr closes over the arrays, and takes refs to scratch memory."""
    if collective_axes:
        raise Refusal("run_scoped shares its memory between threads, which a file does not have.")
    body, consts = compat.open_jaxpr(compat.discharged(compat.closed(private.lift_consts(jaxpr))))
    scratch = [
        private.uninitialized(x.aval.shape, x.aval.dtype) for x in body.invars[len(arrays) :]
    ]
    return jax.core.eval_jaxpr(body, consts, *arrays, *scratch)[: len(jaxpr.outvars)]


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
    "run_scoped": _run_scoped,
    **dict.fromkeys(("multiple_of", "max_contiguous"), lambda x, **_: x),
}
