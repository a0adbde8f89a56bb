"""Long runs of maps as one loop, so that what each passes to the next stays in registers.

A map has one result, so a computation with two, such as a random generator's rounds, arrives as
many short maps.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from outjax.codegen import arrays, kernels, schedules
from outjax.codegen.arrays import View
from outjax.codegen.kernels import Kernel, Map, Step
from outjax.codegen.lower.nests import vectors_of
from outjax.codegen.lower.reader import Reader, Vector
from outjax.codegen.machine import Machine
from outjax.ir.sizes import surely_le

_FEWEST_MAPS, _MOST_STEPS = 8, 128
_VECTORS = 4  # side by side, to hide the latency of a long chain


class Chain(NamedTuple):
    """Maps over one axis of one length. Each touches a buffer of theirs at its own element."""

    maps: Sequence[Map]


def _flattened(step: Step, lanes: int) -> Map | None:
    """None unless it needs a loop, with operands that are contiguous or uniform."""
    if not isinstance(step, Map) or surely_le(math.prod(step.target.shape), 2 * lanes):
        return None
    if isinstance(step, kernels.Carry):
        return None
    shape = (math.prod(step.target.shape),)
    if not all(arrays.can_reshape(x, shape) for x in (step.target, step.value)):
        return None
    flat = kernels.with_arrays(step, lambda x: arrays.reshape(x, shape))
    layouts = [view.layout for view in kernels.views_of(flat)]
    is_known = not any(isinstance(at, View) for x in layouts for at, _ in x.terms)
    return flat if is_known and all(x.strides[0] in (0, 1) for x in layouts) else None


def _overlaps(first: Kernel, second: Kernel) -> Iterator[tuple[View, View]]:
    """The pairs of views of one buffer, of which at least one is written."""
    for writer, other in ((first, second), (second, first)):
        written = writer.target
        yield from ((written, x) for x in kernels.views_of(other) if x.source is written.source)


def _run(steps: Sequence[Step], flat: Mapping[Step, Map | None]) -> tuple[list[Step], list[Map]]:
    """The steps among the first maps that can go before them all, and those maps."""
    before: list[Step] = []
    maps: list[Map] = []
    for step in steps:
        own = flat[step]
        if not isinstance(step, Kernel):
            break
        overlaps = [pair for other in maps for pair in _overlaps(other, own or step)]
        is_alike = own and (not maps or own.target.shape == maps[0].target.shape)
        if own and is_alike and all(arrays.is_same(*pair) for pair in overlaps):
            maps.append(own)
        elif maps and not overlaps:
            before.append(step)
        else:
            break
    return before, maps


def chained(steps: Sequence[Step], machine: Machine) -> list[Step | Chain]:
    flat = {step: _flattened(step, machine.lanes(4)) for step in steps}
    done: list[Step | Chain] = []
    at = 0
    while at < len(steps):
        before, maps = _run(steps[at : at + _MOST_STEPS], flat)
        is_long = len(maps) >= _FEWEST_MAPS
        done += [*chained(before, machine), Chain(maps)] if is_long else [steps[at]]
        at += len(before) + len(maps) if is_long else 1
    return done


def lower_chain(reader: Reader, chain: Chain, is_parallel: bool) -> None:
    def step(vectors: list[Vector]) -> None:
        for each in chain.maps:
            for vector, value in zip(vectors, reader.read_interleaved(each.value, vectors)):
                reader.write(each.target, vector, value)

    b = reader.b
    lanes = b.machine.lanes(schedules.widest(*(x.value for x in chain.maps)))
    tile = schedules.Tile(0, lanes * (1 if b.machine.for_size else _VECTORS), lanes, False)
    vectors_of(b, chain.maps[0].target.shape, tile, step, is_parallel)
