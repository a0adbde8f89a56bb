"""Keeping a loop's small state in registers, since a recurrence would wait for memory each trip."""

import collections
from collections.abc import Callable, Sequence

from outjax.codegen import kernels
from outjax.codegen.arrays import View
from outjax.codegen.kernels import Kernel, Step
from outjax.codegen.loops import access
from outjax.codegen.loops.builder import Builder, State
from outjax.codegen.loops.indices import Index
from outjax.codegen.loops.ir import Buffer
from outjax.codegen.machine import Machine

_MOST_REGISTERS = 8


def _state(body: Sequence[Step]) -> dict[Buffer, list[View]]:
    """The buffers that a trip reads and then writes, always at the same places, with the reads."""
    reads: dict[object, list[View]] = collections.defaultdict(list)
    is_carried: dict[Buffer, bool] = {}
    for step in body:
        operands = (x for name, x in kernels.arrays_of(step).items() if name != "target")
        for view in (view for x in operands for view in x.views):
            reads[view.source].append(view)
        if isinstance(step, Kernel):
            is_carried.setdefault(step.target.buffer, step.target.source in reads)
    indexed = {x.source for step in body for x in kernels.views_of(step) if x.layout.terms}
    return {x: reads[x] for x in is_carried if is_carried[x] and x not in indexed}


def _pieces(body: Sequence[Step], machine: Machine) -> list[tuple[Buffer, range]]:
    """The elements that each register holds: one, if they are read one at a time."""
    pieces: list[tuple[Buffer, range]] = []
    for buffer, reads in _state(body).items():
        if type(size := buffer.size) is not int or buffer.dtype.itemsize < 4:
            continue
        is_whole = any(stride != 0 for view in reads for stride in view.layout.strides)
        lanes = machine.lanes(buffer.dtype.itemsize) if is_whole else 1
        if size <= lanes * (_MOST_REGISTERS - len(pieces)):
            pieces += [(buffer, range(size)[n : n + lanes]) for n in range(0, size, lanes)]
    return pieces


def loop_with_state(
    b: Builder, count: Index, trip: Callable[[Index], None], body: Sequence[Step]
) -> None:
    """Memory is still written, so whatever cannot see the registers reads it as before."""
    pieces = _pieces(body, b.machine)

    def current() -> State:
        return [access.gather(b, buffer, 0, places) for buffer, places in pieces]

    def step(index: Index, state: State) -> State:
        for (buffer, places), value in zip(pieces, state):
            access.remember(b, buffer, 0, value, places)
        trip(index)
        return current()

    b.loop(0, count, step, current())
