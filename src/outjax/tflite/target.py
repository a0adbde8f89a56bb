"""The TFLite target."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from outjax.errors import require
from outjax.ir import sizes
from outjax.isolation import isolated
from outjax.passes.pipeline import prepare
from outjax.signature import write_metadata
from outjax.target import Function, Target, Written
from outjax.tflite import runner
from outjax.tflite.delegation import delegation_notes
from outjax.tflite.model import Subgraph, all_subgraphs
from outjax.tflite.rules import rules
from outjax.tflite.writer import write_entry


class TfliteTarget(Target):
    holds_several_functions = True

    def __init__(self) -> None:
        require("ai_edge_litert.schema_py_generated", "tflite")

    def write(self, functions: Sequence[Function], path: Path) -> Written:
        from outjax.tflite.container import write_model

        entries = [_entry(function, functions) for function in functions]
        write_model(entries, write_metadata({f.name: f.signature for f in functions}), path)
        operators = [op for subgraph in all_subgraphs(entries) for op in subgraph.operators]
        return Written(Counter(op.name for op in operators), delegation_notes(operators))

    def run(self, path: Path, function: Function, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return isolated(runner.run, path, function.name, inputs)


def _entry(function: Function, file: Sequence[Function]) -> Subgraph:
    graph = prepare(function.graph, rules, channels_last=True, beside=[f.graph for f in file])
    example_sizes = sizes.bind(
        [node.shape for node in graph.inputs],
        lambda index, axis: function.examples[index].shape[axis],
    )
    entry = write_entry(function.name, graph, rules, example_sizes)
    ports = (*function.signature.inputs, *function.signature.outputs)
    for tensor, port in zip((*entry.inputs, *entry.outputs), ports, strict=True):
        tensor.name = port.name
    return entry
