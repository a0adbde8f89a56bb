"""Elementwise ops whose kernels are exact as they stand: arithmetic, comparisons, bits, casts."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from outjax import ops
from outjax.ir import Builder, Node, Trait
from outjax.ir.sizes import estimated_size
from outjax.ir.types import (
    BOOL,
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    SIGNED,
    U8,
    U16,
    U32,
    U64,
    UNSIGNED,
)
from outjax.ops.declare import broadcast_alike, core_op
from outjax.passes.analysis import lies_within, value_range
from outjax.passes.legalise.bit_arithmetic import add_disjoint_or
from outjax.passes.legalise.support import dtypes, requires
from outjax.passes.matching import splat
from outjax.targets.tflite.model import Tensor
from outjax.targets.tflite.rules.shapes import broadcast_to
from outjax.targets.tflite.rules.table import (
    RULES,
    STORED,
    at_full_size,
    emit_as,
    few_axes,
    floats,
    is_number,
    numbers,
)
from outjax.targets.tflite.writer import Writer

_booleans = dtypes(BOOL) & few_axes
_words = dtypes(F32, I32) & few_axes
_integers = dtypes(I32, I64) & few_axes
_CAST = tuple(dtype for dtype in STORED if dtype != U64)
_LONG_COLUMN = 1024
_COMPARISONS = {ops.lt: "LESS", ops.le: "LESS_EQUAL", ops.eq: "EQUAL", ops.ne: "NOT_EQUAL"}
_MIRRORED = {ops.lt: "GREATER", ops.le: "GREATER_EQUAL"}


@core_op(broadcast_alike, Trait.ELEMENTWISE, fold=np.mod)
def floor_mod(x: Array, y: Array) -> Array:
    return jnp.mod(x, y)


@RULES.emits(ops.mul, when=floats & requires("a square", lambda n: n.inputs[0] is n.inputs[1]))
def _emit_mul(out: Writer, node: Node) -> Tensor:
    x = node.inputs[0]
    producer = out.own_producer(x)
    if producer and producer.name == "SUB" and not producer.options:
        return out.builtin("SQUARED_DIFFERENCE", producer.inputs, node.type)
    return out.elementwise("SQUARE", x)


emit_as({ops.add: "ADD", ops.sub: "SUB"}, numbers)
emit_as({ops.mul: "MUL"}, numbers)
emit_as({ops.div: "DIV", ops.absolute: "ABS", ops.sign: "SIGN"}, _words)
emit_as({ops.neg: "NEG", floor_mod: "FLOOR_MOD"}, _integers)
emit_as({ops.floor: "FLOOR", ops.ceil: "CEIL", ops.round_even: "ROUND"}, floats)
emit_as({ops.tanh: "TANH"}, floats)
emit_as({ops.bit_and: "LOGICAL_AND", ops.bit_or: "LOGICAL_OR"}, _booleans)
emit_as({ops.bit_xor: "NOT_EQUAL"}, _booleans)
emit_as({ops.bit_xor: "BITWISE_XOR"}, dtypes(I8, I16, I32, U8, U16) & few_axes)
emit_as({ops.shift_right_arithmetic: "RIGHT_SHIFT"}, dtypes(I8, I16, I32) & few_axes)
emit_as({ops.shift_right_logical: "RIGHT_SHIFT"}, dtypes(U8, U16, U32) & few_axes)
emit_as({ops.bitcast: "BITCAST"}, dtypes(*STORED))
emit_as(
    {ops.convert: "CAST"},
    dtypes(*_CAST)
    & requires("a result of a standard dtype, not uint64", lambda n: n.dtype in _CAST),
)
emit_as(
    {ops.convert: "BITCAST"},
    requires("int64 beside uint64", lambda node: {node.data_dtype, node.dtype} == {I64, U64}),
)


def is_integer_table(x: Tensor) -> bool:
    """The GPU accelerator takes such a constant for the second operand, wherever it stands."""
    return bool(x.data) and x.dtype == I32 and x.type.size > 1


@RULES.emits(ops.lt, ops.le, when=numbers)
@RULES.emits(ops.eq, ops.ne, when=dtypes(BOOL, F32, I32, I64) & few_axes)
def _emit_comparison(out: Writer, node: Node) -> Tensor:
    """Along a last axis of 1 the kernels broadcast one element at a time."""
    is_column = node.shape[-1:] == (1,) and estimated_size(node.shape) >= _LONG_COLUMN
    operands = [at_full_size(out, x, node) if is_column else x for x in node.inputs]
    if node.op in _MIRRORED and is_integer_table(out.tensor(operands[0])):
        return out.builtin(_MIRRORED[node.op], operands[::-1], node.type)
    return out.builtin(_COMPARISONS[node.op], operands, node.type)


def _wraps_uint64(node: Node) -> bool:
    both = (node.data_dtype, node.dtype)
    return U64 in both and all(dtype.kind in "biu" for dtype in both)


@RULES.rewrites(ops.convert, when=requires("integers", _wraps_uint64))
def _through_int64(builder: Builder, node: Node) -> Node:
    return builder.remake(node, builder(ops.convert, *node.inputs, dtype=I64))


@RULES.emits(ops.bit_not, when=_booleans)
def _emit_bit_not(out: Writer, node: Node) -> Tensor:
    """Many times as fast as LOGICAL_NOT."""
    return out.elementwise("EQUAL", node.inputs[0], False)


@RULES.emits(ops.neg, when=floats)
def _emit_neg(out: Writer, node: Node) -> Tensor:
    """XNNPACK's NEG loses the sign of zero."""
    return out.elementwise("MUL", node.inputs[0], -1)


