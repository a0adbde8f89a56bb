"""What an export tells its caller."""

import html
import itertools
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from outjax.files.signature import MAIN, Signature

LAYERS_NAMED = 5


def format_size(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


@dataclass(frozen=True, repr=False)
class Report:
    """A written file. Print it, or show it in a notebook."""

    path: Path
    format: str
    size: int  # in bytes, of everything written
    # The largest absolute difference from JAX, or `differing` if no output is a float.
    error: float | None  # None if not checked
    signatures: dict[str, Signature]
    high_level_ops: Counter[str] = field(default_factory=Counter)
    operators: Counter[str] = field(default_factory=Counter)  # in the runtime's own names
    near_misses: list[str] = field(default_factory=list)  # patterns left in pieces, and why
    unused_inputs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    reference: str = field(default="JAX", kw_only=True)  # what the error is measured against
    differing: float | None = None  # of a lossy file's integer outputs, the share that is not JAX's
    relative_error: float | None = None  # a lossy file's worst RMS error over an output's spread
    # What each quantised layer loses by itself, the worst first. The names suit `keep_float`.
    layer_errors: dict[str, float] = field(default_factory=dict)

    def _title(self) -> str:
        return f"{self.path} ({self.format}, {format_size(self.size)})"

    def _rows(self) -> list[tuple[str, list[str]]]:
        rows = []
        for name, signature in self.signatures.items():
            prefix = "" if name == MAIN else f"{name} "
            rows.append((f"{prefix}inputs", list(map(str, signature.inputs))))
            rows.append((f"{prefix}outputs", list(map(str, signature.outputs))))
            if signature.state_is_internal:
                rows.append((f"{prefix}state", [str(x.port) for x in signature.state]))
        rows += [
            ("unused inputs", [", ".join(self.unused_inputs)]),
            ("high-level ops", [_counted(self.high_level_ops)]),
            ("near misses", self.near_misses),
            ("operators", [_counted(self.operators)]),
            (f"error against {self.reference}", self._errors()),
            ("layers that lose most", self._worst_layers()),
            ("notes", self.notes),
        ]
        return [(label, lines) for label, lines in rows if any(lines)]

    def _errors(self) -> list[str]:
        if self.error is None:
            return ["not checked"]
        lines = []
        if self.relative_error is not None:
            share = f"{100 * self.relative_error:.3g}%"
            lines.append(f"at most {self.error:.2g}, with an RMS of {share} of the spread")
        if self.differing is not None:
            lines.append(f"{100 * self.differing:.3g}% of the integer values differ")
        return lines or [f"at most {self.error:.2g}"]

    def _worst_layers(self) -> list[str]:
        worst = itertools.islice(self.layer_errors.items(), LAYERS_NAMED)
        return [f"{name}  {100 * error:.2g}%" for name, error in worst]

    def __repr__(self) -> str:
        rows = self._rows()
        width = max(len(label) for label, _ in rows)
        lines = [
            f"  {label if n == 0 else '':<{width}}  {line}"
            for label, entries in rows
            for n, line in enumerate(part for entry in entries for part in _wrapped(entry, width))
        ]
        return "\n".join([self._title(), *lines])

    def _repr_html_(self) -> str:
        left = 'style="text-align:left;vertical-align:top"'
        rows = "".join(
            f"<tr><th {left}>{html.escape(label)}</th>"
            f"<td {left}>{'<br>'.join(map(html.escape, lines))}</td></tr>"
            for label, lines in self._rows()
        )
        return f"<table><caption><b>{html.escape(self._title())}</b></caption>{rows}</table>"


def _wrapped(text: str, indent: int) -> list[str]:
    return textwrap.wrap(text, max(40, 96 - indent), break_on_hyphens=False)
