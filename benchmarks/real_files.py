"""Load, transform and convert other people's files, and hold each stage to the file's own runtime.

With names, it runs those files and replaces only their rows of the table.
"""

import contextlib
import functools
import io
import itertools
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import outjax
from benchmarks.real_sources import SOURCES
from benchmarks.tables import DOCS, publish, table
from outjax import cli
from outjax.errors import RunError
from outjax.loading.load import describe
from outjax.system.isolation import isolated
from outjax.targets.originals import run_original

PAGE, MARKER = "real-files.md", "real-files"
STAGES = ("values", "jit", "grad", "vmap", "convert")
PASSED, NOISY, REFUSED, WRONG = "yes", "noisy", "refused", "**wrong**"
# An RMS error, over the output's own RMS.
TOLERANCE, QUANTISED_TOLERANCE = 1e-3, 0.05
SLOPE_TOLERANCE, QUANTISED_SLOPE_TOLERANCE = 0.05, 0.3
# As shares of the inputs' length. Over a short one the slope is taken for constant.
SHORT_STEPS, LONG_STEPS = (
    (3e-8, 1e-7, 3e-7, 1e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3),
    (0.01, 0.03, 0.1, 0.2, 0.3),
)


class Wrong(Exception):
    pass


class Noisy(Exception):
    """The results differ, but so do the runtime's own from one input to the nearest other."""


class Runtime:
    """A file in ONNX Runtime, LiteRT or TensorFlow."""

    def __init__(self, path):
        self.path, self.description = path, describe(path)
        self.name, self.signature = next(iter(self.description.signatures.items()))
        self.ports = [port for port in self.signature.inputs if port.kind != "key"]

    def __call__(self, *cases):
        named = [{p.name: x.astype(p.dtype) for p, x in zip(self.ports, case)} for case in cases]
        outputs = [port.name for port in self.signature.outputs]
        results = isolated(
            run_original, self.path, self.description.format, self.name, named, outputs
        )
        if failure := next((x for x in results if isinstance(x, RunError)), None):
            raise Wrong(f"{self.path.name} does not run: {failure}")
        return results


def _example(port, given, random):
    if isinstance(given, np.ndarray):
        return given.astype(jax.dtypes.canonicalize_dtype(port.dtype))
    shape = given or [n if isinstance(n, int) else 1 for n in port.shape]
    return (random.standard_normal(shape) / 2).astype(port.dtype)


def _length(arrays):
    return float(np.sqrt(sum(np.square(x, dtype=np.float64).sum() for x in arrays)))


def _error(actual, expected):
    errors = []
    for got, wanted in zip(jax.tree.leaves(actual), expected, strict=True):
        if got.shape != wanted.shape:
            raise Wrong(f"the shape {got.shape} should be {wanted.shape}")
        # The floor is for scores that round to 0.
        scale = max(_length([wanted]), 1e-3 * np.sqrt(wanted.size))
        errors.append(_length([np.asarray(got, np.float64) - wanted]) / scale)
    return float(np.nan_to_num(errors, nan=np.inf).max())


