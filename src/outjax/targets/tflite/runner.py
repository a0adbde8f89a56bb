"""Running a TFLite file in LiteRT. Imports no JAX, so that a helper process starts quickly."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - LiteRT needs NumPy to know bfloat16
import numpy as np

from outjax.errors import RunError, require


def open_interpreter(path: str | os.PathLike, threads: int | None = None) -> Any:
    litert = require("ai_edge_litert.interpreter", "tflite")
    return litert.Interpreter(model_path=os.fspath(path), num_threads=threads)


class Runner:
    """One signature of a file, as a reusable function from arrays to a list of arrays.

    Inputs and outputs are in the file's order. New input shapes resize the tensors.
    """

    def __init__(
        self, path: str | os.PathLike, signature: str | None = None, threads: int | None = None
    ) -> None:
        schema = require("ai_edge_litert.schema_py_generated", "tflite")
        self.interpreter = open_interpreter(path, threads)
        # The public signature runner takes keywords, loses the order, and resizes at each call.
        self._native = self.interpreter._interpreter
        is_named = signature and self.interpreter.get_signature_list()
        self._index = self._native.GetSubgraphIndexFromSignature(signature) if is_named else 0
        subgraph = schema.Model.GetRootAs(np.memmap(path, mode="r")).Subgraphs(self._index)
        self._inputs = [subgraph.Inputs(i) for i in range(subgraph.InputsLength())]
        self._outputs = [subgraph.Outputs(i) for i in range(subgraph.OutputsLength())]
        self._shapes: list[tuple[int, ...]] | None = None

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        if len(shapes) != len(self._inputs):
            raise RunError(f"the file takes {len(self._inputs)} inputs, not {len(shapes)}")
        self._shapes = None
        for tensor, shape in zip(self._inputs, shapes):
            self._native.ResizeInputTensor(tensor, np.array(shape, np.int32), True, self._index)
        self._native.AllocateTensors(self._index)
        self._shapes = shapes

    def __call__(self, *inputs: Any) -> list[np.ndarray]:
        arrays = [np.asarray(x) for x in inputs]
        if (shapes := [x.shape for x in arrays]) != self._shapes:
            self._resize(shapes)
        native, index = self._native, self._index
        for tensor, array in zip(self._inputs, arrays):
            if array.size:
                native.SetTensor(tensor, array, index)
        native.Invoke(index)
        return [native.GetTensor(tensor, index) for tensor in self._outputs]


def opener(function: str, names: Sequence[str], threads: int) -> Callable[[Path], Any]:
    require("ai_edge_litert.interpreter", "tflite")
    require("ai_edge_litert.schema_py_generated", "tflite")
    return lambda path: Runner(path, function, threads)


def run(
    path: str | os.PathLike, signature: str | None, inputs: Sequence[Any], calls: int = 1
) -> list[np.ndarray]:
    runner = Runner(path, signature)
    return [runner(*inputs) for _ in range(calls)][-1]
