"""Definitions for primitives that outjax does not know: the user's, or their own JAX code."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from jax.extend.core import Primitive

from outjax.errors import UsageError
from outjax.frontend import cudnn, importer, pallas, private

F = TypeVar("F", bound=Callable[..., Any])

_registered: dict[Primitive | str, Callable[..., Any]] = {}


def register_definition(primitive: Primitive | str) -> Callable[[F], F]:
    """Decorator: how to compute a primitive in `jax.numpy`, so that it can be exported.

    The function is called as the primitive is bound, with arrays and keyword parameters, and must
    give results of the same shapes and dtypes. A later definition replaces an earlier one.

    Args:
        primitive: A `jax.extend.core.Primitive`, or the name of one.
    """
    if not isinstance(primitive, Primitive | str):
        raise UsageError(
            f"register_definition needs a primitive or its name, not a {type(primitive).__name__}."
            '\n  Write it as @outjax.register_definition("name").'
        )
    name = primitive if isinstance(primitive, str) else primitive.name
    if importer.has_rule(name):
        raise UsageError(f"outjax has its own rule for {name}, which cannot be replaced.")

    def register(definition: F) -> F:
        if not callable(definition):
            raise UsageError(f"The definition of {name} must be a function.")
        _registered[primitive] = definition
        return definition

    return register


def find_definition(primitive: Primitive) -> Callable[..., Any] | None:
    """A function of the primitive's operands and parameters, which may or may not trace."""
    return (
        _registered.get(primitive)
        or _registered.get(primitive.name)
        or _lowered_function(primitive)
        or _implementation(primitive)
    )


def _lowered_function(primitive: Primitive) -> Callable[..., Any] | None:
    """The function that `jax.jit` traces in the primitive's place, if there is one."""
    for table in (private.lowerings_by_platform["cpu"], private.lowerings):
        entry = table.get(primitive)
        rule = getattr(entry, "rule", entry)
        if inspect.isfunction(rule) and rule.__qualname__.startswith("lower_fun."):
            return inspect.getclosurevars(rule).nonlocals["fun"]
    return _BEHIND_DEVICES.get(primitive.name)


# Lowerings that deal with devices first, and then trace one of these.
_BEHIND_DEVICES: dict[str, Callable[..., Any]] = {
    **cudnn.DEFINITIONS,
    **pallas.DEFINITIONS,
    "ragged_dot_general": lambda *arrays, **params: private.ragged_dot(*arrays, **params),
    "random_gamma": lambda key, a, *, log_space, **_: private.gamma(
        key, a, log_space=log_space, use_vmap=True
    ),
    "random_gamma_grad": lambda a, sample, **_: private.gamma_gradient(a, sample, use_map=False),
    "random_poisson": lambda key, rate, *, dtype, **_: private.poisson(key, rate, dtype=dtype),
}


def _implementation(primitive: Primitive) -> Callable[..., Any] | None:
    """What the primitive runs outside `jax.jit`, unless that only compiles the primitive."""
    impl = vars(primitive).get("impl")
    target = impl.func if isinstance(impl, functools.partial) else impl
    return None if getattr(target, "__name__", None) == "apply_primitive" else impl
