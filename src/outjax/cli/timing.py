"""Timing a file in the runtimes' helper process. Imports no JAX."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from outjax.targets.registry import READABLE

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
    opener = READABLE[format].opener
    assert opener, f"{format} has no runtime here"
    open_file = opener.get()(function, list(inputs), threads)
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
