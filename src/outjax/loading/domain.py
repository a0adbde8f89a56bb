"""The sizes that a model's inputs may have: their shapes, and constraints on the free sizes."""

import math
import operator
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax

from outjax.ir import sizes
from outjax.ir.sizes import Dim

Point: TypeAlias = Mapping[str, int]  # a value for each free size

_SAMPLES = 60


def _on_sizes(name: str, left: Dim, right: Dim) -> Dim:
    if name in ("max", "min"):
        return (jax.core.max_dim if name == "max" else jax.core.min_dim)(left, right)
    return getattr(operator, name)(left, right)


class Domain:
    """It only ever narrows. `known` holds the values that the user's examples have."""

    def __init__(
        self, shapes: Sequence[Sequence[int | str]], constraints: Iterable[str], known: Point
    ) -> None:
        self._scope = jax.export.SymbolicScope()
        self.shapes = [tuple(map(self.parse, shape)) for shape in shapes]
        self.known = dict(known)
        self.lows: dict[str, int] = {}
        self.highs: dict[str, int] = {}
        self._relations: list[str] = []
        self._multiples: dict[str, tuple[str, int]] = {}  # a size's first name, and its factor
        for constraint in constraints:
            self.require(constraint)

    def parse(self, size: Any) -> Dim:
        [parsed] = jax.export.symbolic_shape(str(size), scope=self._scope)
        return parsed

    @property
    def names(self) -> list[str]:
        return sorted(sizes.variables_in(tuple(self.shapes)))

    @property
    def constraints(self) -> list[str]:
        return [
            *(f"{name} >= {low}" for name, low in self.lows.items()),
            *(f"{name} <= {high}" for name, high in self.highs.items()),
            *self._relations,
        ]

    def __str__(self) -> str:
        return f"{self.shapes} {self.constraints}"

    def symbolic_shapes(self) -> list[tuple[Dim, ...]]:
        scope = jax.export.SymbolicScope(self.constraints)
        specs = (", ".join(map(str, shape)) for shape in self.shapes)
        return [tuple(jax.export.symbolic_shape(spec, scope=scope)) for spec in specs]

    def allows(self, point: Point) -> bool:
        return min(point.values(), default=1) >= 1 and all(
            sizes.holds(constraint, point) for constraint in self.constraints
        )

    def near(self, value: int) -> dict[str, int]:
        """The point whose axes are nearest to this length, apart from what is known."""
        point = {}
        for name in self.names:
            own = max(value // self._multiples.get(name, (name, 1))[1], self.lows.get(name, 1))
            point[name] = self.known.get(name, min(own, self.highs.get(name, own)))
        return point

    @property
    def batches(self) -> set[str]:
        """The sizes of first axes."""
        return sizes.variables_in(tuple(shape[0] for shape in self.shapes if len(shape) > 1))

    def example(self) -> dict[str, int]:
        """A cheap point, at which windows move and sizes differ."""
        point = self.near(2)
        for n, name in enumerate(
            name for name in point if name not in {*self.known, *self.batches}
        ):
            more = point[name] + (n if name in self._multiples else point[name] + 17 + 2 * n)
            wider = point | {name: min(more, self.highs.get(name, more))}
            point = wider if self.allows(wider) else point
        return point

    def samples(self) -> Iterator[Point]:
        """Points at the bounds, close to them and far from them."""
        draw = random.Random(0)

        def value(name: str) -> int:
            low = self.lows.get(name, 1)
            high = self.highs.get(name, low + 5000)
            close = min(low + draw.randrange(9), high)
            return draw.choice([low, high, close, draw.randint(low, max(low, high))])

        points = ({name: value(name) for name in self.names} for _ in range(_SAMPLES))
        return filter(self.allows, points)

    def require(self, constraint: str) -> None:
        left, relation, right = (part.strip() for part in re.split("(>=|<=|==)", constraint))
        excess = (self.parse(left) - self.parse(right)) * (-1 if relation == "<=" else 1)
        if not (names := sizes.variables_in(excess)):
            return
        [name, *others] = sorted(names)
        slope = None if others else slope_of(excess, self.parse(name))
        if slope is None:
            self._relations += [constraint] * (constraint not in self._relations)
            return
        root = -sizes.compute(excess, {name: 0}) / slope
        if (slope > 0 or relation == "==") and root > self.lows.get(name, 1):
            self.lows[name] = math.ceil(root)
        if (slope < 0 or relation == "==") and root < self.highs.get(name, math.inf):
            self.highs[name] = math.floor(root)

    def settle(self) -> None:
        """Fix the sizes whose bounds meet."""
        while met := [name for name, high in self.highs.items() if high == self.lows.get(name, 1)]:
            self.substitute(met[0], self.highs[met[0]])

    def substitute(self, name: str, size: Dim) -> None:
        values = {other: self.parse(other) for other in self.names} | {name: self.parse(size)}

        def changed(old: Dim) -> Dim:
            return sizes.compute(old, values, _on_sizes)

        constraints = [re.split("(>=|<=|==)", text) for text in self.constraints]
        self.shapes = [tuple(map(changed, shape)) for shape in self.shapes]
        self.lows, self.highs, self._relations = {}, {}, []
        self.known.pop(name, None)
        for left, relation, right in constraints:
            left, right = changed(left.strip()), changed(right.strip())
            # JAX reads an equation as a rule for rewriting one term.
            if relation == "==" and not is_call(str(left)):
                self.require(f"{left} >= {right}")
                relation = "<="
            self.require(f"{left} {relation} {right}")

    def step(self, name: str, factor: int, value: int) -> None:
        """Keep the values that differ from `value` by a multiple of `factor`."""
        first, earlier = self._multiples.get(name, (name, 1))
        new, short = f"{first}_by_{earlier * factor}", -value % factor
        self._multiples[new] = first, earlier * factor
        if name in self.known:
            self.known[new] = (self.known[name] + short) // factor
        self.substitute(name, factor * self.parse(new) - short)


def slope_of(size: Dim, term: Dim) -> int | None:
    """`k`, if the size is `k * term` plus something that does not hold the term."""
    found = re.search(rf"(- ?)?(?:(\d+)\*)?(?<!\w){re.escape(str(term))}(?!\w)", str(size))
    if found is None:
        return None
    slope = int(found[2] or 1) * (-1 if found[1] else 1)
    return (
        None
        if re.search(rf"(?<!\w){re.escape(str(term))}(?!\w)", str(size - slope * term))
        else slope
    )


def calls_in(size: Dim) -> list[str]:
    """The `floordiv`, `mod`, `min` and `max` terms anywhere in a size, innermost first."""
    text, starts, calls = str(size), [], []
    for match in re.finditer(r"\w*\(|\)", text):
        if match[0] != ")":
            starts.append(match.start())
        elif text[start := starts.pop()] != "(":
            calls.append(text[start : match.end()])
    return calls


def is_call(text: str) -> bool:
    return calls_in(text)[-1:] == [text]
