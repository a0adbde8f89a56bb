"""Joining a sum to the elementwise work that follows it, so that the sum is never stored."""

import collections
import math
from collections.abc import Sequence
from dataclasses import replace

from outjax.codegen import arrays, kernels
from outjax.codegen.arrays import Array, Expr, View
from outjax.codegen.kernels import Kernel, Map, Reduce, Step, Transform
from outjax.codegen.loops.ir import Buffer, Storage
from outjax.ir.sizes import estimated_size

_FEWEST_ELEMENTS = 64  # fewer stay in registers anyway
_FURTHEST = 32  # steps between the two


def _uses(steps: Sequence[Step]) -> collections.Counter:
    """How many steps touch each buffer."""
    uses: collections.Counter = collections.Counter()
    for step in kernels.walk(steps):
        views = (view for x in kernels.arrays_of(step).values() for view in x.views)
        uses.update({view.source for view in views if isinstance(view.source, Buffer)})
    return uses


def _in_order_of(reader: Map, view: View) -> Map:
    """The reader with its axes in the order in which the view has them in memory."""
    strides = view.layout.strides
    order = sorted(range(len(strides)), key=lambda axis: -estimated_size([strides[axis]]))
    return kernels.with_arrays(reader, lambda x: arrays.permute(x, order))


def _joined(producer: Reduce | Transform, reader: Map) -> Step | None:
    source, shape = producer.target, producer.target.shape
    own = [view for view in reader.value.views if view.source is source.source]
    reader = _in_order_of(reader, own[0])
    written = reader.target.source
    if any(arrays.reads(x, written) for x in (producer.value, producer.epilogue, reader.value)):
        return None
    if not all(arrays.can_reshape(x, shape) for x in (reader.target, reader.value)):
        return None
    target, value = (arrays.reshape(x, shape) for x in (reader.target, reader.value))
    if isinstance(producer.value, Expr) and target.layout.strides[-1] not in (0, 1):
        return None  # each lane would be stored on its own
    if not all(arrays.is_same(v, source) for v in value.views if v.source is source.source):
        return None

    def substituted(view: View) -> Array:
        return producer.epilogue if view.source is source.source else view

    return replace(producer, target=target, epilogue=arrays.with_views(value, substituted))


def _disturbs(step: Step, producer: Kernel) -> bool:
    read = {view.source for view in kernels.views_of(producer) if isinstance(view.source, Buffer)}
    return any(isinstance(x, Kernel) and x.target.source in read for x in kernels.walk([step]))


def _fused(steps: Sequence[Step], uses: collections.Counter) -> list[Step]:
    done: list[Step | None] = []
    producers: dict[Buffer, int] = {}
    for step in steps:
        step = kernels.with_bodies(step, lambda body: _fused(body, uses))
        for view in step.value.views if isinstance(step, Map) else ():
            at = producers.get(view.source) if isinstance(view.source, Buffer) else None
            if at is None or len(done) - at > _FURTHEST:
                continue
            producer = done[at]
            assert isinstance(producer, Reduce | Transform) and isinstance(step, Map)
            is_whole = math.prod(view.shape) == math.prod(producer.target.shape)
            if not is_whole or any(x and _disturbs(x, producer) for x in done[at + 1 :]):
                continue
            if joined := _joined(producer, step):
                done[at], step = None, joined
                break
        if isinstance(step, Reduce | Transform):
            buffer = step.target.buffer
            is_private = buffer.storage is Storage.SCRATCH and uses[buffer] == 2
            if is_private and estimated_size(step.target.shape) >= _FEWEST_ELEMENTS:
                producers[buffer] = len(done)
        done.append(step)
    return [step for step in done if step]


def fuse_epilogues(steps: Sequence[Step]) -> list[Step]:
    return _fused(steps, _uses(steps))
