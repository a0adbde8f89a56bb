"""How a kernel's loops are ordered, tiled and vectorised on a machine."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from outjax.codegen import arrays, kernels
from outjax.codegen.arrays import Array, Expr, View
from outjax.codegen.kernels import Kernel, Reduce
from outjax.codegen.loops.ir import Buffer
from outjax.codegen.machine import Machine
from outjax.ir import Dim, Shape
from outjax.ir.sizes import estimated_size, is_symbolic

Offsets = tuple[tuple[int, ...], ...]  # an index for each lane of a vector

_LONG = 1024  # what a free size is taken to be, when loops are ordered
_LEAST_TRANSPOSED = 256  # elements; fewer are shuffled as they lie in registers
_HEAVY = 30  # instructions an element, beyond which unrolling only lengthens the code


class Tile(NamedTuple):
    """A loop nest's body takes `extent` indices of `axis`, and all of the later axes.

    Those elements are cut into vectors in order, starting anew at each row if `by_rows`.
    """

    axis: int
    extent: int
    lanes: int
    by_rows: bool

    def vectors(self, shape: Shape, extent: int) -> tuple[Offsets, ...]:
        tile = (1,) * self.axis + (extent, *shape[self.axis + 1 :])
        return _cut(tile, self.lanes, self.by_rows)


class Across(NamedTuple):
    """Vectors run along the last reduced axis, for `rows` results at a time."""

    lanes: int
    rows: int


@functools.lru_cache(maxsize=4096)
def _cut(tile: tuple[int, ...], lanes: int, by_rows: bool) -> tuple[Offsets, ...]:
    points = tuple(itertools.product(*map(range, tile)))
    row = tile[-1] if by_rows else len(points)
    return tuple(
        points[start : min(start + lanes, first + row)]
        for first in range(0, len(points), row)
        for start in range(first, first + row, lanes)
    )


@functools.lru_cache(maxsize=1 << 14)
def positions(strides: tuple[Dim, ...], offsets: Offsets) -> tuple[Dim, ...]:
    return tuple(sum(n * stride for n, stride in zip(at, strides) if n) for at in offsets)


@functools.lru_cache(maxsize=1 << 14)
def _access_cost(places: tuple[Dim, ...], lanes: int, is_store: bool = False) -> float:
    """About how many instructions move these elements between memory and one vector."""
    if any(map(is_symbolic, places)):
        return 2 * len(places)
    runs = 1 + sum(later != earlier + 1 for earlier, later in itertools.pairwise(places))
    if runs == 1:
        return 2 * len(places).bit_count() - 1
    if is_store:
        return 2 * runs
    span, distinct = max(places) - min(places) + 1, len(set(places))
    if distinct == 1:
        return 1
    return min(2 * runs, 2 + 2 * (span > lanes) if span <= 2 * lanes else 2 * distinct)


def _length(size: Dim) -> int:
    return _LONG if is_symbolic(size) else size


def widest(*operands: Array) -> int:
    """The bytes of the widest dtype anywhere in these arrays."""
    pending, seen = list(operands), set(operands)
    while pending:
        x = pending.pop()
        if x.dtype.itemsize == 8:
            return 8
        if isinstance(x, Expr):
            pending += set(x.operands) - seen
            seen.update(x.operands)
    return 4


def merged_shape(shape: Shape, strides: Sequence[Sequence[Dim]]) -> list[Dim]:
    """As few axes as all the strides allow, and at least one."""
    merged: list[Dim] = []
    previous = None
    for axis, length in enumerate(shape):
        if length == 1:
            continue
        if previous is not None and all(x[previous] == x[axis] * length for x in strides):
            merged[-1] *= length
        else:
            merged.append(length)
        previous = axis
    return merged or [1]


def own_axes(kernel: Kernel) -> int:
    """How many leading axes the target and the value have in common."""
    extra = {kernels.RunningSum: 1, kernels.Transform: 2, kernels.Butterfly: 2}.get(type(kernel), 0)
    return len(kernel.target.shape) - extra


def permuted(kernel: Any, order: Sequence[int]) -> Any:
    """With its leading axes in this order."""
    return kernels.with_arrays(
        kernel, lambda x: arrays.permute(x, [*order, *range(len(order), len(x.shape))])
    )


def merged(kernel: Any) -> Any:
    """With its axes in the target's order in memory, and as few of them as can be."""
    count, strides = own_axes(kernel), kernel.target.layout.strides
    if count > 1:
        kernel = permuted(kernel, sorted(range(count), key=lambda n: -abs(_length(strides[n]))))
    kept = kernel.target.shape[:count]
    shape = merged_shape(kept, [view.layout.strides for view in kernels.views_of(kernel)])
    kernel = kernels.with_arrays(kernel, lambda x: arrays.reshape(x, (*shape, *x.shape[count:])))
    if not isinstance(kernel, Reduce):
        return kernel
    inner = [view.layout.strides[len(shape) :] for view in kernel.value.views]
    reduced = merged_shape(kernel.reduced, inner)
    return replace(kernel, value=arrays.reshape(kernel.value, (*shape, *reduced)))


