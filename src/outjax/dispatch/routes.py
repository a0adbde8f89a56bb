"""From a traced program to the way that its calls take: a native kernel, or `jax.jit`."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.interpreters import partial_eval

from outjax.codegen.kernel import write_kernel
from outjax.codegen.machine import assemble
from outjax.codegen.rules import STORED, support
from outjax.dispatch import calling, costs
from outjax.errors import Refusal, UnsupportedOpError
from outjax.frontend import compat, import_jaxpr
from outjax.frontend.importer import is_key, require_threefry, type_of
from outjax.ir import PART, Node
from outjax.passes.legalise.driver import legalise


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


def _native_route(jaxpr: Any, tree: Any) -> Route:
    for aval in filter(is_key, (*jaxpr.in_avals, *jaxpr.out_avals)):
        require_threefry(aval)
    graph = import_jaxpr(jaxpr)
    if any(map(_reads_singular_vectors, graph.walk())):
        raise Refusal("Only LAPACK gives eigenvectors and singular vectors JAX's signs.")
    graph = legalise(graph, support)
    for node in graph.outputs:
        if node.dtype not in STORED:
            raise Refusal(f"A native kernel cannot hold {node.dtype}.")
    arguments, results = [*map(type_of, jaxpr.in_avals)], [*map(type_of, jaxpr.out_avals)]
    listing = write_kernel(graph, arguments, results)
    if objection := costs.objection_to_kernel(jaxpr, listing):
        raise Refusal(objection)
    code, used = assemble(listing.assembly), listing.used
    specification = calling.Specification(
        code.address,
        listing.scratch_bytes,
        not listing.is_bounded or listing.work > costs.CALL_OVERHEAD,
        tuple((x.dtype, x.size * x.dtype.itemsize) for x in map(arguments.__getitem__, used)),
        tuple((x.dtype, x.shape) for x in results),
        calling.result_builder(tree, jaxpr.out_avals),
        (code, listing.constants),
    )
    reason = (
        f"One kernel reads {len(used):,} of {len(arguments):,} leaves,"
        f" with {listing.scratch_bytes:,} bytes of scratch memory."
    )
    return Route(Explanation("native", reason), used, calling.kernel_caller(specification, tree))


def plan_route(jaxpr: Any, tree: Any) -> Route:
    inner = compat.open_jaxpr(jaxpr)[0]
    live, needed = partial_eval.dce_jaxpr(inner, [True] * len(inner.outvars))
    try:
        if not (reason := costs.objection_to_program(live)):
            return _native_route(jaxpr, tree)
    except (Refusal, UnsupportedOpError) as objection:
        reason = str(objection)
    except Exception as error:
        # The user's program is valid, since JAX has traced it, so the call can still succeed.
        reason = f"outjax failed to compile this ({error!r:.200}). Please report it."
        warnings.warn(f"{reason} The call goes to jax.jit.", RuntimeWarning, stacklevel=5)
    used = [index for index, is_needed in enumerate(needed[-len(inner.invars) :]) if is_needed]
    return Route(Explanation("jax.jit", reason), used, calling.xla_caller(jaxpr, used, tree))
