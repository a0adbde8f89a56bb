"""Which target writes which format."""

import importlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outjax.errors import UsageError

if TYPE_CHECKING:
    from outjax.target import Target

_TARGETS = {
    "onnx": "outjax.onnx.target:OnnxTarget",
    "tflite": "outjax.tflite.target:TfliteTarget",
    "savedmodel": "outjax.tf.target:SavedModelTarget",
    "web": "outjax.web.target:WebTarget",
}
FORMATS = tuple(_TARGETS)
_ENDINGS = {".onnx": "onnx", ".tflite": "tflite"}


def choose_format(path: Path, format: str | None) -> str:
    by_ending = _ENDINGS.get(path.suffix.lower())
    if format is None:
        if by_ending is None:
            raise UsageError(
                f"Cannot tell the format of {str(path)!r}: end it in .onnx or .tflite,"
                ' or pass format="savedmodel" or format="web" for a folder.'
            )
        return by_ending
    name = str(format).lower()
    if name not in _TARGETS:
        raise UsageError(f"Unknown format {format!r}: use one of {', '.join(FORMATS)}.")
    if by_ending not in (None, name):
        raise UsageError(f"The ending of {path.name!r} contradicts format={format!r}.")
    return name


def target_class(format: str) -> type["Target"]:
    module, _, name = _TARGETS[format].partition(":")
    return getattr(importlib.import_module(module), name)


def target_options(format: str) -> list[str]:
    return list(inspect.signature(target_class(format)).parameters)


def make_target(format: str, options: Mapping[str, Any]) -> "Target":
    known = target_options(format)
    if unknown := [option for option in options if option not in known]:
        raise UsageError(
            f"The {format} format has no option {unknown[0]!r}."
            + (f" Its own are: {', '.join(known)}." if known else "")
        )
    return target_class(format)(**options)
