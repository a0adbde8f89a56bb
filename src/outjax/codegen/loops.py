"""The two vectorised loop nests: one that stores an array, and one that reduces it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from outjax.codegen.arrays import Array, Formula, Index, Leaf, Reader, arranged, reshaped
from outjax.codegen.assembly import Code, Register
from outjax.codegen.machine import host

# Rows of a matrix product that are summed together, sharing each load of the other operand.
_ROWS_AT_ONCE = 4

# A longer chain of additions is split in two levels, so that rounding errors stay small.
_LONGEST_CHAIN = 512

State = list[Register]


class Reducer(NamedTuple):
    combine: Callable[[Register, Register], Register]
    identity: Any


def nest(
    code: Code,
    shape: Sequence[int],
    step: Callable[[list[Index], State], State | None],
    state: Sequence[Register] = (),
    outer: Sequence[Index] = (),
) -> State:
    """`state = step(index, state)` at every index of a shape."""
    if len(outer) == len(shape):
        return step(list(outer), list(state)) or []
    return code.count(
        shape[len(outer)], lambda i, inner: nest(code, shape, step, inner, [*outer, i]), state
    )


def _in_blocks(code: Code, length: int, width: int, step: Callable[[Index, int], Any]) -> None:
    """`step(start, count)` over a length: whole blocks in a loop, and then the rest."""

    def block(number: Index, _: State) -> None:
        step(number * width, width)

    code.count(length // width, block)
    if length % width:
        step(length - length % width, length % width)


def _merged(target: Leaf, array: Array) -> tuple[Leaf, Array]:
    """Both with as few axes as the strides of all their leaves allow, and at least one."""
    layouts = [leaf.layout for leaf in (target, *array.leaves)]
    shape: list[int] = []
    previous = None
    for axis, length in enumerate(array.shape):
        if length == 1:
            continue
        if previous is not None and all(
            layout.strides[previous] == layout.strides[axis] * length for layout in layouts
        ):
            shape[-1] *= length
        else:
            shape.append(length)
        previous = axis
    return reshaped(target, shape or [1]), reshaped(array, shape or [1])  # type: ignore[return-value]


def _native_lanes(array: Array) -> int:
    widest = max(x.dtype.itemsize for x in (array, *array.leaves))
    return host().vector_bytes // max(widest, 4 if array.depth else 1)


def _vector_axis(target: Leaf, array: Array) -> int:
    """The axis along which vectors cost the fewest instructions for each element."""
    stored = [leaf for leaf in array.leaves if not isinstance(leaf.source, Register | None)]

    def cost(axis: int) -> float:
        length = array.shape[axis]
        lanes = min(length, _native_lanes(array))
        scattered = sum(abs(leaf.layout.strides[axis]) > 1 for leaf in stored)
        # The target is touched once for all the elements that are reduced into one.
        sharing = math.prod(n for n, s in zip(array.shape, target.layout.strides) if s == 0)
        finish = {0: 6 / sharing, 1: 0}.get(target.layout.strides[axis], 2 / sharing)
        return (1 + len(stored) + 3 * array.depth) / lanes + 2 * scattered + finish

    return min(reversed(range(len(array.shape))), key=cost)


def _last(axes: Sequence[int], target: Leaf, array: Array) -> tuple[Leaf, Array]:
    """Both with these axes moved to the end."""
    order = [*(axis for axis in range(len(array.shape)) if axis not in axes), *axes]
    shape = [array.shape[axis] for axis in order]
    return arranged(target, order, shape), arranged(array, order, shape)  # type: ignore[return-value]


def store(code: Code, target: Any, array: Array) -> None:
    """Write `array` into `target`, a leaf of the same shape."""
    if 0 in array.shape:
        return
    target, array = _merged(target, array)
    target, array = _last([_vector_axis(target, array)], target, array)
    *outer, length = array.shape
    width = _native_lanes(array)
    # Two vectors a trip hide latency. Long formulas would only run out of registers.
    width *= 2 if array.depth <= 12 or length <= 2 * width else 1

    def row(index: list[Index], _: State) -> None:
        def block(start: Index, lanes: int) -> None:
            value = Reader(code, len(outer), lanes)(array, [*index, start])
            target.write([*index, start], len(outer), value)

        _in_blocks(code, length, width, block)

    nest(code, outer, row)


def _widened(value: Register, lanes: int, identity: Any) -> Register:
    if value.lanes == lanes:
        return value
    return value.shuffle([min(lane, value.lanes) for lane in range(lanes)], identity)


def _across_lanes(value: Register, reducer: Reducer) -> Register:
    value = _widened(value, 1 << (value.lanes - 1).bit_length(), reducer.identity)
    while value.lanes > 1:
        half = value.lanes // 2
        value = reducer.combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
    return value


def multiply(x: Register, y: Register) -> Register:
    """The product within a contraction, which may fuse with the sum."""
    return x.binary("fmul contract" if x.is_float else "mul", y)


def reduce(code: Code, target: Any, array: Array, reducer: Reducer) -> None:
    """Combine the elements of `array` that fall on each element of `target`.

    `target` has been stretched to the shape of `array`, which is not empty, along some axis.
    """
    target, array = _merged(target, array)
    axis = _vector_axis(target, array)
    reduced = [a for a, stride in enumerate(target.layout.strides) if stride == 0 and a != axis]
    target, array = _last([*reduced, axis], target, array)
    kept = len(array.shape) - len(reduced) - 1
    if kept == 0:
        order, shape = [None, *range(len(array.shape))], [1, *array.shape]
        target, array, kept = arranged(target, order, shape), arranged(array, order, shape), 1
    _Reduction(code, target, array, reducer, kept).write()


class _Reduction(NamedTuple):
    """The axes are `kept` ones, then reduced ones, then the vectors' axis, which may be either."""

    code: Code
    target: Leaf
    array: Array
    reducer: Reducer
    kept: int

    def write(self) -> None:
        code, array = self.code, self.array
        *outer, row_count = array.shape[: self.kept]
        is_product = isinstance(array, Formula) and array.function is multiply
        rows_at_once = min(row_count, _ROWS_AT_ONCE) if is_product and array.depth == 1 else 1
        # Enough independent sums to keep the adders busy.
        width = _native_lanes(array) * (4 if rows_at_once == 1 and array.depth <= 1 else 2)

        def rows(index: list[Index], first: Index, count: int) -> None:
            starts = [[*index, first + row if row else first] for row in range(count)]
            if self.target.layout.strides[-1] == 0:
                self._along_reduced_axis(starts, width)
            else:
                _in_blocks(
                    code, array.shape[-1], width, lambda *at: self._along_kept_axis(starts, *at)
                )

        nest(
            code,
            outer,
            lambda index, _: _in_blocks(
                code, row_count, rows_at_once, lambda *at: rows(index, *at)
            ),
        )

    def _identities(self, count: int, lanes: int) -> State:
        return [self.code.constant(self.reducer.identity, self.array.dtype, lanes)] * count

    def _add(self, totals: State, rows: list[list[Index]], rest: list[Index], lanes: int) -> State:
        read = Reader(self.code, len(self.array.shape) - 1, lanes)
        combine, identity = self.reducer
        return [
            combine(total, _widened(read(self.array, [*row, *rest]), total.lanes, identity))
            for total, row in zip(totals, rows)
        ]

    def _chain(self, trips: int, add: Callable[[Index, State], State], totals: State) -> State:
        code = self.code
        if trips <= _LONGEST_CHAIN or not totals[0].is_float:
            return code.count(trips, add, totals)
        blocks, rest = divmod(trips, _LONGEST_CHAIN)

        def block(first: Index, count: int, totals: State) -> State:
            start = self._identities(len(totals), totals[0].lanes)
            parts = code.count(count, lambda i, parts: add(first + i, parts), start)
            return [*map(self.reducer.combine, totals, parts)]

        totals = code.count(
            blocks, lambda n, t: block(n * _LONGEST_CHAIN, _LONGEST_CHAIN, t), totals
        )
        return block(trips - rest, rest, totals)

    def _along_kept_axis(self, rows: list[list[Index]], start: Index, lanes: int) -> None:
        reduced = self.array.shape[self.kept : -1]

        def sweep(index: list[Index], totals: State) -> State:
            return self._chain(
                reduced[-1], lambda i, t: self._add(t, rows, [*index, i, start], lanes), totals
            )

        totals = nest(self.code, reduced[:-1], sweep, self._identities(len(rows), lanes))
        for row, total in zip(rows, totals):
            self.target.write([*row, *[0] * len(reduced), start], len(row) + len(reduced), total)

    def _along_reduced_axis(self, rows: list[list[Index]], width: int) -> None:
        *reduced, length = self.array.shape[self.kept :]
        width = min(width, length)

        def sweep(index: list[Index], totals: State) -> State:
            totals = self._chain(
                length // width,
                lambda number, totals: self._add(totals, rows, [*index, number * width], width),
                totals,
            )
            rest = length % width
            return self._add(totals, rows, [*index, length - rest], rest) if rest else totals

        totals = nest(self.code, reduced, sweep, self._identities(len(rows), width))
        for row, total in zip(rows, totals):
            self.target.write(row, 0, _across_lanes(total, self.reducer))
