"""Running a file on LiteRT's GPU accelerator and in TFLite Micro. Does not import JAX."""

import math
from typing import Any

import numpy as np

from outjax.targets.consumers import Consumer, ConsumerAbsent, Job, imported

_ROOMY_ARENA = 1 << 28


def _litert(module: str) -> Any:
    return imported(f"ai_edge_litert.{module}", "ai-edge-litert")


def _on_gpu() -> Any:
    """Options for float32 on the GPU, and the CPU for what that does not take."""
    kinds = _litert("hardware_accelerator").HardwareAccelerator
    options = _litert("options").Options(hardware_accelerators=kinds.GPU | kinds.CPU)
    options.gpu_options.enforce_f32 = True
    return options


def _has_gpu() -> bool:
    """LiteRT's errors do not tell a missing GPU from a bad file, so a file of one ABS is tried."""
    import flatbuffers

    schema = _litert("schema_py_generated")
    tensors = [schema.TensorT(shape=[1, 4], name=name) for name in "xy"]
    graph = schema.SubGraphT(tensors, [0], [1], [schema.OperatorT(0, [0], [1])])
    code = schema.OperatorCodeT(schema.BuiltinOperator.ABS, builtinCode=schema.BuiltinOperator.ABS)
    model = schema.ModelT(3, [code], [graph], buffers=[schema.BufferT()])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    try:
        compiled = _litert("compiled_model").CompiledModel
        return compiled.from_buffer(
            bytes(builder.Output()), options=_on_gpu()
        ).is_fully_accelerated()
    except RuntimeError:
        return False


def compile_for_gpu(job: Job) -> Any:
    try:
        return _litert("compiled_model").CompiledModel.from_file(str(job.path), options=_on_gpu())
    except RuntimeError:
        if _has_gpu():
            raise
        raise ConsumerAbsent("it finds no GPU") from None


def _run_on_gpu(job: Job) -> list[np.ndarray]:
    model, function = compile_for_gpu(job), job.function
    feeds = {name: model.create_input_buffer_by_name(function, name) for name in job.inputs}
    results = {name: model.create_output_buffer_by_name(function, name) for name in job.outputs}
    for name, array in job.inputs.items():
        feeds[name].write(array)
    for _ in range(job.calls):
        model.run_by_name(function, feeds, results)
    types = model.get_output_tensor_details(function)
    return [
        y.read(math.prod(types[name]["shape"]), types[name]["dtype"]).reshape(types[name]["shape"])
        for name, y in results.items()
    ]


def run_in_micro(job: Job, arena: int = _ROOMY_ARENA) -> list[np.ndarray]:
    runtime = imported("tflite_micro.python.tflite_micro.runtime", "tflite-micro")
    model = runtime.Interpreter.from_file(str(job.path), arena_size=arena)
    for _ in range(job.calls):
        for index, array in enumerate(job.inputs.values()):  # each call reuses their memory
            model.set_input(np.asarray(array, order="C"), index)
        model.invoke()
    return [model.get_output(index) for index in range(len(job.outputs))]


GPU = Consumer("LiteRT's GPU accelerator", _run_on_gpu)
MICRO = Consumer("TFLite Micro", run_in_micro)
