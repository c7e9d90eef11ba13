"""Math functions built from basic arithmetic, for both float32 and float64.

GLSL.std.450 has no ``erf`` and no transcendental functions in float64. Vulkan also allows large
errors in those that it has: 2^-11 in ``sin``, and 4096 ulps in ``atan``. So none of them is used.

A plain ``/`` may be 2.5 ulps off and lose NaN, so it is used only where the divisor is moderate.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from ...passes.polynomials import (
    LN2_PARTS,
    erf_over_root,
    fit_polynomial,
    power_coefficients,
    tanh_over_root,
)
from .angle_reduction import reduce_angle
from .conversions import highest_bit, to_bits
from .float_arithmetic import divide, floor, fma, is_odd, round_to_even, sqrt
from .float_parts import (
    Pair,
    copysign,
    decompose,
    exact_product,
    exact_sum,
    format_of,
    is_double,
    is_finite,
    is_negative,
    is_normal,
    is_zero,
    ldexp,
    nearest_integer,
    pair_product,
    pair_sum,
    times_sign_of,
)
from .opcodes import Op
from .values import Value, bit_width, subroutine


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial whose coefficients are listed from the lowest power up."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _approximate(
    function: Callable[[float], float], x: Value, low: float, high: float, degrees: tuple[int, int]
) -> Value:
    """Evaluate a polynomial that is fitted to a smooth function between ``low`` and ``high``.

    ``degrees`` has its degree for float32 and for float64.
    """
    t = x * (2 / (high - low)) - (high + low) / (high - low)
    series = fit_polynomial(function, low, high, degrees[is_double(x)])
    return _horner(t, power_coefficients(series, (low + high) / 2, (high - low) / 2))


def _scaled_exp(rest: Value, exponent: Value) -> Value:
    """Return ``exp(rest) * 2**exponent`` for a small ``rest``, by the Taylor series."""
    series = _horner(rest, [1 / math.factorial(n) for n in range(14 if is_double(rest) else 8)])
    return ldexp(series, exponent)


def _clamp(x: Value, limit: float) -> Value:
    """Limit a value to the range from ``-limit`` to ``limit``. NaN stays NaN."""
    # NVIDIA's driver turns the two plain comparisons into a minimum and maximum, which drop NaN.
    return (abs(x) > limit).select((x < 0).select(x.like(-limit), limit), x)


@subroutine
def exp(x: Value, correction: Value | None = None) -> Value:
    """Return ``exp(x + correction)``, where the correction is about an ulp of ``x``."""
    limit = 760 if is_double(x) else 110
    rest = _clamp(x, limit)
    count, exponent = nearest_integer(rest * (1 / math.log(2)))
    for part in LN2_PARTS:
        rest = rest - count * part
    if correction is not None:
        rest = rest + (abs(x) > limit).select(0, correction)
    return _scaled_exp(rest, exponent)


@subroutine
def exp2(x: Value) -> Value:
    x = _clamp(x, 1100 if is_double(x) else 160)
    count, exponent = nearest_integer(x)
    return _scaled_exp((x - count) * math.log(2), exponent)


def _near_one(x: Value) -> tuple[Value, Value]:
    """Return two floats, a fraction near 1 and an exponent, for the size of a normal number."""
    fraction, exponent = decompose(x)
    is_high = fraction > math.sqrt(2)
    return is_high.select(fraction * 0.5, fraction), (exponent + is_high.cast("int32")).cast(
        x.dtype
    )


def _atanh_series(x: Value) -> list[float]:
    """The coefficients of ``log(f) / r`` in powers of ``r * r``, for ``r = (f - 1) / (f + 1)``."""
    return [2 / (2 * n + 1) for n in range(13 if is_double(x) else 7)]


def _logarithm(x: Value, base: float) -> Value:
    fraction, exponent = _near_one(x)
    ratio = (fraction - 1) / (fraction + 1)
    series = [term / math.log(base) for term in _atanh_series(x)[:-2]]
    result = exponent * math.log(2, base) + ratio * _horner(ratio * ratio, series)
    special = is_zero(x).select(-math.inf, (x > 0).select(x, math.nan))
    return (is_normal(x) & (x > 0)).select(result, special)


@subroutine
def log(x: Value) -> Value:
    return _logarithm(x, math.e)


@subroutine
def log1p(x: Value) -> Value:
    total = x + 1
    rounding_error = x - (total - 1)
    result = log(total) + ((total > 0) & (total < 1e20)).select(rounding_error / total, 0)
    return total.equals(1).select(x, result)


def _constant_pair(x: Value, number: Fraction) -> Pair:
    high = float(np.dtype(x.dtype).type(number))
    return x.like(high), x.like(float(number - Fraction(high)))


def _precise_log(x: Value) -> Pair:
    """Return the logarithm of a normal number's size, with a dozen bits more than a float has."""
    (fraction, exponent), zero = _near_one(x), x.like(0)
    above, (total, total_error) = fraction - 1, exact_sum(fraction, 1)
    estimate = above / total
    product, product_error = exact_product(estimate, total)
    ratio = estimate, (((above - product) - product_error) - estimate * total_error) / total
    square = pair_product(ratio, ratio)
    series = _horner(square[0], _atanh_series(x)[2:]), zero
    for term in (Fraction(2, 3), Fraction(2)):
        series = pair_sum(_constant_pair(x, term), pair_product(series, square))
    ln2 = _constant_pair(x, Fraction("0.693147180559945309417232121458176568"))
    return pair_sum(pair_product((exponent, zero), ln2), pair_product(ratio, series))


