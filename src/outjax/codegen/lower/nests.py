"""Loops over an index space, in tiles."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from outjax.codegen.loops import indices
from outjax.codegen.loops.builder import Builder
from outjax.codegen.loops.indices import Index
from outjax.codegen.lower.reader import Vector
from outjax.codegen.schedules import Tile
from outjax.ir import Dim, Shape
from outjax.ir.sizes import is_symbolic

At = tuple[Index, ...]


def unravel(b: Builder, index: Index, shape: Shape) -> At:
    at: list[Index] = []
    for length in reversed(shape[1:]):
        index, inner = b.divmod(index, b.size(length))
        at.append(inner)
    return (index, *reversed(at))[: len(shape)]


def nest(b: Builder, shape: Shape, step: Callable[[At], Any], tasks: int = 0, at: At = ()) -> None:
    """`step(index)` at every index. Threads share out the first `tasks` axes."""
    if tasks:
        count = b.size(math.prod(shape[:tasks]))
        b.each(
            count, lambda n: nest(b, shape, step, 0, unravel(b, n, shape[:tasks])), is_parallel=True
        )
    elif len(at) == len(shape):
        step(at)
    else:
        b.each(b.size(shape[len(at)]), lambda i: nest(b, shape, step, 0, (*at, i)))


def _task_axes(shape: Shape, workers: int) -> int:
    """The fewest leading axes that give every thread several tasks."""
    count = 1
    for axis, length in enumerate(shape):
        count *= 1 if is_symbolic(length) else length
        if count >= workers:
            return axis + 1
    return len(shape)


def tiles(
    b: Builder,
    outer: Sequence[Dim],
    length: Dim,
    extent: int,
    step: Callable[[At, Index, int], Any],
    *,
    is_parallel: bool = False,
) -> None:
    """`step(outer index, start, count)` for whole tiles along an axis, and then for the rest."""
    whole, rest = divmod(length, extent)

    def full(at: At) -> None:
        step(at[:-1], indices.times(at[-1], extent), extent)

    def tail(at: At) -> None:
        first = b.size(whole * extent)
        if is_symbolic(rest):
            b.loop(first, b.size(length), lambda i, _: step(at, i, 1))
        elif rest:
            step(at, first, rest)

    def row(at: At) -> None:
        b.each(b.size(whole), lambda n: full((*at, n)))
        tail(at)

    tasks = _task_axes((*outer, whole), b.machine.workers) if is_parallel else 0
    if tasks <= len(outer):
        nest(b, tuple(outer), row, tasks)
        return
    if whole != 0:
        nest(b, (*outer, whole), full, tasks)
    if rest != 0:
        nest(b, tuple(outer), tail, len(outer))


def vectors_of(
    b: Builder, shape: Shape, tile: Tile, step: Callable[[list[Vector]], Any], is_parallel: bool
) -> None:
    """`step(vectors)` for each tile of a shape."""

    def each(at: At, start: Index, extent: int) -> None:
        origin = (*at, start, *[0] * (len(shape) - tile.axis - 1))
        step([Vector(origin, offsets) for offsets in tile.vectors(shape, extent)])

    tiles(b, shape[: tile.axis], shape[tile.axis], tile.extent, each, is_parallel=is_parallel)
