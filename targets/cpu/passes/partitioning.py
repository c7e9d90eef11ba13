"""Partitions loops, so that most iterations do not evaluate the selects that test their indices.

Before::

    for i in range(8):
        for j in vectorized(8): P[8 * i + j] = X[8 * i + j - 1] if 1 <= 8 * i + j else 0

After::

    for j in vectorized(8): P[j] = X[j - 1] if 1 <= j else 0
    for i in range(7):
        for j in vectorized(8): P[8 * i + j + 8] = X[8 * i + j + 7]

A test has the form ``outer + inner < 0``, where the inner part runs over the loops inside. So it is
*settled* for all values of the outer part but a few, which keep it. If the outer part is fixed
while a loop runs, an ``if`` around that loop picks one of its copies.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges, Term, less_than_zero
from tilewright.programs.ir import Expr, Loop, Stmt, Store, Var
from tilewright.programs.lowering.block_lowering import folded_if

from ...passes.tails import first_reaching, is_straight_line, subloop

_MAX_PIECES = 16
_MAX_COPIES = 32
"""Partitioning stops where a statement would have been copied more often than this."""
_SELECTS = (tirx.Select, ir.Call)


class _Piece(NamedTuple):
    """The values of an outer part from ``start`` up to, but without, ``stop``."""

    start: int
    stop: int
    is_settled: bool


def with_partitioned_loops(body: Stmt) -> Stmt:
    return _Partitioner().visit(body, (), 1)


def _index_tests(node: ir.Tree) -> list[Expr]:
    """Returns the comparisons of selects, without those that plainly test data."""
    conditions = [x[0] for x in map(ir.select_operands, ir.collect(node, _SELECTS)) if x]
    tests = ir.collect(conditions, ir.COMPARISONS) if conditions else []
    return [test for test in tests if not ir.collect(test, ir.Load)]


def _normalized(form: Linear, var: Var) -> tuple[Linear, int]:
    """Returns a form's terms without a common factor, and that factor. ``var`` is then added."""
    leading = form.terms.get(var) or next(iter(form.terms.values()))
    factor = math.gcd(*form.terms.values()) * (1 if leading > 0 else -1)
    return Linear({term: c // factor for term, c in form.terms.items()}), factor


class _Partitioner:
    def __init__(self) -> None:
        self._ranges = Ranges()

    def visit(self, stmt: Stmt, around: tuple[Var, ...], copies: int) -> Stmt:
        """Partitions outermost first. ``around`` has the variables of the enclosing loops."""
        if not _index_tests(stmt):
            return stmt
        if not isinstance(stmt, tirx.For):
            return ir.map_children(stmt, lambda child: self.visit(child, around, copies))
        self._ranges.enter(stmt)
        loops = ir.collect(stmt, tirx.For)
        is_straight = all(map(is_straight_line, loops))
        # Copying a loop that has no test would only give LLVM more to do.
        may_copy = all(loop.kind != ir.PARALLEL and _index_tests(loop) for loop in loops)
        for outer, pieces in self._partitions(stmt) if may_copy or is_straight else ():
            if copies * len(pieces) > _MAX_COPIES:
                continue
            own = outer.split({stmt.loop_var})[0]
            if not own.terms and ir.uses(outer.expr(), around):
                return self._chosen(stmt, outer, pieces, around, copies * len(pieces))
            if own.terms and own.is_affine and not ir.collect([stmt.min, stmt.extent], ir.Load):
                return self._split(stmt, outer, pieces, around, copies * len(pieces))
        if is_straight:
            return stmt  # LLVM folds the tests that unrolling settles.
        return ir.replace(stmt, body=self.visit(stmt.body, (*around, stmt.loop_var), copies))

    def _thresholds(self, test: Expr) -> list[Linear]:
        """Returns the forms on whose signs a comparison depends, or none if it is not linear."""
        is_equation = isinstance(test, tirx.EQ | tirx.NE)
        form = self._ranges.inequality_form(tirx.LT(test.a, test.b) if is_equation else test)
        return [] if form is None else [form, form - 1][: 1 + is_equation]

    @staticmethod
    def _inner_vars(loop: Loop) -> list[Var]:
        inside = ir.collect(loop if is_straight_line(loop) else loop.body, tirx.For)
        return [inner.loop_var for inner in inside]

    def _partitions(self, loop: Loop) -> Iterator[tuple[Linear, list[_Piece]]]:
        """Yields the outer parts that settle their tests for most values, with their pieces."""
        inner = self._inner_vars(loop)
        unsettled = defaultdict[frozenset[tuple[Term, int]], list[range]](list)
        outers: list[Linear] = []
        for path in ir.walk(loop):
            if isinstance(stmt := path[-1], tirx.For):
                self._ranges.enter(stmt)
            tests = _index_tests(stmt) if isinstance(stmt, tirx.BufferStore) else []
            for form in (form for test in tests for form in self._thresholds(test)):
                moving, fixed = form.split(inner)
                if not fixed.terms:
                    continue
                outer, factor = _normalized(fixed, loop.loop_var)
                if outer.terms not in (known.terms for known in outers):
                    if (outer * -1).terms in (known.terms for known in outers):
                        outer, factor = outer * -1, -factor
                    else:
                        outers.append(outer)
                low, high = self._ranges.bounds(moving + fixed.offset)
                start, stop = (-high, -low) if factor > 0 else (low + 1, high + 1)
                zone = range(-(-start // abs(factor)), -(-stop // abs(factor)))
                unsettled[frozenset(outer.terms.items())].append(zone)
        for outer in sorted(outers, key=lambda outer: loop.loop_var in outer.terms):
            least, most = self._ranges.bounds(outer)
            pieces = _pieces(range(least, most + 1), unsettled[frozenset(outer.terms.items())])
            settled = sum(piece.stop - piece.start for piece in pieces if piece.is_settled)
            if 2 * settled > most - least and len(pieces) <= _MAX_PIECES:
                yield outer, pieces

    def _settled(self, loop: Loop, outer: Linear, piece: _Piece) -> Loop:
        """Returns a loop without the tests that a piece of an outer part settles."""
        inner = self._inner_vars(loop)

        def sign_test(form: Linear) -> bool | None:
            moving, fixed = form.split(inner)
            term, coefficient = next(iter(outer.terms.items()))
            factor = fixed.terms.get(term, 0) // coefficient
            if fixed.terms != (outer * factor).terms:
                return None
            low, high = self._ranges.bounds(moving + fixed.offset)
            ends = factor * piece.start, factor * (piece.stop - 1)
            return True if high + max(ends) < 0 else False if low + min(ends) >= 0 else None

        def decided(test: Expr) -> Expr:
            signs = list(map(sign_test, self._thresholds(test)))
            if not signs or None in signs:
                return test
            holds = signs[0] if len(signs) == 1 else (signs == [False, True])
            return tirx.const(holds != isinstance(test, tirx.NE), "bool")

        def visit(stmt: Stmt) -> Stmt:
            if isinstance(stmt, tirx.For):
                self._ranges.enter(stmt)
            if not isinstance(stmt, tirx.BufferStore):
                return ir.map_children(stmt, visit)
            return _folded(ir.rewrite(stmt, ir.COMPARISONS, decided))

        return visit(loop)

    def _chosen(
        self, loop: Loop, outer: Linear, pieces: list[_Piece], around: tuple[Var, ...], copies: int
    ) -> Stmt:
        """Returns an ``if`` with a copy of the loop for each settled piece, and one for others."""
        result = None if all(piece.is_settled for piece in pieces) else loop
        for piece in (piece for piece in reversed(pieces) if piece.is_settled):
            copy = self.visit(self._settled(loop, outer, piece), around, copies)
            is_inside = [
                piece is pieces[0] or less_than_zero(outer * -1 + piece.start - 1),
                piece is pieces[-1] or less_than_zero(outer - piece.stop),
            ]
            result = copy if result is None else folded_if(is_inside, copy, result)
        return result

    def _split(
        self, loop: Loop, outer: Linear, pieces: list[_Piece], around: tuple[Var, ...], copies: int
    ) -> Stmt:
        """Returns a loop over each piece."""
        cuts = [first_reaching(loop, outer, piece.start, self._ranges) for piece in pieces[1:]]
        bounds, parts = pairwise([loop.min, *cuts, loop.min + loop.extent]), []
        for piece, (start, stop) in zip(pieces, bounds, strict=True):
            body = (self._settled(loop, outer, piece) if piece.is_settled else loop).body
            if (part := subloop(loop, start, stop, body)) is None:
                continue
            if ir.constant_int(part.extent) == 1:
                part = ir.substitute(part.body, {part.loop_var: part.min})
            parts.append(self.visit(part, around, copies) if piece.is_settled else part)
        return ir.sequence(parts) or ir.no_op()


def _pieces(values: range, unsettled: list[range]) -> list[_Piece]:
    """Cuts a range wherever a test changes its result, or begins or ends to be unsettled."""
    ends = {end for zone in unsettled for end in (zone.start, zone.stop) if end in values}
    pieces: list[_Piece] = []
    for start, stop in pairwise(sorted({values.start, values.stop, *ends})):
        is_settled = not any(start in zone for zone in unsettled)
        if pieces and not is_settled and not pieces[-1].is_settled:
            start = pieces.pop().start
        pieces.append(_Piece(start, stop, is_settled))
    return pieces


def _folded(store: Store) -> Store:
    """Returns a store without the logic and the selects that constant conditions settle."""

    def rule(expr: Expr) -> Expr:
        if isinstance(expr, tirx.Not):
            value = ir.constant_int(expr.a)
            return expr if value is None else tirx.const(not value, "bool")
        if isinstance(expr, tirx.And | tirx.Or):
            for one, other in ((expr.a, expr.b), (expr.b, expr.a)):
                if (value := ir.constant_int(one)) is not None:
                    return other if bool(value) == isinstance(expr, tirx.And) else one
        parts = ir.select_operands(expr)
        if parts is None or (value := ir.constant_int(parts[0])) is None:
            return expr
        side, dtype = parts[1 if value else 2], ir.dtype_of(expr)
        # Without this mark, the store could become the update of a sum, which fuses products.
        is_own = ir.is_float(dtype) and ir.uses(side, [store.buffer])
        return tirx.Cast(dtype, side) if is_own else side

    return ir.rewrite(store, (*_SELECTS, tirx.And, tirx.Or, tirx.Not), rule)
