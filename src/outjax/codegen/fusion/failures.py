"""What makes a function return a code: an `error_if` that fires, or a broken constraint."""

from collections.abc import Sequence

from outjax import ops
from outjax.codegen import arrays
from outjax.codegen.arrays import Array, Expr, Layout, Source, View
from outjax.codegen.fusion.region import Region
from outjax.codegen.fusion.table import RULES
from outjax.codegen.kernels import Branch, Failure
from outjax.errors import Problem
from outjax.ir import Node, sizes
from outjax.ir.types import BOOL, I64

_VIOLATIONS = {">=": ops.lt, "==": ops.ne}


def _fail_if(region: Region, condition: Array, problem: Problem) -> None:
    failures = region.context.failures
    if problem not in failures:
        failures.append(problem)
    region.steps.append(Branch(condition, [Failure(failures.index(problem) + 1)], []))


@RULES.emits(ops.error)
def _emit_error(region: Region, node: Node, index: Array) -> list[View]:
    messages = node.attrs["messages"]
    for n, message in enumerate(messages):
        is_chosen: Array = Expr(ops.le, [index, arrays.filled(n, index.dtype, ())], BOOL)
        is_last = arrays.filled(True, BOOL, ())
        _fail_if(
            region, is_chosen if n + 1 < len(messages) else is_last, Problem(message, node.source)
        )
    return [arrays.filled(0, type.dtype, type.shape) for type in node.types]


def check_constraints(region: Region, constraints: Sequence[str], variables: Sequence[str]) -> None:
    for rule in sizes.constraints_on(constraints, variables):
        left, right = (View(Source.POSITION, I64, Layout((), (), side)) for side in rule.sides())
        sides = [right, left] if rule.relation == "<=" else [left, right]
        broken = Expr(_VIOLATIONS.get(rule.relation, ops.lt), sides, BOOL)
        _fail_if(region, broken, Problem(f"The sizes break the constraint {rule.text}."))
