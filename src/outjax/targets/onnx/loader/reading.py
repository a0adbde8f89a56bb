"""Parsing an ONNX file and its tensors, trusting nothing that it declares. Imports no JAX."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from outjax.errors import UnsupportedOpError
from outjax.files.description import (
    ANY_SHAPE,
    ANY_SIZE,
    ANY_TYPE,
    LFS_POINTER,
    Description,
    LoadError,
    describes,
    entry_points,
    foreign_signature,
)
from outjax.files.signature import MAIN, METADATA_KEY, Port, Signature, read_metadata

RANDOM = {
    *("Bernoulli", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}
_LARGEST_MESSAGE = 2**31
_PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}
_PACKED_BITS |= {"float6_e2m3fn": 6, "float6_e3m2fn": 6}


def read_model(path: Path) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        if path.stat().st_size < _LARGEST_MESSAGE:
            model.ParseFromString(path.read_bytes())
    except (DecodeError, UnicodeDecodeError):
        raise LoadError(
            "it is cut short, damaged, nested too deeply, or not an ONNX or TFLite file"
        ) from None
    if not model.graph.output or not model.opset_import:
        raise LoadError("it is cut short or not an ONNX model: it lacks outputs or an opset")
    return model


def dtype_of_code(code: int) -> np.dtype:
    if code == TensorProto.STRING:
        raise UnsupportedOpError("it holds strings, which JAX lacks")
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise LoadError(f"it has a tensor of the unknown type {code}") from None


def _bytes_of(tensor: TensorProto) -> int:
    if any(size < 0 for size in tensor.dims):
        raise LoadError(f"the tensor {tensor.name!r} has a negative size")
    dtype = dtype_of_code(tensor.data_type)
    return (math.prod(tensor.dims) * _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize) + 7) // 8


def _data_file(location: str, model: Path) -> Path:
    """A hub's cache links a model and its data into a folder of blobs, which also counts."""
    relative = PurePosixPath(location.replace("\\", "/"))
    folders = [model.absolute().parent.resolve(), model.resolve().parent]
    stays = not relative.is_absolute() and ".." not in relative.parts and "\0" not in location
    for folder in folders if stays else ():
        file = (folder / relative).resolve()
        if not any(file.is_relative_to(allowed) for allowed in folders):
            break
        if file.is_file():
            return file
    else:
        if stays:
            raise LoadError(f"its external data file {location!r} is missing")
    raise LoadError(f"its external data {location!r} lies outside the model's folder")


def _external_bytes(tensor: TensorProto, model: Path, count: int) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    file = _data_file(location, model)
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", count))
    except ValueError:
        raise LoadError(f"the tensor {tensor.name!r} has a damaged offset or length") from None
    if length != count or offset < 0:
        raise LoadError(f"the tensor {tensor.name!r} needs {count} bytes, not {length} at {offset}")
    with file.open("rb") as data:
        if data.read(len(LFS_POINTER)) == LFS_POINTER:
            raise LoadError(f"its external data file {location!r} is a Git LFS pointer")
    if offset + count > file.stat().st_size:
        raise LoadError(
            f"its external data file {location!r} is cut short: the tensor {tensor.name!r}"
            f" ends at byte {offset + count} of {file.stat().st_size}"
        )
    return np.fromfile(file, np.uint8, count, offset=offset)


def read_tensor(tensor: TensorProto, model: Path) -> np.ndarray:
    count, dtype = _bytes_of(tensor), dtype_of_code(tensor.data_type)
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            data = _external_bytes(tensor, model, count)
            if dtype.name not in _PACKED_BITS:
                return data.view(dtype).reshape(tensor.dims)
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data))
        field = onnx.helper.tensor_dtype_to_field(tensor.data_type)
        # A listed value takes at most 16 bytes in an array.
        if count > (len(tensor.raw_data) or 16 * len(getattr(tensor, field))):
            raise ValueError
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError):
        raise LoadError(
            f"the tensor {tensor.name!r} does not hold the data for its shape {list(tensor.dims)}"
        ) from None


def _port(info: onnx.ValueInfoProto) -> Port:
    kind = info.type.WhichOneof("value")
    if kind not in ("tensor_type", None):
        raise UnsupportedOpError(f"{info.name!r} is a {kind.removesuffix('_type')}, not a tensor")
    tensor = info.type.tensor_type
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param or ANY_SIZE
        for dim in tensor.shape.dim
    )
    dtype = dtype_of_code(tensor.elem_type).name if tensor.elem_type else ANY_TYPE
    return Port(info.name, shape if tensor.HasField("shape") else ANY_SHAPE, dtype)


def true_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older exporters list the initialisers among the inputs."""
    stored = {tensor.name for tensor in graph.initializer}
    return [info for info in graph.input if info.name not in stored]


def read_signature(model: onnx.ModelProto) -> tuple[str, Signature, bool]:
    """The main graph's name and signature, and whether that comes from our metadata."""
    inputs = list(map(_port, true_inputs(model.graph)))
    outputs = [_zipped_port(model.graph, info.name) or _port(info) for info in model.graph.output]
    for entry in model.metadata_props:
        if entry.key == METADATA_KEY:
            for name, signature in entry_points(read_metadata(entry.value)).items():
                if describes(signature, inputs, outputs):
                    return name, signature, True
    return MAIN, foreign_signature(inputs, outputs, draws=draws(model)), False


def _zipped_port(graph: onnx.GraphProto, name: str) -> Port | None:
    """A classifier's scores by label are given as an array, with a column for each label."""
    wanted = name
    for node in reversed(graph.node):
        if wanted in node.output and node.op_type == "Identity" and node.input:
            wanted = node.input[0]
        elif wanted in node.output and node.op_type == "ZipMap":
            count = sum(len(labels.ints) + len(labels.strings) for labels in node.attribute)
            return Port(name, (ANY_SIZE, count), "float32")
    return None


def draws(model: onnx.ModelProto) -> bool:
    """Whether it draws random numbers."""
    nodes, graphs = _all_nodes(model)
    stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    for node in nodes:
        if node.op_type == "Constant" and node.output and node.attribute:
            stored[node.output[0]] = node.attribute[0].t

    def is_training(node: onnx.NodeProto) -> bool:
        flag = stored.get(node.input[2]) if node.op_type == "Dropout" and node.input[2:] else None
        return flag is not None and any((*flag.raw_data, *flag.int32_data))

    return any(operator_name(node) in RANDOM or is_training(node) for node in nodes)


def operator_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield attribute.g
                yield from _nested(attribute.g.node)


def _all_nodes(model: onnx.ModelProto) -> tuple[list[onnx.NodeProto], list[onnx.GraphProto]]:
    """With the graphs that hold them, the main one first."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    nested = list(_nested(nodes))
    return nodes + [node for graph in nested for node in graph.node], [model.graph, *nested]


def describe_onnx(path: Path) -> Description:
    model = read_model(path)
    name, signature, is_ours = read_signature(model)
    nodes, graphs = _all_nodes(model)
    weights = {tensor.name: _bytes_of(tensor) for graph in graphs for tensor in graph.initializer}
    for node in nodes:
        held = node.attribute[0].t if node.op_type == "Constant" and node.attribute else None
        if held is not None and node.output and math.prod(held.dims) > 1:
            weights[node.output[0]] = _bytes_of(held)
    has_grids = any(node.op_type.startswith(("QuantizeLinear", "QLinear")) for node in nodes)
    operators = Counter(map(operator_name, nodes))
    return Description("onnx", {name: signature}, operators, weights, is_ours, has_grids)
