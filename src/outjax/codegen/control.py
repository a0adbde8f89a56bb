"""Branches and loops. A carried scalar lives in a register, and any other array in one buffer."""

from collections.abc import Sequence
from typing import Any

from outjax import ops
from outjax.codegen import loops
from outjax.codegen.arrays import Array, Index, Leaf, item, reads, repeated
from outjax.codegen.assembly import Register
from outjax.codegen.region import Region
from outjax.codegen.rules import support
from outjax.ir import Node

# For the estimate of a kernel's work, which only the run can know.
_GUESSED_TRIPS = 10


def _is_scalar(array: Any) -> bool:
    return all(length == 1 for length in array.shape)


class _State:
    """The arrays that leave a branch or pass from one trip of a loop to the next."""

    def __init__(self, homes: Sequence[Any]) -> None:
        self.homes = homes  # only the shape matters of a scalar's
        self.buffers = [home.source for home in homes if not _is_scalar(home)]

    def arrays(self, registers: Sequence[Register]) -> list[Array]:
        unread = iter(registers)
        return [repeated(next(unread), x.shape) if _is_scalar(x) else x for x in self.homes]

    def assign(self, region: Region, values: Sequence[Array]) -> list[Register]:
        """Store all the values as if at once, and return the scalars among them."""
        registers = [region.scalar(value) for value in values if _is_scalar(value)]
        moves = [
            (home, value)
            for home, value in zip(self.homes, values, strict=True)
            if not _is_scalar(home) and not (isinstance(value, Leaf) and _same(value, home))
        ]
        safe = []
        for done, (home, value) in enumerate(moves):
            clobbered = any(reads(value, earlier.source) for earlier, _ in moves[:done])
            shuffled = any(x.source is home.source and not _same(x, home) for x in value.leaves)
            safe.append(region.copy(value) if clobbered or shuffled else value)
        for (home, _), value in zip(moves, safe):
            loops.store(region.code, home, value)
        return registers


def _same(x: Leaf, y: Leaf) -> bool:
    return x.source is y.source and x.layout == y.layout


def _enter_loop(
    region: Region, operands: Sequence[Array], count: int
) -> tuple[_State, list[Register], list[Array]]:
    """The state made of the first `count` operands, its scalars, and the other operands."""
    rest = [region.stored(x) for x in operands[count:]]
    registers = [region.scalar(x) for x in operands[:count] if _is_scalar(x)]
    homes: list[Array] = []
    pending = [*operands[:count], *rest]
    for _ in range(count):
        first, *pending = pending
        if not _is_scalar(first):
            first, pending = region.claim(first, pending)
        homes.append(first)
    return _State(homes), registers, pending


@support.emits(ops.cond)
def _(region: Region, node: Node, condition: Array, *operands: Array) -> list[Array]:
    state = _State([x if _is_scalar(x) else region.allocate(x) for x in node.types])
    arguments = [region.stored(x) for x in operands]

    def side(name: str) -> list[Register]:
        inner = region.inner()
        return state.assign(inner, inner.run(node.attrs[name], arguments))

    flag = region.scalar(condition)
    return state.arrays(region.code.branch(flag, lambda: side("on_true"), lambda: side("on_false")))


@support.emits(ops.while_loop)
def _(region: Region, node: Node, *operands: Array) -> list[Array]:
    code = region.code
    state, start, invariants = _enter_loop(region, operands, len(node.types))

    def body(registers: list[Register]) -> list[Register]:
        inner = region.inner(state.buffers)
        arguments = [*state.arrays(registers), *invariants]
        return state.assign(inner, inner.run(node.attrs["body"], arguments))

    def trip(registers: list[Register]) -> tuple[Register, list[Register]]:
        [flag] = region.inner().run(node.attrs["condition"], state.arrays(registers) + invariants)
        again = region.scalar(flag)
        return again, code.branch(again, lambda: body(registers), lambda: registers)

    return state.arrays(code.loop(start, trip, _GUESSED_TRIPS))


@support.emits(ops.scan)
def _(region: Region, node: Node, *operands: Array) -> list[Array]:
    carries, sequences = node.attrs["carries"], node.attrs["sequences"]
    state, start, others = _enter_loop(region, operands, carries)
    stacks = [region.allocate(stack) for stack in node.types[carries:]]

    def trip(index: Index, registers: list[Register]) -> list[Register]:
        inner = region.inner(state.buffers)
        items = [item(xs, [index]) for xs in others[:sequences]]
        arguments = [*state.arrays(registers), *items, *others[sequences:]]
        results = inner.run(node.attrs["body"], arguments)
        for stack, y in zip(stacks, results[carries:]):
            loops.store(region.code, item(stack, [index]), y)
        return state.assign(inner, results[:carries])

    return [*state.arrays(region.code.count(node.attrs["length"], trip, start)), *stacks]