@RULES.emits(ops.atan2, when=floats)
def _emit_atan2(out: Writer, node: Node) -> Tensor:
    return out.builtin("ATAN2", [broadcast_to(out, x, node.shape) for x in node.inputs], node.type)


@RULES.emits(ops.maximum, ops.minimum, when=_integers)
def _emit_maximum(out: Writer, node: Node) -> Tensor:
    """Never a fused RELU, which on integers gives 0 on a GPU and does nothing in TFLite Micro."""
    operands = [at_full_size(out, x, node) for x in sorted(node.inputs, key=is_number)]
    return out.builtin(node.op.name.upper(), operands, node.type)


@RULES.emits(ops.select, when=dtypes(BOOL, *SIGNED, *UNSIGNED, F16, F32) & few_axes)
def _emit_select(out: Writer, node: Node) -> Tensor:
    condition, *cases = node.inputs
    if condition.shape != node.shape:
        return out.builtin("SELECT_V2", node.inputs, node.type)
    filled = [at_full_size(out, case, node) for case in cases]
    return out.builtin("SELECT_V2", [condition, *filled], node.type)


@RULES.emits(ops.rem, when=_words)
def _emit_rem(out: Writer, node: Node) -> Tensor:
    """FLOOR_MOD takes the divisor's sign, so it serves only for magnitudes."""
    x, y = node.inputs
    if value_range(x)[0] >= 0 and value_range(y)[0] >= 0:
        return out.elementwise("FLOOR_MOD", x, y)
    if node.dtype == F32:
        size = out.elementwise("FLOOR_MOD", out.elementwise("ABS", x), out.elementwise("ABS", y))
        return out.elementwise("MUL", size, out.elementwise("SIGN", x))
    return out.elementwise("SUB", x, out.elementwise("MUL", out.elementwise("DIV", x, y), y))


@RULES.lowers(ops.rem, when=dtypes(I64))
def _lower_rem(x: Array, y: Array) -> Array:
    floored = floor_mod(x, y)
    return jnp.where((floored != 0) & ((x < 0) != (y < 0)), floored - y, floored)


@RULES.lowers(ops.div, when=dtypes(U32))
def _lower_div(x: Array, y: Array) -> Array:
    """Half the dividend fits the signed kernel. The remainder then settles the last bit."""
    divisor = y.astype(I32)
    half = ops.div(ops.shift_right_logical(x, np.uint32(1)).astype(I32), jnp.maximum(divisor, 1))
    even = jnp.where(divisor < 0, 0, 2 * half).astype(U32)
    return even + (x - even * y >= y).astype(U32)


def _fits_int32(node: Node) -> bool:
    return all(lies_within(x, 1 - 2**31, 2**31 - 1) for x in node.inputs)


@RULES.rewrites(ops.div, when=dtypes(I64) & requires("small operands", _fits_int32))
def _in_int32(builder: Builder, node: Node) -> Node:
    narrow = builder.remake(node, *(builder(ops.convert, x, dtype=I32) for x in node.inputs))
    return builder(ops.convert, narrow, dtype=I64)


def _has_low_mask(node: Node) -> bool:
    mask = splat(sorted(node.inputs, key=is_number)[1])
    return mask is not None and 0 < mask < np.iinfo(node.dtype).max and mask & (mask + 1) == 0


@RULES.rewrites(ops.bit_and, when=_integers & requires("a mask of low bits", _has_low_mask))
def _low_bits_as_remainder(builder: Builder, node: Node) -> Node:
    x, mask = sorted(node.inputs, key=is_number)
    return builder(floor_mod, x, builder(ops.add, mask, 1))


add_disjoint_or(RULES)
