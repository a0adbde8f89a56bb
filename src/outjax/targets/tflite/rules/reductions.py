"""Reductions, and ops that scan or order an axis."""

import numpy as np

from outjax import ops
from outjax.ir import Node, Type
from outjax.ir.types import BOOL, F32, I32, I64
from outjax.passes.analysis import may_be_nan
from outjax.passes.legalise.support import dtypes
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.table import RULES, few_axes, floats, numbers
from outjax.targets.tflite.rules.workarounds import nan_or_zero
from outjax.targets.tflite.writer import Operand, Writer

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
    if x.dtype == F32 and may_be_nan(x):  # which the kernels skip
        return out.elementwise("SUB", result, _reduce(out, "SUM", nan_or_zero(out, x), node))
    return result


@RULES.emits(ops.argmax, ops.argmin, when=dtypes(F32, I32) & few_axes)
def _emit_argmax(out: Writer, node: Node) -> Tensor:
    [x], [axis] = node.inputs, node.attrs["axes"]
    result = Type((*x.shape[:axis], *x.shape[axis + 1 :]), I32)

    def position(name: str, values: Operand) -> Tensor:
        return out.builtin(name, [values, np.int32(axis)], result, output_type=I32)

    found = position("ARG_MAX" if node.op is ops.argmax else "ARG_MIN", x)
    if x.dtype == F32 and may_be_nan(x):
        is_nan = out.builtin("NOT_EQUAL", [x, x], x.type.with_dtype(BOOL))
        any_nan = out.builtin("REDUCE_ANY", [is_nan, out.size(axis)], result.with_dtype(BOOL))
        found = out.builtin("SELECT_V2", [any_nan, position("ARG_MAX", is_nan), found], result)
    return out.reshape(found, node.shape)


@RULES.emits(ops.cumsum, when=numbers)
def _emit_cumsum(out: Writer, node: Node) -> Tensor:
    operands: list[Operand] = [*node.inputs, np.int32(node.attrs["axis"])]
    return out.builtin("CUMSUM", operands, node.type, reverse=node.attrs["reverse"])


@RULES.emits(ops.ordered_top_k, when=dtypes(F32, I32, I64))
def _emit_ordered_top_k(out: Writer, node: Node) -> list[Tensor]:
    operands: list[Operand] = [*node.inputs, out.reshape(out.size(node.attrs["k"]), ())]
    return list(out.multiple("TOPK_V2", operands, node.types))
