"""Inferring the bounds that a model puts on its free sizes, which files do not state.

The model is traced with free sizes. Where an operator fails, it alone is tried at many fixed
sizes, the domain is narrowed to those that suit it, and the trace starts again.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax

from outjax.errors import OutjaxError, Refusal
from outjax.files.description import LoadError
from outjax.frontend.compat import equations
from outjax.ir import sizes
from outjax.ir.sizes import Dim
from outjax.loading.domain import Domain, Point, calls_in, slope_of
from outjax.loading.obstacles import SURVEY, Obstacle, note_obstacle, obstacle_behind
from outjax.loading.values import from_sizes

Test: TypeAlias = Callable[[Point], bool]

_MOST_TRACES = 100
_LARGEST = 1 << 21
_LONGEST_PERIOD = 128
_USUAL = (256, 128, 64, 32, 224, 16, 512, 1024, 8, 4, 2)
_MOST_SCANNED = 700
_UNDECIDED = re.compile(r"comparison '(.+?)' (>=|<=|>|<) '(.+?)' is inconclusive")


class NeedsFixedSizes(Exception):
    """No bounds will do. The model's own error is the cause."""

    def __init__(self, names: Sequence[str], point: Point) -> None:
        self.names, self.point = names, point


class _Narrowed(BaseException):
    """Ends a trace whose domain has just changed. No interpreter catches it."""


