"""Taking float32 and float64 values apart, and sums and products with no rounding error.

A device may flush subnormal numbers to zero, so the functions here always take them for zeros.
"""

import math
from typing import NamedTuple, TypeAlias

from .values import SIGN_BIT, Value, ValueLike, from_words


class FloatFormat(NamedTuple):
    precision: int
    """The bits of the significand, with its leading one."""
    bias: int
    exponent_shift: int
    """The position of the exponent in the most significant word."""

    @property
    def epsilon(self) -> float:
        """The distance between neighbouring numbers from 1 to 2."""
        return 2.0 ** (1 - self.precision)


_FORMATS = {"float32": FloatFormat(24, 127, 23), "float64": FloatFormat(53, 1023, 20)}
Pair: TypeAlias = tuple[Value, Value]
"""A number with twice the precision: a float, and a much smaller one to add to it."""


def format_of(x: Value) -> FloatFormat:
    return _FORMATS[x.dtype]


def is_double(x: Value) -> bool:
    return x.dtype == "float64"


def is_zero(x: Value) -> Value:
    return abs(x) < 2.0 ** (1 - format_of(x).bias)


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def is_normal(x: Value) -> Value:
    return is_finite(x) & ~is_zero(x)


def is_negative(x: Value) -> Value:
    """Return whether the sign bit is set, as it also is in -0.0."""
    return x.words()[0] >= SIGN_BIT


def times_sign_of(x: Value, sign: Value) -> Value:
    top, *rest = x.words()
    return from_words([top ^ (sign.words()[0] & SIGN_BIT), *rest], x.dtype)


def copysign(x: Value, sign: Value) -> Value:
    return times_sign_of(abs(x), sign)


def decompose(x: Value) -> tuple[Value, Value]:
    """Return a significand from 1 up to 2 and an int32 exponent, for the size of a normal float."""
    (_, bias, shift), (top, *rest) = format_of(x), x.words()
    significand = from_words([top & ((1 << shift) - 1) | bias << shift, *rest], x.dtype)
    return significand, ((top & (SIGN_BIT - 1)) >> shift).bitcast("int32") - bias


def power_of_two(exponent: Value, dtype: str) -> Value:
    """Return ``2**exponent``, for the exponent of a normal number. One less than those gives 0."""
    _, bias, shift = _FORMATS[dtype]
    top = (exponent + bias).bitcast("uint32") << shift
    return from_words([top, top.like(0)] if dtype == "float64" else [top], dtype)


def ldexp(x: Value, exponent: Value) -> Value:
    """Return ``x * 2**exponent``, in two multiplications, since that power alone may overflow."""
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def round_to_multiple(x: Value, unit: float) -> Value:
    """Return the nearest multiple of a power of two, for a number of far fewer units than fit."""
    shifter = 1.5 * unit / format_of(x).epsilon
    return (x + shifter) - shifter


def nearest_integer(x: Value) -> tuple[Value, Value]:
    """Return the integer nearest to a float below 2**22, as a float and as an int32.

    For NaN the int32 is arbitrary, where a conversion would be undefined behaviour.
    """
    shifted = x + 1.5 / format_of(x).epsilon
    low_word = shifted.words()[-1].bitcast("int32")
    return round_to_multiple(x, 1), low_word if is_double(x) else low_word - 0x4B400000


def rounded_to_odd(neighbour: Value, is_inexact: Value, is_too_large: Value) -> Value:
    """Return that one of a number's two neighbouring floats whose last bit is set, given either.

    Rounding the result to two or more bits fewer is the same as rounding the number itself.
    """
    *upper, low = neighbour.words()
    upper = [word - (is_too_large & low.equals(0)).cast("uint32") for word in upper]
    odd = from_words([*upper, (low - is_too_large.cast("uint32")) | 1], neighbour.dtype)
    return is_inexact.select(odd, neighbour)


def exact_sum(a: Value, b: ValueLike) -> Pair:
    """Knuth's sum of two floats."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(x: Value) -> Pair:
    """Veltkamp's split into two floats of so few bits that their products are exact."""
    scaled = x * (2.0 ** -(-format_of(x).precision // 2) + 1)
    high = scaled - (scaled - x)
    return high, x - high


def exact_product(a: Value, b: Value) -> Pair:
    """Dekker's product of two floats that are far from overflow. Vulkan promises no fused one."""
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    return product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low


def pair_sum(a: Pair, b: Pair) -> Pair:
    total, error = exact_sum(a[0], b[0])
    return total, error + (a[1] + b[1])


def pair_product(a: Pair, b: Pair) -> Pair:
    product, error = exact_product(a[0], b[0])
    return product, error + (a[0] * b[1] + a[1] * b[0])
