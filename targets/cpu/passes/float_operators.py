"""Float operators that treat NaN, infinities and zeros as NumPy does, unlike TVM's."""

import math
from functools import partial

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.ir import Expr

from .formulas import converted, element_type, intrinsic, like, opaque, reinterpreted, shared


def differs(a: Expr, b: Expr) -> Expr:
    """Returns ``a != b``. TVM's own is false if either is NaN."""
    return tirx.Not(tirx.EQ(a, b))


def is_nan(x: Expr) -> Expr:
    return shared(lambda x: differs(x, x), x)


def _is_number(expr: Expr) -> bool:
    constant = expr.value if isinstance(expr, tirx.Broadcast) else expr
    return isinstance(constant, tirx.FloatImm) and not math.isnan(constant.value)


def extreme(operator: type[Expr], a: Expr, b: Expr) -> Expr:
    """Returns a maximum or a minimum that is NaN if either operand is.

    x86's instruction gives its second operand if there is a NaN, which settles a comparison with a
    constant. Otherwise only ``a`` is tested, so a reduction's new term can stay a memory operand.
    """
    beats = tirx.GT if operator is tirx.Max else tirx.LT

    def formula(a: Expr, b: Expr) -> Expr:
        chosen = tirx.Select(beats(a, b), a, b)
        if _is_number(a):
            return chosen
        bits = reinterpreted(chosen, element_type(a).replace("float", "int"))
        all_ones = tirx.Select(differs(a, a), like(bits, -1), like(bits, 0))
        return reinterpreted(tirx.BitwiseOr(bits, all_ones), element_type(a))

    return shared(formula, *((b, a) if _is_number(b) else (a, b)))


def to_integer(value: Expr, element: str) -> Expr:
    """Returns a cast to an integer type. LLVM's has no result for NaN or a value too large."""
    bits = 64 if element in ("uint32", "int64", "uint64") else 32

    def formula(x: Expr) -> Expr:
        whole, limit = converted(x, f"int{bits}"), 2.0 ** (bits - 1)
        fits = tirx.LT(intrinsic("fabs", x), like(x, limit))
        result = converted(tirx.Select(fits, whole, like(whole, -int(limit))), element)
        if element != "uint64":
            return result
        is_high = tirx.And(tirx.GE(x, like(x, limit)), tirx.LT(x, like(x, 2 * limit)))
        return tirx.Select(is_high, converted(x, element), result)

    return shared(formula, value)


def floor_division(operator: type[Expr], a: Expr, b: Expr) -> Expr:
    """Returns ``a // b`` or ``a % b`` from the exact remainder, as Python and NumPy derive them."""
    formula = _floor_quotient if operator is tirx.FloorDiv else _floor_remainder
    return shared(lambda a, b: shared(partial(formula, a, b), tirx.Mod(a, b)), a, opaque(b))


def _has_other_sign(rest: Expr, b: Expr) -> Expr:
    zero = like(b, 0)
    return tirx.Select(tirx.LT(b, zero), tirx.GT(rest, zero), tirx.LT(rest, zero))


def _floor_remainder(_: Expr, b: Expr, rest: Expr) -> Expr:
    zero = like(b, 0)
    moved = tirx.Select(_has_other_sign(rest, b), tirx.Add(rest, b), rest)
    return tirx.Select(tirx.EQ(rest, zero), intrinsic("copysign", zero, b), moved)


def _floor_quotient(a: Expr, b: Expr, rest: Expr) -> Expr:
    zero, one = like(b, 0), like(b, 1)

    def formula(near: Expr, ratio: Expr) -> Expr:
        below = intrinsic("floor", near)
        is_low = tirx.GT(tirx.Sub(near, below), like(b, 0.5))
        whole = tirx.Select(is_low, tirx.Add(below, one), below)
        signed = tirx.Select(tirx.EQ(near, zero), intrinsic("copysign", zero, ratio), whole)
        return tirx.Select(tirx.EQ(b, zero), ratio, signed)

    correction = tirx.Select(_has_other_sign(rest, b), one, zero)
    return shared(formula, tirx.Sub(tirx.Div(tirx.Sub(a, rest), b), correction), tirx.Div(a, b))


def call(name: str | None, arguments: list[Expr]) -> Expr | None:
    """Returns the formula of a function that TVM lowers wrongly or lane by lane, else None."""
    x = arguments[0]
    if name in ("isinf", "isfinite"):
        return (tirx.EQ if name == "isinf" else tirx.LT)(intrinsic("fabs", x), like(x, math.inf))
    if name in ("fma", "copysign", "nearbyint"):
        return intrinsic(name, *arguments)
    if name == "rsqrt":
        return tirx.Div(like(x, 1), intrinsic("sqrt", x))
    if name == "exp10":
        return intrinsic("pow", like(x, 10), x)
    if name in ("atanh", "sinh", "cosh") and "x" not in (dtype := ir.dtype_of(x)):
        return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), x)
    if name == "fmod":
        return tirx.Mod(x, opaque(arguments[1]))
    return is_nan(x) if name == "isnan" else None
