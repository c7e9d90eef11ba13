"""Bounds on an integer expression over data, which hold even where its arithmetic wraps."""

import numpy as np
from tvm import tirx

from .. import ir
from ..ir import Expr


def _whole_type(dtype: str) -> tuple[int, int]:
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def interval_of(expr: Expr) -> tuple[int, int]:
    """The least and the greatest value, whatever the variables and the buffers hold."""
    lowest, highest = _whole_type(ir.dtype_of(expr))
    low, high = _without_wrapping(expr) or (lowest, highest)
    return (low, high) if lowest <= low and high <= highest else (lowest, highest)


def _without_wrapping(expr: Expr) -> tuple[int, int] | None:
    if (value := ir.constant_int(expr)) is not None:
        return value, value
    if isinstance(expr, tirx.Cast):
        return None if ir.is_float(ir.dtype_of(expr.value)) else interval_of(expr.value)
    if sides := ir.select_operands(expr):
        (a_low, a_high), (b_low, b_high) = map(interval_of, sides[1:])
        return min(a_low, b_low), max(a_high, b_high)
    operators = tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max
    if not isinstance(
        expr, (*operators, tirx.FloorDiv, tirx.FloorMod, tirx.BitwiseAnd, tirx.RShift)
    ):
        return None
    (a_low, a_high), (b_low, b_high) = a, b = interval_of(expr.a), interval_of(expr.b)
    match expr:
        case tirx.Add():
            return a_low + b_low, a_high + b_high
        case tirx.Sub():
            return a_low - b_high, a_high - b_low
        case tirx.Mul():
            products = [x * y for x in a for y in b]
            return min(products), max(products)
        case tirx.Min():
            return min(a_low, b_low), min(a_high, b_high)
        case tirx.Max():
            return max(a_low, b_low), max(a_high, b_high)
        case tirx.FloorMod() if b_low >= 0:
            return 0, max(b_high - 1, 0)
        case tirx.FloorDiv() if b_low == b_high > 0:
            return a_low // b_low, a_high // b_low
        case tirx.RShift() if 0 <= b_low == b_high < 64:
            return a_low >> b_low, a_high >> b_low
        case tirx.BitwiseAnd() if max(a_low, b_low) >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
    return None
