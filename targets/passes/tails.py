"""Peels the partial tiles off a loop, so that full tiles run without a guard.

Before::

    for i in range(4):
        for j in unrolled(8):
            if 8 * i + j < 29: B[8 * i + j] = A[8 * i + j]

After::

    for i in range(3):
        for j in unrolled(8): B[8 * i + j] = A[8 * i + j]
    for j in unrolled(5): B[24 + j] = A[24 + j]

A guard has the form ``outer + inner < limit``, where the inner part runs over unrolled and
vectorized loops. The outer part advances by whole tiles, so a tile is full, or empty, or partial at
one of a few known values of the outer part. Each case gets its own copy of the code, with constant
bounds.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges, less_than_zero
from tilewright.programs.ir import Expr, Loop, Stmt, Var
from tilewright.programs.lowering.block_lowering import fold_condition, folded_if

from .partial_products import PartialProducts

_MAX_PARTIAL_TILES = 2
"""With more kinds of partial tile than this, they share one copy that keeps its guard."""
_MAX_COPIES = 32
"""Peeling stops where a loop body has been copied more often than this."""
_UNBOUNDED = 2**62


def is_straight_line(loop: Loop) -> bool:
    """Whether a loop's iterations all become straight-line code."""
    return loop.kind in (ir.VECTORIZED, ir.UNROLLED) and ir.constant_int(loop.extent) is not None


@dataclass(frozen=True)
class _TileEdge:
    """A guard's effect: tiles are full while ``outer < full``, empty once ``outer >= empty``."""

    outer: Linear
    full: int
    empty: int


def peel(stmt: Stmt) -> Stmt | None:
    """Returns the statement with its partial tiles peeled off, or None if none of it can run."""
    return _TailPeeler().visit(stmt, 1)


