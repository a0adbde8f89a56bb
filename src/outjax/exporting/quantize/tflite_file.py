"""Quantising a TFLite file."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from outjax.exporting.quantize.numerics import Outcome, Range, Sample, Samples
from outjax.exporting.quantize.tflite_integers import compute_in_integers
from outjax.exporting.quantize.tflite_model import Model
from outjax.exporting.quantize.tflite_saving import save
from outjax.exporting.quantize.tflite_weights import narrow_weights


def rewrite(path: Path, quantize: str, samples: Samples) -> Outcome:
    model = Model(path)
    left_in_float: Counter[str] = Counter()
    for signature in model.root.signatureDefs:
        if function_samples := samples.get(signature.signatureKey.decode()):
            ranges = _measure(path, model, signature, function_samples)
            left_in_float += compute_in_integers(model.subgraphs[signature.subgraphIndex], ranges)
    narrow_weights(model, quantize)
    operators = model.count_operators()
    narrowed, is_integer = bool(model.narrow_buffers), "QUANTIZE" in operators
    if narrowed or is_integer:
        save(model, path)
    return Outcome(operators, narrowed, left_in_float if is_integer else None)


def _measure(
    path: Path, model: Model, signature: schema.SignatureDefT, samples: Sequence[Sample]
) -> dict[int, Range]:
    """The range of each float tensor that a function computes, over the samples."""
    graph = model.subgraphs[signature.subgraphIndex]
    interpreter = Interpreter(str(path), experimental_preserve_all_tensors=True)
    run = interpreter.get_signature_runner(signature.signatureKey.decode())
    names = {port.tensorIndex: port.name.decode() for port in signature.inputs or ()}
    variables = [
        index
        for index in graph.live_tensors()
        if graph.is_float(index) and graph.float_constant(index) is None
    ]
    ranges = dict.fromkeys(variables, Range(0, 0))
    for sample in samples:
        run(**{names[index]: value for index, value in zip(graph.graph.inputs or (), sample)})
        for index in variables:
            try:
                seen = Range.of(interpreter.get_tensor(index, signature.subgraphIndex))
            except ValueError:  # it is empty, or a loop took its memory: it stays a float
                seen = Range(-np.inf, np.inf)
            ranges[index] = Range.of(np.array([ranges[index], seen]))
    return ranges
