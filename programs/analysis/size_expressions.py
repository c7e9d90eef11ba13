"""Integer expressions as ``Size`` polynomials, in which equal products have one form."""

from collections.abc import Callable

from tvm import tirx

from .. import ir
from ..ir import Expr, Var
from ..sizes import Size, apply_operator

_OPERATORS = {
    tirx.FloorDiv: "//",
    tirx.FloorMod: "%",
    tirx.Div: "truncdiv",
    tirx.Mod: "truncmod",
    tirx.Min: "min",
    tirx.Max: "max",
    tirx.LT: "<",
}


def as_size(expr: Expr, name_of: Callable[[Var], str] = lambda v: str(v.name)) -> int | Size | None:
    """Returns an expression as plain data, or None if it is not integer arithmetic on variables.

    A condition is 1 where it holds, and 0 elsewhere.
    """
    if (number := ir.constant_int(expr)) is not None:
        return number
    if isinstance(expr, ir.Load) or ir.is_float(ir.dtype_of(expr)):
        return None
    if isinstance(expr, tirx.Var):
        return Size(((name_of(expr), 1),))
    operands = [as_size(operand, name_of) for operand in ir.operands(expr)]
    known = [operand for operand in operands if operand is not None]
    if len(known) < len(operands):
        return None
    if ir.select_operands(expr):
        return known[0] * known[1] + (known[0] * -1 + 1) * known[2]
    if isinstance(expr, tirx.Cast):
        return known[0] if ir.dtype_of(expr).endswith(("32", "64")) else None
    if isinstance(expr, tirx.Not | tirx.BitwiseNot):
        return known[0] * -1 + (1 if ir.dtype_of(expr) == "bool" else -1)
    return _binary(expr, *known) if len(known) == 2 else None


def _binary(expr: Expr, a: int | Size, b: int | Size) -> int | Size | None:
    if type(expr) in _OPERATORS:
        return apply_operator(_OPERATORS[type(expr)], a, b)
    is_less, is_greater = apply_operator("<", a, b), apply_operator("<", b, a)
    match expr:
        case tirx.Add():
            return a + b
        case tirx.Sub():
            return a + b * -1
        case tirx.Mul() | tirx.And():
            return a * b
        case tirx.Or():
            return apply_operator("max", a, b)
        case tirx.GT():
            return is_greater
        case tirx.LE():
            return is_greater * -1 + 1
        case tirx.GE():
            return is_less * -1 + 1
        case tirx.NE():
            return is_less + is_greater
        case tirx.EQ():
            return (is_less + is_greater) * -1 + 1
        case tirx.LShift() if isinstance(b, int) and 0 <= b < 63:
            return a * (1 << b)
        case tirx.RShift() if isinstance(b, int) and 0 <= b < 63:
            return apply_operator("//", a, 1 << b)
        case tirx.BitwiseAnd() if isinstance(b, int) and b >= 0 and (b + 1).bit_count() == 1:
            return apply_operator("%", a, b + 1)
        case tirx.BitwiseAnd() if isinstance(b, int) and b < 0 and b.bit_count() == 1:
            return apply_operator("//", a, -b) * -b
    return None
