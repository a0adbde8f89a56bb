"""Scheduling a large product: packed weights, a register tile, and an order for the caches.

A product's axes are batch axes, rows, columns and lanes. The left factor varies along the rows,
and the right one along the columns and lanes. In a depthwise convolution the left does too.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from outjax import ops
from outjax.codegen import arrays, kernels, schedules
from outjax.codegen.arrays import Array, Expr, Layout, View
from outjax.codegen.fusion.region import Region
from outjax.codegen.kernels import Kernel, Loop, Pack, Product, Reduce, Repeat, Step
from outjax.codegen.loops.ir import Buffer, Storage
from outjax.codegen.machine import Machine
from outjax.ir import Dim, Type
from outjax.ir.sizes import estimated_size, is_static, is_symbolic, surely_le

# Weights are packed in panels of this many bytes of the result, alike for every machine.
_PANEL_BYTES = 64
_LEAST_WORK = 512
_LEAST_REUSE = 8  # rows, for it to pay to pack a factor at run time
_MOST_ROWS = 14
_MOST_SCATTERED_ROWS = 8  # each takes a register for its address
_LEAST_PREFETCHED = 1 << 17  # bytes
_LATENCY = 8  # products in flight that keep the multipliers busy
_FARTHEST_ROW = 1024  # bytes between the steps of a sum, beyond which they fight for cache sets

Packed = dict[tuple, Buffer]
Allocate = Callable[[Type], View]


class Blocking(NamedTuple):
    """Of a kernel whose axes are `batch` axes, `row_axes`, at least one of columns, and lanes."""

    batch: int
    row_axes: int  # counted as one
    rows: int  # of the register tile
    columns: int  # of the register tile, along the last column axis
    lanes: int
    rows_outside: bool  # otherwise a panel of the right factor stays in the cache for all rows
    prefetches: bool


def _varies(x: Array, axis: int) -> bool:
    return any(view.layout.strides[axis] != 0 for view in x.views)


def _is_contiguous(x: Array, axis: int) -> bool:
    return all(view.layout.strides[axis] in (0, 1) for view in x.views)


def _is_fixed(x: Array) -> bool:
    return all(
        view.is_weight
        and not view.layout.terms
        and is_static([view.layout.offset, *view.layout.strides])
        for view in x.views
        if isinstance(view.source, Buffer | arrays.Source)
    ) and is_static(n for axis, n in enumerate(x.shape) if _varies(x, axis))


def _factors(kernel: Reduce) -> tuple[Any, Any]:
    assert isinstance(kernel.value, Expr)
    left, right = kernel.value.operands
    return left, right


def _with_factors(kernel: Reduce, left: Array, right: Array) -> Reduce:
    return replace(kernel, value=Expr(ops.mul, (left, right), kernel.value.dtype))


def nbytes(x: Array) -> int:
    return max(
        estimated_size(n for n, stride in zip(x.shape, view.layout.strides) if stride != 0)
        * view.dtype.itemsize
        for view in x.views
    )


def _oriented(kernel: Reduce, least: int) -> Reduce | None:
    """With the axis for the lanes last, and the factor to pack on the right."""
    shape = kernel.target.shape
    for axis in reversed(range(len(shape))):
        if surely_le(shape[axis] + 1, least):
            continue
        left, right = sorted(
            _factors(kernel), key=lambda x: (_varies(x, axis), _is_fixed(x), -nbytes(x))
        )
        rows = estimated_size(n for at, n in enumerate(shape) if not _varies(right, at))
        can_pack = _is_fixed(right) or rows >= _LEAST_REUSE
        is_natural = axis == len(shape) - 1 or _is_fixed(right)
        if is_natural and _is_contiguous(left, axis) and (can_pack or _is_contiguous(right, axis)):
            order = [*(n for n in range(len(shape)) if n != axis), axis]
            return schedules.permuted(_with_factors(kernel, left, right), order)
    return None


def _in_panels(kernel: Reduce, panel: int) -> tuple[list[Reduce], list[Reduce]]:
    """The last axis split in two, and any kernel for the elements that fill no panel."""
    axis = len(kernel.target.shape) - 1
    length = kernel.target.shape[axis]

    def part(start: Dim, count: Dim) -> Reduce:
        def cut(x: Array) -> Array:
            return arrays.window(
                x, [0] * axis + [start], (*x.shape[:axis], count, *x.shape[axis + 1 :])
            )

        return kernels.with_arrays(kernel, cut)

    def split(whole: Reduce, count: Dim, width: int) -> Reduce:
        return kernels.with_arrays(whole, lambda x: arrays.split(x, axis, count, width))

    if surely_le(length, panel) and not is_symbolic(length):
        return [split(kernel, 1, length)], []
    main, rest = split(kernel, length // panel, panel), length % panel
    if is_symbolic(length):
        return [main], [part(length - rest, rest)] * (rest != 0)
    # The last panel overlaps the one before, and computes some results again.
    return [main, *[split(part(length - panel, panel), 1, panel)] * (rest != 0)], []


def _packed_layout(view: View, order: Sequence[int]) -> tuple[list[int], Layout]:
    """The axes along which the view varies, and its layout once those lie in this order."""
    axes = [axis for axis in order if view.layout.strides[axis] != 0]
    strides = dict(zip(axes, Layout.dense([view.shape[axis] for axis in axes]).strides))
    return axes, Layout(view.shape, tuple(strides.get(axis, 0) for axis in range(len(view.shape))))


def _packed_weights(view: View, order: Sequence[int], packed: Packed) -> View:
    if not view.is_weight:
        return view
    axes, layout = _packed_layout(view, order)
    shape, strides = ([x[axis] for axis in axes] for x in (view.shape, view.layout.strides))
    key = (view.source, view.layout.offset, *shape, *strides)
    if key not in packed:
        assert view.buffer.data is not None
        elements = np.ascontiguousarray(view.buffer.data).reshape(-1)[view.layout.offset :]
        steps = [stride * view.dtype.itemsize for stride in strides]
        data = np.lib.stride_tricks.as_strided(elements, shape, steps, writeable=False)
        packed[key] = Buffer(view.dtype, data.size, Storage.WEIGHT, data)
    return View(packed[key], view.dtype, layout)


def _packed(kernel: Reduce, packed: Packed, allocate: Allocate) -> list[Kernel]:
    """The right factor in the order in which it is read, after any kernel that puts it so."""
    (left, right), lanes = _factors(kernel), len(kernel.target.shape) - 1
    order = [*range(lanes), *range(lanes + 1, len(right.shape)), lanes]
    if _is_fixed(right):
        right = arrays.with_views(right, lambda view: _packed_weights(view, order, packed))
        return [_with_factors(kernel, left, right)]
    rows = estimated_size(
        n for axis, n in enumerate(kernel.target.shape) if not _varies(right, axis)
    )
    step = max(abs(estimated_size([view.layout.strides[-1]])) for view in right.views)
    is_far = step * right.dtype.itemsize >= _FARTHEST_ROW and rows >= 4 * _LEAST_REUSE
    if not isinstance(right, View) or (_is_contiguous(right, lanes) and not is_far):
        return [kernel]
    axes, layout = _packed_layout(right, order)
    copy = allocate(Type(tuple(right.shape[axis] for axis in axes), right.dtype))
    reader = View(copy.source, copy.dtype, layout._replace(terms=copy.layout.terms))
    return [Pack(copy, arrays.permute(right, axes)), _with_factors(kernel, left, reader)]


def _pack(kernel: Reduce, packed: Packed, allocate: Allocate) -> Sequence[Kernel]:
    value = kernel.value
    if kernel.combine is not ops.add or not isinstance(value, Expr) or value.op is not ops.mul:
        return [kernel]
    panel = _PANEL_BYTES // max(value.dtype.itemsize, 4)
    is_small = is_static(value.shape) and math.prod(value.shape) < _LEAST_WORK
    if is_small or value.operands[0] is value.operands[1]:
        return [kernel]
    if (oriented := _oriented(schedules.merged(kernel), panel // 2)) is None:
        return [kernel]
    panels, rest = _in_panels(oriented, panel)
    products = (Product(**vars(each), has_weights=_is_fixed(_factors(each)[1])) for each in panels)
    return [*(step for each in products for step in _packed(each, packed, allocate)), *rest]


def _hoisted(loop: Repeat | Loop) -> list[Step]:
    """A factor that is the same on every trip is packed once, before the loop."""
    written = {x.target.source for x in kernels.walk([loop]) if isinstance(x, Kernel)}
    own = (loop.counter, loop.worker) if isinstance(loop, Repeat) else ()

    def is_invariant(step: Step) -> bool:
        if not isinstance(step, Pack) or any(view.source in written for view in step.value.views):
            return False
        variables = (x for view in kernels.views_of(step) for x, _ in view.layout.terms)
        return all(
            x.source not in written if isinstance(x, View) else x not in own for x in variables
        )

    body = [step for step in loop.body if not is_invariant(step)]
    return [*filter(is_invariant, loop.body), replace(loop, body=body)]


def pack_products(steps: Sequence[Step], packed: Packed, region: Region) -> list[Step]:
    """Large products become `Product`s. Nothing here depends on the machine's vectors."""
    done: list[Step] = []
    for step in steps:
        if kernels.bodies_of(step):
            inner = region.inner(worker=getattr(step, "worker", None))
            step = kernels.with_bodies(
                step, functools.partial(pack_products, packed=packed, region=inner)
            )
        if isinstance(step, Repeat | Loop):
            done += _hoisted(step)
            continue
        done += _pack(step, packed, region.allocate) if isinstance(step, Reduce) else [step]
    return done


