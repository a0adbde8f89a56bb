"""Running one case on one target."""

import contextlib
import faulthandler
import functools
import signal
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import outjax
from conformance import hostile
from conformance.cases import Arrays, Case, difference, leaves
from conformance.consumers import CONSUMERS, in_consumer
from conformance.harnesses import harness_case
from conformance.programs import random_case
from conformance.toolchains import TOOLCHAINS, run_with
from outjax.errors import Refusal, RunError, UnsupportedOpError
from outjax.system.isolation import isolated
from outjax.targets.registry import FORMATS
from outjax.targets.web.compiled import ModuleTarget

TARGETS = ("onnx", "tflite", "savedmodel", "c", "web", "jit")
BUILDS = tuple(f"c:{name}" for name in TOOLCHAINS)  # the C target, built in other ways
_GRACE_SECONDS = 10


class Verdict(NamedTuple):
    """ "failed" covers an unexpected error, a file that does not load, a crash and a hang."""

    outcome: str  # "passed", "refused", "wrong", "failed", or "skipped" when JAX itself fails
    detail: str = ""

    @property
    def is_fault(self) -> bool:
        return self.outcome in ("wrong", "failed")


Judge = Callable[[str, Any], Verdict]


def _as_port(x: np.ndarray) -> np.ndarray:
    return np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x


def _from_port(x: np.ndarray, kind: str) -> np.ndarray:
    return np.ascontiguousarray(x).view(f"c{2 * x.itemsize}")[..., 0] if kind == "complex" else x


def _through_ports(function: Any, run: Callable[[Arrays], Arrays], arguments: Any) -> Arrays:
    results = run([_as_port(x) for x in leaves(arguments)])
    return [_from_port(x, port.kind) for x, port in zip(results, function.signature.outputs)]


@contextlib.contextmanager
def exported(target: str, case: Case, shapes: Any = None) -> Iterator[Callable[..., Arrays]]:
    """The case's function as a file written without a check, or under `outjax.jit`."""
    if target == "jit":
        fast = outjax.jit(case.function, native=True)
        yield lambda *arguments: leaves(fast(*arguments))
        return
    program = outjax.trace(case.function, case.arguments, shapes=shapes)
    [function] = program._functions
    if target in CONSUMERS:
        with in_consumer(target, program) as run_there:
            yield lambda *arguments: _through_ports(function, run_there, arguments)
        return
    target, _, toolchain = target.partition(":")
    options = {"machine": TOOLCHAINS[toolchain].machine} if toolchain else {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"case.{target}")
        # A page's module alone, which also takes the dtypes that JavaScript has no array for.
        runner = ModuleTarget() if target == "web" else FORMATS[target].make_target({})
        if target == "web":
            runner.write([function], path)
        else:
            program.save(path, format=target, check=False, **options)

        def run(inputs: Arrays) -> Arrays:
            if toolchain:
                return run_with(toolchain, path, inputs)
            return runner.run(path, function, inputs)

        yield lambda *arguments: _through_ports(function, run, arguments)


def run_on(target: str, case: Case) -> Arrays:
    with exported(target, case) as run:
        return run(*case.arguments)


def _verdict(find_difference: Callable[[], str | None]) -> Verdict:
    try:
        problem = find_difference()
    except Exception as error:
        # An error that outjax only wraps for its user is still a failure.
        cause = error.__cause__ if isinstance(error, UnsupportedOpError) else error
        if cause is None or isinstance(cause, Refusal):
            return Verdict("refused", _summary(error))
        frame = traceback.extract_tb(cause.__traceback__)[-1]
        where = f"{Path(frame.filename).name}:{frame.lineno}"
        return Verdict("failed", f"{type(cause).__name__} at {where}: {_summary(error)}")
    return Verdict("wrong", problem) if problem else Verdict("passed")


def judge(target: str, case: Case) -> Verdict:
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = leaves(jax.jit(case.function)(*case.arguments))
        except Exception as error:
            return Verdict("skipped", _summary(error))
        return _verdict(lambda: difference(case, run_on(target, case), expected))


def judge_harness(target: str, name: str) -> Verdict:
    return judge(target, harness_case(name))


def judge_program(target: str, seed: int) -> Verdict:
    return judge(target, random_case(seed))


def judge_hostile(target: str, seed: int) -> Verdict:
    function = functools.partial(hostile.program, hostile.steps_of(seed))
    example = np.random.default_rng(0).standard_normal((hostile.ROWS[-1], hostile.WIDTH), "f")
    shapes, rows = hostile.SHAPES, hostile.ROWS
    if target in ("gpu", "micro"):
        shapes, rows = None, rows[-1:]  # they take fixed sizes only
    try:
        jax.eval_shape(function, *jax.export.symbolic_args_specs((example,), shapes))
    except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation):
        shapes, rows = None, rows[-1:]  # JAX cannot trace it with a free size

    def find_difference() -> str | None:
        with exported(target, Case(function, (example,)), shapes) as run:
            return hostile.first_difference(seed, rows, run)

    return _verdict(find_difference)


def _summary(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def judge_apart(judge: Judge, target: str, key: Any, seconds: int) -> Verdict:
    """`judge(target, key)` in another process, which may crash or hang."""
    try:
        return isolated(_judge_in_time, judge, target, key, seconds)
    except RunError as error:
        return Verdict("failed", _summary(error))


def _judge_in_time(judge: Judge, target: str, key: Any, seconds: int) -> Verdict:
    def give_up(*_: Any) -> None:
        raise TimeoutError(f"no result after {seconds} seconds")

    # The alarm ends a runtime's process tidily. Code that spins in this one never sees it.
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True)
    try:
        return judge(target, key)
    finally:
        signal.alarm(0)
        faulthandler.cancel_dump_traceback_later()
