"""Where a file spends its time, operator by operator."""

import copy
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks import runners
from benchmarks.timing import time_in_turn

_RUNS = 30
_SLOWEST_SHOWN = 8


def print_profile(title, path, args):
    rows = {".onnx": _onnx_rows, ".tflite": _tflite_rows}[path.suffix](path, args)
    total = sum(seconds for _, _, seconds in rows)
    by_operator = defaultdict(list)
    for operator, _, seconds in rows:
        by_operator[operator].append(seconds)
    print(f"\n{title}: {len(rows)} operators, {runners.duration(total)} in all")
    for operator, times in sorted(by_operator.items(), key=lambda item: -sum(item[1])):
        share = sum(times) / total
        print(f"  {runners.duration(sum(times)):>9} {share:4.0%}  {operator} × {len(times)}")
    print("  slowest:")
    for operator, shapes, seconds in sorted(rows, key=lambda row: -row[2])[:_SLOWEST_SHOWN]:
        print(f"  {runners.duration(seconds):>9}       {operator} {shapes}")


def _onnx_rows(path, args):
    """From ONNX Runtime's profiler, after its own fusions. A loop's time includes its body's."""
    with tempfile.TemporaryDirectory() as folder:
        session = runners.onnx_session(
            path, enable_profiling=True, profile_file_prefix=f"{folder}/profile"
        )
        feed = runners.onnx_feed(session, args)
        for _ in range(_RUNS):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_text())
    nodes = defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time"):
            details = event["args"]
            shapes = [list(*port.values()) for port in details.get("input_type_shape", ())]
            key = details["op_name"], " ".join(map(str, shapes)), event["name"]
            nodes[key].append(event["dur"] * 1e-6)
    return [
        (operator, shapes, np.median(times) * len(times) / _RUNS)
        for (operator, shapes, _), times in nodes.items()
    ]


def _tflite_rows(path, args):
    """LiteRT's wheel has no profiler, so each operator is timed alone on its real inputs.

    That hides what XNNPACK gains by fusing neighbours. A star marks those that it does not take.
    """
    from ai_edge_litert.tools import flatbuffer_utils

    whole = runners.tflite_interpreter(path, experimental_preserve_all_tensors=True)
    runners.tflite_call(whole, args)()
    model = flatbuffer_utils.read_model(str(path))
    model.signatureDefs = None
    main = model.subgraphs[0]
    variables = {*main.inputs, *(index for op in main.operators for index in op.outputs)}
    rows = []
    for op in main.operators:
        values = {index: whole.get_tensor(index) for index in op.inputs if index >= 0}
        inputs = [index for index in values if index in variables]
        alone = runners.tflite_interpreter(_only(model, op, inputs, values))
        for index in range(len(inputs)):
            alone.set_tensor(index, values[inputs[index]])
        delegated = any(node["op_name"] == "DELEGATE" for node in alone._get_ops_details())
        name = flatbuffer_utils.opcode_to_name(model, op.opcodeIndex) + ("" if delegated else "*")
        shapes = " ".join(str(list(value.shape)) for value in values.values())
        rows.append((name, shapes, time_in_turn({name: alone.invoke}, 5, 0.001)[name]))
    return rows


def _only(model, op, inputs, values):
    """The bytes of `model` cut down to one operator of its main graph."""
    from ai_edge_litert.tools import flatbuffer_utils

    model, main, op = copy.copy(model), copy.copy(model.subgraphs[0]), copy.copy(op)
    kept = list(dict.fromkeys([*inputs, *values, *op.outputs]))
    main.tensors = [copy.copy(main.tensors[index]) for index in kept]
    for tensor, index in zip(main.tensors, inputs):
        tensor.shape, tensor.shapeSignature = list(values[index].shape), None
    op.inputs = [kept.index(index) if index >= 0 else index for index in op.inputs]
    op.outputs = [kept.index(index) for index in op.outputs]
    main.operators, main.inputs, main.outputs = [op], list(range(len(inputs))), op.outputs
    model.subgraphs = [main, *model.subgraphs[1:]]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))
