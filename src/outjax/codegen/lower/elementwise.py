"""The kernels that give one result for each element: maps, running sums and transforms."""

from collections.abc import Sequence

import numpy as np

from outjax.codegen.kernels import Map, RunningSum, Transform
from outjax.codegen.loops.builder import State
from outjax.codegen.loops.indices import Index
from outjax.codegen.loops.ir import Value
from outjax.codegen.lower.nests import vectors_of
from outjax.codegen.lower.reader import Reader, Vector
from outjax.codegen.schedules import Tile
from outjax.ir.sizes import surely_le

_LONGEST_UNROLLED = 8


def lower_map(reader: Reader, kernel: Map, tile: Tile, is_parallel: bool) -> None:
    def step(vectors: list[Vector]) -> None:
        values = [reader.read(kernel.value, vector) for vector in vectors]
        for vector, value in zip(vectors, values):
            reader.write(kernel.target, vector, value)

    vectors_of(reader.b, kernel.target.shape, tile, step, is_parallel)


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
