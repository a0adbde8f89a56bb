"""Running a file in the other programs that read ONNX. Does not import JAX."""

import sys

import numpy as np

from outjax.targets.consumers import Consumer, ConsumerAbsent, Job, imported


def _run_in_openvino(job: Job) -> list[np.ndarray]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so it reports nothing
    core = imported("openvino", "openvino").Core()
    model = core.compile_model(str(job.path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    writable = [np.array(x) for x in job.inputs.values()]
    return list(model(writable).to_tuple())


def _run_in_opencv(job: Job) -> list[np.ndarray]:
    cv2 = imported("cv2", "opencv-python")
    if int(cv2.__version__.partition(".")[0]) < 5:
        raise ConsumerAbsent(f"the profile is for version 5 and later, not {cv2.__version__}")
    net = cv2.dnn.readNetFromONNX(str(job.path))
    for name, array in job.inputs.items():
        net.setInput(cv2.Mat(array, wrap_channels=False) if array.ndim else array, name)
    return list(net.forward(list(job.outputs)))


def _run_in_tract(job: Job) -> list[np.ndarray]:
    model = imported("tract", "tract").onnx().load(str(job.path)).into_model().into_runnable()
    return [y.to_numpy() for y in model.run(list(job.inputs.values()))]


OPENVINO = Consumer("OpenVINO", _run_in_openvino)
OPENCV = Consumer("OpenCV", _run_in_opencv)
TRACT = Consumer("tract", _run_in_tract)
