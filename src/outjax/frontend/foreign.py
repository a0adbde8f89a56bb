"""Definitions for primitives that outjax does not know: the user's, or their own JAX code."""

from collections.abc import Callable
from typing import Any, TypeVar

from jax.extend.core import Primitive

from outjax.errors import UsageError
from outjax.frontend import importer, private_lowerings
from outjax.ops.declare import PRIMITIVE_OPS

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
    name = getattr(primitive, "name", primitive)
    if name in PRIMITIVE_OPS or name in importer._RULES:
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
        or private_lowerings.lowered_function(primitive)
        or private_lowerings.implementation(primitive)
    )
