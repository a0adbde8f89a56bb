"""The TFLite target."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from outjax.errors import require
from outjax.files.signature import write_metadata
from outjax.passes.pipeline import Backend, prepare
from outjax.passes.tune import FOR_INTERPRETERS
from outjax.system.isolation import isolated
from outjax.targets.protocol import Function, Target, Written
from outjax.targets.tflite import runner
from outjax.targets.tflite.delegation import delegation_notes
from outjax.targets.tflite.model import Subgraph, all_subgraphs
from outjax.targets.tflite.rules import RULES
from outjax.targets.tflite.rules.quantized import ARITHMETIC
from outjax.targets.tflite.variables import with_state_inside
from outjax.targets.tflite.writer import write_entry

BACKEND = Backend(RULES, FOR_INTERPRETERS, channels_last=True, arithmetic=ARITHMETIC)


class TfliteTarget(Target):
    holds_several_functions = True
    holds_state = True
    backend = BACKEND

    def __init__(self) -> None:
        require("ai_edge_litert.schema_py_generated", "tflite")

    def write(self, functions: Sequence[Function], path: Path) -> Written:
        from outjax.targets.tflite.container import write_model

        entries = [_entry(function, functions) for function in functions]
        if functions[0].state_is_internal:
            entries = with_state_inside(entries, functions[0].signature.state)
        write_model(entries, write_metadata({f.name: f.stored_signature for f in functions}), path)
        operators = [op for subgraph in all_subgraphs(entries) for op in subgraph.operators]
        return Written(Counter(op.name for op in operators), delegation_notes(operators))

    def run(self, path: Path, function: Function, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return isolated(runner.run, path, function.name, inputs, function.calls)


def _entry(function: Function, file: Sequence[Function]) -> Subgraph:
    graph = prepare(function.graph, BACKEND, [f.graph for f in file])
    entry = write_entry(function.name, graph, RULES, function.example_sizes())
    ports = (*function.signature.inputs, *function.signature.outputs)
    for tensor, port in zip((*entry.inputs, *entry.outputs), ports, strict=True):
        tensor.name = port.name
    return entry
