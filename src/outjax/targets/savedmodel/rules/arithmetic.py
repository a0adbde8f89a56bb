"""Elementwise ops, reductions and products."""

from collections.abc import Callable
from typing import Any

import numpy as np

from outjax import ops
from outjax.ir import Node, Op, Trait
from outjax.ir.types import BOOL, I32, I64, SIGNED, is_float
from outjax.passes.analysis import may_be_nan
from outjax.passes.legalise.support import dtypes, max_rank
from outjax.passes.matching import is_constant, splat
from outjax.targets.savedmodel import compat
from outjax.targets.savedmodel.compat import Tensor, tf
from outjax.targets.savedmodel.rules.structure import broadcast_operands
from outjax.targets.savedmodel.writer import (
    FLOATS,
    HALVES,
    INTEGERS,
    NUMBERS,
    RULES,
    STORABLE,
    Writer,
    raw,
)

_WIDE = (I32, I64, *FLOATS)

_ELEMENTWISE: list[tuple[tuple[np.dtype, ...], dict[Op, Callable[..., Tensor]]]] = [
    (STORABLE, {ops.eq: raw.Equal, ops.ne: raw.NotEqual}),
    (
        NUMBERS,
        {
            ops.add: raw.AddV2,
            ops.sub: raw.Sub,
            ops.mul: raw.Mul,
            ops.maximum: raw.Maximum,
            ops.minimum: raw.Minimum,
            ops.lt: raw.Less,
            ops.le: raw.LessEqual,
        },
    ),
    ((*SIGNED, *HALVES, *FLOATS), {ops.neg: raw.Neg, ops.absolute: raw.Abs, ops.sign: raw.Sign}),
    (_WIDE, {ops.rem: raw.TruncateMod}),
    (
        (BOOL,),
        {
            ops.bit_and: raw.LogicalAnd,
            ops.bit_or: raw.LogicalOr,
            ops.bit_xor: raw.NotEqual,
            ops.bit_not: raw.LogicalNot,
        },
    ),
    (
        INTEGERS,
        {
            ops.div: raw.TruncateDiv,
            ops.bit_and: raw.BitwiseAnd,
            ops.bit_or: raw.BitwiseOr,
            ops.bit_xor: raw.BitwiseXor,
            ops.bit_not: raw.Invert,
            ops.shift_left: raw.LeftShift,
        },
    ),
    (
        FLOATS,
        {
            ops.div: raw.RealDiv,
            ops.power: raw.Pow,
            ops.floor: raw.Floor,
            ops.ceil: raw.Ceil,
            ops.round_even: raw.Round,
            ops.is_finite: raw.IsFinite,
            ops.sqrt: raw.Sqrt,
            ops.rsqrt: raw.Rsqrt,
            ops.exp: raw.Exp,
            ops.expm1: raw.Expm1,
            ops.log: raw.Log,
            ops.log1p: raw.Log1p,
            ops.sigmoid: raw.Sigmoid,
            ops.erf: raw.Erf,
            ops.erfc: raw.Erfc,
            ops.sin: raw.Sin,
            ops.cos: raw.Cos,
            ops.tan: raw.Tan,
            ops.asin: raw.Asin,
            ops.acos: raw.Acos,
            ops.atan: raw.Atan,
            ops.atan2: lambda x, y: raw.Atan2(y=x, x=y),
            ops.sinh: raw.Sinh,
            ops.cosh: raw.Cosh,
            ops.tanh: raw.Tanh,
            ops.asinh: raw.Asinh,
            ops.acosh: raw.Acosh,
            ops.atanh: raw.Atanh,
        },
    ),
]

_REDUCTIONS: list[tuple[tuple[np.dtype, ...], dict[Op, Callable[..., Tensor]]]] = [
    ((BOOL,), {ops.reduce_max: raw.Any, ops.reduce_min: raw.All}),
    ((*INTEGERS, *FLOATS), {ops.reduce_sum: raw.Sum, ops.reduce_prod: raw.Prod}),
    (FLOATS, {ops.mean: raw.Mean}),
]


_SUMS, _PRODUCTS = (ops.add, ops.sub), (ops.mul, ops.div)


def _grappler_would_merge(node: Node, x: Node) -> bool:
    """Whether TensorFlow's optimiser joins a node to this operand, in a way that changes values."""
    if node.op is ops.bit_not:
        return x.op in (ops.lt, ops.le) and any(map(may_be_nan, x.inputs))
    if not is_float(x.dtype):
        return False
    if is_constant(x):  # into a reciprocal, a square root, or the zeros of `x * 0`
        return splat(x) == 0 or (node.op in (ops.div, ops.power) and x is node.inputs[1])
    regrouped = any(node.op in group and x.op in group for group in (_SUMS, _PRODUCTS))
    has_constant = any(map(is_constant, (*node.inputs, *x.inputs)))
    return regrouped and (has_constant or len({y.shape for y in (*node.inputs, *x.inputs)}) > 1)


