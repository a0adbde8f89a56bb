"""Reading facts off nodes, for rules."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from outjax import ops
from outjax.ir import CONSTANT, Builder, Node, Shape
from outjax.ir.sizes import is_static
from outjax.ops.shapes import Axes


def unbroadcast(node: Node) -> Node:
    return node.inputs[0] if node.op is ops.broadcast else node


def is_constant(node: Node) -> bool:
    return unbroadcast(node).op is CONSTANT


def splat(node: Node) -> Any:
    """The Python scalar that a uniform constant holds, or None."""
    node = unbroadcast(node)
    return node.array.item() if node.op is CONSTANT and node.array.size == 1 else None


def constant_of(node: Node) -> np.ndarray | None:
    if node.op is CONSTANT:
        return node.array
    if is_constant(node) and is_static(node.shape):
        return np.broadcast_to(node.inputs[0].array, node.shape)
    return None


def without_units(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def real_axes(shape: Shape) -> list[int]:
    """The axes whose length is not 1."""
    return [axis for axis, size in enumerate(shape) if size != 1]


def is_unit_reshape(node: Node) -> bool:
    """Whether the node only adds or removes axes of length 1."""
    return node.op is ops.reshape and without_units(node.shape) == without_units(
        node.inputs[0].shape
    )


def is_plain_gather(node: Node) -> bool:
    """Whether every element of the result is one of its table's, and none a fill value."""
    return node.op is ops.lookup or (node.op is ops.take and node.attrs["clip"])


def inverse(order: Sequence[int]) -> Axes:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def reorders(shape: Shape, order: Sequence[int]) -> bool:
    """Whether a transpose moves any data."""
    moved = [axis for axis in order if shape[axis] != 1]
    return moved != sorted(moved)


def regroup(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """The runs of real axes that a reshape maps onto each other."""
    if 0 in old or math.prod(old) != math.prod(new):
        return None
    old_axes, new_axes = real_axes(old), real_axes(new)
    new_ends = list(itertools.accumulate(without_units(new), operator.mul))
    groups, old_start, new_start = [], 0, 0
    for end, count in enumerate(itertools.accumulate(without_units(old), operator.mul), 1):
        if count in new_ends:
            new_end = new_ends.index(count) + 1
            groups.append((old_axes[old_start:end], new_axes[new_start:new_end]))
            old_start, new_start = end, new_end
    return groups


def carried_shape(small: Shape, old: Shape, new: Shape) -> Shape | None:
    """The shape that broadcasts to `new` as `small` does to `old`, when `old` is reshaped."""
    groups = regroup(old, new)
    if not small or groups is None:
        return None if small else ()
    result = [1] * len(new)
    for old_axes, new_axes in groups:
        if all(small[axis] == old[axis] for axis in old_axes):
            for axis in new_axes:
                result[axis] = new[axis]
        elif any(small[axis] != 1 for axis in old_axes):
            return None
    return tuple(result)


def reshaped(b: Builder, x: Node, shape: Sequence[Any]) -> Node:
    return x if x.shape == tuple(shape) else b(ops.reshape, x, shape=tuple(shape))


def transposed(b: Builder, x: Node, order: Sequence[int]) -> Node:
    """A scalar, which broadcasts anyway, stays as it is."""
    return b(ops.transpose, x, order=tuple(order)) if x.rank else x


def sliced(b: Builder, x: Node, axis: int, start: Any, size: Any, stride: int = 1) -> Node:
    return b(
        ops.strided_slice,
        x,
        starts=replaced((0,) * x.rank, axis, start),
        sizes=replaced(x.shape, axis, size),
        strides=replaced((1,) * x.rank, axis, stride),
    )


def replaced(values: Sequence[Any], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])