class _Pattern(NamedTuple):
    """All that the choice of a tile depends on, so that it can be cached."""

    shape: Shape
    repeats: int  # how often `inner` is read for each element of the target
    inner: tuple[tuple[Dim, ...], ...]
    weight: int
    target: tuple[Dim, ...]
    lanes: int
    most_vectors: int


def _tile_cost(pattern: _Pattern, tile: Tile) -> float:
    """Instructions for each element of the target."""
    vectors, loads, cost = tile.vectors(pattern.shape, tile.extent), set[tuple](), 0.0
    for offsets in vectors:
        loads.update((n, positions(x, offsets)) for n, x in enumerate(pattern.inner))
        cost += _access_cost(positions(pattern.target, offsets), pattern.lanes, True)
    each = pattern.weight * len(vectors) + sum(_access_cost(x, pattern.lanes) for _, x in loads)
    is_looped = tile.axis or tile.extent != pattern.shape[0]
    return (cost + pattern.repeats * each + 2 * is_looped) / sum(map(len, vectors))


def _tile(pattern: _Pattern, by_rows: bool) -> Tile:
    shape, lanes = pattern.shape, pattern.lanes
    axis, trailing = len(shape) - 1, 1

    def count(extent: int) -> int:
        if by_rows and axis < len(shape) - 1:
            return extent * trailing // shape[-1] * -(-shape[-1] // lanes)
        return -(-extent * trailing // lanes)

    while axis and count(_length(shape[axis])) <= pattern.most_vectors:
        trailing *= shape[axis]
        axis -= 1
    extent = _length(shape[axis])
    if count(extent) > pattern.most_vectors:
        # Several vectors a trip hide latency, which in a long expression is hidden anyway.
        wanted = 1 if pattern.weight > _HEAVY else 2 if pattern.repeats == 1 else 4
        wanted = min(wanted, pattern.most_vectors)
        extent = max(n for n in range(1, wanted * lanes + 1) if n == 1 or count(n) <= wanted)
    return Tile(axis, extent, lanes, by_rows)


def _turned(pattern: _Pattern, order: Sequence[int]) -> _Pattern:
    def moved(values: Sequence[Dim]) -> tuple[Dim, ...]:
        return tuple(values[axis] for axis in order)

    inner = tuple(map(moved, pattern.inner))
    return pattern._replace(shape=moved(pattern.shape), inner=inner, target=moved(pattern.target))


@functools.lru_cache(maxsize=4096)
def _best_tile(pattern: _Pattern) -> tuple[float, tuple[int, ...], Tile]:
    """Its cost, and the order of the axes that it is for."""
    rank, choices = len(pattern.shape), []
    for last in reversed(range(rank)) if pattern.lanes > 1 else [rank - 1]:
        order = (*(axis for axis in range(rank) if axis != last), last)
        turned = _turned(pattern, order)
        tiles = [_tile(turned, by_rows) for by_rows in (True, False)[:rank]]
        choices += [(_tile_cost(turned, tile), order, tile) for tile in tiles]
    return min(choices, key=lambda choice: choice[0])


def _in_memory(array: Array) -> list[View]:
    return [view for view in array.views if isinstance(view.source, Buffer)]


def tiled(kernel: Any, machine: Machine) -> tuple[Any, Tile, float]:
    """A merged kernel with vectors along its target's axes, and what that costs an element."""
    count, operands = own_axes(kernel), kernels.arrays_of(kernel).values()
    repeats = estimated_size(kernel.value.shape[count:])
    is_heavy, is_wide = kernel.value.weight > _HEAVY, len(kernel.target.shape) == count + 2
    pattern = _Pattern(
        kernel.target.shape[:count],
        repeats,
        tuple(view.layout.strides[:count] for view in _in_memory(kernel.value)),
        kernel.value.weight + (repeats > 1) * (_HEAVY * (is_heavy or is_wide) or 1),
        kernel.target.layout.strides[:count],
        machine.lanes(widest(*operands)),
        1 if machine.for_size or is_wide else 2 if is_heavy else 8,
    )
    cost, order, tile = _best_tile(pattern)
    return permuted(kernel, order), tile, cost


def is_transposed(view: View) -> bool:
    """Whether its neighbours in memory lie along the last axis but one."""
    down, across = view.layout.strides[-2:]
    return isinstance(view.source, Buffer) and down == 1 and across not in (0, 1)


def transposing(kernel: kernels.Map, machine: Machine) -> tuple[kernels.Map, int] | None:
    """A map that is best done in squares, which are turned in registers, and their side."""
    if machine.lanes(4) == 1 or estimated_size(kernel.target.shape) < _LEAST_TRANSPOSED:
        return None
    kernel = merged(kernel)
    *others, last = range(len(kernel.target.shape))
    for axis in others if kernel.target.layout.strides[last] == 1 else ():
        turned = permuted(kernel, [*(n for n in others if n != axis), axis, last])
        side = min(machine.lanes(widest(kernel.value)), *map(_length, turned.target.shape[-2:]))
        if side >= min(4, machine.lanes(8)) and any(map(is_transposed, turned.value.views)):
            return turned, 1 << (side.bit_length() - 1)
    return None


def lanes_along(kernel: kernels.RunningSum, machine: Machine) -> int:
    """Of vectors along a running sum that is long and contiguous, or else 0."""
    lanes = machine.lanes(widest(kernel.value))
    is_long = _length(kernel.target.shape[-1]) >= 2 * lanes > 2
    return lanes if is_long and abs(_length(kernel.target.layout.strides[-1])) == 1 else 0


def reduction_schedule(kernel: Reduce, machine: Machine) -> tuple[Reduce, Tile | Across, float]:
    """With what it costs an element of the target."""
    along, tile, cost = tiled(kernel, machine)
    schedule: Tile | Across = tile
    kept, views = len(kernel.target.shape), _in_memory(kernel.value)
    for axis in range(kept, len(kernel.value.shape)) if tile.lanes > 1 else ():
        length = _length(kernel.value.shape[axis])
        lanes = min(tile.lanes, 1 << (length - 1).bit_length())
        offsets = tuple((n,) for n in range(min(lanes, length)))
        reads = (positions((view.layout.strides[axis],), offsets) for view in views)
        each = 1 + kernel.value.weight + sum(_access_cost(x, tile.lanes) for x in reads)
        vectors = estimated_size(kernel.reduced) / estimated_size([kernel.value.shape[axis]])
        vectors *= -(-estimated_size([kernel.value.shape[axis]]) // lanes)
        if length >= 4 and (across := vectors * each + 2 * math.log2(lanes) + 1) < cost:
            order = [*(n for n in range(len(kernel.value.shape)) if n != axis), axis]
            along, cost = replace(kernel, value=arrays.permute(kernel.value, order)), across
            rows = 1 if kernel.value.weight > _HEAVY else min(4, _length(kernel.target.shape[-1]))
            schedule = Across(lanes, rows)
    return along, schedule, cost
