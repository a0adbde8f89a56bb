"""Running one case on one target."""

import faulthandler
import signal
import tempfile
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import outjax
from conformance.cases import Arrays, Case, difference, leaves
from outjax.errors import RunError, UnsupportedOpError
from outjax.formats import make_target
from outjax.isolation import isolated

TARGETS = ("onnx", "tflite", "savedmodel", "jit")
_GRACE_SECONDS = 10


class Verdict(NamedTuple):
    """ "failed" covers an unexpected error, a file that does not load, a crash and a hang."""

    outcome: str  # "passed", "refused", "wrong", "failed", or "skipped" when JAX itself fails
    detail: str = ""

    @property
    def is_fault(self) -> bool:
        return self.outcome in ("wrong", "failed")


def _as_port(x: np.ndarray) -> np.ndarray:
    return np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x


def _from_port(x: np.ndarray, kind: str) -> np.ndarray:
    return np.ascontiguousarray(x).view(f"c{2 * x.itemsize}")[..., 0] if kind == "complex" else x


def _run_natively(case: Case) -> Arrays:
    """`outjax.jit` falls back on JAX, which would pass whatever the case."""
    fast = outjax.jit(case.function)
    route, reason = fast.explain(*case.arguments)
    if route != "native":
        raise (RunError if reason.startswith("outjax failed") else UnsupportedOpError)(reason)
    return leaves(fast(*case.arguments))


def run_on(target: str, case: Case) -> Arrays:
    """The case's results from a file written without a check, or from `outjax.jit`."""
    if target == "jit":
        return _run_natively(case)
    program = outjax.trace(case.function, case.arguments)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"case.{target}")
        program.save(path, format=target, check=False)
        [function] = program._functions
        inputs = [_as_port(x) for x in leaves(case.arguments)]
        results = make_target(target, {}).run(path, function, inputs)
    return [_from_port(x, port.kind) for x, port in zip(results, function.signature.outputs)]


def judge(target: str, case: Case) -> Verdict:
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = leaves(jax.jit(case.function)(*case.arguments))
        except Exception as error:
            return Verdict("skipped", _summary(error))
        try:
            actual = run_on(target, case)
        except UnsupportedOpError as error:
            return Verdict("refused", _summary(error))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(frame.filename).name}:{frame.lineno}"
            return Verdict("failed", f"{type(error).__name__} at {where}: {_summary(error)}")
        problem = difference(case, actual, expected)
    return Verdict("wrong", problem) if problem else Verdict("passed")


def _summary(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def judge_apart(target: str, make: Callable[[Any], Case], key: Any, seconds: int) -> Verdict:
    """Judge `make(key)` in another process, which may crash or hang."""
    try:
        return isolated(_judge_in_time, target, make, key, seconds)
    except RunError as error:
        return Verdict("failed", _summary(error))


def _judge_in_time(target: str, make: Callable[[Any], Case], key: Any, seconds: int) -> Verdict:
    def give_up(*_: Any) -> None:
        raise TimeoutError(f"no result after {seconds} seconds")

    # The alarm ends a runtime's process tidily. Code that spins in this one never sees it.
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True)
    try:
        return judge(target, make(key))
    finally:
        signal.alarm(0)
        faulthandler.cancel_dump_traceback_later()
