"""ONNX files written as text, as other exporters would write them."""

import jax
import numpy as np
import onnx
import onnxruntime

import outjax
from tests.support import assert_same


def parse(text, opset=17, **initialisers):
    imports = f'"" : {opset}, "local" : 1, "com.microsoft" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    for name, array in initialisers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def write(folder, text, opset=17, **initialisers):
    path = folder / "model.onnx"
    onnx.save(parse(text, opset, **initialisers), path)
    return path


def run_onnx(path, *inputs):
    """ONNX Runtime's results, in the types that JAX has."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    feeds = {port.name: np.asarray(x) for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return [y.astype(jax.dtypes.canonicalize_dtype(y.dtype)) for y in session.run(None, feeds)]


def assert_loads(path, *inputs):
    """Under `jit`, so that no shape can lean on an input's values."""
    loaded = outjax.load(path)
    assert_same(jax.jit(loaded)(*inputs), run_onnx(path, *inputs))
    return loaded
