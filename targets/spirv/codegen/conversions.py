"""The casts of programs, and the rounding of 16-bit floats in their 32-bit registers.

SPIR-V leaves a conversion to an integer undefined if the value does not fit, and the rounding of
``PackHalf2x16`` to the driver. So only values that fit, or are already rounded, reach those.
"""

import math

from .float_parts import copysign, is_negative
from .opcodes import Glsl, Op
from .values import SIGN_BIT, Value, ValueLike, bit_width, component, from_words, subroutine

_NARROW_FLOATS = {"float16": 13, "bfloat16": 16}
"""How many bits of a float32's significand each type lacks."""
_HALF_OVERFLOW, _HALF_SMALLEST_NORMAL, _HALF_SMALLEST = 65520, 2.0**-14, 2.0**-24


def as_rounded(x: Value) -> Value:
    """Record that a value needs no rounding, as one that comes from memory does not."""
    if x.dtype in _NARROW_FLOATS:
        x.module.available["rounded", x.id, x.dtype] = x.id
    return x


def rounded(x: Value) -> Value:
    """Return a 16-bit float rounded to nearest, with ties to even. Other values are unchanged."""
    if x.dtype not in _NARROW_FLOATS or ("rounded", x.id, x.dtype) in x.module.available:
        return x
    return as_rounded(_nearest(x))


@subroutine
def _nearest(x: Value) -> Value:
    wide, word, dropped = x.widened(), x.bitcast("uint32"), _NARROW_FLOATS[x.dtype]
    word = word + ((word >> dropped) & 1) + ((1 << dropped - 1) - 1)
    nearest = (word & -(1 << dropped)).bitcast("float32")
    if x.dtype == "float16":
        size = abs(wide)
        subnormal = (size * (1 / _HALF_SMALLEST)).glsl(Glsl.RoundEven) * _HALF_SMALLEST
        nearest = (size < _HALF_SMALLEST_NORMAL).select(subnormal, nearest)
        nearest = copysign((size < _HALF_OVERFLOW).select(nearest, math.inf), wide)
    return wide.is_nan().select(math.nan, nearest).bitcast(x.dtype)


def to_bits(x: Value) -> Value:
    """Return a value's representation in memory, as an unsigned integer of the same size."""
    module, unsigned = x.module, f"uint{bit_width(x.dtype)}"
    if x.dtype == "float16":
        halves = rounded(x).id, module.constant(0, "float32")
        pair = module.pure(Op.CompositeConstruct, module.vector("float32", 2), *halves)
        packed = module.glsl(Glsl.PackHalf2x16, module.scalar("uint32"), pair)
        return Value(module, packed, unsigned)
    if x.dtype == "bfloat16":
        return (rounded(x).bitcast("uint32") >> 16).bitcast(unsigned)
    return x.cast(unsigned) if x.kind == "b" else x.bitcast(unsigned).wrapped()


def from_bits(bits: Value, dtype: str) -> Value:
    """Return the value of a type that some bits represent. The inverse of :func:`to_bits`."""
    module = bits.module
    if dtype == "float16":
        pair = module.glsl(Glsl.UnpackHalf2x16, module.vector("float32", 2), bits.id)
        return as_rounded(component(module, pair, 0, dtype))
    if dtype == "bfloat16":
        return as_rounded((bits.bitcast("uint32") << 16).bitcast(dtype))
    return bits.cast(dtype) if dtype == "bool" else bits.bitcast(dtype).wrapped()


def highest_bit(x: Value) -> Value:
    """Return the position of an unsigned integer's highest set bit, or -1, as an int32."""
    *upper, lower = (word.glsl(Glsl.FindUMsb).bitcast("int32") for word in x.words())
    return (upper[0] < 0).select(lower, upper[0] + 32) if upper else lower


def _with_sticky_bit(bits: Value, dropped: ValueLike) -> Value:
    """Clear the low bits of a mask, and set the next bit if any of them was set."""
    return (bits | ((bits & dropped) + dropped)) & ~bits.like(dropped)


def _to_odd_float32(x: Value) -> Value:
    """Return a value as a float32 from which a 16-bit float is rounded as from the value itself."""
    if x.dtype == "float64":
        top, low = x.words()
        return from_words([top, _with_sticky_bit(low, 2**29 - 1)], x.dtype).cast("float32")
    if x.kind == "f" or bit_width(x.dtype) < 32:
        return x.cast("float32")
    size = abs(x).bitcast(f"uint{bit_width(x.dtype)}")
    dropped = (size.like(1) << (highest_bit(size) - 23).max(0)) - 1
    odd = _with_sticky_bit(size, dropped).cast("float32")
    return (x < 0).select(-odd, odd)


def _to_integer(x: Value, dtype: str) -> Value:
    """Truncate a float as x86-64 does: to an int32 or an int64, which then wraps."""
    if dtype == "uint32":
        # These are the low bits of the int64, on a device that need not have that type.
        size = (abs(x) < 2.0**63).select(abs(x), 0)
        low = (size - (size * 2.0**-32).glsl(Glsl.Floor) * 2.0**32).cast(dtype)
        return is_negative(x).select(-low, low)
    carrier, limit = ("int64", 2.0**63) if bit_width(dtype) == 64 else ("int32", SIGN_BIT)
    whole = (abs(x) < limit).select(x, -limit).cast(carrier).cast(dtype)
    if dtype != "uint64":
        return whole
    is_past_int64 = (x >= limit) & (x < 2 * limit)
    return is_past_int64.select(is_past_int64.select(x, 0).cast(dtype), whole)


def convert(x: Value, dtype: str) -> Value:
    """Return the result of a program's cast. One to a 16-bit float's own type rounds it."""
    if dtype in _NARROW_FLOATS:
        return rounded(_to_odd_float32(x).bitcast(dtype))
    if x.kind == "f" and "int" in dtype:
        return _to_integer(x.widened(), dtype)
    return x.cast(dtype)
