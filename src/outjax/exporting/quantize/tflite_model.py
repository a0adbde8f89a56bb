"""Editing a TFLite model's tensors and operators."""

import copy
from collections import Counter
from collections.abc import Hashable, Iterable
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from outjax.exporting.quantize.numerics import best_axis, channel_scales, to_int8

# The axis of output channels in these operators' second input.
CHANNEL_AXIS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 0, "FULLY_CONNECTED": 0}
_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {
    np.dtype(name): getattr(schema.TensorType, name.upper())
    for name in ("float32", "float16", "int8", "int32")
}


def scaled(
    scales: Iterable[float], zero_point: int = 0, axis: int = 0
) -> schema.QuantizationParametersT:
    parameters = schema.QuantizationParametersT()
    parameters.scale = np.asarray(scales, np.float32)
    parameters.zeroPoint = np.full(len(parameters.scale), zero_point, np.int64)
    parameters.quantizedDimension = axis
    return parameters


class Model:
    """A file's contents. Subgraphs that share a weight go on sharing its narrow copy."""

    def __init__(self, path: Path) -> None:
        self.root = flatbuffer_utils.read_model_from_bytearray(memoryview(path.read_bytes()))
        self.subgraphs = [Subgraph(self, graph) for graph in self.root.subgraphs]
        self.narrow_buffers: dict[Hashable, int] = {}
        self.int8_axes: dict[Hashable, int] = {}  # by weight, once it has a copy in int8

    def name_of(self, op: schema.OperatorT) -> str:
        code = self.root.operatorCodes[op.opcodeIndex]
        return _NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]

    def opcode(self, name: str, version: int) -> int:
        builtin, codes = getattr(schema.BuiltinOperator, name), self.root.operatorCodes
        for index, code in enumerate(codes):
            if (code.builtinCode, code.version) == (builtin, version):
                return index
        code = schema.OperatorCodeT()
        code.builtinCode, code.deprecatedBuiltinCode = builtin, min(builtin, 127)
        code.version = version
        codes.append(code)
        return len(codes) - 1

    def require_version(self, op: schema.OperatorT, version: int) -> None:
        version = max(version, self.root.operatorCodes[op.opcodeIndex].version)
        op.opcodeIndex = self.opcode(self.name_of(op), version)

    def add_buffer(self, array: np.ndarray) -> int:
        buffer = schema.BufferT()
        buffer.data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.root.buffers.append(buffer)
        return len(self.root.buffers) - 1

    def count_operators(self) -> Counter[str]:
        return Counter(self.name_of(op) for graph in self.subgraphs for op in graph.operators)


class Subgraph:
    def __init__(self, model: Model, graph: schema.SubGraphT) -> None:
        self.model, self.graph = model, graph
        graph.operators = graph.operators or []
        self.tensors: list[schema.TensorT] = graph.tensors or []
        self.outputs: list[int] = graph.outputs or []

    @property
    def operators(self) -> list[schema.OperatorT]:
        return self.graph.operators

    def live_tensors(self) -> set[int]:
        ports = [self.graph.inputs, self.outputs]
        for op in self.operators:
            ports += [op.inputs, op.outputs]
        return {index for indices in ports for index in indices or () if index >= 0}

    def is_float(self, index: int) -> bool:
        return index >= 0 and self.tensors[index].type == schema.TensorType.FLOAT32

    def rank(self, index: int) -> int:
        return len(self.tensors[index].shape or ())

    def float_constant(self, index: int) -> np.ndarray | None:
        if not self.is_float(index):
            return None
        tensor = self.tensors[index]
        data = self.model.root.buffers[tensor.buffer].data
        if data is None or not len(data):
            return None
        return np.frombuffer(data, np.float32).reshape(tensor.shape or ())

    def weight_key(self, index: int) -> Hashable:
        return self.tensors[index].buffer, *self.tensors[index].shape

    def twin(
        self,
        index: int,
        dtype: str,
        quantization: schema.QuantizationParametersT | None = None,
        buffer: int = 0,
    ) -> int:
        """A new tensor like the one at `index`, of another type."""
        tensor = copy.copy(self.tensors[index])
        tensor.name = b"%s_%s_%d" % (tensor.name or b"", dtype.encode(), len(self.tensors))
        tensor.type, tensor.quantization = _TYPES[np.dtype(dtype)], quantization
        tensor.buffer = buffer
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def float16_weight(self, index: int, array: np.ndarray) -> int:
        key, buffers = self.weight_key(index), self.model.narrow_buffers
        if key not in buffers:
            buffers[key] = self.model.add_buffer(array.astype(np.float16))
        return self.twin(index, "float16", buffer=buffers[key])

    def int8_weight(
        self,
        index: int,
        array: np.ndarray,
        reader: str | None,
        least_scales: np.ndarray | float = 0,
    ) -> int:
        """The weight in int8, laid out for the operator that has it as its second input, if any."""
        known = self.model.int8_axes.get(self.weight_key(index))
        axis = CHANNEL_AXIS[reader] if reader else best_axis(array) if known is None else known
        window = (1, 2) if reader and array.ndim == 4 else ()
        scales = np.maximum(channel_scales(array, axis), least_scales, dtype=np.float32)
        key, buffers = (self.weight_key(index), axis, scales.tobytes()), self.model.narrow_buffers
        if key not in buffers:
            buffers[key] = self.model.add_buffer(to_int8(array, axis, scales, window))
        self.model.int8_axes.setdefault(self.weight_key(index), axis)
        return self.twin(index, "int8", scaled(scales, axis=axis), buffers[key])

    def conversion(self, name: str, version: int, source: int, result: int) -> schema.OperatorT:
        op = schema.OperatorT()
        op.opcodeIndex, op.inputs, op.outputs = self.model.opcode(name, version), [source], [result]
        return op
