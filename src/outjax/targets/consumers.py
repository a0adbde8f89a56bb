"""The programs, other than a format's own runtime, that a profile's files are meant for."""

import importlib
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from outjax.errors import OutjaxError


class ConsumerAbsent(OutjaxError):
    """The consumer cannot run on this machine. The text says why."""


class Job(NamedTuple):
    """A function of a file, to be run."""

    path: Path
    function: str
    inputs: Mapping[str, np.ndarray]
    outputs: Sequence[str]
    calls: int = 1  # in a row, of which the last gives the results


class Consumer(NamedTuple):
    name: str
    run: Callable[[Job], list[np.ndarray]]  # for a helper process; it imports no JAX

    def run_within(self, seconds: int, job: Job) -> list[np.ndarray]:
        """The alarm ends the process, since some consumers never finish optimising a graph."""
        alarm = getattr(signal, "alarm", lambda _: 0)  # Windows has none
        alarm(seconds)
        try:
            return self.run(job)
        finally:
            alarm(0)


def imported(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        is_missing = error.name == module.partition(".")[0]
        raise ConsumerAbsent(f"{package} is not installed" if is_missing else error) from None
