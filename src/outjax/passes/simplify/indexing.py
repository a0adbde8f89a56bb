"""Picking the cheapest way to index, and dropping guards that are proved idle."""

import numpy as np

from outjax import ops
from outjax.ir import Builder, Node, Rewrites
from outjax.ir.types import I32
from outjax.passes.analysis import lies_within
from outjax.passes.matching import constant_of, is_unit_reshape, replaced, reshaped, sliced, splat

RULES = Rewrites()


def _counts_through(indices: Node, length: object) -> bool:
    return indices.op is ops.iota and indices.size == length


@RULES.on(ops.cumsum)
def _running_count(b: Builder, node: Node) -> Node | None:
    axis = node.attrs["axis"]
    if splat(node.inputs[0]) != 1 or node.dtype != I32 or node.attrs["reverse"]:
        return None
    counting = b(ops.iota, length=node.shape[axis], dtype=I32)
    counting = reshaped(b, counting, replaced((1,) * node.rank, axis, node.shape[axis]))
    return b(ops.broadcast, b(ops.add, counting, 1), shape=node.shape)


@RULES.on(ops.clamp_into)
def _clamp_as_bounds(b: Builder, node: Node) -> Node:
    last = b(ops.free_size, value=node.attrs["last"], dtype=I32)
    return b(ops.minimum, b(ops.maximum, *node.inputs, 0), last)


@RULES.on(ops.take)
def _take_in_range(b: Builder, node: Node) -> Node | None:
    (x, indices, _), axis = node.inputs, node.attrs["axis"]
    if lies_within(indices, 0, x.shape[axis] - 1) or _counts_through(indices, x.shape[axis]):
        return b(ops.lookup, x, indices, axis=axis)
    return None


@RULES.on(ops.scatter)
def _scatter_in_range(b: Builder, node: Node) -> Node | None:
    x, rows, _ = node.inputs
    if rows.rank == 1 and lies_within(rows, 0, x.shape[0] - 1):
        return b(ops.scatter_rows, *node.inputs, **node.attrs)
    return None


@RULES.on(ops.lookup)
def _lookup(b: Builder, node: Node) -> Node | None:
    (x, indices), axis = node.inputs, node.attrs["axis"]
    if splat(x) is not None:
        return b(ops.broadcast, b.constant(splat(x), x.dtype), shape=node.shape)
    if _counts_through(indices, x.shape[axis]):
        return x
    known = constant_of(indices)
    if known is None:
        return None
    steps = np.diff(known.ravel())
    step = int(steps[0]) if steps.size else 1
    if step <= 0 or (steps != step).any():
        return None
    return reshaped(b, sliced(b, x, axis, int(known.flat[0]), known.size, step), node.shape)


def _fixed_starts(starts: tuple[Node, ...]) -> tuple | None:
    values = tuple(x.attrs["value"] if x.op is ops.free_size else splat(x) for x in starts)
    return None if any(value is None for value in values) else values


@RULES.on(ops.dynamic_slice)
def _dynamic_slice(b: Builder, node: Node) -> Node | None:
    x = node.inputs[0]
    if (starts := _fixed_starts(node.inputs[1:])) is None:
        return None
    return b(ops.strided_slice, x, starts=starts, sizes=node.shape, strides=(1,) * x.rank)


@RULES.on(ops.dynamic_update_slice)
def _whole_update(b: Builder, node: Node) -> Node | None:
    x, update = node.inputs[:2]
    if 0 in update.shape:
        return x
    return update if update.shape == x.shape else None


@RULES.on(ops.add, ops.sub, ops.minimum)
def _size_arithmetic(b: Builder, node: Node) -> Node | None:
    """Sums of free sizes are free sizes, and an index that counts through one needs no clamp."""
    x, y = node.inputs
    if node.dtype != I32 or ops.free_size not in (x.op, y.op):
        return None
    if node.op is ops.minimum and y.op is ops.free_size:
        counting = x.inputs[0] if is_unit_reshape(x) else x
        if _counts_through(counting, y.attrs["value"] + 1):
            return x
    if node.op in (ops.add, ops.sub) and (sizes := _fixed_starts(node.inputs)):
        total = sizes[0] + sizes[1] if node.op is ops.add else sizes[0] - sizes[1]
        return b(ops.free_size, value=total, dtype=I32)
    return None
