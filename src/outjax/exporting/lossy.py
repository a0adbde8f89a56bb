"""Exports that change a program's precision: what is written, how it is checked, what it loses."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from outjax.errors import MismatchError, UsageError
from outjax.exporting.check import Checker, cases_of
from outjax.exporting.report import LAYERS_NAMED
from outjax.exporting.state import to_check
from outjax.files.signature import Port, Signature, StateVariable
from outjax.ir import Graph, Node, evaluate
from outjax.ir.types import F16, F64, is_float
from outjax.passes.analysis import follows_layer
from outjax.passes.analysis.sensitivity import DISCONTINUOUS
from outjax.passes.precision import Source, narrow
from outjax.passes.precision.ends import End
from outjax.passes.precision.losses import relative_error
from outjax.passes.precision.options import Options
from outjax.passes.precision.quantizing import Outcome
from outjax.passes.precision.running import Arrays, Runner
from outjax.targets.protocol import Function, Target, Written
from outjax.targets.tolerance import compare, default_tolerance, tolerance_of


@dataclass(frozen=True)
class NarrowedFunction(Function):
    """`imported` and `call` say what the file should give, and `narrowed` is what is written."""

    narrowed: Any = None

    @functools.cached_property
    def graph(self) -> Graph:
        return self.narrowed


@dataclass
class Loss:
    """How far a file is from JAX on the examples."""

    largest: float | None = None  # absolute difference of a float output
    relative: float | None = None  # the worst float output's RMS error over its spread
    differing: float | None = None  # the share of the integer and boolean values
    by_output: dict[str, float] = field(default_factory=dict)  # what `max_error` limits


class _InJax(Target):
    """The program before its precision changes, which is held to JAX as a file would be."""

    def write(self, functions: Sequence[Function], path: Path) -> Written:
        return Written()

    def run(self, path: Path, function: Function, inputs: Arrays) -> list[np.ndarray]:
        return Runner(function.graph)(*inputs)


def _is_decisive(node: Node) -> bool:
    """Whether a little rounding before the node may change what follows it altogether."""
    inner = (x for region in node.regions.values() for x in region.walk())
    if any(x.op.name in DISCONTINUOUS and is_float(x.data_dtype) for x in inner):
        return True
    return node.op.name in DISCONTINUOUS and any(map(follows_layer, node.inputs))


def _signature(signature: Signature, ends: Mapping[str, End]) -> Signature:
    def port(old: Port) -> Port:
        end = ends[old.name]
        grid = (end.grid.scale, int(end.grid.zero(end.dtype))) if end.grid else (None, None)
        return replace(old, dtype=end.dtype.name, scale=grid[0], zero_point=grid[1])

    state = (
        StateVariable.of(port(x.port), x.next_name, ends[x.port.name].encode(x.initial_value()))
        for x in signature.state
    )
    inputs, outputs = (tuple(map(port, side)) for side in (signature.inputs, signature.outputs))
    return replace(signature, inputs=inputs, outputs=outputs, state=tuple(state))


def _source(function: Function, options: Options, calibration: Sequence[Arrays] | None) -> Source:
    if calibration is not None and not calibration:
        raise UsageError("calibration= is empty: give at least one sample of the arguments.")
    for number, sample in enumerate(calibration or ()):
        if any(is_float(array.dtype) and np.isnan(array).any() for array in sample):
            raise UsageError(f"Sample {number} of calibration= holds NaN, which has no range.")
    signature = function.signature
    state = {name for x in signature.state for name in (x.port.name, x.next_name)}
    # State comes back as it went out, so it has no use for a grid at each end.
    fixed = state if function.state_is_internal or options.has_integer_ends else set()
    ports = [
        port.name if port.kind == "array" and port.name not in fixed else None
        for port in (*signature.inputs, *signature.outputs)
    ]
    return Source(function.graph, ports, function.examples, calibration)


class Lossy:
    """`functions` are what to write. `calibration` has samples by the function's name."""

    def __init__(
        self,
        originals: Sequence[Function],
        target: Target,
        options: Options,
        calibration: Mapping[str, Sequence[Arrays]],
        *,
        is_measured: bool,
    ) -> None:
        if options.has_integer_ends and any(f.signature.gradient for f in originals):
            raise UsageError("A file with integer inputs and outputs has no gradient.")
        assert target.backend
        sources = [_source(f, options, calibration.get(f.name)) for f in originals]
        results, outcome = narrow(sources, options, target.backend, tells_losses=is_measured)
        self._originals, self._options, self._outcome = originals, options, outcome
        self._ends: dict[str, dict[str, End]] = {}
        self.functions: list[Function] = []
        for function, result in zip(originals, results):
            ports = (*function.signature.inputs, *function.signature.outputs)
            ends = self._ends[function.name] = {p.name: e for p, e in zip(ports, result.ends)}
            changes: dict[str, Any] = {
                "imported": result.meaning,
                "signature": _signature(function.signature, ends),
                "call": functools.partial(_evaluated, result.meaning),
                "examples": tuple(map(End.encode, result.ends, function.examples)),
                "jaxpr": None,
            }
            fields = {name: getattr(function, name) for name in Function.__dataclass_fields__}
            self.functions.append(NarrowedFunction(**fields | changes, narrowed=result.graph))

    @property
    def worst_layers(self) -> dict[str, float]:
        ranked = sorted(self._outcome.losses.items(), key=lambda entry: -entry[1])
        return dict(ranked)

    @property
    def notes(self) -> list[str]:
        return _notes(self._outcome, self._options)

    def measure(self, checker: Checker) -> Loss:
        """Raises `MismatchError` for a file that is wrong, or that loses more than `max_error`."""
        loss = Loss()
        differing: list[np.ndarray] = []
        pairs = (
            pair
            for functions in zip(self._originals, self.functions)
            for pair in zip(*map(to_check, functions))
        )
        for original, function in pairs:
            cases = list(cases_of(original))
            replace(checker, target=_InJax()).check(original, cases)
            ends, run = self._ends[function.name], Runner(function.imported)
            for n, (where, inputs, expected) in enumerate(cases):
                inputs = [ends[p.name].encode(x) for p, x in zip(function.signature.inputs, inputs)]
                meant = run(*inputs)
                for part in checker.parts(function):
                    results = zip(part.run(function, inputs), meant, expected, strict=True)
                    for place, (port, ys) in enumerate(zip(function.signature.outputs, results)):
                        actual, simulated = map(ends[port.name].decode, ys[:2])
                        self._verify(function, place, where, actual, simulated, ys[2])
                        if n == 0:
                            _add(loss, differing, port.name, actual, ys[2])
        if any(map(len, differing)):
            loss.differing = float(np.concatenate(differing).mean())
        self._limit(loss)
        return loss

    def _verify(
        self, function: Function, place: int, where: str, actual: Any, meant: Any, expected: Any
    ) -> None:
        """Kernels round in ways of their own, so a file may stray from the graph that it was
        written from, but by little more than that graph strays from JAX."""
        name, graph = function.signature.outputs[place].name, function.imported
        if actual.shape != meant.shape or actual.dtype != meant.dtype:
            raise MismatchError(
                f"The file is wrong in {name} {where}: {compare(actual, meant)[1]}."
            )
        is_chaotic = any(map(_is_decisive, Graph(graph.inputs, [graph.outputs[place]]).nodes))
        if is_chaotic or not is_float(expected.dtype) or not actual.size:
            return
        rounding = default_tolerance(F16) if self._options.precision == "float16" else 0
        layers = float(np.linalg.norm([*self._outcome.losses.values()]))
        noise = relative_error(meant, expected) + layers + rounding + tolerance_of(graph)
        # A few values say little of their noise, and an offset's rounding dwarfs a small spread.
        offset = np.abs(meant[np.isfinite(meant)].astype(F64)).mean() if meant.size else 0
        spread = meant[np.isfinite(meant)].astype(F64).std() or offset or 1
        allowed = 4 * noise * (1 + 32 / actual.size) * max(1, offset / spread)
        if (error := relative_error(actual, meant)) > allowed:
            raise MismatchError(
                f"The file is wrong in {name} {where}: its error is {error:.2g} of the output's"
                f" spread, and rounding explains {allowed:.2g} at most.\n"
                + (
                    "  A value may have left the range of float16."
                    if rounding
                    else "  Please report it."
                )
            )

    def _limit(self, loss: Loss) -> None:
        limit = self._options.max_error
        name, worst = max(loss.by_output.items(), key=lambda entry: entry[1], default=("", 0))
        if limit is None or worst <= limit:
            return
        layers = ", ".join(map(repr, [*self.worst_layers][:LAYERS_NAMED]))
        remedy = f"\n  These layers lose most: keep_float=[{layers}]" if layers else ""
        raise MismatchError(
            f"The error in {name} is {worst:.3g}, above max_error={limit:g}, so the file was not"
            f" kept.{remedy}"
        )


