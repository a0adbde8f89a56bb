"""The table of results in the docs. A run replaces its own rows and keeps the others."""

import re
from collections import Counter
from collections.abc import Sequence

import jax

from benchmarks import tables
from conformance.verdicts import Verdict

_PAGE, _MARKER = "support.md", "conformance"
_OUTCOMES = ("Passed", "Refused", "Wrong", "Failed")
_HEADER = ("Target", "Cases", "JAX", "Run", *_OUTCOMES, "Whole groups", "Other groups")
_KEY_COLUMNS = 3

Row = tuple[str, ...]


def summarise(target: str, cases: str, verdicts: Sequence[tuple[str, Verdict]]) -> Row:
    """One row, from each case's group and verdict."""
    ran = [(group, v.outcome) for group, v in verdicts if v.outcome != "skipped"]
    counts = Counter(outcome for _, outcome in ran)
    lacking = Counter(group for group, outcome in ran if outcome != "passed")
    sizes = Counter(group for group, _ in ran)
    return (
        *(target, cases, jax.__version__, str(len(ran))),
        # Rounded down, so that 100% means all.
        f"{counts['passed']} ({1000 * counts['passed'] // max(1, len(ran)) / 10}%)",
        *(str(counts[outcome]) for outcome in ("refused", "wrong", "failed")),
        f"{len(sizes) - len(lacking)} of {len(sizes)}",
        ", ".join(f"{x} ({sizes[x] - lacking[x]} of {sizes[x]})" for x in sorted(lacking)),
    )


def render(rows: Sequence[Row]) -> str:
    return tables.table(_HEADER, rows)


def publish(rows: Sequence[Row]) -> None:
    text = (tables.DOCS / _PAGE).read_text()
    _, section, _ = re.split(f"<!-- /?{_MARKER} -->", text)
    lines = section.strip().splitlines()[2:]
    earlier = [tuple(cell.strip() for cell in line.split("|")[1:-1]) for line in lines]
    merged = {row[:_KEY_COLUMNS]: row for row in (*earlier, *rows)}
    tables.publish(_PAGE, _MARKER, render(sorted(merged.values())))
