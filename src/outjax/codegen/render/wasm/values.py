"""The loop IR's values as instructions.

A scalar mask is 0 or 1, and a vector's lanes are all ones or all zeros. A short vector lies in the
low lanes of a v128, and a long one in several. What SIMD lacks is done a lane at a time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from outjax.codegen.loops.folding import uniform
from outjax.codegen.loops.ir import Value
from outjax.codegen.render.wasm.encoding import OPCODES, VECTOR_BYTES, i32, literal, op
from outjax.ir.types import BOOL, F32

_NAMES = {"rint": "nearest", "advance": "add", "scale": "mul"}
_BITWISE = ("and", "or", "xor", "not")
_VECTOR_CONVERSIONS = {
    ("float32", "float64"): "f64x2.promote_low_f32x4",
    ("float64", "float32"): "f32x4.demote_f64x2_zero",
    **{
        pair: f"{name}_{sign}"
        for integer, sign in (("int32", "s"), ("uint32", "u"))
        for pair, name in (
            ((integer, "float32"), "f32x4.convert_i32x4"),
            ((integer, "float64"), "f64x2.convert_low_i32x4"),
            (("float32", integer), "i32x4.trunc_sat_f32x4"),
            ((integer, "int64"), "i64x2.extend_low_i32x4"),
            ((integer, "uint64"), "i64x2.extend_low_i32x4"),
        )
    },
}


class Operands(Protocol):
    def parts(self, x: Value) -> Sequence[bytes]:
        """Code that pushes a scalar, or each v128 of a vector."""

    def library(self, name: str) -> bytes:
        """A call of a function of doubles."""


def scalar_type(x: Value) -> str:
    return "i32" if x.dtype == BOOL else _lane_type(x)


def _lane_type(x: Value) -> str:
    return f"{'f' if x.is_float else 'i'}{8 * x.width}"


def _shape(x: Value) -> str:
    return f"{_lane_type(x)}x{VECTOR_BYTES // x.width}"


def _sign(x: Value) -> str:
    return "s" if x.is_signed else "u"


def part_types(x: Value) -> list[str]:
    return [scalar_type(x)] if x.lanes == 1 else ["v128"] * -(-x.lanes * x.width // VECTOR_BYTES)


def _in_parts(items: Sequence, size: int) -> list[Sequence]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def constant_parts(x: Value) -> list[bytes]:
    """The sixteen bytes of each part of a constant vector."""
    numbers = np.resize(x.attr, max(x.lanes, VECTOR_BYTES // x.width))
    numbers = -numbers.astype(f"i{x.width}") if x.dtype == BOOL else numbers
    return [bytes(part) for part in _in_parts(numbers.tobytes(), VECTOR_BYTES)]


def _opcode(type: str, name: str, x: Value) -> bytes | None:
    return OPCODES.get(f"{type}.{name}") or OPCODES.get(f"{type}.{name}_{_sign(x)}")


def shuffle_bytes(first: bytes, second: bytes, order: Sequence[int]) -> bytes:
    """A short order is repeated, which engines know as a cheap pattern."""
    return first + second + op("i8x16.shuffle") + bytes(order) * (VECTOR_BYTES // len(order))


def _conversion(x: Value, result: Value) -> bytes:
    source, type = scalar_type(x), scalar_type(result)
    if x.is_float and result.is_float:
        return op("f32.demote_f64" if result.dtype == F32 else "f64.promote_f32")
    if x.is_float:
        return op(f"{type}.trunc_sat_{source}_{_sign(result)}")
    if result.is_float:
        return op(f"{type}.convert_{source}_{_sign(x)}")
    return op("i32.wrap_i64" if type == "i32" else f"i64.extend_i32_{_sign(x)}")


def _scalar(out: Operands, x: Value, args: Sequence[bytes]) -> bytes:
    """One lane of an elementwise op."""
    first, operands = x.args[0], b"".join(args)
    type = scalar_type(first)
    match x.op:
        case "select":
            return args[1] + args[2] + args[0] + op("select")
        case "larger" | "smaller":
            wins = _opcode(type, "gt" if x.op == "larger" else "lt", first)
            assert wins
            return operands + operands + wins + op("select")
        case "not" if x.dtype == BOOL:
            return operands + op("i32.eqz")
        case "not":
            return operands + literal(~x.dtype.type(0)) + op(f"{type}.xor")
        case "fma":
            return args[0] + args[1] + op(f"{type}.mul") + args[2] + op(f"{type}.add")
        case "convert":
            return operands + _conversion(first, x)
        case "bitcast" if type != scalar_type(x):
            return operands + op(f"{scalar_type(x)}.reinterpret_{type}")
        case "bitcast" | "remask":
            return operands
        case "library" if x.dtype == F32:
            widened = b"".join(arg + op("f64.promote_f32") for arg in args)
            return widened + out.library(x.attr) + op("f32.demote_f64")
        case "library":
            return operands + out.library(x.attr)
    opcode = _opcode(type, _NAMES.get(x.op, x.op), first)
    assert opcode, f"{x.op} of {first.dtype}"
    return operands + opcode


def _lane(out: Operands, x: Value, lane: int) -> bytes:
    if x.op == "constant":
        return literal(x.attr[lane] if x.attr.ndim else x.attr)
    part, lane = divmod(lane, VECTOR_BYTES // x.width)
    code = out.parts(x)[part] + op(f"{_shape(x)}.extract_lane", lane)
    if x.dtype != BOOL:
        return code
    return code + op("i32.wrap_i64") * (x.width == 8) + i32(1) + op("i32.and")


def _as_lane(x: Value, scalar: bytes) -> bytes:
    if x.dtype != BOOL:
        return scalar
    return i32(0) + scalar + op("i32.sub") + op("i64.extend_i32_s") * (x.width == 8)


def _built(x: Value, scalars: Sequence[bytes]) -> list[bytes]:
    def part(lanes: Sequence[bytes]) -> bytes:
        code = _as_lane(x, lanes[0]) + op(f"{_shape(x)}.splat")
        for n, lane in enumerate(lanes):
            if lane != lanes[0]:
                code += _as_lane(x, lane) + op(f"{_shape(x)}.replace_lane", n)
        return code

    return [*map(part, _in_parts(scalars, VECTOR_BYTES // x.width))]


def _permuted(sources: Sequence[bytes], order: Sequence[int]) -> list[bytes]:
    """The bytes of some parts, counted through all of them, in this order."""

    def part(wanted: Sequence[int]) -> bytes:
        places = [(sources[n // VECTOR_BYTES], n % VECTOR_BYTES) for n in wanted]
        code, *others = dict.fromkeys(source for source, _ in places)
        if not others:
            picks = [at for _, at in places]
            return code if picks == [*range(len(picks))] else shuffle_bytes(code, code, picks)
        held = [at for _, at in places]
        for other in others:
            picks = [VECTOR_BYTES + at if x == other else h for (x, at), h in zip(places, held)]
            code, held = shuffle_bytes(code, other, picks), [*range(len(places))]
        return code

    return [*map(part, _in_parts(order, VECTOR_BYTES))]


def _moved(out: Operands, x: Value, lanes: Sequence[int]) -> list[bytes]:
    """Lanes of the operands, each cut or repeated to the result's width."""
    first = x.args[0]
    stride = len(part_types(first)) * VECTOR_BYTES
    starts = (lane // first.lanes * stride + lane % first.lanes * first.width for lane in lanes)
    order = [start + n % first.width for start in starts for n in range(x.width)]
    return _permuted([part for arg in x.args for part in out.parts(arg)], order)


def _is_uniform(x: Value) -> bool:
    """Whether all its lanes are known to be equal."""
    if x.op == "constant":
        return x.attr.ndim == 0
    if x.op == "shuffle":
        return len(set(x.attr)) == 1
    return x.op == "splat" or (x.op in ("and", "bitcast") and all(map(_is_uniform, x.args)))


def _doublings(x: Value) -> int:
    """`n` if it is an integer times `2**n`, else 0."""
    factor = uniform(x.args[1]) if not x.is_float else None
    return int(factor).bit_length() - 1 if factor and factor > 0 and factor.bit_count() == 1 else 0


def _dot_of_bytes(total: bytes, w: bytes, x: bytes) -> bytes:
    """The odd bytes and then the even ones, with their signs, in lanes of 16 bits."""
    odd = i32(8) + op("i16x8.shr_s")
    for widen in (odd, i32(8) + op("i16x8.shl") + odd):
        total += w + widen + x + widen + op("i32x4.dot_i16x8_s") + op("i32x4.add")
    return total


def _simd(out: Operands, x: Value) -> Callable[..., bytes] | None:
    """What makes a part of an elementwise op from the same part of each operand."""
    first, name = x.args[0], _NAMES.get(x.op, x.op)
    shape = _shape(first)
    match name:
        case "bitcast":
            return lambda a: a
        case "select":
            return lambda mask, a, b: a + b + mask + op("v128.bitselect")
        case "fma":
            return lambda a, b, c: a + b + op(f"{shape}.mul") + c + op(f"{shape}.add")
        case "dot":
            return _dot_of_bytes
        case "larger" | "smaller" if x.is_float:
            return lambda a, b: b + a + op(f"{shape}.{'pmax' if name == 'larger' else 'pmin'}")
        case "larger" | "smaller":
            opcode = _opcode(shape, "max" if name == "larger" else "min", first)
        case "shl" | "shr":
            if not _is_uniform(x.args[1]):
                return None
            amount = _lane(out, x.args[1], 0) + op("i32.wrap_i64") * (x.width == 8)
            shift = amount + op(f"{shape}.shl" if name == "shl" else f"{shape}.shr_{_sign(x)}")
            return lambda a, _: a + shift
        case "mul" if doublings := _doublings(x):
            return lambda a, _: a + i32(doublings) + op(f"{shape}.shl")
        case "convert":
            if len(part_types(x)) != len(part_types(first)):
                return None
            opcode = OPCODES.get(_VECTOR_CONVERSIONS.get((first.dtype.name, x.dtype.name), ""))
        case _:
            opcode = _opcode("v128" if name in _BITWISE else shape, name, first)
    return (lambda *parts: b"".join(parts) + opcode) if opcode else None


def _any(out: Operands, mask: Value) -> bytes:
    joined = functools.reduce(lambda a, b: a + b + op("v128.or"), out.parts(mask))
    used = i32((1 << min(mask.lanes, VECTOR_BYTES // mask.width)) - 1) + op("i32.and")
    return joined + op(f"{_shape(mask)}.bitmask") + used + i32(0) + op("i32.ne")


def instructions(out: Operands, x: Value) -> Sequence[bytes]:
    """For each part of a value that depends on its operands alone."""
    match x.op:
        case "extract":
            return [_lane(out, x.args[0], x.attr)]
        case "any":
            return [_any(out, x.args[0])]
        case "splat" | "build":
            scalars = [out.parts(arg)[0] for arg in x.args]
            return _built(x, scalars * (x.lanes // len(scalars)))
        case "shuffle":
            return _moved(out, x, x.attr)
        case "remask" if x.lanes > 1:
            return _moved(out, x, range(x.lanes))
    if x.lanes == 1:
        return [_scalar(out, x, [out.parts(arg)[0] for arg in x.args])]
    if simd := _simd(out, x):
        return [*map(simd, *map(out.parts, x.args))]
    lanes = ([_lane(out, arg, n) for arg in x.args] for n in range(x.lanes))
    return _built(x, [_scalar(out, x, args) for args in lanes])


def _pieces(stored: np.dtype, x: Value) -> tuple[int, int]:
    """How many parts a vector has, and how many bytes each takes in memory."""
    count = len(part_types(x))
    return count, x.lanes * stored.itemsize // count


def loads(stored: np.dtype, x: Value, address: bytes, offset: int) -> list[bytes]:
    """`x` from the bytes that start at `address + offset`."""
    bits = 8 * stored.itemsize
    if x.lanes == 1:
        name = f"{scalar_type(x)}.load" + (f"{bits}_{_sign(x)}" if bits < 32 else "")
        return [address + op(name, 0, offset)]
    count, size = _pieces(stored, x)
    name = {2: "load16_splat", 4: "load32_zero", 8: "load64_zero", 16: "load"}[size]
    widening = op(f"i16x8.extend_low_i8x16_{_sign(x)}") * (bits < 16)
    widening += op(f"i32x4.extend_low_i16x8_{_sign(x)}") * (bits < 32)
    return [address + op(f"v128.{name}", 0, offset + n * size) + widening for n in range(count)]


def stores(out: Operands, stored: np.dtype, x: Value, address: bytes, offset: int) -> bytes:
    bits = 8 * stored.itemsize
    if x.lanes == 1:
        name = f"{scalar_type(x)}.store{bits if bits < 32 else ''}"
        return address + out.parts(x)[0] + op(name, 0, offset)
    code, (_, size) = b"", _pieces(stored, x)
    for n, part in enumerate(out.parts(x)):
        if bits < 32:
            order = [at for at in range(VECTOR_BYTES) if at % x.width < stored.itemsize]
            part = shuffle_bytes(part, part, order)
        place = 0, offset + n * size
        is_whole = size == VECTOR_BYTES
        store = (
            op("v128.store", *place) if is_whole else op(f"v128.store{8 * size}_lane", *place, 0)
        )
        code += address + part + store
    return code
