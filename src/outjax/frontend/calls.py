"""Rules for calls, callbacks and primitives that have no rule of their own."""

import contextvars
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax

from outjax import ops
from outjax.errors import Problem, Refusal
from outjax.frontend import compat
from outjax.frontend.composites import marked_composite
from outjax.frontend.importer import Importer, plain, rule
from outjax.frontend.mistakes import explained
from outjax.ir import Node

_being_defined: contextvars.ContextVar[tuple] = contextvars.ContextVar("defining", default=())


@rule("outjax_op")
def _import_outjax_op(b: Importer, *operands: Node, **_: Any) -> Node:
    params = b.eqn.params
    result = b.results[0] if params["single"] else b.results
    return b.make(params["op"], operands, dict(params["attrs"]), result)


@rule(
    *("jit", "pjit", "call", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
    keys=True,
)
def _import_call(b: Importer, *operands: Node, **params: Any) -> Node | list[Node]:
    jaxpr, called = compat.called_jaxpr(params), params.get("name")
    if name := called if called in b.whole else marked_composite(called):
        body = b.region_of(jaxpr)
        return b(ops.composite, *operands, name=name, attributes=(), version=0, body=body)
    return b.call(jaxpr, operands)


@rule("linear_call", keys=True)
def _import_linear_call(b: Importer, *operands: Node, callee: Any, **_: Any) -> list[Node]:
    return b.call(callee, operands)


@rule("remat_opt", keys=True)
def _import_remat_opt(b: Importer, *operands: Node, fwd_jaxpr: Any, **_: Any) -> list[Node]:
    return b.call(fwd_jaxpr, operands)


@rule("custom_linear_solve")
def _import_custom_linear_solve(
    b: Importer, *operands: Node, const_lengths: Any, jaxprs: Any
) -> list[Node]:
    start = const_lengths.matvec + const_lengths.vecmat
    consts = operands[start : start + const_lengths.solve]
    return b.call(jaxprs.solve, [*consts, *operands[sum(const_lengths) :]])


@rule("composite", keys=True)
def _import_composite(
    b: Importer, *operands: Node, name: str, attributes: Any, version: int, **params: Any
) -> Node:
    values = tuple(
        (key, plain(jax.tree.unflatten(tree, [getattr(leaf, "val", leaf) for leaf in leaves])))
        for key, leaves, tree in attributes
    )
    values = tuple((key, str(v) if isinstance(v, dict) else v) for key, v in values)
    body = b.region_of(compat.called_jaxpr(params))
    return b(ops.composite, *operands, name=name, attributes=values, version=version, body=body)


def _warn(b: Importer, cause: str) -> None:
    warnings.warn(str(Problem(cause, b.source)), stacklevel=2)


@rule("debug_print", "debug_callback", "inspect_sharding", keys=True)
def _import_debug_print(b: Importer, *_: Node, **__: Any) -> list[Node]:
    name = b.eqn.primitive.name.replace("debug_", "")
    _warn(b, f"jax.debug.{name} is dropped: an exported program cannot call Python.")
    return []


def is_error_if(params: Mapping[str, Any]) -> bool:
    """Of a callback."""
    return getattr(compat.callback_function(params), "__module__", None) == "equinox._errors"


@rule("pure_callback", "io_callback", keys=True)
def _import_callback(b: Importer, *operands: Node, **params: Any) -> list[Node]:
    function = compat.callback_function(params)
    if is_error_if(params):
        # The first callback raises. A second, for TPUs, takes its results and the index.
        if len(operands) > 1:
            return list(operands[:-1])
        messages = tuple(map(str, inspect.getclosurevars(function).nonlocals["msgs"]))
        return b.parts(b(ops.error, *operands, messages=messages, types=tuple(b.results)))
    # A callback of outjax's own may know an op that does its work.
    if hasattr(function, "import_rule") and (results := function.import_rule(b, operands)):
        return results
    name = getattr(function, "__name__", None)
    raise Refusal(
        f"{b.eqn.primitive.name} calls back into Python{f' ({name})' if name else ''},"
        " which an exported program cannot do.",
        "Compute it outside the function and pass the result in, or write it in jax.numpy.",
    )


def _call_traced(
    b: Importer, function: Callable[..., Any], operands: tuple[Node, ...]
) -> list[Node]:
    """Trace under the user's own configuration, with keys as keys."""
    avals = [
        jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype, weak_type=var.aval.weak_type)
        for var in b.eqn.invars
    ]
    with b.eqn.ctx.manager:
        return b.call(jax.make_jaxpr(function)(*avals), operands)


@rule("call_hi_primitive", keys=True)
def _import_call_hi_primitive(b: Importer, *operands: Node, **params: Any) -> list[Node]:
    with explained(b.source):
        return _call_traced(b, functools.partial(compat.expand_hi_primitive, params), operands)


@rule("any other primitive")
def _import_any_other_primitive(b: Importer, *operands: Node) -> list[Node]:
    from outjax.frontend.foreign import find_definition

    primitive = b.eqn.primitive
    remedy = (
        "Write it in jax.numpy, or give it a definition with"
        f" @outjax.register_definition({primitive.name!r})."
    )
    unknown = Refusal(f"{primitive.name} has no definition in terms of exportable ops.", remedy)
    # A definition may use its own primitive, but only on other types.
    instance = (primitive, *(x.type for x in operands))
    definition = find_definition(primitive)
    if definition is None or instance in _being_defined.get():
        raise unknown
    token = _being_defined.set((*_being_defined.get(), instance))
    try:
        results = _call_traced(b, functools.partial(definition, **b.eqn.params), operands)
    except Refusal:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise Refusal(
            f"{primitive.name} has no definition that traces: {reason}", remedy
        ) from error
    finally:
        _being_defined.reset(token)
    if [x.type for x in results] != b.results:
        given, wanted = (", ".join(map(str, ts)) for ts in ([x.type for x in results], b.results))
        raise Refusal(f"The definition of {primitive.name} gives {given} instead of {wanted}.")
    return results
