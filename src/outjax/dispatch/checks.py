"""Functions that call `checkify.check` and are not wrapped in `checkify.checkify`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import checkify
from jax.extend.core import jaxpr_as_fun

from outjax.frontend import private


def functionalise(jaxpr: Any, tree: Any) -> tuple[Any, Any, Callable[[Any], Any]]:
    """A jaxpr that returns its errors too, its results' tree, and what raises or unwraps those."""
    structures: list[Any] = []

    def checked(*leaves: Any) -> Any:
        error, results = checkify.checkify(jaxpr_as_fun(jaxpr))(*leaves)
        details, structure = jax.tree.flatten(error)
        structures.append(structure)
        return private.has_fired(error), details, tree.unflatten(results)

    def unwrap(outcome: Any) -> Any:
        has_fired, details, results = outcome
        if has_fired:
            structures[0].unflatten(details).throw()
        return results

    traced = jax.jit(checked).trace(*jaxpr.in_avals)
    return traced.jaxpr, traced.out_tree, unwrap
