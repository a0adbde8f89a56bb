"""Resizing, and depth-to-space."""

import jax
import numpy as np
from jax import Array

from outjax import ops
from outjax.frontend import expand
from outjax.ir import CONSTANT, Builder, Dim, Graph, Node, Op, Rewrites
from outjax.ir.sizes import is_static, surely_le
from outjax.ir.types import is_float
from outjax.ops.images import image_shape
from outjax.ops.products import split_spec
from outjax.passes.matching import real_axes, regroup, replaced, reshaped, transposed

RULES = Rewrites()
# Products take in the repeats and transposes of their operands, so these wait for them.
AFTER_PRODUCTS = Rewrites()


def _resized(b: Builder, op: Op, x: Node, axis: int, length: Dim, method: str) -> Node:
    return b(op, x, shape=replaced(x.shape, axis, length), method=method)


@RULES.on(ops.lookup)
def _nearest(b: Builder, node: Node) -> Node | None:
    """By whole factors only: at others, runtimes break ties in other ways than JAX."""
    (x, indices), axis = node.inputs, node.attrs["axis"]
    if indices.op is not CONSTANT or indices.rank != 1 or x.rank < 3 or not is_float(x.dtype):
        return None
    length = x.shape[axis]
    if not is_static([length]) or indices.size <= length or indices.size % length:
        return None
    if (indices.array == np.repeat(np.arange(length), indices.size // length)).all():
        return _resized(b, ops.resize, x, axis, indices.size, "nearest")
    return None


def _before_repeats(b: Builder, node: Node) -> Node | None:
    """The array whose elements `node` repeats in place, along any of its axes."""
    expanded = node.inputs[0] if node.op is ops.reshape else node
    if expanded is node or expanded.op is not ops.broadcast or not expanded.inputs[0].rank:
        return None
    [small], shape = expanded.inputs, list(node.shape)
    runs = regroup(expanded.shape, node.shape) or []
    for old, new in runs:
        copies = [axis for axis in old if small.shape[axis] == 1]
        if copies and (len(new) > 1 or len(old) != 2 or copies != old[1:]):
            return None
        if copies:
            shape[new[0]] = small.shape[old[0]]
    counts = [new for old, new in zip(small.shape, expanded.shape) if old == 1]
    return reshaped(b, small, shape) if runs and is_static(counts) else None


@AFTER_PRODUCTS.on(ops.reshape)
def _repeated_pixels(b: Builder, node: Node) -> Node | None:
    if node.rank != 4 or not is_float(node.dtype) or not (x := _before_repeats(b, node)):
        return None
    for source in (x, _before_repeats(b, x)):
        changed = source and [n for n in range(4) if source.shape[n] != node.shape[n]]
        if source and changed in ([1, 2], [2, 3]):
            return b(ops.resize, source, shape=node.shape, method="nearest")
    return None


def _resize_vector(x: Array, *, length: Dim, method: str, antialias: bool) -> Array:
    return jax.image.resize(x, (length,), method, antialias=antialias)


def _interpolation(b: Builder, weights: Node, before: Dim, after: Dim) -> tuple[Op, str] | None:
    """Proposes that the weights are `jax.image.resize`'s, and verifies it by tracing that."""
    if weights.op is CONSTANT:
        if abs(float(weights.array[:, -1].sum()) - 1) > 0.01:
            return None
    elif weights.op not in (ops.select, ops.convert):
        return None
    stand_in = b(ops.broadcast, b.constant(1, weights.dtype), shape=(before,))
    grows = surely_le(before, after)
    proposals = [
        (ops.resize if grows else ops.filtered_resize, "linear", True),
        (ops.resize, "linear", False),
        (ops.filtered_resize, "cubic", True),
        *[(ops.filtered_resize, "cubic", False)] * grows,
    ]
    for op, method, antialias in proposals:
        attrs = {"length": after, "method": method, "antialias": antialias}
        if weights in Graph((), expand(b, _resize_vector, stand_in, **attrs)).nodes:
            return op, method
    return None


@RULES.on(ops.einsum)
def _interpolated(b: Builder, node: Node) -> Node | None:
    *terms, result = split_spec(node.attrs["spec"])
    for side in (0, 1):
        (weights, own), (x, labels) = ((node.inputs[n], terms[n]) for n in (side, 1 - side))
        if len(own) != 2 or own[0] in result or own[1] in labels or not is_float(node.dtype):
            continue
        if x.rank >= 2 and (found := _interpolation(b, weights, *weights.shape)):
            resized = _resized(b, found[0], x, labels.index(own[0]), weights.shape[1], found[1])
            return transposed(b, resized, [labels.replace(*own).index(n) for n in result])
    return None


@AFTER_PRODUCTS.on(ops.reshape)
def _depth_to_space(b: Builder, node: Node) -> Node | None:
    """A transpose that merges two factors of the channels into the two spatial axes."""
    [moved] = node.inputs
    if moved.op is not ops.transpose or node.rank not in (3, 4):
        return None
    [split], order = moved.inputs, moved.attrs["order"]
    runs = regroup(moved.shape, node.shape) or []
    merged = [(new, [order[axis] for axis in old]) for old, new in runs if len(old) > 1]
    if [len(old) for _, old in merged] != [2, 2] or any(len(new) > 1 for _, new in runs):
        return None
    ([top], (rows, i)), ([left], (columns, j)) = merged
    channels_last, block = left < node.rank - 1, split.shape[i]
    channel_axis = node.rank - 1 if channels_last else top - 1
    if left != top + 1 or top != node.rank - 2 - channels_last or split.shape[j] != block:
        return None
    sources = {new[0]: [order[axis] for axis in old] for old, new in runs}
    batch, channel = sources.get(0, []) * (node.rank == 4), sources.get(channel_axis, [])
    batch_size = node.shape[0] if node.rank == 4 else 1
    space, depth = (split.shape[rows], split.shape[columns]), node.shape[channel_axis] * block**2
    for block_first in (True, False) if is_static([block, depth]) else ():
        inner = [i, j, *channel] if block_first else [*channel, i, j]
        for last in (channels_last, not channels_last):
            if real_axes(split.shape) != (
                [*batch, rows, columns, *inner] if last else [*batch, *inner, rows, columns]
            ):
                continue
            x = reshaped(b, split, image_shape(batch_size, depth, space, last))
            y = b(ops.depth_to_space, x, block=block, block_first=block_first, channels_last=last)
            if last != channels_last:
                y = transposed(b, y, (0, 3, 1, 2) if last else (0, 2, 3, 1))
            return reshaped(b, y, node.shape)
    return None
