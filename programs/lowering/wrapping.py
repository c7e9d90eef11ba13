"""Hides from the index analyses the arithmetic that may wrap, by doing it in an unsigned type.

Before, with a scalar argument ``s``::

    if s + i < 100:
        Y[i] = Table[i * 1103515245 % 1000]

After::

    if int32(uint32(s) + uint32(i)) < 100:
        Y[i] = Table[int32(uint32(i) * uint32(1103515245)) % 1000]

Later passes treat the signed arithmetic in indices, loop extents and comparisons as that of
mathematical integers. This pass runs before the blocks are lowered, while the program's arithmetic,
which wraps, can be told from a schedule's, which must not.
"""

import copy
import math
from enum import Enum, auto

from tvm import tirx

from .. import ir
from ..analysis.intervals import Interval, before_wrapping, fits, interval_of
from ..analysis.linear import INDEX_TYPES, Ranges, reads_data
from ..analysis.statements import assumed_lengths, size_variables
from ..ir import Expr, Func, Realize, Stmt, Var
from ..limits import MAX_ELEMENTS

_MAX_STRIDE = 64
"""In a comparison, a symbolic loop variable times at most this is taken not to overflow."""


class _Place(Enum):
    """Where an expression stands, which decides whether its overflow can be ruled out."""

    SCHEDULE = auto()
    """A loop extent, or a block's binding or predicate. Only its data wraps."""
    INDEX = auto()
    COMPARISON = auto()
    DIVIDEND = auto()
    VALUE = auto()
    """No analysis looks at it, and every target makes all of it wrap."""


def with_wrapping_hidden(body: Stmt, func: Func) -> Stmt:
    """Rewrites the body of a function, or the one with its tensor intrinsics, as shown above."""
    return _WrapHider(func).statement(body)


