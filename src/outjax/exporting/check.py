"""Proving a written file against JAX, and finding the op to blame when it differs."""

import functools
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from outjax.errors import MismatchError, OutjaxError, Problem, RunError
from outjax.files.signature import MAIN, Signature
from outjax.frontend.boundary import Leaf
from outjax.frontend.shapes import other_sizes, smallest_sizes
from outjax.ir import CONSTANT, Graph, Node, evaluate, sizes
from outjax.ir.types import F64, is_complex, is_float
from outjax.passes.analysis import signs
from outjax.system.progress import progress
from outjax.targets.protocol import Function, Target
from outjax.targets.reference import Arrays, compiled, run_in_jax
from outjax.targets.tolerance import (
    compare,
    jittered,
    largest_scale,
    plain_scale,
    tolerance_of,
    with_last_bits_changed,
)

_MOST_PROBES = 2000
_MOST_PROBED_BYTES = 1 << 30
_MOST_SIZES_TRIED = 8
_JITTER_SEEDS = (1, -1, 2, -2, 3, -3, 4, -4)

Case = tuple[str, Arrays, list[np.ndarray]]


def resized(example: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The example repeated or cut, so that its values stay ones that the function expects."""
    for axis, length in enumerate(shape):
        if length != example.shape[axis]:
            example = example.take(np.arange(length), axis, mode="wrap")
    return example


def cases_of(function: Function) -> Iterator[Case]:
    """Inputs and JAX's answers: on the examples and, with free sizes, at others and the least."""
    yield "on the examples", function.examples, run_in_jax(function.call, function.examples)
    tried = [function.example_sizes()]
    for search in (other_sizes, smallest_sizes) if tried[0] else ():
        candidates = search(tried[0], function.signature.constraints)
        for variables in itertools.islice(candidates, _MOST_SIZES_TRIED):
            if variables in tried:
                break
            shapes = [sizes.substitute(x.shape, variables) for x in function.imported.inputs]
            try:
                inputs = [resized(x, shape) for x, shape in zip(function.examples, shapes)]
                expected = run_in_jax(function.call, inputs)
            except (OutjaxError, IndexError):
                continue  # the function itself does not take this size
            tried.append(variables)
            where = ", ".join(f"{name} = {n}" for name, n in variables.items())
            yield f"at {where}", inputs, expected
            break


@dataclass(frozen=True)
class Checker:
    target: Target
    path: Path
    rtol: float | None = None
    atol: float | None = None

    def check(self, function: Function, cases: Sequence[Case] = ()) -> float:
        """The largest error, or a `MismatchError`."""
        return max(part._check(function, cases) for part in self.parts(function))

    def parts(self, function: Function) -> list["Checker"]:
        parts = self.target.parts(self.path, function)
        return [replace(self, target=target, path=path) for target, path in parts]

    def _check(self, function: Function, cases: Sequence[Case]) -> float:
        rtol = tolerance_of(function.imported) if self.rtol is None else self.rtol
        largest = 0.0
        for where, inputs, expected in cases or cases_of(function):
            actual = self.run(function, inputs)
            rounding = _Rounding(function, inputs, expected)
            for n, port in enumerate(function.signature.outputs):
                error, problem = compare(actual[n], expected[n], rtol, self.atol)
                if self.atol is None and is_float(expected[n].dtype) and error < np.inf:
                    problem = rounding.objection(n, actual[n], rtol, lenient=self.rtol is None)
                if problem:
                    cause = f"The file differs from JAX in {port.name} {where}: {problem}."
                    raise MismatchError(f"{cause}\n{self._blame(function, inputs, rtol)}")
                largest = max(largest, error)
        return largest

    def run(self, function: Function, inputs: Arrays) -> list[np.ndarray]:
        try:
            with progress(f"Running {self.path.name} in its runtime", None):
                return self.target.run(self.path, function, inputs)
        except RunError as error:
            raise RunError(f"The written file does not run, so it was not kept: {error}") from None

    def _blame(self, function: Function, inputs: Arrays, rtol: float) -> Problem:
        """Export the intermediate values too, and find the first that is wrong."""
        graph = function.graph
        probes = _probes(graph, inputs)
        probed = Graph(graph.inputs, probes)
        ports = tuple(Leaf(*x.type).port(f"probe_{n}") for n, x in enumerate(probes))
        trees = function.signature.input_tree, {"tuple": list(range(len(ports)))}
        signature = Signature(function.signature.inputs, ports, *trees)

        def call(*arrays: Any) -> list[Any]:
            return evaluate(probed, arrays)

        remedy = "If this is only rounding, pass larger rtol and atol. Otherwise please report it."
        try:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, self.path.name)
                variant = Function(MAIN, probed, signature, call, tuple(inputs))
                self.target.write([variant], path)
                actual = self.target.run(path, variant, inputs)
            expected = run_in_jax(call, inputs)
        except OutjaxError:
            actual = expected = []
        for node, got, wanted in zip(probes, actual, expected):
            if compare(got, wanted, rtol, self.atol)[1]:
                op = node.inputs[0].op if node.op.name == "part" else node.op
                return Problem(f"The first op that diverges is {op.name}.", node.source, remedy)
        if found := signs.decompositions(graph):  # the probes share the file's signs
            return Problem(
                f"The vectors of {found[0].op.name} are defined only up to sign.",
                found[0].source,
                "Fix their signs yourself, as in v * jnp.sign(v[:1]), or pass check=False.",
            )
        return Problem(
            "No single op diverges, so the traced program is not the function as JAX runs it.",
            graph.outputs[0].source,
            "Look for Python code that tests a free size, or state that changes between calls.",
        )