class Survey:
    def __init__(self, domain: Domain) -> None:
        self.domain, self._narrows = domain, False
        self.failing: dict[str, bool] = {}  # by operator, whether it suits no allowed size

    @contextlib.contextmanager
    def holding(self, narrows: bool = False) -> Iterator[None]:
        """Inside, interpreters take the domain for granted."""
        token, self._narrows = SURVEY.set(self), narrows
        try:
            yield
        finally:
            SURVEY.reset(token)

    def infer(self, function: Callable[..., Any], dtypes: Sequence[Any]) -> None:
        """Narrow the domain until the function traces."""
        for traces in itertools.count():
            self.domain.settle()
            if not self.domain.names and not traces:
                return
            shapes, self.failing = self.domain.symbolic_shapes(), {}
            try:
                with self.holding(narrows=True):
                    jaxpr = jax.make_jaxpr(function)(*map(jax.ShapeDtypeStruct, shapes, dtypes))
                self._check_reshapes(jaxpr)
                return
            except _Narrowed:
                continue
            except OutjaxError as error:
                obstacle = obstacle_behind(error)
                if obstacle is None or not self._is_about_ours(obstacle.sizes):
                    raise
                if traces >= _MOST_TRACES or not self._pass(obstacle, str(error)):
                    if (point := self._suiting(obstacle.sizes, obstacle.passes_at)) is None:
                        raise
                    raise NeedsFixedSizes(self._names(obstacle.sizes), point) from error

    def _check_reshapes(self, jaxpr: Any) -> None:
        """JAX takes a reshape of free sizes on trust."""
        points = list(self.domain.samples())
        for eqn in equations(jaxpr):
            if eqn.primitive.name != "reshape":
                continue
            old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
            excess = math.prod(old) - math.prod(new)
            if excess != 0 and any(sizes.compute(excess, point) for point in points):
                error = LoadError(f"The model reshapes {old} to {new}.")
                obstacle = Obstacle("a reshape", [from_sizes(old), from_sizes(new)], _same_size)
                note_obstacle(error, lambda: obstacle)  # noqa: B023
                raise error

    def expect(self, larger: Dim, smaller: Dim) -> None:
        def holds(point: Point) -> bool:
            return sizes.compute(larger, point) >= sizes.compute(smaller, point)

        if (
            self._is_about_ours((larger, smaller))
            and self._narrows
            and self._changes(lambda: self._bound([larger, smaller], holds))
        ):
            raise _Narrowed

    def rules_out(self, obstacle: Obstacle, is_optional: bool) -> bool:
        """Of two branches that want different sizes, one that wants only the smaller gives way."""
        if not self._is_about_ours(obstacle.sizes):
            return False
        domain = self.domain
        middle = domain.near(_USUAL[0])
        middle |= {name: (domain.lows.get(name, 1) + n) // 2 for name, n in domain.highs.items()}
        is_bounded = not domain.highs.keys().isdisjoint(self._names(obstacle.sizes))
        if is_optional and is_bounded and self._narrows and not obstacle.passes_at(middle):
            before = str(domain)
            self._bound(
                obstacle.sizes, lambda at: not obstacle.passes_at(at), middle | domain.known
            )
            if str(domain) != before:
                raise _Narrowed
        if obstacle.label not in self.failing:
            self.failing[obstacle.label] = self._suiting(obstacle.sizes, obstacle.passes_at) is None
        return self.failing[obstacle.label]

    def _is_about_ours(self, involved: Sequence[Dim]) -> bool:
        """Rather than about fixed sizes alone, or a count that depends on values."""
        names = sizes.variables_in(tuple(involved))
        return bool(names) and names <= set(self.domain.names)

    def _changes(self, narrow: Callable[[], Any]) -> bool:
        before = str(self.domain)
        narrow()
        return str(self.domain) != before

    def _pass(self, obstacle: Obstacle, message: str) -> bool:
        """Whether some narrowing was found, of which the widest kinds come first."""
        involved, passes = obstacle.sizes, obstacle.passes_at
        return (
            self._changes(lambda: self._relate(involved, passes))
            or self._changes(lambda: self._bound(involved, passes))
            or self._changes(lambda: self._decide(message))
            or self._changes(lambda: self._state_identity(involved))
        )

    def _names(self, involved: Sequence[Dim]) -> list[str]:
        return sorted(sizes.variables_in(tuple(involved)))

    def _suiting(self, involved: Sequence[Dim], passes: Test) -> Point | None:
        """A point that passes. Round and large lengths come first, and the user's stay."""
        domain = self.domain
        names = [name for name in self._names(involved) if name not in domain.known]
        stated = sorted({n for n in involved if isinstance(n, int) and n > 1}, reverse=True)
        multiples = [n * factor for factor in (2, 4, 8, 16, 32) for n in stated]
        groups = [names, *([name] for name in names), *itertools.combinations(names, 2)]
        usual = domain.near(_USUAL[0])
        # An axis of 1 suits nearly anything, by broadcasting, so it is the last resort.
        scanned = range(3, _MOST_SCANNED)
        rounds = [(2, x) for x in (_USUAL, stated, multiples, scanned)]
        for (least, lengths), group in itertools.product(
            [*rounds, (1, _USUAL), (1, [1]), (1, scanned)], groups
        ):
            moving = [size for size in involved if not sizes.variables_in(size).isdisjoint(group)]
            for near in map(domain.near, lengths):
                point = usual | {name: near[name] for name in group}
                is_long = all(sizes.compute(size, point) >= least for size in moving)
                if (is_long or least == 1) and domain.allows(point) and passes(point):
                    return point
        return None

    def _relate(self, involved: Sequence[Dim], passes: Test) -> None:
        """Find a size that follows from others, as a mask's length does from a cache's."""
        domain = self.domain
        free = [domain.parse(size) for size in involved if sizes.is_symbolic(size)]
        start = domain.near(_USUAL[0] // 8)
        spread = {name: value + 10 * n + 1 for n, (name, value) in enumerate(start.items())}
        points = [point for point in (start, spread) if domain.allows(point)]
        places = {
            str(size): (n, axis)
            for n, shape in reversed(list(enumerate(domain.shapes)))
            for axis, size in enumerate(shape)
        }

        def is_same_axis(pair: tuple[Dim, Dim]) -> bool:
            own, other = (places.get(str(size)) for size in pair)
            return own is not None and other is not None and own[1] == other[1]

        # Later inputs follow earlier ones.
        free.sort(key=lambda size: places.get(str(size), (0, 0)), reverse=True)
        for own, other in sorted(itertools.permutations(free, 2), key=is_same_axis, reverse=True):
            if (name := str(own)) not in domain.names or name in sizes.variables_in(other):
                continue
            if name in domain.known and sizes.compute(other, start) != start[name]:
                continue

            def passes_off_by(offset: int, point: Point) -> bool:
                return passes({**point, name: sizes.compute(other, point) + offset})  # noqa: B023

            offsets = (1, 3) if is_same_axis((own, other)) else (1, 2, 3, 4, 8, 32, 128, 420)
            if (
                points
                and all(passes_off_by(0, point) for point in points)
                and not any(passes_off_by(offset, points[-1]) for offset in offsets)
            ):
                domain.substitute(name, other)
                return

    def _bound(self, involved: Sequence[Dim], passes: Test, start: Point | None = None) -> None:
        """Walk along each size from a point that passes, to find its period or its bounds."""
        domain = self.domain
        if (start := start or self._suiting(involved, passes)) is None or not passes(start):
            return
        point = dict(start)
        for name in self._names(involved):

            def suits(value: int) -> bool:
                moved = {**point, name: value}  # noqa: B023
                return not domain.allows(moved) or passes(moved)

            value, high = point[name], domain.highs.get(name, _LARGEST)
            above = _first_failure(suits, value, high)
            if above is not None and (period := _period(suits, value, above, high)):
                domain.step(name, period, value)
                return
            if above is not None:
                domain.require(f"{name} <= {above - 1}")
            if (below := _first_failure(suits, value, domain.lows.get(name, 1))) is not None:
                domain.require(f"{name} >= {below + 1}")

    def _decide(self, message: str) -> None:
        """A comparison that JAX could not make goes the way that it does at usual sizes."""
        if found := _UNDECIDED.search(message):
            left, right = (found[1], found[3]) if found[2] in (">=", "<") else (found[3], found[1])
            excess = self.domain.parse(left) - self.domain.parse(right)
            holds = sizes.compute(excess, self.domain.near(_USUAL[0])) >= 0
            excess = excess if holds else -1 - excess
            if not self._changes(
                lambda: self._bound([excess], lambda point: sizes.compute(excess, point) >= 0)
            ):
                self.domain.require(f"{excess} >= 0")

    def _state_identity(self, involved: Sequence[Dim]) -> None:
        """Tell JAX what holds throughout the domain, and it cannot prove."""
        domain, points = self.domain, list(self.domain.samples())
        free = [domain.parse(size) for size in involved if sizes.is_symbolic(size)]

        def values(size: Dim) -> set[int]:
            return {sizes.compute(size, point) for point in points}

        calls = list(map(domain.parse, dict.fromkeys(x for size in free for x in calls_in(size))))
        pairs = (*itertools.combinations(calls, 2), *itertools.combinations(free, 2))
        for size in (*calls, *(a - b for a, b in pairs)):
            if len(found := values(size)) != 1:
                continue
            zero = size - found.pop()
            for call in sorted(calls_in(zero), key=len, reverse=True):
                if (slope := slope_of(zero, term := domain.parse(call))) in (1, -1):
                    domain.require(f"{call} == {term - slope * zero}")
                    return


def _same_size(shapes: Sequence[Any]) -> None:
    if math.prod(shapes[0].tolist()) != math.prod(shapes[1].tolist()):
        raise Refusal("changes the number of elements")


def _first_failure(suits: Callable[[int], bool], start: int, end: int) -> int | None:
    """On the way from `start` to `end`: looked for closely at first, and then in long strides."""
    sign, span = (1 if end > start else -1), abs(end - start)
    good = 0
    strides = (*range(1, 10), *(2**n + 1 for n in range(4, _LARGEST.bit_length())))
    for distance in sorted({min(stride, span) for stride in strides} | {span}):
        if not suits(start + sign * distance):
            while distance - good > 1:
                middle = (good + distance) // 2
                good, distance = (
                    (middle, distance) if suits(start + sign * middle) else (good, middle)
                )
            return start + sign * distance
        good = distance
    return None


def _period(suits: Callable[[int], bool], start: int, failure: int, end: int) -> int | None:
    for period in range(2, _LONGEST_PERIOD + 1):
        beyond = (failure - start) // period + 1
        values = [start + period * k for k in (beyond, *range(1, _LONGEST_PERIOD))]
        if values[0] <= end and all(map(suits, values)):
            return period
    return None