@subroutine
def power(x: Value, y: Value) -> Value:
    # Past this limit an exponent is even, and overflows or underflows any base but 1 and -1.
    y = _clamp(y, 2.0**12 / format_of(x).epsilon)
    size = exp(*pair_product(_precise_log(x), (y, y.like(0))))
    size = is_normal(x).select(size, (is_zero(x) ^ (y < 0)).select(x.like(0), math.inf))
    is_nan = x.is_nan() | y.is_nan() | (x < 0) & is_normal(x) & (floor(y) < y)
    result = is_nan.select(math.nan, is_odd(abs(y)).select(times_sign_of(size, x), size))
    return (y.equals(0) | x.equals(1)).select(1, result)


def _scaled_erfc(inverse: float) -> float:
    """Return ``erfc(x) * exp(x**2)`` at ``x = 1 / inverse``, a form that a polynomial fits well."""
    return math.erfc(1 / inverse) * math.exp(inverse**-2)


@subroutine
def erf(x: Value) -> Value:
    limit = 6 if is_double(x) else 4
    abs_x = _clamp(abs(x), limit)
    near = x * _approximate(erf_over_root, x * x, 0, 1, (5, 12))
    far = 1 - exp(-(abs_x * abs_x)) * _approximate(_scaled_erfc, 1 / abs_x, 1 / limit, 1, (7, 22))
    return (abs_x >= 1).select(times_sign_of(far, x), near)


def _sinh_near_zero(x: Value) -> Value:
    return x * _horner(
        x * x, [1 / math.factorial(2 * n + 1) for n in range(10 if is_double(x) else 6)]
    )


def _half_exponentials(x: Value) -> tuple[Value, Value]:
    """Return ``exp(|x|) / 2`` and ``exp(-|x|) / 2``, even where ``exp(|x|)`` itself overflows."""
    root = exp(abs(x) * 0.5)
    large = root * 0.5 * root
    return large, (large < 1e20).select(0.25 / large, 0)


@subroutine
def sinh(x: Value) -> Value:
    large, small = _half_exponentials(x)
    return (abs(x) < 1).select(_sinh_near_zero(x), times_sign_of(large - small, x))


@subroutine
def cosh(x: Value) -> Value:
    large, small = _half_exponentials(x)
    return large + small


@subroutine
def tanh(x: Value) -> Value:
    far = 1 - 2 / (exp(_clamp(abs(x), 20) * 2) + 1)
    near = x * _approximate(tanh_over_root, x * x, 0, 0.4, (5, 12))
    return (x * x >= 0.4).select(times_sign_of(far, x), near)


