"""Every consumer that files are tried in, with those that no profile checks. Imports no JAX."""

import os
import pickle
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import environments, old_runtimes
from outjax.errors import RunError
from outjax.system.isolation import NO_TELEMETRY
from outjax.targets.consumers import Consumer, ConsumerAbsent, Job
from outjax.targets.onnx.consumers import OPENCV, OPENVINO, TRACT
from outjax.targets.tflite.consumers import GPU, MICRO, compile_for_gpu


def _run_in_old_runtime(job: Job) -> list[np.ndarray]:
    if (python := environments.old_python()) is None:
        raise ConsumerAbsent("it needs Python 3.11")
    done = subprocess.run(
        [python, "-S", "-P", old_runtimes.__file__],
        input=pickle.dumps((str(job.path), old_runtimes.packed(job.inputs.values()))),
        capture_output=True,
        env={**os.environ, **NO_TELEMETRY, "PYTHONPATH": str(environments.old_runtimes())},
    )
    if done.returncode:
        raise RunError(done.stderr.decode(errors="replace").strip().rpartition("\n\n")[2][-400:])
    return old_runtimes.unpacked(done.stdout)


def _run_in_mnn(job: Job) -> list[np.ndarray]:
    import _tools  # MNN's converter, without the wrapper that reports its use
    from MNN import expr, nn

    converted = job.path.with_suffix(".mnn")
    _tools.mnnconvert(
        ["", "-f", "ONNX", "--modelFile", str(job.path), "--MNNModel", str(converted)]
    )
    if not converted.exists():
        raise RunError("it is not converted")
    module = nn.load_module_from_file(str(converted), list(job.inputs), list(job.outputs))
    dtypes = {"float32": expr.float, "int32": expr.int}
    feeds = [
        expr.const(x, list(x.shape), expr.NCHW, dtypes[x.dtype.name]) for x in job.inputs.values()
    ]
    return [np.array(expr.convert(y, expr.NCHW).read()) for y in module.forward(feeds)]


def is_whole_on_gpu(path: Path) -> bool:
    return compile_for_gpu(Job(path, "", {}, [])).is_fully_accelerated()


class Trial(NamedTuple):
    consumer: Consumer
    format: str
    profile: str | None  # the one that is for it


TRIALS = {
    "old": Trial(Consumer("ONNX Runtime 1.19", _run_in_old_runtime), "onnx", "portable"),
    "openvino": Trial(OPENVINO, "onnx", "portable"),
    "opencv": Trial(OPENCV, "onnx", "portable"),
    "tract": Trial(TRACT, "onnx", "portable"),
    "mnn": Trial(Consumer("MNN", _run_in_mnn), "onnx", "portable"),
    "old-tflite": Trial(Consumer("tflite-runtime 2.14", _run_in_old_runtime), "tflite", None),
    "gpu": Trial(GPU, "tflite", "gpu"),
    "micro": Trial(MICRO, "tflite", "micro"),
}
