"""From a traced program to the way that its calls take: a native kernel, or `jax.jit`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.interpreters import partial_eval

from outjax.codegen import native
from outjax.dispatch import calling, costs
from outjax.dispatch.cache import cached_kernel
from outjax.errors import Problem, Refusal, UnsupportedOpError
from outjax.frontend import compat
from outjax.frontend.calls import is_error_if
from outjax.frontend.importer import is_key, require_threefry, type_of


class Explanation(NamedTuple):
    """The path that a signature takes, "native" or "jax.jit", and why."""

    path: str
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class Route(NamedTuple):
    explanation: Explanation
    used: Sequence[int]  # the leaves that `call` takes
    call: Callable[..., Any]
    specification: calling.Specification | None = None  # of a kernel that does all of the call


def _require_purity(equations: Sequence[costs.Equation]) -> None:
    for eqn, _, source in equations:
        name = eqn.primitive.name
        if ("callback" in name and not is_error_if(eqn.params)) or name == "debug_print":
            remedy = "Take it out of the function, or write it in jax.numpy."
            problem = Problem(f"{name} calls back into Python.", source, remedy)
            raise UnsupportedOpError(str(problem))


def _require_no_effects(jaxpr: Any, equations: Sequence[costs.Equation]) -> None:
    if jaxpr.effects:
        source = next((source for eqn, _, source in equations if eqn.effects), None)
        remedy = "Pass what it changes in as an argument, and return the new value."
        raise UnsupportedOpError(str(Problem("The function has side effects.", source, remedy)))


def _native_route(jaxpr: Any, tree: Any, rival: costs.Estimate | None) -> Route:
    for aval in filter(is_key, (*jaxpr.in_avals, *jaxpr.out_avals)):
        require_threefry(aval)
    kernel = cached_kernel(jaxpr, rival)
    arguments, code = [*map(type_of, jaxpr.in_avals)], native.link(kernel.code)
    specification = calling.Specification(
        code.address,
        kernel.scratch_bytes,
        kernel.releases_gil,
        tuple(
            (x.dtype, x.size * x.dtype.itemsize) for x in map(arguments.__getitem__, kernel.used)
        ),
        tuple((x.dtype, x.shape) for x in map(type_of, jaxpr.out_avals)),
        calling.result_template(tree, jaxpr.out_avals),
        calling.raiser(kernel.failures),
        code,
    )
    reason = (
        f"One kernel reads {len(kernel.used):,} of {len(arguments):,} leaves,"
        f" with {kernel.scratch_bytes:,} bytes of scratch memory."
    )
    call = calling.kernel_caller(specification)
    return Route(Explanation("native", reason), kernel.used, call, specification)


def _checked_route(jaxpr: Any, tree: Any, *, native: bool) -> Route:
    from outjax.dispatch.checks import functionalise

    *program, unwrap = functionalise(jaxpr, tree)
    explanation, used, call, _ = plan_route(*program, native=native)
    return Route(explanation, used, lambda *leaves: unwrap(call(*leaves)))


def plan_route(jaxpr: Any, tree: Any, *, native: bool) -> Route:
    inner = compat.open_jaxpr(jaxpr)[0]
    live, needed = partial_eval.dce_jaxpr(inner, [True] * len(inner.outvars))
    equations = [*costs.equations(live)]
    if any(eqn.primitive.name == "check" and not eqn.params["debug"] for eqn, *_ in equations):
        return _checked_route(jaxpr, tree, native=native)
    try:
        _require_purity(equations)
        _require_no_effects(live, equations)
        return _native_route(jaxpr, tree, None if native else costs.xla_estimate(equations))
    except (Refusal, UnsupportedOpError) as objection:
        reason = str(objection.at(None) if isinstance(objection, Refusal) else objection)
    except Exception as error:
        # The user's program is valid, since JAX has traced it, so the call can still succeed.
        reason = f"outjax failed to compile this ({error!r:.200}). Please report it."
        if not native:
            warnings.warn(f"{reason} The call goes to jax.jit.", RuntimeWarning, stacklevel=5)
    if native:
        raise UnsupportedOpError(f"The function cannot run natively. {reason}")
    used = [index for index, is_needed in enumerate(needed[-len(inner.invars) :]) if is_needed]
    return Route(Explanation("jax.jit", reason), used, calling.xla_caller(jaxpr, used, tree))
