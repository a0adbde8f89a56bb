"""The C target."""

import collections
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from outjax.codegen import Generator, generate_loops, kernels
from outjax.codegen import machine as machines
from outjax.codegen.kernels import Plan
from outjax.codegen.loops.cost import cost_of
from outjax.codegen.loops.ir import Program
from outjax.codegen.loops.memory import ALIGNMENT, aligned, may_share
from outjax.errors import UsageError
from outjax.files.signature import MAIN, write_metadata
from outjax.ir import Dim, sizes
from outjax.system.isolation import isolated
from outjax.system.progress import progress
from outjax.targets.c import runner
from outjax.targets.c.header import AUTHOR, Entry, size_code, write_header
from outjax.targets.c.names import function_name
from outjax.targets.c.state import InitialState
from outjax.targets.c.weights import store_weights
from outjax.targets.c.writer import Variant, write_source
from outjax.targets.protocol import Function, Target, Written

# What a file holds code for, best first. The last of each is plain C99.
_MACHINES = {
    "generic": (machines.AVX512, machines.AVX2, machines.NEON, machines.SSE2, machines.SCALAR),
    "x86-64": (machines.AVX512, machines.AVX2, machines.SSE2, machines.SCALAR),
    "aarch64": (machines.NEON, machines.SCALAR),
    "scalar": (machines.SCALAR,),
    "cortex-m": (machines.CORTEX_M,),
}
_ALIASES = {"amd64": "x86-64", "x64": "x86-64", "arm64": "aarch64"}
_HAS_VECTORS = "(defined(__clang__) || __GNUC__ >= 9) && !defined(OUTJAX_PORTABLE)"
_CONDITIONS = {
    machines.AVX512: "defined(__AVX512F__) && defined(__AVX512DQ__)",
    machines.AVX2: "defined(__AVX2__)",
    machines.NEON: "defined(__aarch64__)",
    machines.SSE2: "defined(__SSE2__) && defined(__x86_64__)",
}
_CODE_BYTES = {True: 7, False: 10}  # for an instruction, by whether it is tuned for size
_LEAST_WIDE_WORK = 1 << 12  # of some kernel, for AVX-512 to be worth its own copy of the code