class Trial:
    """The five stages for one file. Each returns if it passes."""

    def __init__(self, source, folder):
        self.path, self.folder = source.fetch(folder), folder
        self.runtime, random = Runtime(self.path), np.random.default_rng(0)
        self.inputs, self.others = (
            [_example(p, source.inputs.get(n), random) for n, p in enumerate(self.runtime.ports)]
            for _ in range(2)
        )
        given = [n for n, x in source.inputs.items() if isinstance(x, np.ndarray)]
        self.varying = [n for n in range(len(self.inputs)) if n not in given]
        self.errors = []

    @functools.cached_property
    def model(self):
        return outjax.load(self.path)

    @functools.cached_property
    def is_quantised(self):
        return self.model._is_quantised or self.runtime.description.has_grids

    @functools.cached_property
    def expected(self):
        return self.runtime(self.inputs, self.others)

    @functools.cached_property
    def noise(self):
        """How far the runtime's own results move when the inputs change in their last bits."""
        random, share = np.random.default_rng(0), 2**-8 if self.is_quantised else 2**-22
        nudged = (
            [
                x * (1 + share * random.standard_normal(x.shape)) if x.dtype.kind == "f" else x
                for x in self.inputs
            ]
            for _ in range(3)
        )
        return max(_error(results, self.expected[0]) for results in self.runtime(*nudged))

    def call(self, *inputs, **options):
        keys = [jax.random.key(0)] * (len(self.runtime.signature.inputs) - len(inputs))
        return jax.tree.leaves(self.model(*inputs, *keys, **options))

    def compare(self, actual, case=0):
        error = _error(actual, self.expected[case])
        tolerance = QUANTISED_TOLERANCE if self.is_quantised else TOLERANCE
        self.errors.append(error)
        if error > tolerance:
            kind = Wrong if error > 3 * self.noise else Noisy
            raise kind(f"an error of {error:.2g}, where the runtime's noise is {self.noise:.2g}")

    def values(self):
        self.compare(self.call(*self.inputs))

    def jit(self):
        self.compare(jax.jit(self.call)(*self.inputs))

    def vmap(self):
        results = jax.vmap(self.call)(*map(np.stack, zip(self.inputs, self.others)))
        for case in range(2):
            self.compare([y[case] for y in results], case)

    def _with(self, varied):
        replaced = dict(zip(self.varying, varied))
        return [replaced.get(n, x) for n, x in enumerate(self.inputs)]

    def grad(self):
        weights, random = self.model.weights, np.random.default_rng(0)
        directions = [random.standard_normal(y.shape) for y in self.expected[0]]

        def total(results):
            pairs = zip(directions, results)
            return sum((d * y).sum() for d, y in pairs if jnp.issubdtype(y.dtype, np.floating))

        @jax.jit
        @functools.partial(jax.value_and_grad, argnums=(0, 1))
        def loss(varied, weights):
            return total(self.call(*self._with(varied), weights=weights))

        varied = [self.inputs[n] for n in self.varying]
        value, (by_inputs, by_weights) = jax.tree.map(np.asarray, loss(varied, weights))
        if not all(np.isfinite(x).all() for x in (*by_inputs, *by_weights.values())):
            raise Wrong("a gradient is not finite")
        if varied:
            self._check_slope(lambda xs: jax.device_get(loss(xs, weights)[1][0]), total)
        if not weights or (varied and not _length(by_inputs)):  # as for a forest
            return
        rate = _length(weights.values()) / (_length(by_weights.values()) or 1)
        stepped = (
            {
                name: np.asarray(w) - np.float32(step * rate) * by_weights[name]
                for name, w in weights.items()
            }
            for step in (1e-4, 1e-3, 1e-2, 1e-5, 1e-6)
        )
        if not any(loss(varied, weights)[0] < value for weights in stepped):
            raise Wrong("no step against the weights' gradient lowers the loss")

    def _check_slope(self, gradient_at, total):
        """At either example, since one may lie too near a kink or a pole for any step."""
        starts = [[case[n] for n in self.varying] for case in (self.inputs, self.others)]
        ladders = [LONG_STEPS] if self.is_quantised else [SHORT_STEPS, LONG_STEPS]
        tolerance = QUANTISED_SLOPE_TOLERANCE if self.is_quantised else SLOPE_TOLERANCE
        for steps, start in itertools.product(ladders, starts):
            agreed = 0
            for predicted, measured in self._slopes(start, steps, gradient_at, total):
                if not np.isfinite(predicted):
                    raise Wrong("a gradient is not finite")
                agreed += abs(measured - predicted) <= tolerance * abs(predicted)
                if agreed == 2:
                    return
        raise Wrong("the runtime's results do not change as the gradient predicts")

    def _slopes(self, start, steps, gradient_at, total):
        """For each step along the gradient: the change that JAX predicts, and the runtime's."""
        gradient = gradient_at(start)
        along = gradient if _length(gradient) else start
        line = [d * (_length(start) / _length(along)) for d in along]

        def at(step):
            return [(x + step * d).astype(x.dtype) for x, d in zip(start, line)]

        def slope(step):
            return sum(map(np.vdot, gradient_at(at(step)), line))

        ends = self.runtime(*(self._with(at(side * step)) for step in steps for side in (-1, 1)))
        for step, low, high in zip(steps, ends[::2], ends[1::2]):
            if step in LONG_STEPS:
                change = 2 * step * np.mean([*map(slope, np.arange(-47, 48, 2) / 48 * step)])
            else:  # rounding takes a good part of so short a step
                change = sum(map(np.vdot, gradient, map(np.subtract, at(step), at(-step))))
            yield change, total(high) - total(low)

    def convert(self):
        new = self.folder / ("new.tflite" if self.path.suffix == ".onnx" else "new.onnx")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            code = cli.main(["convert", str(self.path), str(new), "--json"])
        if code:
            error = json.loads(printed.getvalue())["error"]
            raise (Wrong if code == 3 else outjax.OutjaxError)(error["message"])
        self.compare(*Runtime(new)(self.inputs))
        if self.is_quantised and new.stat().st_size > 1.5 * self.path.stat().st_size:
            raise Wrong("it is no longer quantised")


def _row(name):
    verdicts, start = [], time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(SOURCES[name], Path(folder))
        for stage in STAGES:
            try:
                getattr(trial, stage)()
                verdicts.append(PASSED)
            except Exception as error:
                is_refusal = isinstance(error, outjax.OutjaxError)
                verdicts.append(REFUSED if is_refusal else NOISY if type(error) is Noisy else WRONG)
                print(f"{name}, {stage}: {error!r:.600}", flush=True)
    jax.clear_caches()
    error = f"{max(trial.errors):.0e}" if trial.errors else ""
    row = [name, SOURCES[name].origin, trial.runtime.description.format, *verdicts, error]
    print(*row, f"({time.process_time() - start:.0f} s)", flush=True)
    return row


def _published():
    lines = re.findall(r"^\| (.*) \|$", (DOCS / PAGE).read_text(), re.MULTILINE)
    return {row[0]: row for row in (line.split(" | ") for line in lines) if row[0] in SOURCES}


def main(names):
    jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of the time
    for name in names or SOURCES:
        found = {name: _row(name)}
        found = _published() | found
        rows = [found[name] for name in SOURCES if name in found]
        passed = sum(row.count(PASSED) == len(STAGES) for row in rows)
        wrong = sum(WRONG in row for row in rows)
        summary = (
            f"Of {len(rows)} files, {passed} pass all five stages,"
            f" {len(rows) - passed - wrong} are refused or noisy in some, and {wrong} are wrong."
        )
        header = ["File", "From", "Format", *map(str.capitalize, STAGES), "Error"]
        with contextlib.redirect_stdout(None):
            publish(PAGE, MARKER, f"{summary}\n\n{table(header, rows)}")
    print(summary)
    return wrong > 0


if __name__ == "__main__":
    sys.exit(int(main(sys.argv[1:])))
