"""The header, which is the file's manual."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outjax.codegen.loops.memory import ALIGNMENT
from outjax.codegen.render.c_vectors import scalar_type
from outjax.errors import Problem
from outjax.files.signature import Port
from outjax.ir import Dim
from outjax.ir.sizes import substitute
from outjax.targets.c.names import comment, identifier
from outjax.targets.protocol import Function

AUTHOR = "Written by outjax."
LARGEST_SIZE = 2**31 - 1
_KINDS = {
    "key": "; a PRNG key's two words on the last axis",
    "complex": "; real and imaginary parts on the last axis",
}


def c_type(port: Port) -> str:
    return "bool" if port.dtype == "bool" else scalar_type(np.dtype(port.dtype))


@dataclass
class Entry:
    """One function of the file, as its caller sees it."""

    name: str
    function: Function
    sizes: Sequence[str]
    scratch_bytes: Dim
    may_share: set[tuple[int, int]]

    def __post_init__(self) -> None:
        signature, self.parameters = self.function.signature, list[str]()
        self.ports = (*signature.inputs, *signature.outputs)
        sizes: list[str] = []
        for size in self.sizes:
            sizes.append(identifier(size, ["scratch", self.name, *sizes]))
        for port in self.ports:
            self.parameters.append(
                identifier(port.name, ["scratch", self.name, *sizes, *self.parameters])
            )
        self.parameters += sizes

    def prototype(self, names: Sequence[str]) -> str:
        inputs = len(self.function.signature.inputs)
        types = [f"{'const ' * (n < inputs)}{c_type(port)} *" for n, port in enumerate(self.ports)]
        typed = map("".join, zip([*types, *["int64_t "] * len(self.sizes)], names))
        return f"int {self.name}({', '.join([*typed, 'void *scratch'])})"

    def scratch_prototype(self, names: Sequence[str]) -> str:
        sizes = ", ".join(f"int64_t {name}" for name in names[len(self.ports) :])
        return f"size_t {self.name}_scratch_bytes({sizes or 'void'})"


def _ports(entry: Entry) -> list[str]:
    inputs, width = len(entry.function.signature.inputs), max(map(len, entry.parameters))
    lines = []
    for n, (name, port) in enumerate(zip(entry.parameters, entry.ports)):
        note = _KINDS.get(port.kind, "") + "; as its bits" * (port.dtype in ("float16", "bfloat16"))
        partners = [
            entry.parameters[m] for output, m in sorted(entry.may_share) if output == n - inputs
        ]
        note += f"; may share the memory of {' or '.join(partners[:4])}" * bool(partners)
        shape = f"{port.dtype}[{', '.join(map(str, port.shape))}]"
        lines.append(f"  {'in ' if n < inputs else 'out'}  {name:{width}}  {shape}{note}")
    free = entry.parameters[len(entry.ports) :]
    return [*lines, *(f"  size {name:{width}}  from 1 to {LARGEST_SIZE}" for name in free)]


def _example(entry: Entry) -> list[str]:
    function, sizes = entry.function, entry.function.example_sizes()
    nodes = (*function.imported.inputs, *function.imported.outputs)
    values = [str(sizes.get(name, 1)) for name in entry.sizes]
    arrays = [
        f"static {c_type(port)} {name}[{max(1, math.prod(substitute(node.shape, sizes)))}];"
        for name, port, node in zip(entry.parameters, entry.ports, nodes)
    ]
    needed = f"{entry.name}_scratch_bytes({', '.join(values)})"
    arguments = ", ".join([*entry.parameters[: len(entry.ports)], *values, "scratch"])
    return [
        *arrays,
        f"void *scratch = aligned_alloc({ALIGNMENT}, {needed});",
        f"int code = {entry.name}({arguments});",
    ]


def _constants(entry: Entry) -> list[str]:
    prefix, lines = entry.name.upper().rstrip("_"), []
    if not entry.sizes:
        lines.append(f"#define {prefix}_SCRATCH_BYTES {entry.scratch_bytes}")
    taken: list[str] = []
    for name, port in zip(entry.parameters, entry.ports):
        if all(isinstance(length, int) for length in port.shape):
            taken.append(identifier(f"{name.lower().strip('_')}_count", taken))
            lines.append(f"#define {prefix}_{taken[-1].upper()} {math.prod(map(int, port.shape))}")
    return lines


def _entry(entry: Entry) -> list[str]:
    manual = [
        entry.function.description or f"{entry.function.title or entry.function.name}, from JAX.",
        "",
        *_ports(entry),
        "",
        "For example:",
        *(f"  {line}" for line in _example(entry)),
    ]
    return [
        *_constants(entry),
        comment("\n".join(manual)),
        f"{entry.prototype(entry.parameters)};",
        f"{entry.scratch_prototype(entry.parameters)};",
        "",
    ]


def size_code(failures: Sequence[Problem]) -> int:
    return len(failures) + 1


def _codes(prefix: str, failures: Sequence[Problem], has_sizes: bool) -> list[str]:
    lines = [f"#define {prefix}_OK 0"]
    for code, problem in enumerate(failures, 1):
        where = f" ({problem.source})" if problem.source else ""
        lines += [comment(problem.cause + where), f"#define {prefix}_ERROR_{code} {code}"]
    if has_sizes:
        lines += [comment(f"A size is below 1 or above {LARGEST_SIZE}.")]
        lines += [f"#define {prefix}_ERROR_SIZE {size_code(failures)}"]
    return lines


def write_header(
    name: str,
    entries: Sequence[Entry],
    failures: Sequence[Problem],
    building: str,
    more: Sequence[str],
) -> str:
    prefix = name.upper().rstrip("_")
    introduction = (
        f"{AUTHOR} {building}\n\n"
        "Arrays are row-major, with their type's alignment, and a scalar is a pointer too. Outputs"
        " overlap nothing, except where one is said to share an input's memory. Scratch is aligned"
        f" to {ALIGNMENT} bytes and may hold anything. There is no allocation and no global state,"
        " so calls with their own scratch can run at once. The result is 0, or one of the codes"
        " below, after which the outputs mean nothing."
    )
    lines = [
        comment(introduction),
        *(f"#ifndef OUTJAX_{name}_H", f"#define OUTJAX_{name}_H", ""),
        *("#include <stdbool.h>", "#include <stddef.h>", "#include <stdint.h>", ""),
        *("#ifdef __cplusplus", 'extern "C" {', "#endif", ""),
        *_codes(prefix, failures, any(entry.sizes for entry in entries)),
        "",
        *(line for entry in entries for line in _entry(entry)),
        *more,
        *("#ifdef __cplusplus", "}", "#endif", "", "#endif", ""),
    ]
    return "\n".join(lines)