class CTarget(Target):
    """`machine` says what to tune for. The file is right on any machine."""

    holds_several_functions = True

    def __init__(self, machine: str = "generic") -> None:
        name = str(machine).strip().lower().replace("_", "-")
        name = "cortex-m" if name.startswith("cortex-m") else _ALIASES.get(name, name)
        if name not in _MACHINES:
            raise UsageError(f"machine={machine!r} is not one of: {', '.join(_MACHINES)}.")
        self._machines = _MACHINES[name]
        self.backend = Generator(self._machines[0]).backend

    def check_neighbours(self, path: Path) -> None:
        header = path.with_suffix(".h")
        if header.is_file() and AUTHOR.encode() not in header.read_bytes():
            raise UsageError(
                f"{header} is not a header that outjax wrote, so it is left alone.\n"
                "  Choose another name."
            )

    def write(self, functions: Sequence[Function], path: Path) -> Written:
        name = function_name(path.stem)
        generator, graphs = Generator(self._machines[0]), [f.graph for f in functions]
        with progress("Generating code", None):
            plans = [
                generator.plan_function(f.graph, graphs, f.signature.constraints) for f in functions
            ]
            variants = self._variants(plans)
        entries: list[Entry] = []
        for n, (function, plan) in enumerate(zip(functions, plans)):
            own = name if function.name == MAIN else f"{name.rstrip('_')}_{function.name}"
            programs = [variant.programs[n] for variant in variants]
            sharing = set.intersection(*map(may_share, programs))
            own = function_name(own, [entry.name for entry in entries])
            entries.append(Entry(own, function, plan.sizes, _scratch_bytes(programs), sharing))
        used = (
            x for variant in variants for program in variant.programs for x in program.weights()
        )
        state = InitialState(name, entries)
        weights = store_weights(
            [*dict.fromkeys(used), *filter(lambda x: x.size, state.buffers)], name, path.parent
        )
        steps = [step for plan in plans for step in kernels.walk(plan.steps)]
        counts = collections.Counter(type(step).__name__ for step in steps)
        details = {
            **json.loads(write_metadata({f.name: f.signature for f in functions})),
            "entries": {entry.function.name: _details(entry) for entry in entries},
            "failures": [problem.cause for problem in generator.failures],
            "kernels": counts,
            "weights": {f"weight{n}": x.nbytes for n, x in enumerate(weights.addresses)},
        }
        code = size_code(generator.failures)
        source = write_source(
            entries,
            variants,
            weights.addresses,
            data=weights.source,
            size_code=code,
            more=state.definition(weights.addresses),
            metadata=details,
        )
        path.write_text(source, encoding="utf-8")
        beside = f", in the folder that holds {weights.file}" if weights.file else ""
        building = f"Build with `cc -O2 -march=native -c {path.name}`{beside}, and link with -lm."
        header = write_header(name, entries, generator.failures, building, state.declaration())
        path.with_suffix(".h").write_text(header, encoding="utf-8")
        scratch = max(sizes.compute(x.scratch_bytes, x.function.example_sizes()) for x in entries)
        at_sizes = " at the examples' sizes" * any(entry.sizes for entry in entries)
        instructions = sum(cost_of(program).instructions for program in variants[0].programs)
        code_bytes = instructions * _CODE_BYTES[variants[0].machine.for_size]
        notes = [
            f"Code about {round(code_bytes, -2)} bytes,"
            f" weights {weights.nbytes} bytes, scratch {scratch} bytes{at_sizes}."
        ]
        notes += [f"The weights are in {weights.file}; build in that folder."] * bool(weights.file)
        return Written(counts, notes)

    def _variants(self, plans: Sequence[Plan]) -> list[Variant]:
        steps = [
            x for plan in plans for x in kernels.walk(plan.steps) if isinstance(x, kernels.Kernel)
        ]
        conditions = {machine: _CONDITIONS.get(machine, "") for machine in self._machines}
        if max(map(kernels.work, steps), default=0) < _LEAST_WIDE_WORK:
            conditions.pop(machines.AVX512, None)
        # Only the tiles of large products tell these two apart.
        if machines.NEON in conditions and not any(isinstance(x, kernels.Product) for x in steps):
            other = conditions.pop(machines.SSE2, None)
            conditions[machines.NEON] += f" || ({other})" * bool(other)
        return [
            Variant(
                f"{_HAS_VECTORS} && ({condition})",
                machine,
                [generate_loops(x, machine) for x in plans],
            )
            for machine, condition in conditions.items()
        ]

    def run(self, path: Path, function: Function, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        runner.find_compiler()
        return isolated(runner.run, path, function.name, inputs)


def _scratch_bytes(programs: Sequence[Program]) -> Dim:
    """Enough for every variant, and what `aligned_alloc` takes."""
    needs = list(
        dict.fromkeys(aligned(x.scratch_bytes if x.scratch_bytes != 0 else 1) for x in programs)
    )
    if sizes.is_static(needs):
        return max(needs)
    # Printed, since JAX takes time exponential in their terms to compare them.
    return functools.reduce("max({}, {})".format, needs, str(ALIGNMENT))


def _details(entry: Entry) -> dict[str, Any]:
    """How to work the sizes and the outputs' shapes out from the inputs' shapes."""
    graph = entry.function.imported
    variables = sizes.bind(
        [x.shape for x in graph.inputs], functools.partial(sizes.tree, "axis"), sizes.tree
    )
    return {
        "name": entry.name,
        "sizes": [variables[name] for name in entry.sizes],
        "shapes": [
            [sizes.compute(n, variables, sizes.tree) for n in y.shape] for y in graph.outputs
        ],
    }
