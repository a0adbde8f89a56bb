"""The types and macros that C source needs, for the vector extension of GCC and Clang.

A macro uses an intrinsic where the processor has one, and else works on any processor.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from outjax.codegen.loops.ir import Value
from outjax.ir.types import BOOL, F32, dtype_name

# By a vector's bytes: when x86 has it, and what its intrinsics begin with.
_X86 = {
    16: ("defined(__SSE2__)", "_mm"),
    32: ("defined(__AVX2__)", "_mm256"),
    64: ("defined(__AVX512F__)", "_mm512"),
}
_NEON = "defined(__aarch64__)"
_GCC_ON_X86 = "defined(__GNUC__) && defined(__x86_64__) && !defined(__clang__)"
_FMA = "defined(__FMA__) || defined(__ARM_FEATURE_FMA)"
_ROUNDING = {"floor": (9, "vrndmq"), "ceil": (10, "vrndpq"), "rint": (8, "vrndnq")}
_HAS_SHUFFLE = "defined(__clang__) || __GNUC__ >= 12"

_INTRINSICS = f"""\
#if {_NEON}
#include <arm_neon.h>
#elif defined(__clang__)
#include <immintrin.h>
#else /* GCC 12 warns of its own header. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif"""

# Each is a condition of the preprocessor, and the macro's text under it.
Choices = Sequence[tuple[str, str]]


def scalar_type(dtype: np.dtype) -> str:
    """Of a number in memory: a boolean is a byte, and a 16-bit float is its bits."""
    if dtype.kind == "f" and dtype.itemsize >= 4:
        return "float" if dtype == F32 else "double"
    return f"{'int' if dtype.kind == 'i' else 'uint'}{8 * dtype.itemsize}_t"


def _stored(dtype: np.dtype) -> np.dtype:
    is_native = dtype.kind == "i" or (dtype.kind == "f" and dtype.itemsize >= 4)
    return dtype if is_native else np.dtype(f"u{dtype.itemsize}")


def _lanewise(type: str, lanes: int, each: str) -> str:
    return f"(({type}){{{', '.join(each.format(n) for n in range(lanes))}}})"


