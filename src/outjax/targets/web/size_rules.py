"""Free sizes, and what they demand of the inputs' shapes, as data that model.js evaluates."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from outjax.files.signature import Signature
from outjax.ir import sizes
from outjax.ir.sizes import tree


def size_tree(shapes: Sequence[sizes.Shape]) -> Callable[[Any], Any]:
    """Gives a size as a number, ["axis", input, axis] or [operator, size, size]."""
    variables = sizes.bind(shapes, lambda index, axis: tree("axis", index, axis), tree)

    def as_tree(size: Any) -> Any:
        if isinstance(size, sizes.Axis):
            return tree("axis", *size)
        return sizes.compute(size, variables, tree)

    return as_tree


def size_rules(signature: Signature) -> list[dict[str, Any]]:
    """Comparisons of sizes."""
    scope = jax.export.SymbolicScope()

    def parse(size: int | str) -> sizes.Dim:
        return jax.export.symbolic_shape(str(size), scope=scope)[0]

    shapes = [tuple(map(parse, port.shape)) for port in signature.inputs]
    side = size_tree(shapes)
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
