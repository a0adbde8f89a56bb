"""Products of rows in 8 bits and packed weights. `fusion/quantized.py` has the layout."""

from typing import NamedTuple

from outjax.codegen.arrays import Expr, View
from outjax.codegen.kernels import BYTE_PANEL, BYTE_WORDS, ByteProduct
from outjax.codegen.loops import access, indices
from outjax.codegen.loops.builder import State
from outjax.codegen.loops.indices import Index
from outjax.codegen.loops.ir import Value
from outjax.codegen.lower.nests import At, tiles
from outjax.codegen.lower.reader import Reader, Vector
from outjax.codegen.machine import Machine
from outjax.ir.sizes import surely_le
from outjax.ir.types import F32, I32

_AHEAD_BYTES = 2048  # of the weights that are being read, which a single row waits for


class ByteTile(NamedTuple):
    rows: int
    columns: int


def byte_tile(kernel: ByteProduct, machine: Machine) -> ByteTile:
    """Each result takes two registers: a block's sum in integers, and the total."""
    lanes = machine.lanes(4)
    if machine.for_size:
        return ByteTile(1, lanes)
    if surely_le(kernel.target.shape[0], 1):
        return ByteTile(1, 4 * lanes)
    return ByteTile(6 if machine.registers > 16 else 3, 2 * lanes)


def _dot(total: Value, weights: Value, x: Value, kind: str) -> Value:
    """`total` plus the sum of the four products of their bytes, in each lane."""
    b = total.builder
    if total.lanes == b.machine.lanes(4) > 1:
        return b.make("dot", (total, weights, b.splat(x, total.lanes)), kind, I32, total.lanes)
    weights, x = b.bitcast(weights, I32), b.bitcast(x, I32)
    for shift in (24, 16, 8, 0):
        own = (weights << shift) >> 24
        own = own & 255 if kind == "unsigned" else own
        total += own * b.splat((x << shift) >> 24, total.lanes)
    return total


def lower_byte_product(
    reader: Reader, kernel: ByteProduct, tile: ByteTile, is_parallel: bool
) -> None:
    assert isinstance(kernel.value, Expr)
    b, (rows, columns) = reader.b, kernel.target.shape
    words, scales, sums, weights, weight_scales = kernel.value.operands
    (_, blocks, each, _), lanes = weights.shape, b.machine.lanes(4)
    kind = "halves" if each < BYTE_WORDS else "unsigned" if b.machine.dots_unsigned else "signed"
    across = tuple((0, 0, 0, lane) for lane in range(lanes))

    def unpacked(at: At) -> list[tuple[int, Value]]:
        """The words of the row that a word of weights meets, each with its factor."""
        word, j = reader.read(weights, Vector(at, across)), at[2]
        assert isinstance(j, int)
        if kind == "halves":
            return [(j, word & 0x0F0F0F0F), (j + each, (word >> 4) & 0x0F0F0F0F)]
        return [(j, word ^ 0x80808080 if kind == "unsigned" else word)]

    def compute(row: Index, height: int, panel: Index, first: Index, count: int) -> None:
        """`count` columns, from lane `first` of a panel on."""
        starts = [
            (indices.add(panel, n // BYTE_PANEL), indices.add(first, n % BYTE_PANEL))
            for n in range(0, count, lanes)
        ]
        own = [indices.add(row, m) for m in range(height)]

        def add_block(block: Index, totals: State) -> State:
            zero = b.constant(0, I32)
            offsets = [
                zero if kind == "signed" else reader.read(sums, Vector((m, block))) for m in own
            ]
            dots = [[b.splat(offset, lanes)] * len(starts) for offset in offsets]
            for j in range(each):
                for at, lane in starts:
                    if (
                        height == 1
                        and isinstance(weights, View)
                        and weights.is_weight
                        and lane == 0
                    ):
                        ahead = reader.position(weights, (at, block, j))
                        access.prefetch(b, weights.buffer, indices.add(ahead, _AHEAD_BYTES // 4))
                factors = [unpacked((at, block, j, lane)) for at, lane in starts]
                for pair in zip(*factors):
                    for m, sums_of_row in zip(own, dots):
                        x = reader.read(words, Vector((m, 0, block, pair[0][0])))
                        sums_of_row[:] = (
                            _dot(t, w, x, kind) for t, (_, w) in zip(sums_of_row, pair)
                        )
            of_columns = [
                reader.read(weight_scales, Vector((at, block, lane), tuple(x[1:] for x in across)))
                for at, lane in starts
            ]
            of_rows = [b.splat(reader.read(scales, Vector((m, block))), lanes) for m in own]
            terms = (
                (b.convert(dot, F32), of_row * of_column)
                for sums_of_row, of_row in zip(dots, of_rows)
                for dot, of_column in zip(sums_of_row, of_columns)
            )
            return [b.fma(*term, total) for term, total in zip(terms, totals)]

        totals = b.loop(0, blocks, add_block, [b.constant(0, F32, lanes)] * (height * len(starts)))
        places = ((m, n) for m in own for n in range(0, count, lanes))
        for (m, n), total in zip(places, totals):
            column = indices.add(indices.add(indices.times(panel, BYTE_PANEL), first), n)
            vector = Vector((m, column), tuple((0, lane) for lane in range(min(lanes, count - n))))
            total = b.assemble([(total, lane) for lane in range(vector.lanes)])
            reader.write(kernel.target, vector, reader.read(kernel.epilogue, vector, total))

    group = max(tile.columns, BYTE_PANEL)

    def some_panels(_: At, column: Index, count: int) -> None:
        """They stay in the cache for all rows."""
        panel = b.divmod(column, BYTE_PANEL)[0]

        def some_rows(_: At, row: Index, height: int) -> None:
            tiles(
                b,
                (),
                count,
                tile.columns,
                lambda _, first, n: compute(row, height, panel, first, n),
            )

        tiles(b, (), rows, tile.rows, some_rows)

    tiles(b, (), columns, group, some_panels, is_parallel=is_parallel)
