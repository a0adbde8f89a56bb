"""Loads and stores at any pattern of positions.

What a block has just stored is taken from its registers. So small arrays never reach memory:
nothing loads them, and their stores are then dropped.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from outjax.codegen.loops import indices
from outjax.codegen.loops.builder import Builder, Lane
from outjax.codegen.loops.indices import Index, Terms
from outjax.codegen.loops.ir import Buffer, Prefetch, Store, Value, register_dtype
from outjax.ir.types import BOOL, U32, is_float

_LARGEST_INLINED = 1 << 12  # elements of a weight whose values may become constants of the code


def _runs(offsets: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The first lane and the length of each run of neighbours. Lengths are powers of two."""
    lane = 0
    while lane < len(offsets):
        length = 1
        while lane + length < len(offsets) and offsets[lane + length] == offsets[lane] + length:
            length += 1
        length = 1 << (length.bit_length() - 1)
        yield lane, length
        lane += length


def _load(b: Builder, buffer: Buffer, terms: Terms, offset: int, lanes: int) -> Value:
    loaded = b.scope.loaded.setdefault(buffer, {})
    if (known := loaded.get((terms, offset, lanes))) is None:
        args = (b.sum(terms),) if terms else ()
        known = b.pinned("load", args, (buffer, offset), register_dtype(buffer.dtype), lanes)
        loaded[terms, offset, lanes] = known
    return known


def _from_memory(
    b: Builder, buffer: Buffer, terms: Terms, offsets: Sequence[int]
) -> dict[int, Lane]:
    """Never reads outside the span of the offsets."""
    distinct = sorted(set(offsets))
    low, span = distinct[0], distinct[-1] - distinct[0] + 1
    pieces = [(distinct[lane], length) for lane, length in _runs(distinct)]
    width = 1 << (span.bit_length() - 1)
    if span <= 2 * (widest := b.machine.lanes(buffer.dtype.itemsize)) and len(pieces) > 2:
        width = min(width, widest)
        pieces = [(low + span - width, width), (low, width)]
    found: dict[int, Lane] = {}
    for start, length in pieces:
        value = _load(b, buffer, terms, start, length)
        found.update({start + lane: (value, lane) for lane in range(length)})
    return found


def _weights(b: Builder, buffer: Buffer, positions: Sequence[int]) -> Value:
    assert buffer.data is not None
    lanes = 1 << (len(positions) - 1).bit_length()
    values = buffer.data.flat[[*positions, *[positions[-1]] * (lanes - len(positions))]]
    if is_float(values.dtype) and values.dtype.itemsize == 2:
        values = values.view(np.uint16)
    return b.constant(values, register_dtype(buffer.dtype), lanes)


def gather(b: Builder, buffer: Buffer, base: Index, offsets: Sequence[int] = (0,)) -> Value:
    """The elements at `base + offset`, one in each lane. Booleans come as a mask."""
    terms, constant = indices.split(base)
    positions = [constant + offset for offset in offsets] if constant else offsets
    if buffer.data is not None and not terms and buffer.size <= _LARGEST_INLINED:
        value = _weights(b, buffer, positions)
    else:
        stored_at, known = b.scope.stored.get(buffer, (None, {}))
        known = known if stored_at == terms else {}
        missing = [position for position in positions if position not in known]
        loaded = _from_memory(b, buffer, terms, missing) if missing else {}
        value = b.assemble([known.get(position) or loaded[position] for position in positions])
    return value.differs(0) if buffer.dtype == BOOL else value


def scatter(
    b: Builder, buffer: Buffer, base: Index, value: Value, offsets: Sequence[int] = (0,)
) -> None:
    """Store the first lanes of a value, each at `base + offset`."""
    if value.dtype == BOOL:
        value = b.select(value, b.constant(1, U32, value.lanes), 0)
    terms, constant = indices.split(base)
    scope, index = b.scope, b.sum(terms) if terms else None
    for first, length in _runs(offsets):
        piece = b.assemble([(value, first + lane) for lane in range(length)])
        scope.statements.append(Store(buffer, index, constant + offsets[first], piece))
    remember(b, buffer, base, value, offsets)


def remember(b: Builder, buffer: Buffer, base: Index, value: Value, offsets: Sequence[int]) -> None:
    """Note that memory holds these lanes at `base + offset`."""
    terms, constant = indices.split(base)
    stored_at, known = b.scope.stored.get(buffer, (None, {}))
    b.scope.forget([buffer])
    known = known if stored_at == terms else {}
    known.update({constant + offset: (value, lane) for lane, offset in enumerate(offsets)})
    b.scope.stored[buffer] = terms, known


def prefetch(b: Builder, buffer: Buffer, position: Index) -> None:
    terms, constant = indices.split(position)
    b.scope.statements.append(Prefetch(buffer, b.sum(terms) if terms else None, constant))
