"""Average pools and resizing."""

import math

import jax
import numpy as np
from jax import Array

from outjax import ops
from outjax.frontend import expand
from outjax.ir import CONSTANT, Builder, Dim, Graph, Node, Rewrites
from outjax.ir.sizes import is_static, surely_le
from outjax.ir.types import is_float
from outjax.ops.images import space_of
from outjax.ops.products import split_spec
from outjax.passes.matching import carried_shape, replaced, reshaped, splat, transposed
from outjax.passes.recognise.products import is_about

RULES = Rewrites()


def _pool_under(node: Node) -> Node | None:
    node = node.inputs[0] if node.op is ops.reshape else node
    return node if node.op is ops.sum_pool else None


@RULES.on(ops.mul, ops.div)
def _average_pool(b: Builder, node: Node) -> Node | None:
    total, divisor = node.inputs
    pool = _pool_under(total)
    if pool is None or total.shape != node.shape or not is_static(pool.attrs["window"]):
        return None
    size, last = math.prod(pool.attrs["window"]), pool.attrs["channels_last"]
    count_padding = is_about(splat(divisor), size if node.op is ops.div else 1 / size, node)
    if not count_padding:
        counts = _pool_under(divisor) if node.op is ops.div else None
        if counts is None or counts.attrs != pool.attrs or splat(counts.inputs[0]) != 1:
            return None
        spaces = {space_of(x.inputs[0].shape, last) for x in (pool, counts)}
        if len(spaces) > 1 or carried_shape(divisor.shape, total.shape, pool.shape) != counts.shape:
            return None
    average = b(ops.avg_pool, *pool.inputs, **pool.attrs, count_padding=count_padding)
    return reshaped(b, average, node.shape)


def _resized(b: Builder, x: Node, axis: int, length: Dim, method: str) -> Node:
    return b(ops.resize, x, shape=replaced(x.shape, axis, length), method=method)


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
        return _resized(b, x, axis, indices.size, "nearest")
    return None


def _resize_vector(x: Array, *, length: Dim, antialias: bool) -> Array:
    return jax.image.resize(x, (length,), "linear", antialias=antialias)


def _is_interpolation(b: Builder, weights: Node, before: Dim, after: Dim) -> bool:
    """Proposes that the weights are `jax.image.resize`'s, and verifies it by tracing that."""
    if weights.op is CONSTANT:
        column = weights.array[:, -1]
        if np.count_nonzero(column) > 2 or abs(float(column.sum()) - 1) > 0.01:
            return False
    elif weights.op not in (ops.select, ops.convert):
        return False
    stand_in = b(ops.broadcast, b.constant(1, weights.dtype), shape=(before,))
    for antialias in (True, False) if surely_le(before, after) else (False,):
        [spelled] = expand(b, _resize_vector, stand_in, length=after, antialias=antialias)
        if weights in Graph((), [spelled]).nodes:
            return True
    return False


@RULES.on(ops.einsum)
def _linear_resize(b: Builder, node: Node) -> Node | None:
    *terms, result = split_spec(node.attrs["spec"])
    for side in (0, 1):
        (weights, own), (x, labels) = ((node.inputs[n], terms[n]) for n in (side, 1 - side))
        if len(own) != 2 or own[0] in result or own[1] in labels or not is_float(node.dtype):
            continue
        if x.rank >= 2 and _is_interpolation(b, weights, *weights.shape):
            resized = _resized(b, x, labels.index(own[0]), weights.shape[1], "linear")
            return transposed(b, resized, [labels.replace(*own).index(n) for n in result])
    return None
