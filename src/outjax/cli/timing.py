"""Timing a file in the runtimes' helper process. Imports no JAX."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from outjax.errors import require

_FEWEST_CALLS = 3


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    load: float
    first: float
    median: float
    fastest: float
    p95: float
    calls: int


def time_file(
    path: Path,
    format: str,
    function: str,
    inputs: Mapping[str, np.ndarray],
    threads: int,
    seconds: float,
) -> Timing:
    open_file = _opener(format, function, list(inputs), threads)
    arrays = list(inputs.values())
    call, load = _timed(open_file, path)
    _, first = _timed(call, *arrays)
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _FEWEST_CALLS or time.perf_counter() < end:
        times.append(_timed(call, *arrays)[1])
    median, fastest, p95 = np.percentile(times, [50, 0, 95]).tolist()
    return Timing(load, first, median, fastest, p95, len(times))


def _timed(call: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def _opener(format: str, function: str, names: list[str], threads: int) -> Callable[[Path], Any]:
    """What turns a path into a callable. The runtime is imported first, so that is not timed."""
    if format == "onnx":
        from outjax.onnx.runner import open_file

        require("onnxruntime", "all")
        return lambda path: open_file(path, threads)
    if format == "tflite":
        from outjax.tflite.runner import Runner

        require("ai_edge_litert.interpreter", "tflite")
        require("ai_edge_litert.schema_py_generated", "tflite")
        return lambda path: Runner(path, function, threads)
    tf = require("tensorflow", "tensorflow")
    tf.config.threading.set_intra_op_parallelism_threads(threads)

    def open_folder(path: Path) -> Callable[..., Any]:
        model = tf.saved_model.load(str(path))
        return lambda *xs: model.signatures[function](**dict(zip(names, map(tf.constant, xs))))

    return open_folder
