"""WebAssembly's binary format: numbers, opcodes and sections."""

import functools
from collections.abc import Iterable

import numpy as np

TYPES = {"i32": b"\x7f", "i64": b"\x7e", "f32": b"\x7d", "f64": b"\x7c", "v128": b"\x7b"}
NO_RESULT = b"\x40"
VECTOR_BYTES = 16

_INTEGER_TESTS = "eq ne lt_s lt_u gt_s gt_u le_s le_u"
_FLOAT_TESTS = "eq ne lt gt le"
_INTEGER_OPS = "add sub mul div_s div_u rem_s rem_u and or xor shl shr_s shr_u"
_FLOAT_OPS = "abs neg ceil floor trunc nearest sqrt add sub mul div min max"
_FROM_INTEGERS = "convert_i32_s convert_i32_u convert_i64_s convert_i64_u"
_FROM_FLOATS = "trunc_sat_f32_s trunc_sat_f32_u trunc_sat_f64_s trunc_sat_f64_u"
_FLOAT_LANE_OPS = "sqrt add sub mul div min max pmin pmax"

# Runs of consecutive opcodes, by the first. A name without a dot has the type of the one before.
_PLAIN = {
    0x02: "block loop if else",
    0x0B: "end br br_if br_table return call",
    0x1B: "select",
    0x20: "local.get set tee",
    0x28: "i32.load i64.load f32.load f64.load i32.load8_s load8_u load16_s load16_u",
    0x36: "i32.store i64.store f32.store f64.store i32.store8 store16",
    0x41: "i32.const i64.const f32.const f64.const",
    0x45: f"i32.eqz {_INTEGER_TESTS}",
    0x51: f"i64.{_INTEGER_TESTS}",
    0x5B: f"f32.{_FLOAT_TESTS}",
    0x61: f"f64.{_FLOAT_TESTS}",
    0x6A: f"i32.{_INTEGER_OPS}",
    0x7C: f"i64.{_INTEGER_OPS}",
    0x8B: f"f32.{_FLOAT_OPS}",
    0x99: f"f64.{_FLOAT_OPS}",
    0xA7: "i32.wrap_i64",
    0xAC: "i64.extend_i32_s extend_i32_u",
    0xB2: f"f32.{_FROM_INTEGERS} demote_f64 f64.{_FROM_INTEGERS} promote_f32",
    0xBC: "i32.reinterpret_f32 i64.reinterpret_f64 f32.reinterpret_i32 f64.reinterpret_i64",
}
_SATURATING = {0: f"i32.{_FROM_FLOATS} i64.{_FROM_FLOATS}"}
_SIMD = {
    0: "v128.load",
    8: "v128.load16_splat load32_splat load64_splat store const i8x16.shuffle",
    17: "i32x4.splat i64x2.splat f32x4.splat f64x2.splat",
    27: "i32x4.extract_lane replace_lane i64x2.extract_lane replace_lane",
    31: "f32x4.extract_lane replace_lane f64x2.extract_lane replace_lane",
    55: f"i32x4.{_INTEGER_TESTS}",
    65: f"f32x4.{_FLOAT_TESTS}",
    71: f"f64x2.{_FLOAT_TESTS}",
    77: "v128.not and andnot or xor bitselect",
    89: "v128.store16_lane store32_lane store64_lane load32_zero load64_zero",
    94: "f32x4.demote_f64x2_zero f64x2.promote_low_f32x4",
    103: "f32x4.ceil floor trunc nearest",
    116: "f64x2.ceil floor",
    135: "i16x8.extend_low_i8x16_s extend_high_i8x16_s extend_low_i8x16_u",
    139: "i16x8.shl shr_s shr_u",
    148: "f64x2.nearest",
    164: "i32x4.bitmask",
    167: "i32x4.extend_low_i16x8_s extend_high_i16x8_s extend_low_i16x8_u",
    171: "i32x4.shl shr_s shr_u add",
    177: "i32x4.sub",
    181: "i32x4.mul min_s min_u max_s max_u dot_i16x8_s",
    196: "i64x2.bitmask",
    199: "i64x2.extend_low_i32x4_s extend_high_i32x4_s extend_low_i32x4_u",
    203: "i64x2.shl shr_s shr_u add",
    209: "i64x2.sub",
    213: "i64x2.mul eq ne lt_s gt_s le_s",
    224: "f32x4.abs neg",
    227: f"f32x4.{_FLOAT_LANE_OPS} f64x2.abs neg",
    239: f"f64x2.{_FLOAT_LANE_OPS}",
    248: "i32x4.trunc_sat_f32x4_s trunc_sat_f32x4_u f32x4.convert_i32x4_s convert_i32x4_u",
    254: "f64x2.convert_low_i32x4_s convert_low_i32x4_u",
}


@functools.lru_cache(maxsize=1 << 14)
def unsigned(number: int) -> bytes:
    """In LEB128."""
    low, rest = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + unsigned(rest) if rest else bytes([low])


def signed(number: int) -> bytes:
    low = number & 0x7F
    return bytes([low]) if -64 <= number < 64 else bytes([low | 0x80]) + signed(number >> 7)


def _opcodes() -> Iterable[tuple[str, bytes]]:
    for prefix, runs in ((b"", _PLAIN), (b"\xfc", _SATURATING), (b"\xfd", _SIMD)):
        for first, names in runs.items():
            type = ""
            for number, name in enumerate(names.split(), first):
                own_type, dot, name = name.rpartition(".")
                type = own_type + dot or type
                yield type + name, prefix + (unsigned(number) if prefix else bytes([number]))


OPCODES = dict(_opcodes())


def op(name: str, *immediates: int) -> bytes:
    return OPCODES[name] + b"".join(map(unsigned, immediates))


def i32(number: int) -> bytes:
    """Pushes the number, modulo 2**32."""
    return OPCODES["i32.const"] + signed((number + (1 << 31)) % (1 << 32) - (1 << 31))


def literal(number: np.generic) -> bytes:
    if number.dtype.kind == "f":
        return OPCODES[f"f{8 * number.itemsize}.const"] + number.tobytes()
    if number.itemsize == 8:
        return OPCODES["i64.const"] + signed(int(number.view(np.int64)))
    return i32(int(number))


def sized(content: bytes) -> bytes:
    return unsigned(len(content)) + content


def vector(items: Iterable[bytes]) -> bytes:
    items = list(items)
    return unsigned(len(items)) + b"".join(items)


def function_type(parameters: Iterable[str], results: Iterable[str]) -> bytes:
    return b"\x60" + b"".join(vector(map(TYPES.__getitem__, x)) for x in (parameters, results))
