"""Writing an edited TFLite model, without what it no longer uses and with aligned weights."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import flatbuffers
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools.flatbuffer_utils import convert_object_to_bytearray

from outjax.exporting.quantize.tflite_model import Model

_ALIGNMENT = 64
_READ_AHEAD = bytes(16)  # XNNPACK's kernels may read this far past a tensor
_LARGEST_INLINE = 2**31 - 2**26  # a flatbuffer's limit, less room for the tables
_SMALLEST_OUTSIDE = 2**10


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self.data is not None and len(self.data) > _ALIGNMENT:
            builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


def save(model: Model, path: Path) -> None:
    _drop_unused(model)
    root = model.root
    root.buffers = [_AlignedBuffer(buffer.data) for buffer in root.buffers]
    filled = {i: buffer for i, buffer in enumerate(root.buffers) if buffer.data is not None}
    outside = []
    if sum(len(buffer.data) for buffer in filled.values()) > _LARGEST_INLINE:
        metadata = {entry.buffer for entry in root.metadata or ()}
        for index, buffer in filled.items():
            if len(buffer.data) >= _SMALLEST_OUTSIDE and index not in metadata:
                outside.append((buffer, buffer.data))
                # Any offset but 0 takes as much room in the tables as the real one will.
                buffer.offset, buffer.size, buffer.data = 1, len(buffer.data), None
        end = len(convert_object_to_bytearray(root))
        for buffer, _ in outside:
            buffer.offset = -(-end // _ALIGNMENT) * _ALIGNMENT
            end = buffer.offset + buffer.size
    with path.open("wb") as file:
        file.write(convert_object_to_bytearray(root))
        for buffer, data in outside:
            file.seek(buffer.offset)
            file.write(data)
        file.write(_READ_AHEAD)


def _keep(items: list[Any], used: Iterable[int]) -> dict[int, int]:
    """Cut `items` down to the used ones, and give the new place of each. -1 marks an absence."""
    order = sorted(set(used))
    items[:] = [items[index] for index in order]
    return {-1: -1} | {old: new for new, old in enumerate(order)}


def _drop_unused(model: Model) -> None:
    root = model.root
    for number, graph in enumerate(model.subgraphs):
        places = _keep(graph.tensors, graph.live_tensors())
        for owner in graph.graph, *graph.operators:
            owner.inputs = [places[index] for index in owner.inputs or ()]
            owner.outputs = [places[index] for index in owner.outputs or ()]
        for signature in root.signatureDefs:
            if signature.subgraphIndex == number:
                for port in *(signature.inputs or ()), *(signature.outputs or ()):
                    port.tensorIndex = places[port.tensorIndex]

    holders = [*(root.metadata or ()), *(t for graph in model.subgraphs for t in graph.tensors)]
    places = _keep(root.buffers, [0, *(holder.buffer for holder in holders)])
    for holder in holders:
        holder.buffer = places[holder.buffer]

    operators = [op for graph in model.subgraphs for op in graph.operators]
    places = _keep(root.operatorCodes, (op.opcodeIndex for op in operators))
    for op in operators:
        op.opcodeIndex = places[op.opcodeIndex]
