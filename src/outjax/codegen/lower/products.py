"""Large products: loops over register tiles, and asking for memory before it is needed."""

import functools
import math
from collections.abc import Callable, Sequence

from outjax.codegen.arrays import Expr, Layout, View
from outjax.codegen.blocking import Blocking, nbytes
from outjax.codegen.kernels import Reduce
from outjax.codegen.loops import access, indices
from outjax.codegen.loops.indices import Index
from outjax.codegen.loops.ir import Buffer
from outjax.codegen.lower.nests import At, tiles, unravel
from outjax.codegen.lower.reader import Reader, Vector
from outjax.codegen.lower.reductions import Reduction
from outjax.codegen.machine import LINE_BYTES
from outjax.ir.sizes import is_static

_LONGEST_CHAIN = 1 << 14
_MOST_PREFETCHING = 64  # row tiles, beyond which the wait for the first is a small share


def _prefetch_ends(reader: Reader, kernel: Reduce, vectors: Sequence[Vector], lanes: int) -> None:
    """What a tile's epilogue reads and writes can arrive while its sums are taken."""
    for view in (kernel.target, *kernel.epilogue.views):
        if isinstance(view.source, Buffer) and nbytes(view) >= reader.b.machine.l2_bytes // 2:
            for vector in vectors[:: max(1, LINE_BYTES // view.dtype.itemsize // lanes)]:
                access.prefetch(reader.b, view.source, reader.position(view, vector.origin))


def _weight_prefetcher(
    reader: Reader, weights: View, first: Vector, width: int, number: Index, count: int
) -> Callable[[At], None] | None:
    """While `count` row tiles read some panels of weights, each asks for its part of the next."""
    *_, panel = weights.shape[: len(first.origin)]
    steps = weights.shape[len(first.origin) :]
    if not 1 < count <= _MOST_PREFETCHING or not is_static(steps):
        return None
    length, share = math.prod(steps), -(-width * panel // count)
    start = indices.add(reader.position(weights, first.origin), width * panel * length)
    start = indices.add(start, indices.times(number, share * length))

    def ask(at: At) -> None:
        position = start
        for index, stride in zip(at, Layout.dense(steps).strides):
            position = indices.add(position, indices.times(index, stride * share))
        for offset in range(0, share, LINE_BYTES // weights.dtype.itemsize):
            access.prefetch(reader.b, weights.buffer, indices.add(position, offset))

    return ask


def lower_product(reader: Reader, kernel: Reduce, blocking: Blocking, is_parallel: bool) -> None:
    b, shape, reduction = reader.b, kernel.target.shape, Reduction(reader, kernel)
    reduction.longest_chain = _LONGEST_CHAIN
    reduction.most_unrolled *= 3
    first_column = blocking.batch + blocking.row_axes
    batch, row_shape = shape[: blocking.batch], shape[blocking.batch : first_column]
    (*outer_columns, columns, panel), rows = shape[first_column:], math.prod(row_shape)
    zeros = (0,) * (len(shape) - 1)
    lanes = [
        tuple((*zeros, lane) for lane in range(first, min(first + blocking.lanes, panel)))
        for first in range(0, panel, blocking.lanes)
    ]
    # Batch axes along which the right factor does not vary are rows too, and so go inside.
    assert isinstance(kernel.value, Expr)
    right, shared = max(kernel.value.operands[1].views, key=nbytes), len(batch)
    while shared and all(x.layout.strides[shared - 1] == 0 for x in kernel.value.operands[1].views):
        shared -= 1

    def tile(at: At, row: Index, height: int, outer: At, column: Index, width: int) -> None:
        starts = [(*at, *unravel(b, indices.add(row, m), row_shape), *outer) for m in range(height)]
        origins = [(*start, indices.add(column, n), 0) for start in starts for n in range(width)]
        vectors, ahead = [Vector(x, offsets) for x in origins for offsets in lanes], None
        if blocking.lanes > 1:
            _prefetch_ends(reader, kernel, vectors, blocking.lanes)
        if blocking.prefetches:
            number, count = b.divmod(row, blocking.rows)[0], -(-rows // blocking.rows)
            for index, length in zip(reversed(at), reversed(batch[shared:])):
                number, count = indices.add(number, indices.times(index, count)), count * length
            ahead = _weight_prefetcher(reader, right, vectors[0], width, number, count)
        reduction.along(vectors, ahead)

    def row_tile(at: At, row: Index, height: int) -> None:
        tiles(b, outer_columns, columns, blocking.columns, functools.partial(tile, at, row, height))

    def column_tile(at: At, column: Index, width: int) -> None:
        def step(inner: At, row: Index, height: int) -> None:
            tile((*at[:shared], *inner), row, height, at[shared:], column, width)

        tiles(b, batch[shared:], rows, blocking.rows, step)

    if blocking.rows_outside:
        tiles(b, batch, rows, blocking.rows, row_tile, is_parallel=is_parallel)
    else:
        outer = [*batch[:shared], *outer_columns]
        tiles(b, outer, columns, blocking.columns, column_tile, is_parallel=is_parallel)
