"""Saving a program that was loaded from a file, and holding it to that file in its own runtime."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from outjax import ops
from outjax.errors import MismatchError, RunError
from outjax.exporting.check import Checker, resized
from outjax.exporting.program import Program, check_destination
from outjax.exporting.report import Report
from outjax.files.description import leaves_of
from outjax.files.signature import Signature
from outjax.files.storage import staged
from outjax.frontend.shapes import other_sizes, smallest_sizes
from outjax.ir import Builder, Node, Rewrites, rewrite, sizes
from outjax.ir.types import F32, F64, is_float
from outjax.loading.quantised import KERNELS
from outjax.passes.weights import Quantized
from outjax.system.isolation import isolated
from outjax.system.progress import progress
from outjax.targets.originals import run_original
from outjax.targets.protocol import Function, Target
from outjax.targets.reference import Arrays, compiled
from outjax.targets.registry import READABLE, choose_format
from outjax.targets.tolerance import compare, jittered, largest_scale, tolerance_of

# Each runtime may be a whole tolerance from the true result, and networks are deep.
_BETWEEN_RUNTIMES = 10
# Runtimes round quantised activations in different places. This is an RMS, over the spread.
_QUANTISED_ERROR = 0.05
# Tokens cannot be nudged to show how far roundings add up, which in a transformer is far.
_ERROR_ON_TOKENS = 0.2
_NUDGES = 3
_LOSSY_OPTIONS = {"precision", "quantize", "calibration", "io_dtype", "max_error"}


@dataclass(frozen=True)
class Original:
    """One function of the file that is being converted."""

    path: Path
    format: str
    name: str
    signature: Signature
    shapes: Sequence[Sequence[int | str]]  # of its inputs, in the new file's free sizes
    candidates: Sequence[Arrays]  # examples, of which the first that it runs on serves
    is_quantised: bool
    draws: bool  # from a key that the original lacks

    @property
    def title(self) -> str:
        return f"{self.path.name} in {READABLE[self.format].runtime}"

    def run(self, cases: Sequence[Arrays]) -> list[Arrays | RunError]:
        ports = self.signature.inputs
        named = [{p.name: x.astype(p.dtype) for p, x in zip(ports, case)} for case in cases]
        outputs = [port.name for port in self.signature.outputs]
        with progress(f"Running {self.title}", None):
            try:
                return list(
                    isolated(run_original, self.path, self.format, self.name, named, outputs)
                )
            except RunError as error:
                return [error] * len(cases)


def target_for(path: Path, options: Mapping[str, Any]) -> Target:
    format = choose_format(path, options.get("format"))
    return format.make_target({k: v for k, v in options.items() if k in format.options})


def with_integer_products(program: Program) -> Program:
    """Dense layers whose weights arrived quantised multiply in integers, as the original's did."""

    def rule(b: Builder, node: Node) -> Node | None:
        weights = Quantized.of(node.inputs[1]) if node.op is ops.linear else None
        if weights is None or node.dtype != F32:
            return None
        x, _, bias = node.inputs
        return b(ops.quantized_linear, x, *weights.operands(b), bias, bits=weights.bits)

    functions = program._functions
    return Program([replace(f, imported=rewrite(f.graph, Rewrites(), rule)) for f in functions])


def is_compared(options: Mapping[str, Any]) -> bool:
    """A file that is meant to lose precision is measured against the loaded function instead."""
    return options["check"] and options.keys().isdisjoint(_LOSSY_OPTIONS)


def save_conversion(
    program: Program, originals: Sequence[Original], path: Path, **options: Any
) -> Report:
    """`program.save`, with a check against the originals where they can be compared."""
    is_comparable = not any(x.signature.state or x.draws for x in originals)
    if not is_compared(options) or not is_comparable:
        return program.save(path, **options)
    target = target_for(path, options)
    check_destination(path, target)
    with staged(path.resolve()) as draft:
        options["check"] = False
        report = program.save(draft, **options)
        checker = Checker(target, draft, options.get("rtol"), options.get("atol"))
        errors, notes, reference = [], [], "the original"
        for function, original in zip(program._functions, originals, strict=True):
            try:
                errors.append(_Comparison(checker, function, original).largest_error())
            except _DoesNotRun as why:
                errors.append(checker.check(function))
                notes.append(f"{original.title} did not run on the examples: {why}")
                reference = report.reference
    notes = [*report.notes, *notes]
    return replace(report, path=path, error=max(errors), reference=reference, notes=notes)


def keeping_state(program: Program, signatures: Sequence[Signature], is_internal: bool) -> Program:
    """A loaded function's state is plain ports, and the new file is to know it for state."""
    return Program(
        [
            replace(
                f, signature=replace(f.signature, state=own.state), state_is_internal=is_internal
            )
            if own.state and f.signature.inputs == own.inputs
            else f
            for f, own in zip(program._functions, signatures, strict=True)
        ]
    )


class _DoesNotRun(Exception):
    pass


