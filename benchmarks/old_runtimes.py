"""Runs a file in an old runtime: a pickled path and inputs come in, and the outputs go out.

It runs under another Python and NumPy, so it imports nothing of outjax, and arrays are bytes.
"""

import io
import pickle
import sys

import numpy as np


def packed(arrays):
    buffer = io.BytesIO()
    np.savez(buffer, *arrays)
    return buffer.getvalue()


def unpacked(data):
    return list(np.load(io.BytesIO(data)).values())


def _in_onnx_runtime(path, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs)})


def _in_tflite_runtime(path, inputs):
    from tflite_runtime.interpreter import Interpreter

    model = Interpreter(path)
    ports = [port["index"] for port in model.get_input_details()]
    for port, array in zip(ports, inputs):
        model.resize_tensor_input(port, array.shape)
    model.allocate_tensors()
    for port, array in zip(ports, inputs):
        model.set_tensor(port, array)
    model.invoke()
    return [model.get_tensor(port["index"]) for port in model.get_output_details()]


if __name__ == "__main__":
    path, inputs = pickle.load(sys.stdin.buffer)
    run = _in_onnx_runtime if path.endswith(".onnx") else _in_tflite_runtime
    sys.stdout.buffer.write(packed(run(path, unpacked(inputs))))