def _tile_time(rows: int, vectors: int, is_depthwise: bool) -> float:
    """For one step of the sum, in the time of one product."""
    products = rows * vectors
    loads = products / 2 + vectors if is_depthwise else rows + vectors
    return max(products, loads, _LATENCY) + 0.2 * loads + 0.5


def _register_tile(
    rows: Dim, columns: Dim, vectors: int, most_rows: int, machine: Machine, is_depthwise: bool
) -> tuple[float, int, int]:
    """The time, rows and columns of the best tile. Each column has this many vectors."""

    def pieces(length: Dim, size: int) -> list[tuple[int, int]]:
        if is_symbolic(length):
            return [(estimated_size([length]) * 4 // size, size), ((size - 1) // 2, 1)]
        return [(length // size, size), (length % size > 0, length % size)]

    def time(height: int, width: int) -> float:
        return sum(
            across * down * _tile_time(m, n * vectors, is_depthwise)
            for down, m in pieces(rows, height)
            for across, n in pieces(columns, width)
        )

    def fits(height: int, width: int) -> bool:
        held = height * width * vectors
        operands = held if is_depthwise else width * vectors * (height > 1)
        # Compilers spill when all of 32 registers are needed.
        spare = 1 + (not machine.has_fma) + 2 * (machine.registers > 16)
        return held + operands + spare <= machine.registers

    heights = [m for m in range(1, most_rows + 1) if m == 1 or not surely_le(rows, m - 1)]
    widths = [n for n in range(1, 9) if n == 1 or not surely_le(columns, n - 1)]
    tiles = [(m, n) for m in heights for n in widths if fits(m, n)] or [(1, 1)]
    return min((time(m, n), m, n) for m, n in tiles)


def _grouped(kernel: Reduce) -> tuple[Reduce, list[Dim], list[Dim], list[Dim]]:
    """With its batch, row and column axes together and merged, and the lengths of each kind."""
    (left, right), lanes = _factors(kernel), len(kernel.target.shape) - 1
    rows = [axis for axis in range(lanes - 1) if not _varies(right, axis)]
    columns = [n for n in range(lanes - 1) if n not in rows and not _varies(left, n)] + [lanes - 1]
    batch = [axis for axis in range(lanes) if axis not in rows + columns]
    kernel = schedules.permuted(kernel, [*batch, *rows, *columns, lanes])
    strides, shape = [view.layout.strides for view in kernels.views_of(kernel)], kernel.target.shape
    cuts = (0, len(batch), len(batch) + len(rows), lanes)
    groups = [
        schedules.merged_shape(shape[start:end], [x[start:end] for x in strides])
        for start, end in itertools.pairwise(cuts)
    ]
    kept = (*groups[0], *groups[1], *groups[2], shape[-1])
    inner = [view.layout.strides[lanes + 1 :] for view in kernel.value.views]
    value = arrays.reshape(kernel.value, (*kept, *schedules.merged_shape(kernel.reduced, inner)))
    ends = {name: arrays.reshape(getattr(kernel, name), kept) for name in ("target", "epilogue")}
    return replace(kernel, value=value, **ends), groups[0], groups[1], groups[2]


def blocked(kernel: Any, machine: Machine) -> tuple[Reduce, Blocking]:
    lanes = machine.lanes(schedules.widest(*kernels.arrays_of(kernel).values()))
    last, panel = len(kernel.target.shape) - 1, kernel.target.shape[-1]
    is_depthwise = _varies(_factors(kernel)[0], last)
    # With few or narrow registers, a tile is only a part of a panel wide.
    width = max(lanes * (machine.registers // 8 if machine.registers > 16 or lanes == 1 else 2), 2)
    if panel > width and panel % width == 0:
        kernel = kernels.with_arrays(kernel, lambda x: arrays.split(x, last, panel // width, width))
    kernel, batch, rows, columns = _grouped(kernel)
    vectors = -(-kernel.target.shape[-1] // lanes)
    most = 2 if machine.for_size else _MOST_ROWS

    def best(length: Dim, most_rows: int) -> tuple[float, int, int]:
        across = 1 if machine.for_size else columns[-1]
        return _register_tile(length, across, vectors, most_rows, machine, is_depthwise)

    time, height, breadth = best(rows[-1], most)
    row_axes = 1
    if len(rows) > 1 and not is_depthwise:
        flat = best(math.prod(rows), min(most, _MOST_SCATTERED_ROWS))
        if 1.03 * flat[0] < time * estimated_size(rows[:-1]):
            (_, height, breadth), row_axes = flat, len(rows)
    left, right = _factors(kernel)
    is_cached = nbytes(right) <= machine.l2_bytes // 2
    rows_outside = is_cached and (
        is_depthwise or nbytes(left) + nbytes(kernel.target) > 4 * nbytes(right)
    )
    count = len(batch) + len(rows) - row_axes
    # Only whole panels lie one after another. Large weights come from memory at each call.
    is_cold = kernel.target.shape[-1] == panel and nbytes(right) >= _LEAST_PREFETCHED
    is_fixed = is_static(kernel.target.shape) and kernel.has_weights
    prefetches = is_cold and is_fixed and not rows_outside and not is_depthwise
    return kernel, Blocking(count, row_axes, height, breadth, lanes, rows_outside, prefetches)
