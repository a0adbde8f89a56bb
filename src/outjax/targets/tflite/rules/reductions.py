"""Reductions, and ops that scan or order an axis."""

from collections.abc import Callable

import numpy as np

from outjax import ops
from outjax.ir import Node, Type
from outjax.ir.types import BOOL, F32, I32, I64
from outjax.passes.analysis import needs_nan_guard
from outjax.passes.legalise.support import dtypes
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.table import RULES, at_full_size, few_axes, floats, numbers
from outjax.targets.tflite.rules.workarounds import nan_or_zero
from outjax.targets.tflite.writer import Operand, Writer

_FLOAT = np.finfo(F32)
_NAMES = {ops.reduce_sum: "SUM", ops.reduce_prod: "REDUCE_PROD", ops.mean: "MEAN"}


def _reduce(out: Writer, name: str, x: Operand, node: Node) -> Tensor:
    return out.builtin(name, [x, out.sizes(node.attrs["axes"])], node.type, keep_dims=True)


@RULES.emits(ops.mean, when=floats)
@RULES.emits(ops.reduce_sum, ops.reduce_prod, when=numbers)
def _emit_reduction(out: Writer, node: Node) -> Tensor:
    return _reduce(out, _NAMES[node.op], node.inputs[0], node)


@RULES.emits(ops.reduce_max, ops.reduce_min, when=dtypes(BOOL) & few_axes)
def _emit_any_or_all(out: Writer, node: Node) -> Tensor:
    name = "REDUCE_ANY" if node.op is ops.reduce_max else "REDUCE_ALL"
    return _reduce(out, name, node.inputs[0], node)


@RULES.emits(ops.reduce_max, ops.reduce_min, when=numbers)
def _emit_extreme(out: Writer, node: Node) -> Tensor:
    [x] = node.inputs
    result = _reduce(out, node.op.name.upper(), x, node)
    if x.dtype == F32 and needs_nan_guard(x):  # which the kernels skip
        return out.elementwise("SUB", result, _reduce(out, "SUM", nan_or_zero(out, x), node))
    return result


def position_of(out: Writer, name: str, x: Tensor, axis: int) -> Tensor:
    result = Type((*x.shape[:axis], *x.shape[axis + 1 :]), I32)
    return out.builtin(name, [x, np.int32(axis)], result, output_type=I32)


def _equals_itself(out: Writer, x: Tensor) -> Tensor:
    return out.builtin("EQUAL", [x, x], x.type.with_dtype(BOOL))


def ranked(
    out: Writer,
    node: Node,
    name: str,
    is_number: Callable[[Writer, Tensor], Tensor] = _equals_itself,
) -> Tensor:
    """The operand of an argmax or argmin, in the order in which the builtin finds that place."""
    x, sign = out.tensor(node.inputs[0]), 1 if name == "ARG_MAX" else -1
    direction = sign if node.op is ops.argmax else -sign
    if x.dtype == I32:
        return x if direction == 1 else out.elementwise("SUB", -1, x)
    if not needs_nan_guard(node.inputs[0]):
        return x if direction == 1 else out.elementwise("MUL", x, -1)
    # The kernels skip NaN. Each float moves one step towards zero, so that infinity is free for it.
    moved = out.elementwise("MUL", x, direction * (1 - _FLOAT.epsneg))
    finite = out.elementwise("MINIMUM" if sign == 1 else "MAXIMUM", sign * _FLOAT.max, moved)
    first = at_full_size(out, np.float32(sign * np.inf), node.inputs[0])
    return out.builtin("SELECT_V2", [is_number(out, x), finite, first], x.type)


@RULES.emits(ops.argmax, ops.argmin, when=dtypes(F32, I32) & few_axes)
def _emit_argmax(out: Writer, node: Node) -> Tensor:
    """On a GPU, ARG_MAX also reads what pads a last axis to fours. ARG_MIN stays on the CPU."""
    [x], [axis] = node.inputs, node.attrs["axes"]
    is_padded = 0 < axis == x.rank - 1 and x.shape[axis] % 4 != 0
    name = "ARG_MAX" if node.op is ops.argmax and not is_padded else "ARG_MIN"
    return out.reshape(position_of(out, name, ranked(out, node, name), axis), node.shape)


@RULES.emits(ops.cumsum, when=numbers)
def _emit_cumsum(out: Writer, node: Node) -> Tensor:
    operands: list[Operand] = [*node.inputs, np.int32(node.attrs["axis"])]
    return out.builtin("CUMSUM", operands, node.type, reverse=node.attrs["reverse"])


@RULES.emits(ops.ordered_top_k, when=dtypes(F32, I32, I64))
def _emit_ordered_top_k(out: Writer, node: Node) -> list[Tensor]:
    operands: list[Operand] = [*node.inputs, out.reshape(out.size(node.attrs["k"]), ())]
    return list(out.multiple("TOPK_V2", operands, node.types))
