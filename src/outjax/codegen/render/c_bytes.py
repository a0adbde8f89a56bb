"""The loop IR's `dot` in C, by the best instructions for bytes that a processor has."""

from outjax.codegen.loops.ir import Value
from outjax.codegen.render.c_vectors import Choices, Definitions
from outjax.ir.types import I16, U16

# By a vector's bytes: what its intrinsics begin with, and when x86 has them for bytes.
_X86 = {
    16: ("_mm", "defined(__SSSE3__)"),
    32: ("_mm256", "defined(__AVX2__)"),
    64: ("_mm512", "defined(__AVX512BW__)"),
}


def _on_x86(type: str, nbytes: int, kind: str) -> Choices:
    """Its instructions take one factor without a sign, and without VNNI add pairs in 16 bits."""
    (prefix, has_bytes), cast = _X86[nbytes], f"(__m{8 * nbytes}i)"
    w, x = f"{cast}(w)", f"{cast}(x)"
    if kind == "signed":
        w, x = f"{prefix}_abs_epi8({w})", f"{prefix}_sign_epi8({x}, {w})"
    parts = [f"{cast}((w) & {mask}u)" for mask in ("0x7F7F7F7F", "0x80808080")]
    ones = f"{prefix}_set1_epi16(1)"
    sums = (
        f"({type}){prefix}_madd_epi16({prefix}_maddubs_epi16({part}, {x}), {ones})"
        for part in (parts if kind == "unsigned" else [w])
    )
    operands = f"({cast}(total), {w}, {x})"
    has_vnni = "defined(__AVX512VNNI__)" + " && defined(__AVX512VL__)" * (nbytes < 64)
    fused = [
        (has_vnni, "dpbusd_epi32"),
        *[("defined(__AVXVNNI__)", "dpbusd_avx_epi32")] * (nbytes < 64),
    ]
    return [
        *((condition, f"(({type}){prefix}_{name}{operands})") for condition, name in fused),
        (has_bytes, f"((total) + {' + '.join(sums)})"),
    ]


def _on_arm(type: str) -> Choices:
    w, x = "(int8x16_t)(w)", "(int8x16_t)(x)"
    low = f"vpaddlq_s16(vmull_s8(vget_low_s8({w}), vget_low_s8({x})))"
    high = f"vpaddlq_s16(vmull_high_s8({w}, {x}))"
    has_dot = "defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)"
    return [
        (has_dot, f"(({type})vdotq_s32((int32x4_t)(total), {w}, {x}))"),
        ("defined(__aarch64__)", f"((total) + ({type})vpaddq_s32({low}, {high}))"),
    ]


def dot_of_bytes(definitions: Definitions, x: Value) -> str:
    """The macro's name. Anywhere else, even and odd bytes are multiplied in lanes of 16 bits."""
    type, nbytes, kind = definitions.type(x), 4 * x.lanes, x.attr
    words = definitions.type(x.args[1])
    signed, unsigned = (definitions.vector_type(dtype, 2 * x.lanes) for dtype in (I16, U16))

    def products(shift: int) -> str:
        w, x = (f"(({unsigned})({name}) << {shift})" for name in "wx")
        w = f"({signed})({w} >> 8)" if kind == "unsigned" else f"(({signed}){w} >> 8)"
        pairs = f"({w} * (({signed}){x} >> 8))"
        return f"(({type})(({words}){pairs} << 16) >> 16) + (({type}){pairs} >> 16)"

    choices = [*_on_x86(type, nbytes, kind), *(_on_arm(type) if nbytes == 16 else ())]
    general = f"((total) + {products(0)} + {products(8)})"
    return definitions.macro(f"dot_{kind}_{type}", "total, w, x", general, choices)
