"""The flatbuffer. Its tables come first, and the weights are streamed out after them.

A flatbuffer is built from its end, and counts positions back from there. So a negative position
lies past the tables, and a buffer can point at bytes that the builder never holds.
"""

import functools
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from outjax.files.signature import METADATA_KEY
from outjax.files.storage import byte_chunks
from outjax.ir import Data, Shape, Type, sizes
from outjax.ir.types import I4, U8
from outjax.passes.weights import packed
from outjax.system.progress import progress
from outjax.targets.tflite.model import RESOURCE, Operator, Scaling, Subgraph, Tensor, all_subgraphs
from outjax.targets.tflite.versions import version_of

ALIGNMENT = 64  # LiteRT copies weights that are less aligned
LARGEST_FLATBUFFER = 2**31 - 1
_SMALL_ALIGNMENT = 16  # serves the many buffers that hold a shape or a scalar
_READ_AHEAD = 16  # XNNPACK's kernels may read this far past a tensor
_LENGTH = struct.Struct("<I")
_SCHEMA_VERSION = 3
_LAYER_WORDS = "FULLY_CONNECTED", "CONV", "EMBEDDING_LOOKUP", "GATHER"

_ENUMS = {"padding": schema.Padding, "fused_activation_function": schema.ActivationFunctionType}
_OPTION_TABLES = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2DOptions"),
    **dict.fromkeys(("MEAN", "SUM"), "ReducerOptions"),
    **{f"REDUCE_{kind}": "ReducerOptions" for kind in ("ALL", "ANY", "MAX", "MIN", "PROD")},
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimumOptions"),
}


@functools.cache
def _tensor_type(dtype: np.dtype) -> int:
    return getattr(schema.TensorType, "RESOURCE" if dtype == RESOURCE else dtype.name.upper())


@functools.cache
def _option_table(builtin: str) -> str | None:
    """Most tables are named after their builtin, in other letter case."""
    names = [*vars(schema.BuiltinOptions), *vars(schema.BuiltinOptions2)]
    wanted = builtin.replace("_", "").lower() + "options"
    return _OPTION_TABLES.get(builtin) or next((n for n in names if n.lower() == wanted), None)


def _camel_case(name: str) -> str:
    first, *others = name.split("_")
    return first + "".join(word.capitalize() for word in others)


def _layer_of(tensor: Tensor) -> str:
    """The result of a layer is named after it."""
    operator = tensor.producer
    is_layer = operator and any(word in operator.name for word in _LAYER_WORDS)
    return f"{operator.source.label}/" if operator and operator.source and is_layer else ""


class _Buffer(NamedTuple):
    data: Data
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        size = self.data.array.size
        return (size + 1) // 2 if self.dtype == I4 else size * self.dtype.itemsize

    def chunks(self) -> Iterator[Any]:
        array = packed(self.data.array) if self.dtype == I4 else self.data.array
        for chunk in byte_chunks(array):
            is_ready = self.dtype in (array.dtype, I4)
            yield chunk if is_ready else np.frombuffer(chunk, array.dtype).astype(self.dtype)


