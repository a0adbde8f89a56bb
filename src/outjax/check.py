"""Proving a written file against JAX, and finding the op to blame when it differs."""

import functools
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from outjax.errors import MismatchError, OutjaxError, Problem, RunError
from outjax.frontend.boundary import Leaf
from outjax.frontend.mistakes import explained
from outjax.frontend.shapes import other_sizes
from outjax.ir import CONSTANT, Graph, Node, Type, evaluate, sizes
from outjax.ir.types import F32, F64, is_complex, is_float
from outjax.signature import MAIN, Signature
from outjax.target import Function, Target

# Larger values are usually fills for masks, and say nothing of the others' rounding.
_LARGEST_TYPICAL = 1e6
_MOST_PROBES = 2000
_MOST_PROBED_BYTES = 1 << 30


def _default_tolerance(dtype: np.dtype) -> float:
    if dtype in (F32, F64):
        return 1e-4 if dtype == F32 else 1e-9
    return 16 * float(jnp.finfo(dtype).eps)


def tolerance_of(graph: Graph) -> float:
    """A result is only as precise as the narrowest float on the way to it."""
    dtypes = {type.dtype for node in (*graph.inputs, *graph.walk()) for type in node.types}
    return max(map(_default_tolerance, filter(is_float, dtypes)), default=0.0)


def _typical(values: np.ndarray) -> float:
    magnitudes = np.abs(values)
    return float(magnitudes.max(initial=0, where=magnitudes < _LARGEST_TYPICAL))


def _real(array: Any) -> np.ndarray:
    array = np.asarray(array)
    return np.stack([array.real, array.imag], -1) if is_complex(array.dtype) else array


def compare(
    actual: Any, expected: Any, rtol: float | None = None, atol: float | None = None
) -> tuple[float, str | None]:
    """The largest difference between two arrays, and how they disagree, if they do.

    Integers must be equal. By default `rtol` suits the dtype, and `atol` is `rtol` times the
    array's largest value, since a sum's rounding follows its terms and not its result.
    """
    actual, expected = _real(actual), _real(expected)
    if Type.of(actual) != Type.of(expected):
        return np.inf, f"it is {Type.of(actual)} instead of {Type.of(expected)}"
    if is_float(expected.dtype):
        rtol = _default_tolerance(expected.dtype) if rtol is None else rtol
        got, wanted = (x if x.dtype == F64 else x.astype(F32) for x in (actual, expected))
        atol = rtol * max(_typical(wanted), 0.01) if atol is None else atol
        wrong = ~np.isclose(got, wanted, rtol, atol, equal_nan=True)
    else:
        got, wanted, wrong = actual.astype(F64), expected.astype(F64), actual != expected
    with np.errstate(all="ignore"):
        errors = np.abs(got - wanted)
    largest = float(errors.max(initial=0, where=np.isfinite(errors)))
    if not wrong.any():
        return largest, None
    worst = np.unravel_index(np.argmax(np.where(wrong, errors + 1, 0)), wrong.shape)
    return largest, (
        f"{wrong.sum()} of {wrong.size} values differ; at {list(map(int, worst))} the file"
        f" gives {actual[worst]} and JAX {expected[worst]}"
    )


