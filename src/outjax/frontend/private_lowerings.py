"""The JAX code behind a primitive's lowering. All of this reads JAX's private modules."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jax import Array
from jax._src.interpreters import mlir
from jax.extend.core import Primitive


def lowered_function(primitive: Primitive) -> Callable[..., Any] | None:
    """The function that `jax.jit` traces in the primitive's place, if there is one."""
    for table in (mlir._platform_specific_lowerings["cpu"], mlir._lowerings):
        entry = table.get(primitive)
        rule = getattr(entry, "rule", entry)
        if inspect.isfunction(rule) and rule.__qualname__.startswith("lower_fun."):
            return inspect.getclosurevars(rule).nonlocals["fun"]
    return _BEHIND_DEVICES.get(primitive.name)


def _private(module: str, name: str) -> Any:
    return getattr(__import__(f"jax._src.{module}", fromlist=[name]), name)


def _gamma(key: Array, a: Array, *, log_space: bool, **_: Any) -> Array:
    return _private("random.core", "_gamma_impl_local")(key, a, log_space=log_space, use_vmap=True)


def _gamma_gradient(a: Array, sample: Array, **_: Any) -> Array:
    return _private("random.core", "_gamma_grad_one_shard")(a, sample, use_map=False)


def _poisson(key: Array, rate: Array, *, dtype: Any, **_: Any) -> Array:
    return _private("random.core", "_poisson_impl_local")(key, rate, dtype=dtype)


def _ragged_dot(*arrays: Array, **params: Any) -> Array:
    return _private("lax.lax", "_ragged_dot_general_impl")(*arrays, **params)


def _pallas_call(*arrays: Array, interpret: Any, **params: Any) -> list[Array]:
    if interpret is not True:
        raise NotImplementedError("A Pallas kernel is JAX code only with interpret=True.")
    return _private("pallas.hlo_interpreter", "pallas_call_hlo_interpret")(*arrays, **params)


# Lowerings that deal with devices first, and then trace one of these.
_BEHIND_DEVICES: dict[str, Callable[..., Any]] = {
    "pallas_call": _pallas_call,
    "ragged_dot_general": _ragged_dot,
    "random_gamma": _gamma,
    "random_gamma_grad": _gamma_gradient,
    "random_poisson": _poisson,
}


def implementation(primitive: Primitive) -> Callable[..., Any] | None:
    """What the primitive runs outside `jax.jit`, unless that only compiles the primitive."""
    impl = vars(primitive).get("impl")
    target = impl.func if isinstance(impl, functools.partial) else impl
    return None if getattr(target, "__name__", None) == "apply_primitive" else impl
