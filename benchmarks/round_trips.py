"""Export each workload, load it again, and compare values and gradients with the original's."""

import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import outjax
from benchmarks.tables import publish, table
from benchmarks.workloads import WORKLOADS

TOLERANCE = 1e-4
ENDINGS = (".onnx", ".tflite")


def _values_and_gradients(fn, args):
    """The gradients are those of the sum of the outputs' sines, by every float input."""

    def total(*args):
        outputs = fn(*args)
        floats = [y for y in jax.tree.leaves(outputs) if y.dtype.kind == "f"]
        return sum((jnp.sin(y).sum() for y in floats), 0.0), outputs

    floats = tuple(n for n, x in enumerate(args) if np.asarray(x).dtype.kind == "f")
    if not floats:
        return jax.jit(fn)(*args), ()
    gradients, outputs = jax.jit(jax.grad(total, floats, has_aux=True))(*args)
    return outputs, gradients


def _difference(actual, expected):
    """Relative to each array's largest element, wherever the original is finite."""
    largest = 0.0
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        finite = np.isfinite(wanted)
        got, wanted = (np.asarray(x, np.float64)[finite] for x in (got, wanted))
        error = np.nan_to_num(np.abs(got - wanted), nan=np.inf).max(initial=0)
        largest = max(largest, error / (np.abs(wanted).max(initial=0) or 1))
    return largest


def differences(name, *paths):
    """For each path, how far the loaded values are from the original's, and then the gradients."""
    fn, args = WORKLOADS[name]()
    expected, found = _values_and_gradients(fn, args), []
    for path in paths:
        outjax.export(fn, args, path, check=False)
        found += map(_difference, _values_and_gradients(outjax.load(path), args), expected)
    return found


def main():
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"model{ending}" for ending in ENDINGS]
        results = {name: differences(name, *paths) for name in WORKLOADS}
    header = ["Workload", "ONNX values", "ONNX gradients", "TFLite values", "TFLite gradients"]
    rows = [[name, *(f"{e:.0e}" if e else "0" for e in row)] for name, row in results.items()]
    publish("loading.md", "round-trips", table(header, rows))
    return max(map(max, results.values())) > TOLERANCE


if __name__ == "__main__":
    sys.exit(int(main()))
