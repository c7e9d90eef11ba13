"""Index expressions as sums of terms with constant coefficients.

Loop variables and sizes count as mathematical integers. Arithmetic on data wraps, so it is one
opaque term unless its bounds rule that out. ``programs/lowering/wrapping.py`` makes scalar
arguments, and index arithmetic that overflows, look like data too.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import tvm
import tvm_ffi
from tvm import tirx

from .. import ir
from ..ir import Expr, Loop, Tree, Var
from .intervals import Interval, interval_of

Term: TypeAlias = Var | tvm_ffi.StructuralKey
"""A variable, or a non-linear expression wrapped so that equal expressions are one dict key."""

INDEX_TYPES = ("int32", "int64")
_UNBOUNDED = 2**31 - 1
_LONGEST_WINDOW_OF_A_SIZE = 2**16
"""A longer window comes from a loop of symbolic extent, whose bound a split has divided."""


def reads_data(node: Tree) -> bool:
    """Whether a node has a load, or a value converted from a type that indices do not have."""
    return any(
        type(part) is ir.Load or ir.dtype_of(part.value) not in INDEX_TYPES
        for part in ir.collect(node, (ir.Load, tirx.Cast))
    )


@dataclass(slots=True)
class Linear:
    """``offset + sum(coefficient * term)``. A term is a variable or an opaque expression.

    Forms are shared, so none is ever changed.
    """

    terms: dict[Term, int] = field(default_factory=dict)
    offset: int = 0

    def __add__(self, other: "Linear | int") -> "Linear":
        if isinstance(other, int):
            return Linear(self.terms, self.offset + other)
        terms = dict(self.terms)
        for term, coefficient in other.terms.items():
            terms[term] = terms.get(term, 0) + coefficient
        if not all(terms.values()):
            terms = {t: c for t, c in terms.items() if c}
        return Linear(terms, self.offset + other.offset)

    def __sub__(self, other: "Linear | int") -> "Linear":
        return self + other * -1

    def __mul__(self, factor: int) -> "Linear":
        terms = {t: c * factor for t, c in self.terms.items()} if factor else {}
        return Linear(terms, self.offset * factor)

    def split(self, inner: Collection[Var]) -> tuple["Linear", "Linear"]:
        """Returns two forms: the terms that use any ``inner`` variable, and all the rest."""
        addresses = set(map(hash, inner))
        used = {
            t: c
            for t, c in self.terms.items()
            if (hash(t) in addresses if type(t) is tirx.Var else ir.uses(t.key, inner))
        }
        rest = {t: c for t, c in self.terms.items() if t not in used}
        return Linear(used), Linear(rest, self.offset)

    @property
    def is_affine(self) -> bool:
        """Whether every term is a variable."""
        return all(isinstance(term, tirx.Var) for term in self.terms)

    def expr(self, dtype: str = "int32") -> Expr:
        """The expression, widened to int64 if one of its terms is, or a number needs it."""
        is_large = max(map(abs, (self.offset, *self.terms.values()))) > _UNBOUNDED
        terms = [(_expr_of(t), c) for t, c in sorted(self.terms.items(), key=lambda item: -item[1])]
        dtypes = [ir.dtype_of(value) for value, _ in terms]
        if is_large or "int64" in dtypes:
            dtype = "int64"
        total = None
        for (value, coefficient), own in zip(terms, dtypes, strict=True):
            value = value if own == dtype else ir.cast(value, dtype)
            factor = coefficient if total is None else abs(coefficient)
            product = value if factor == 1 else tirx.Mul(value, ir.integer(factor, dtype))
            if total is None:
                total = product
            else:
                total = (tirx.Add if coefficient > 0 else tirx.Sub)(total, product)
        if total is None:
            return ir.integer(self.offset, dtype)
        if self.offset == 0:
            return total
        operator = tirx.Add if self.offset > 0 else tirx.Sub
        return operator(total, ir.integer(abs(self.offset), dtype))


def _expr_of(term: Term) -> Expr:
    return term if type(term) is tirx.Var else term.key


def _opaque(expr: Expr) -> Linear:
    return Linear({tvm_ffi.StructuralKey(expr): 1})


def _combined(expr: Expr, a: Linear, b: Linear) -> Linear | None:
    """The form of a sum, difference or product from its operands' forms, if it is linear."""
    if type(expr) is not tirx.Mul:
        return a + b if type(expr) is tirx.Add else a - b
    if a.terms and b.terms:
        return None
    return a * b.offset if a.terms else b * a.offset


