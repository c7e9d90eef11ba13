"""Index expressions as sums of terms with constant coefficients."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from .. import ir
from ..ir import Expr, Loop, Var

_UNBOUNDED = 2**31 - 1


@dataclass(frozen=True)
class Linear:
    """``offset + sum(coefficient * term)``. A term is a variable or an opaque expression."""

    terms: dict[Any, int] = field(default_factory=dict)
    offset: int = 0

    def __add__(self, other: "Linear | int") -> "Linear":
        if isinstance(other, int):
            return Linear(self.terms, self.offset + other)
        terms = dict(self.terms)
        for term, coefficient in other.terms.items():
            terms[term] = terms.get(term, 0) + coefficient
        return Linear({t: c for t, c in terms.items() if c}, self.offset + other.offset)

    def __sub__(self, other: "Linear | int") -> "Linear":
        return self + other * -1

    def __mul__(self, factor: int) -> "Linear":
        terms = {t: c * factor for t, c in self.terms.items()} if factor else {}
        return Linear(terms, self.offset * factor)

    def split(self, inner: Collection[Var]) -> tuple["Linear", "Linear"]:
        """The terms that use any of the variables, and the rest with the offset."""
        used = {t: c for t, c in self.terms.items() if _uses(t, inner)}
        rest = {t: c for t, c in self.terms.items() if t not in used}
        return Linear(used), Linear(rest, self.offset)

    @property
    def is_affine(self) -> bool:
        return all(isinstance(term, tirx.Var) for term in self.terms)

    def expr(self, dtype: str = "int32") -> Expr:
        """The expression, widened to int64 if one of its terms is."""
        if any(ir.dtype_of(_expr_of(term)) == "int64" for term in self.terms):
            dtype = "int64"
        total = None
        for term, coefficient in sorted(self.terms.items(), key=lambda item: -item[1]):
            value = ir.cast(_expr_of(term), dtype)
            if total is None:
                total = value * coefficient
            else:
                total = (
                    total + value * coefficient if coefficient > 0 else total - value * -coefficient
                )
        if total is None:
            return tirx.const(self.offset, dtype)
        return total + self.offset if self.offset >= 0 else total - -self.offset


def _expr_of(term: Any) -> Expr:
    return term if isinstance(term, tirx.Var) else term.key


def _uses(term: Any, wanted: Collection[Var]) -> bool:
    return term in wanted if isinstance(term, tirx.Var) else ir.uses(term.key, wanted)


def _opaque(expr: Expr) -> Linear:
    return Linear({tvm_ffi.StructuralKey(expr): 1})


class Ranges:
    """The ranges of loop variables, and the linear forms that expressions have within them."""

    def __init__(self, loops: Iterable[Loop] = ()) -> None:
        self.analyzer = tvm.sym.Analyzer()
        self._bounds: dict[Any, tuple[int, int]] = {}
        for loop in loops:
            self.enter(loop)

    def enter(self, loop: Loop) -> None:
        self.bind(loop.loop_var, loop.extent, loop.min)

    def bind(self, var: Var, extent: Expr, start: Expr = 0) -> None:
        first = self.linear(start)
        low, high = self.bounds(first)[0], self.bounds(first + self.linear(extent))[1] - 1
        self._bounds[var] = (low, max(low, high))
        self.analyzer.update(var, tvm.sym.ConstIntBound(low, max(low, high)), True)

    def bounds(self, form: Linear) -> tuple[int, int]:
        """The least and the greatest value, both inclusive."""
        low = high = form.offset
        for term, coefficient in form.terms.items():
            known = self._bounds.get(term)
            if known is None:
                bound = self.analyzer.const_int_bound(_expr_of(term))
                known = max(bound.min_value, -_UNBOUNDED), min(bound.max_value, _UNBOUNDED)
            low += coefficient * known[coefficient < 0]
            high += coefficient * known[coefficient > 0]
        return low, high

    def linear(self, expr: Expr) -> Linear:
        if isinstance(expr, tirx.Var):
            known = self._bounds.get(expr)
            return Linear({}, known[0]) if known and known[0] == known[1] else Linear({expr: 1})
        if (value := ir.constant_int(expr)) is not None:
            return Linear({}, value)
        if ir.dtype_of(expr) not in ("int32", "int64"):
            return _opaque(expr)
        if isinstance(expr, tirx.Add):
            return self.linear(expr.a) + self.linear(expr.b)
        if isinstance(expr, tirx.Sub):
            return self.linear(expr.a) - self.linear(expr.b)
        if isinstance(expr, tirx.Mul):
            a, b = self.linear(expr.a), self.linear(expr.b)
            if not a.terms or not b.terms:
                return a * b.offset if a.terms else b * a.offset
        if isinstance(expr, tirx.Cast) and ir.dtype_of(expr.value) in ("int32", "int64"):
            inner = self.linear(expr.value)
            if ir.dtype_of(expr) == "int64" or not ir.collect(expr, ir.Load):
                return inner
        if isinstance(expr, tirx.FloorDiv | tirx.FloorMod) and (ir.constant_int(expr.b) or 0) > 0:
            quotient, remainder = self.divide(self.linear(expr.a), int(expr.b))
            return quotient if isinstance(expr, tirx.FloorDiv) else remainder
        return _opaque(expr)

    def divide(self, form: Linear, divisor: int) -> tuple[Linear, Linear]:
        """The floor quotient and the remainder."""
        whole = {t: c // divisor for t, c in form.terms.items() if c % divisor == 0}
        rest = Linear({t: c for t, c in form.terms.items() if t not in whole}, form.offset)
        low, high = self.bounds(rest)
        if low // divisor == high // divisor:
            return Linear(whole, low // divisor), rest - low // divisor * divisor
        # Low digits that cannot carry stay outside the division, where vectors can be seen.
        for unit in sorted({math.gcd(c, divisor) for c in rest.terms.values()} - {1}, reverse=True):
            digits = Linear({t: c for t, c in rest.terms.items() if c % unit}, rest.offset % unit)
            if digits.terms and self.bounds(digits)[0] >= 0 and self.bounds(digits)[1] < unit:
                upper = rest - digits
                upper = Linear({t: c // unit for t, c in upper.terms.items()}, upper.offset // unit)
                quotient, remainder = self.divide(upper, divisor // unit)
                return Linear(whole) + quotient, remainder * unit + digits
        dividend = rest.expr()
        return Linear(whole) + _opaque(dividend // divisor), _opaque(dividend % divisor)

    def simplify(self, expr: Expr) -> Expr:
        """An integer expression in its linear form."""
        return ir.cast(self.linear(expr).expr(ir.dtype_of(expr)), ir.dtype_of(expr))

    def below_zero(self, condition: Expr) -> Linear | None:
        """The form ``f`` for which an integer inequality means ``f < 0``."""
        if not isinstance(condition, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
            return None
        if ir.dtype_of(condition.a) not in ("int32", "int64") or ir.collect(condition, ir.Load):
            return None
        gap = self.linear(condition.a) - self.linear(condition.b)
        if isinstance(condition, tirx.GT | tirx.GE):
            gap = gap * -1
        return gap - 1 if isinstance(condition, tirx.LE | tirx.GE) else gap

    def window(self, indices: Iterable[Expr], inner: Collection[Var]) -> tuple[Linear, int] | None:
        """The start and size of the interval that indices sweep as the inner variables vary."""
        start: Linear | None = None
        spans = []
        for index in indices:
            if ir.collect(index, ir.Load):
                return None
            moving, fixed = self.linear(index).split(inner)
            if start is not None and fixed.terms != start.terms:
                return None
            start = fixed
            spans.append(self.bounds(moving + fixed.offset))
        if start is None:
            return None
        low, high = min(span[0] for span in spans), max(span[1] for span in spans)
        return Linear(start.terms, low), high - low + 1


def is_negative(form: Linear) -> Expr:
    """The condition ``form < 0``, with the offset on the right."""
    value = Linear(form.terms).expr()
    return tirx.LT(value, tirx.const(-form.offset, ir.dtype_of(value)))
