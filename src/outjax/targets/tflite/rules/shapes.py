"""Ops that rearrange elements, and those that make arrays out of sizes."""

import math

import numpy as np

from outjax import ops
from outjax.ir import Builder, Dim, Node, Shape, Trait, Type
from outjax.ir.sizes import is_static, is_symbolic
from outjax.ir.types import BOOL, F32, I32, I64, U32, is_float
from outjax.ops.shapes import Padding, slice_limits
from outjax.passes.legalise.support import dtypes, max_rank, requires
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.table import (
    COPIED,
    RULES,
    STORED,
    few_axes,
    is_number,
    is_positive_zero,
)
from outjax.targets.tflite.writer import Operand, Writer

_LARGEST_STORED = 1024  # elements of a constant that could be computed instead
_SHORT_ROW, _MANY_ELEMENTS = 4, 4096
_NEUTRAL = {F32: ("MUL", 1), I32: ("ADD", 0), I64: ("ADD", 0), BOOL: ("EQUAL", True)}

_sliced = dtypes(*COPIED, U32) & max_rank(5)


@RULES.emits(ops.reshape, when=dtypes(*STORED))
def _emit_reshape(out: Writer, node: Node) -> Tensor:
    [x] = node.inputs
    producer = out.own_producer(x)
    if producer and producer.options.get("keep_dims") and x.op.has(Trait.REDUCTION):
        kept = tuple(n for axis, n in enumerate(x.shape) if axis not in x.attrs["axes"])
        if node.shape == kept:
            return out.builtin(producer.name, producer.inputs, node.type, keep_dims=False)
    return out.reshape(x, node.shape)


@RULES.emits(ops.transpose, when=dtypes(*COPIED, U32) & few_axes)
def _emit_transpose(out: Writer, node: Node) -> Tensor:
    return out.transpose(node.inputs[0], node.attrs["order"])


def _uniform(out: Writer, shape: Shape, value: np.generic) -> Tensor:
    if is_static(shape) and math.prod(shape) <= _LARGEST_STORED:
        return out.tensor(np.full(shape, value))
    return out.filled(shape, value)


def broadcast_to(out: Writer, operand: Operand, shape: Shape) -> Tensor:
    """A broadcast. Arithmetic does it fifty times as fast as BROADCAST_TO, and within XNNPACK."""
    x = out.tensor(operand)
    if x.shape == shape:
        return x
    if x.dtype not in _NEUTRAL:
        return _stretched_in_another_dtype(out, x, shape)
    if x.data and x.type.size == 1:
        return _uniform(out, shape, x.data.array.flat[0])
    if x.type.size == 1 and (x.dtype != F32 or not is_static(shape)):
        return out.filled(shape, x)
    lengths = x.shape or (1,) * len(shape)
    added = tuple(1 if old == new else new for old, new in zip(lengths, shape))
    name, neutral = _NEUTRAL[x.dtype]
    return out.elementwise(name, x, _uniform(out, added, x.dtype.type(neutral)))


def _stretched_in_another_dtype(out: Writer, x: Tensor, shape: Shape) -> Tensor:
    name = "CAST" if x.dtype.itemsize < 4 else "BITCAST"
    dtype = I64 if x.dtype.itemsize == 8 else F32 if is_float(x.dtype) else I32
    wide = broadcast_to(out, out.builtin(name, [x], x.type.with_dtype(dtype)), shape)
    return out.builtin(name, [wide], x.type.with_shape(shape))


@RULES.emits(ops.broadcast, when=dtypes(*STORED) & few_axes)
def _emit_broadcast(out: Writer, node: Node) -> Tensor:
    return broadcast_to(out, node.inputs[0], node.shape)


def _from_an_end(position: Dim, length: Dim) -> Dim:
    """A position as a constant where it can be one: counted from the end if need be."""
    back = position - length
    return back if is_symbolic(position) and not is_symbolic(back) and back < 0 else position


