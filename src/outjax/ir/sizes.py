"""Sizes that are integers or JAX's symbolic expressions.

`==` on symbolic sizes means "provably equal", and ordering raises when it cannot be decided.
JAX keeps an expression's structure private, so it is read back from its printed form.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

Dim: TypeAlias = Any
Shape: TypeAlias = tuple[Dim, ...]

# Applies "add", "sub", "mul", "floordiv", "mod", "max" or "min" to ints or a target's values.
Arithmetic: TypeAlias = Callable[[str, Any, Any], Any]

_TYPICAL_FREE_SIZE = 16
_VARIABLE = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")
COMPARISONS = {">=": operator.ge, "<=": operator.le, "==": operator.eq}
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}


def is_symbolic(size: Any) -> bool:
    return not isinstance(size, int) and jax.export.is_symbolic_dim(size)


def is_static(shape: Iterable[Dim]) -> bool:
    return not any(map(is_symbolic, shape))


def estimated_size(shape: Iterable[Dim]) -> int:
    """For weighing costs, with a guess for each free size."""
    return math.prod(_TYPICAL_FREE_SIZE if is_symbolic(size) else size for size in shape)


def surely_le(left: Dim, right: Dim) -> bool:
    """Whether `left <= right` at every size."""
    try:
        return bool(left <= right)
    except jax.errors.InconclusiveDimensionOperation:
        return False


def _integer_arithmetic(name: str, left: int, right: int) -> int:
    if name in ("max", "min"):
        return max(left, right) if name == "max" else min(left, right)
    return getattr(operator, name)(left, right)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> ast.expr:
    # The prefix lets a size be named like a Python keyword.
    escaped = _VARIABLE.sub(r"_\g<0>", text)
    return ast.parse(escaped.replace("^", "**"), mode="eval").body


def compute(
    size: Dim, variables: Mapping[str, Any], arithmetic: Arithmetic = _integer_arithmetic
) -> Any:
    """The value of a size, or of its printed form, given those of its variables."""

    def apply(name: str, left: Any, right: Any) -> Any:
        both_known = isinstance(left, int) and isinstance(right, int)
        return (_integer_arithmetic if both_known else arithmetic)(name, left, right)

    def visit(tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return variables[name[1:]]
            case ast.UnaryOp(ast.USub(), operand):
                return apply("sub", 0, visit(operand))
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))):
                return functools.reduce(functools.partial(apply, "mul"), [visit(base)] * power)
            case ast.BinOp(left, op, right):
                return apply(_OPERATORS[type(op)], visit(left), visit(right))
            case ast.Call(ast.Name(name), [left, right]):
                return apply(name, visit(left), visit(right))
        raise ValueError(f"cannot read the size {size}")

    return size if isinstance(size, int) else visit(_parse(str(size)))


class Axis(NamedTuple):
    """The real length of an input's axis."""

    array: int
    axis: int


class Requirement(NamedTuple):
    """`left relation right`. A side is an `Axis`, a size, or the printed form of one."""

    text: str
    left: Any
    relation: str
    right: Any
    is_implied: bool = False  # by a size's being free, not by anything that the user wrote

    def sides(self) -> Shape:
        """Of a constraint, as sizes that know nothing of it."""
        return tuple(jax.export.symbolic_shape(f"{self.left}, {self.right}"))


def _constraint(text: str) -> Requirement:
    left, relation, right = (part.strip() for part in re.split("(>=|<=|==)", text))
    return Requirement(text, left, relation, right)


def _is_about(rule: Requirement, variables: Iterable[str]) -> bool:
    return variables_named(f"{rule.left} {rule.right}") <= set(variables)


def holds(constraint: str, variables: Mapping[str, int]) -> bool:
    """True too of a constraint on other variables, such as another function's."""
    rule = _constraint(constraint)
    return not _is_about(rule, variables) or COMPARISONS[rule.relation](
        compute(rule.left, variables), compute(rule.right, variables)
    )


def constraints_on(constraints: Iterable[str], variables: Sequence[str]) -> list[Requirement]:
    return [rule for rule in map(_constraint, constraints) if _is_about(rule, variables)]


def tree(*parts: Any) -> list[Any]:
    """An `Arithmetic` that gives sizes as JSON: `[operator, size, size]`."""
    return list(parts)


def requirements(
    shapes: Sequence[Shape], constraints: Iterable[str], names: Sequence[str]
) -> list[Requirement]:
    """What inputs of these shapes and names must meet when a file runs."""
    solutions = solve(shapes)
    variables = [solution.variable for solution in solutions]
    defining = {(s.array, s.axis) for s in solutions if s.factor == 1}
    return [
        *(Requirement(f"{name} >= 1", name, ">=", 1, True) for name in variables),
        *(
            Requirement(f"that axis {axis} of {names[n]} is {size}", Axis(n, axis), "==", size)
            for n, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
            if is_symbolic(size) and (n, axis) not in defining
        ),
        *constraints_on(constraints, variables),
    ]


def variables_in(value: Any) -> set[str]:
    """The size variables anywhere in a size or in nested tuples of sizes."""
    if isinstance(value, tuple):
        return set().union(*map(variables_in, value))
    return variables_named(str(value)) if is_symbolic(value) else set()


def variables_named(text: str) -> set[str]:
    """Those in the printed form of a size, or in a constraint."""
    return set(_VARIABLE.findall(text))


def substitute(value: Any, variables: Mapping[str, int]) -> Any:
    """`value` with its sizes, also those in nested tuples, made concrete."""
    if type(value) is tuple:
        return tuple(substitute(item, variables) for item in value)
    return compute(value, variables) if is_symbolic(value) else value


class Solution(NamedTuple):
    """`variable = (shapes[array][axis] - rest) // factor`, where `rest` uses earlier solutions."""

    variable: str
    array: int
    axis: int
    rest: Dim
    factor: int


def solve(shapes: Sequence[Shape]) -> list[Solution]:
    """How to read each variable off arrays of these shapes. Leaves out those that cannot be."""
    solutions: dict[str, Solution] = {}
    pending = [
        (index, axis, size)
        for index, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if is_symbolic(size)
    ]
    pending.sort(key=lambda entry: not str(entry[2]).isidentifier())
    for _ in pending:
        before = len(solutions)
        for index, axis, size in pending:
            unknown = variables_in(size) - solutions.keys()
            if len(unknown) != 1:
                continue
            [name] = unknown
            [variable] = jax.export.symbolic_shape(name, scope=size.scope)
            ones = dict.fromkeys(variables_in(size), 1)
            factor = compute(size, {**ones, name: 2}) - compute(size, ones)
            rest = size - factor * variable
            if factor and name not in variables_in(rest):
                solutions[name] = Solution(name, index, axis, rest, factor)
        if len(solutions) == before:
            break
    return list(solutions.values())


def bind(
    shapes: Sequence[Shape],
    measure: Callable[[int, int], Any],
    arithmetic: Arithmetic = _integer_arithmetic,
) -> dict[str, Any]:
    """The variables' values, given `measure(index, axis)`, the real length of an axis."""
    variables: dict[str, Any] = {}
    for name, index, axis, rest, factor in solve(shapes):
        value = measure(index, axis)
        if rest != 0:
            value = arithmetic("sub", value, compute(rest, variables, arithmetic))
        variables[name] = value if factor == 1 else arithmetic("floordiv", value, factor)
    return variables
