"""When each buffer is in use, and the plan that packs the scratch ones into one block."""

import bisect
from dataclasses import dataclass

from outjax.codegen.loops.builder import Builder
from outjax.codegen.loops.ir import (
    Block,
    Buffer,
    Call,
    For,
    Program,
    Storage,
    Value,
    While,
    blocks_of,
    buffers_of,
    walk,
)
from outjax.codegen.machine import Machine
from outjax.ir import Dim
from outjax.ir.sizes import is_symbolic

ALIGNMENT = 64


@dataclass
class Lifetime:
    """In statements run, counting each loop once."""

    first: int
    last: int


def lifetimes(program: Program) -> dict[Buffer, Lifetime]:
    """A buffer that is used both in a loop and outside it lives through all of that loop."""
    found: dict[Buffer, Lifetime] = {}
    loops: list[tuple[Lifetime, set[Buffer]]] = []
    clock = 0

    def visit(block: Block, used: set[Buffer]) -> None:
        nonlocal clock
        for statement in block.statements:
            clock += 1
            for buffer in buffers_of(statement):
                found.setdefault(buffer, Lifetime(clock, clock)).last = clock
                used.add(buffer)
            if isinstance(statement, For | While):
                span, inside = Lifetime(clock, clock), set[Buffer]()
                for inner in blocks_of(statement):
                    visit(inner, inside)
                span.last = clock
                loops.append((span, inside))
                used |= inside
            elif isinstance(statement, Call) and not statement.buffers:
                visit(statement.function.body, used)
            else:
                for inner in blocks_of(statement):
                    visit(inner, used)

    visit(program.main.body, set())
    for span, inside in loops:
        for buffer in inside:
            life = found[buffer]
            is_port = buffer.storage is not Storage.SCRATCH
            if is_port or life.first < span.first or life.last > span.last:
                life.first, life.last = min(life.first, span.first), max(life.last, span.last)
    return found


def aligned(nbytes: Dim, alignment: int = ALIGNMENT) -> Dim:
    return (nbytes + alignment - 1) // alignment * alignment


def _pack_fixed(lives: dict[Buffer, Lifetime], widest: int, offsets: dict[Buffer, Dim]) -> int:
    """Each takes the lowest place that is free all its life."""
    taken: list[tuple[int, int, int]] = []  # start, end and last use, by start
    total = 0
    for buffer, life in sorted(lives.items(), key=lambda entry: entry[1].first):
        taken = [place for place in taken if place[2] >= life.first]
        alignment = max(buffer.dtype.itemsize, min(widest, 1 << (buffer.nbytes - 1).bit_length()))
        offset = 0
        for start, end, _ in taken:
            if offset + buffer.nbytes <= start:
                break
            offset = max(offset, aligned(end, alignment))
        offsets[buffer] = offset
        bisect.insort(taken, (offset, offset + buffer.nbytes, life.last))
        total = max(total, offset + buffer.nbytes)
    return total


def plan_memory(program: Program, machine: Machine) -> None:
    """Buffers of a free size come last, and share a place only with those of the same size."""
    lives = {x: life for x, life in lifetimes(program).items() if x.storage is Storage.SCRATCH}
    free = {x: lives.pop(x) for x in [*lives] if is_symbolic(x.size)}
    offsets = program.offsets
    total: Dim = _pack_fixed(lives, max(machine.vector_bytes, 8), offsets)
    total = aligned(total) if free else total
    places: dict[Dim, dict[Dim, int]] = {}  # by size: the offset of each, and its last use
    for buffer, life in sorted(free.items(), key=lambda entry: entry[1].first):
        alike = places.setdefault(buffer.nbytes, {})
        offsets[buffer] = next((at for at, last in alike.items() if last < life.first), total)
        if offsets[buffer] not in alike:
            total += aligned(buffer.nbytes)
        alike[offsets[buffer]] = life.last
    program.scratch_bytes = total
    for function in program.functions() if free else ():
        b = Builder(machine)
        used = dict.fromkeys(x for statement in walk(function.body) for x in buffers_of(statement))
        function.offsets = {
            x: b.value(b.size(offsets[x])) for x in used if is_symbolic(offsets.get(x, 0))
        }
        function.body.statements[:0] = b.scope.statements


def may_share(program: Program) -> set[tuple[int, int]]:
    """The outputs and inputs of one type, where the input's last read precedes the first write.

    The two may be one copy, if that is skipped for the same memory.
    """
    lives, values = lifetimes(program), (x for f in program.functions() for x in walk(f.body))
    carried = {x.attr for x in values if type(x) is Value and x.op == "apart"}
    return {
        (n, m)
        for n, output in enumerate(program.outputs)
        for m, given in enumerate(program.inputs)
        if (output.dtype, output.size) == (given.dtype, given.size)
        if given not in lives
        or output not in lives
        or lives[given].last < lives[output].first + ((given, output) in carried)
    }
