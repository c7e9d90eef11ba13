"""The operators of programs, with a defined result for all operands.

In SPIR-V, an integer division by zero, or of the lowest integer by -1, is undefined behaviour even
if nothing uses the result. A shift by the width or more has an undefined result.
"""

import operator
from collections.abc import Callable

from tvm import tirx

from . import float_arithmetic
from .opcodes import Capability, Glsl, Op, Scope
from .values import SIGN_BIT, Value, bit_width

_REDUCE = 0
"""The group operation that returns the total to every invocation, as opposed to a scan."""


def truncated_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Return C's quotient and remainder of integers. Both are 0 if the divisor is."""
    # For the divisors 0 and -1, the quotient is the product.
    is_product = b.equals(0) | b.equals(-1) if a.kind == "i" else b.equals(0)
    divisor = is_product.select(1, b)
    quotient = a / divisor
    # Vulkan leaves OpSRem and OpSMod undefined for negative operands.
    return is_product.select(a * b, quotient), a - quotient * divisor


def floor_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Return NumPy's quotient and remainder of integers."""
    quotient, rest = truncated_divmod(a, b)
    if a.kind != "i":
        return quotient, rest
    overshoots = ~rest.equals(0) & ((rest ^ b) < 0)
    return quotient - overshoots.cast(a.dtype), overshoots.select(rest + b, rest)


def _division(
    on_floats: Callable[[Value, Value], Value], on_integers: Callable[[Value, Value], Value]
) -> Callable[[Value, Value], Value]:
    def divide(a: Value, b: Value) -> Value:
        if a.kind == "f":
            return on_floats(a.widened(), b.widened()).bitcast(a.dtype)
        if a.kind == "b":
            return on_integers(a.cast("uint32"), b.cast("uint32")).cast("bool")
        return on_integers(a, b)

    return divide


def _shift(shift: Callable[[Value, Value], Value], a: Value, count: Value) -> Value:
    if a.kind == "b":
        return _shift(shift, a.cast("uint32"), count.cast("uint32")).cast("bool")
    width = bit_width(a.dtype)
    is_within = (count >= 0) & (count < width)
    shifted = shift(a, is_within.select(count, width - 1))
    keeps_sign = shift is operator.rshift and a.kind == "i"
    return shifted if keeps_sign else is_within.select(shifted, 0)


def add_product(total: Value, a: Value, b: Value, subtracts: bool) -> Value:
    """Return ``total + a * b`` or ``total - a * b``, which the driver may fuse."""
    return total.apply(Op.FSub if subtracts else Op.FAdd, a.apply(Op.FMul, b))


def fuse_product(total: Value, a: Value, b: Value, subtracts: bool) -> Value:
    """Return the same in one instruction, for a software driver, which fuses nothing unasked.

    Vulkan does not promise that ``Fma`` preserves NaN and infinity, but a CPU's instruction does.
    """
    return (-a if subtracts else a).glsl(Glsl.Fma, b, total)


def _in_integer_order(bits: Value) -> Value:
    """Map a float32's bits to an int32 that is ordered as the floats are, or the other way."""
    return bits ^ ((bits >> 31) & (SIGN_BIT - 1))


def reduce_subgroup(reducer: str, term: Value) -> Value:
    """Combine the terms of a subgroup by ``Add``, ``Mul``, ``Min`` or ``Max``."""
    module, is_extreme = term.module, reducer in ("Min", "Max")
    if is_extreme and term.kind == "f":
        # The instructions for floats pass over NaN, so it becomes the integer that always wins.
        winner = SIGN_BIT - 1 if reducer == "Max" else -SIGN_BIT
        key = term.is_nan().select(winner, _in_integer_order(term.bitcast("int32")))
        return _in_integer_order(reduce_subgroup(reducer, key)).bitcast(term.dtype)
    module.capabilities |= {Capability.GroupNonUniform, Capability.GroupNonUniformArithmetic}
    kind = "F" if term.kind == "f" else "S" if is_extreme else "I"
    op, scope = getattr(Op, f"GroupNonUniform{kind}{reducer}"), module.constant(Scope.Subgroup)
    return Value(module, module.result(op, term.type, scope, _REDUCE, term.id), term.dtype)


OPERATORS: dict[type, Callable[..., Value]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Div: _division(float_arithmetic.divide, lambda a, b: truncated_divmod(a, b)[0]),
    tirx.Mod: _division(float_arithmetic.fmod, lambda a, b: truncated_divmod(a, b)[1]),
    tirx.FloorDiv: _division(float_arithmetic.floor_divide, lambda a, b: floor_divmod(a, b)[0]),
    tirx.FloorMod: _division(float_arithmetic.floor_remainder, lambda a, b: floor_divmod(a, b)[1]),
    tirx.Min: Value.min,
    tirx.Max: Value.max,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.EQ: Value.equals,
    tirx.NE: lambda a, b: ~a.equals(b),
    **dict.fromkeys((tirx.And, tirx.BitwiseAnd), operator.and_),
    **dict.fromkeys((tirx.Or, tirx.BitwiseOr), operator.or_),
    tirx.Not: operator.invert,
    tirx.BitwiseNot: operator.invert,
    tirx.BitwiseXor: operator.xor,
    tirx.LShift: lambda a, count: _shift(operator.lshift, a, count),
    tirx.RShift: lambda a, count: _shift(operator.rshift, a, count),
}
"""The implementation of each operator, by the class of its node."""
