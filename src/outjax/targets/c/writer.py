"""The source file. It holds the functions for each kind of processor; the compiler picks one."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from outjax.codegen.loops.builder import Builder
from outjax.codegen.loops.ir import Block, Buffer, Function, Program
from outjax.codegen.loops.memory import ALIGNMENT
from outjax.codegen.machine import SCALAR, Machine
from outjax.codegen.render import c
from outjax.codegen.render.c_vectors import Definitions, scalar_type
from outjax.targets.c.header import AUTHOR, LARGEST_SIZE, Entry
from outjax.targets.c.runner import METADATA_MARK


class Variant(NamedTuple):
    condition: str  # of the preprocessor
    machine: Machine
    programs: Sequence[Program]  # one for each entry


def _variant(variant: Variant, weights: Mapping[Buffer, str]) -> list[str]:
    definitions = Definitions()
    sources = (
        c.Source(x, f"outjax{n}_", weights, definitions) for n, x in enumerate(variant.programs)
    )
    functions = [line for source in sources for line in source.lines()]
    return [*definitions.lines(), *functions]


def _scratch_bytes(entry: Entry, definitions: Definitions) -> list[str]:
    b = Builder(SCALAR)
    total = b.value(b.size(entry.scratch_bytes))
    function = Function("", Block(b.scope.statements))
    writer = c.Writer(
        c.Source(Program(function, (), (), entry.sizes, SCALAR.index), "", {}, definitions),
        function,
    )
    writer.block(function.body)
    return [*writer.lines, f"    return (size_t){writer.name(total)};"]


def _entry(
    entry: Entry, number: int, index: np.dtype, code: int, definitions: Definitions
) -> list[str]:
    arrays = [f"a{n}" for n in range(len(entry.ports))]
    sizes = [f"size{n}" for n in range(len(entry.sizes))]
    outside = " || ".join(f"{size} < 1 || {size} > {LARGEST_SIZE}" for size in sizes)
    arguments = [*arrays, *(f"({scalar_type(index)}){size}" for size in sizes), "(char *)scratch"]
    return [
        *("", entry.scratch_prototype([*arrays, *sizes]), "{"),
        *[f"    if ({outside}) return 0;"] * bool(sizes),
        *(*_scratch_bytes(entry, definitions), "}"),
        *("", entry.prototype([*arrays, *sizes]), "{"),
        *[f"    if ({outside}) return {code};"] * bool(sizes),
        *(f"    return outjax{number}_run({', '.join(arguments)});", "}"),
    ]


def write_source(
    entries: Sequence[Entry],
    variants: Sequence[Variant],
    weights: Mapping[Buffer, str],
    *,
    data: str,
    size_code: int,
    more: Sequence[str],
    metadata: dict,
) -> str:
    machine = variants[0].machine
    # As JSON, with nothing in it that could end a comment.
    described = json.dumps(metadata).replace("/", r"\u002f").replace("?", r"\u003f")
    lines = [
        f"/* {AUTHOR} The header beside this file is its manual. */",
        f"{METADATA_MARK}{described} */",
        c.PRELUDE % {"alignment": ALIGNMENT if machine.vector_bytes else 8},
        *[c.THREADS % {"workers": machine.workers}] * (machine.workers > 1),
        *("#ifdef __cplusplus", 'extern "C" {', "#endif", ""),
        data,
    ]
    for n, variant in enumerate(variants):
        choice = "#else" if variant is variants[-1] else f"#{'el' * (n > 0)}if {variant.condition}"
        lines += ["", f"{choice} /* {variant.machine.name} */"] * (len(variants) > 1)
        lines += _variant(variant, weights)
    lines += ["#endif"] * (len(variants) > 1)
    definitions = Definitions("entry_")
    public = [
        line
        for n, x in enumerate(entries)
        for line in _entry(x, n, machine.index, size_code, definitions)
    ]
    return "\n".join(
        [*lines, *definitions.lines(), *public, *more, "", "#ifdef __cplusplus", "}", "#endif", ""]
    )
