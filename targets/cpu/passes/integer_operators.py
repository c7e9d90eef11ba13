"""Integer and bool operators that have a result for all operands, unlike TVM's and LLVM's."""

from functools import partial

import numpy as np
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.intervals import Interval, whole_type
from tilewright.programs.ir import Expr

from .formulas import converted, element_type, intrinsic, like, opaque, shared

_WIDER = {"int32": "int64", "uint32": "int64", "int64": "int128", "uint64": "int128"}
_ON_BOOL = {
    **dict.fromkeys((tirx.Add, tirx.Max, tirx.BitwiseOr), tirx.Or),
    **dict.fromkeys((tirx.Mul, tirx.Min, tirx.BitwiseAnd), tirx.And),
    **dict.fromkeys((tirx.Sub, tirx.BitwiseXor), tirx.NE),
    tirx.BitwiseNot: tirx.Not,
}


def _bits(expr: Expr) -> int:
    return int(np.iinfo(element_type(expr)).bits)


def wrapping(operator: type[Expr], a: Expr, b: Expr) -> Expr:
    """Returns ``a + b``, ``a - b`` or ``a * b`` in a form that wraps on overflow.

    TVM tells LLVM that 32- and 64-bit arithmetic never overflows. So the operation is done at twice
    the width and truncated, which LLVM narrows again at no cost.
    """
    if (element := element_type(a)) not in _WIDER:
        return operator(opaque(a), b)
    a, b = (converted(converted(x, element.removeprefix("u")), _WIDER[element]) for x in (a, b))
    return converted(operator(a, b), element)


def division(operator: type[Expr], a: Expr, b: Expr, bounds: tuple[Interval, Interval]) -> Expr:
    """Returns a quotient or a remainder that never traps. ``bounds`` are those of the operands.

    TVM would round a floor division by bounds that do not hold once the dividend has wrapped, so
    only truncating divisions are left to it.
    """
    (a_low, _), (b_low, b_high) = bounds
    is_quotient = operator in (tirx.Div, tirx.FloorDiv)
    is_floor = operator in (tirx.FloorDiv, tirx.FloorMod)
    if b_low == b_high == 0:
        return like(a, 0)
    if b_low == b_high > 0 and b_low.bit_count() == 1 and is_floor:
        shift = like(a, b_low.bit_length() - 1)
        return tirx.RShift(a, shift) if is_quotient else tirx.BitwiseAnd(a, like(a, b_low - 1))
    traps = [n for n in (0, -1) if b_low <= n <= b_high]

    def formula(a: Expr, b: Expr) -> Expr:
        divisor = b
        for trap in traps:
            divisor = tirx.Select(tirx.EQ(b, like(b, trap)), like(b, 1), divisor)
        if is_floor and min(a_low, b_low) < 0:
            result = shared(partial(_floored, is_quotient, a), divisor)
        else:
            result = (tirx.Div if is_quotient else tirx.Mod)(a, divisor)
        for trap in traps if is_quotient else ():
            special = wrapping(tirx.Sub, like(a, 0), a) if trap else like(a, 0)
            result = tirx.Select(tirx.EQ(b, like(b, trap)), special, result)
        return result

    return shared(formula, a, b)


def _floored(is_quotient: bool, a: Expr, b: Expr) -> Expr:
    """Corrects a truncating division whose remainder has the wrong sign."""

    def formula(rest: Expr) -> Expr:
        zero = like(a, 0)
        is_off = tirx.And(tirx.NE(rest, zero), tirx.LT(tirx.BitwiseXor(rest, b), zero))
        if is_quotient:
            return tirx.Sub(tirx.Div(a, b), converted(is_off, element_type(a)))
        return tirx.Add(rest, tirx.Select(is_off, b, zero))

    return shared(formula, tirx.Mod(a, b))


def shift(operator: type[Expr], a: Expr, count: Expr, bounds: Interval) -> Expr:
    """Returns a shift that moves all the bits out if the count is negative or too large."""
    if bounds[0] >= 0 and bounds[1] < _bits(a):
        return operator(opaque(a), count)
    is_signed = whole_type(element_type(a))[0] < 0

    def formula(count: Expr) -> Expr:
        unsigned = converted(count, f"uint{_bits(count)}")
        is_valid = tirx.LT(unsigned, like(unsigned, _bits(a)))
        shifted = operator(opaque(a), tirx.Select(is_valid, count, like(count, _bits(a) - 1)))
        fills_with_sign = is_signed and operator is tirx.RShift
        return shifted if fills_with_sign else tirx.Select(is_valid, shifted, like(a, 0))

    return shared(formula, count)


def _smeared(distance: int, bits: Expr) -> Expr:
    return tirx.BitwiseOr(bits, tirx.RShift(bits, like(bits, distance)))


def leading_zeros(value: Expr, element: str) -> Expr:
    """Returns ``clz``, counted in the value's own width. TVM's has no result for zero."""
    # LLVM's takes a scalar flag, which TVM's vectorizer would broadcast. So this sets all the bits
    # below the highest, and counts the others.
    value = converted(value, f"uint{_bits(value)}")
    for power in range(_bits(value).bit_length() - 1):
        value = shared(partial(_smeared, 1 << power), value)
    return converted(intrinsic("ctpop", tirx.BitwiseNot(value)), element)


def fixed_point_product(x: Expr, y: Expr, point: Expr, scale: Expr) -> Expr:
    """Returns ``q_multiply_shift``: ``x * y * 2**(scale - point)``, with a tie rounded up."""
    x, y, point, scale = (converted(value, "int64") for value in (x, y, point, scale))
    zero, one = like(x, 0), like(x, 1)
    down = tirx.Sub(point, tirx.Min(scale, zero))
    product = tirx.Mul(tirx.LShift(x, tirx.Max(scale, zero)), y)
    half = tirx.LShift(one, tirx.Sub(down, one))
    return converted(tirx.RShift(tirx.Add(product, half), down), "int32")


def on_bool(expr: Expr, operands: list[Expr]) -> Expr:
    """Returns an operator on bool operands in terms of logic and of comparisons of bytes."""
    operator = _ON_BOOL.get(type(expr), type(expr))
    if operator in ir.COMPARISONS:
        return operator(*(converted(operand, "uint8") for operand in operands))
    return operator(*operands) if type(expr) in _ON_BOOL else ir.with_operands(expr, operands)
