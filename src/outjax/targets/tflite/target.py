"""The TFLite target."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from outjax.errors import require
from outjax.files.signature import write_metadata
from outjax.passes.pipeline import Backend, prepare
from outjax.system.isolation import isolated
from outjax.targets.consumers import Consumer
from outjax.targets.profiles import read_profile
from outjax.targets.protocol import Function, Target, Written
from outjax.targets.tflite import runner
from outjax.targets.tflite.model import Subgraph, all_subgraphs
from outjax.targets.tflite.profiles import PROFILES
from outjax.targets.tflite.variables import with_state_inside
from outjax.targets.tflite.writer import write_entry


class TfliteTarget(Target):
    holds_several_functions = True
    holds_state = True
    backend: Backend

    def __init__(self, profile: str | None = None) -> None:
        require("ai_edge_litert.schema_py_generated", "tflite")
        self._profile = PROFILES[read_profile(profile, "TFLite")]()
        self.backend = self._profile.backend()

    def write(self, functions: Sequence[Function], path: Path) -> Written:
        from outjax.targets.tflite.container import write_model

        self._profile.admit(functions)
        entries = [_entry(function, functions, self.backend) for function in functions]
        if functions[0].state_is_internal:
            entries = with_state_inside(entries, functions[0].signature.state)
        notes = self._profile.review(functions, entries)
        write_model(entries, write_metadata({f.name: f.stored_signature for f in functions}), path)
        operators = (op for subgraph in all_subgraphs(entries) for op in subgraph.operators)
        return Written(Counter(op.name for op in operators), notes)

    def consumers(self) -> list[Consumer]:
        return self._profile.consumers()

    def run(self, path: Path, function: Function, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return isolated(runner.run, path, function.name, inputs, function.calls)


def _entry(function: Function, file: Sequence[Function], backend: Backend) -> Subgraph:
    graph = prepare(function.graph, backend, [f.graph for f in file])
    entry = write_entry(function.name, graph, backend.support, function.example_sizes())
    ports = (*function.signature.inputs, *function.signature.outputs)
    for tensor, port in zip((*entry.inputs, *entry.outputs), ports, strict=True):
        tensor.name = port.name
    return entry
