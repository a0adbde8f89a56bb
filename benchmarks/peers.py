"""The other exporters' files: jax2onnx's, and jax2tf's through the TFLite converter.

They run in a Python 3.11 environment of their own, because they patch JAX or need an old one.
Each workload leaves `NAME.onnx` and `NAME.tflite` in the cache folder, or `NAME.onnx.failed` and
`NAME.tflite.failed` with the exporter's error. Delete a file to have it exported again.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.workloads import WORKLOADS

NAMES = {"onnx": "jax2onnx", "tflite": "jax2tf"}
REQUIREMENTS = (
    "jax==0.10.2",
    "jax2onnx==0.17.1",
    "tensorflow==2.22.*",
    "flax==0.12.8",
    "equinox",
    "optax",
)
ROOT = Path(__file__).parent.parent


def peer_files(folder, format, names):
    """For each workload the peer's file, or None where the peer cannot export it."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"{name}.{format}" for name in names}
    while missing := [
        str(path) for path in paths.values() if not (path.exists() or _failure(path).exists())
    ]:
        python = _environment(folder / "environment")
        print(f"Exporting {len(missing)} workloads with {NAMES[format]}", file=sys.stderr)
        with open(folder / f"{format}.log", "a") as log:
            command = [python, "-m", "benchmarks.peers", *missing]
            status = subprocess.call(command, cwd=ROOT, stdout=log, stderr=log)
        if status and not any(Path(p).exists() or _failure(Path(p)).exists() for p in missing):
            raise SystemExit(f"{NAMES[format]} did not start: see {log.name}")
    return {name: path if path.exists() else None for name, path in paths.items()}


def _failure(path):
    return path.with_name(f"{path.name}.failed")


def _environment(folder):
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    installed = folder / "requirements.txt"
    wanted = "\n".join(REQUIREMENTS)
    if installed.exists() and installed.read_text() == wanted:
        return python
    print(f"Installing the peers into {folder}", file=sys.stderr)
    if uv := shutil.which("uv"):
        create = [uv, "venv", "--quiet", "--clear", "--python", "3.11", folder]
        install = [uv, "pip", "install", "--quiet", "--python", python]
    elif base := shutil.which("python3.11"):
        create = [base, "-m", "venv", "--clear", folder]
        install = [python, "-m", "pip", "install", "--quiet"]
    else:
        raise SystemExit("The peers need uv or python3.11 on the PATH.")
    subprocess.run(create, check=True)
    subprocess.run([*install, *REQUIREMENTS], check=True)
    installed.write_text(wanted)
    return python


def _with_jax2onnx(fn, args):
    import jax
    import jax2onnx

    specs = [jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args]
    return jax2onnx.to_onnx(fn, specs).SerializeToString()


def _with_jax2tf(fn, args):
    import jax
    import tensorflow as tf
    from jax.experimental import jax2tf

    converted = jax2tf.convert(fn, with_gradient=False)

    # A signature lists its ports by name, so the names must sort in JAX's order.
    def named(*inputs):
        return {f"out{i:02}": leaf for i, leaf in enumerate(jax.tree.leaves(converted(*inputs)))}

    specs = [tf.TensorSpec(arg.shape, arg.dtype, f"in{i:02}") for i, arg in enumerate(args)]
    module = tf.Module()
    module.call = tf.function(named, input_signature=specs, autograph=False)
    functions = [module.call.get_concrete_function()]
    return tf.lite.TFLiteConverter.from_concrete_functions(functions, module).convert()


def _export(path):
    # Written first, so that an exporter that ends the process is not tried for ever.
    _failure(path).write_text("The exporter crashed.")
    exporter = {".onnx": _with_jax2onnx, ".tflite": _with_jax2tf}[path.suffix]
    try:
        path.write_bytes(exporter(*WORKLOADS[path.stem]()))
    except Exception as error:
        _failure(path).write_text(f"{type(error).__name__}: {error}")
        return
    except KeyboardInterrupt:
        _failure(path).unlink()
        raise
    _failure(path).unlink()


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        _export(Path(argument))