def run_in_jax(call: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """`jax.jit(call)`, with the weights as arguments so that XLA does not copy them."""
    with explained(), jax.default_device(jax.devices("cpu")[0]):
        traced = jax.make_jaxpr(call)(*inputs)
        if sum(getattr(const, "nbytes", 0) for const in traced.consts) < 1 << 24:
            results = jax.jit(call)(*inputs)
        else:
            run = jax.jit(functools.partial(jax.core.eval_jaxpr, traced.jaxpr))
            results = run(traced.consts, *inputs)
    return [np.asarray(result) for result in results]


def _resized(example: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The example repeated or cut, so that its values stay ones that the function expects."""
    for axis, length in enumerate(shape):
        if length != example.shape[axis]:
            example = example.take(np.arange(length), axis, mode="wrap")
    return example


def _cases(function: Function) -> Iterator[tuple[str, Sequence[np.ndarray], list[np.ndarray]]]:
    """Inputs and JAX's answers: on the examples and, with free sizes, at a second size."""
    yield "on the examples", function.examples, run_in_jax(function.call, function.examples)
    candidates = other_sizes(function.example_sizes(), function.signature.constraints)
    for variables in itertools.islice(candidates, 8):
        shapes = [sizes.substitute(x.shape, variables) for x in function.graph.inputs]
        try:
            inputs = [_resized(example, shape) for example, shape in zip(function.examples, shapes)]
            expected = run_in_jax(function.call, inputs)
        except (OutjaxError, IndexError):
            continue  # the function itself does not take this size
        yield "at " + ", ".join(f"{name} = {n}" for name, n in variables.items()), inputs, expected
        return


@dataclass(frozen=True)
class Checker:
    target: Target
    path: Path
    rtol: float | None = None
    atol: float | None = None

    def measure(self, function: Function) -> float:
        """The largest error of a float output on the examples, whatever it is."""
        expected = run_in_jax(function.call, function.examples)
        pairs = list(zip(self._run(function, function.examples), expected))
        if any((np.isfinite(got) != np.isfinite(wanted)).any() for got, wanted in pairs):
            return np.inf
        return max((compare(*pair)[0] for pair in pairs if is_float(pair[1].dtype)), default=0.0)

    def check(self, function: Function) -> float:
        """The largest error, or a `MismatchError`."""
        checker = self._for_precision_of(function.graph)
        largest = 0.0
        for where, inputs, expected in _cases(function):
            actual = self._run(function, inputs)
            for n, port in enumerate(function.signature.outputs):
                error, problem = compare(actual[n], expected[n], checker.rtol, checker.atol)
                if problem and not self._is_rounding(function, inputs, n, actual[n], expected[n]):
                    cause = f"The file differs from JAX in {port.name} {where}: {problem}."
                    raise MismatchError(f"{cause}\n{checker._blame(function, inputs)}")
                largest = max(largest, error)
        return largest

    def _run(self, function: Function, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return self.target.run(self.path, function, inputs)
        except RunError as error:
            raise RunError(f"The written file does not run, so it was not kept: {error}") from None

    def _for_precision_of(self, graph: Graph) -> "Checker":
        return self if self.rtol is not None else replace(self, rtol=tolerance_of(graph))

    def _is_rounding(
        self, function: Function, inputs: Sequence[np.ndarray], n: int, actual: Any, expected: Any
    ) -> bool:
        """Whether the error is small, and like what the inputs' last bits cause in JAX itself."""
        if (self.rtol, self.atol) != (None, None) or not is_float(expected.dtype):
            return False
        random = np.random.default_rng(0)
        nudged = [
            (x * (1 + float(jnp.finfo(x.dtype).eps) * random.choice([-1, 1], x.shape))).astype(
                x.dtype
            )
            if is_float(x.dtype)
            else x
            for x in inputs
        ]
        noise, _ = compare(run_in_jax(function.call, nudged)[n], expected)
        allowed = min(8 * noise, 0.01 * max(_typical(expected.astype(F32)), 1))
        return compare(actual, expected, None, allowed)[1] is None

    def _blame(self, function: Function, inputs: Sequence[np.ndarray]) -> Problem:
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
            if compare(got, wanted, self.rtol, self.atol)[1]:
                op = node.inputs[0].op if node.op.name == "part" else node.op
                if op.name in ("eigh", "svd"):
                    remedy = "Its vectors are defined up to sign: fix the sign, or skip the check."
                return Problem(f"The first op that diverges is {op.name}.", node.source, remedy)
        return Problem(
            "No single op diverges, so the traced program is not the function as JAX runs it.",
            graph.outputs[0].source,
            "Look for Python code that tests a free size, or state that changes between calls.",
        )


def _probes(graph: Graph, inputs: Sequence[np.ndarray]) -> list[Node]:
    variables = sizes.bind([x.shape for x in graph.inputs], lambda n, axis: inputs[n].shape[axis])
    nodes = [x for x in graph.nodes if x.type and x.op is not CONSTANT and not is_complex(x.dtype)]
    total = sum(sizes.compute(x.size, variables) * x.dtype.itemsize for x in nodes)
    step = 1 + max(len(nodes) // _MOST_PROBES, total // _MOST_PROBED_BYTES)
    return nodes[::-step][::-1] or list(graph.outputs)
