"""Math functions built from basic arithmetic, for both float32 and float64.

GLSL.std.450 has no ``erf`` and no transcendental functions in float64. Vulkan also allows large
errors in those that it has: 2^-11 in ``sin``, and 4096 ulps in ``atan``. So none of them is used.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np

from ...passes.polynomials import (
    LN2_PARTS,
    erf_over_root,
    fit_polynomial,
    power_coefficients,
    tanh_over_root,
)
from .opcodes import Glsl, Op
from .values import Value, component

_HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529")


def _is_double(x: Value) -> bool:
    return x.dtype == "float64"


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial whose coefficients are listed from the lowest power up."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.glsl(Glsl.Fma, x, coefficient)
    return total


def _approximate(
    function: Callable[[float], float], x: Value, low: float, high: float, degrees: tuple[int, int]
) -> Value:
    """Evaluate a polynomial that is fitted to a smooth function between ``low`` and ``high``.

    ``degrees`` has its degree for float32 and for float64.
    """
    t = x * (2 / (high - low)) - (high + low) / (high - low)
    series = fit_polynomial(function, low, high, degrees[_is_double(x)])
    return _horner(t, power_coefficients(series, (low + high) / 2, (high - low) / 2))


def _subtract_multiple(x: Value, count: Value, parts: Sequence[Value | float]) -> Value:
    """Return ``x - count * sum(parts)``, one part at a time so that little precision is lost."""
    for part in parts:
        x = (x - (count * part).precise()).precise()
    return x


def _ldexp(x: Value, exponent: Value) -> Value:
    """Return ``x * 2**exponent``, in two multiplications, since that power alone may overflow."""
    for half in (exponent >> 1, exponent - (exponent >> 1)):
        x = (x * x.like(1).glsl(Glsl.Ldexp, half)).precise()
    return x


def _scaled_exp(rest: Value, count: Value) -> Value:
    """Return ``exp(rest) * 2**count`` for a small ``rest``, by the Taylor series."""
    series = _horner(rest, [1 / math.factorial(n) for n in range(14 if _is_double(rest) else 8)])
    return _ldexp(series, count.cast("int32"))


def _clamp(x: Value, limit: float) -> Value:
    """Limit a value to the range from ``-limit`` to ``limit``. NaN stays NaN."""
    # NVIDIA's driver turns the two plain comparisons into a minimum and maximum, which drop NaN.
    return (abs(x) > limit).select((x < 0).select(x.like(-limit), limit), x)


def exp(x: Value) -> Value:
    x = _clamp(x, 760 if _is_double(x) else 110)
    count = (x * (1 / math.log(2))).glsl(Glsl.RoundEven)
    return _scaled_exp(_subtract_multiple(x, count, LN2_PARTS), count)


def exp2(x: Value) -> Value:
    x = _clamp(x, 1100 if _is_double(x) else 160)
    count = x.glsl(Glsl.RoundEven)
    return _scaled_exp((x - count).precise() * math.log(2), count)


def _log_parts(x: Value) -> tuple[Value, Value]:
    """Return ``exponent`` and ``rest`` such that ``log(x) = exponent * log(2) + rest``."""
    module = x.module
    pair = module.glsl(
        Glsl.FrexpStruct, module.type(Op.TypeStruct, x.type, module.scalar("int32")), x.id
    )
    fraction, exponent = component(module, pair, 0, x.dtype), component(module, pair, 1, "int32")
    is_low = fraction < math.sqrt(0.5)
    fraction = is_low.select(fraction * 2, fraction)
    ratio = (fraction - 1).precise() / (fraction + 1)
    # log(fraction) = 2 * atanh(ratio), whose series converges fast for a fraction near 1.
    rest = ratio * _horner(
        ratio * ratio, [2 / (2 * n + 1) for n in range(12 if _is_double(x) else 5)]
    )
    special = x.equals(0).select(-math.inf, (x > 0).select(x, math.nan))
    is_regular = (x > 0) & ~x.is_infinite()
    exponent = (exponent - is_low.cast("int32")).cast(x.dtype)
    return is_regular.select(exponent, 0), is_regular.select(rest, special)


def log(x: Value) -> Value:
    exponent, rest = _log_parts(x)
    return exponent * math.log(2) + rest


def log2(x: Value) -> Value:
    exponent, rest = _log_parts(x)
    return exponent + rest * (1 / math.log(2))


def log1p(x: Value) -> Value:
    total = (x + 1).precise()
    rounding_error = (x - (total - 1).precise()).precise()
    return log(total) + ((total > 0) & ~total.is_infinite()).select(rounding_error / total, 0)


def power(x: Value, y: Value) -> Value:
    exponent, rest = _log_parts(abs(x))
    # |x|**y = 2**(y * exponent) * exp(y * rest). The integer part of the first power is split off
    # exactly, so that a large result keeps its precision.
    count = _clamp((y * exponent).precise(), 4000 if _is_double(x) else 500).glsl(Glsl.RoundEven)
    mantissa = exp(y.glsl(Glsl.Fma, exponent, -count) * math.log(2) + y * rest)
    twos = count.cast("int32")
    result = _ldexp(_ldexp(mantissa, twos >> 1), twos - (twos >> 1))
    result = y.is_infinite().select(exp(y * log(abs(x))), result)
    is_integer = y.glsl(Glsl.Floor).equals(y)
    is_odd = is_integer & ~((y * 0.5).glsl(Glsl.Floor) * 2).equals(y)
    signed = _is_negative(x).select(
        (is_integer | x.is_infinite() | x.equals(0)).select(
            is_odd.select(-result, result), math.nan
        ),
        result,
    )
    return (y.equals(0) | x.equals(1)).select(1, signed)


def _is_negative(x: Value) -> Value:
    """Return whether the sign bit is set, as it also is in -0.0."""
    return x.cast("float32").bitcast("int32") < 0


def copysign(x: Value, sign: Value) -> Value:
    return _is_negative(sign).select(-abs(x), abs(x))


def _scaled_erfc(inverse: float) -> float:
    """Return ``erfc(x) * exp(x**2)`` at ``x = 1 / inverse``, a form that a polynomial fits well."""
    return math.erfc(1 / inverse) * math.exp(inverse**-2)


def erf(x: Value) -> Value:
    limit = 6 if _is_double(x) else 4
    abs_x = _clamp(abs(x), limit)
    near = x * _approximate(erf_over_root, x * x, 0, 1, (5, 12))
    far = 1 - exp(-(abs_x * abs_x)) * _approximate(_scaled_erfc, 1 / abs_x, 1 / limit, 1, (7, 22))
    return (abs_x < 1).select(near, (x < 0).select(-far, far))


def _sinh_near_zero(x: Value) -> Value:
    return x * _horner(
        x * x, [1 / math.factorial(2 * n + 1) for n in range(10 if _is_double(x) else 6)]
    )


def _half_exponentials(x: Value) -> tuple[Value, Value]:
    """Return ``exp(|x|) / 2`` and ``exp(-|x|) / 2``, even where ``exp(|x|)`` itself overflows."""
    root = exp(abs(x) * 0.5)
    return ((root * 0.5).precise() * root).precise(), 0.5 / root / root


def sinh(x: Value) -> Value:
    large, small = _half_exponentials(x)
    return (abs(x) < 1).select(_sinh_near_zero(x), copysign(large - small, x))


def cosh(x: Value) -> Value:
    large, small = _half_exponentials(x)
    return large + small


def tanh(x: Value) -> Value:
    far = 1 - 2 / (exp(_clamp(abs(x), 20) * 2) + 1)
    near = x * _approximate(tanh_over_root, x * x, 0, 0.4, (5, 12))
    return (x * x < 0.4).select(near, (x < 0).select(-far, far))


def _sine(x: Value, quarter_turns: int) -> Value:
    """Return ``sin(x + quarter_turns * pi / 2)``."""
    count = (x * (2 / math.pi)).glsl(Glsl.RoundEven)
    # Cody-Waite reduction: pi/2 is split into pieces of so few bits that each one's product with
    # the count is exact, as long as the count fits in the remaining bits of a float.
    bits, pieces, range_bits, terms = (23, 3, 30, 10) if _is_double(x) else (4, 9, 20, 6)
    prefixes = [
        Fraction(math.floor(_HALF_PI * 2 ** (bits * n - 1)), 2 ** (bits * n - 1))
        for n in range(1, pieces + 1)
    ]
    prefixes = [Fraction(0), *prefixes, _HALF_PI]
    rest = _subtract_multiple(x, count, [float(b - a) for a, b in pairwise(prefixes) if a != b])
    odd, even = (
        _horner(rest * rest, [(-1) ** n / math.factorial(2 * n + k) for n in range(terms)])
        for k in (1, 0)
    )
    quadrant = count.cast("int32") + quarter_turns
    value = (quadrant & 1).equals(0).select(rest * odd, even)
    # For larger arguments the reduction is not exact, and NaN is better than a wrong number.
    return (abs(x) < 2.0**range_bits).select(
        (quadrant & 2).equals(0).select(value, -value), math.nan
    )


def _atan_over_root(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def atan2(y: Value, x: Value) -> Value:
    is_steep = abs(y) > abs(x)
    low, high = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    ratio = low.equals(high).select((low > 0).cast(x.dtype), low / high)
    angle = ratio * _approximate(_atan_over_root, ratio * ratio, 0, 1, (9, 21))
    angle = is_steep.select(math.pi / 2 - angle, angle)
    return copysign(_is_negative(x).select(math.pi - angle, angle), y)


def sqrt(x: Value) -> Value:
    return (x < 0).select(math.nan, x.glsl(Glsl.Sqrt))


def hypot(x: Value, y: Value) -> Value:
    is_wider = abs(x) > abs(y)
    low, high = is_wider.select(abs(y), abs(x)), is_wider.select(abs(x), abs(y))
    ratio = low.equals(high).select(1, low / high)
    return high * sqrt(ratio * ratio + 1)


def fmod(x: Value, y: Value) -> Value:
    if x.kind != "f":
        return x.remainder(y)
    abs_x, abs_y, bits = abs(x), abs(y), 26 if _is_double(x) else 12
    count = (abs_x / abs_y).glsl(Glsl.Floor)
    # Veltkamp's splitting cuts the divisor into two halves, whose products with the count are
    # exact. The count may be off by one, which the last correction of the remainder repairs.
    scaled = (abs_y * (2.0 ** (bits + _is_double(x)) + 1)).precise()
    high = (scaled - (scaled - abs_y).precise()).precise()
    rest = _subtract_multiple(abs_x, count, [high, (abs_y - high).precise()])
    rest = (rest < 0).select(rest + abs_y, (rest >= abs_y).select(rest - abs_y, rest))
    return (abs_x < abs_y).select(x, (count < 2.0**bits).select(copysign(rest, x), math.nan))


def _inverse_hyperbolic(abs_x: Value, log1p_argument: Value) -> Value:
    """Return ``log1p(log1p_argument)``, or its asymptote ``log(2 * abs_x)`` where that is large."""
    return (abs_x > 1e9).select(log(abs_x) + math.log(2), log1p(log1p_argument))


def asinh(x: Value) -> Value:
    return copysign(_inverse_hyperbolic(abs(x), abs(x) + x * x / (sqrt(x * x + 1) + 1)), x)


def acosh(x: Value) -> Value:
    above = (x - 1).precise()
    return (x < 1).select(math.nan, _inverse_hyperbolic(x, above + sqrt(above * (x + 1))))


def _words(x: Value) -> list[Value]:
    """Return a value's bits as one or two 32-bit words, the most significant first."""
    if (bits := x.bits()).dtype == "uint64":
        return [(bits >> 32).cast("uint32"), bits.cast("uint32")]
    return [bits.cast("uint32")]


