"""The ONNX format."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from outjax.errors import UsageError
from outjax.isolation import isolated
from outjax.onnx import runner
from outjax.onnx.model import Assembler, store
from outjax.onnx.rules import support_at
from outjax.onnx.writer import Body, Shared, standalone
from outjax.passes.pipeline import prepare
from outjax.signature import METADATA_KEY, write_metadata
from outjax.target import Function, Target, Written

OPSETS = range(18, 27)


class OnnxTarget(Target):
    def __init__(self, opset: int = 23) -> None:
        if opset not in OPSETS:
            raise UsageError(f"opset={opset!r} is not one of {OPSETS[0]} to {OPSETS[-1]}.")
        self.opset = int(opset)
        self.support = support_at(self.opset)
        self._uncalled: set[str] = set()

    def write(self, functions: Sequence[Function], path: Path) -> Written:
        main, *others = functions
        self._uncalled = {function.name for function in others}
        shared = Shared(self.support, self.opset)
        bodies = [self._body(shared, function) for function in functions]
        assembler = Assembler(shared)
        for function, body in zip(others, bodies[1:]):
            ports = function.signature.inputs + function.signature.outputs
            assembler.function(body, function.name, [port.name for port in ports])
        outputs = [port.name for port in main.signature.outputs]
        model = assembler.model(bodies[0], main.title or main.name, outputs)
        metadata = write_metadata({function.name: function.signature for function in functions})
        model.metadata_props.add(key=METADATA_KEY, value=metadata)
        return Written(assembler.operators, store(model, assembler.weights, path))

    def _body(self, shared: Shared, function: Function) -> Body:
        graph = prepare(function.graph, self.support, channels_last=False)
        return standalone(shared, graph, [port.name for port in function.signature.inputs])

    def run(self, path: Path, function: Function, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if function.name in self._uncalled:
            return isolated(runner.run_function, path, function.name, inputs)
        return isolated(runner.run_file, path, inputs)
