"""Exponentials, logarithms and sines on whole vectors, to a few units in the last place.

Each reduces its argument to a short interval, and sums a Taylor series there.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from outjax.codegen.assembly import Register
from outjax.ir.types import BOOL, F32, F64

# ln 2 in two parts. The first is so short that its product with an exponent is exact.
_LN2 = {
    F32: (0.693359375, -2.1219444005469057e-4),
    F64: (0.6931471803691238, 1.9082149292705877e-10),
}
# The same for pi / 2, with multiples below the limit.
_HALF_PI = (1.5707963267341256, 6.077100506506192e-11)
_LARGEST_REDUCED_ANGLE = 2.0**20


def from_library(name: str) -> Callable[..., Register]:
    """A function of the C library, called on one lane after another."""

    def call(x: Register, *others: Register) -> Register:
        function = f"{name}f" if x.dtype == F32 else name
        lanes = [[operand.lane(lane) for operand in (x, *others)] for lane in range(x.lanes)]
        return x.code.vector([first.call(function, *rest) for first, *rest in lanes])

    return call


def _fma(x: Register, y: Register | float, z: Register | float) -> Register:
    return x.intrinsic("fmuladd", y, z)


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """Lowest power first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _bits(x: Register) -> Register:
    return x.cast("bitcast", np.dtype(f"i{x.dtype.itemsize}"))


def _clamp(x: Register, low: float, high: float) -> Register:
    """NaN passes through."""
    x = x.unless(x < low, low)
    return x.unless(x > high, high)


def _nearest_multiple(x: Register, unit: float) -> tuple[Register, Register]:
    """`round(x / unit)` as a float and as an integer."""
    # Adding this pushes the fraction out, and leaves the integer in the low bits.
    shift = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = _fma(x, 1 / unit, shift)
    return shifted - shift, _bits(shifted) - _bits(shift)


def _power_of_two(exponent: Register, dtype: np.dtype) -> Register:
    info = np.finfo(dtype)
    return ((exponent + (info.maxexp - 1)) << info.nmant).cast("bitcast", dtype)


def _split_exponential(x: Register) -> tuple[Register, Register]:
    """`n` and `q` with `exp(x) = 2**n * (1 + q)`."""
    multiple, exponent = _nearest_multiple(x, math.log(2))
    high, low = _LN2[x.dtype]
    rest = _fma(multiple, -low, _fma(multiple, -high, x))
    degree = 7 if x.dtype == F32 else 13
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(2, degree + 1)])
    return exponent, _fma(series, rest * rest, rest)


def _largest_exponent(x: Register) -> float:
    """A little more than the logarithm of the largest float."""
    return (np.finfo(x.dtype).maxexp + 1) * math.log(2)


def exp(x: Register) -> Register:
    limit = _largest_exponent(x)
    exponent, excess = _split_exponential(_clamp(x, -1.2 * limit, limit))
    # Scaling in two steps overflows and underflows exactly when the result does.
    half = exponent >> 1
    first, second = _power_of_two(half, x.dtype), _power_of_two(exponent - half, x.dtype)
    return _fma(excess, first, first) * second


def _bounded_expm1(x: Register) -> Register:
    exponent, excess = _split_exponential(x)
    scale = _power_of_two(exponent, x.dtype)
    return _fma(excess, scale, scale - 1)


def expm1(x: Register) -> Register:
    result = _bounded_expm1(_clamp(x, -40, 40)).unless(x > 40, exp(x))
    return result.intrinsic("copysign", x)


def tanh(x: Register) -> Register:
    doubled = x.intrinsic("fabs") * 2
    excess = _bounded_expm1(doubled.unless(doubled > 40, 40))
    return (excess / (excess + 2)).intrinsic("copysign", x)


def sigmoid(x: Register) -> Register:
    return 1 / (1 + exp(-x))


def log(x: Register) -> Register:
    """With `x = 2**n * m` and `m` near 1, `log(m) = 2 * atanh((m - 1) / (m + 1))`."""
    info = np.finfo(x.dtype)
    exponent = (_bits(x) - _bits(x.like(math.sqrt(0.5)))) >> info.nmant
    fraction = (_bits(x) - (exponent << info.nmant)).cast("bitcast", x.dtype) - 1
    ratio = fraction / (fraction + 2)
    square = ratio * ratio
    terms = 4 if x.dtype == F32 else 10
    series = _polynomial(square, [2 / (2 * k + 3) for k in range(terms)])
    # 2 * ratio is fraction - ratio * fraction, which keeps the leading term exact.
    near_one = _fma(ratio, _fma(series, square, -fraction), fraction)
    multiple = exponent.cast("trunc", np.dtype("int32")).cast("sitofp", x.dtype)
    high, low = _LN2[x.dtype]
    result = _fma(multiple, high, _fma(multiple, low, near_one))
    result = x.unless(x < np.inf, result).unless(x < info.tiny, -np.inf)
    return result.unless(x < 0, np.nan)


def log1p(x: Register) -> Register:
    total = x + 1
    # To first order, what rounding the sum took from its logarithm.
    lost = (x - (total - 1)) / total
    result = log(total) + lost.unless(lost.compare("ne", lost), 0)
    return result.unless(total.compare("eq", 1), x)


def _sine(x: Register, quarter_turns: int) -> Register:
    """`sin(x + quarter_turns * pi / 2)` for moderate float32 `x`, reduced in float64."""
    wide = x.cast("fpext", F64)
    multiple, quadrant = _nearest_multiple(wide, math.pi / 2)
    rest = _fma(multiple, -_HALF_PI[1], _fma(multiple, -_HALF_PI[0], wide)).cast("fptrunc", F32)
    quadrant = quadrant.cast("trunc", np.dtype("int32")) + quarter_turns
    square = rest * rest
    sine = rest * _polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(5)])
    cosine = _polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in range(6)])
    result = sine.unless((quadrant & 1).compare("ne", 0), cosine)
    return (_bits(result) ^ ((quadrant & 2) << 30)).cast("bitcast", F32)


def _usually(
    name: str, is_usual: Callable[..., Register], in_vectors: Callable[..., Register]
) -> Callable[..., Register]:
    """A float32 function that leaves to the C library any vector with an unusual lane."""

    def function(x: Register, *others: Register) -> Register:
        code, library = x.code, from_library(name)
        if x.dtype != F32 or x.lanes < 4:
            return library(x, *others)
        flags = code.compute(f"bitcast {is_usual(x, *others)} to i{x.lanes}", BOOL)
        usual = code.compute(f"icmp eq i{x.lanes} {flags.name}, -1", BOOL)
        return code.branch(usual, lambda: [in_vectors(x, *others)], lambda: [library(x, *others)])[
            0
        ]

    return function


def _is_moderate(angle: Register) -> Register:
    return angle.intrinsic("fabs") < _LARGEST_REDUCED_ANGLE


def _positive_power(x: Register, y: Register) -> Register:
    return exp(y.cast("fpext", F64) * log(x.cast("fpext", F64))).cast("fptrunc", F32)


sin = _usually("sin", _is_moderate, lambda x: _sine(x, 0))
cos = _usually("cos", _is_moderate, lambda x: _sine(x, 1))
power = _usually(
    "pow", lambda x, y: (x > 0) & (x < np.inf) & (y.intrinsic("fabs") < np.inf), _positive_power
)