class Definitions:
    """Collects what one program uses."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix  # of the macros
        self._types: dict[str, str] = {}
        self._macros: dict[str, list[str]] = {}
        self.uses_intrinsics = False

    def lines(self) -> Iterator[str]:
        if self.uses_intrinsics:
            yield _INTRINSICS
        yield from self._types.values()
        yield from (line for lines in self._macros.values() for line in lines)

    def vector_type(self, dtype: np.dtype, lanes: int) -> str:
        if lanes == 1:
            return scalar_type(dtype)
        name = f"{dtype_name(_stored(dtype))}x{lanes}"
        size = f"vector_size({lanes * dtype.itemsize})"
        self._types[name] = f"typedef {scalar_type(dtype)} {name} __attribute__(({size}));"
        return name

    def type(self, x: Value) -> str:
        """A mask is an `int`, or a vector of integers with all bits set or none."""
        if x.dtype == BOOL:
            return "int" if x.lanes == 1 else self.vector_type(np.dtype(f"i{x.width}"), x.lanes)
        return self.vector_type(x.dtype, x.lanes)

    def memory_type(self, dtype: np.dtype, lanes: int) -> str:
        """Scratch memory holds one type after another, and vectors lie anywhere in it."""
        type = self.vector_type(dtype, lanes)
        name = f"{type if lanes > 1 else dtype_name(_stored(dtype))}_at"
        if lanes == 1:
            self._types[name] = f"typedef {type} OUTJAX_MAY_ALIAS {name};"
        else:
            self._types[name] = f"typedef {type} {name} __attribute__((may_alias, aligned(1)));"
        return name

    def macro(self, name: str, parameters: str, general: str, choices: Choices = ()) -> str:
        name = self._prefix + name
        if name not in self._macros:
            head, lines = f"#define {name}({parameters}) ", []
            for n, (condition, text) in enumerate(choices):
                lines += [f"#{'el' * (n > 0)}if {condition}", head + text]
                self.uses_intrinsics |= bool(re.search(r"\b(_mm|v\w+q_)", text))
            self._macros[name] = (
                [*lines, "#else", head + general, "#endif"] if lines else [head + general]
            )
        return name

    def function(self, name: str, text: str) -> str:
        self._macros.setdefault(name, [f"static inline {text}"])
        return name

    def hold(self) -> str:
        """Keeps a vector in a register, and hides from GCC where it came from."""
        return self.macro("hold", "a", "(void)0", [(_GCC_ON_X86, '__asm__("" : "+v"(a))')])

    def rare_select(self) -> str:
        """A branch, for a NaN. GCC would move both floats to integer registers and back."""
        branch = '(__builtin_expect(m, 0) ? __extension__({ __asm__(""); a; }) : (b))'
        return self.macro("rare_select", "m, a, b", "((m) ? (a) : (b))", [(_GCC_ON_X86, branch)])

    def splat(self, x: Value) -> str:
        type = self.type(x)
        return self.macro(f"splat_{type}", "a", _lanewise(type, x.lanes, "a"))

    def select(self, x: Value) -> str:
        type, bits = self.type(x), self.vector_type(np.dtype(f"i{x.width}"), x.lanes)
        general = f"(({type})((({bits})(a) & (m)) | (({bits})(b) & ~(m))))"
        choices = []
        if x.lanes * x.width == 32:
            kind, real = ("ps", "__m256") if x.width == 4 else ("pd", "__m256d")
            blend = f"(({type})_mm256_blendv_{kind}(({real})(b), ({real})(a), ({real})(m)))"
            choices = [(f"{_X86[32][0]} && !defined(__AVX512VL__)", blend)]
        return self.macro(f"select_{type}", "m, a, b", general, choices)

    def shuffle(self, x: Value) -> str:
        source, order = x.args[0], ", ".join(f"i{n}" for n in range(x.lanes))
        pick = f"(i{{0}} < {source.lanes} ? (a) : (b))[i{{0}} % {source.lanes}]"
        # GCC goes through the stack to widen more than twofold, and stalls on the load.
        pair, lanes = "a, b", source.lanes
        while (lanes := 2 * lanes) < x.lanes:
            joined = f"__builtin_shufflevector({pair}, {', '.join(map(str, range(lanes)))})"
            pair = f"{joined}, {joined}"
        return self.macro(
            f"shuffle_{self.type(source)}_{x.lanes}",
            f"a, b, {order}",
            _lanewise(self.type(x), x.lanes, pick),
            [(_HAS_SHUFFLE, f"__builtin_shufflevector({pair}, {order})")],
        )

    def any(self, mask: Value) -> str:
        nbytes, choices = mask.lanes * mask.width, []
        if nbytes in _X86:
            condition, prefix = _X86[nbytes]
            cast = f"(__m{8 * nbytes}i)(m)"
            test = f"test_epi32_mask({cast}, {cast})" if nbytes == 64 else f"movemask_epi8({cast})"
            choices.append((condition, f"({prefix}_{test} != 0)"))
        if nbytes == 16:
            choices.append((_NEON, "(vmaxvq_u32((uint32x4_t)(m)) != 0)"))
        general = f"(({' | '.join(f'(m)[{n}]' for n in range(mask.lanes))}) != 0)"
        return self.macro(f"any_{self.type(mask)}", "m", general, choices)

    def widening_load(self, x: Value, stored: np.dtype) -> str:
        type, narrow = self.type(x), self.memory_type(stored, x.lanes)
        nbytes, choices = x.lanes * stored.itemsize, []
        if x.lanes * 4 in _X86:
            condition, prefix = _X86[x.lanes * 4]
            loads = {
                32: "_mm256_loadu_si256((const __m256i *)(p))",
                16: "_mm_loadu_si128((const __m128i *)(p))",
            }
            load = loads.get(
                nbytes, f"_mm_cvtsi{8 * nbytes}_si128((int{8 * nbytes}_t)*(const {narrow} *)(p))"
            )
            extend = (
                f"{prefix}_cvtep{'i' if stored.kind == 'i' else 'u'}{8 * stored.itemsize}_epi32"
            )
            choices = [(f"{condition} && defined(__SSE4_1__)", f"(({type}){extend}({load}))")]
        general = f"__builtin_convertvector(*(const {narrow} *)(p), {type})"
        return self.macro(f"load_{narrow.removesuffix('_at')}", "p", general, choices)

    def arithmetic(self, x: Value) -> str:
        """For the ops that C has no operator for."""
        op, type, nbytes = x.op, self.type(x), x.lanes * x.width
        parameters, suffix = "a, b, c"[: 3 * len(x.args) - 2], "f" * (x.dtype == F32)
        name = f"{op}_{type if x.lanes > 1 else dtype_name(x.dtype)}"
        choices: list[tuple[str, str]] = []
        if x.lanes > 1 and nbytes in _X86:
            choices += _intrinsics(x, type, parameters)
        if op == "fma":
            each = f"__builtin_fma{suffix}((a)[{{0}}], (b)[{{0}}], (c)[{{0}}])"
            fused = (
                _lanewise(type, x.lanes, each) if x.lanes > 1 else f"__builtin_fma{suffix}(a, b, c)"
            )
            has_double = "" if suffix else " && (!defined(__ARM_FP) || (__ARM_FP & 8))"
            choices += [] if choices else [(f"defined(__GNUC__) && ({_FMA}){has_double}", fused)]
            general = "((a) * (b) + (c))"
        elif op in ("larger", "smaller"):
            test, bits = f"(a) {'>' if op == 'larger' else '<'} (b)", np.dtype(f"i{x.width}")
            general = f"({test} ? (a) : (b))"
            if x.lanes > 1:
                general = f"{self.select(x)}(({self.vector_type(bits, x.lanes)})({test}), a, b)"
        elif op == "abs" and x.lanes > 1:
            bits_type = self.vector_type(np.dtype(f"i{x.width}"), x.lanes)
            general = f"(({type})(({bits_type})(a) & INT{8 * x.width}_MAX))"
        else:
            function = f"{'fabs' if op == 'abs' else op}{suffix}"
            general = (
                f"{function}(a)"
                if x.lanes == 1
                else _lanewise(type, x.lanes, f"{function}((a)[{{0}}])")
            )
        return self.macro(name, parameters, general, choices)


def _intrinsics(x: Value, type: str, parameters: str) -> Choices:
    op, nbytes = x.op, x.lanes * x.width
    condition, prefix = _X86[nbytes]
    if not x.is_float:
        if x.width != 4:
            return []
        name = f"{prefix}_{'max' if op == 'larger' else 'min'}_ep{'i' if x.is_signed else 'u'}32"
        cast = f"(__m{8 * nbytes}i)"
        return [(f"{condition} && defined(__SSE4_1__)", f"(({type}){name}({cast}(a), {cast}(b)))")]
    kind, arm = ("ps", "f32") if x.width == 4 else ("pd", "f64")
    x86, neon = None, None
    if op == "fma":
        condition, x86, neon = (
            f"{condition} && defined(__FMA__)",
            f"fmadd_{kind}(a, b, c)",
            f"vfmaq_{arm}(c, a, b)",
        )
    elif op == "sqrt":
        x86, neon = f"sqrt_{kind}(a)", f"vsqrtq_{arm}(a)"
    elif op in ("larger", "smaller"):
        x86 = f"{'max' if op == 'larger' else 'min'}_{kind}({parameters})"
    elif op in _ROUNDING:
        mode, name = _ROUNDING[op]
        condition, neon = f"{condition} && defined(__SSE4_1__)", f"{name}_{arm}(a)"
        x86 = f"round{'scale' * (nbytes == 64)}_{kind}(a, {mode})"
    choices = [(condition, f"(({type}){prefix}_{x86})")] if x86 else []
    return choices + [(_NEON, f"(({type}){neon})")] * (neon is not None and nbytes == 16)