@dataclass(frozen=True)
class _Comparison:
    checker: Checker
    function: Function
    original: Original

    def largest_error(self) -> float:
        """Or a `MismatchError`."""
        for examples in self.original.candidates:
            cases = dict(self._cases(examples))
            results = self.original.run(list(cases.values()))
            if not isinstance(results[0], RunError):
                ran = (x for x in zip(cases, cases.values(), results) if isinstance(x[2], list))
                return max(itertools.starmap(self._error, ran))
        raise _DoesNotRun(results[0])

    def _cases(self, examples: Arrays) -> Iterator[tuple[str, Arrays]]:
        """On the examples and, with free sizes, at others and at the least."""
        yield "on the examples", examples
        own, constraints = self.function.example_sizes(), self.function.signature.constraints
        for search in (other_sizes, smallest_sizes) if own else ():
            for point in itertools.islice(search(own, constraints), 1):
                shapes = [tuple(sizes.compute(n, point) for n in s) for s in self.original.shapes]
                where = ", ".join(f"{name} = {n}" for name, n in point.items())
                if point != own:
                    yield f"at {where}", list(map(resized, examples, shapes))

    def _error(self, where: str, inputs: Arrays, expected: Arrays) -> float:
        ports, largest = self.function.signature, 0.0
        places = zip(inputs, leaves_of(ports.input_tree), strict=True)
        own = [x.astype(ports.inputs[place].dtype) for x, place in places if place >= 0]
        noise = functools.cache(lambda: self._noise(inputs, own, expected))
        is_default = (self.checker.rtol, self.checker.atol) == (None, None)
        for n, got in enumerate(self.checker.run(self.function, own)):
            wanted = expected[n].astype(got.dtype)
            error, problem = self._compare(got, wanted)
            if problem and is_default and error < np.inf:
                problem = problem if _rms(got, wanted) > self._allowed(wanted, noise()[n]) else None
            if problem:
                raise MismatchError(
                    f"The new file differs from {self.original.title} in {ports.outputs[n].name}"
                    f" {where}: {problem.replace('and JAX', 'and the original')}.\n"
                    "  If made-up inputs do not suit the model, give .npy examples. If this is only"
                    " rounding, pass --rtol and --atol. Otherwise please report it."
                )
            largest = max(largest, error)
        return largest

    def _compare(self, got: np.ndarray, wanted: np.ndarray) -> tuple[float, str | None]:
        rtol = self.checker.rtol
        if rtol is None:
            rtol = min(_BETWEEN_RUNTIMES * tolerance_of(self.function.imported), 0.02)
        return compare(got, wanted, rtol, self.checker.atol)

    def _allowed(self, wanted: np.ndarray, noise: float) -> float:
        """An RMS error."""
        finite = wanted[np.isfinite(wanted)].astype(F64)
        spread = float(finite.std()) if finite.size > 1 else largest_scale(finite)
        if not self.original.is_quantised:
            return min(4 * noise, _QUANTISED_ERROR * spread)
        one_step = float(
            not is_float(wanted.dtype) and wanted.dtype.itemsize <= 2 and wanted.dtype != bool
        )
        ports = self.original.signature.inputs
        has_tokens = any(port.dtype in ("int32", "int64") and port.shape for port in ports)
        share = _ERROR_ON_TOKENS if has_tokens and not KERNELS.get() else _QUANTISED_ERROR
        return max(share * spread, 3 * noise, one_step)

    def _noise(self, inputs: Arrays, own: Arrays, expected: Arrays) -> list[float]:
        """How far rounding alone moves each result."""
        others: Sequence[Arrays]
        if self.original.is_quantised:
            random = np.random.default_rng(0)
            cases = [[_nudged(x, random) for x in inputs] for _ in range(_NUDGES)]
            others = [expected, *(x for x in self.original.run(cases) if isinstance(x, list))]
        else:
            run = compiled(jittered(self.function.graph), [np.zeros((), np.int32), *own])
            expected, *others = (run(np.int32(seed), *own) for seed in range(_NUDGES + 1))
        return [max(_rms(other[n], y) for other in others) for n, y in enumerate(expected)]


def _nudged(x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """By about one step of eight bits."""
    if is_float(x.dtype):
        return np.asarray(x * (1 + random.standard_normal(x.shape) / 256)).astype(x.dtype)
    is_quantised = x.dtype.kind in "iu" and x.dtype.itemsize == 1
    return np.asarray(x ^ random.integers(0, 2, x.shape, x.dtype)) if is_quantised else x


def _rms(got: np.ndarray, wanted: np.ndarray) -> float:
    """Infinite if NaN or infinity stands in only one of them."""
    got, wanted = got.astype(F64), wanted.astype(F64)
    with np.errstate(all="ignore"):
        same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        errors = np.nan_to_num(np.where(same, 0, got - wanted), nan=np.inf, posinf=np.inf)
        return float(np.sqrt(np.mean(errors**2)))
