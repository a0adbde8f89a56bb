"""Positions in a buffer, as sums that keep their constant part apart."""

from typing import NamedTuple, TypeAlias

from outjax.codegen.loops.ir import Value

Terms: TypeAlias = tuple[tuple[Value, int], ...]


class Affine(NamedTuple):
    """`constant + sum(value * scale)`. Values of outer blocks come first, so their sum hoists."""

    terms: Terms
    constant: int = 0


Index: TypeAlias = Affine | int


def variable(value: Value) -> Index:
    return int(value.attr) if value.op == "constant" else Affine(((value, 1),))


def add(x: Index, y: Index) -> Index:
    if isinstance(x, int):
        return x + y if isinstance(y, int) else Affine(y.terms, y.constant + x)
    if isinstance(y, int):
        return Affine(x.terms, x.constant + y)
    scales = dict(x.terms)
    for value, scale in y.terms:
        scales[value] = scales.get(value, 0) + scale
    terms = sorted((term for term in scales.items() if term[1]), key=lambda term: term[0].depth)
    constant = x.constant + y.constant
    return Affine(tuple(terms), constant) if terms else constant


def times(x: Index, factor: int) -> Index:
    if isinstance(x, int) or factor == 0:
        return x * factor if isinstance(x, int) else 0
    return Affine(tuple((value, scale * factor) for value, scale in x.terms), x.constant * factor)


def split(x: Index) -> tuple[Terms, int]:
    return ((), x) if isinstance(x, int) else x
