"""Exponentials, logarithms and sines on whole vectors, to a few units in the last place.

Each reduces its argument to a short interval, and sums a Taylor series there.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from outjax.codegen.loops.builder import State
from outjax.codegen.loops.ir import Value
from outjax.ir.types import F32, F64, I32

# ln 2 in two parts. The first is so short that its product with an exponent is exact.
_LN2 = {
    F32: (0.693359375, -2.1219444005469057e-4),
    F64: (0.6931471803691238, 1.9082149292705877e-10),
}
# The same for pi / 2, with multiples up to the largest reduced angle.
_HALF_PI = {
    F32: (1.57080078125, -4.453584551811218e-06, -8.706138032721356e-10, 6.223372171896613e-14),
    F64: (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32),
}
_LARGEST_REDUCED_ANGLE = {F32: 6000.0, F64: 1e6}
_SINES = ("sin", "cos")
# erf(x) / x as a ratio of polynomials in x², fitted for the least relative error (2e-8).
_ERF_ABOVE = (1.12837915, 0.19040705, 0.052748805, 0.00376564329, 0.000284883543, 2.05008571e-06)
_ERF_BELOW = (1.0, 0.502076595, 0.114109357, 0.0149692691, 0.00116254232, 3.80917416e-05)
_ERF_IS_ONE = 3.92


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first. On a scalar nothing hides the latency, so two halves run side by side."""
    b = x.builder
    if x.lanes == 1 and len(coefficients) > 4:
        square = x * x
        odd, even = (_horner(square, coefficients[first::2]) for first in (1, 2))
        return b.fma(b.fma(even, x, odd), x, coefficients[0])
    return _horner(x, coefficients)


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.builder.fma(total, x, coefficient)
    return total


def _bits(x: Value) -> Value:
    return x.builder.bitcast(x, np.dtype(f"i{x.width}"))


def _sign_bit(x: Value) -> Value:
    return _bits(x) & _bits(x.like(-0.0))


def _with_sign(magnitude: Value, sign: Value) -> Value:
    return magnitude.builder.bitcast(_bits(magnitude) ^ sign, magnitude.dtype)


def clamp(x: Value, low: float, high: float) -> Value:
    """NaN passes through."""
    b = x.builder
    return b.apply("smaller", x.like(high), b.apply("larger", x.like(low), x))


def _nearest_multiple(x: Value, unit: float) -> tuple[Value, Value]:
    """`round(x / unit)` as a float, and as an integer whose low bits are right."""
    # Adding this pushes the fraction out, and leaves the integer in the low bits.
    shift = 1.5 * 2.0 ** np.finfo(x.dtype).nmant
    shifted = x.builder.fma(x, 1 / unit, shift)
    return shifted - shift, _bits(shifted)


def _power_of_two(exponent: Value, dtype: np.dtype) -> Value:
    info = np.finfo(dtype)
    return exponent.builder.bitcast((exponent + (info.maxexp - 1)) << info.nmant, dtype)


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """`n` and `q` with `exp(x) = 2**n * (1 + q)`. Only the low bits of `n` are right."""
    b = x.builder
    multiple, exponent = _nearest_multiple(x, math.log(2))
    high, low = _LN2[x.dtype]
    rest = b.fma(multiple, -low, b.fma(multiple, -high, x))
    degree = 7 if x.dtype == F32 else 13
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(2, degree + 1)])
    return exponent, b.fma(series, rest * rest, rest)


def exp(x: Value) -> Value:
    b, limit = x.builder, (np.finfo(x.dtype).maxexp + 1) * math.log(2)
    exponent, excess = _split_exponential(clamp(x, -1.2 * limit, limit))
    # Scaling in two steps overflows and underflows exactly when the result does.
    unsigned = b.bitcast(exponent, np.dtype(f"u{x.width}"))
    half = unsigned >> 1
    first, second = _power_of_two(half, x.dtype), _power_of_two(unsigned - half, x.dtype)
    return b.fma(excess, first, first) * second


def exp_of_negative(x: Value) -> Value:
    """For `x <= 0`, as in a softmax. What would be subnormal is 0."""
    b, least = x.builder, (np.finfo(x.dtype).minexp - 1) * math.log(2)
    exponent, excess = _split_exponential(b.apply("larger", x.like(least), x))
    scale = _power_of_two(exponent, x.dtype)
    return b.fma(excess, scale, scale)


def _bounded_expm1(x: Value) -> Value:
    exponent, excess = _split_exponential(x)
    scale = _power_of_two(exponent, x.dtype)
    return x.builder.fma(excess, scale, scale - 1)


def expm1(x: Value) -> Value:
    result = x.builder.select(x > 40, exp(x), _bounded_expm1(clamp(x, -40, 40)))
    return _with_sign(abs(result), _sign_bit(x))


def tanh(x: Value) -> Value:
    excess = _bounded_expm1(x.builder.apply("smaller", x.like(40), abs(x) * 2))
    return _with_sign(excess / (excess + 2), _sign_bit(x))


def erf(x: Value) -> Value:
    """Of float32."""
    x = clamp(x, -_ERF_IS_ONE, _ERF_IS_ONE)
    square = x * x
    ratio = x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    at_end = _with_sign(x.like(1), _sign_bit(x))
    return x.builder.select(abs(x) >= _ERF_IS_ONE, at_end, clamp(ratio, -1, 1))


