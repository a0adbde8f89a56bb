"""Load and run the node tests that ship in the onnx package, and count the outcomes.

`python -m benchmarks.onnx_node_tests [PATTERN]` runs the tests whose names match; without a
pattern it runs all of them and updates docs/loading.md. It fails if any result is wrong.
"""

import collections
import functools
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import outjax
from benchmarks.tables import publish, table
from outjax.errors import UnsupportedOpError
from outjax.targets.onnx.loader.reading import draws

_OUT_OF_SCOPE = re.compile("Sequence(?<!ReverseSequence)|Optional|Adagrad|Adam|Momentum|Gradient")


def _nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def is_left_out(model):
    """For strings, sequences, optionals, training operators, random numbers or six-bit floats."""
    if draws(model):
        return True
    ports = [*model.graph.input, *model.graph.output]
    types = [onnx.TensorProto.DataType.Name(port.type.tensor_type.elem_type) for port in ports]
    if any(name.startswith(("UNDEFINED", "STRING", "FLOAT6")) for name in types):
        return True
    return any(_OUT_OF_SCOPE.search(node.op_type) for node in _nodes(model.graph))


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def outcome(case, folder):
    """One of pass, refused, rounding and wrong. x64 is on only if the test's values need it."""
    path = Path(folder) / f"{case.name}.onnx"
    onnx.save(case.model, path)
    verdicts = []
    for inputs, outputs in case.data_sets:
        inputs, outputs = list(map(_array, inputs)), list(map(_array, outputs))
        with jax.enable_x64(any(map(_needs_x64, inputs + outputs))):
            try:
                results = jax.tree.leaves(outjax.load(path)(*inputs))
            except UnsupportedOpError:
                return "refused"
            verdicts += [_compare(*pair, case) for pair in zip(results, outputs, strict=True)]
    return max(verdicts, key=["pass", "rounding", "wrong"].index)


def _needs_x64(array):
    if array.dtype in (np.int64, np.uint64):
        return bool(np.any(array.astype(np.int32) != array))
    return array.dtype in (np.float64, np.complex128)


def _compare(result, expected, case):
    dtype = jax.dtypes.canonicalize_dtype(expected.dtype)
    if (result.shape, result.dtype) != (expected.shape, dtype):
        return "wrong"
    if not jax.numpy.issubdtype(dtype, jax.numpy.inexact):
        return "pass" if np.array_equal(result, expected) else "wrong"
    result, expected = (np.asarray(x).astype(np.complex128) for x in (result, expected))
    # As in the onnx package's own runner.
    rtol = max(case.rtol, 2**-6) if dtype.name == "bfloat16" else case.rtol
    if np.allclose(result, expected, rtol, case.atol, equal_nan=True):
        return "pass"
    rounding = 4 * float(jax.numpy.finfo(dtype).eps) if dtype.itemsize > 1 else 0
    return "rounding" if np.allclose(result, expected, rtol, rounding, equal_nan=True) else "wrong"


def node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def main(pattern=""):
    chosen = [case for case in node_tests() if re.search(pattern, case.name)]
    cases = [case for case in chosen if not is_left_out(case.model)]
    counts = collections.Counter({"left out": len(chosen) - len(cases)})
    workers = multiprocessing.get_context("spawn").Pool(min(os.cpu_count(), 8))
    with tempfile.TemporaryDirectory() as folder, workers:
        verdicts = workers.imap(functools.partial(outcome, folder=folder), cases, 8)
        for case, verdict in zip(cases, verdicts):
            counts[verdict] += 1
            if verdict != "pass":
                print(verdict, case.name, flush=True)
    counted = len(cases)
    columns = {
        "onnx": onnx.__version__,
        "Left out": counts["left out"],
        "Counted": counted,
        "Pass": f"{counts['pass']} ({counts['pass'] / counted:.1%})",
        "Refused": counts["refused"],
        "Off by rounding": counts["rounding"],
        "Wrong": counts["wrong"],
    }
    markdown = table(list(columns), [columns.values()])
    if pattern:
        print(markdown)
    else:
        publish("loading.md", "node-tests", markdown)
    return bool(counts["wrong"])


if __name__ == "__main__":
    # Thousands of tiny programs are compiled once and run once.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    sys.exit(main(*sys.argv[1:]))
