"""model.wasm: a folder's functions, compiled into one module."""

import collections
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from outjax.codegen import Generator, generate_loops, kernels
from outjax.codegen.arrays import View
from outjax.codegen.kernels import Plan, Step
from outjax.codegen.loops.cost import GUESSED_TRIPS
from outjax.codegen.machine import WASM
from outjax.codegen.render.wasm import render_wasm
from outjax.errors import OutjaxError, RunError
from outjax.ir import Dim, sizes
from outjax.system.isolation import isolated
from outjax.system.progress import progress
from outjax.targets.protocol import Function, Target, Written
from outjax.targets.web import runner

_MOST_BYTES = 2 * 10**9  # of the file, which a browser holds in one array


class Work(NamedTuple):
    """Scalar operations, with a guess for each loop whose length depends on the inputs' values."""

    operations: Dim
    is_bounded: bool


@dataclass
class Compiled(Written):
    """Also what model.js must know: of the file, and of each function by its name."""

    file: dict[str, int] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    work: dict[str, Work] = field(default_factory=dict)


def free_sizes(function: Function) -> list[str]:
    """In the order in which the module takes them, even if its code needs only some."""
    return sorted(function.example_sizes())


def _has_unknown_trips(step: Step) -> bool:
    return isinstance(step, kernels.Loop) or isinstance(getattr(step, "count", None), View)


def _operations(steps: Sequence[Step]) -> Dim:
    total: Dim = 0
    for step in steps:
        if isinstance(step, kernels.Kernel):
            each = kernels.work(step) / max(1, sizes.estimated_size(step.value.shape))
            total += math.ceil(each) * math.prod(step.value.shape)
        else:
            trips = GUESSED_TRIPS if _has_unknown_trips(step) else getattr(step, "count", 1)
            total += trips * sum(map(_operations, kernels.bodies_of(step).values()))
    return total


def _work(plan: Plan) -> Work:
    is_bounded = not any(map(_has_unknown_trips, kernels.walk(plan.steps)))
    return Work(_operations(plan.steps), is_bounded)


class ModuleTarget(Target):
    holds_several_functions = True

    def __init__(self) -> None:
        self._failures: list[str] = []

    def write(self, functions: Sequence[Function], path: Path) -> Compiled:
        generator, graphs = Generator(WASM), [function.graph for function in functions]
        with progress("Generating code", None):
            plans = {
                f.name: generator.plan_function(f.graph, graphs, f.signature.constraints)
                for f in functions
            }
            for function in functions:
                plans[function.name].sizes = free_sizes(function)
            programs = {name: generate_loops(plan, WASM) for name, plan in plans.items()}
            module = render_wasm(programs)
        if module.data_end > _MOST_BYTES:
            raise OutjaxError("The weights pass 2 GB, which is more than a browser can load.")
        with path.open("wb") as file:
            file.write(module.code)
            file.writelines(module.data_section())
        self._failures = [problem.cause for problem in generator.failures]
        steps = (step for plan in plans.values() for step in kernels.walk(plan.steps))
        return Compiled(
            collections.Counter(type(step).__name__ for step in steps),
            file={
                "bytes": path.stat().st_size,
                "codeBytes": len(module.code),
                "checksum": zlib.adler32(module.code),
                "dataStart": module.data_start,
                "dataBytes": module.data_end - module.data_start,
            },
            failures=self._failures,
            work={name: _work(plan) for name, plan in plans.items()},
        )

    def run(self, path: Path, function: Function, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        graph = function.graph
        variables = sizes.bind(
            [x.shape for x in graph.inputs], lambda n, axis: inputs[n].shape[axis]
        )
        results = [(sizes.substitute(y.shape, variables), y.dtype) for y in graph.outputs]
        free = [variables[name] for name in free_sizes(function)]
        code, outputs = isolated(runner.run, path, function.name, inputs, results, free)
        if code:
            raise RunError(
                self._failures[code - 1] if self._failures else f"it gives the code {code}"
            )
        return outputs
