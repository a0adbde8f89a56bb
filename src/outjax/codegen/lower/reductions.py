"""Reductions, which keep their running totals in registers."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from outjax import ops
from outjax.codegen.arrays import Expr
from outjax.codegen.kernels import Reduce
from outjax.codegen.loops import indices
from outjax.codegen.loops.builder import State
from outjax.codegen.loops.indices import Index
from outjax.codegen.loops.ir import Value
from outjax.codegen.lower.nests import At, tiles, vectors_of
from outjax.codegen.lower.reader import Reader, Vector
from outjax.codegen.maths import arithmetic
from outjax.codegen.schedules import Across, Tile
from outjax.ir import Dim, Shape
from outjax.ir.sizes import is_static, is_symbolic, surely_le
from outjax.ir.types import is_float
from outjax.passes.analysis import dtype_range

_MOST_UNROLLED = 128  # instructions that the steps of a short sum may take, written out
_INDEPENDENT = 4  # totals that keep the adders busy
# A longer chain of additions is split in two levels, so that rounding errors stay small.
_LONGEST_CHAIN = 512

Add = Callable[[At, State], State]


class Reduction:
    def __init__(self, reader: Reader, kernel: Reduce) -> None:
        self.reader, self.kernel, self.b = reader, kernel, reader.b
        lowest, highest = dtype_range(kernel.value.dtype)
        identities = {ops.add: 0, ops.mul: 1, ops.maximum: lowest, ops.minimum: highest}
        self._identity = identities[kernel.combine]
        self.longest_chain = _LONGEST_CHAIN
        self.most_unrolled = 0 if self.b.machine.for_size else _MOST_UNROLLED

    def identity(self, lanes: int) -> Value:
        return self.b.constant(self._identity, self.kernel.value.dtype, lanes)

    def combine(self, total: Value, x: Value) -> Value:
        if total is self.identity(total.lanes):
            return x
        return arithmetic.compute(self.kernel.combine, (total, x), x.dtype, {})

    def added(self, total: Value, vector: Vector) -> Value:
        value, read = self.kernel.value, self.reader.read
        if self.kernel.combine is ops.add and isinstance(value, Expr) and value.op is ops.mul:
            left, right = value.operands
            return self.b.fma(read(left, vector), read(right, vector), total)
        return self.combine(total, read(value, vector))

    def finish(self, vectors: Sequence[Vector], totals: State) -> None:
        for vector, total in zip(vectors, totals):
            result = self.reader.read(self.kernel.epilogue, vector, total)
            self.reader.write(self.kernel.target, vector, result)

    def sweep(self, shape: Shape, add: Add, totals: State, at: At = ()) -> State:
        """`totals = add(index, totals)` at each index of a shape."""
        rest = shape[len(at) :]
        cost = len(totals) * (1 + self.kernel.value.weight)
        if not rest or (is_static(rest) and math.prod(rest) * cost <= self.most_unrolled):
            ways = 2 if len(totals) == 1 and math.prod(rest) >= 8 else 1
            parts = [totals, *[self._fresh(totals)] * (ways - 1)]
            for n, index in enumerate(itertools.product(*map(range, rest))):
                parts[n % ways] = add((*at, *index), parts[n % ways])
            return functools.reduce(self._joined, parts)
        is_long = self._rounds and not surely_le(math.prod(rest), self.longest_chain)
        if len(rest) > 1:

            def inner(index: Index, totals: State) -> State:
                if not is_long:
                    return self.sweep(shape, add, totals, (*at, index))
                return self._joined(
                    totals, self.sweep(shape, add, self._fresh(totals), (*at, index))
                )

            return self._chain(rest[0], inner, totals)
        ways = 1 if self.b.machine.for_size else max(1, _INDEPENDENT // len(totals))
        return self._interleaved(rest[0], ways, lambda index, t: add((*at, index), t), totals)

    @property
    def _rounds(self) -> bool:
        return self.kernel.combine is ops.add and is_float(self.kernel.value.dtype)

    def _fresh(self, like: State) -> State:
        return [self.identity(total.lanes) for total in like]

    def _joined(self, totals: State, others: State) -> State:
        return [*map(self.combine, totals, others)]

    def _interleaved(
        self, length: Dim, ways: int, add: Callable[[Index, State], State], totals: State
    ) -> State:
        count, (whole, rest) = len(totals), divmod(length, ways)

        def step(index: Index, state: State) -> State:
            first = indices.times(index, ways)
            parts = (state[way * count : (way + 1) * count] for way in range(ways))
            return [x for way, part in enumerate(parts) for x in add(indices.add(first, way), part)]

        state = self._chain(whole, step, [*totals, *[*self._fresh(totals)] * (ways - 1)])
        totals = functools.reduce(
            self._joined, (state[n * count : (n + 1) * count] for n in range(ways))
        )
        if is_symbolic(rest):
            return self.b.loop(self.b.size(whole * ways), self.b.size(length), add, totals)
        for index in range(rest):
            totals = add(self.b.size(whole * ways + index), totals)
        return totals

    def _chain(self, trips: Dim, add: Callable[[Index, State], State], totals: State) -> State:
        b, most = self.b, self.longest_chain
        if not self._rounds or surely_le(trips, most):
            return b.loop(0, b.size(trips), add, totals)

        def block(number: Index, totals: State) -> State:
            first = indices.times(number, most)
            end = b.apply("smaller", b.value(indices.add(first, most)), b.value(b.size(trips)))
            return self._joined(
                totals,
                b.loop(first, indices.variable(end), add, self._fresh(totals), typical_trips=most),
            )

        return b.loop(0, b.size((trips + most - 1) // most), block, totals)

    def along(
        self, vectors: Sequence[Vector], each_step: Callable[[At], None] | None = None
    ) -> None:
        """Each lane has its own result."""

        def add(index: At, totals: State) -> State:
            if each_step:
                each_step(index)
            return [self.added(total, v.at(*index)) for total, v in zip(totals, vectors)]

        start = [self.identity(vector.lanes) for vector in vectors]
        self.finish(vectors, self.sweep(self.kernel.reduced, add, start))

    def _folded(self, rows: State) -> Value:
        """A lane for each row, with the total of that row's lanes."""
        groups = [[(row, lane) for lane in range(row.lanes)] for row in rows]
        while (width := len(groups[0])) > 1:
            together, halves = max(1, rows[0].lanes * 2 // width), []
            for first in range(0, len(groups), together):
                some = groups[first : first + together]
                sides = (
                    self.b.assemble(
                        [x for group in some for x in group[start : start + width // 2]]
                    )
                    for start in (0, width // 2)
                )
                total = self.combine(*sides)
                halves += [
                    [(total, n * width // 2 + k) for k in range(width // 2)]
                    for n in range(len(some))
                ]
            groups = halves
        return self.b.assemble([group[0] for group in groups])

    def across(self, origin: At, rows: int, lanes: int) -> None:
        """The lanes share a result, and `rows` results along the last axis are made at once."""
        *outer, length = self.kernel.reduced
        (whole, rest), zeros = divmod(length, lanes), (0,) * (len(self.kernel.value.shape) - 1)
        starts = [(*origin[:-1], indices.add(origin[-1], row)) for row in range(rows)]

        def add(index: At, totals: State, count: int = lanes) -> State:
            at = (*index[:-1], indices.times(index[-1], lanes))
            offsets = tuple((*zeros, lane) for lane in range(count))
            vectors = [Vector((*start, *at), offsets) for start in starts]
            if count == lanes:
                return [*map(self.added, totals, vectors)]
            spare = [(self.identity(lanes), lane) for lane in range(count, lanes)]
            values = (self.reader.read(self.kernel.value, vector) for vector in vectors)
            widened = [self.b.assemble([*((x, n) for n in range(count)), *spare]) for x in values]
            return self._joined(totals, widened)

        totals: State = [self.identity(lanes)] * rows
        if whole != 0:
            totals = self.sweep((*outer, whole), add, totals)
        if rest != 0 and not is_symbolic(rest):
            last = self.b.size(whole)
            totals = self.sweep(tuple(outer), lambda at, t: add((*at, last), t, rest), totals)
        results = Vector(origin, tuple((*[0] * (len(origin) - 1), row) for row in range(rows)))
        total = self._folded(totals)
        if is_symbolic(rest):
            first = self.b.size(whole * lanes)

            def add_one(at: At, totals: State) -> State:
                return [self.added(totals[0], results.at(*at[:-1], indices.add(first, at[-1])))]

            [total] = self.sweep((*outer, rest), add_one, [total])
        self.finish([results], [total])


def lower_reduction(
    reader: Reader, kernel: Reduce, schedule: Tile | Across, is_parallel: bool
) -> None:
    reduction, shape = Reduction(reader, kernel), kernel.target.shape
    if isinstance(schedule, Tile):
        vectors_of(reader.b, shape, schedule, reduction.along, is_parallel)
        return

    def step(at: At, start: Index, rows: int) -> None:
        reduction.across((*at, start), rows, schedule.lanes)

    tiles(reader.b, shape[:-1], shape[-1], schedule.rows, step, is_parallel=is_parallel)
