"""The one list of formats: how each is written, run and loaded. Imports no JAX and no runtime."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from outjax.errors import UsageError

if TYPE_CHECKING:
    from outjax.files.description import Description
    from outjax.loading.function import LoadedFunction
    from outjax.targets.protocol import Target

T = TypeVar("T")
# `opener(function, input_names, threads)` imports the runtime. What it gives opens a path, as a
# callable from the function's inputs to its outputs.
Opener: TypeAlias = Callable[[str, Sequence[str], int], Callable[[Path], Callable[..., Any]]]


@dataclass(frozen=True)
class Lazy(Generic[T]):
    """Something in `outjax.targets`, which is imported when it is needed."""

    name: str

    def get(self) -> T:
        return pkgutil.resolve_name(f"outjax.targets.{self.name}")


@dataclass(frozen=True)
class Format:
    name: str
    runtime: str
    suffix: str | None  # None for a folder
    target: "Lazy[type[Target]]"
    opener: Lazy[Opener] | None = None
    describe: "Lazy[Callable[[Path], Description]] | None" = None
    load: "Lazy[Callable[[Path], LoadedFunction]] | None" = None

    @property
    def options(self) -> list[str]:
        return list(inspect.signature(self.target.get()).parameters)

    def make_target(self, options: Mapping[str, Any]) -> "Target":
        if unknown := [option for option in options if option not in self.options]:
            raise UsageError(
                f"The {self.name} format has no option {unknown[0]!r}."
                + (f" Its own are: {', '.join(self.options)}." if self.options else "")
            )
        return self.target.get()(**options)


_FORMATS = (
    Format(
        "onnx",
        "ONNX Runtime",
        ".onnx",
        Lazy("onnx.target:OnnxTarget"),
        Lazy("onnx.runner:opener"),
        Lazy("onnx.loader.reading:describe_onnx"),
        Lazy("onnx.loader.model:load_onnx"),
    ),
    Format(
        "tflite",
        "LiteRT",
        ".tflite",
        Lazy("tflite.target:TfliteTarget"),
        Lazy("tflite.runner:opener"),
        Lazy("tflite.loader.reading:describe_tflite"),
        Lazy("tflite.loader.model:load_tflite"),
    ),
    Format(
        "savedmodel",
        "TensorFlow",
        None,
        Lazy("savedmodel.target:SavedModelTarget"),
        Lazy("savedmodel.runner:opener"),
        Lazy("savedmodel.loader.model:describe_savedmodel"),
        Lazy("savedmodel.loader.model:load_savedmodel"),
    ),
    Format(
        "c",
        "C",
        ".c",
        Lazy("c.target:CTarget"),
        Lazy("c.runner:opener"),
        Lazy("c.runner:describe_c"),
    ),
    Format("web", "a browser", None, Lazy("web.target:WebTarget")),
)
FORMATS = {format.name: format for format in _FORMATS}
READABLE = FORMATS | {
    "stablehlo": Format(
        "stablehlo",
        "XLA",
        None,
        Lazy("protocol:Target"),  # it is never written
        Lazy("stablehlo.runner:opener"),
        Lazy("stablehlo.artifact:describe_artifact"),
        Lazy("stablehlo.loader:load_artifact"),
    )
}


def choose_format(path: Path, name: str | None) -> Format:
    """The format to write."""
    by_suffix = next((f for f in _FORMATS if f.suffix == path.suffix.lower()), None)
    if name is None:
        if by_suffix is None:
            suffixes = " or ".join(f.suffix for f in _FORMATS if f.suffix)
            folders = " or ".join(f'format="{f.name}"' for f in _FORMATS if not f.suffix)
            raise UsageError(
                f"Cannot tell the format of {str(path)!r}: end it in {suffixes},"
                f" or pass {folders} for a folder."
            )
        return by_suffix
    if (format := FORMATS.get(str(name).lower())) is None:
        raise UsageError(f"Unknown format {name!r}: use one of {', '.join(FORMATS)}.")
    if by_suffix not in (None, format):
        raise UsageError(f"The ending of {path.name!r} contradicts format={name!r}.")
    return format