def _size_limits(func: Func) -> dict[Var, Interval]:
    """The values that each symbolic size can have before some argument has too many elements."""
    limits = dict.fromkeys(size_variables(func), MAX_ELEMENTS)
    for buffer in filter(tirx.is_buffer_var, func.params if limits else ()):
        fixed = math.prod(ir.constant_int(size) or 1 for size in buffer.shape)
        for form in map(Ranges().linear, buffer.shape):
            for var, factor in form.terms.items():
                if var in limits and len(form.terms) == 1 and factor > 0:
                    most = (MAX_ELEMENTS // fixed - form.offset) // factor
                    limits[var] = min(limits[var], most)
    return {var: (0, most) for var, most in limits.items()}


def _is_hidden(expr: Expr) -> bool:
    return isinstance(expr, tirx.Cast) and ir.dtype_of(expr.value) == "u" + ir.dtype_of(expr)


def _unsigned(expr: Expr) -> Expr:
    return expr.value if _is_hidden(expr) else tirx.Cast("u" + ir.dtype_of(expr), expr)


def _hidden(expr: Expr) -> Expr:
    return tirx.Cast(ir.dtype_of(expr), _unsigned(expr))


class _WrapHider:
    def __init__(self, func: Func) -> None:
        self._known = _size_limits(func)
        self._open = set(self._known)
        """The variables whose ranges are not known until the call."""
        self._scalars = {p for p in func.params if not tirx.is_buffer_var(p)} - self._open
        self._lengths = set(assumed_lengths(func))

    def _with_bounded_lengths(self, branch: Stmt) -> Stmt | None:
        """Rewrites an ``if`` of ``with_edge_cases``, within which the lengths count as sizes."""
        tests, bounds = ir.conjuncts(branch.condition), dict[tuple[Var, type], int]()
        plain = [t for t in tests if type(t) in (tirx.GT, tirx.LE) and t.a in self._lengths]
        plain = [test for test in plain if type(test.b) is tirx.IntImm]
        for test in plain:
            key = test.a, type(test)
            bounds[key] = min(bounds.get(key, MAX_ELEMENTS), int(test.b))
        if len(bounds) < 2 * len(self._lengths) or branch.else_case is not None:
            return None
        inner = copy.copy(self)
        inner._scalars, inner._open = self._scalars - self._lengths, self._open | self._lengths
        inner._known = self._known | {
            var: (bounds[var, tirx.GT] + 1, bounds[var, tirx.LE]) for var in self._lengths
        }
        inner._lengths = set()
        rest = (test for test in tests if not any(map(test.same_as, plain)))
        condition = ir.all_of([*plain, *(inner._expression(test, _Place.VALUE) for test in rest)])
        return tirx.IfThenElse(condition, inner.statement(branch.then_case), None)

    def statement(self, stmt: Stmt) -> Stmt:
        is_branch = isinstance(stmt, tirx.IfThenElse)
        if is_branch and self._lengths and (found := self._with_bounded_lengths(stmt)) is not None:
            return found
        if isinstance(stmt, tirx.BufferStore):
            indices = [self._expression(index, _Place.INDEX) for index in stmt.indices]
            return tirx.BufferStore(
                stmt.buffer, self._expression(stmt.value, _Place.VALUE), indices
            )
        if isinstance(stmt, tirx.For):
            start, extent = (self._of_schedule(bound) for bound in (stmt.min, stmt.extent))
            self._enter(stmt.loop_var, start, extent)
            if not (start.same_as(stmt.min) and extent.same_as(stmt.extent)):
                stmt = ir.replace(stmt, min=start, extent=extent)
        elif isinstance(stmt, tirx.IfThenElse | tirx.While):
            stmt = ir.replace(stmt, condition=self._expression(stmt.condition, _Place.VALUE))
        elif isinstance(stmt, ir.BlockRealize):
            stmt = self._block(stmt)
        return ir.map_children(stmt, self.statement)

    def _block(self, realize: Realize) -> Realize:
        values = [self._of_schedule(value) for value in realize.iter_values]
        for axis, value in zip(realize.block.iter_vars, values, strict=True):
            if reads_data(value):
                self._scalars.add(axis.var)
            else:
                self._enter(axis.var, axis.dom.min, axis.dom.extent)
                if ir.uses(value, self._open):
                    self._open.add(axis.var)
        predicate = self._of_schedule(realize.predicate)
        return ir.replace(realize, iter_values=values, predicate=predicate)

    def _enter(self, var: Var, start: Expr, extent: Expr) -> None:
        low, high = interval_of(start, self._known)
        self._known[var] = low, max(low, high + interval_of(extent, self._known)[1] - 1)
        if ir.constant_int(extent) is None and (
            ir.uses(extent, self._open) or self._is_data(extent)
        ):
            self._open.add(var)

    def _is_data(self, expr: Expr) -> bool:
        return reads_data(expr) or ir.uses(expr, self._scalars)

    def _of_schedule(self, expr: Expr) -> Expr:
        is_plain = isinstance(expr, tirx.IntImm) or not self._is_data(expr)
        return expr if is_plain else self._expression(expr, _Place.SCHEDULE)

    def _expression(self, expr: Expr, place: _Place) -> Expr:
        if isinstance(expr, tirx.Var):
            is_index = place != _Place.VALUE and ir.dtype_of(expr) in INDEX_TYPES
            return _hidden(expr) if is_index and expr in self._scalars else expr
        if not (operands := ir.operands(expr)):
            return expr
        if isinstance(expr, ir.COMPARISONS) and ir.dtype_of(expr.a) in INDEX_TYPES:
            return self._comparison(expr, place)
        inner = place
        if isinstance(expr, ir.Load):
            inner = _Place.INDEX
        elif isinstance(expr, ir.DIVISIONS) and place in (_Place.INDEX, _Place.COMPARISON):
            inner = _Place.DIVIDEND
        expr = ir.with_operands(expr, [self._expression(operand, inner) for operand in operands])
        if place == _Place.VALUE or not self._may_wrap(expr, place):
            return expr
        if isinstance(expr, tirx.Cast):
            return _hidden(expr)
        return tirx.Cast(ir.dtype_of(expr), type(expr)(_unsigned(expr.a), _unsigned(expr.b)))

    def _may_wrap(self, expr: Expr, place: _Place) -> bool:
        """Whether a result may not fit an int32, in which the analyses rebuild what they can."""
        if isinstance(expr, tirx.Cast):
            is_arithmetic = ir.dtype_of(expr.value) == "int64" and ir.dtype_of(expr) == "int32"
        else:
            is_arithmetic = isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul)
        if not is_arithmetic or ir.dtype_of(expr) not in INDEX_TYPES:
            return False
        if fits(before_wrapping(expr, self._known) or (0, 2**31), "int32"):
            return False
        return reads_data(expr) or not self._is_trusted(expr, place)

    def _is_trusted(self, expr: Expr, place: _Place) -> bool:
        """Whether arithmetic without data is to be exact, although its bounds allow an overflow.

        The bounds of a symbolic loop allow one even in ``i + 2``. Hiding that would make every
        symbolic stencil a gather, so the CPU computes it in 64 bits.
        """
        if place == _Place.SCHEDULE:
            return True
        if not ir.uses(expr, self._open):
            return False
        if place == _Place.INDEX or not isinstance(expr, tirx.Mul):
            return True
        factors = [abs(n) for n in map(ir.constant_int, ir.operands(expr)) if n is not None]
        return place == _Place.COMPARISON and bool(factors) and factors[0] <= _MAX_STRIDE

    def _comparison(self, test: Expr, place: _Place) -> Expr:
        """Later passes subtract one side from the other, so the difference must not wrap either."""
        inner = place if place == _Place.SCHEDULE else _Place.COMPARISON
        sides = [self._expression(side, inner) for side in ir.operands(test)]
        intervals = [interval_of(side, self._known) for side in sides]
        for number, side in enumerate(ir.operands(test)):
            low, high = intervals[1 - number]
            if isinstance(side, tirx.Var) and side in self._scalars and max(-low, high) < 2**29:
                # Clamping changes no outcome, and lets the tiles beyond a scalar limit be peeled.
                below, above = (ir.cast(n, ir.dtype_of(side)) for n in (low - 1, high + 1))
                sides[number] = tirx.Max(tirx.Min(side, above), below)
            elif (value := ir.constant_int(side)) is not None and abs(value) > MAX_ELEMENTS:
                sides[number] = _hidden(side)
        return ir.with_operands(test, sides)