class Ranges:
    """The ranges of loop variables, and the linear forms that expressions have within them."""

    def __init__(self, loops: Iterable[Loop] = ()) -> None:
        self.analyzer = tvm.sym.Analyzer()
        self._bounds: dict[Term, Interval] = {}
        self._variables: dict[int, Var] = {}
        """One Python object for each variable's address, since comparing two of them is slow."""
        self._forms: dict[int, tuple[Linear, Expr]] = {}
        """The forms found since a range last changed, by the addresses of their expressions."""
        self._shifts: dict[Term, tuple[Linear, Interval]] = {}
        """For a loop that was shifted to start at zero, its old variable's form and bounds."""
        for loop in loops:
            self.enter(loop)

    def enter(self, loop: Loop) -> None:
        """Record the range of a loop's variable."""
        self.bind(loop.loop_var, loop.extent, loop.min)

    def bind(self, var: Var, extent: Expr, start: Expr = 0) -> None:
        """Record that a variable takes ``extent`` values from ``start`` on."""
        if ir.constant_int(start) == 0 and (count := ir.constant_int(extent)) is not None:
            low, high = 0, count - 1
        else:
            first = self.linear(start)
            low, high = self.bounds(first)[0], self.bounds(first + self.linear(extent))[1] - 1
        high = min(high, 2**63 - 2)
        var, interval = self._variables.setdefault(hash(var), var), (low, max(low, high))
        if self._bounds.get(var) != interval:
            self._bounds[var] = interval
            self.analyzer.update(var, tvm.sym.ConstIntBound(*interval), True)
            self._forms.clear()

    def note_shift(self, loop: Loop, start: Expr) -> None:
        """Record that a loop now counts from zero, with ``start`` added to its variable.

        The two are not independent: a late start goes with few iterations.
        """
        if (first := self.linear(start)).terms:
            limits = self.bounds(first)[0], self.bounds(first + self.linear(loop.extent))[1] - 1
            var = self._variables.setdefault(hash(loop.loop_var), loop.loop_var)
            self._shifts[var] = first + Linear({var: 1}), limits

    def _shifted_part(
        self, form: Linear, inner: Collection[Var] | None = None
    ) -> tuple[Linear, int, int]:
        """Takes the old variables of shifted loops out of a form. Also returns their bounds."""
        low = high = 0
        for var, (shifted, limits) in reversed(self._shifts.items()):
            factor = form.terms.get(var) if inner is None or ir.uses(var, inner) else None
            if factor and all(form.terms.get(t) == factor * c for t, c in shifted.terms.items()):
                form -= shifted * factor
                low, high = low + factor * limits[factor < 0], high + factor * limits[factor > 0]
        return form, low, high

    def bounds(self, form: Linear) -> tuple[int, int]:
        """Returns a lower and an upper bound of a form, both inclusive."""
        form, low, high = self._shifted_part(form) if self._shifts else (form, 0, 0)
        low, high = low + form.offset, high + form.offset
        for term, coefficient in form.terms.items():
            known = self._bounds.get(term) or self._bounds_of_term(_expr_of(term))
            low += coefficient * known[coefficient < 0]
            high += coefficient * known[coefficient > 0]
        return low, high

    def _bounds_of_term(self, expr: Expr) -> Interval:
        if reads_data(expr):
            # TVM's analyzer assumes that nothing overflows.
            return interval_of(expr, self._bounds)
        bound = self.analyzer.const_int_bound(expr)
        return max(bound.min_value, -_UNBOUNDED), min(bound.max_value, _UNBOUNDED)

    def linear(self, expr: Expr) -> Linear:
        """Returns an expression's linear form. A variable with one value becomes that value."""
        is_leaf = type(expr) in (tirx.IntImm, tirx.Var) or isinstance(expr, int)
        if is_leaf or hash(expr) in self._forms or not reads_data(expr):
            return self._of_indices(expr)
        return self._of_data(expr)

    def _of_data(self, expr: Expr) -> Linear:
        """Splits a sum or a multiple only if its terms fit an int32 in any order."""
        if not isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul):
            return _opaque(expr)
        form = _combined(expr, self.linear(expr.a), self.linear(expr.b))
        if form is None or ir.dtype_of(expr) not in INDEX_TYPES:
            return _opaque(expr)
        sizes = (max(map(abs, self.bounds(Linear({t: c})))) for t, c in form.terms.items())
        return form if sum(sizes) + abs(form.offset) <= _UNBOUNDED else _opaque(expr)

    def _of_indices(self, expr: Expr) -> Linear:
        if type(expr) is tirx.Var:
            known = self._bounds.get(var := self._variables.setdefault(hash(expr), expr))
            return Linear({}, known[0]) if known and known[0] == known[1] else Linear({var: 1})
        if (value := ir.constant_int(expr)) is not None:
            return Linear({}, value)
        if (found := self._forms.get(hash(expr))) is None:
            found = self._forms[hash(expr)] = self._of_operation(expr), expr
        return found[0]

    def _of_operation(self, expr: Expr) -> Linear:
        kind = type(expr)
        if ir.dtype_of(expr) not in INDEX_TYPES:
            return _opaque(expr)
        if kind in (tirx.Add, tirx.Sub, tirx.Mul):
            form = _combined(expr, self._of_indices(expr.a), self._of_indices(expr.b))
            return _opaque(expr) if form is None else form
        if kind is tirx.Cast:
            return self._of_indices(expr.value)
        if kind in (tirx.FloorDiv, tirx.FloorMod) and (ir.constant_int(expr.b) or 0) > 0:
            quotient, remainder = self.divide(self._of_indices(expr.a), int(expr.b))
            return quotient if kind is tirx.FloorDiv else remainder
        if kind in (tirx.RShift, tirx.BitwiseAnd) and (bits := ir.constant_int(expr.b) or 0) > 0:
            if kind is tirx.RShift and bits < 31:
                return self.divide(self._of_indices(expr.a), 1 << bits)[0]
            if kind is tirx.BitwiseAnd and bits & (bits + 1) == 0:
                return self.divide(self._of_indices(expr.a), bits + 1)[1]
        return _opaque(expr)

    def divide(self, form: Linear, divisor: int) -> tuple[Linear, Linear]:
        """Returns the floor quotient and the remainder, each as linear as the ranges allow."""
        divisible = {t: c // divisor for t, c in form.terms.items() if c % divisor == 0}
        rest = Linear({t: c for t, c in form.terms.items() if t not in divisible}, form.offset)
        low, high = self.bounds(rest)
        if low // divisor == high // divisor:
            return Linear(divisible, low // divisor), rest - low // divisor * divisor
        # Terms that sum to less than a factor of the divisor cannot carry, so they stay outside
        # it. If j < 4, then (4*i + j) % 8 is 4*(i % 2) + j, which is visibly contiguous in j.
        for unit in sorted({math.gcd(c, divisor) for c in rest.terms.values()} - {1}, reverse=True):
            lower = Linear({t: c for t, c in rest.terms.items() if c % unit}, rest.offset % unit)
            if lower.terms and self.bounds(lower)[0] >= 0 and self.bounds(lower)[1] < unit:
                upper = rest - lower
                upper = Linear({t: c // unit for t, c in upper.terms.items()}, upper.offset // unit)
                quotient, remainder = self.divide(upper, divisor // unit)
                return Linear(divisible) + quotient, remainder * unit + lower
        dividend = rest.expr("int64" if divisor > _UNBOUNDED else "int32")
        return Linear(divisible) + _opaque(dividend // divisor), _opaque(dividend % divisor)

    def recombined(self, form: Linear) -> Linear:
        """Returns a form with ``x`` in the place of each ``x // d * d + x % d``."""
        for term, coefficient in form.terms.items():
            remainder = _expr_of(term)
            if type(remainder) is tirx.FloorMod and not reads_data(remainder):
                divisor = ir.constant_int(remainder.b) or 0
                quotient = _opaque(remainder.a // remainder.b) * (divisor * coefficient)
                if divisor > 0 and quotient.terms.items() <= form.terms.items():
                    rest = form - quotient - Linear({term: coefficient})
                    return self.recombined(rest + self.linear(remainder.a) * coefficient)
        return form

    def affine_dimensions(
        self, indices: Sequence[Expr], sizes: Sequence[Expr]
    ) -> Iterator[tuple[slice, Linear]]:
        """Yields an access's dimensions and indices, joined where that makes those affine."""
        start = 0
        while start < len(sizes):
            form, end = self.linear(indices[start]), start + 1
            for later in range(start + 2, len(sizes) + 1):
                if not form.is_affine:
                    flat = self.flat_index(indices[start:later], sizes[start:later])
                    form, end = (flat, later) if flat and flat.is_affine else (form, end)
            yield slice(start, end), form
            start = end

    def flat_index(self, indices: Iterable[Expr], shape: Sequence[Expr]) -> Linear | None:
        """Returns an element's row-major offset, or None if it depends on data or on a size."""
        indices = list(indices)
        is_plain = all(ir.constant_int(size) is not None for size in shape[1:])
        if not is_plain or reads_data(indices):
            return None
        if any(ir.dtype_of(index) not in INDEX_TYPES for index in indices):
            return None
        form = Linear()
        for index, size in zip(indices, shape, strict=True):
            form = form * (ir.constant_int(size) or 0) + self.linear(index)
        return self.recombined(form)

    def simplify(self, expr: Expr) -> Expr:
        """An integer expression in its linear form."""
        return ir.cast(self.linear(expr).expr(ir.dtype_of(expr)), ir.dtype_of(expr))

    def inequality_form(self, condition: Expr) -> Linear | None:
        """Returns the form ``f`` for which an inequality of indices means ``f < 0``, else None."""
        if not isinstance(condition, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
            return None
        if ir.dtype_of(condition.a) not in INDEX_TYPES or reads_data(condition):
            return None
        difference = self.linear(condition.a) - self.linear(condition.b)
        if isinstance(condition, tirx.GT | tirx.GE):
            difference = difference * -1
        return difference - 1 if isinstance(condition, tirx.LE | tirx.GE) else difference

    def window(self, indices: Iterable[Expr], inner: Collection[Var]) -> tuple[Linear, int] | None:
        """Returns the start and size of the interval that indices cover as ``inner`` varies.

        Returns None if an index depends on data, or if the indices differ in their outer terms.
        """
        start: Linear | None = None
        spans = []
        for index in indices:
            if reads_data(index):
                return None
            form, least, most = self._shifted_part(self.linear(index), inner)
            moving, fixed = form.split(inner)
            if start is not None and fixed.terms != start.terms:
                return None
            start = fixed
            low, high = self.bounds(moving + fixed.offset)
            spans.append((low + least, high + most))
        if start is None:
            return None
        low, high = min(span[0] for span in spans), max(span[1] for span in spans)
        return Linear(start.terms, low), high - low + 1


def narrows(window: int, size: Expr) -> bool:
    """Whether a window of some length is a proper part of a dimension or of a loop's range."""
    return window < (ir.constant_int(size) or _LONGEST_WINDOW_OF_A_SIZE)


def less_than_zero(form: Linear) -> Expr:
    """Returns the condition ``form < 0``, written as ``terms < -offset``."""
    value = Linear(form.terms).expr("int64" if abs(form.offset) > _UNBOUNDED else "int32")
    return tirx.LT(value, tirx.const(-form.offset, ir.dtype_of(value)))
