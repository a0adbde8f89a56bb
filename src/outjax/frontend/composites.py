"""Users' own named ops."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from outjax.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])
_MARK = "outjax.composite:"


def composite(name: str) -> Callable[[F], F]:
    """Decorator: keep a function whole, under this name, in exported files.

    Unlike `jax.lax.composite` it works under `vmap` and `grad`. Arguments that are not arrays are
    fixed in the definition.
    """
    if not isinstance(name, str) or not name:
        raise UsageError('composite takes a name, as in @outjax.composite("my.op").')

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def marked(*args: Any, **kwargs: Any) -> Any:
            leaves, tree = jax.tree.flatten((args, kwargs))
            arrays = {n: x for n, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}

            def body(traced: dict[int, Any]) -> Any:
                filled = [traced.get(n, x) for n, x in enumerate(leaves)]
                args, kwargs = jax.tree.unflatten(tree, filled)
                return function(*args, **kwargs)

            # A jitted call survives every transformation, and keeps its name through them.
            body.__name__ = body.__qualname__ = _MARK + name
            call = jax.jit(body)
            if any(isinstance(x, jax.core.Tracer) for x in arrays.values()):
                return call(arrays)
            return function(*args, **kwargs)

        return cast(F, marked)

    return decorate


def marked_composite(call_name: Any) -> str | None:
    """The name given to `composite`, if this is the name of one of its calls."""
    marked = isinstance(call_name, str) and call_name.startswith(_MARK)
    return call_name.removeprefix(_MARK) if marked else None
