"""Advice for a function that JAX traces at fixed sizes and not at free ones.

JAX reports that in many ways, so the sizes to blame and the remedy are found by tracing again.
"""

import functools
import itertools
import linecache
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from outjax.errors import Problem, TraceError
from outjax.frontend.mistakes import first_line, root_cause
from outjax.ir import sizes

_MOST_TRACES = 24
_LARGEST = 2**31 - 1
_COMPARISON = re.compile(r"comparison '(.+?)' ([<>]=?) '(.+?)'")
# What to write instead, by a word in the user's line.
_SPELLINGS = {
    "searchsorted|digitize": 'pass method="compare_all"',
    "associative_scan": "use lax.scan, or lax.cumsum and its kin",
    r"\binterp\b": 'find the interval by jnp.searchsorted with method="compare_all"',
    r"convolve|correlate": "use lax.conv_general_dilated",
    r"linspace": "scale jnp.arange",
    r"\blen\(": "use x.shape[0] for len(x)",
    r"\bfor .* in\b": "loop with lax.scan or lax.fori_loop",
    r"\b(np|numpy|math)\.|\*\*": "compute on jnp.asarray(size), with jax.numpy",
}


@dataclass(frozen=True)
class Change:
    """Other expressions in place of some sizes, and further constraints."""

    sizes: Mapping[str, str] = field(default_factory=dict)
    constraints: tuple[str, ...] = ()

    def __add__(self, other: "Change") -> "Change":
        return Change({**self.sizes, **other.sizes}, (*self.constraints, *other.constraints))

    def applied(self, text: str) -> str:
        return re.sub(r"\w+", lambda word: self.sizes.get(word[0], word[0]), text)

    def scope(self, constraints: Iterable[str]) -> Any:
        rules = (*map(self.applied, constraints), *self.constraints)
        return jax.export.SymbolicScope([x for x in rules if sizes.variables_named(x)])


# Traces with a change, and gives the error if there is one.
Attempt = Callable[[Change], Exception | None]


def _said(error: Exception) -> str:
    return str(root_cause(error.__cause__ or error))


def _bound(name: str, holds: Callable[[int], bool], value: int) -> Iterator[str]:
    """The widest bound on one size, round its example, within which a comparison holds."""
    for relation, outer in (("<=", _LARGEST), (">=", 1)):
        inner = value
        if not holds(outer):
            while abs(outer - inner) > 1:
                middle = (inner + outer) // 2
                inner, outer = (middle, outer) if holds(middle) else (inner, middle)
            yield f"{name} {relation} {inner}"


def _settling(left: str, relation: str, right: str, example: Mapping[str, int]) -> Iterator[str]:
    """Constraints that decide a comparison as the example does."""
    if relation[0] == ">":
        left, right = right, left
    gap = 0 if relation.endswith("=") else 1
    rule = f"{right} >= {left}" + " + 1" * gap
    if not sizes.holds(rule, example):
        rule = f"{left} >= {right}" + " + 1" * (1 - gap)
    names = [name for name in example if name in sizes.variables_named(rule)]
    if len(names) == 1:
        [name] = names
        yield from _bound(name, lambda n: sizes.holds(rule, {name: n}), example[name])
    yield rule


def _proposals(message: str, example: Mapping[str, int], so_far: Change) -> Iterator[Change]:
    example = {
        name: value // int(so_far.sizes.get(name, "1").partition("*")[0])
        for name, value in example.items()
    }
    if comparison := _COMPARISON.search(message):
        left, relation, right = comparison.groups()
        yield from (Change({}, (x,)) for x in _settling(left, relation, right, example))
        return
    words = re.findall(r"\w+", message.partition("\n\nThis error")[0])
    names = [name for name in example if name in words]
    numbers = sorted({int(word) for word in words if word.isdecimal()} - {0, 1})
    divides = re.search(r"\bmod\b|floordiv|divi", message)
    for number in numbers if divides and so_far == Change() else ():
        rests = {name: f" + {example[name] % number}".replace(" + 0", "") for name in names}
        yield Change({name: f"{number}*{name}{rest}" for name, rest in rests.items()})
    for number, name in itertools.product(numbers[::-1], names):
        for bound in (number, number + 1) if number < example[name] else (number,):
            relations = [x for x in ("<=", ">=") if sizes.holds(f"{name} {x} {bound}", example)]
            yield from (Change({}, (f"{name} {x} {bound}",)) for x in relations)


def _working_change(
    error: Exception, example: Mapping[str, int], attempt: Attempt
) -> Change | None:
    """Depth first, through each change that gets the trace past the error before it."""
    budget = iter(range(_MOST_TRACES))

    def search(message: str, so_far: Change) -> Change | None:
        for change, _ in zip(_proposals(message, example, so_far), budget):
            if not (change.sizes or set(change.constraints) - set(so_far.constraints)):
                continue
            if (later := attempt(so_far + change)) is None:
                return so_far + change
            moved_on = isinstance(later, TraceError) and _said(later) != message
            if moved_on and (found := search(_said(later), so_far + change)):
                return found
        return None

    found = search(_said(error), Change())
    for constraint in found.constraints[:-1] if found else ():
        assert found
        fewer = Change(found.sizes, tuple(x for x in found.constraints if x != constraint))
        found = found if attempt(fewer) else fewer
    return found


def _fixing(names: Iterable[str], example: Mapping[str, int]) -> Change:
    return Change({name: str(example[name]) for name in names})


def advice(
    error: TraceError, example: Mapping[str, int], constraints: Iterable[str], attempt: Attempt
) -> Exception:
    """`example` has the free sizes' values. Gives the error to raise."""
    if (even_so := attempt(_fixing(example, example))) is not None:
        return even_so if isinstance(even_so, TraceError) else error
    to_fix = functools.reduce(
        lambda names, name: names if attempt(_fixing(names - {name}, example)) else names - {name},
        example if len(example) > 1 else (),
        set(example),
    )
    names = " and ".join(name for name in example if name in to_fix)
    cause, source = root_cause(error.__cause__ or error), getattr(error.args[0], "source", None)
    if change := _working_change(error, example, attempt):
        written = " and ".join(f"{new} for {name}" for name, new in change.sizes.items())
        bounds = ", ".join(f'"{x}"' for x in (*constraints, *change.constraints))
        steps = [f"write {written} in shapes"] if written else []
        remedies = [
            " and ".join(steps + [f"pass constraints=[{bounds}]"] * bool(change.constraints))
        ]
    else:
        context = linecache.getline(source.file, source.line) if source else ""
        remedies = [text for words, text in _SPELLINGS.items() if re.search(words, context)][:1]
    remedy = ", or ".join([*remedies, f"leave {names} fixed"])
    subject = f"the size{'s' * (len(to_fix) > 1)} {names}"
    summary = f"JAX cannot trace this with {subject} free: {first_line(cause)}"
    return TraceError(str(Problem(summary, source, f"{remedy[0].upper()}{remedy[1:]}.")))
