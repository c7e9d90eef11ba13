"""The float operations that have one right result, for which Vulkan promises only an estimate.

A division may be 2.5 ulps off, and more for divisors past 2**126. A square root is as loose, a
remainder is ``x - y * trunc(x / y)``, and ``Fma`` may round twice. None of them need preserve NaN,
infinity or the sign of zero. So each is built here from sums, products and selections, which do.
"""

import math

from .float_parts import (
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
    power_of_two,
    round_to_multiple,
    rounded_to_odd,
    times_sign_of,
)
from .opcodes import DIVIDES_EXACTLY, BuiltIn, Glsl
from .values import SIGN_BIT, Value, component, constant, from_words, iterate, subroutine


def floor(x: Value) -> Value:
    """Round down, and keep the sign of a zero, infinity and NaN, which GLSL's Floor need not.

    Every rounding starts from this one. Lavapipe's Trunc and RoundEven do nothing to a float64
    past 2**24.
    """
    return (abs(x) < 1 / format_of(x).epsilon).select(copysign(x.glsl(Glsl.Floor), x), x)


def is_odd(x: Value) -> Value:
    """Return whether a float is an odd integer."""
    return (x - floor(x * 0.5) * 2).equals(1)


def round_to_even(x: Value) -> Value:
    below = floor(abs(x))
    rest = abs(x) - below
    return copysign(((rest > 0.5) | rest.equals(0.5) & is_odd(below)).select(below + 1, below), x)


