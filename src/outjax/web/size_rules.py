"""What free sizes demand of the inputs' shapes, as data that model.js evaluates."""

from collections.abc import Iterator
from typing import Any

import jax

from outjax.ir import sizes
from outjax.signature import Signature


def size_rules(signature: Signature) -> list[dict[str, Any]]:
    """Comparisons of sizes, each a number, ["axis", input, axis] or [operator, size, size]."""
    scope = jax.export.SymbolicScope()

    def parse(size: int | str) -> sizes.Dim:
        return jax.export.symbolic_shape(str(size), scope=scope)[0]

    def tree(*parts: Any) -> list[Any]:
        return list(parts)

    shapes = [tuple(map(parse, port.shape)) for port in signature.inputs]
    variables = sizes.bind(shapes, lambda index, axis: tree("axis", index, axis), tree)
    rules = [(f"{name} >= 1", value, ">=", 1) for name, value in variables.items()]
    for index, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            given, wanted = tree("axis", index, axis), sizes.compute(size, variables, tree)
            if sizes.is_symbolic(size) and given != wanted:
                text = f"that axis {axis} of {signature.inputs[index].name} is {size}"
                rules.append((text, given, "==", wanted))
    for constraint in signature.constraints:
        left, relation, right = sizes.split_constraint(constraint)
        sides = tuple(map(parse, (left, right)))
        if sizes.variables_in(sides) <= variables.keys():
            first, second = (sizes.compute(side, variables, tree) for side in sides)
            rules.append((constraint, first, relation, second))
    return [
        {
            "text": text,
            "left": left,
            "relation": relation,
            "right": right,
            "ports": sorted({*_ports_in(left), *_ports_in(right)}),
        }
        for text, left, relation, right in rules
    ]


def _ports_in(size: Any) -> Iterator[int]:
    match size:
        case ["axis", index, _]:
            yield index
        case [_, left, right]:
            yield from _ports_in(left)
            yield from _ports_in(right)
