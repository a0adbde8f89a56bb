"""JAX's own answers, which every file is held to."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from outjax.frontend import compat, import_jaxpr
from outjax.frontend.mistakes import explained
from outjax.ir import evaluate
from outjax.system.progress import progress

Arrays = Sequence[np.ndarray]


def _is_on_accelerator(x: Any) -> bool:
    """Such an argument would take the call there, where products are rounded to TF32."""
    return isinstance(x, jax.Array) and any(device.platform != "cpu" for device in x.devices())


def compiled(call: Any, inputs: Arrays) -> Callable[..., list[np.ndarray]]:
    """`jax.jit(call)`, with the weights as arguments so that XLA does not copy them."""
    cpu = jax.devices("cpu")[0]
    with explained(), jax.default_device(cpu):
        traced = jax.make_jaxpr(call)(*inputs)
    if not all(map(compat.runs_on_the_cpu, compat.equations(traced))):
        # Such as a kernel for a GPU, or a mesh of devices that are not here.
        graph = import_jaxpr(traced)
        call = lambda *arrays: evaluate(graph, arrays)  # noqa: E731
        traced = jax.make_jaxpr(call)(*inputs)
    run = jax.jit(call)
    if sum(getattr(const, "nbytes", 0) for const in traced.consts) >= 1 << 24:
        lifted = jax.jit(functools.partial(jax.core.eval_jaxpr, traced.jaxpr))
        consts = [jax.device_get(x) if _is_on_accelerator(x) else x for x in traced.consts]
        run = functools.partial(lifted, consts)  # type: ignore[assignment]

    def results(*arrays: Any) -> list[np.ndarray]:
        waiting = progress("Waiting for JAX to compile and run the function", None)
        with waiting, explained(), jax.default_device(cpu):
            return [np.asarray(result) for result in run(*arrays)]

    return results


def run_in_jax(call: Any, inputs: Arrays) -> list[np.ndarray]:
    return compiled(call, inputs)(*inputs)
