"""Access to JAX that depends on its version."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import jax
from jax.extend import core

from outjax.frontend import private


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether or not this release has a class for closed ones."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def called_jaxpr(params: Mapping[str, Any]) -> Any:
    return next(params[key] for key in ("jaxpr", "call_jaxpr", "call", "callee") if key in params)


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are invariants, and how many carries."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    invariants, carries, _ = params["ft_in"].unpack()
    return len(invariants), len(carries)


def expand_hi_primitive(params: Mapping[str, Any], *arrays: Any) -> list[Any]:
    """What a `call_hi_primitive` stands for."""
    primitive = private.hi_primitive(params)
    return jax.tree.leaves(primitive.expand(*jax.tree.unflatten(primitive.in_tree, arrays)))


def without_refs(jaxpr: Any) -> Any:
    """The jaxpr with its own mutable references, and any hijax types, turned into arrays."""
    inner = open_jaxpr(jaxpr)[0]
    values = itertools.chain(inner.constvars, *(eqn.outvars for eqn in inner.eqns))
    has_refs = any(eqn.primitive.name in ("new_ref", "empty_ref") for eqn in inner.eqns)
    if inner.is_high and (has_refs or any(var.aval.is_high for var in values)):
        return without_refs(private.lower_jaxpr(jaxpr))
    return discharged(jaxpr) if has_refs else jaxpr


def closed(jaxpr: Any) -> Any:
    """Of a jaxpr without constants."""
    return jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ())


def discharged(jaxpr: Any) -> Any:
    """With arrays for its refs. The last values of those that it takes follow its results."""
    try:
        return private.discharge_state(jaxpr)
    except TypeError:  # older releases take and give open jaxprs
        return core.ClosedJaxpr(*private.discharge_state(*open_jaxpr(jaxpr)))


def equations(jaxpr: Any) -> Iterator[Any]:
    """Those of inner jaxprs too. One that is called several times is visited once."""
    pending, seen = [jaxpr], set[int]()
    while pending:
        for eqn in open_jaxpr(pending.pop())[0].eqns:
            yield eqn
            inner = {id(x): x for x in core.jaxprs_in_params(eqn.params) if id(x) not in seen}
            seen.update(inner)
            pending += inner.values()


def runs_on_the_cpu(eqn: Any) -> bool:
    match eqn.primitive.name:
        case "pallas_call":
            return eqn.params["interpret"] is True
        case "shard_map":
            mesh = eqn.params["mesh"]
            return isinstance(mesh, jax.sharding.Mesh) or mesh.size == jax.sharding.get_mesh().size
    elsewhere = ("ragged_all_to_all", "pbroadcast", "dot_product_attention_fwd_wrapper")
    return eqn.primitive.name not in elsewhere


def frames(eqn: Any) -> Iterator[tuple[CodeType, int]]:
    """The stack at which an equation was traced, innermost first, as code and offset."""
    traceback = eqn.source_info.traceback
    return zip(*traceback.raw_frames()) if traceback else iter(())


def callback_function(params: Mapping[str, Any]) -> Any:
    callback = params.get("callback")
    return getattr(callback, "callback_func", callback)


def threefry_partitionable() -> bool:
    return jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]


def weakly_typed(x: Any) -> Any:
    """An array that promotes as a Python scalar does."""
    return jax.lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)
