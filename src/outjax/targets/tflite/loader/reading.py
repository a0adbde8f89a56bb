"""Parsing a TFLite file and its tensors, trusting nothing that it declares. Imports no JAX."""

import contextlib
import functools
import math
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from outjax.errors import OutjaxError, UnsupportedOpError, require
from outjax.files.description import (
    ANY_SIZE,
    Description,
    LoadError,
    describes,
    entry_points,
    foreign_signature,
)
from outjax.files.signature import MAIN, METADATA_KEY, Port, Signature, read_metadata
from outjax.targets.tflite.loader.sparse import densified

schema: Any = require("ai_edge_litert.schema_py_generated", "tflite")

_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
_OFFSET_BYTES = 4
RANDOM = ("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM")


def enum_names(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if name.isupper()}


_BUILTINS, _TYPES = enum_names(schema.BuiltinOperator), enum_names(schema.TensorType)


def items(vector: Any) -> list[Any]:
    """A flatbuffer's vector, which may be absent."""
    return [] if vector is None else vector.tolist() if isinstance(vector, np.ndarray) else vector


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def dtype_of_code(code: int) -> np.dtype:
    name = _TYPES.get(code, f"type {code}").lower()
    try:
        return np.dtype(getattr(ml_dtypes, name, None) or getattr(np, name))
    except AttributeError:
        raise UnsupportedOpError(f"it holds a tensor of {name}, which JAX lacks") from None


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    try:
        yield
    except OutjaxError:
        raise
    except (struct.error, AttributeError, LookupError, OverflowError, TypeError, ValueError):
        raise LoadError("it is cut short or damaged") from None


class EntryPoint(NamedTuple):
    subgraph: int
    signature: Signature
    is_ours: bool


class File:
    def __init__(self, path: Path) -> None:
        self._bytes = path.read_bytes()
        root = schema.Model.GetRootAs(self._bytes)
        # Tables can be shared, so that a small file could unpack into a huge model.
        entries = 0
        for subgraph in map(root.Subgraphs, range(root.SubgraphsLength())):
            entries += subgraph.TensorsLength() + subgraph.OperatorsLength()
            if entries * _OFFSET_BYTES > len(self._bytes):
                raise LoadError("it declares more tensors and operators than it has room for")
        self.model = schema.ModelT.InitFromObj(root)
        if not self.model.subgraphs:
            raise LoadError("it holds no graph")

    def buffer(self, index: int) -> np.ndarray:
        buffer = self.model.buffers[index]
        if buffer.offset > 1:  # large files keep their weights after the flatbuffer
            return np.frombuffer(self._bytes, np.uint8, buffer.size, buffer.offset)
        return np.empty(0, np.uint8) if buffer.data is None else buffer.data

    def stored(self, tensor: Any) -> np.ndarray | None:
        """A constant tensor's elements."""
        if tensor.externalBuffer:
            raise UnsupportedOpError("it keeps weights in other files")
        data, shape = self.buffer(tensor.buffer), items(tensor.shape)
        if not data.size:
            return None
        dtype, count = dtype_of_code(tensor.type), math.prod(shape)
        if tensor.sparsity:
            if dtype.name in _PACKED_BITS:
                raise UnsupportedOpError(f"it holds a sparse tensor of {dtype}")
            return densified(data.view(dtype), shape, tensor.sparsity)
        bits = _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize)
        if min(shape, default=0) < 0 or data.size < (needed := (count * bits + 7) // 8):
            raise LoadError(
                f"the tensor {text(tensor.name)!r} does not hold the data for its shape {shape}"
            )
        if bits >= 8:
            return data[:needed].view(dtype).reshape(shape)
        # Each field goes to the top of a byte, and comes down again with its sign.
        tops = data[:needed, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        fields = (tops if dtype.name == "uint4" else tops.view(np.int8)) >> (8 - bits)
        return fields.reshape(-1)[:count].reshape(shape)

    def operator_name(self, operator: Any) -> str:
        code = self.model.operatorCodes[operator.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        name = _BUILTINS.get(number, f"builtin {number}")
        return f"{text(code.customCode)} (custom)" if name == "CUSTOM" else name

    @functools.cached_property
    def draws(self) -> bool:
        operators = (op for graph in self.model.subgraphs for op in items(graph.operators))
        return any(self.operator_name(operator) in RANDOM for operator in operators)

    def _recorded(self) -> dict[str, Signature]:
        for entry in items(self.model.metadata):
            if text(entry.name) == METADATA_KEY:
                return read_metadata(self.buffer(entry.buffer).tobytes())
        return {}

    def functions(self) -> dict[str, EntryPoint]:
        """All signatures. Ports stand in their subgraph's order, under the signature's names."""
        recorded, found = self._recorded(), {}
        for definition in items(self.model.signatureDefs) or [schema.SignatureDefT()]:
            name = text(definition.signatureKey) or MAIN
            subgraph = self.model.subgraphs[definition.subgraphIndex]
            inputs = _ports(subgraph, subgraph.inputs, items(definition.inputs))
            outputs = _ports(subgraph, subgraph.outputs, items(definition.outputs))
            is_ours = name in recorded and describes(recorded[name], inputs, outputs)
            signature = (
                recorded[name] if is_ours else foreign_signature(inputs, outputs, draws=self.draws)
            )
            found[name] = EntryPoint(definition.subgraphIndex, signature, is_ours)
        return found


def _ports(subgraph: Any, indices: Any, mapped: Sequence[Any]) -> list[Port]:
    names = {entry.tensorIndex: entry.name for entry in mapped}
    ports = []
    for index in items(indices):
        tensor = subgraph.tensors[index]
        sizes = items(tensor.shapeSignature) or items(tensor.shape)
        shape = tuple(ANY_SIZE if size < 0 else size for size in sizes)
        ports.append(
            Port(text(names.get(index, tensor.name)), shape, dtype_of_code(tensor.type).name)
        )
    return ports


def describe_tflite(path: Path) -> Description:
    with parsing():
        file = File(path)
        subgraphs, functions = file.model.subgraphs, file.functions()
        operators = [file.operator_name(op) for graph in subgraphs for op in items(graph.operators)]
        names = {t.buffer: text(t.name) for graph in subgraphs[::-1] for t in items(graph.tensors)}
        weights: Counter[str] = Counter()
        for index, name in names.items():
            weights[name] += file.buffer(index).size
        has_grids = any(
            t.quantization and items(t.quantization.scale) and not file.buffer(t.buffer).size
            for graph in subgraphs
            for t in items(graph.tensors)
        )
    signatures = entry_points({name: entry.signature for name, entry in functions.items()})
    is_ours = all(entry.is_ours for entry in functions.values())
    return Description("tflite", signatures, Counter(operators), dict(+weights), is_ours, has_grids)
