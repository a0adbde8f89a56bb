"""Building a C file with the user's compiler, and calling it. Imports no JAX."""

import ctypes
import functools
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - NumPy must know bfloat16
import numpy as np

from outjax.errors import OutjaxError, RunError
from outjax.files.description import Description, LoadError, entry_points
from outjax.files.signature import read_metadata

METADATA_MARK = "/* outjax: "
_ALIGNMENT = 64
_LONGEST_COMPLAINT = 600


def find_compiler() -> list[str]:
    if chosen := os.environ.get("CC", "").strip():
        command = shlex.split(chosen)
        if not shutil.which(command[0]):
            raise OutjaxError(f"CC names {command[0]!r}, which is not a program here.")
        return command
    if found := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        return [found]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc"]
    raise OutjaxError(
        "Running a C file needs a C compiler, and there is none here.\n"
        '  Install GCC or Clang, or the extra: pip install "outjax[c]"'
        ' (in a checkout: pip install ".[c]"). Or export with check=False.'
    )


def read_details(path: Path) -> dict[str, Any]:
    """What the second line of the source says of it."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        line = next((line for line in file if line.startswith(METADATA_MARK)), None)
    if line is None:
        raise LoadError("it is not a C file that outjax wrote")
    try:
        return json.JSONDecoder().raw_decode(line.removeprefix(METADATA_MARK))[0]
    except ValueError:
        raise LoadError("its outjax metadata is damaged") from None


def describe_c(path: Path) -> Description:
    details = read_details(path)
    signatures = entry_points(read_metadata(json.dumps(details)))
    return Description("c", signatures, Counter(details["kernels"]), details["weights"], True)


def build(path: Path, library: Path, flags: Sequence[str] = ()) -> None:
    """Tuned for this processor, where the compiler knows the flag for that."""
    common = [
        *find_compiler(),
        "-O2",
        "-shared",
        "-fPIC",
        *flags,
        f"./{path.name}",
        "-o",
        str(library),
        "-lm",
    ]
    for tuning in (["-march=native"], []):
        done = subprocess.run(
            [*common, *tuning], cwd=path.parent, capture_output=True, text=True, errors="replace"
        )
        if done.returncode == 0:
            return
    raise RunError(f"{common[0]} cannot build it: {done.stderr.strip()[:_LONGEST_COMPLAINT]}")


@functools.lru_cache(maxsize=1)
def _library(path: Path, flags: tuple[str, ...], _version: tuple[int, ...]) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        build(path, Path(folder, "model.so"), flags)
        return ctypes.CDLL(str(Path(folder, "model.so")))


def library_of(path: Path, flags: Sequence[str] = ()) -> ctypes.CDLL:
    status = path.stat()
    return _library(
        path.resolve(), tuple(flags), (status.st_ino, status.st_mtime_ns, status.st_size)
    )


class Interface:
    """What one function of a file takes."""

    def __init__(self, path: Path, function: str) -> None:
        details = read_details(path)
        self.signature = read_metadata(json.dumps(details))[function]
        self._entry, self._failures = details["entries"][function], details["failures"]
        self.name: str = self._entry["name"]

    def arguments(self, *inputs: Any) -> tuple[list[np.ndarray], list[np.ndarray], list[int]]:
        """The inputs as C wants them, arrays for the outputs, and the free sizes."""
        arrays = [
            np.require(x, port.dtype, ["C", "A"])
            for x, port in zip(inputs, self.signature.inputs, strict=True)
        ]
        outputs = [
            np.empty([_evaluated(size, arrays) for size in shape], port.dtype)
            for shape, port in zip(self._entry["shapes"], self.signature.outputs)
        ]
        return arrays, outputs, [_evaluated(size, arrays) for size in self._entry["sizes"]]

    def check(self, code: int) -> None:
        if code:
            cause = [*self._failures, "A size is out of range."][code - 1]
            raise RunError(f"it gives the code {code}: {cause}")


class Runner(Interface):
    """From arrays to a list of arrays."""

    def __init__(self, path: Path, function: str, flags: Sequence[str] = ()) -> None:
        super().__init__(path, function)
        self.library = library_of(path, flags)
        self._function = getattr(self.library, self.name)
        self._scratch_bytes = getattr(self.library, f"{self.name}_scratch_bytes")
        self._scratch_bytes.restype = ctypes.c_size_t

    def bind(self, *inputs: Any) -> tuple[Callable[[], int], list[np.ndarray]]:
        """The call with these inputs, and the arrays that it fills."""
        arrays, outputs, free = self.arguments(*inputs)
        sizes = [*map(ctypes.c_int64, free)]
        # Not zeros, since the content must not matter.
        block = np.full(self._scratch_bytes(*sizes) + _ALIGNMENT, 0xFF, np.uint8)
        scratch = block[-block.ctypes.data % _ALIGNMENT :]
        *pointers, last = (x.ctypes.data_as(ctypes.c_void_p) for x in (*arrays, *outputs, scratch))
        return functools.partial(self._function, *pointers, *sizes, last), outputs

    def __call__(self, *inputs: Any) -> list[np.ndarray]:
        call, outputs = self.bind(*inputs)
        self.check(call())
        return outputs


_SIZE_OPS = {"max": max, "min": min}


def _evaluated(size: Any, inputs: Sequence[np.ndarray]) -> int:
    """A number, `["axis", input, axis]` or `[operator, size, size]`."""
    if isinstance(size, int):
        return size
    name, left, right = size
    if name == "axis":
        return inputs[left].shape[right]
    apply = _SIZE_OPS.get(name) or getattr(int, f"__{name}__")
    return apply(_evaluated(left, inputs), _evaluated(right, inputs))


def opener(function: str, names: Sequence[str], threads: int) -> Callable[[Path], Any]:
    def open_file(path: Path) -> Callable[..., Any]:
        runner, calls = Runner(path, function, ["-fopenmp"] * (threads > 1)), {}
        if threads > 1 and hasattr(runner.library, "omp_set_num_threads"):
            runner.library.omp_set_num_threads(threads)

        def call(*inputs: np.ndarray) -> list[np.ndarray]:
            """Binds each set of arrays once, as a caller in C would."""
            if (key := tuple(map(id, inputs))) not in calls:
                calls[key] = (*runner.bind(*inputs), inputs)
            bound, outputs, _ = calls[key]
            runner.check(bound())
            return outputs

        return call

    return open_file


def run(path: Path, function: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    return Runner(path, function)(*inputs)
