"""From a traced program to the way that its calls take: a native kernel, or `jax.jit`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from outjax.codegen import native
from outjax.dispatch import calling, costs
from outjax.dispatch.cache import cached_kernel
from outjax.dispatch.compiler import without_dead_code
from outjax.errors import Refusal, UnsupportedOpError
from outjax.frontend.importer import type_of
from outjax.ir.builder import collector_paused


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


def _native_route(jaxpr: Any, tree: Any, at_any_cost: bool) -> Route:
    kernel = cached_kernel(jaxpr, at_any_cost)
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


@collector_paused()
def plan_route(jaxpr: Any, tree: Any, *, native: bool) -> Route:
    inside = costs.equations(jaxpr) if jaxpr.effects else ()
    if any(eqn.primitive.name == "check" and not eqn.params["debug"] for eqn, *_ in inside):
        return _checked_route(jaxpr, tree, native=native)
    try:
        return _native_route(jaxpr, tree, native)
    except (Refusal, UnsupportedOpError) as objection:
        reason = str(objection.at(None) if isinstance(objection, Refusal) else objection)
    except Exception as error:
        # The user's program is valid, since JAX has traced it, so the call can still succeed.
        reason = f"outjax failed to compile this ({error!r:.200}). Please report it."
        if not native:
            warnings.warn(f"{reason} The call goes to jax.jit.", RuntimeWarning, stacklevel=6)
    if native:
        raise UnsupportedOpError(f"The function cannot run natively. {reason}")
    used = without_dead_code(jaxpr)[1]
    return Route(Explanation("jax.jit", reason), used, calling.xla_caller(jaxpr, used, tree))
