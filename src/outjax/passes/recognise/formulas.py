"""A normal form for functions of one variable: a polynomial in it and in nested calls.

Two spellings with one normal form are the same function, whatever their brackets and order.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import TypeAlias

Monomial: TypeAlias = frozenset[tuple[Hashable, int]]
Operand: TypeAlias = "Formula | float"
_MOST_TERMS = 24


class TooComplex(Exception):
    """No activation has a formula this long."""


class Formula:
    """Coefficients are compared to `digits` significant figures."""

    def __init__(self, terms: Iterable[tuple[Monomial, float]], digits: int) -> None:
        totals: dict[Monomial, float] = defaultdict(float)
        for monomial, coefficient in terms:
            totals[monomial] += coefficient
        self.terms = {monomial: value for monomial, value in totals.items() if value != 0}
        self.digits = digits
        if len(self.terms) > _MOST_TERMS:
            raise TooComplex

    @classmethod
    def variable(cls, digits: int) -> "Formula":
        return cls([(frozenset([("x", 1)]), 1)], digits)

    @property
    def key(self) -> Hashable:
        return frozenset(
            (term, f"{value:.{self.digits - 1}e}") for term, value in self.terms.items()
        )

    def lift(self, value: Operand) -> "Formula":
        return value if isinstance(value, Formula) else Formula([(frozenset(), value)], self.digits)

    def atom(self, *identity: Hashable) -> "Formula":
        return Formula([(frozenset([(identity, 1)]), 1)], self.digits)

    def __add__(self, other: Operand) -> "Formula":
        return Formula([*self.terms.items(), *self.lift(other).terms.items()], self.digits)

    def __mul__(self, other: Operand) -> "Formula":
        products = (
            (frozenset((Counter(dict(left)) + Counter(dict(right))).items()), a * b)
            for left, a in self.terms.items()
            for right, b in self.lift(other).terms.items()
        )
        return Formula(products, self.digits)

    def __neg__(self) -> "Formula":
        return self * -1

    def __sub__(self, other: Operand) -> "Formula":
        return self + -self.lift(other)

    def __truediv__(self, other: Operand) -> "Formula":
        other = self.lift(other)
        if other.terms.keys() == {frozenset()}:
            return self * (1 / other.terms[frozenset()])
        return self * other.call("reciprocal")

    def call(self, name: str) -> "Formula":
        return self.atom(name, self.key)

    def _is_negated(self) -> bool:
        """Picks one of `p` and `-p`, for the functions that relate the two."""
        return sum(self.terms.values()) < 0

    def odd(self, name: str) -> "Formula":
        return -(-self).call(name) if self._is_negated() else self.call(name)

    def extreme(self, name: str, other: Operand) -> "Formula":
        return self.atom(name, frozenset([self.key, self.lift(other).key]))

    def if_positive(self, then: Operand, otherwise: Operand) -> "Formula":
        """Ignores which side zero falls on: activations are continuous."""
        if self._is_negated():
            return (-self).if_positive(otherwise, then)
        return self.atom("if", self.key, self.lift(then).key, self.lift(otherwise).key)
