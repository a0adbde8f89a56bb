"""Running a case in another consumer: default files in old runtimes, else the profile's."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import outjax
from benchmarks import environments
from benchmarks.other_consumers import TRIALS
from conformance.cases import Arrays
from outjax.errors import UnsupportedOpError
from outjax.exporting.consumers import job_of
from outjax.system.isolation import isolated

CONSUMERS = tuple(key for key in TRIALS if key != "mnn")


@contextlib.contextmanager
def in_consumer(key: str, program: outjax.Program) -> Iterator[Callable[[Arrays], Arrays]]:
    environments.use_consumers()
    (consumer, format, profile), [function] = TRIALS[key], program._functions
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"case.{format}")
        report = program.save(path, profile=None if key == "old" else profile, check=False)
        if any(note.startswith("Opset 23") for note in report.notes):
            raise UnsupportedOpError(report.notes[0])
        yield lambda inputs: isolated(consumer.run, job_of(path, function, inputs))