def _evaluated(graph: Graph, *arrays: Any) -> list[Any]:
    return evaluate(graph, arrays)


def _add(loss: Loss, differing: list, name: str, actual: np.ndarray, expected: np.ndarray) -> None:
    if is_float(expected.dtype):
        error = relative_error(actual, expected)
        largest = compare(actual.astype(F64), expected.astype(F64))[0] if error < np.inf else error
        loss.largest = max(largest, loss.largest or 0)
        loss.relative = max(error, loss.relative or 0)
    else:
        differing.append((actual != expected).ravel())
        error = float(differing[-1].mean()) if actual.size else 0
    loss.by_output[name] = max(error, loss.by_output.get(name, 0))


def _counted(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name} ×{count}" for name, count in counts)


def _notes(outcome: Outcome, options: Options) -> list[str]:
    notes = [f"Kept in float: {', '.join(sorted(outcome.kept))}."] * bool(outcome.kept)
    if not options.quantize:
        return notes
    if outcome.left_in_float is not None:
        ends = options.io_dtype if options.has_integer_ends else "float"
        left = _counted(outcome.left_in_float.most_common())
        summary = f"Weights and activations are int8, between {ends} inputs and outputs."
        return [summary + f" Left in float: {left}." * bool(left), *notes]
    if not outcome.stored:
        return [
            f"Nothing was quantised to {options.quantize}: no large float weights are left.",
            *notes,
        ]
    kinds = (
        next(iter(outcome.stored))
        if len(outcome.stored) == 1
        else _counted(outcome.stored.most_common())
    )
    unused = " Activations have no fixed ranges: no product here gains from them."
    return [f"Weights are stored as {kinds}." + unused * options.is_calibrated, *notes]
