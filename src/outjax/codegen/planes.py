"""Storing arrays of short vectors, such as points in space, as one plane for each component.

Vectors then run along the points, and a sum or a broadcast over the components needs no shuffles.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from outjax.codegen import arrays, kernels, schedules
from outjax.codegen.arrays import Layout, View
from outjax.codegen.kernels import Loop, Map, Reduce, Repeat, Step
from outjax.codegen.loops.cost import GUESSED_TRIPS
from outjax.codegen.loops.ir import Buffer, Storage
from outjax.codegen.machine import Machine
from outjax.ir.sizes import estimated_size, is_static

_MOST_COMPONENTS, _FEWEST_POINTS = 15, 16
_LEAST_GAIN = 1.25  # the costs are rough

Widths = Mapping[Any, int]  # the components of each buffer that is stored in planes


def _in_planes(layout: Layout, size: int, width: int) -> Layout | None:
    """None if an axis runs on from one point's components to the next's."""
    scales = [scale for _, scale in layout.terms]
    if not is_static([layout.offset, *layout.shape, *layout.strides, *scales]):
        return None
    points, (point, component) = size // width, divmod(layout.offset, width)
    spans = [(n - 1) * stride for n, stride in zip(layout.shape, layout.strides) if stride % width]
    first, last = (component + sum(side(span, 0) for span in spans) for side in (min, max))
    if first < 0 or last >= width or any(scale % width for scale in scales):
        return None
    strides = tuple(x * points if x % width else x // width for x in layout.strides)
    terms = tuple((variable, scale // width) for variable, scale in layout.terms)
    return Layout(layout.shape, strides, component * points + point, terms)


def _moved(step: Step, widths: Widths) -> Any:
    def move(view: View) -> View:
        if view.source not in widths:
            return view
        layout = _in_planes(view.layout, view.buffer.size, widths[view.source])
        assert layout
        return View(view.source, view.dtype, layout)

    if not any(view.source in widths for view in kernels.views_of(step)):
        return step
    return kernels.with_arrays(step, lambda x: arrays.with_views(x, move))


def _counted(steps: Sequence[Step], runs: int = 1) -> Iterator[tuple[Step, int]]:
    """Every step, with about how often it runs."""
    for step in steps:
        yield step, runs
        trips = step.typical_trips if isinstance(step, Loop) else 1
        if isinstance(step, Repeat):
            trips = GUESSED_TRIPS if isinstance(step.count, View) else estimated_size([step.count])
        for body in kernels.bodies_of(step).values():
            yield from _counted(body, runs * trips)


def _width(buffer: Buffer, views: Sequence[View]) -> int:
    """The components of a point, or 0 unless all the views can follow them into planes."""
    strides = (abs(x) for view in views for x in view.layout.strides if type(x) is int)
    width = min((x for x in strides if x > 1), default=0)
    if not 0 < width <= min(_MOST_COMPONENTS, buffer.size // _FEWEST_POINTS) or buffer.size % width:
        return 0
    return width if all(_in_planes(x.layout, buffer.size, width) for x in views) else 0


def _candidates(steps: Sequence[Step]) -> Widths:
    views: dict[Buffer, list[View]] = collections.defaultdict(list)
    fixed: set[object] = set()
    for step in steps:
        for view in kernels.views_of(step):
            fixed.update(x.source for x, _ in view.layout.terms if isinstance(x, View))
            if type(step) not in (Map, Reduce):
                fixed.add(view.source)
            elif isinstance(view.source, Buffer) and view.source.storage is Storage.SCRATCH:
                views[view.source].append(view)
    free = (x for x in views if x not in fixed and is_static([x.size]))
    return {x: width for x in free if (width := _width(x, views[x]))}


def _cost(kernel: Map | Reduce, machine: Machine) -> float:
    schedule: Any = schedules.reduction_schedule if isinstance(kernel, Reduce) else schedules.tiled
    return schedule(schedules.merged(kernel), machine)[2] * estimated_size(kernel.target.shape)


def _groups(touched: Mapping[Any, Sequence[Buffer]]) -> Iterator[list[Any]]:
    """The kernels that are linked by their buffers."""
    users = collections.defaultdict(list)
    for kernel, buffers in touched.items():
        for buffer in buffers:
            users[buffer].append(kernel)
    while users:
        pending, group = users.popitem()[1], dict[Any, None]()
        while pending:
            group[kernel := pending.pop()] = None
            pending += (other for buffer in touched[kernel] for other in users.pop(buffer, ()))
        yield [*group]


def store_in_planes(steps: list[Step], machine: Machine) -> list[Step]:
    """Buffers that meet in a kernel change together, if that makes their kernels cheaper."""
    runs: dict[Any, int] = dict(_counted(steps))
    widths = _candidates([*runs]) if machine.lanes(4) > 1 else {}
    touched = {x: [v.buffer for v in kernels.views_of(x) if v.source in widths] for x in runs}
    moved: dict[Step, Step] = {}
    for group in _groups(touched):
        after = {kernel: _moved(kernel, widths) for kernel in group}
        old = sum(runs[x] * _cost(x, machine) for x in group)
        if _LEAST_GAIN * sum(runs[x] * _cost(after[x], machine) for x in group) < old:
            moved |= after

    def rebuilt(steps: Sequence[Step]) -> list[Step]:
        return [moved.get(step) or kernels.with_bodies(step, rebuilt) for step in steps]

    return rebuilt(steps)
