"""Model files that commands are given."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from outjax.cli.specs import KEY, Input, unnamed_size
from outjax.errors import UsageError
from outjax.files.description import ANY_SHAPE, Description
from outjax.files.signature import MAIN, Port
from outjax.targets.web.folder import MODEL_FILE, MODULE_FILE


def model_in(path: Path) -> Path:
    """A web export stands for its ONNX file."""
    if (path / MODULE_FILE).is_file() and not (path / MODEL_FILE).is_file():
        raise UsageError(
            f"{path} is a web folder without {MODEL_FILE}, which is the file that this reads.\n"
            "  Export it with --runtime cdn, or to an .onnx file."
        )
    return path / MODEL_FILE if (path / MODEL_FILE).is_file() else path


def choose_function(signatures: Mapping[str, Any], name: str | None) -> str:
    if name is None and (len(signatures) == 1 or MAIN in signatures):
        return MAIN if MAIN in signatures else next(iter(signatures))
    if name not in signatures:
        problem = "has several functions" if name is None else f"has no function {name!r}"
        raise UsageError(f"The file {problem}. Pass --function with: {', '.join(signatures)}.")
    return str(name)


def inputs_for(model: Description, function: str, given: list[Input]) -> list[Input]:
    """One input for each port: the one given, by name or in order, else the port's own type.

    A shape in brackets replaces its port's free sizes, and a plain example keeps them.
    """
    ports = model.signatures[function].inputs
    listing = f"The file's inputs are: {', '.join(map(str, ports)) or 'none'}."
    named = {entry.name: entry for entry in given if entry.name}
    if unknown := [name for name in named if name not in [port.name for port in ports]]:
        raise UsageError(f"There is no input {unknown[0]!r}. {listing}")
    if len(given) > len(ports):
        raise UsageError(f"{len(given)} inputs are too many. {listing}")
    unnamed = iter([entry for entry in given if not entry.name])
    inputs, unspecified = [], []
    replaced: dict[int | str, int | str] = {}
    for n, port in enumerate(ports):
        entry = named.get(port.name) or next(unnamed, None)
        own = _own_type(port, n, model.exported_by_outjax or model.format == "stablehlo")
        if entry is None and port.shape == ANY_SHAPE:
            raise UsageError(
                f"The file does not say what shape {port.name} has.\n"
                f"  Give it one, such as '{port.name}={port.dtype}[b,8]'."
            )
        inputs.append(_fitted(entry, port) if entry else own)
        if entry and port.shape != ANY_SHAPE and entry.states_shape:
            replaced |= dict(zip(own.shape, inputs[n].shape))
        elif port.shape != ANY_SHAPE:
            inputs[n] = replace(inputs[n], shape=own.shape)
            unspecified.append(n)
    # A size that one input fixes or renames changes in the others too.
    for n in unspecified:
        shape = tuple(replaced.get(size, size) for size in inputs[n].shape)
        inputs[n] = replace(inputs[n], shape=shape)
    return inputs


def _fitted(entry: Input, port: Port) -> Input:
    """The input as the port's array, so that `0.5` and a float64 example suit a float32 port."""
    shape = (*entry.shape, 2) if entry.dtype == KEY else entry.shape
    sizes = zip(port.shape, shape)
    if port.shape != ANY_SHAPE and (
        len(shape) != len(port.shape) or any(isinstance(a, int) and a != b for a, b in sizes)
    ):
        raise UsageError(f"{entry.text!r} has the shape {list(shape)}, but the input is {port}.")
    if entry.example is None:
        if ("uint32" if entry.dtype == KEY else entry.dtype) != port.dtype:
            raise UsageError(f"{entry.text!r} is {entry.dtype}, but the input is {port}.")
        return Input(entry.text, port.name, port.dtype, shape)
    example = entry.example.real.astype(port.dtype)
    if entry.example.dtype.kind == "c" or (
        example.dtype.kind in "biu" and (example != entry.example).any()
    ):
        raise UsageError(f"{entry.text!r} holds values that the input {port} cannot take.")
    return Input(entry.text, port.name, port.dtype, shape, example)


def _own_type(port: Port, position: int, is_ours: bool) -> Input:
    # Another exporter's name for a size may be any text.
    shape = tuple(
        size
        if is_ours or isinstance(size, int) or (size.isidentifier() and size.isascii())
        else unnamed_size(position, axis)
        for axis, size in enumerate(port.shape)
    )
    return Input(str(port), port.name, port.dtype, shape)