def sigmoid(x: Value) -> Value:
    small = exp(-abs(x))
    return (x >= 0).select(1, small) * (1 / (small + 1))


def _sine(x: Value, quarter_turns: int) -> Value:
    """Return ``sin(|x| + quarter_turns * pi / 2)`` for a finite ``x``."""
    quarters, rest = reduce_angle(abs(x))
    terms = range(10 if is_double(x) else 6)
    odd, even = (
        _horner(rest * rest, [(-1) ** n / math.factorial(2 * n + k) for n in terms]) for k in (1, 0)
    )
    quadrant = quarters + quarter_turns
    value = (quadrant & 1).equals(0).select(rest * odd, even)
    return (quadrant & 2).equals(0).select(value, -value)


@subroutine
def sin(x: Value) -> Value:
    return is_finite(x).select(times_sign_of(_sine(x, 0), x), math.nan)


@subroutine
def cos(x: Value) -> Value:
    return is_finite(x).select(_sine(x, 1), math.nan)


@subroutine
def tan(x: Value) -> Value:
    return sin(x) * (1 / _sine(x, 1))


def _atan_over_root(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def _slope(x: Value, y: Value) -> Value:
    """Return the smaller size over the larger one. That of zeros is 0, and of infinities 1."""
    low, high = abs(x).min(abs(y)), abs(x).max(abs(y))
    return is_zero(high).select(0, low.equals(high).select(1, divide(low, high)))


@subroutine
def atan2(y: Value, x: Value) -> Value:
    ratio = _slope(x, y)
    angle = ratio * _approximate(_atan_over_root, ratio * ratio, 0, 1, (9, 21))
    angle = (abs(y) > abs(x)).select(math.pi / 2 - angle, angle)
    return copysign(is_negative(x).select(math.pi - angle, angle), y)


def hypot(x: Value, y: Value) -> Value:
    ratio = _slope(x, y)
    result = abs(x).max(abs(y)) * sqrt(ratio * ratio + 1)
    return (x.is_infinite() | y.is_infinite()).select(math.inf, result)


def _inverse_hyperbolic(abs_x: Value, log1p_argument: Value) -> Value:
    """Return ``log1p(log1p_argument)``, or its asymptote ``log(2 * abs_x)`` where that is large."""
    return (abs_x > 1e9).select(log(abs_x) + math.log(2), log1p(log1p_argument))


def asinh(x: Value) -> Value:
    return copysign(_inverse_hyperbolic(abs(x), abs(x) + x * x / (sqrt(x * x + 1) + 1)), x)


def acosh(x: Value) -> Value:
    above = x - 1
    return (x < 1).select(math.nan, _inverse_hyperbolic(x, above + sqrt(above * (x + 1))))


def popcount(x: Value) -> Value:
    first, *rest = (word.apply(Op.BitCount) for word in to_bits(x).words())
    return sum(rest, first)


def clz(x: Value) -> Value:
    return bit_width(x.dtype) - 1 - highest_bit(to_bits(x))


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{f.__name__: f for f in (exp, exp2, log, log1p, erf, sinh, cosh, tanh, sigmoid, sqrt, fma)},
    **{f.__name__: f for f in (sin, cos, tan, atan2, hypot, copysign, asinh, acosh, popcount, clz)},
    "pow": power,
    "exp10": lambda x: power(x.like(10), x),
    "log2": lambda x: _logarithm(x, 2),
    "log10": lambda x: _logarithm(x, 10),
    "atan": lambda x: atan2(x, x.like(1)),
    "asin": lambda x: atan2(x, sqrt((1 - x) * (x + 1))),
    "acos": lambda x: atan2(sqrt((1 - x) * (x + 1)), x),
    "atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "rsqrt": lambda x: divide(x.like(1), sqrt(x)),
    "fabs": abs,
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "trunc": lambda x: copysign(floor(abs(x)), x),
    "round": round_to_even,
    "nearbyint": round_to_even,
    "isnan": Value.is_nan,
    "isinf": Value.is_infinite,
    "isfinite": is_finite,
    "likely": lambda x: x,
}
"""The implementation of each TIR intrinsic, by name. Some keys are the functions' own names."""
