"""Calling a function with other values in the refs that it closes over."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from outjax.errors import TraceError
from outjax.frontend import compat


def closed_over(jaxpr: Any) -> list[Any]:
    """JAX lifts the refs of inner functions to the outermost jaxpr's constants."""
    return [const for const in compat.open_jaxpr(jaxpr)[1] if isinstance(const, jax.Ref)]


def refuse_writes(thunk: Callable[[], Any], names: Sequence[str]) -> None:
    """For a function with refs among its arguments, which are inputs like any other."""
    effects = jax.make_jaxpr(thunk)().effects
    if any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in effects):
        raise TraceError(
            f"The function changes a ref, and takes {', '.join(names)} as an argument.\n"
            '  To keep it from call to call, pass state="ports" or state="internal".'
        )


def with_other_refs(thunk: Callable[[], Any], values: Mapping[int, Any]) -> tuple[Any, dict]:
    """The result, and what each ref holds afterwards. `values` are by the id of a ref."""
    traced, shapes = jax.make_jaxpr(thunk, return_shape=True)()
    jaxpr, consts = compat.open_jaxpr(traced)
    local = {id(x): jax.new_ref(values[id(x)]) for x in consts if id(x) in values}
    results = jax.core.eval_jaxpr(jaxpr, [local.get(id(x), x) for x in consts])
    finals = {identity: ref[...] for identity, ref in local.items()}
    return jax.tree.unflatten(jax.tree.structure(shapes), results), finals
