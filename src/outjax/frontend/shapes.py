"""Shape specs: reading them, holding them to the examples, and finding other sizes that fit."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from outjax.errors import UsageError
from outjax.ir import Shape, sizes


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def one_for_each(shapes: Any, args: tuple) -> tuple:
    """One entry for each argument."""
    if isinstance(shapes, str | dict) and len(args) == 1:
        shapes = (shapes,)
    if shapes is None:
        shapes = (None,) * len(args)
    if not isinstance(shapes, tuple | list) or len(shapes) != len(args):
        raise UsageError(f"shapes={shapes!r} needs one entry for each of {len(args)} arguments.")
    return tuple(shapes)


def specs_by_leaf(shapes: Any, args: tuple) -> list[str | None]:
    """One spec for each leaf of the arguments."""
    shapes = one_for_each(shapes, args)
    specs: list[Any] = []
    try:
        jax.tree.map(
            lambda spec, subtree: specs.extend([spec] * len(jax.tree.leaves(subtree))),
            shapes,
            args,
            is_leaf=lambda spec: spec is None,
        )
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"shapes={shapes!r} does not follow the arguments' structure: {_first_line(error)}\n"
            '  Give each argument None, a string such as "b, 8", or a pytree of these.'
        ) from None
    if not all(spec is None or isinstance(spec, str) for spec in specs):
        raise UsageError(f'shapes={shapes!r} may hold only None and strings such as "b, 8".')
    return specs


def resolve_shapes(
    names: Sequence[str],
    specs: Sequence[str | None],
    examples: Sequence[Shape],
    constraints: Sequence[str],
) -> tuple[list[Shape], dict[str, int]]:
    """Each input's symbolic shape, and the free sizes' values in the examples."""
    scopes = [size.scope for shape in examples for size in shape if sizes.is_symbolic(size)]
    try:
        scope = scopes[0] if scopes else jax.export.SymbolicScope(tuple(constraints))
    except ValueError as error:
        raise UsageError(f"Cannot read constraints={constraints!r}: {_first_line(error)}") from None
    shapes, quotes = [], []
    for name, spec, example in zip(names, specs, examples):
        quotes.append(f'"{spec}" for {name}, whose example has the shape {example}')
        try:
            parsed = example if spec is None else _parse(spec, example, scope)
        except (ValueError, IndexError, jax.errors.InconclusiveDimensionOperation) as error:
            raise UsageError(f"Cannot use the spec {quotes[-1]}: {_first_line(error)}") from None
        if len(parsed) != len(example):
            raise UsageError(f"The spec {quotes[-1]}, has {len(parsed)} axes.")
        shapes.append(parsed)
    solved = {solution.variable for solution in sizes.solve(shapes)}
    if unknown := sorted(sizes.variables_in(tuple(shapes)) - solved):
        raise UsageError(
            f"The size {unknown[0]} cannot be read off the inputs' shapes.\n"
            f"  Let some axis be {unknown[0]}, or a multiple of it plus known sizes."
        )
    if scopes:
        start = dict.fromkeys(sorted(solved), 1)
        return shapes, next(other_sizes(start, constraints), start)
    variables = sizes.bind(shapes, lambda index, axis: examples[index][axis])
    values = ", ".join(f"{name} = {value}" for name, value in variables.items())
    for shape, example, quote in zip(shapes, examples, quotes):
        too_small = any(variables[name] < 1 for name in sizes.variables_in(shape))
        if too_small or sizes.substitute(shape, variables) != example:
            raise UsageError(
                f"The spec {quote}, contradicts the examples, which give {values}."
                + (" A free size is at least 1." if too_small else "")
            )
    for constraint in constraints:
        if not sizes.holds(constraint, variables):
            raise UsageError(f'The examples give {values}, which breaks "{constraint}".')
    return shapes, variables


def _parse(spec: str, example: Shape, scope: Any) -> Shape:
    return tuple(jax.export.symbolic_shape(spec, like=example, scope=scope))


def other_sizes(variables: Mapping[str, int], constraints: Sequence[str]) -> Iterator[dict]:
    """Other values for the free sizes that meet the constraints, the most telling first."""
    names = list(variables)
    distinct = [{name: variables[name] + n + 1 for n, name in enumerate(names)}]
    nearby = [
        [value + step for step in (1, -1, value, 2, 4, 8, 16, 32, 64, 128, 0) if value + step > 0]
        for value in variables.values()
    ]
    searched = itertools.islice(itertools.product(*nearby), 20_000)
    for candidate in itertools.chain(distinct, (dict(zip(names, found)) for found in searched)):
        if candidate != variables and all(sizes.holds(text, candidate) for text in constraints):
            yield candidate


def smallest_sizes(variables: Mapping[str, int], constraints: Sequence[str]) -> Iterator[dict]:
    """Values up to the given ones that meet the constraints, the smallest first."""

    def fits(candidate: Mapping[str, int]) -> bool:
        return all(sizes.holds(text, candidate) for text in constraints)

    floor = 1
    while floor <= max(variables.values()):
        candidate = {name: min(floor, value) for name, value in variables.items()}
        if not fits(candidate):
            candidate = dict(variables)
            for name in [*variables] * 2:  # lowering one may free another
                values = range(min(floor, candidate[name]), candidate[name] + 1)
                candidate[name] = next(n for n in values if fits({**candidate, name: n}))
        yield candidate
        floor += max(1, floor // 2)