@dataclass(frozen=True)
class _Rounding:
    """Whether rounding explains a difference. Each kind of evidence is gathered when needed."""

    function: Function
    inputs: Arrays
    expected: Arrays

    def objection(self, n: int, actual: np.ndarray, rtol: float, *, lenient: bool) -> str | None:
        expected = self.expected[n]
        plain, most = rtol * plain_scale(expected), rtol * largest_scale(expected)
        if not compare(actual, expected, rtol, plain)[1]:
            return None
        if lenient and compare(actual, expected, rtol, most)[1]:
            # An ill-conditioned program: JAX's own result moves with its inputs' last bits.
            noise, _ = compare(self._nudged[n], expected)
            most = max(most, min(8 * noise, 0.01 * max(largest_scale(expected), 1)))
        if problem := compare(actual, expected, rtol, most)[1]:
            return problem
        return compare(actual, expected, rtol, np.clip(4 * self._spreads[n], plain, most))[1]

    @functools.cached_property
    def _nudged(self) -> Arrays:
        return run_in_jax(self.function.call, with_last_bits_changed(self.inputs))

    @functools.cached_property
    def _spreads(self) -> Arrays:
        run = compiled(jittered(self.function.graph), [np.zeros((), np.int32), *self.inputs])
        centres = [y.astype(F64) for y in run(np.int32(0), *self.inputs)]
        spreads = [np.zeros_like(y) for y in centres]
        for seed in _JITTER_SEEDS:
            for spread, centre, y in zip(spreads, centres, run(np.int32(seed), *self.inputs)):
                with np.errstate(all="ignore"):
                    np.maximum(spread, np.nan_to_num(np.abs(y - centre), nan=np.inf), out=spread)
        return spreads


def _probes(graph: Graph, inputs: Sequence[np.ndarray]) -> list[Node]:
    variables = sizes.bind([x.shape for x in graph.inputs], lambda n, axis: inputs[n].shape[axis])
    nodes = [x for x in graph.nodes if x.type and x.op is not CONSTANT and not is_complex(x.dtype)]
    total = sum(sizes.compute(x.size, variables) * x.dtype.itemsize for x in nodes)
    step = 1 + max(len(nodes) // _MOST_PROBES, total // _MOST_PROBED_BYTES)
    return nodes[::-step][::-1] or list(graph.outputs)