def popcount(x: Value) -> Value:
    first, *rest = (half.apply(Op.BitCount) for half in _words(x))
    return sum(rest, first).cast(x.dtype)


def clz(x: Value) -> Value:
    *upper, lower = (half.glsl(Glsl.FindUMsb).bitcast("int32") for half in _words(x))
    highest = (upper[0] < 0).select(lower, upper[0] + 32) if upper else lower
    return 8 * np.dtype(x.dtype).itemsize - 1 - highest


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{f.__name__: f for f in (exp, exp2, log, log2, log1p, erf, sinh, cosh, tanh, sqrt)},
    **{f.__name__: f for f in (atan2, hypot, copysign, asinh, acosh, fmod, popcount, clz)},
    "pow": power,
    "exp10": lambda x: power(x.like(10), x),
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "sigmoid": lambda x: 1 / (exp(-x) + 1),
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "tan": lambda x: _sine(x, 0) / _sine(x, 1),
    "atan": lambda x: atan2(x, x.like(1)),
    "asin": lambda x: atan2(x, sqrt((1 - x) * (x + 1))),
    "acos": lambda x: atan2(sqrt((1 - x) * (x + 1)), x),
    "atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "rsqrt": lambda x: 1 / sqrt(x),
    "fabs": abs,
    "fma": lambda x, y, z: x.glsl(Glsl.Fma, y, z),
    "floor": lambda x: x.glsl(Glsl.Floor),
    "ceil": lambda x: x.glsl(Glsl.Ceil),
    "trunc": lambda x: x.glsl(Glsl.Trunc),
    "round": lambda x: x.glsl(Glsl.RoundEven),
    "nearbyint": lambda x: x.glsl(Glsl.RoundEven),
    "isnan": Value.is_nan,
    "isinf": Value.is_infinite,
    "isfinite": lambda x: ~(x.is_nan() | x.is_infinite()),
    "likely": lambda x: x,
}
"""The implementation of each TIR intrinsic, by name. Some keys are the functions' own names."""