def log(x: Value) -> Value:
    """With `x = 2**n * m` and `m` near 1, `log(m) = 2 * atanh((m - 1) / (m + 1))`."""
    b, info = x.builder, np.finfo(x.dtype)
    exponent = (_bits(x) - _bits(x.like(math.sqrt(0.5)))) >> info.nmant
    fraction = b.bitcast(_bits(x) - (exponent << info.nmant), x.dtype) - 1
    ratio = fraction / (fraction + 2)
    square = ratio * ratio
    terms = 4 if x.dtype == F32 else 10
    series = _polynomial(square, [2 / (2 * k + 3) for k in range(terms)])
    # 2 * ratio is fraction - ratio * fraction, which keeps the leading term exact.
    near_one = b.fma(ratio, b.fma(series, square, -fraction), fraction)
    multiple = b.convert(b.convert(exponent, I32), x.dtype)
    high, low = _LN2[x.dtype]
    result = b.select(x < np.inf, b.fma(multiple, high, b.fma(multiple, low, near_one)), x)
    return b.select(x < 0, np.nan, b.select(x < info.tiny, -np.inf, result))


def log1p(x: Value) -> Value:
    b, total = x.builder, x + 1
    # To first order, what rounding the sum took from its logarithm.
    lost = (x - (total - 1)) / total
    return b.select(total.equals(1), x, log(total) + b.select(lost.differs(lost), 0, lost))


def _unless_unusual(usual: Value, is_unusual: Value, name: str, *args: Value) -> Value:
    """Those lanes go to the library, and a lane's result does not depend on its neighbours."""
    b = usual.builder
    [result] = b.branch(
        b.any(is_unusual),
        lambda: [b.select(is_unusual, b.library(name, *args), usual)],
        lambda: [usual],
    )
    return result


def _sine_series(x: Value) -> list[Value]:
    """The sine and cosine of an angle within an eighth of a turn."""
    square, terms = x * x, 5 if x.dtype == F32 else 9
    odd = [(-1) ** k / math.factorial(2 * k + 1) for k in range(terms)]
    even = [(-1) ** k / math.factorial(2 * k) for k in range(terms + (x.dtype == F32))]
    return [x * _polynomial(square, odd), _polynomial(square, even)]


def _reduced_sines(x: Value) -> list[Value]:
    b = x.builder
    multiple, quadrant = _nearest_multiple(x, math.pi / 2)
    rest = x
    for part in _HALF_PI[x.dtype]:
        rest = b.fma(multiple, -part, rest)
    sine, cosine = _sine_series(rest)
    is_odd = (quadrant & 1).differs(0)
    if x.lanes == 1:  # whose bits are a slow move away
        sign = b.select((quadrant & 2).differs(0), x.like(-1), 1)
        return [b.select(is_odd, cosine, sine) * sign, b.select(is_odd, -sine, cosine) * sign]
    signs = [(turns & 2) << (8 * x.width - 2) for turns in (quadrant, quadrant + 1)]
    sine, cosine = map(
        _with_sign, (b.select(is_odd, cosine, sine), b.select(is_odd, sine, cosine)), signs
    )
    return [b.select(x.equals(0), x, sine), cosine]


def _scalar_sines(x: Value) -> State:
    """Nothing hides the latency, so a small angle skips the reduction."""
    b = x.builder

    def beyond() -> State:
        is_huge = abs(x) > _LARGEST_REDUCED_ANGLE[x.dtype]
        return b.branch(
            is_huge, lambda: [b.library(name, x) for name in _SINES], lambda: _reduced_sines(x)
        )

    return b.once(
        ("sines", x), lambda: b.branch(abs(x) < math.pi / 4, lambda: _sine_series(x), beyond)
    )


def _sine(name: str, x: Value) -> Value:
    if x.lanes == 1:
        return _scalar_sines(x)[_SINES.index(name)]
    usual = _reduced_sines(x)[_SINES.index(name)]
    return _unless_unusual(usual, abs(x) > _LARGEST_REDUCED_ANGLE[x.dtype], name, x)


sin, cos = (functools.partial(_sine, name) for name in _SINES)


def _in_doubles(function: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    b, count = x.builder, max(1, x.lanes // 2) if x.dtype == F32 else x.lanes
    parts = []
    for first in range(0, x.lanes, count):
        lanes = range(first, first + count)
        wide = (b.convert(b.assemble([(z, n) for n in lanes]), F64) for z in (x, y))
        parts.append(b.convert(function(*wide), x.dtype))
    return b.assemble([(part, lane) for part in parts for lane in range(count)])


def power(x: Value, y: Value) -> Value:
    b = x.builder
    if x.dtype != F32 or (x.lanes < 4 and b.machine.has_libm):
        return b.library("pow", x, y)
    usual = _in_doubles(lambda base, exponent: exp(exponent * log(base)), x, y)
    is_usual = ((x > 0) | (x.equals(0) & (y > 0))) & (x < np.inf) & (abs(y) < np.inf)
    return _unless_unusual(usual, ~is_usual, "pow", x, y)


def _short_remainder(x: Value, y: Value) -> Value:
    """Exact for a quotient below 2**26, whose products with both halves of `y` are."""
    b = x.builder
    whole, high = b.apply("floor", x / y), b.bitcast(_bits(y) & -(1 << 27), F64)
    rest = x - whole * high - whole * (y - high)
    return b.select(rest < 0, rest + y, rest)


def fmod(x: Value, y: Value) -> Value:
    """Written out where the library is a slow call away."""
    if x.builder.machine.has_libm:
        return x.builder.library("fmod", x, y)
    usual = _with_sign(_in_doubles(_short_remainder, abs(x), abs(y)), _sign_bit(x))
    is_usual = (abs(x) < abs(y) * 2**25) & (abs(y) < 2.0 ** (np.finfo(x.dtype).maxexp - 27))
    return _unless_unusual(usual, ~is_usual, "fmod", x, y)
