"""The ONNX format."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from outjax.errors import Problem, UnsupportedOpError, UsageError
from outjax.files.signature import METADATA_KEY, write_metadata
from outjax.ir import Graph
from outjax.ir.types import is_float
from outjax.passes.pipeline import Backend, prepare
from outjax.passes.tune import FOR_INTERPRETERS, Tuning
from outjax.system.isolation import isolated
from outjax.targets.consumers import Consumer
from outjax.targets.onnx import consumers, portable, runner
from outjax.targets.onnx.model import Assembler, store
from outjax.targets.onnx.opsets import lowest_opset, support_for
from outjax.targets.onnx.rules import ARITHMETIC
from outjax.targets.onnx.rules.table import BITCAST_OPSET, OPSETS
from outjax.targets.onnx.writer import Body, Shared, standalone
from outjax.targets.profiles import read_profile, refuse_other_ports
from outjax.targets.protocol import Function, Target, Written

_SHIFTS = (
    "OpenVINO gets this file's BitShift wrong, and so any random numbers. For it, pass"
    ' profile="portable".'
)
_DEEPEST_NESTING = 30  # a subgraph is three messages deep, and protobuf reads a hundred


def _refuse_signed_nan(function: Function) -> None:
    """No operator before BitCast reads a NaN's sign, which decides where top_k ranks it."""
    ranking = next((node for node in function.graph.walk() if node.op.name == "top_k"), None)
    floats = (x for x in function.examples if ranking and is_float(x.dtype))
    if ranking and any((np.isnan(x) & np.signbit(x)).any() for x in floats):
        cause = "An example holds a negative NaN, which top_k ranks last and this opset cannot see."
        remedy = f"Pass opset={BITCAST_OPSET}."
        raise UnsupportedOpError.listing([Problem(cause, ranking.source, remedy)])


def _refuse_deep_nesting(graph: Graph, depth: int = 0) -> None:
    for node in graph.nodes:
        if node.regions and depth == _DEEPEST_NESTING:
            cause = f"Loops and branches nest over {depth} deep, which protobuf cannot read."
            raise UnsupportedOpError(str(Problem(cause, node.source, "Use lax.switch or a loop.")))
        for region in node.regions.values():
            _refuse_deep_nesting(region, depth + 1)


def _ports(function: Function) -> list[str]:
    return [port.name for port in function.signature.inputs + function.signature.outputs]


class OnnxTarget(Target):
    backend: Backend

    def __init__(self, opset: int | None = None, profile: str | None = None) -> None:
        self._is_portable = bool(read_profile(profile, "ONNX"))
        newest = portable.NEWEST_OPSET if self._is_portable else OPSETS[-1]
        if opset is not None and opset not in range(OPSETS[0], newest + 1):
            raise UsageError(
                f"opset={opset!r} is not one of {OPSETS[0]} to {newest}"
                + (", which the portable profile keeps to." if self._is_portable else ".")
            )
        self.opset = opset and int(opset)
        self._support = (portable.support_for if self._is_portable else support_for)(self.opset)
        arithmetic = portable.ARITHMETIC if self._is_portable else ARITHMETIC
        tunings = FOR_INTERPRETERS | (Tuning(0) if self._is_portable else Tuning.FOLLOW_CACHES)
        self.backend = Backend(self._support, tunings, False, arithmetic)
        self._uncalled: set[str] = set()

    def write(self, functions: Sequence[Function], path: Path) -> Written:
        if self._is_portable:
            refuse_other_ports(functions, portable.PORT_DTYPES, "a portable file")
        main, *others = functions
        self._uncalled = {function.name for function in others}
        graphs = {function.name: self._prepared(function, functions) for function in functions}
        support = self.backend.support
        opset, notes = (self.opset, []) if self.opset else lowest_opset(graphs.values(), support)
        shared = Shared(support, opset, for_cpu=support is self._support)

        def body(function: Function) -> Body:
            names = [port.name for port in function.signature.inputs]
            return standalone(shared, graphs[function.name], names)

        called = body(main)
        uncalled = {other.name: (body(other), _ports(other)) for other in others}
        assembler = Assembler(shared)
        model = assembler.model(main.title or main.name, called, _ports(main), uncalled)
        metadata = write_metadata({function.name: function.signature for function in functions})
        model.metadata_props.add(key=METADATA_KEY, value=metadata)
        notes += [_SHIFTS] * bool(assembler.operators["BitShift"] and support is self._support)
        return Written(assembler.operators, notes + store(model, assembler.weights, path))

    def _prepared(self, function: Function, file: Sequence[Function]) -> Graph:
        if self.opset != BITCAST_OPSET:
            _refuse_signed_nan(function)
        _refuse_deep_nesting(function.graph)
        return prepare(function.graph, self.backend, [other.graph for other in file])

    def consumers(self) -> list[Consumer]:
        return [consumers.OPENVINO, consumers.OPENCV, consumers.TRACT] * self._is_portable

    def run(self, path: Path, function: Function, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if function.name in self._uncalled:
            return isolated(runner.run_function, path, function.name, inputs)
        return isolated(runner.run_file, path, inputs)
