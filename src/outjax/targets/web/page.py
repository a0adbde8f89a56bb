"""The page: index.html, its scripts, and each function's example."""

import html
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from outjax.files.signature import MAIN
from outjax.targets.protocol import Function
from outjax.targets.reference import run_in_jax
from outjax.targets.tolerance import tolerance_of
from outjax.targets.web.folder import STATIC, fill, write_text

_ALIGNMENT = 8  # typed arrays start at a multiple of their item size
# Of the page's comparison with JAX. Visitors' GPUs round more loosely than a CPU.
_LEAST_TOLERANCE = 1e-3


def write_page(site: Path, functions: Sequence[Function]) -> None:
    (site / "page").mkdir()
    files = sorted((STATIC / "page").iterdir())
    for file in files:
        (site / "page" / file.name).write_bytes(file.read_bytes())
    examples = [
        _write_example(site / "page" / f"example{n + 1 if n else ''}.bin", function)
        for n, function in enumerate(functions)
    ]
    write_text(site / "page" / "example.json", json.dumps(examples))
    title = ", ".join(map(_title, functions))
    scripts = ["model.js", *(f"page/{file.name}" for file in files if file.suffix == ".js")]
    fill(
        site,
        "index.html",
        title=html.escape(title),
        summary=html.escape(" ".join([*_paragraphs(functions[0]), title][0].split())),
        preloads="\n    ".join(f'<link rel="modulepreload" href="{x}">' for x in scripts),
        headers="\n    ".join(_header(x, is_first=x is functions[0]) for x in functions),
    )


def _title(function: Function) -> str:
    return (function.title.strip("<>") or "model") if function.name == MAIN else function.name


def _paragraphs(function: Function) -> list[str]:
    return [text for text in re.split(r"\n\s*\n", function.description) if text]


def _header(function: Function, *, is_first: bool) -> str:
    parts = [f"<h1>{html.escape(_title(function))}</h1>", *map(_paragraph, _paragraphs(function))]
    return "\n      ".join([f"<header{' hidden' * (not is_first)}>", *parts]) + "\n    </header>"


def _paragraph(text: str) -> str:
    """Prose flows to the screen's width; lists, code and argument tables keep their lines."""
    if re.search(r"^(\s|[-*] |-{3}|>>>|\d+\. )", text, re.MULTILINE):
        return f"<pre>{html.escape(text)}</pre>"
    return "<p>" + re.sub(r"(`+)([^`]+)\1", r"<code>\2</code>", html.escape(text)) + "</p>"


def _write_example(path: Path, function: Function) -> dict[str, Any]:
    """The inputs and JAX's outputs. Gives where each lies in the file."""
    sides = {"inputs": function.examples, "outputs": run_in_jax(function.call, function.examples)}
    layout: dict[str, Any] = {side: [] for side in sides}
    with path.open("wb") as file:
        for side, arrays in sides.items():
            for array in arrays:
                layout[side].append({"offset": file.tell(), "shape": array.shape})
                file.write(array.tobytes())
                file.write(bytes(-file.tell() % _ALIGNMENT))
    return {
        "name": function.name,
        "file": path.name,
        **layout,
        "tolerance": max(_LEAST_TOLERANCE, tolerance_of(function.graph)),
        "seedBits": 8 * jax.dtypes.canonicalize_dtype(int).itemsize,
    }
