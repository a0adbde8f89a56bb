"""Narrow weights in a TFLite model, under float activations."""

from ai_edge_litert import schema_py_generated as schema

from outjax.exporting.quantize.numerics import is_weight
from outjax.exporting.quantize.tflite_model import CHANNEL_AXIS, Model, Subgraph

_DEQUANTIZE_VERSION = {"float16": 3, "int8": 5}
_MIXED_PRODUCT_VERSION = 12  # float activations, and weights with a scale for each channel


def narrow_weights(model: Model, quantize: str) -> None:
    if quantize == "int8":
        for graph in model.subgraphs:
            for op in graph.operators:
                if model.name_of(op) == "FULLY_CONNECTED":
                    _multiply_by_int8(graph, op)
    for graph in model.subgraphs:
        _widen_on_load(graph, quantize)


def _multiply_by_int8(graph: Subgraph, op: schema.OperatorT) -> None:
    """The kernel reads int8 weights, and quantises each row of its input as it goes."""
    array = graph.float_constant(op.inputs[1])
    if array is not None and is_weight(array, "int8"):
        op.inputs[1] = graph.int8_weight(op.inputs[1], array, "FULLY_CONNECTED")
        op.builtinOptions.asymmetricQuantizeInputs = True
        graph.model.require_version(op, _MIXED_PRODUCT_VERSION)


def _widen_on_load(graph: Subgraph, quantize: str) -> None:
    """Put each remaining weight behind a DEQUANTIZE, which LiteRT runs only once."""
    model = graph.model
    readers = {
        op.inputs[1]: name for op in graph.operators if (name := model.name_of(op)) in CHANNEL_AXIS
    }
    prologue = []
    for index in sorted(graph.live_tensors()):
        array = graph.float_constant(index)
        if array is None or not is_weight(array, quantize):
            continue
        if quantize == "float16":
            stored = graph.float16_weight(index, array)
        else:
            stored = graph.int8_weight(index, array, readers.get(index))
        graph.tensors[index].buffer = 0
        version = _DEQUANTIZE_VERSION[quantize]
        prologue.append(graph.conversion("DEQUANTIZE", version, stored, index))
    graph.operators[:0] = prologue
