"""Math functions from basic arithmetic, in float32 and float64 alike.

GLSL.std.450 has no ``erf`` and nothing transcendental in float64, and Vulkan lets its own
functions be far off: ``sin`` by 2^-11, ``atan`` by 4096 ulps. So none of those is used.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np

from ...passes.polynomials import LN2_PARTS, erf_over_root, fit, powers, tanh_over_root
from .opcodes import Glsl, Op
from .values import Value

_HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529")


def _is_double(x: Value) -> bool:
    return x.dtype == "float64"


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.glsl(Glsl.Fma, x, coefficient)
    return total


def _fitted(
    function: Callable[[float], float], x: Value, low: float, high: float, degrees: tuple[int, int]
) -> Value:
    """A smooth function on an interval, by a polynomial of one degree for each precision."""
    t = x * (2 / (high - low)) - (high + low) / (high - low)
    series = fit(function, low, high, degrees[_is_double(x)])
    return _horner(t, powers(series, (low + high) / 2, (high - low) / 2))


def _reduced(x: Value, count: Value, parts: Sequence[Value | float]) -> Value:
    for part in parts:
        x = (x - (count * part).exactly()).exactly()
    return x


def _scaled(x: Value, whole: Value) -> Value:
    """``x * 2**whole``, in two steps, since that power alone may not be a float."""
    for power in (whole >> 1, whole - (whole >> 1)):
        x = (x * x.like(1).glsl(Glsl.Ldexp, power)).exactly()
    return x


def _scaled_exp(rest: Value, count: Value) -> Value:
    series = _horner(rest, [1 / math.factorial(n) for n in range(14 if _is_double(rest) else 8)])
    return _scaled(series, count.cast("int32"))


def _clamped(x: Value, limit: float) -> Value:
    # NVIDIA's driver turns the two plain comparisons into a minimum and maximum, which drop NaN.
    return (abs(x) > limit).select((x < 0).select(x.like(-limit), limit), x)


def exp(x: Value) -> Value:
    x = _clamped(x, 760 if _is_double(x) else 110)
    count = (x * (1 / math.log(2))).glsl(Glsl.RoundEven)
    return _scaled_exp(_reduced(x, count, LN2_PARTS), count)


def exp2(x: Value) -> Value:
    x = _clamped(x, 1100 if _is_double(x) else 160)
    count = x.glsl(Glsl.RoundEven)
    return _scaled_exp((x - count).exactly() * math.log(2), count)


def _log_parts(x: Value) -> tuple[Value, Value]:
    """An exponent of 2, and the natural logarithm of what is left."""
    module = x.module
    pair = module.glsl(
        Glsl.FrexpStruct, module.type(Op.TypeStruct, x.type, module.scalar("int32")), x.id
    )
    fraction, exponent = (
        Value(module, module.pure(Op.CompositeExtract, module.scalar(dtype), pair, n), dtype)
        for n, dtype in enumerate((x.dtype, "int32"))
    )
    is_low = fraction < math.sqrt(0.5)
    fraction = is_low.select(fraction * 2, fraction)
    ratio = (fraction - 1).exactly() / (fraction + 1)
    rest = ratio * _horner(
        ratio * ratio, [2 / (2 * n + 1) for n in range(12 if _is_double(x) else 5)]
    )
    edge = x.equals(0).select(-math.inf, (x > 0).select(x, math.nan))
    is_usual = (x > 0) & ~x.is_infinite()
    return is_usual.select((exponent - is_low.cast("int32")).cast(x.dtype), 0), is_usual.select(
        rest, edge
    )


def log(x: Value) -> Value:
    exponent, rest = _log_parts(x)
    return exponent * math.log(2) + rest


def log2(x: Value) -> Value:
    exponent, rest = _log_parts(x)
    return exponent + rest * (1 / math.log(2))


def log1p(x: Value) -> Value:
    more = (x + 1).exactly()
    lost = (x - (more - 1).exactly()).exactly()
    return log(more) + ((more > 0) & ~more.is_infinite()).select(lost / more, 0)


def power(x: Value, y: Value) -> Value:
    exponent, rest = _log_parts(abs(x))
    # The exponent's share is split off exactly, so that a large result keeps its precision.
    product = (y * exponent).exactly()
    whole = _clamped(product, 4000 if _is_double(x) else 500).glsl(Glsl.RoundEven)
    left = exp(y.glsl(Glsl.Fma, exponent, -whole) * math.log(2) + y * rest)
    twos = whole.cast("int32")
    size = _scaled(_scaled(left, twos >> 1), twos - (twos >> 1))
    size = y.is_infinite().select(exp(y * log(abs(x))), size)
    is_whole = y.glsl(Glsl.Floor).equals(y)
    is_odd = is_whole & ~((y * 0.5).glsl(Glsl.Floor) * 2).equals(y)
    signed = _is_negative(x).select(
        (is_whole | x.is_infinite() | x.equals(0)).select(is_odd.select(-size, size), math.nan),
        size,
    )
    return (y.equals(0) | x.equals(1)).select(1, signed)


def _is_negative(x: Value) -> Value:
    return x.cast("float32").relabelled("int32") < 0


def copysign(x: Value, sign: Value) -> Value:
    return _is_negative(sign).select(-abs(x), abs(x))


def _scaled_erfc(inverse: float) -> float:
    return math.erfc(1 / inverse) * math.exp(inverse**-2)


def erf(x: Value) -> Value:
    limit = 6 if _is_double(x) else 4
    size = _clamped(abs(x), limit)
    near = x * _fitted(erf_over_root, x * x, 0, 1, (5, 12))
    far = 1 - exp(-(size * size)) * _fitted(_scaled_erfc, 1 / size, 1 / limit, 1, (7, 22))
    return (size < 1).select(near, (x < 0).select(-far, far))


def _sinh_near_zero(x: Value) -> Value:
    terms = [1 / math.factorial(2 * n + 1) for n in range(10 if _is_double(x) else 6)]
    return x * _horner(x * x, terms)


def _halves(x: Value) -> tuple[Value, Value]:
    """``exp(|x|) / 2`` and ``exp(-|x|) / 2``, without overflowing early."""
    root = exp(abs(x) * 0.5)
    return ((root * 0.5).exactly() * root).exactly(), 0.5 / root / root


def sinh(x: Value) -> Value:
    large, small = _halves(x)
    return (abs(x) < 1).select(_sinh_near_zero(x), copysign(large - small, x))


def cosh(x: Value) -> Value:
    large, small = _halves(x)
    return large + small


def tanh(x: Value) -> Value:
    far = 1 - 2 / (exp(_clamped(abs(x), 20) * 2) + 1)
    near = x * _fitted(tanh_over_root, x * x, 0, 0.4, (5, 12))
    return (x * x < 0.4).select(near, (x < 0).select(-far, far))


def _sine(x: Value, quarter_turns: int) -> Value:
    count = (x * (2 / math.pi)).glsl(Glsl.RoundEven)
    # Parts of few bits, whose multiples are exact for as long as the count fits in the others.
    bits, pieces, reach, terms = (23, 3, 30, 10) if _is_double(x) else (4, 9, 20, 6)
    sums = [
        Fraction(math.floor(_HALF_PI * 2 ** (bits * n - 1)), 2 ** (bits * n - 1))
        for n in range(1, pieces + 1)
    ]
    sums = [Fraction(0), *sums, _HALF_PI]
    rest = _reduced(x, count, [float(b - a) for a, b in pairwise(sums) if a != b])
    odd, even = (
        _horner(rest * rest, [(-1) ** n / math.factorial(2 * n + k) for n in range(terms)])
        for k in (1, 0)
    )
    quadrant = count.cast("int32") + quarter_turns
    size = (quadrant & 1).equals(0).select(rest * odd, even)
    # Further out the reduction is not exact, and NaN is better than a wrong number.
    is_in_range = abs(x) < 2.0**reach
    return is_in_range.select((quadrant & 2).equals(0).select(size, -size), math.nan)


def _atan_over_root(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def atan2(y: Value, x: Value) -> Value:
    is_steep = abs(y) > abs(x)
    low, high = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    ratio = low.equals(high).select((low > 0).cast(x.dtype), low / high)
    angle = ratio * _fitted(_atan_over_root, ratio * ratio, 0, 1, (9, 21))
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
    size, step, bits = abs(x), abs(y), 26 if _is_double(x) else 12
    count = (size / step).glsl(Glsl.Floor)
    # In halves, each of whose multiples is exact. The quotient may be off by one.
    stretched = (step * (2.0 ** (bits + _is_double(x)) + 1)).exactly()
    high = (stretched - (stretched - step).exactly()).exactly()
    rest = _reduced(size, count, [high, (step - high).exactly()])
    rest = (rest < 0).select(rest + step, (rest >= step).select(rest - step, rest))
    return (size < step).select(x, (count < 2.0**bits).select(copysign(rest, x), math.nan))


def _inverse_hyperbolic(size: Value, usual: Value) -> Value:
    return (size > 1e9).select(log(size) + math.log(2), log1p(usual))


def asinh(x: Value) -> Value:
    return copysign(_inverse_hyperbolic(abs(x), abs(x) + x * x / (sqrt(x * x + 1) + 1)), x)


def acosh(x: Value) -> Value:
    above = (x - 1).exactly()
    return (x < 1).select(math.nan, _inverse_hyperbolic(x, above + sqrt(above * (x + 1))))


def _halves_of(x: Value) -> list[Value]:
    bits = x.bits()
    return (
        [(bits >> 32).cast("uint32"), bits.cast("uint32")]
        if bits.dtype == "uint64"
        else [bits.cast("uint32")]
    )


def popcount(x: Value) -> Value:
    first, *rest = (half.apply(Op.BitCount) for half in _halves_of(x))
    return sum(rest, first).cast(x.dtype)


def clz(x: Value) -> Value:
    *upper, lower = (half.glsl(Glsl.FindUMsb).relabelled("int32") for half in _halves_of(x))
    highest = (upper[0] < 0).select(lower, upper[0] + 32) if upper else lower
    return 8 * np.dtype(x.dtype).itemsize - 1 - highest


def _native(op: int) -> Callable[..., Value]:
    return lambda x, *others: x.glsl(op, *others)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{f.__name__: f for f in (exp, exp2, log, log2, log1p, erf, sinh, cosh, tanh, sqrt)},
    **{f.__name__: f for f in (atan2, hypot, copysign)},
    **{f.__name__: f for f in (asinh, acosh, popcount, clz)},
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
    "fmod": fmod,
    "fma": _native(Glsl.Fma),
    "floor": _native(Glsl.Floor),
    "ceil": _native(Glsl.Ceil),
    "trunc": _native(Glsl.Trunc),
    "round": _native(Glsl.RoundEven),
    "nearbyint": _native(Glsl.RoundEven),
    "isnan": Value.is_nan,
    "isinf": Value.is_infinite,
    "isfinite": lambda x: ~(x.is_nan() | x.is_infinite()),
    "likely": lambda x: x,
}
