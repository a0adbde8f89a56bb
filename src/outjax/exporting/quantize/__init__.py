"""Making a written ONNX or TFLite file smaller: narrow weights, or integers throughout.

The work is done in the runtimes' helper process, so nothing here imports JAX.
"""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from outjax.errors import RunError, UsageError
from outjax.exporting.quantize.numerics import Outcome, Sample, Samples
from outjax.system.isolation import isolated

if TYPE_CHECKING:
    from outjax.targets.protocol import Function, Written

_TYPES = "float16", "int8"
_QUANTISERS = {
    "onnx": "outjax.exporting.quantize.onnx_file",
    "tflite": "outjax.exporting.quantize.tflite_file",
}


def check_options(format: str, quantize: Any, calibration: Any) -> None:
    """Refuse options that cannot work, before any time goes into the export."""
    if quantize is None and calibration is None:
        return
    if quantize is not None and not (isinstance(quantize, str) and quantize in _TYPES):
        raise UsageError(f'quantize must be "float16" or "int8", not {quantize!r}.')
    if calibration is not None and quantize != "int8":
        raise UsageError('calibration= sets the ranges of integers, so it needs quantize="int8".')
    if format not in _QUANTISERS:
        raise UsageError(f"Only ONNX and TFLite files can be quantised, not the {format} format.")


def quantize_file(
    path: Path,
    format: str,
    functions: Sequence["Function"],
    quantize: str,
    calibration: Sequence[Sample] | Samples | None,
) -> "Written":
    """Rewrite a float file in place, keeping its signatures and metadata.

    `calibration` holds samples for the first function, or maps functions' names to theirs.
    """
    from outjax.targets.protocol import Written

    samples = {} if calibration is None else _by_function(calibration, functions[0].name)
    try:
        outcome = isolated(_rewrite, format, path, quantize, samples)
    except RunError as error:
        raise RunError(f"Cannot quantise {path.name} to {quantize}: {error}") from None
    return Written(outcome.operators, _notes(outcome, quantize, bool(samples)))


def _by_function(calibration: Sequence[Sample] | Samples, first: str) -> Samples:
    samples = calibration if isinstance(calibration, Mapping) else {first: calibration}
    if not samples or not all(map(len, samples.values())):
        raise UsageError("calibration= is empty: give at least one sample of the arguments.")
    for each in samples.values():
        for number, sample in enumerate(each):
            if any(array.dtype.kind == "f" and np.isnan(array).any() for array in sample):
                raise UsageError(f"Sample {number} of calibration= holds NaN, which has no range.")
    return samples


def _rewrite(format: str, path: Path, quantize: str, samples: Samples) -> Outcome:
    return importlib.import_module(_QUANTISERS[format]).rewrite(path, quantize, samples)


def _notes(outcome: Outcome, quantize: str, calibrated: bool) -> list[str]:
    if outcome.left_in_float is None:
        if not outcome.has_narrow_weights:
            return [f"Nothing was quantised to {quantize}: the file has no large float32 weights."]
        unused = " Activations stay in float: no product outside a loop suits integers."
        return [f"Weights are stored as {quantize}." + unused * calibrated]
    left = ", ".join(f"{name} ×{count}" for name, count in outcome.left_in_float.most_common())
    return [
        "Weights and activations are int8, between float inputs and outputs."
        + (f" Left in float: {left}." if left else "")
    ]
