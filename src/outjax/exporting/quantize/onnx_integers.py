"""Integer activations for an ONNX file, by ONNX Runtime's own quantiser."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import calibrate

from outjax.exporting.quantize.numerics import Range, Sample, along, channel_scales, to_int8
from outjax.exporting.quantize.onnx_weights import CHANNEL_AXIS
from outjax.exporting.quantize.planning import Step, integer_steps

_PRODUCTS = "Conv", "ConvTranspose", "Gemm", "MatMul"
# Those that the runtime has integer kernels for.
_OPERATORS = (
    *_PRODUCTS,
    *("Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Softmax"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Resize"),
    *("Concat", "Flatten", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
)
# With `reduce_range`. On x86 without VNNI, full 8-bit weights saturate the kernels' 16-bit sums.
_LARGEST_WEIGHT = 64


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, names: Sequence[str], samples: Sequence[Sample]) -> None:
        self.feeds = (dict(zip(names, sample)) for sample in samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def compute_in_integers(
    path: Path, samples: Sequence[Sample], scratch: Path
) -> tuple[Path, Counter[str]]:
    """A file with conversions round its integer operators, and the operators left in float."""
    model = onnx.load(path, "protobuf")
    nodes = model.graph.node
    if not any(node.op_type in _PRODUCTS for node in nodes):
        return path, Counter()
    for index, node in enumerate(nodes):  # the quantiser picks nodes by name
        node.name = node.name or f"{node.op_type}_{index}"
    constants = {
        tensor.name: Range.of(numpy_helper.to_array(tensor))
        for tensor in model.graph.initializer
        if tensor.data_type == TensorProto.FLOAT
    }
    source, result = scratch / "float.onnx", scratch / "integer.onnx"
    _round_kernels(model.graph)
    onnx.save(model, source, save_as_external_data=True, location="float.data")
    variables = _measure(source, model.graph, samples, scratch / "ranges.json")

    ranges = constants | variables
    steps = [
        Step(
            node.op_type,
            [name for name in node.input if name in variables],
            node.output,
            is_product=node.op_type in _PRODUCTS,
            has_kernel=node.op_type in _OPERATORS
            and all(name in variables for name in node.output)
            and all(ranges[x].fits_integers for x in (*node.input, *node.output) if x in ranges),
        )
        for node in nodes
    ]
    chosen = integer_steps(steps, {port.name for port in model.graph.output})
    if not chosen:
        return path, Counter()
    quantization.quantize_static(
        source,
        result,
        calibration_cache_path=scratch / "ranges.json",
        op_types_to_quantize=_OPERATORS,
        nodes_to_quantize=[nodes[index].name for index in chosen],
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,
        use_external_data_format=True,
    )
    _restore_identity(result, model)
    left = (step for index, step in enumerate(steps) if index not in chosen)
    return result, Counter(step.name for step in left if variables.keys() & set(step.outputs))


def _round_kernels(graph: onnx.GraphProto) -> None:
    """Put kernels on the quantiser's grid beforehand, since it only rounds to the nearest."""
    axes = {n.input[1]: CHANNEL_AXIS[n.op_type] for n in graph.node if n.op_type in CHANNEL_AXIS}
    for tensor in graph.initializer:
        if tensor.name in axes and tensor.data_type == TensorProto.FLOAT:
            array, axis = numpy_helper.to_array(tensor), axes[tensor.name]
            if Range.of(array).fits_integers:
                scales = channel_scales(array, axis) * np.float32(127 / _LARGEST_WEIGHT)
                steps = to_int8(array, axis, scales, range(2, array.ndim))
                rounded = steps * along(axis, array.ndim, scales)
                tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))


def _measure(
    path: Path, graph: onnx.GraphProto, samples: Sequence[Sample], cache: Path
) -> dict[str, Range]:
    """The range of each float tensor, which is also left in `cache` for the quantiser."""
    calibrator = quantization.create_calibrator(
        path, None, str(path.with_name("probed.onnx")), use_external_data_format=True
    )
    calibrator.collect_data(_Reader([port.name for port in graph.input], samples))
    measured = calibrator.compute_data()
    calibrate.save_tensors_data(measured, cache)
    return {name: Range.of(np.array(data.range_value)) for name, data in measured.items()}


def _restore_identity(path: Path, original: onnx.ModelProto) -> None:
    """Undo the quantiser's changes to the producer, the metadata and the operator sets."""
    model = onnx.load(path, load_external_data=False)
    model.producer_name, model.producer_version = original.producer_name, original.producer_version
    for field in "metadata_props", "opset_import":
        model.ClearField(field)  # type: ignore[arg-type]
        getattr(model, field).extend(getattr(original, field))
    path.write_bytes(model.SerializeToString())
