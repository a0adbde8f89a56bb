"""ONNX files written as text, as other exporters would write them."""

from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import helper

import outjax
from tests.support import assert_same


class Stored(NamedTuple):
    array: Any


def parse(text, opset=17, **initialisers):
    imports = f'"" : {opset}, "local" : 1, "com.microsoft" : 1, "ai.onnx.ml" : 3'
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


def write_node(folder, operator, *operands, outputs=1, version=17, **attributes):
    """One operator. `Stored` operands are initialisers; the others are given back as inputs."""
    domain, _, name = operator.rpartition(".")
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    results = [f"y{n}" for n in range(outputs)] if isinstance(outputs, int) else outputs
    fed = {k: np.asarray(x) for k, x in zip(names, operands) if k and not isinstance(x, Stored)}
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for k, x in fed.items()
        ],
        [helper.make_empty_tensor_value_info(result) for result in results if result],
        [
            onnx.numpy_helper.from_array(np.asarray(x.array), k)
            for k, x in zip(names, operands)
            if isinstance(x, Stored)
        ],
    )
    versions = {"": version, "com.microsoft": 1, "ai.onnx.ml": 3}
    imports = [helper.make_opsetid(*entry) for entry in versions.items()]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=imports), folder / "node.onnx")
    return folder / "node.onnx", *fed.values()


def assert_loads(path, *inputs, tolerance=1e-4):
    """Under `jit`, so that no shape can lean on an input's values."""
    loaded = outjax.load(path)
    assert_same(jax.jit(loaded)(*inputs), run_onnx(path, *inputs), tolerance)
    return loaded
