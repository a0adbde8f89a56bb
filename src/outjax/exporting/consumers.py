"""Checking a file in the consumers that its profile is for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from outjax.errors import MismatchError, RunError
from outjax.exporting.check import Checker
from outjax.files.signature import MAIN
from outjax.system.isolation import isolated
from outjax.targets.consumers import ConsumerAbsent, Job
from outjax.targets.protocol import Function, Target, Written

_LONGEST_SECONDS = 120


def job_of(path: Path, function: Function, inputs: Sequence[np.ndarray]) -> Job:
    feeds = {port.name: x for port, x in zip(function.signature.inputs, inputs)}
    outputs = [port.name for port in function.signature.outputs]
    return Job(path, function.name, feeds, outputs, function.calls)


@dataclass
class InConsumer(Target):
    """A target whose files are run in another program."""

    target: Target
    name: str

    def write(self, functions: Sequence[Function], path: Path) -> Written:
        return self.target.write(functions, path)

    def run(self, path: Path, function: Function, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if function.name != MAIN and not self.target.holds_several_functions:
            return self.target.run(path, function, inputs)  # a gradient that nothing calls
        consumer = next(x for x in self.target.consumers() if x.name == self.name)
        try:
            return isolated(consumer.run_within, _LONGEST_SECONDS, job_of(path, function, inputs))
        except RunError as error:
            if "SIGALRM" not in str(error):
                raise
            raise ConsumerAbsent(f"it did not finish in {_LONGEST_SECONDS} seconds") from None


def check_in_consumers(checker: Checker, verify: Callable[[Checker], object] | None) -> list[str]:
    """Gives the report's notes on where the file ran. Without `verify` it runs nowhere."""
    names = [consumer.name for consumer in checker.target.consumers()]
    if verify is None:
        return [f"Not checked in {', '.join(names)}, since check=False."] * bool(names)
    passed, notes = [], []
    for name in names:
        try:
            verify(replace(checker, target=InConsumer(checker.target, name)))
            passed.append(name)
        except ConsumerAbsent as absence:
            notes.append(f"Not checked in {name}: {absence}.")
        except (MismatchError, RunError) as error:
            raise type(error)(f"In {name}: {error}") from None
    return [f"Checked in {', '.join(passed)}."] * bool(passed) + notes
