"""An exported network in each runtime that it can run in, on one thread and in float32."""

import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.runners import file_call


def in_openvino(path, inputs):
    import openvino

    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: [*request.infer(inputs, share_inputs=True, share_outputs=True).values()]


def in_ncnn(path, inputs):
    import ncnn

    converter = Path(find_spec("pnnx").origin).with_name("pnnx")  # its module needs PyTorch
    subprocess.run([converter, path, "fp16=0"], check=True, capture_output=True, cwd=path.parent)
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = 1, False
    net.opt.use_bf16_storage = net.opt.use_fp16_storage = net.opt.use_fp16_packed = False
    if net.load_param(str(path.with_suffix(".ncnn.param"))):
        raise ValueError("ncnn lacks one of its layers")
    net.load_model(str(path.with_suffix(".ncnn.bin")))
    arrays = [np.ascontiguousarray(x[0]) for x in inputs]

    def call():
        with net.create_extractor() as extractor:
            for name, x in zip(net.input_names(), arrays):
                extractor.input(name, ncnn.Mat(x))
            return [np.array(extractor.extract(name)[1]) for name in net.output_names()]

    return call


# Each with the file that it reads. Opset 17 is what the converters know best.
RIVALS = {
    "ONNX Runtime": (file_call, "model.onnx", {}),
    "LiteRT": (file_call, "model.tflite", {}),
    "OpenVINO": (in_openvino, "plain.onnx", {"opset": 17}),
    "ncnn": (in_ncnn, "plain.onnx", {"opset": 17}),
}
