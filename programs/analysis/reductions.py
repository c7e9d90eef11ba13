"""Recognizing the update of a reduction: a store such as ``C[i] = C[i] + term``."""

from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from .. import ir
from ..ir import Expr, Store

_OPERATORS = (
    *(tirx.Add, tirx.Mul, tirx.Max, tirx.Min, tirx.And, tirx.Or),
    *(tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor),
)


@dataclass(frozen=True)
class Update:
    """``element = operator(element, term)``, where the order of the terms does not matter."""

    operator: type[Expr]
    term: Expr

    @property
    def identity(self) -> Expr:
        """The value that the operator leaves a term unchanged with, such as 0 for a sum."""
        dtype = ir.dtype_of(self.term)
        if self.operator in (tirx.Max, tirx.Min):
            lowest = self.operator is tirx.Max
            if ir.is_float(dtype):
                return tirx.const(float("-inf" if lowest else "inf"), dtype)
            if dtype == "bool":
                return tirx.const(not lowest, dtype)
            return tirx.min_value(dtype) if lowest else tirx.max_value(dtype)
        if self.operator is tirx.BitwiseAnd:
            return tirx.BitwiseNot(tirx.const(0, dtype))
        return tirx.const(int(self.operator in (tirx.Mul, tirx.And)), dtype)


def summands(expr: Expr) -> list[tuple[int, Expr]]:
    """The signed terms of a chain of additions and subtractions."""
    if isinstance(expr, tirx.Add | tirx.Sub):
        sign = 1 if isinstance(expr, tirx.Add) else -1
        return summands(expr.a) + [(sign * s, term) for s, term in summands(expr.b)]
    return [(1, expr)]


def signed_sum(terms: list[tuple[int, Expr]]) -> Expr:
    """Returns the expression that adds up signed terms. The inverse of ``summands``."""
    sign, total = terms[0]
    if sign < 0:
        total = tirx.Sub(tirx.const(0, ir.dtype_of(total)), total)
    for sign, term in terms[1:]:
        total = (tirx.Add if sign > 0 else tirx.Sub)(total, term)
    return total


def _chain(expr: Expr, operator: type[Expr]) -> list[Expr]:
    """Returns the operands of a chain of one operator, such as ``a * b * c``."""
    if isinstance(expr, operator):
        return _chain(expr.a, operator) + _chain(expr.b, operator)
    return [expr]


def reads_own_element(expr: Expr, store: Store) -> bool:
    """Whether an expression is a load of the very element that the store writes."""
    return (
        isinstance(expr, ir.Load)
        and expr.source.same_as(store.buffer)
        and ir.same(expr.indices, store.indices)
    )


def as_update(store: Store) -> Update | None:
    """Returns the reduction update that a store makes, or None if it is not one."""
    value = store.value
    operator = tirx.Add if isinstance(value, tirx.Sub) else type(value)
    if operator not in _OPERATORS:
        return None
    if sum(reads_own_element(load, store) for load in ir.collect(value, ir.Load)) != 1:
        return None
    parts = summands(value) if operator is tirx.Add else [(1, e) for e in _chain(value, operator)]
    others = [(sign, e) for sign, e in parts if sign < 0 or not reads_own_element(e, store)]
    if len(others) == len(parts):
        return None
    term = signed_sum(others) if operator is tirx.Add else reduce(operator, (e for _, e in others))
    return Update(operator, term)