def _high_half(x: Value) -> Value:
    """Round a number from 1 to 2 to half of its bits. The product of two such halves is exact."""
    return round_to_multiple(x, 2.0 ** (1 - format_of(x).precision // 2))


def _minus_product(total: Value, short: Value, significand: Value) -> Value:
    """Return ``total - short * significand``, exactly if it is small and ``short`` is a half."""
    high = _high_half(significand)
    return (total - short * high) - short * (significand - high)


def _reciprocal(x: Value) -> Value:
    estimate = 1 / x
    # A float64 instruction may be as rough as one in float32, so it takes a step of Newton's.
    return estimate + estimate * (1 - x * estimate) if is_double(x) else estimate


def _unless_native(native: Value, corrected: Value) -> Value:
    """Choose when the module is loaded, so that a driver whose result is right pays nothing."""
    module = native.module
    return Value(module, module.switch(DIVIDES_EXACTLY), "bool").select(native, corrected)


def hidden_infinity(infinity: Value) -> Value:
    """Return a constant infinity that the driver's optimizer cannot tell from a finite number.

    If lavapipe knows that a sum or a product is never finite, it takes its size for a tiny one.
    """
    module, wide = infinity.module, infinity.widened()
    group = module.built_in(BuiltIn.WorkgroupId, module.vector("uint32", 3))
    z = component(module, group, 2, "uint32")
    top, *rest = wide.words()  # No workgroup's number has its top bit set.
    return from_words([top ^ ((z & SIGN_BIT) >> 1), *rest], wide.dtype).bitcast(infinity.dtype)


def _native_quotient(x: Value, y: Value) -> Value:
    """Return the driver's quotient, unless an operand is zero.

    If its optimizer finds one to be the constant zero, lavapipe takes ``0 / y`` for 0 whatever
    ``y`` is, and ``x / 0`` for an undefined value.
    """
    by_zero = y.equals(0)
    factor = by_zero.select(math.inf, y.is_nan().select(y, 1))
    return (by_zero | x.equals(0)).select(times_sign_of(x * factor, y), x / y)


@subroutine
def divide(x: Value, y: Value) -> Value:
    """Return the correctly rounded quotient, by a long division with two digits."""
    (a, x_exponent), (b, y_exponent), ulp = decompose(x), decompose(y), format_of(x).epsilon
    is_less, inverse = a < b, _reciprocal(b)
    a = is_less.select(a + a, a)
    first = _high_half(a * inverse)
    rest = _minus_product(a, first, b)
    quotient = first + rest * inverse
    # The quotient is now one of the exact one's two neighbours, and the remainder says which.
    rest = _minus_product(rest, quotient - first, b)
    quotient = (abs(rest) > b * (ulp / 2)).select(quotient + copysign(a.like(ulp), rest), quotient)
    size = ldexp(quotient, x_exponent - y_exponent - is_less.cast("int32"))
    factor = is_zero(y).select(math.inf, y.is_infinite().select(0, abs(y)))
    size = (is_normal(x) & is_normal(y)).select(size, is_zero(x).select(0, abs(x)) * factor)
    return _unless_native(_native_quotient(x, y), times_sign_of(times_sign_of(size, x), y))


@subroutine
def sqrt(x: Value) -> Value:
    """Return the correctly rounded square root, in the same way as :func:`divide`."""
    (square, exponent), ulp = decompose(x), format_of(x).epsilon
    square = (exponent & 1).equals(0).select(square, square + square)
    estimate = square.glsl(Glsl.Sqrt)
    if is_double(x):
        estimate = (estimate + square * _reciprocal(estimate)) * 0.5
    first = _high_half(estimate)
    rest = square - first * first
    root = first + rest * _reciprocal(first + estimate)
    second = root - first
    rest = (rest - (first + first) * second) - second * second
    root = (rest > root * ulp).select(root + ulp, (rest <= root * -ulp).select(root - ulp, root))
    root = is_normal(x).select(root * power_of_two(exponent >> 1, x.dtype), x)
    root = _unless_native(x.glsl(Glsl.Sqrt), root)
    return is_zero(x).select(x * 0, (x < 0).select(math.nan, root))


@subroutine
def _scaled_fmod(x: Value, y: Value, scale: Value) -> Value:
    """Return ``fmod(x, y) * 2**scale`` exactly, by a long division that keeps only remainders."""
    (a, x_exponent), (b, y_exponent) = decompose(x), decompose(y)
    inverse, digit_bits = _reciprocal(b), format_of(x).precision // 2 - 2

    def next_digit(rest: Value, bits_left: Value) -> tuple[Value, Value]:
        bits = bits_left.min(digit_bits)
        rest = rest * power_of_two(bits, x.dtype)
        return _minus_product(rest, (rest * inverse + 0.5).glsl(Glsl.Floor), b), bits_left - bits

    is_defined = is_finite(x) & ~is_zero(y) & ~y.is_nan()
    gap = is_defined.select(x_exponent - y_exponent, 0)
    rest, _ = iterate([a, gap], lambda _, bits_left: bits_left > 0, next_digit)
    rest = (rest < 0).select(rest + b, (rest >= b).select(rest - b, rest))
    rest = copysign(rest * power_of_two(y_exponent + scale, x.dtype), x)
    rest = (abs(x) < abs(y)).select(x * power_of_two(scale, x.dtype), rest)
    return is_defined.select(rest, math.nan)


def fmod(x: Value, y: Value) -> Value:
    return _scaled_fmod(x, y, constant(x.module, 0, "int32"))


def _floor_division_parts(x: Value, y: Value) -> tuple[Value, Value, Value, Value]:
    """Return an exponent, ``y`` and ``fmod(x, y)`` scaled by it, and whether their signs differ.

    The scaling keeps the remainder by a tiny divisor from being flushed to zero.
    """
    precision, bias, _ = format_of(x)
    scale = (abs(y) < 2.0 ** (precision + 1 - bias)).cast("int32") * precision
    rest = _scaled_fmod(x, y, scale)
    overshoots = ~rest.equals(0) & (is_negative(rest) ^ is_negative(y))
    return scale, y * power_of_two(scale, x.dtype), rest, overshoots


def floor_remainder(x: Value, y: Value) -> Value:
    """NumPy's ``remainder``."""
    scale, y, rest, overshoots = _floor_division_parts(x, y)
    return copysign(overshoots.select(rest + y, rest) * power_of_two(-scale, x.dtype), y)


def floor_divide(x: Value, y: Value) -> Value:
    """NumPy's ``floor_divide``, with the same roundings on the way."""
    scale, divisor, rest, overshoots = _floor_division_parts(x, y)
    multiple = is_zero(y).select(x, x * power_of_two(scale, x.dtype) - rest)
    quotient = divide(multiple, divisor) - overshoots.cast(x.dtype)
    whole = floor(quotient)
    whole = (quotient - whole > 0.5).select(whole + 1, whole)
    return times_sign_of(copysign(whole, x), y)


@subroutine
def fma(x: Value, y: Value, z: Value) -> Value:
    """Return ``x * y + z`` rounded once, by Boldo and Melquiond's rounding to odd."""
    (a, x_exponent), (b, y_exponent), (c, z_exponent) = map(decompose, (x, y, z))
    exponent, precision = x_exponent + y_exponent, format_of(x).precision
    # A far smaller addend matters only by its sign, and a far larger one is itself the result.
    gap = (z_exponent - exponent).max(-2 * precision - 4).min(precision + 4)
    product, product_error = exact_product(times_sign_of(a, x), times_sign_of(b, y))
    total, total_error = exact_sum(product, times_sign_of(c * power_of_two(gap, x.dtype), z))
    error, lost = exact_sum(total_error, product_error)
    error = rounded_to_odd(error, ~lost.equals(0), is_negative(lost) ^ is_negative(error))
    is_z = gap.equals(precision + 4) | ~is_finite(z)
    result = is_zero(z).select(x * y, is_z.select(z, ldexp(total + error, exponent)))
    return (is_normal(x) & is_normal(y)).select(result, x * y + z)
