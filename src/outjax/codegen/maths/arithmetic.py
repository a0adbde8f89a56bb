"""The elementwise ops, by the dtypes that they serve. Legalisation widens the narrow ones."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from outjax.codegen.loops.ir import Value
from outjax.codegen.maths import conversions, transcendental
from outjax.ir import Op, Trait
from outjax.ir.types import BOOL, F32
from outjax.ops import elementwise as ops
from outjax.ops.declare import broadcast_alike, core_op, like_first

Function = Callable[..., Value]


@core_op(broadcast_alike, Trait.ELEMENTWISE)
def multiply_add(x: Array, y: Array, z: Array) -> Array:
    return x * y + z


@core_op(like_first, Trait.ELEMENTWISE)
def exp_of_negative(x: Array) -> Array:
    """`exp`, where `x` is never above 0."""
    return ops.exp.compute(x)


def _primitive(name: str) -> Function:
    return lambda x: x.builder.apply(name, x)


def _extreme(name: str, on_booleans: Function) -> Function:
    def extreme(x: Value, y: Value) -> Value:
        b = x.builder
        if x.dtype == BOOL:
            return on_booleans(x, y)
        x, y = (y, x) if y.op == "constant" else (x, y)
        result = b.apply(name, x, y)
        return b.select(x.differs(x), x, result) if x.is_float else result

    return extreme


maximum, minimum = _extreme("larger", operator.or_), _extreme("smaller", operator.and_)


def _division(name: str, on_floats: Function) -> Function:
    def divide(x: Value, y: Value) -> Value:
        if x.is_float:
            return on_floats(x, y)
        traps = y.equals(0)
        if x.is_signed:
            traps |= y.equals(-1) & x.equals(np.iinfo(x.dtype).min)
        return x.builder.apply(name, x, x.builder.select(traps, 1, y))

    return divide


def _shift(name: str, kind: str) -> Function:
    def shift(x: Value, amount: Value) -> Value:
        b, dtype = x.builder, np.dtype(f"{kind}{x.width}")
        amount = b.bitcast(amount, dtype) & (8 * x.width - 1)
        return b.bitcast(b.apply(name, b.bitcast(x, dtype), amount), x.dtype)

    return shift


def _absolute(x: Value) -> Value:
    return abs(x) if x.is_float else x.builder.select(x < 0, -x, x)


def _sign(x: Value) -> Value:
    result = x.builder.select(x > 0, 1, x)
    return result if x.dtype.kind == "u" else x.builder.select(x < 0, -1, result)


ON_ORDERED: dict[Op, Function] = {
    ops.maximum: maximum,
    ops.minimum: minimum,
    ops.eq: Value.equals,
    ops.ne: Value.differs,
    ops.lt: operator.lt,
    ops.le: operator.le,
}
ON_BITS: dict[Op, Function] = {
    ops.bit_and: operator.and_,
    ops.bit_or: operator.or_,
    ops.bit_xor: operator.xor,
    ops.bit_not: operator.invert,
}
ON_BOOLEANS: dict[Op, Function] = {
    ops.maximum: maximum,
    ops.minimum: minimum,
    ops.ne: operator.xor,
    ops.eq: lambda x, y: ~(x ^ y),
    ops.lt: lambda x, y: ~x & y,
    ops.le: lambda x, y: ~x | y,
}
ON_INTEGERS: dict[Op, Function] = {
    ops.shift_left: _shift("shl", "u"),
    ops.shift_right_logical: _shift("shr", "u"),
    ops.shift_right_arithmetic: _shift("shr", "i"),
}
ON_NUMBERS: dict[Op, Function] = {
    ops.add: operator.add,
    ops.sub: operator.sub,
    ops.mul: operator.mul,
    ops.neg: operator.neg,
    ops.absolute: _absolute,
    ops.sign: _sign,
    ops.div: _division("div", operator.truediv),
    ops.rem: _division("rem", transcendental.fmod),
    multiply_add: lambda x, y, z: x.builder.fma(x, y, z),
}
ON_FLOATS: dict[Op, Function] = {
    **{op: _primitive(op.name) for op in (ops.floor, ops.ceil, ops.sqrt)},
    ops.round_even: _primitive("rint"),
    ops.rsqrt: lambda x: 1 / x.builder.apply("sqrt", x),
    ops.is_finite: lambda x: abs(x) < np.inf,
}
# Written out, unless short code is wanted. The library's names follow.
TRANSCENDENTAL: dict[Op, tuple[Function, str]] = {
    **{
        getattr(ops, name): (getattr(transcendental, name), name)
        for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")
    },
    ops.power: (transcendental.power, "pow"),
    exp_of_negative: (transcendental.exp_of_negative, "exp"),
}
IN_LIBRARY = (
    *(ops.erf, ops.erfc, ops.tan, ops.asin, ops.acos, ops.atan, ops.atan2),
    *(ops.sinh, ops.cosh, ops.asinh, ops.acosh, ops.atanh),
)
_DIRECT = ON_ORDERED | ON_BITS | ON_INTEGERS | ON_NUMBERS | ON_FLOATS


def weight(op: Op) -> int:
    """About how many instructions an op takes."""
    return 20 if op in TRANSCENDENTAL or op in IN_LIBRARY or op is ops.rem else 1


def compute(op: Op, args: Sequence[Value], source: np.dtype, attrs: Mapping[str, Any]) -> Value:
    """`source` is the dtype that the first operand has in the graph."""
    x, b = args[0], args[0].builder
    if op is ops.select:
        return b.select(*args)
    if x.dtype == BOOL and op in ON_BOOLEANS:
        return ON_BOOLEANS[op](*args)
    if function := _DIRECT.get(op):
        return function(*args)
    if op is ops.convert:
        return conversions.convert(x, source, attrs["dtype"])
    if op is ops.bitcast:
        return conversions.bitcast(x, attrs["dtype"])
    if op in TRANSCENDENTAL:
        function, name = TRANSCENDENTAL[op]
        return b.library(name, *args) if b.machine.for_size else function(*args)
    if op is ops.erf and x.dtype == F32 and not b.machine.for_size:
        return transcendental.erf(x)
    return b.library(op.name, *args)
