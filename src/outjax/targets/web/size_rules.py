"""What free sizes demand of the inputs' shapes, as data that model.js evaluates."""

from collections.abc import Iterator
from typing import Any

import jax

from outjax.files.signature import Signature
from outjax.ir import sizes


def size_rules(signature: Signature) -> list[dict[str, Any]]:
    """Comparisons of sizes, each a number, ["axis", input, axis] or [operator, size, size]."""
    scope = jax.export.SymbolicScope()

    def parse(size: int | str) -> sizes.Dim:
        return jax.export.symbolic_shape(str(size), scope=scope)[0]

    def tree(*parts: Any) -> list[Any]:
        return list(parts)

    shapes = [tuple(map(parse, port.shape)) for port in signature.inputs]
    variables = sizes.bind(shapes, lambda index, axis: tree("axis", index, axis), tree)

    def side(size: Any) -> Any:
        if isinstance(size, sizes.Axis):
            return tree("axis", *size)
        return sizes.compute(size, variables, tree)

    names = [port.name for port in signature.inputs]
    rules = []
    for rule in sizes.requirements(shapes, signature.constraints, names):
        left, right = side(rule.left), side(rule.right)
        ports = sorted({*_ports_in(left), *_ports_in(right)})
        sides = {"left": left, "relation": rule.relation, "right": right}
        rules.append({"text": rule.text, **sides, "ports": ports})
    return rules


def _ports_in(size: Any) -> Iterator[int]:
    match size:
        case ["axis", index, _]:
            yield index
        case [_, left, right]:
            yield from _ports_in(left)
            yield from _ports_in(right)
