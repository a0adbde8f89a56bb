"""The files round model.onnx: the module, its types, the page and the example."""

import html
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from outjax.errors import UsageError
from outjax.files.signature import Port, Signature

MODEL_FILE = "model.onnx"
_MANIFEST = "outjax.json"
_STATIC = Path(__file__).parent / "static"
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}  # left by file managers
_ALIGNMENT = 8  # typed arrays start at a multiple of their item size

_ARRAY_TYPES = {
    "bool": "Uint8Array",
    **{f"int{bits}": f"Int{bits}Array" for bits in (8, 16, 32)},
    **{f"uint{bits}": f"Uint{bits}Array" for bits in (8, 16, 32)},
    "int64": "BigInt64Array",
    "uint64": "BigUint64Array",
    **{f"float{bits}": f"Float{bits}Array" for bits in (16, 32, 64)},
}


def check_ports(signature: Signature) -> None:
    for port in (*signature.inputs, *signature.outputs):
        if port.dtype not in _ARRAY_TYPES:
            raise UsageError(
                f"JavaScript has no typed array for {port}.\n"
                "  Take and return float32 or int32, and convert inside the function."
            )


def write_module(site: Path, signature: Signature, settings: Mapping[str, Any]) -> None:
    """model.js, with `settings` and the ports as its constant MODEL, and model.d.ts."""

    def tensor(port: Port) -> str:
        return f"Tensor<{_ARRAY_TYPES[port.dtype]}>"

    inputs, outputs = signature.inputs, signature.outputs
    model = {"inputs": [*map(asdict, inputs)], "outputs": [*map(asdict, outputs)], **settings}
    entries = "".join(f"  {name}: {json.dumps(value)},\n" for name, value in model.items())
    _fill(site, "model.js", model=f"{{\n{entries}}}")
    _fill(
        site,
        "model.d.ts",
        inputs=", ".join(map(tensor, inputs)),
        named_inputs="".join(f"\n  {json.dumps(p.name)}: {tensor(p)};" for p in inputs) + "\n",
        outputs=", ".join(map(tensor, outputs)),
    )


def write_page(site: Path, title: str, docstring: str) -> None:
    paragraphs = [text for text in re.split(r"\n\s*\n", inspect.cleandoc(docstring)) if text]
    _fill(
        site,
        "index.html",
        title=html.escape(title),
        summary=html.escape(" ".join(paragraphs[0].split()) if paragraphs else title),
        description="\n      ".join(map(_paragraph, paragraphs)),
    )
    (site / "page").mkdir()
    for file in (_STATIC / "page").iterdir():
        (site / "page" / file.name).write_bytes(file.read_bytes())


def write_example(
    site: Path, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], tolerance: float
) -> None:
    layout: dict[str, Any] = {"inputs": [], "outputs": [], "tolerance": tolerance}
    with (site / "page" / "example.bin").open("wb") as file:
        for side, arrays in (("inputs", inputs), ("outputs", outputs)):
            for array in arrays:
                layout[side].append({"offset": file.tell(), "shape": array.shape})
                file.write(array.tobytes())
                file.write(bytes(-file.tell() % _ALIGNMENT))
    _write(site / "page" / "example.json", json.dumps(layout))


def write_manifest(site: Path) -> None:
    _write(site / _MANIFEST, json.dumps({"generator": "outjax", "files": _files(site)}, indent=2))


def is_untouched(folder: Path) -> bool:
    """Whether an export wrote every file in the folder, so that replacing it loses nothing."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        return manifest["generator"] == "outjax" and {*_files(folder)} <= {*manifest["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _files(folder: Path) -> list[str]:
    paths = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    names = {path.relative_to(folder).as_posix() for path in paths if path.name not in _LITTER}
    return sorted(names - {_MANIFEST})


def _paragraph(text: str) -> str:
    """Prose flows to the screen's width; lists, code and argument tables keep their lines."""
    if re.search(r"^(\s|[-*] |-{3}|>>>|\d+\. )", text, re.MULTILINE):
        return f"<pre>{html.escape(text)}</pre>"
    return "<p>" + re.sub(r"(`+)([^`]+)\1", r"<code>\2</code>", html.escape(text)) + "</p>"


def _fill(site: Path, name: str, **values: str) -> None:
    template = (_STATIC / name).read_text(encoding="utf-8")
    _write(site / name, re.sub(r"\$(\w+)", lambda blank: values[blank[1]], template))


def _write(path: Path, text: str) -> None:
    path.write_bytes(text.encode(errors="replace"))