class _TailPeeler:
    def __init__(self) -> None:
        self._ranges = Ranges()
        self._products = PartialProducts(self._ranges)

    def visit(self, stmt: Stmt, copies: int, peeled: tuple[object, ...] = ()) -> Stmt | None:
        """Peels the loops in a statement, outermost first.

        ``copies`` counts the copies of the statement that peeling has made so far. ``peeled`` holds
        the outer parts for which this loop has already been split.
        """
        if isinstance(stmt, tirx.IfThenElse):
            tests = [fold_condition(part, self._ranges) for part in ir.conjuncts(stmt.condition)]
            return folded_if(tests, *(self.visit(child, copies) for child in ir.children(stmt)))
        if not isinstance(stmt, tirx.For):
            return ir.map_children(stmt, lambda child: self.visit(child, copies))
        if ir.constant_int(stmt.extent) == 1:
            return self.visit(ir.substitute(stmt.body, {stmt.loop_var: stmt.min}), copies)
        if not ir.collect(stmt.body, tirx.IfThenElse):
            return stmt
        loops = ir.collect(stmt.body, tirx.For)
        for loop in (stmt, *reversed(loops)):
            self._ranges.enter(loop)
        inner = {loop.loop_var: loop for loop in loops}
        edges = [edge for edge in self._edges(stmt, inner) if edge.outer.terms not in peeled]
        if not edges or copies > _MAX_COPIES:
            return ir.map_children(stmt, lambda child: self.visit(child, copies))
        edge = min(edges, key=lambda edge: edge.full)
        pieces, count = self._split_at_edge(stmt, edge, inner)
        peeled = (*peeled, edge.outer.terms)
        return ir.sequence(self.visit(piece, copies * count, peeled) for piece in pieces)

    def _edges(self, loop: Loop, inner: dict[Var, Loop]) -> Iterator[_TileEdge]:
        """Yields the guards that depend on this loop, and on no inner loop that stays a loop."""
        for guarded in ir.collect(loop.body, tirx.IfThenElse):
            # A guard around a whole reduction, as for a masked tile, is too cheap to copy code for.
            if not all(map(is_straight_line, ir.collect(guarded, tirx.For))):
                continue
            for condition in ir.conjuncts(guarded.condition):
                form = (
                    self._ranges.inequality_form(condition)
                    if ir.uses(condition, {loop.loop_var})
                    else None
                )
                if form is None or isinstance(fold_condition(condition, self._ranges), bool):
                    continue
                moving, fixed = form.split(inner)
                if moving.is_affine and all(is_straight_line(inner[var]) for var in moving.terms):
                    low, high = self._ranges.bounds(moving + fixed.offset)
                    if not is_straight_line(loop) or list(fixed.terms) == [loop.loop_var]:
                        yield _TileEdge(Linear(fixed.terms), -high, -low)

    def _specialize(
        self, body: Stmt, edge: _TileEdge, inner: dict[Var, Loop], low: int, high: int
    ) -> Stmt | None:
        """Returns the body with its guards simplified for ``low <= edge.outer <= high``."""

        def simplify(condition: Expr) -> Expr | bool:
            form = self._ranges.inequality_form(condition)
            if form is None:
                return condition
            moving, fixed = form.split(inner)
            if fixed.terms != edge.outer.terms:
                return condition
            least, most = self._ranges.bounds(moving + fixed.offset)
            if most + high < 0 or least + low >= 0:
                return most + high < 0
            return less_than_zero(moving + fixed.offset + low) if low == high else condition

        def rule(stmt: Stmt) -> Stmt | None:
            if not isinstance(stmt, tirx.IfThenElse):
                return stmt
            return folded_if(list(map(simplify, ir.conjuncts(stmt.condition))), *ir.children(stmt))

        return ir.transform(body, rule)

    def _split_at_edge(
        self, loop: Loop, edge: _TileEdge, inner: dict[Var, Loop]
    ) -> tuple[list[Stmt], int]:
        """Returns the loops that replace one, and how many copies of its body they hold.

        The loop's range is split into the full tiles and the tail. A parallel loop, or one that the
        outer part does not grow with, stays one loop and picks a copy with an ``if``.
        """
        least, most = self._ranges.bounds(edge.outer)
        stride = math.gcd(*edge.outer.terms.values())
        # The values of the outer part at which a tile is cut short.
        cuts = range(
            -(-max(edge.full, least) // stride) * stride, min(edge.empty, most + 1), stride
        )

        body_for = partial(self._specialize, loop.body, edge, inner)

        def before(limit: int) -> Expr:
            return less_than_zero(edge.outer - limit)

        # The last full tile often ends well before the limit, which settles other guards too.
        last_full = (edge.full - 1) // stride * stride
        full = body_for(-_UNBOUNDED, last_full) if least < edge.full else None
        empty = body_for(edge.empty, _UNBOUNDED) if most >= edge.empty else None
        moving = edge.outer.split({loop.loop_var})[0]
        slope = moving.terms.get(loop.loop_var, 0) if len(moving.terms) == 1 else 0
        # A second loop would read the extent again, after the first may have changed the data.
        is_split = slope > 0 and loop.kind != ir.PARALLEL and not ir.collect(loop.extent, ir.Load)
        tail = empty
        if len(cuts) > _MAX_PARTIAL_TILES:
            tail = self._products.specialized(loop.body, edge.outer, edge.full)
        else:
            for at in reversed(cuts):
                is_last = at == cuts[-1] and empty is None and (is_split or most < edge.empty)
                tail = folded_if([is_last or before(at + 1)], body_for(at, at), tail)
        count = 1 + min(len(cuts), _MAX_PARTIAL_TILES)
        if not is_split:
            body = folded_if([least < edge.full and before(edge.full)], full, tail)
            return [] if body is None else [ir.replace(loop, body=body)], count
        middle, end = (
            first_reaching(loop, edge.outer, edge.full, self._ranges),
            loop.min + loop.extent,
        )
        if empty is None:
            end = first_reaching(loop, edge.outer, edge.empty, self._ranges)
        parts = [subloop(loop, loop.min, middle, full), subloop(loop, middle, end, tail)]
        return [part for part in parts if part is not None], count


def first_reaching(loop: Loop, form: Linear, limit: int, ranges: Ranges) -> Expr:
    """Returns the first iteration in which a growing form is ``>= limit``, clamped to the loop."""
    slope, rest = form.terms[loop.loop_var], form.split({loop.loop_var})[1]
    iteration = ranges.divide(rest * -1 + limit + slope - 1, slope)[0]
    bounded = tirx.max(loop.min, tirx.min(iteration.expr(), loop.min + loop.extent))
    return ir.cast(bounded, ir.dtype_of(loop.loop_var))


def subloop(loop: Loop, start: Expr, stop: Expr, body: Stmt | None) -> Loop | None:
    """Returns the loop over ``[start, stop)`` with another body, or None if it does nothing."""
    first, last = ir.constant_int(start), ir.constant_int(stop)
    if body is None:
        return None
    if first is None or last is None:
        return ir.replace(loop, min=start, extent=stop - start, body=body)
    if first >= last:
        return None
    var = tirx.Var(loop.loop_var.name, ir.dtype_of(loop.loop_var))
    return ir.loop(var, last - first, ir.substitute(body, {loop.loop_var: var + first}), loop.kind)
