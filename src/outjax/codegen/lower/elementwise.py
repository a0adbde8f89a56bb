"""The kernels that give one result for each element: maps, running sums and transforms."""

import functools
from collections.abc import Sequence

import numpy as np

from outjax.codegen.arrays import Array
from outjax.codegen.kernels import Map, RunningSum, Transform
from outjax.codegen.loops import indices
from outjax.codegen.loops.builder import State
from outjax.codegen.loops.indices import Index
from outjax.codegen.loops.ir import Value
from outjax.codegen.lower.nests import At, nest, tiles, vectors_of
from outjax.codegen.lower.reader import Reader, Vector
from outjax.codegen.schedules import Tile, is_transposed
from outjax.ir.sizes import surely_le

_LONGEST_UNROLLED = 8


def lower_map(reader: Reader, kernel: Map, tile: Tile, is_parallel: bool) -> None:
    def step(vectors: list[Vector]) -> None:
        values = [reader.read(kernel.value, vector) for vector in vectors]
        for vector, value in zip(vectors, values):
            reader.write(kernel.target, vector, value)

    vectors_of(reader.b, kernel.target.shape, tile, step, is_parallel)


def _turned(rows: list[Value]) -> list[Value]:
    """Each step exchanges one bit of the row's number with that bit of the lane's."""
    b, side = rows[0].builder, len(rows)
    for bit in (1 << n for n in range(side.bit_length() - 1)):
        orders = [
            [n & ~bit | high | side * bool(n & bit) for n in range(side)] for high in (0, bit)
        ]
        rows = [
            b.shuffle(rows[n & ~bit], rows[n | bit], orders[bool(n & bit)]) for n in range(side)
        ]
    return rows


def lower_transposition(reader: Reader, kernel: Map, side: int, is_parallel: bool) -> None:
    b, (*outer, down, across) = reader.b, kernel.target.shape
    zeros, views = (0,) * len(outer), [*filter(is_transposed, kernel.value.views)]

    def square(at: At, top: Index, height: int, _: At, left: Index, width: int) -> None:
        turned: dict[Array, list[Value]] = {}
        for view in views if min(height, width) > 2 else ():
            tall = tuple((*zeros, min(n, height - 1), 0) for n in range(side))
            starts = [(*at, top, indices.add(left, min(n, width - 1))) for n in range(side)]
            turned[view] = _turned([reader.read(view, Vector(x, tall)) for x in starts])
        for n in range(height):
            row = Vector(
                (*at, indices.add(top, n), left), tuple((*zeros, 0, m) for m in range(width))
            )
            known = {
                view: b.assemble([(rows[n], m) for m in range(width)])
                for view, rows in turned.items()
            }
            reader.write(kernel.target, row, reader.read(kernel.value, row, known=known))

    def strip(at: At, top: Index, height: int) -> None:
        tiles(b, (), across, side, functools.partial(square, at, top, height))

    tiles(b, outer, down, side, strip, is_parallel=is_parallel)


def lower_running_sum(reader: Reader, kernel: RunningSum, tile: Tile, is_parallel: bool) -> None:
    b, (*kept, length) = reader.b, kernel.target.shape

    def step(vectors: list[Vector]) -> None:
        def add(index: Index, totals: State) -> State:
            totals = [t + reader.read(kernel.value, v.at(index)) for t, v in zip(totals, vectors)]
            for vector, total in zip(vectors, totals):
                reader.write(kernel.target, vector.at(index), total)
            return totals

        totals: State = [b.constant(0, kernel.target.dtype, vector.lanes) for vector in vectors]
        if (
            b.machine.for_size
            or not surely_le(length, _LONGEST_UNROLLED)
            or type(length) is not int
        ):
            b.loop(0, b.size(length), add, totals)
            return
        for index in range(length):
            totals = add(index, totals)

    vectors_of(b, tuple(kept), tile, step, is_parallel)


def lower_long_running_sum(
    reader: Reader, kernel: RunningSum, lanes: int, is_parallel: bool
) -> None:
    """Vectors run along the sum, and each is summed within itself in doubling steps."""
    b, (*kept, length) = reader.b, kernel.target.shape
    offsets = tuple((*[0] * len(kept), lane) for lane in range(lanes))

    def row(at: At) -> None:
        def add(start: Index, count: int, total: Value) -> State:
            vector = Vector((*at, start), offsets[:count])
            x = reader.read(kernel.value, vector)
            for shift in (1 << n for n in range(x.lanes.bit_length() - 1)):
                x = x + b.shuffle(x.like(0), x, range(x.lanes - shift, 2 * x.lanes - shift))
            reader.write(kernel.target, vector, x + b.splat(total, x.lanes))
            return [total + b.extract(x, count - 1)]

        whole, zero = b.size(length // lanes), b.constant(0, kernel.target.dtype)
        state = b.loop(
            0, whole, lambda n, totals: add(indices.times(n, lanes), lanes, *totals), [zero]
        )
        b.loop(
            indices.times(whole, lanes), b.size(length), lambda n, totals: add(n, 1, *totals), state
        )

    nest(b, tuple(kept), row, len(kept) * is_parallel)


def _combination(row: Sequence[float], values: Sequence[Value]) -> Value:
    terms = sorted(((c, x) for c, x in zip(row, values) if c), key=lambda term: term[0] != 1)
    total = terms[0][1] * terms[0][0]
    for c, x in terms[1:]:
        total = total + x if c == 1 else total - x if c == -1 else x.builder.fma(x, c, total)
    return total


def _transformed(matrix: np.ndarray, values: Sequence[Value]) -> list[Value]:
    """Winograd's points come in opposite pairs, whose rows or columns share their work."""
    signs = (-1.0) ** np.arange(max(matrix.shape))
    rows, values = matrix.copy(), list(values)
    for n in range(len(values) - 1):
        if rows[:, n].any() and (rows[:, n] * signs[: len(rows)] == rows[:, n + 1]).all():
            values[n : n + 2] = values[n] + values[n + 1], values[n] - values[n + 1]
            rows[1::2, n + 1], rows[::2, n + 1], rows[1::2, n] = rows[1::2, n], 0, 0
    results: list[Value] = []
    while len(results) < len(rows):
        row, *later = rows[len(results) :]
        flipped = row * signs[: len(row)]
        if later and row[::2].any() and row[1::2].any() and (flipped == later[0]).all():
            even, odd = (_combination(row[n::2].tolist(), values[n::2]) for n in (0, 1))
            results += [even + odd, even - odd]
        else:
            results.append(_combination(row.tolist(), values))
    return results


def lower_transform(reader: Reader, kernel: Transform, tile: Tile, is_parallel: bool) -> None:
    size = kernel.matrix.shape[1]

    def step(vectors: list[Vector]) -> None:
        for vector in vectors:
            columns = [
                _transformed(
                    kernel.matrix, [reader.read(kernel.value, vector.at(i, j)) for i in range(size)]
                )
                for j in range(size)
            ]
            for i, row in enumerate(zip(*columns)):
                for j, total in enumerate(_transformed(kernel.matrix, row)):
                    at = vector.at(i, j)
                    reader.write(kernel.target, at, reader.read(kernel.epilogue, at, total))

    vectors_of(reader.b, kernel.target.shape[:-2], tile, step, is_parallel)
