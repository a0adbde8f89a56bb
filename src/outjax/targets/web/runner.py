"""Running model.wasm in wasmtime, as model.js runs it. Imports no JAX."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - NumPy must know bfloat16
import numpy as np

from outjax.errors import RunError

_ALIGNMENT = 64
_PAGE_BYTES = 1 << 16
# Not `np.power`, which takes a square root for the exponent 0.5.
_LIBRARY = {"sin": np.sin, "cos": np.cos, "pow": np.float_power, "fmod": np.fmod}


@functools.lru_cache(maxsize=1)
def _instance(path: Path, _version: tuple[int, ...]) -> tuple[Any, Any]:
    import wasmtime

    store = wasmtime.Store()
    module = wasmtime.Module.from_file(store.engine, path)
    imports = [
        wasmtime.Func(store, x.type, functools.partial(_call_library, x.name))  # type: ignore[arg-type]
        for x in module.imports
    ]
    return store, wasmtime.Instance(store, module, imports).exports(store)


def _call_library(name: str, *arguments: float) -> float:
    with np.errstate(all="ignore"):
        return float(_LIBRARY[name](*arguments))


def run(
    path: Path,
    name: str,
    inputs: Sequence[np.ndarray],
    results: Sequence[tuple[tuple[int, ...], np.dtype]],
    sizes: Sequence[int],
) -> tuple[int, list[np.ndarray]]:
    """The function's code, and its outputs, of which `results` gives the shapes and dtypes."""
    status = path.stat()
    store, exports = _instance(path.resolve(), (status.st_ino, status.st_mtime_ns, status.st_size))
    memory, end = exports["memory"], int(exports[f"{name}.end"](store, *map(float, sizes)))

    def take(nbytes: int) -> slice:
        nonlocal end
        start, end = end, end + nbytes
        return slice(start, end)

    spans, gaps = [], [take(_ALIGNMENT + -end % _ALIGNMENT)]
    for shape, dtype in (*((x.shape, x.dtype) for x in inputs), *results):
        spans.append(take(math.prod(shape) * dtype.itemsize))
        gaps.append(take(_ALIGNMENT + -end % _ALIGNMENT))
    memory.grow(store, max(0, -(-(end - memory.data_len(store)) // _PAGE_BYTES)))
    content = np.frombuffer(memory.get_buffer_ptr(store), np.uint8)
    # Not zeros, since an earlier call leaves anything there.
    content[exports["scratch"].value(store) :] = 0xFF
    table = np.array([*(span.start for span in spans), *sizes], np.uint32)
    for span, array in zip([slice(table.nbytes), *spans], [table, *inputs]):
        content[span] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    code = exports[f"{name}.run"](store)
    if any((content[gap] != 0xFF).any() for gap in gaps):
        raise RunError("it writes outside its arrays. Please report it.")
    return code, [
        content[span].view(dtype).reshape(shape).copy()
        for span, (shape, dtype) in zip(spans[len(inputs) :], results)
    ]
