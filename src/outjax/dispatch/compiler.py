"""From a traced program to a kernel's machine code."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from outjax.codegen import Generator, generate_loops, native
from outjax.codegen.loops.cost import cost_of
from outjax.dispatch.costs import Estimate
from outjax.errors import Problem, UnsupportedOpError
from outjax.frontend import import_jaxpr
from outjax.frontend.importer import type_of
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


def _require_no_signs(jaxpr: Any, graph: Graph) -> None:
    found = signs.decompositions(graph)
    if found and signs.depends_on_signs(simplify(import_jaxpr(jaxpr, whole=[signs.DETERMINANT]))):
        cause = "The results may depend on the signs of eigenvectors or singular vectors."
        remedy = "Only LAPACK gives JAX's signs. Fix them yourself, as in v * jnp.sign(v[:1])."
        raise UnsupportedOpError(str(Problem(cause, found[0].source, remedy)))


def _require_gain(nanoseconds: float, rival: Estimate) -> None:
    if nanoseconds > rival.nanoseconds:
        cause = (
            f"Large work: a kernel would take about {nanoseconds / rival.nanoseconds:.1f} times as"
            f" long as jax.jit, whose time goes mostly to {rival.heaviest}."
        )
        remedy = "To have a kernel all the same, pass native=True."
        raise UnsupportedOpError(str(Problem(cause, rival.source, remedy)))


def compile_kernel(jaxpr: Any, rival: Estimate | None) -> Compiled:
    """Refuses if the kernel would be slower than its rival."""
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
    if rival:
        _require_gain(cost.nanoseconds, rival)
    is_long = not cost.is_bounded or cost.nanoseconds > _LONGEST_WITH_GIL
    code = native.compile_program(program)
    return Compiled(code, used, program.scratch_bytes, is_long, generator.failures)
