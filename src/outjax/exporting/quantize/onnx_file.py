"""Quantising an ONNX file."""

import tempfile
from collections import Counter
from pathlib import Path

import onnx
from onnx.external_data_helper import load_external_data_for_model

from outjax.exporting.quantize.numerics import Outcome, Samples
from outjax.exporting.quantize.onnx_integers import compute_in_integers
from outjax.exporting.quantize.onnx_weights import graphs_in, narrow_weights

_LARGEST_INLINE = 2**31 - 2**26  # protobuf's limit, less room for the graph


def rewrite(path: Path, quantize: str, samples: Samples) -> Outcome:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        source, floats = path, Counter[str]()
        for function_samples in samples.values():
            source, floats = compute_in_integers(path, function_samples, Path(scratch))
        model = onnx.load(source, "protobuf", load_external_data=False)
        narrowed = narrow_weights(model, quantize, source.parent)
        load_external_data_for_model(model, str(source.parent))

    graphs = list(graphs_in(model.graph))
    operators = Counter(node.op_type for graph in graphs for node in graph.node)
    is_integer = source != path
    if narrowed or is_integer:
        data = path.with_name(f"{path.name}.data")
        data.unlink(missing_ok=True)
        size = sum(tensor.ByteSize() for graph in graphs for tensor in graph.initializer)
        is_large = size > _LARGEST_INLINE
        onnx.save(model, path, "protobuf", save_as_external_data=is_large, location=data.name)
    return Outcome(operators, narrowed, floats if is_integer else None)
