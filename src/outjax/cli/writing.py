"""What `export` and `convert` share: their flags as options of `outjax.export`, and the report."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from outjax.cli.console import Console
from outjax.cli.specs import read_arrays
from outjax.errors import UsageError
from outjax.exporting.report import Report

_SAME_NAMES = (
    *("precision", "keep_float", "io_dtype", "max_error"),
    *("format", "quantize", "input_names", "output_names", "state"),
    *("machine", "opset", "profile", "runtime", "rtol", "atol"),
)


def export_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(arguments, name) for name in _SAME_NAMES}
    options["check"], options["keep_unused"] = not arguments.no_check, not arguments.drop_unused
    options["assume_valid"] = arguments.assume_valid
    options["with_gradient"] = arguments.with_gradient or None
    return {name: value for name, value in options.items() if value is not None}


def calibration_samples(
    file: str, names: Sequence[str | None], examples: Sequence[Any]
) -> list[tuple[np.ndarray, ...]]:
    """Samples from a file with an array for each input, of samples stacked or joined on axis 0."""
    arrays = read_arrays(Path(file).expanduser())
    if len(arrays) != len(examples):
        raise UsageError(f"{file} holds {len(arrays)} arrays, for {len(examples)} inputs.")
    order = names if set(names) == arrays.keys() else arrays
    columns = []
    for name, example in zip(order, examples):
        array = arrays[str(name)].astype(example.dtype)
        if array.ndim == example.ndim > 0 and example.size:
            count = len(array) // len(example)
            array = array[: count * len(example)].reshape(count, len(example), *array.shape[1:])
        if array.ndim != example.ndim + 1 or not len(array):
            raise UsageError(
                f"{file} has an array of shape {arrays[str(name)].shape}, which is not a stack of"
                f" samples like {example.shape}."
            )
        columns.append(array)
    if len({len(column) for column in columns}) > 1:
        raise UsageError(f"The arrays in {file} hold different numbers of samples.")
    return list(zip(*columns))


def show_report(report: Report, console: Console) -> None:
    data = {**vars(report), "path": str(report.path)}
    data["signatures"] = {name: asdict(entry) for name, entry in report.signatures.items()}
    console.show(str(report), data)
