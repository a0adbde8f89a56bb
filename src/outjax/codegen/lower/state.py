"""Keeping a loop's small state in registers, since a recurrence would wait for memory each trip."""

from collections.abc import Callable, Sequence

from outjax.codegen import kernels
from outjax.codegen.kernels import Kernel, Step
from outjax.codegen.loops import access
from outjax.codegen.loops.builder import Builder, State
from outjax.codegen.loops.indices import Index
from outjax.codegen.loops.ir import Buffer
from outjax.ir.sizes import surely_le

_MOST_REGISTERS = 8


def _state(body: Sequence[Step]) -> list[Buffer]:
    """The buffers that a trip reads and then writes, always at the same places."""
    read: set[object] = set()
    is_carried: dict[Buffer, bool] = {}
    for step in body:
        operands = (x for name, x in kernels.arrays_of(step).items() if name != "target")
        read.update(view.source for x in operands for view in x.views)
        if isinstance(step, Kernel):
            is_carried.setdefault(step.target.buffer, step.target.source in read)
    indexed = {x.source for step in body for x in kernels.views_of(step) if x.layout.terms}
    return [x for x in is_carried if is_carried[x] and x not in indexed and x.dtype.itemsize >= 4]


def loop_with_state(
    b: Builder, count: Index, trip: Callable[[Index], None], body: Sequence[Step]
) -> None:
    """Memory is still written, so whatever cannot see the registers reads it as before."""
    pieces: list[tuple[Buffer, range]] = []
    for buffer in _state(body):
        lanes = b.machine.lanes(buffer.dtype.itemsize)
        if (
            surely_le(buffer.size, lanes * (_MOST_REGISTERS - len(pieces)))
            and type(buffer.size) is int
        ):
            pieces += [
                (buffer, range(buffer.size)[n : n + lanes]) for n in range(0, buffer.size, lanes)
            ]

    def current() -> State:
        return [access.gather(b, buffer, 0, places) for buffer, places in pieces]

    def step(index: Index, state: State) -> State:
        for (buffer, places), value in zip(pieces, state):
            access.remember(b, buffer, 0, value, places)
        trip(index)
        return current()

    b.loop(0, count, step, current())
