"""Files and `jax.jit` as plain calls, NumPy in and NumPy out, on one thread."""

import contextlib
import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np

import outjax
from outjax.errors import UnsupportedOpError

RUNTIMES = {"onnx": "ONNX Runtime", "tflite": "LiteRT"}
_PACKAGES = {"JAX": "jax", "ONNX Runtime": "onnxruntime", "LiteRT": "ai-edge-litert"}


def use_one_thread():
    """Hold XLA to one thread, like the runtimes. Call it before JAX computes anything."""
    import jax

    os.environ["PJRT_NPROC"] = "1"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def describe_machine():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = ", ".join(f"{name} {version(package)}" for name, package in _PACKAGES.items())
    processor = model[1] if model else platform.processor()
    return f"Measured on {processor} ({platform.machine()}) with {versions}."


@contextlib.contextmanager
def _silenced():
    """LiteRT announces its delegate on the process's standard error."""
    sys.stderr.flush()
    saved = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def onnx_session(path, **settings):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    for name, value in settings.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def onnx_feed(session, args):
    return dict(zip((port.name for port in session.get_inputs()), args, strict=True))


def tflite_interpreter(source, **options):
    from ai_edge_litert.interpreter import Interpreter

    model = {"model_content": source} if isinstance(source, bytes) else {"model_path": str(source)}
    with _silenced():
        interpreter = Interpreter(**model, num_threads=1, **options)
        interpreter.allocate_tensors()
    return interpreter


def tflite_ports(interpreter):
    """Input and output tensors in JAX's order, which the peer's converter keeps only in names."""
    (signature,) = interpreter._get_full_signature_list().values()
    if "in00" in signature["inputs"]:
        by_name = signature["inputs"], signature["outputs"]
        return [[ports[name] for name in sorted(ports)] for ports in by_name]
    return _listed_ports(interpreter)


def _listed_ports(interpreter):
    details = interpreter.get_input_details(), interpreter.get_output_details()
    return [[port["index"] for port in ports] for ports in details]


def tflite_call(interpreter, args):
    inputs, outputs = tflite_ports(interpreter)
    feed = list(zip(inputs, args, strict=True))
    for index, arg in feed:
        if interpreter.get_tensor(index).shape != arg.shape:
            interpreter.resize_tensor_input(index, arg.shape, strict=True)
    interpreter.allocate_tensors()

    def call():
        for index, arg in feed:
            interpreter.set_tensor(index, arg)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def file_call(path, args):
    """A call without arguments that runs an ONNX or TFLite file on `args`."""
    if path.suffix == ".tflite":
        return tflite_call(tflite_interpreter(path), args)
    session = onnx_session(path)
    feed = onnx_feed(session, args)
    return lambda: session.run(None, feed)


def run_file(path, args):
    return file_call(path, args)()


def run_loaded(path, args):
    """Like `run_file`, but in JAX, through `outjax.load`."""
    loaded = outjax.load(path)
    if path.suffix != ".tflite":
        return _run_in_jax(loaded, args)
    interpreter = tflite_interpreter(path)
    inputs, outputs = tflite_ports(interpreter)
    listed_inputs, listed_outputs = _listed_ports(interpreter)
    results = _run_in_jax(loaded, [args[inputs.index(index)] for index in listed_inputs])
    return [results[listed_outputs.index(index)] for index in outputs]


def _run_in_jax(loaded, args):
    import jax

    try:
        return jit_call(loaded, args)()
    except UnsupportedOpError:  # a shape that depends on values, which only eager JAX can follow
        return [np.asarray(leaf) for leaf in jax.tree.leaves(loaded(*args))]


def jit_call(fn, args):
    import jax

    jitted = jax.jit(fn)
    return lambda: [np.asarray(leaf) for leaf in jax.tree.leaves(jitted(*args))]


def duration(seconds):
    value, unit = next(
        (seconds / scale, unit)
        for scale, unit in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))
        if seconds >= scale * 0.9995 or unit == "µs"
    )
    return f"{value:#.3g}".rstrip(".") + f" {unit}" if value < 999.5 else f"{value:.0f} {unit}"
