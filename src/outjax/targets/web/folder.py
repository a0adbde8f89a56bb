"""A web folder's ES module, its types, and the list of its files."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from outjax.errors import UsageError
from outjax.files.signature import Signature

MODEL_FILE = "model.onnx"
MODULE_FILE = "model.wasm"
STATIC = Path(__file__).parent / "static"
_MANIFEST = "outjax.json"
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}  # left by file managers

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


def write_module(
    site: Path, settings: Mapping[str, Any], functions: Sequence[Mapping[str, Any]]
) -> None:
    """model.js, with these as its constant MODEL, and model.d.ts."""

    def tensor(port: Mapping[str, Any]) -> str:
        return f"Tensor<{_ARRAY_TYPES[port['dtype']]}>"

    def types(function: Mapping[str, Any]) -> dict[str, str]:
        named = (f"{json.dumps(x['name'])}: {tensor(x)}" for x in function["inputs"])
        return {
            "inputs": f"readonly [{', '.join(map(tensor, function['inputs']))}]",
            "named_inputs": f"{{ {'; '.join(named)} }}",
            "outputs": f"[{', '.join(map(tensor, function['outputs']))}]",
        }

    model = {**settings, "functions": functions}
    entries = "".join(f"  {name}: {json.dumps(value)},\n" for name, value in model.items())
    parts = {x.stem: x.read_text(encoding="utf-8") for x in (STATIC / "module").iterdir()}
    fill(site, "model.js", model=f"{{\n{entries}}}", **parts)
    line = "  {}: {{ takes: {inputs} | {named_inputs}; gives: {outputs} }};"
    lines = (line.format(json.dumps(x["name"]), **types(x)) for x in functions)
    fill(site, "model.d.ts", functions="\n".join(lines), **types(functions[0]))
    # So that Node reads model.js as an ES module, whatever project the folder lies in.
    write_text(site / "package.json", '{ "type": "module" }\n')


def write_manifest(site: Path) -> None:
    write_text(
        site / _MANIFEST, json.dumps({"generator": "outjax", "files": _files(site)}, indent=2)
    )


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


def fill(site: Path, name: str, **values: str) -> None:
    template = (STATIC / name).read_text(encoding="utf-8")
    write_text(site / name, re.sub(r"\$(\w+)", lambda blank: values[blank[1]], template))


def write_text(path: Path, text: str) -> None:
    path.write_bytes(text.encode(errors="replace"))
