"""Giving a kernel at least one element, or one window, along an axis that a free size may empty.

The operands are padded with what leaves the result unchanged, and the result is cut back.
"""

import math
from collections.abc import Sequence
from typing import Any

from jax import core

from outjax import ops
from outjax.ir import Builder, Dim, Node, Shape
from outjax.ir.sizes import is_static, surely_le
from outjax.ir.types import BOOL, I32
from outjax.ops.images import image_shape, space_of
from outjax.passes.analysis import dtype_range

_WINDOWED = (ops.conv, ops.max_pool, ops.avg_pool, ops.sum_pool)
_RECURRENT = (ops.lstm, ops.gru)
NEED_ELEMENTS = frozenset(
    {
        *(*_WINDOWED, *_RECURRENT, ops.conv_transpose, ops.resize),
        *(ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min, ops.argmax, ops.argmin),
        *(ops.mean, ops.logsumexp, ops.cumsum, ops.ordered_top_k, ops.softmax, ops.log_softmax),
        *(ops.matmul, ops.linear, ops.attention, ops.layer_norm, ops.rms_norm, ops.group_norm),
    }
)


def _least_shape(node: Node, index: int) -> Shape:
    x = node.inputs[index]
    if index or node.op not in _WINDOWED:
        return (1,) * x.rank
    attrs, last = node.attrs, node.attrs["channels_last"]
    window = attrs.get("window") or space_of(node.inputs[1].shape, last)
    space = [
        core.max_dim(1, (size - 1) * step + 1 - low - high)
        for size, step, (low, high) in zip(window, attrs["dilation"], attrs["padding"])
    ]
    return image_shape(1, 1, space, last)


def lacks_elements(node: Node) -> bool:
    return node.op in NEED_ELEMENTS and any(
        not is_static(x.shape) and not all(map(surely_le, _least_shape(node, index), x.shape))
        for index, x in enumerate(node.inputs)
    )


def _filler(node: Node, x: Node) -> Any:
    lowest, highest = dtype_range(x.dtype)
    fillers = {
        **dict.fromkeys((ops.reduce_max, ops.max_pool, ops.logsumexp, ops.ordered_top_k), lowest),
        ops.reduce_min: highest,
        ops.reduce_prod: 1,
        ops.mean: math.nan,
    }
    return fillers.get(node.op, node.op is ops.attention and x.dtype == BOOL)


def _padded(b: Builder, x: Node, least: Sequence[Dim], filler: Any) -> Node:
    padding = tuple((0, core.max_dim(n, low) - n) for n, low in zip(x.shape, least))
    return b(ops.pad, x, filler, padding=padding) if x.rank else x


def _cut(b: Builder, y: Node, shape: Shape) -> Node:
    return b(ops.strided_slice, y, starts=(0,) * y.rank, sizes=shape, strides=(1,) * y.rank)


def with_elements(b: Builder, node: Node) -> list[Node]:
    inputs = [
        _padded(b, x, _least_shape(node, index), _filler(node, x))
        for index, x in enumerate(node.inputs)
    ]
    attrs: dict[str, Any] = {}
    if node.op is ops.resize:
        attrs["shape"] = tuple(core.max_dim(n, 1) for n in node.shape)
    if node.op is ops.ordered_top_k:
        attrs["k"] = core.max_dim(node.attrs["k"], 1)
    results = b.parts(b.remake(node, *inputs, **attrs))
    results = [_cut(b, y, type.shape) for y, type in zip(results, node.types)]
    if node.op in _RECURRENT:
        steps = b(ops.free_size, value=node.inputs[0].shape[0], dtype=I32)
        has_steps = b(ops.lt, 0, steps)
        results[:-1] = [
            b(ops.select, has_steps, *ends) for ends in zip(results[:-1], node.inputs[4:])
        ]
    return results
