"""What a target is given, and what it must do."""

import abc
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from outjax.files.signature import Signature
from outjax.frontend.mistakes import faults_explained
from outjax.ir import Graph, sizes
from outjax.passes.pipeline import Backend, optimise
from outjax.system.progress import progress
from outjax.targets.consumers import Consumer


@dataclass(frozen=True)
class Function:
    """One entry point of a file. Its graph's inputs and outputs match the signature's ports."""

    name: str  # `signature.MAIN` unless the file has several
    imported: Graph  # as the frontend gave it
    signature: Signature
    call: Callable[..., list[Any]]  # the user's function, from input ports to output ports
    examples: tuple[np.ndarray, ...]  # one for each input port
    title: str = ""  # the user's name for it
    description: str = ""  # its docstring
    jaxpr: Any = None  # what was imported, unless inputs have been dropped since
    state_is_internal: bool = False  # so the file is not to have the state's ports

    @property
    def stored_signature(self) -> Signature:
        return self.signature.with_state_inside() if self.state_is_internal else self.signature

    @property
    def calls(self) -> int:
        """How many calls in a row `call` stands for. Only a second one shows internal state."""
        return 2 if self.signature.state_is_internal else 1

    @functools.cached_property
    def graph(self) -> Graph:
        """Simplified and recognised, not yet prepared for a target."""
        with progress("Compiling", None), faults_explained():
            return optimise(self.imported)

    def example_sizes(self) -> dict[str, int]:
        """The free sizes' values in the examples."""
        shapes = [x.shape for x in self.imported.inputs]
        return sizes.bind(shapes, lambda index, axis: self.examples[index].shape[axis])


@dataclass
class Written:
    """What the report says of a file."""

    operators: Counter[str] = field(default_factory=Counter)  # in the runtime's own names
    notes: list[str] = field(default_factory=list)
    graphs: list[Graph] | None = None  # the optimised graphs, if not the functions' own


class Target(abc.ABC):
    """A file format and its runtime. The constructor's keywords are options of `export`."""

    is_folder: ClassVar[bool] = False
    holds_several_functions: ClassVar[bool] = False  # a gradient does not count
    holds_state: ClassVar[bool] = False
    backend: Backend | None = None  # without one, a format cannot change a program's precision

    @abc.abstractmethod
    def write(self, functions: Sequence[Function], path: Path) -> Written:
        """Write to `path`, in an empty staging folder. Files written beside it move with it."""

    @abc.abstractmethod
    def run(self, path: Path, function: Function, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run a written file in its real runtime, through `isolation.isolated`."""

    def parts(self, path: Path, function: Function) -> "list[tuple[Target, Path]]":
        """The written files that hold a function, each of which is checked, with their targets."""
        return [(self, path)]

    def consumers(self) -> list[Consumer]:
        """The other programs that the file is for. The check runs it in those that are here."""
        return []

    def check_neighbours(self, path: Path) -> None:  # noqa: B027
        """Refuse if a file that goes beside `path` would replace someone else's."""

    def owns(self, folder: Path) -> bool:
        """Whether an existing folder is an export of ours, and so may be replaced."""
        return False
