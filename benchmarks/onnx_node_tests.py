"""Load and run the node tests that ship in the onnx package, and count the outcomes.

`python -m benchmarks.onnx_node_tests [PATTERN]` runs the tests whose names match; without a
pattern it runs all of them and updates docs/loading.md. It fails if any result is wrong.
"""

import collections
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

# Thousands of tiny programs are compiled once and run once.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax
import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import outjax
from benchmarks.tables import publish, table
from outjax.errors import UnsupportedOpError

_OUT_OF_SCOPE = {
    "strings": re.compile("String|Regex"),
    "sequences and optionals": re.compile("Sequence(?<!ReverseSequence)|Optional"),
    "training operators": re.compile("Adagrad|Adam|Momentum|Gradient"),
}


def _nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def left_out_for(model):
    """Why a test is not counted, if it is not."""
    ports = [*model.graph.input, *model.graph.output]
    if not all(port.type.HasField("tensor_type") for port in ports):
        return "sequences and optionals"
    types = [onnx.TensorProto.DataType.Name(port.type.tensor_type.elem_type) for port in ports]
    if "STRING" in types:
        return "strings"
    if any(name.startswith("FLOAT6") for name in types):
        return "types that JAX lacks"
    operators = " ".join(node.op_type for node in _nodes(model.graph))
    return next((why for why, names in _OUT_OF_SCOPE.items() if names.search(operators)), None)


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def check(case, folder):
    """Compare within the test's own tolerances, with 64-bit types on only if it has them."""
    path = Path(folder) / f"{case.name}.onnx"
    onnx.save(case.model, path)
    for inputs, outputs in case.data_sets:
        inputs, outputs = list(map(_array, inputs)), list(map(_array, outputs))
        with jax.enable_x64(any(map(_needs_x64, inputs + outputs))):
            results = jax.tree.leaves(outjax.load(path)(*inputs))
            for result, expected in zip(results, outputs, strict=True):
                dtype = jax.dtypes.canonicalize_dtype(expected.dtype)
                assert (result.shape, result.dtype) == (expected.shape, dtype)
                _compare(np.asarray(result), expected, case)


def _needs_x64(array):
    if array.dtype in (np.int64, np.uint64):
        return bool(np.any(array.astype(np.int32) != array))
    return array.dtype in (np.float64, np.complex128)


def _compare(result, expected, case):
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected)
        return
    # As in the onnx package's own runner.
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(result.astype(wide), expected.astype(wide), rtol, case.atol)


def node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def main(pattern=""):
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in node_tests():
            if not re.search(pattern, case.name):
                continue
            if left_out_for(case.model):
                outcomes["left out"] += 1
                continue
            try:
                check(case, folder)
                outcomes["pass"] += 1
            except UnsupportedOpError as error:
                outcomes["refused"] += 1
                print("refused", case.name, str(error).partition(".onnx: ")[2], flush=True)
            except Exception as error:
                outcomes["wrong"] += 1
                print("WRONG", case.name, " ".join(repr(error).split())[:400], flush=True)
    counted = outcomes.total() - outcomes["left out"]
    share = f"{outcomes['pass']} ({outcomes['pass'] / counted:.1%})"
    row = [
        onnx.__version__,
        outcomes["left out"],
        counted,
        share,
        outcomes["refused"],
        outcomes["wrong"],
    ]
    markdown = table(["onnx", "Left out", "Counted", "Pass", "Refused", "Wrong"], [row])
    if pattern:
        print(markdown)
    else:
        publish("loading.md", "node-tests", markdown)
    return bool(outcomes["wrong"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
