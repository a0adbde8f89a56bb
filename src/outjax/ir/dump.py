"""`OUTJAX_DUMP=folder`: what each stage made, in numbered files."""

import os
from collections.abc import Callable
from pathlib import Path

from outjax.ir.graph import Graph
from outjax.ir.printer import format_graph
from outjax.ir.verifier import verify


def dump(stage: str, text: Callable[[], str], check: Callable[[], None]) -> None:
    """The file is written first, so that it is there to read when the check fails."""
    if not (folder := os.environ.get("OUTJAX_DUMP")):
        return
    path = Path(folder).expanduser()
    path.mkdir(parents=True, exist_ok=True)
    number = len([*path.glob("[0-9]*-*.txt")]) + 1
    (path / f"{number:03}-{stage}.txt").write_text(text() + "\n", encoding="utf-8")
    check()


def dumped(stage: str, graph: Graph) -> Graph:
    dump(stage, lambda: format_graph(graph), lambda: verify(graph))
    return graph
