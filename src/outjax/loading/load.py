"""Reading model files: `load` gives a JAX function, `describe` a summary."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outjax.errors import OutjaxError, UsageError
from outjax.files.description import LFS_POINTER, Description, LoadError
from outjax.targets.registry import READABLE, Format, Lazy

if TYPE_CHECKING:
    from outjax.loading.function import LoadedFunction

# Each is long enough that no model starts with it. A flatbuffer's first byte can be any character.
_OTHER_FILES = {
    LFS_POINTER: "a Git LFS pointer, not the model. Fetch it with `git lfs pull`",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch or Keras checkpoint, not ONNX or TFLite",
    rb"\x1f\x8b": "compressed with gzip. Unpack it first",
    rb"\x89HDF": "an HDF5 file, not ONNX or TFLite",
    rb"ML\xefR": "a bare MLIR module. Give the result of `Exported.serialize()`, which has more",
    rb"GGUF": "a GGUF file, not ONNX or TFLite",
    rb"..\0\0ORTM": "in ONNX Runtime's own format. Give the .onnx file that it was made from",
    rb"..\0\0ET\d\d": "an ExecuTorch program, not ONNX or TFLite",
    rb'....\0\0\0\0\{"': "a safetensors file, which holds weights but no graph",
    rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]": "a web page or XML, not a model. Download the raw file",
}


def load(path: str | os.PathLike[str]) -> "LoadedFunction":
    """Read an ONNX or TFLite file, a SavedModel or a `jax.export` artifact as a JAX function.

    The result works under `jit`, `grad`, `jacfwd` and `vmap`, and can be exported again. Its
    `.weights` can be passed back in as `weights=`, and `.signatures` holds each function of a
    file that has several.
    """
    return _read(path, lambda format: format.load)


def describe(path: str | os.PathLike[str]) -> Description:
    """A model's signatures, operators and weights, without running it."""
    return _read(path, lambda format: format.describe)


def _read(location: str | os.PathLike[str], reader: Callable[[Format], Lazy | None]) -> Any:
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"Expected the path of a model, not {type(location).__name__}.")
    path = Path(location).expanduser()
    with _naming(path):
        format = READABLE[_format_of(path)]
        if (read := reader(format)) is None:
            raise LoadError(f"outjax writes the {format.name} format, but does not read it back")
        return read.get()(path)


def _format_of(path: Path) -> str:
    if path.is_dir():
        return "savedmodel"
    if not path.is_file():
        raise LoadError("there is no such file")
    with path.open("rb") as file:
        head = file.read(32)
    if not head:
        raise LoadError("the file is empty")
    if path.suffix.lower() == ".c":
        return "c"
    if head[4:8] == b"TFL3":
        return "tflite"
    for magic, kind in _OTHER_FILES.items():
        if re.match(magic, head, re.DOTALL):
            raise LoadError(f"it is {kind}")
    if path.suffix.lower() == ".tflite":
        raise LoadError("it is not a TFLite file: it lacks the identifier TFL3")
    return "stablehlo" if _is_flatbuffer(head) else "onnx"


def _is_flatbuffer(head: bytes) -> bool:
    """An artifact has no identifier. It starts with a small offset, which no ONNX file does."""
    return len(head) >= 8 and head[0] > 0 and head[0] % 4 == 0 and head[1:4] == bytes(3)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoadError(f"Cannot load {path}: {error.strerror or error}") from None
    except OutjaxError as error:
        if str(path) in str(error) or str(error).startswith(f"{path.name}:"):
            raise
        raise type(error)(f"Cannot load {path}: {error}") from None