def _elementwise(kernel: Callable[..., Tensor]) -> Callable[[Writer, Node], Tensor]:
    def emit_elementwise(out: Writer, node: Node) -> Tensor:
        operands = [
            compat.opaque(tensor) if _grappler_would_merge(node, x) else tensor
            for x, tensor in zip(node.inputs, broadcast_operands(out, node))
        ]
        return kernel(**dict(zip("xy", operands)))

    return emit_elementwise


def _searched(out: Writer, x: Node) -> Tensor:
    """Grappler moves a maximum ahead of a monotonic function, which loses NaN and ties."""
    is_unary = len(x.inputs) == 1 and x.op.has(Trait.ELEMENTWISE)
    return compat.opaque(out[x]) if is_unary else out[x]


def _reduction(kernel: Callable[..., Tensor]) -> Callable[[Writer, Node], Tensor]:
    return lambda out, node: kernel(
        input=_searched(out, node.inputs[0]), axis=out.vector(node.attrs["axes"]), keep_dims=True
    )


for _table, _rule in ((_ELEMENTWISE, _elementwise), (_REDUCTIONS, _reduction)):
    for _allowed, _kernels in _table:
        for _op, _kernel in _kernels.items():
            RULES.emits(_op, when=dtypes(*_allowed))(_rule(_kernel))


@RULES.emits(ops.shift_right_logical, ops.shift_right_arithmetic, when=dtypes(*INTEGERS))
def _emit_shift_right_logical(out: Writer, node: Node) -> Tensor:
    """`RightShift` extends the sign exactly when its dtype has one."""
    kind = "u" if node.op is ops.shift_right_logical else "i"
    dtype = np.dtype(f"{kind}{node.dtype.itemsize}")
    x, amount = (tf.cast(operand, dtype) for operand in broadcast_operands(out, node))
    return tf.cast(raw.RightShift(x=x, y=amount), node.dtype)


@RULES.emits(ops.convert)
def _emit_convert(out: Writer, node: Node) -> Tensor:
    return tf.cast(out[node.inputs[0]], node.dtype)


@RULES.emits(ops.bitcast)
def _emit_bitcast(out: Writer, node: Node) -> Tensor:
    return raw.Bitcast(input=out[node.inputs[0]], type=tf.as_dtype(node.dtype))


@RULES.emits(ops.reduce_max, ops.reduce_min, when=dtypes(*NUMBERS))
def _emit_reduce_max(out: Writer, node: Node) -> Tensor:
    extreme = _reduction(raw.Max if node.op is ops.reduce_max else raw.Min)(out, node)
    if not may_be_nan(node.inputs[0]):
        return extreme
    # Under XLA these two skip NaN.
    has_nan = tf.reduce_any(raw.IsNan(x=out[node.inputs[0]]), node.attrs["axes"], keepdims=True)
    return tf.where(has_nan, tf.constant(np.nan, node.dtype), extreme)


@RULES.emits(ops.argmax, ops.argmin, when=dtypes(*_WIDE) & max_rank(5))
def _emit_argmax(out: Writer, node: Node) -> Tensor:
    x, [axis] = _searched(out, node.inputs[0]), node.attrs["axes"]
    search: Any = raw.ArgMax if node.op is ops.argmax else raw.ArgMin
    if may_be_nan(node.inputs[0]):
        # The kernel skips NaN, where JAX gives the first one.
        extreme = raw.Max if node.op is ops.argmax else raw.Min
        is_best = raw.Equal(x=x, y=extreme(input=x, axis=axis, keep_dims=True))
        x, search = tf.where(raw.IsNan(x=x), 2, tf.cast(is_best, tf.int32)), raw.ArgMax
    return tf.expand_dims(search(input=x, dimension=axis, output_type=tf.int32), axis)


@RULES.emits(ops.cumsum, when=dtypes(*_WIDE))
def _emit_cumsum(out: Writer, node: Node) -> Tensor:
    return raw.Cumsum(x=out[node.inputs[0]], **node.attrs)


@RULES.emits(ops.ordered_top_k, when=dtypes(*_WIDE))
def _emit_ordered_top_k(out: Writer, node: Node) -> Tensor:
    return raw.TopKV2(input=out[node.inputs[0]], k=out.size(node.attrs["k"]))


@RULES.emits(ops.matmul, when=dtypes(*_WIDE))
def _emit_matmul(out: Writer, node: Node) -> Tensor:
    def factor(x: Node) -> tuple[Tensor, bool]:
        swapped = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        if x.op is ops.transpose and x.attrs["order"] == swapped:
            return out[x.inputs[0]], True
        return out[x], False

    (x, flip_x), (y, flip_y) = map(factor, node.inputs)
    if node.rank == 2:
        return raw.MatMul(a=x, b=y, transpose_a=flip_x, transpose_b=flip_y)
    return raw.BatchMatMulV2(x=x, y=y, adj_x=flip_x, adj_y=flip_y)
