"""About how long a program runs, from its instructions and the trips of its loops."""

import functools
from typing import NamedTuple

from outjax.codegen.loops.ir import Block, Call, For, Function, If, Program, Value, While, walk
from outjax.ir.sizes import is_static

# Of a loop whose length only the run can know.
GUESSED_TRIPS = 10
_NANOSECONDS = 0.12  # for an instruction of up to 32 bytes, with several in flight
_CACHED_BYTES, _BYTES_A_NANOSECOND = 1 << 17, 50
_SLOW = {"library": 80, "div": 8, "rem": 16, "sqrt": 8}
_FREE = ("advance", "scale", "bitcast", "remask", "splat")


class Cost(NamedTuple):
    instructions: int  # in the code
    nanoseconds: float
    is_bounded: bool


def _trips(loop: For) -> int:
    is_fixed = loop.start.op == loop.stop.op == "constant"
    return int(loop.stop.attr - loop.start.attr) if is_fixed else loop.typical_trips


def cost_of(program: Program) -> Cost:
    @functools.cache
    def called(function: Function) -> float:
        return run(function.body) + 10

    def run(block: Block) -> float:
        total = 0.0
        for s in block.statements:
            if type(s) is Value:
                is_wide = s.lanes * s.width > 32 and s.op != "load"
                total += 0 if s.op in _FREE else _SLOW.get(s.op, 1) * (1 + is_wide)
            elif isinstance(s, For):
                total += _trips(s) * (run(s.body) + 1)
            elif isinstance(s, While):
                total += s.typical_trips * (run(s.test) + run(s.body))
            elif isinstance(s, If):
                # A branch with results only guards the rare, long way to them.
                sides = run(s.on_true), run(s.on_false)
                total += 2 + min(sides) if s.results else max(sides)
            else:
                total += called(s.function) if isinstance(s, Call) else 1
        return total

    statements = [s for function in program.functions() for s in walk(function.body)]
    is_bounded = not any(type(s) is While for s in statements)
    buffers = [*program.inputs, *program.outputs, *program.weights(), *program.offsets]
    fetched = sum(x.nbytes for x in buffers if is_static([x.size]) and x.nbytes > _CACHED_BYTES)
    nanoseconds = called(program.main) * _NANOSECONDS + fetched / _BYTES_A_NANOSECOND
    return Cost(len(statements), nanoseconds, is_bounded)
