"""From a traced program to the way that its calls take: a native kernel, or `jax.jit`."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.interpreters import partial_eval

from outjax.codegen import Generator, generate_loops, native
from outjax.codegen.loops.cost import cost_of
from outjax.dispatch import calling, costs
from outjax.errors import Refusal, UnsupportedOpError
from outjax.frontend import compat, import_jaxpr
from outjax.frontend.importer import is_key, require_threefry, type_of
from outjax.ir import PART, Graph, Node
from outjax.passes.pipeline import optimise, prepare


class Explanation(NamedTuple):
    """The path that a signature takes, "native" or "jax.jit", and why."""

    path: str
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class Route(NamedTuple):
    explanation: Explanation
    used: list[int]  # the leaves that `call` takes
    call: Callable[..., Any]


def _reads_singular_vectors(node: Node) -> bool:
    if node.op is not PART or node.inputs[0].op.name not in ("eigh", "svd"):
        return False
    return node.rank == node.inputs[0].inputs[0].rank


def _native_route(jaxpr: Any, tree: Any, estimate: costs.Estimate | None) -> Route:
    for aval in filter(is_key, (*jaxpr.in_avals, *jaxpr.out_avals)):
        require_threefry(aval)
    graph = import_jaxpr(jaxpr)
    if any(map(_reads_singular_vectors, graph.walk())):
        raise Refusal("Only LAPACK gives eigenvectors and singular vectors JAX's signs.")
    arguments, results = [*map(type_of, jaxpr.in_avals)], [*map(type_of, jaxpr.out_avals)]
    machine = native.host().machine
    generator = Generator(machine)
    graph = optimise(graph)
    used = [n for n, x in enumerate(graph.inputs) if graph.uses[x]]
    graph = prepare(Graph([graph.inputs[n] for n in used], graph.outputs), generator.backend)
    plan = generator.plan(graph, [arguments[n] for n in used], results)
    listing = generate_loops(plan, machine)
    cost = cost_of(listing)
    if estimate and cost.nanoseconds > estimate.nanoseconds:
        name, share = estimate.heaviest.primitive.name, cost.nanoseconds / estimate.nanoseconds
        raise Refusal(
            f"Large work: a kernel would take {share:.1f} times as long, mostly in {name}."
        )
    code = native.link(native.compile_program(listing))
    specification = calling.Specification(
        code.address,
        listing.scratch_bytes,
        not cost.is_bounded or cost.nanoseconds > 10_000,
        tuple((x.dtype, x.size * x.dtype.itemsize) for x in map(arguments.__getitem__, used)),
        tuple((x.dtype, x.shape) for x in results),
        calling.result_builder(tree, jaxpr.out_avals),
        code,
    )
    reason = (
        f"One kernel reads {len(used):,} of {len(arguments):,} leaves,"
        f" with {listing.scratch_bytes:,} bytes of scratch memory."
    )
    return Route(Explanation("native", reason), used, calling.kernel_caller(specification, tree))


def plan_route(jaxpr: Any, tree: Any, *, native: bool) -> Route:
    inner = compat.open_jaxpr(jaxpr)[0]
    live, needed = partial_eval.dce_jaxpr(inner, [True] * len(inner.outvars))
    try:
        names = {eqn.primitive.name for eqn, _ in costs.equations(live)}
        if calls := [name for name in names if "callback" in name or name == "debug_print"]:
            raise Refusal(f"{calls[0]} calls back into Python.")
        if live.effects:
            raise Refusal("The function has side effects.")
        return _native_route(jaxpr, tree, None if native else costs.xla_estimate(live))
    except (Refusal, UnsupportedOpError) as objection:
        reason = str(objection)
        if native:
            raise UnsupportedOpError(f"The function cannot run natively. {reason}") from None
    except Exception as error:
        # The user's program is valid, since JAX has traced it, so the call can still succeed.
        reason = f"outjax failed to compile this ({error!r:.200}). Please report it."
        warnings.warn(f"{reason} The call goes to jax.jit.", RuntimeWarning, stacklevel=5)
    used = [index for index, is_needed in enumerate(needed[-len(inner.invars) :]) if is_needed]
    return Route(Explanation("jax.jit", reason), used, calling.xla_caller(jaxpr, used, tree))