def sliced(
    out: Writer, x: Operand, starts: Shape, sizes: Shape, strides: tuple[int, ...]
) -> Tensor:
    x = out.tensor(x)
    result = x.type.with_shape(sizes)
    if is_static((*x.shape, *starts, *sizes)) and set(strides) == {1}:
        return out.builtin("SLICE", [x, out.sizes(starts), out.sizes(sizes)], result)
    begins = [_from_an_end(start, length) for start, length in zip(starts, x.shape)]
    ends, end_mask = [], 0
    for axis, limit in enumerate(slice_limits(starts, sizes, strides)):
        remaining = -((starts[axis] - x.shape[axis]) // strides[axis])
        reaches_end = remaining == sizes[axis]
        end_mask |= reaches_end << axis
        ends.append(0 if reaches_end else _from_an_end(limit, x.shape[axis]))
    operands = [x, *map(out.sizes, (begins, ends, strides))]
    return out.builtin("STRIDED_SLICE", operands, result, end_mask=end_mask)


def _has_many_short_rows(x: Node) -> bool:
    """XNNPACK slices and joins row by row, so it does better on the transpose of these."""
    is_fixed = x.dtype == F32 and x.rank > 1 and is_static(x.shape)
    return is_fixed and x.shape[-1] <= _SHORT_ROW and x.size >= _MANY_ELEMENTS


def _columns(out: Writer, x: Node) -> Tensor:
    return out.transpose(out.reshape(x, (x.size // x.shape[-1], x.shape[-1])), (1, 0))


def _takes_a_column(node: Node) -> bool:
    [x] = node.inputs
    return _has_many_short_rows(x) and node.shape == (*x.shape[:-1], 1)


@RULES.emits(ops.strided_slice, when=requires("a column", _takes_a_column))
def _emit_column(out: Writer, node: Node) -> Tensor:
    start = (node.attrs["starts"][-1], 0)
    column = sliced(out, _columns(out, *node.inputs), start, (1, node.size), (1, 1))
    return out.reshape(column, node.shape)


def _joins_columns(node: Node) -> bool:
    return _has_many_short_rows(node) and node.attrs["axis"] == node.rank - 1


@RULES.emits(ops.concat, when=requires("columns", _joins_columns))
def _emit_columns(out: Writer, node: Node) -> Tensor:
    result = node.type.with_shape((node.shape[-1], node.size // node.shape[-1]))
    joined = out.builtin("CONCATENATION", [_columns(out, x) for x in node.inputs], result, axis=0)
    return out.reshape(out.transpose(joined, (1, 0)), node.shape)


@RULES.emits(ops.strided_slice, when=_sliced)
def _emit_strided_slice(out: Writer, node: Node) -> Tensor:
    return sliced(out, node.inputs[0], **node.attrs)


def _corner(out: Writer, starts: tuple[Node, ...]) -> Tensor:
    """Scalar starts as one vector."""
    if all(map(is_number, starts)):
        return out.sizes(int(start.array) for start in starts)
    return out.builtin("PACK", starts, Type((len(starts),), I32), values_count=len(starts))


@RULES.emits(ops.dynamic_slice, when=_sliced)
def _emit_dynamic_slice(out: Writer, node: Node) -> Tensor:
    x, *starts = node.inputs
    sizes = [-1 if is_symbolic(n) and n == length else n for n, length in zip(node.shape, x.shape)]
    return out.builtin("SLICE", [x, _corner(out, tuple(starts)), out.sizes(sizes)], node.type)


@RULES.emits(ops.dynamic_update_slice, when=dtypes(*COPIED) & max_rank(8))
def _emit_dynamic_update_slice(out: Writer, node: Node) -> Tensor:
    operands: list[Operand] = [*node.inputs[:2], _corner(out, node.inputs[2:])]
    return out.builtin("DYNAMIC_UPDATE_SLICE", operands, node.type)


@RULES.emits(ops.concat, when=dtypes(*COPIED, U32) & few_axes)
def _emit_concat(out: Writer, node: Node) -> Tensor:
    return out.builtin("CONCATENATION", node.inputs, node.type, axis=node.attrs["axis"])


def padded(out: Writer, operand: Operand, padding: Padding, value: Operand = None) -> Tensor:
    x = out.tensor(operand)
    if all(amounts == (0, 0) for amounts in padding):
        return x
    amounts = out.reshape(out.sizes(n for pair in padding for n in pair), (len(padding), 2))
    result = x.type.with_shape(low + n + high for n, (low, high) in zip(x.shape, padding))
    if value is None:
        return out.builtin("PAD", [x, amounts], result)
    return out.builtin("PADV2", [x, amounts, value], result)


@RULES.emits(ops.pad, when=dtypes(*COPIED) & max_rank(5))
def _emit_pad(out: Writer, node: Node) -> Tensor:
    x, value = node.inputs
    is_zero = is_number(value) and is_positive_zero(value.array)
    y = padded(out, x, node.attrs["padding"], None if is_zero else value)
    if is_static(x.shape) or not is_static(node.shape) or node not in out.graph.outputs:
        return y
    # LiteRT takes the size of such a result for unknown, and cannot put it in the caller's memory.
    return out.builtin("RESHAPE", [y, np.array(node.shape, I32)], node.type)


@RULES.emits(ops.reverse, when=dtypes(*COPIED) & few_axes)
def _emit_reverse(out: Writer, node: Node) -> Tensor:
    x = out.tensor(node.inputs[0])
    for axis in node.attrs["axes"]:  # older kernels take one axis
        x = out.builtin("REVERSE_V2", [x, out.size(axis)], node.type)
    return x


def _scalar_size(out: Writer, size: Dim) -> Tensor:
    return out.reshape(out.size(size), ())


@RULES.emits(ops.iota, when=dtypes(I32))
def _emit_iota(out: Writer, node: Node) -> Tensor:
    if not is_symbolic(node.size) and node.size <= _LARGEST_STORED:
        return out.tensor(np.arange(node.size, dtype=I32))
    return out.builtin("RANGE", [_scalar_size(out, n) for n in (0, node.size, 1)], node.type)


@RULES.emits(ops.free_size, when=dtypes(I32))
def _emit_free_size(out: Writer, node: Node) -> Tensor:
    return _scalar_size(out, node.attrs["value"])


@RULES.rewrites(ops.iota, ops.free_size)
def _count_in_int32(builder: Builder, node: Node) -> Node:
    return builder(ops.convert, builder.remake(node, dtype=I32), dtype=node.dtype)