def _place(buffers: Sequence[_Buffer]) -> list[int]:
    """Where each buffer starts after the tables, with room for a length before it."""
    starts, end = [], 0
    for buffer in buffers:
        alignment = ALIGNMENT if buffer.nbytes > ALIGNMENT else _SMALL_ALIGNMENT
        starts.append(-(-(end + _LENGTH.size) // alignment) * alignment)
        end = starts[-1] + buffer.nbytes
    return starts


class _Tables:
    """Builds everything but the buffers' contents. Equal vectors and options are stored once."""

    def __init__(self, subgraphs: Sequence[Subgraph]) -> None:
        self.builder = flatbuffers.Builder()
        self.subgraphs = {subgraph: index for index, subgraph in enumerate(subgraphs)}
        self.buffers: dict[_Buffer, int] = {}
        self.codes: dict[tuple[str, int], int] = {}
        self.tensors: dict[Subgraph, dict[Tensor, int]] = {}
        self._shared: dict[tuple, int] = {}

    def buffer_index(self, data: Data | None, dtype: np.dtype) -> int:
        """Buffer 0 is the empty one."""
        if data is None or not data.array.size:
            return 0
        return self.buffers.setdefault(_Buffer(data, dtype), len(self.buffers) + 1)

    def integers(self, values: Sequence[int]) -> int:
        key = tuple(values)
        if key not in self._shared:
            packed = struct.pack(f"<{len(key)}i", *key)
            self.builder.StartVector(4, len(key), 4)
            self.builder.head -= len(packed)
            self.builder.Bytes[self.builder.head : self.builder.head + len(packed)] = packed
            self._shared[key] = self.builder.EndVector()
        return self._shared[key]

    def table(self, name: str, **fields: int | None) -> int:
        """A table from scalars and the positions of finished parts. Omits fields that are None."""
        getattr(schema, f"{name}Start")(self.builder)
        for field, value in fields.items():
            if value is not None:
                getattr(schema, f"{name}Add{field}")(self.builder, value)
        return self.builder.EndObject()

    def vector(self, tables: Sequence[int]) -> int:
        self.builder.StartVector(4, len(tables), 4)
        for position in reversed(tables):
            self.builder.PrependUOffsetTRelative(position)
        return self.builder.EndVector()

    def quantization(self, scaling: Scaling | None, tensors: Mapping[Any, int]) -> int | None:
        if scaling is None:
            return None
        parameters = schema.QuantizationParametersT(quantizedDimension=scaling.axis)
        if scaling.block:
            parameters.detailsType = schema.QuantizationDetails.BlockwiseQuantization
            parameters.details = schema.BlockwiseQuantizationT(tensors[scaling], -1, scaling.block)
            return parameters.Pack(self.builder)
        if (key := ("scaling", scaling)) not in self._shared:
            parameters.scale = scaling.scales.array.reshape(-1)
            parameters.zeroPoint = np.full(len(parameters.scale), scaling.zero_point, np.int64)
            self._shared[key] = parameters.Pack(self.builder)
        return self._shared[key]

    def tensor(
        self, tensor: Tensor, name: str, default_sizes: Mapping[str, int], quantization: int | None
    ) -> int:
        shape: Shape = tensor.shape
        signature = None
        if not sizes.is_static(shape):
            signature = self.integers([-1 if sizes.is_symbolic(n) else n for n in shape])
            shape = sizes.substitute(shape, default_sizes)
        return self.table(
            "Tensor",
            Shape=self.integers(shape),
            Buffer=self.buffer_index(tensor.data, tensor.dtype),
            Name=self.builder.CreateString(name),
            ShapeSignature=signature,
            Quantization=quantization,
            Type=_tensor_type(tensor.dtype),
            HasRank=True,
        )

    def option(self, name: str, value: Any) -> Any:
        if isinstance(value, Subgraph):
            return self.subgraphs[value]
        if isinstance(value, np.dtype):
            return _tensor_type(value)
        return getattr(_ENUMS[name], value) if name in _ENUMS else value

    def options(self, operator: Operator) -> dict[str, int]:
        table = _option_table(operator.name)
        if table is None:
            return {}
        key = (table, *operator.options.items())
        if key not in self._shared:
            fields = {_camel_case(k): self.option(k, v) for k, v in operator.options.items()}
            self._shared[key] = getattr(schema, f"{table}T")(**fields).Pack(self.builder)
        union = "BuiltinOptions" if hasattr(schema.BuiltinOptions, table) else "BuiltinOptions2"
        return {union: self._shared[key], f"{union}Type": getattr(getattr(schema, union), table)}

    def operator(self, operator: Operator, tensors: Mapping[Tensor, int]) -> int:
        code = (operator.name, version_of(operator))
        return self.table(
            "Operator",
            OpcodeIndex=self.codes.setdefault(code, len(self.codes)),
            Inputs=self.integers([tensors[x] if x else -1 for x in operator.inputs]),
            Outputs=self.integers([tensors[y] for y in operator.outputs]),
            **self.options(operator),
        )

    def subgraph(self, subgraph: Subgraph, is_entry: bool) -> int:
        suffix = "" if is_entry else f"_{self.subgraphs[subgraph]}"  # tools need unique names
        used = (x for op in subgraph.operators for x in (*op.operands, *op.outputs))
        ordered = dict.fromkeys([*subgraph.inputs, *used, *subgraph.outputs])
        indices = self.tensors[subgraph] = {tensor: index for index, tensor in enumerate(ordered)}
        # The scales of blocks are tensors too, which no operator reads.
        blocks = dict.fromkeys(x.scaling for x in ordered if x.scaling and x.scaling.block)
        places = {scaling: index for index, scaling in enumerate(blocks, len(ordered))}
        scales = [Tensor(Type.of(x.scales.array), x.scales) for x in blocks]
        tensors = []
        for index, tensor in enumerate([*ordered, *scales]):
            # Quantisers need names that are unique in the whole file.
            name = tensor.name or f"{_layer_of(tensor)}{self.subgraphs[subgraph]}/{index}"
            quantization = self.quantization(tensor.scaling, places)
            tensors.append(self.tensor(tensor, name, subgraph.default_sizes, quantization))
        return self.table(
            "SubGraph",
            Tensors=self.vector(tensors),
            Inputs=self.integers([indices[x] for x in subgraph.inputs]),
            Outputs=self.integers([indices[y] for y in subgraph.outputs]),
            Operators=self.vector([self.operator(op, indices) for op in subgraph.operators]),
            Name=self.builder.CreateString(subgraph.name + suffix),
        )

    def signature(self, entry: Subgraph) -> int:
        def ports(tensors: Sequence[Tensor]) -> list[Any]:
            return [schema.TensorMapT(x.name, self.tensors[entry][x]) for x in tensors]

        inputs, outputs = ports(entry.inputs), ports(entry.outputs)
        definition = schema.SignatureDefT(inputs, outputs, entry.name, self.subgraphs[entry])
        return definition.Pack(self.builder)

    def code(self, name: str, version: int) -> int:
        number = getattr(schema.BuiltinOperator, name)
        narrow = min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        return self.table(
            "OperatorCode", BuiltinCode=number, Version=version, DeprecatedBuiltinCode=narrow
        )


def _build(entries: Sequence[Subgraph], metadata: str) -> tuple[bytearray, dict[int, _Buffer]]:
    """The tables' bytes, and the buffers by their start after them."""
    tables = _Tables(all_subgraphs(entries))
    builder = tables.builder
    builder.minalign = ALIGNMENT  # of the tables' length
    metadata_index = tables.buffer_index(Data(np.frombuffer(metadata.encode(), U8)), U8)
    fields = {
        "Subgraphs": tables.vector(
            [tables.subgraph(graph, graph in entries) for graph in tables.subgraphs]
        ),
        "SignatureDefs": tables.vector([tables.signature(entry) for entry in entries]),
        "OperatorCodes": tables.vector([tables.code(*code) for code in tables.codes]),
        "Description": builder.CreateString("outjax"),
        "Metadata": tables.vector([schema.MetadataT(METADATA_KEY, metadata_index).Pack(builder)]),
    }

    # Metadata and small buffers stay within the flatbuffer's reach, so they come first.
    indices = tables.buffers
    buffers = sorted(indices, key=lambda buffer: (indices[buffer] != metadata_index, buffer.nbytes))
    starts = _place(buffers)
    longest_tables = builder.Offset() + ALIGNMENT * (len(buffers) + 4)
    fits = longest_tables + starts[-1] + buffers[-1].nbytes + _READ_AHEAD <= LARGEST_FLATBUFFER
    positions = {0: tables.table("Buffer")}
    offset_fields = []
    for buffer, start in zip(buffers, starts):
        if fits or indices[buffer] == metadata_index or buffer.nbytes <= ALIGNMENT:
            positions[indices[buffer]] = tables.table("Buffer", Data=_LENGTH.size - start)
        else:
            schema.BufferStart(builder)
            schema.BufferAddSize(builder, buffer.nbytes)
            schema.BufferAddOffset(builder, start)
            offset_fields.append((builder.Offset(), start))
            positions[indices[buffer]] = builder.EndObject()
    fields["Buffers"] = tables.vector([positions[index] for index in sorted(positions)])
    builder.Finish(tables.table("Model", Version=_SCHEMA_VERSION, **fields), b"TFL3")

    head = bytearray(builder.Output())
    for position, start in offset_fields:  # offsets count from the file's start, known only now
        struct.pack_into("<Q", head, len(head) - position, len(head) + start)
    return head, dict(zip(starts, buffers))


def write_model(entries: Sequence[Subgraph], metadata: str, path: Path) -> None:
    """Each entry becomes a signature of its name."""
    head, buffers = _build(entries, metadata)
    total = sum(buffer.nbytes for buffer in buffers.values())
    with path.open("wb") as file, progress("Writing weights", total) as advance:
        file.write(head)
        for start, buffer in buffers.items():
            gap = len(head) + start - file.tell() - _LENGTH.size
            file.write(bytes(gap) + _LENGTH.pack(min(buffer.nbytes, LARGEST_FLATBUFFER)))
            for chunk in buffer.chunks():
                advance(file.write(chunk))
        file.write(bytes(_READ_AHEAD))
