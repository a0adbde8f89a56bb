"""The elementwise ops, on registers. None traps or leaves its result undefined."""

import operator
from collections.abc import Callable

import numpy as np

from outjax.codegen import transcendental
from outjax.codegen.assembly import Register
from outjax.ir import Op
from outjax.ir.types import BF16, BOOL, F16, F32, U16, U32
from outjax.ops import elementwise as ops

Function = Callable[..., Register]


def _method(name: str, first: str) -> Function:
    return lambda x, *others: getattr(x, name)(first, *others)


def _extreme(name: str, on_booleans: Function) -> Function:
    def extreme(x: Register, y: Register) -> Register:
        if x.dtype == BOOL:
            return on_booleans(x, y)
        if x.is_float:
            return x.intrinsic(f"{name}imum", y)
        return x.intrinsic(f"{'s' if x.is_signed else 'u'}{name}", y)

    return extreme


maximum, minimum = _extreme("max", operator.or_), _extreme("min", operator.and_)


def _division(name: str, on_floats: Function) -> Function:
    def divide(x: Register, y: Register) -> Register:
        if x.is_float:
            return on_floats(x, y)
        traps = y.compare("eq", 0)
        if x.is_signed:
            traps |= y.compare("eq", -1) & x.compare("eq", np.iinfo(x.dtype).min)
        return x.binary(f"{'s' if x.is_signed else 'u'}{name}", y.unless(traps, 1))

    return divide


def _shift(opcode: str) -> Function:
    return lambda x, amount: x.binary(opcode, amount & (8 * x.dtype.itemsize - 1))


def _absolute(x: Register) -> Register:
    return x.intrinsic("fabs") if x.is_float else x.unless(x < 0, -x)


def _sign(x: Register) -> Register:
    result = x.unless(x > 0, 1)
    return result if x.dtype.kind == "u" else result.unless(x < 0, -1)


def _to_bfloat16(x: Register) -> Register:
    """Rounds to nearest, ties to even."""
    bits = x.cast("bitcast", U32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return rounded.unless(x.compare("ne", x), 0x7FC0).cast("trunc", U16).cast("bitcast", BF16)


def convert(x: Register, *, dtype: np.dtype) -> Register:
    if x.dtype == dtype:
        return x
    if x.dtype == BF16:
        return convert((x.cast("zext", U32) << 16).cast("bitcast", F32), dtype=dtype)
    if F32 not in (x.dtype, dtype) and (dtype in (BF16, F16) or x.dtype == F16):
        return convert(convert(x, dtype=F32), dtype=dtype)
    if dtype == BF16:
        return _to_bfloat16(x)
    if dtype == BOOL:
        return x.compare("ne", 0)
    grows = x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize
    if x.is_float and dtype.kind == "f":
        return x.cast("fpext" if grows else "fptrunc", dtype)
    if x.is_float:
        result = x.cast("fptosi" if dtype.kind == "i" else "fptoui", dtype)
        return result.derive(f"freeze {result}")
    if dtype.kind == "f":
        return x.cast("sitofp" if x.is_signed else "uitofp", dtype)
    return x.cast(("sext" if x.is_signed else "zext") if grows else "trunc", dtype)


# Ops by the dtypes that they serve. Legalisation widens the 16-bit floats.
ON_ANYTHING: dict[Op, Function] = {
    ops.select: lambda condition, on_true, on_false: on_false.unless(condition, on_true),
    ops.convert: convert,
    ops.bitcast: lambda x, *, dtype: x.cast("bitcast", dtype),
}
ON_ORDERED: dict[Op, Function] = {
    ops.maximum: maximum,
    ops.minimum: minimum,
    **{op: _method("compare", op.name) for op in (ops.eq, ops.ne, ops.lt, ops.le)},
}
ON_BITS: dict[Op, Function] = {
    ops.bit_and: operator.and_,
    ops.bit_or: operator.or_,
    ops.bit_xor: operator.xor,
    ops.bit_not: lambda x: x ^ -1,
}
ON_INTEGERS: dict[Op, Function] = {
    ops.shift_left: _shift("shl"),
    ops.shift_right_logical: _shift("lshr"),
    ops.shift_right_arithmetic: _shift("ashr"),
}
ON_NUMBERS: dict[Op, Function] = {
    ops.add: operator.add,
    ops.sub: operator.sub,
    ops.mul: operator.mul,
    ops.div: _division("div", operator.truediv),
    ops.rem: _division("rem", transcendental.from_library("fmod")),
    ops.neg: operator.neg,
    ops.absolute: _absolute,
    ops.sign: _sign,
}
ON_FLOATS: dict[Op, Function] = {
    **{op: _method("intrinsic", op.name) for op in (ops.floor, ops.ceil, ops.sqrt)},
    ops.round_even: _method("intrinsic", "rint"),
    ops.rsqrt: lambda x: 1 / x.intrinsic("sqrt"),
    ops.is_finite: lambda x: x.intrinsic("fabs") < np.inf,
    **{
        getattr(ops, name): getattr(transcendental, name)
        for name in ("exp", "expm1", "log", "log1p", "sigmoid", "tanh", "sin", "cos", "power")
    },
}
IN_LIBRARY: dict[Op, Function] = {
    op: transcendental.from_library(op.name)
    for op in (
        *(ops.erf, ops.erfc, ops.tan, ops.asin, ops.acos, ops.atan, ops.atan2),
        *(ops.sinh, ops.cosh, ops.asinh, ops.acosh, ops.atanh),
    )
}
