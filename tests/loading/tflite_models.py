"""Writing TFLite files from the schema's objects, and running them in LiteRT."""

import flatbuffers
import jax
from ai_edge_litert.interpreter import Interpreter


def write_tflite(folder, model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    (folder / "built.tflite").write_bytes(builder.Output())
    return folder / "built.tflite"


def run_tflite(path, *inputs):
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    for detail, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], x)
    interpreter.invoke()
    outputs = [interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()]
    return [y.astype(jax.dtypes.canonicalize_dtype(y.dtype)) for y in outputs]
