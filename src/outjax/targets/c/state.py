"""The function that fills a caller's arrays with the state of the first call."""

from collections.abc import Mapping, Sequence

import numpy as np

from outjax.codegen.loops.ir import Buffer, Storage
from outjax.targets.c.header import Entry, c_type
from outjax.targets.c.names import comment, function_name


class InitialState:
    """The functions of a file share their state, so they share this."""

    def __init__(self, file: str, entries: Sequence[Entry]) -> None:
        first = entries[0]
        self._state = first.function.signature.state
        self._name = function_name(f"{file.rstrip('_')}_initial_state", [x.name for x in entries])
        end = len(first.function.signature.inputs)
        self._parameters = first.parameters[end - len(self._state) : end]
        patterns = [variable.pattern() for variable in self._state]
        patterns = [x.view(np.uint8) if x.dtype == bool else x for x in patterns]
        self.buffers = [Buffer(x.dtype, x.size, Storage.WEIGHT, x) for x in patterns]

    def _prototype(self, names: Sequence[str]) -> str:
        typed = (f"{c_type(variable.port)} *{name}" for variable, name in zip(self._state, names))
        return f"void {self._name}({', '.join(typed)})"

    def declaration(self) -> list[str]:
        manual = (
            "The last inputs and outputs are state. This gives it for the first call, and each call"
            " gives it for the next."
        )
        return [comment(manual), f"{self._prototype(self._parameters)};", ""] if self._state else []

    def definition(self, addresses: Mapping[Buffer, str]) -> list[str]:
        fills = [
            f"    for (size_t i = 0; i < {variable.initial_value().nbytes}u; i++)"
            f" ((unsigned char *)a{n})[i] ="
            f" ((const unsigned char *){addresses[buffer]})[i % {buffer.nbytes}u];"
            if variable.initial_value().size
            else f"    (void)a{n};"
            for n, (variable, buffer) in enumerate(zip(self._state, self.buffers))
        ]
        names = [f"a{n}" for n in range(len(fills))]
        return ["", self._prototype(names), "{", *fills, "}"] if fills else []
