"""Bounds on an integer expression over data, which hold even where its arithmetic wraps."""

from collections.abc import Mapping
from functools import cache
from types import MappingProxyType
from typing import TypeAlias

import numpy as np
from tvm import tirx

from .. import ir
from ..ir import Expr, Var

Interval: TypeAlias = tuple[int, int]
"""The least and the greatest value, both inclusive."""

_NOTHING_KNOWN: Mapping[Var, Interval] = MappingProxyType({})
_BOUNDED = (
    *(tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, *ir.DIVISIONS),
    *(tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor, tirx.LShift, tirx.RShift),
)


@cache
def whole_type(dtype: str) -> Interval:
    """The values of an integer type, or of one lane of a vector of it."""
    element = dtype.partition("x")[0]
    return (0, 1) if element == "bool" else (int(np.iinfo(element).min), int(np.iinfo(element).max))


def fits(interval: Interval, dtype: str) -> bool:
    lowest, highest = whole_type(dtype)
    return lowest <= interval[0] and interval[1] <= highest


def interval_of(expr: Expr, known: Mapping[Var, Interval] = _NOTHING_KNOWN) -> Interval:
    """Bounds that hold whatever the buffers hold, and the variables that are not ``known``."""
    exact, dtype = before_wrapping(expr, known), ir.dtype_of(expr)
    return exact if exact is not None and fits(exact, dtype) else whole_type(dtype)


def before_wrapping(expr: Expr, known: Mapping[Var, Interval]) -> Interval | None:
    """Bounds on the outermost operation's result as a mathematical integer, or None if unknown."""
    if isinstance(expr, tirx.Var):
        return known.get(expr)
    if (value := ir.constant_int(expr)) is not None:
        return value, value
    if isinstance(expr, tirx.Cast | tirx.Broadcast):
        return None if ir.is_float(ir.dtype_of(expr.value)) else interval_of(expr.value, known)
    if sides := ir.select_operands(expr):
        (a_low, a_high), (b_low, b_high) = (interval_of(side, known) for side in sides[1:])
        return min(a_low, b_low), max(a_high, b_high)
    if not isinstance(expr, _BOUNDED):
        return None
    return _of_operation(expr, interval_of(expr.a, known), interval_of(expr.b, known))


def _of_operation(expr: Expr, a: Interval, b: Interval) -> Interval | None:
    (a_low, a_high), (b_low, b_high) = a, b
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
        case tirx.FloorMod() | tirx.Mod() if b_low >= 0:
            largest = max(b_high - 1, 0)
            if a_low >= 0:
                return 0, min(a_high, largest)
            return -largest * isinstance(expr, tirx.Mod), largest
        case tirx.FloorDiv() if b_low == b_high > 0:
            return a_low // b_low, a_high // b_low
        case tirx.FloorDiv() | tirx.Div() if min(a_low, b_low) >= 0:
            return 0, a_high // max(b_low, 1)
        case tirx.LShift() if 0 <= b_low == b_high < 64:
            return a_low << b_low, a_high << b_low
        case tirx.RShift() if 0 <= b_low == b_high < 64:
            return a_low >> b_low, a_high >> b_low
        case tirx.BitwiseAnd() if max(a_low, b_low) >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case tirx.BitwiseOr() | tirx.BitwiseXor() if min(a_low, b_low) >= 0:
            return 0, (1 << max(a_high, b_high).bit_length()) - 1
    return None
