"""Users' words as C: identifiers that clash with nothing, and comments that they cannot leave."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl complex concept const const_cast consteval
    constexpr constinit continue decltype default delete do double dynamic_cast else enum explicit
    export extern false float for friend goto if imaginary inline int linux long mutable namespace
    new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast
    struct switch template this thread_local throw true try typedef typeid typename typeof union
    unix unsigned using virtual void volatile while xor xor_eq errno stdin stdout stderr assert
"""
_MATHS = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh drem erf erfc exp exp10 exp2
    expm1 fabs fdim finite floor fma fmax fmin fmod frexp gamma hypot ilogb isfinite isinf isnan j0
    j1 jn ldexp lgamma llrint llround log log10 log1p log2 logb lrint lround modf nan nearbyint
    nextafter pow remainder remquo rint round scalb scalbn signbit significand sin sincos sinh sqrt
    tan tanh tgamma trunc y0 y1 yn
"""
# The library's functions that a model might be named after, and the generated code's own names.
_LIBRARY = """
    abort abs atoi bcopy bsearch calloc clock close div exit ffs free getenv index labs ldiv link
    main malloc memcmp memcpy memmove memset open pause pipe poll printf puts qsort raise rand
    random read realloc remove rename rindex select signal sleep srand std sync system time wait
    write
"""
_RESERVED = frozenset(_KEYWORDS.split())
_FUNCTIONS = frozenset(
    [*_LIBRARY.split(), *(name + end for name in _MATHS.split() for end in ("", "f", "l"))]
)
_TYPES_AND_MACROS = re.compile(
    r"\w*_t|[iuf]\d+(x\d+)?(_at)?|[A-Z][A-Z\d]*_[A-Z\d_]*|_[A-Z_]\w*|NAN|INFINITY|NULL|EOF|I"
)


def identifier(name: str, taken: Iterable[str] = ()) -> str:
    """`_` stands for what C does not allow, and follows a word that C has a use for."""
    word = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
    word = f"v{word}" if re.match(r"_[A-Z_]", word) else word
    word += "_" * (word in _RESERVED or bool(_TYPES_AND_MACROS.fullmatch(word)))
    taken = set(taken)
    while word in taken:
        word += "_"
    return word


def function_name(name: str, taken: Iterable[str] = ()) -> str:
    return identifier(name, {*taken, *_FUNCTIONS})


def _harmless(line: str) -> str:
    line = "".join(c for c in line.expandtabs(4) if not unicodedata.category(c).startswith("C"))
    # A comment's ends, and the trigraphs, of which one is a backslash.
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line).rstrip("\\ ")


def comment(text: str) -> str:
    lines = [
        part
        for line in text.strip().splitlines()
        for part in (
            textwrap.wrap(line, 96, subsequent_indent="    " * line.startswith(" "))
            if len(line) > 96
            else [line]
        )
    ]
    if len(lines) == 1:
        return f"/* {_harmless(lines[0])} */"
    return "\n".join(["/*", *(f" * {_harmless(line)}".rstrip() for line in lines), " */"])
