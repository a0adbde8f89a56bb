"""Integer activations for an ONNX file, by ONNX Runtime's own quantiser."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import calibrate

from outjax.quantize.numerics import Range, Sample

_PRODUCTS = "Conv", "ConvTranspose", "Gemm", "MatMul"
# Those that the runtime has integer kernels for.
_OPERATORS = (
    *_PRODUCTS,
    *("Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Softmax"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Resize"),
    *("Concat", "Flatten", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
)
_CONVERSIONS = "QuantizeLinear", "DequantizeLinear"


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, names: Sequence[str], samples: Sequence[Sample]) -> None:
        self.feeds = (dict(zip(names, sample)) for sample in samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def compute_in_integers(path: Path, samples: Sequence[Sample], scratch: Path) -> Path:
    """A file in `scratch` with QuantizeLinear and DequantizeLinear round each integer operator."""
    model = onnx.load(path, "protobuf")
    if not any(node.op_type in _PRODUCTS for node in model.graph.node):
        return path
    for index, node in enumerate(model.graph.node):  # the quantiser picks nodes by name
        node.name = node.name or f"{node.op_type}_{index}"
    source, result = scratch / "float.onnx", scratch / "integer.onnx"
    ranges = {
        tensor.name: Range.of(numpy_helper.to_array(tensor))
        for tensor in model.graph.initializer
        if tensor.data_type == TensorProto.FLOAT
    }
    onnx.save(model, source, save_as_external_data=True, location="float.data")

    calibrator = quantization.create_calibrator(
        source, _OPERATORS, str(scratch / "probed.onnx"), use_external_data_format=True
    )
    calibrator.collect_data(_Reader([port.name for port in model.graph.input], samples))
    measured = calibrator.compute_data()
    calibrate.save_tensors_data(measured, scratch / "ranges.json")
    ranges |= {name: Range.of(np.array(data.range_value)) for name, data in measured.items()}

    quantization.quantize_static(
        source,
        result,
        calibration_cache_path=scratch / "ranges.json",
        op_types_to_quantize=_OPERATORS,
        nodes_to_exclude=[
            node.name
            for node in model.graph.node
            if not all(ranges[x].fits_integers for x in (*node.input, *node.output) if x in ranges)
        ],
        per_channel=True,
        use_external_data_format=True,
    )
    _restore_identity(result, model)
    return result


def _restore_identity(path: Path, original: onnx.ModelProto) -> None:
    """Undo the quantiser's changes to the producer, the metadata and the operator sets."""
    model = onnx.load(path, load_external_data=False)
    model.producer_name, model.producer_version = original.producer_name, original.producer_version
    for field in "metadata_props", "opset_import":
        model.ClearField(field)  # type: ignore[arg-type]
        getattr(model, field).extend(getattr(original, field))
    path.write_bytes(model.SerializeToString())


def left_in_float(model: onnx.ModelProto) -> Counter[str]:
    """Operators of the main graph that give floats, but do not stand between conversions."""
    graph = model.graph
    values = *graph.value_info, *graph.output
    floats = {v.name for v in values if v.type.tensor_type.elem_type == TensorProto.FLOAT}
    quantised = {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    return Counter(
        node.op_type
        for node in graph.node
        if node.op_type not in _CONVERSIONS
        and floats.intersection(node.output)
        and not (node.op_type in _OPERATORS and quantised.intersection(node.output))
    )
