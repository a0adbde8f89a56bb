"""`outjax export`."""

import argparse
import inspect
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from outjax.cli.console import Console
from outjax.cli.examples import make_examples
from outjax.cli.functions import find_function
from outjax.cli.specs import KEY, Input, parse_inputs, shape_spec
from outjax.cli.writing import calibration_samples, export_options, show_report
from outjax.errors import UsageError
from outjax.exporting.program import export
from outjax.targets.registry import FORMATS, choose_format

Argument = Input | dict[str, Input]


def run(arguments: argparse.Namespace, console: Console) -> None:
    words, output = _with_output(arguments.inputs, arguments.output)
    choose_format(output, arguments.format)
    inputs = parse_inputs(words)
    if arguments.x64:
        jax.config.update("jax_enable_x64", True)
    function = find_function(arguments.function)
    for entry in inputs:
        _check_width(entry)
    arranged = _arrange(function, inputs)
    inputs, tree = jax.tree.flatten(arranged)
    constraints = arguments.constraint or ()
    examples = make_examples(inputs, dict(arguments.size), constraints, least=2)
    options = export_options(arguments)
    names = [entry.name for entry in inputs]
    if all(names) and len(names) == len(arranged):
        options.setdefault("input_names", names)
    if arguments.calibration:
        samples = calibration_samples(arguments.calibration, names, examples)
        options["calibration"] = [jax.tree.unflatten(tree, sample) for sample in samples]
    shapes = jax.tree.unflatten(tree, map(shape_spec, inputs))
    args = jax.tree.unflatten(tree, map(_as_typed, inputs, examples))
    show_report(
        export(function, args, output, shapes=shapes, constraints=constraints, **options), console
    )


def _with_output(words: list[str], output: Path | None) -> tuple[list[str], Path]:
    """Without -o, a word that ends like a model file is the output."""
    if output is not None:
        return words, output
    suffixes = tuple(format.suffix for format in FORMATS.values() if format.suffix)
    files = [word for word in words if word.lower().endswith(suffixes)]
    if len(files) != 1:
        raise UsageError("Say where to write, for example with -o model.onnx.")
    return [word for word in words if word != files[0]], Path(files[0]).expanduser()


def _check_width(entry: Input) -> None:
    """JAX would narrow a 64-bit type without a word. An example's floats are fine with that."""
    if entry.dtype == KEY or (narrow := jax.dtypes.canonicalize_dtype(entry.dtype)) == entry.dtype:
        return
    if entry.example is None:
        raise UsageError(f"{entry.text!r} is a 64-bit type. Pass --x64, or use {narrow}.")
    if narrow.kind in "iu" and (entry.example.astype(narrow) != entry.example).any():
        raise UsageError(f"{entry.text!r} holds values beyond {narrow}. Pass --x64.")


def _as_typed(entry: Input, example: Any) -> Any:
    """A number on the command line is weakly typed, like one in Python."""
    is_number = entry.example is not None and not entry.shape and ".np" not in entry.text.lower()
    return np.asarray(example).item() if is_number else example


def _arrange(function: Callable[..., Any], inputs: list[Input]) -> tuple[Argument, ...]:
    """The function's arguments: inputs named after parameters in their places, others in order."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return tuple(inputs)
    parameters = signature.parameters.values()
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    placed = {entry.name: entry for entry in inputs if entry.name in positional}
    others: list[Argument] = []
    for archive, group in itertools.groupby(
        (entry for entry in inputs if entry.name not in placed), lambda entry: entry.archive
    ):
        entries = list(group)
        # An archive whose names mean nothing to the function is one dict, if it cannot be several.
        is_dict = archive and len(entries) > 1 and all(entry.name for entry in entries)
        if is_dict and 0 < len(positional) < len(inputs):
            others.append({str(entry.name): entry for entry in entries})
        else:
            others += entries
    names = ", ".join(map(str, parameters))
    takes = f"The function takes ({names if len(names) < 300 else ', '.join(signature.parameters)})"
    if placed and (stray := [x.name for x in others if isinstance(x, Input) and x.name]):
        raise UsageError(f"{takes}, which has no place for the input {stray[0]!r}.")
    args: list[Argument] = []
    for name in positional:
        if name not in placed and not others:
            break
        args.append(placed.pop(name) if name in placed else others.pop(0))
    if placed:
        raise UsageError(f"{takes}: give {positional[len(args)]} too.")
    try:
        signature.bind(*args, *others)
    except TypeError as error:
        raise UsageError(
            f"{takes}, and {len(inputs)} inputs were given: {error}.\n"
            "  Give one for each argument, such as 'f32[b,28,28,1]' or x.npy."
        ) from None
    return (*args, *others)
