"""Running a file in ONNX Runtime. Does not import JAX."""

import ctypes
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

FUNCTION_DOMAIN = "outjax"
_BFLOAT16 = 16  # ONNX's number for it; ONNX Runtime's NumPy bridge does not know the type


def open_session(path: Path, threads: int = 0) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def open_file(path: Path, threads: int = 0) -> Callable[..., list[np.ndarray]]:
    """A callable from the file's inputs, in order, to its outputs."""
    session = open_session(path, threads)
    names = [port.name for port in session.get_inputs()]
    if all("bfloat16" not in port.type for port in session.get_inputs() + session.get_outputs()):
        return lambda *inputs: session.run(None, dict(zip(names, inputs)))

    def call(*inputs: np.ndarray) -> list[np.ndarray]:
        feeds = {name: _to_runtime(array) for name, array in zip(names, inputs)}
        return [_from_runtime(value) for value in session.run_with_ort_values(None, feeds)]

    return call


def opener(function: str, names: Sequence[str], threads: int) -> Callable[[Path], Any]:
    import onnxruntime  # noqa: F401 - now, so that opening a file does not include it

    return lambda path: open_file(path, threads)


def _to_runtime(array: np.ndarray) -> Any:
    from onnxruntime import OrtValue

    array = np.asarray(array, order="C")
    if array.dtype == ml_dtypes.bfloat16:
        return OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16)
    return OrtValue.ortvalue_from_numpy(array)


def _from_runtime(value: Any) -> np.ndarray:
    if value.element_type() != _BFLOAT16:
        return value.numpy().copy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, ml_dtypes.bfloat16).reshape(value.shape())


def run_file(path: Path, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    return open_file(path)(*inputs)


def run_function(path: Path, name: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run a function that the file holds but does not call, such as its gradient."""
    import onnx
    from onnx import helper

    model = onnx.load(path, load_external_data=False)
    function = next(f for f in model.functions if (f.domain, f.name) == (FUNCTION_DOMAIN, name))
    graph = model.graph
    del graph.node[:], graph.input[:], graph.output[:], graph.value_info[:]
    graph.node.append(
        helper.make_node(name, function.input, function.output, domain=function.domain)
    )
    for port, array in zip(function.input, inputs):
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(port, element_type, array.shape))
    graph.output.extend(map(helper.make_empty_tensor_value_info, function.output))
    # Beside the file, so that external weights are found.
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".onnx") as caller:
        caller.write(model.SerializeToString())
        caller.flush()
        return run_file(Path(caller.name), inputs)
