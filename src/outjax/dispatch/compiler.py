"""From a traced program to a kernel's machine code."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.interpreters import partial_eval

from outjax.codegen import Generator, generate_loops, native
from outjax.codegen.loops.cost import cost_of
from outjax.dispatch import costs
from outjax.errors import Problem, UnsupportedOpError
from outjax.frontend import compat, import_jaxpr
from outjax.frontend.calls import is_error_if
from outjax.frontend.importer import is_key, require_threefry, type_of
from outjax.ir import Graph
from outjax.passes.analysis import signs
from outjax.passes.pipeline import optimise, prepare, simplify

_LONGEST_WITH_GIL = 10_000  # nanoseconds


class Compiled(NamedTuple):
    code: native.Object
    used: Sequence[int]  # the leaves that it takes
    scratch_bytes: int
    releases_gil: bool
    failures: Sequence[Problem]  # the first has the code 1


def without_dead_code(jaxpr: Any) -> tuple[Any, list[int]]:
    """And which of its inputs are left."""
    inner = compat.open_jaxpr(jaxpr)[0]
    live, needed = partial_eval.dce_jaxpr(inner, [True] * len(inner.outvars))
    return live, [n for n, is_needed in enumerate(needed[-len(inner.invars) :]) if is_needed]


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


def _require_no_signs(jaxpr: Any, graph: Graph) -> None:
    found = signs.decompositions(graph)
    if found and signs.depends_on_signs(simplify(import_jaxpr(jaxpr, whole=[signs.DETERMINANT]))):
        cause = "The results may depend on the signs of eigenvectors or singular vectors."
        remedy = "Only LAPACK gives JAX's signs. Fix them yourself, as in v * jnp.sign(v[:1])."
        raise UnsupportedOpError(str(Problem(cause, found[0].source, remedy)))


def _require_gain(nanoseconds: float, rival: costs.Estimate) -> None:
    if nanoseconds > rival.nanoseconds:
        cause = (
            f"Large work: a kernel would take about {nanoseconds / rival.nanoseconds:.1f} times as"
            f" long as jax.jit, whose time goes mostly to {rival.heaviest}."
        )
        remedy = "To have a kernel all the same, pass native=True."
        raise UnsupportedOpError(str(Problem(cause, rival.source, remedy)))


def compile_kernel(jaxpr: Any, at_any_cost: bool) -> Compiled:
    """Refuses what no kernel can do and, unless `at_any_cost`, what jax.jit would do faster."""
    live, _ = without_dead_code(jaxpr)
    equations = [*costs.equations(live)]
    _require_purity(equations)
    _require_no_effects(live, equations)
    for aval in filter(is_key, (*jaxpr.in_avals, *jaxpr.out_avals)):
        require_threefry(aval)
    graph = import_jaxpr(jaxpr)
    _require_no_signs(jaxpr, graph)
    machine = native.host().machine
    generator = Generator(machine)
    graph = optimise(graph)
    used = [n for n, x in enumerate(graph.inputs) if graph.uses[x]]
    arguments, results = [graph.inputs[n] for n in used], [*map(type_of, jaxpr.out_avals)]
    graph = prepare(Graph(arguments, graph.outputs), generator.backend)
    program = generate_loops(generator.plan(graph, [x.type for x in arguments], results), machine)
    cost = cost_of(program)
    if not at_any_cost:
        _require_gain(cost.nanoseconds, costs.xla_estimate(equations))
    is_long = not cost.is_bounded or cost.nanoseconds > _LONGEST_WITH_GIL
    code = native.compile_program(program)
    return Compiled(code, used, program.scratch_bytes, is_long, generator.failures)
