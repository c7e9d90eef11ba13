"""Peeling the ragged ends of tiles, so that whole tiles run with no guard.

A guard has the form ``outer + inner < limit``, where the inner part runs over unrolled and
vectorized loops. The outer part moves in whole tiles, so a tile is whole, or cut at one of a few
known places, or empty. Each case gets its own copy of the code, with constant bounds.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges, is_negative
from tilewright.programs.ir import Expr, Loop, Stmt, Var
from tilewright.programs.lowering.block_lowering import branch, decide

_MOST_CUTS = 2
_MOST_COPIES = 32
_FOREVER = 2**62


def is_static(loop: Loop) -> bool:
    """Whether a loop's iterations all become straight-line code."""
    return loop.kind in (ir.VECTORIZED, ir.UNROLLED) and ir.constant_int(loop.extent) is not None


@dataclass(frozen=True)
class _Edge:
    """Tiles are whole while ``outer < whole``, and empty from ``outer >= empty`` on."""

    outer: Linear
    whole: int
    empty: int


def peel(stmt: Stmt) -> Stmt | None:
    return _Peeler().visit(stmt, 1)


class _Peeler:
    def __init__(self) -> None:
        self._ranges = Ranges()

    def visit(self, stmt: Stmt, copies: int, done: tuple[Any, ...] = ()) -> Stmt | None:
        if isinstance(stmt, tirx.IfThenElse):
            tests = [decide(part, self._ranges) for part in ir.conjuncts(stmt.condition)]
            return branch(tests, *(self.visit(child, copies) for child in ir.children(stmt)))
        if not isinstance(stmt, tirx.For):
            return ir.map_children(stmt, lambda child: self.visit(child, copies))
        if ir.constant_int(stmt.extent) == 1:
            return self.visit(ir.substitute(stmt.body, {stmt.loop_var: stmt.min}), copies)
        if not ir.collect(stmt.body, tirx.IfThenElse):
            return stmt
        inner = self._enter(stmt)
        edges = [edge for edge in self._edges(stmt, inner) if edge.outer.terms not in done]
        if not edges or copies > _MOST_COPIES:
            return ir.map_children(stmt, lambda child: self.visit(child, copies))
        edge = min(edges, key=lambda edge: edge.whole)
        pieces, count = self._cut(stmt, edge, inner)
        done = (*done, edge.outer.terms)
        return ir.sequence(self.visit(piece, copies * count, done) for piece in pieces)

    def _enter(self, loop: Loop) -> dict[Var, Loop]:
        inner = ir.collect(loop.body, tirx.For)
        for each in (loop, *reversed(inner)):
            self._ranges.enter(each)
        return {each.loop_var: each for each in inner}

    def _edges(self, loop: Loop, inner: dict[Var, Loop]) -> Iterator[_Edge]:
        """The guards that this loop is the last to move, apart from static loops."""
        for guarded in ir.collect(loop.body, tirx.IfThenElse):
            for condition in ir.conjuncts(guarded.condition):
                form = (
                    self._ranges.below_zero(condition)
                    if ir.uses(condition, {loop.loop_var})
                    else None
                )
                if form is None or isinstance(decide(condition, self._ranges), bool):
                    continue
                moving, fixed = form.split(inner)
                if moving.is_affine and all(is_static(inner[var]) for var in moving.terms):
                    low, high = self._ranges.bounds(moving + fixed.offset)
                    if not is_static(loop) or list(fixed.terms) == [loop.loop_var]:
                        yield _Edge(Linear(fixed.terms), -high, -low)

    def _given(
        self, body: Stmt, edge: _Edge, inner: dict[Var, Loop], low: int, high: int
    ) -> Stmt | None:
        """The body for when the outer part lies between two values, both inclusive."""

        def settle(condition: Expr) -> Expr | bool:
            form = self._ranges.below_zero(condition)
            if form is None:
                return condition
            moving, fixed = form.split(inner)
            if fixed.terms != edge.outer.terms:
                return condition
            least, most = self._ranges.bounds(moving + fixed.offset)
            if most + high < 0 or least + low >= 0:
                return most + high < 0
            return is_negative(moving + fixed.offset + low) if low == high else condition

        def rule(stmt: Stmt) -> Stmt | None:
            if not isinstance(stmt, tirx.IfThenElse):
                return stmt
            return branch(list(map(settle, ir.conjuncts(stmt.condition))), *ir.children(stmt))

        return ir.transform(body, rule)

    def _cut(self, loop: Loop, edge: _Edge, inner: dict[Var, Loop]) -> tuple[list[Stmt], int]:
        """Loops that replace one, and how many copies of its body they hold."""
        least, most = self._ranges.bounds(edge.outer)
        step = math.gcd(*edge.outer.terms.values())
        cuts = range(-(-max(edge.whole, least) // step) * step, min(edge.empty, most + 1), step)

        def given(low: int, high: int) -> Stmt | None:
            return self._given(loop.body, edge, inner, low, high)

        def before(limit: int) -> Expr:
            return is_negative(edge.outer - limit)

        whole = given(-_FOREVER, edge.whole - 1) if least < edge.whole else None
        empty = given(edge.empty, _FOREVER) if most >= edge.empty else None
        moving, rest = edge.outer.split({loop.loop_var})
        slope = moving.terms.get(loop.loop_var, 0) if len(moving.terms) == 1 else 0
        is_cut_in_two = slope > 0 and loop.kind != ir.PARALLEL
        ragged = empty
        if len(cuts) > _MOST_CUTS:
            ragged = loop.body
        else:
            for cut in reversed(cuts):
                is_last = cut == cuts[-1] and empty is None and (is_cut_in_two or most < edge.empty)
                ragged = branch([is_last or before(cut + 1)], given(cut, cut), ragged)
        count = 1 + min(len(cuts), _MOST_CUTS)
        if not is_cut_in_two:
            body = branch([least < edge.whole and before(edge.whole)], whole, ragged)
            return [] if body is None else [ir.replace(loop, body=body)], count
        start, stop = loop.min, loop.min + loop.extent

        def first_reaching(limit: int) -> Expr:
            at = self._ranges.divide(rest * -1 + limit + slope - 1, slope)[0]
            bounded = tirx.max(start, tirx.min(at.expr(), stop))
            return ir.cast(bounded, ir.dtype_of(loop.loop_var))

        middle = first_reaching(edge.whole)
        end = stop if empty is not None else first_reaching(edge.empty)
        parts = [_part(loop, start, middle, whole), _part(loop, middle, end, ragged)]
        return [part for part in parts if part is not None], count


def _part(loop: Loop, start: Expr, stop: Expr, body: Stmt | None) -> Loop | None:
    first, last = ir.constant_int(start), ir.constant_int(stop)
    if body is None:
        return None
    if first is None or last is None:
        return ir.replace(loop, min=start, extent=stop - start, body=body)
    if first >= last:
        return None
    var = tirx.Var(loop.loop_var.name, ir.dtype_of(loop.loop_var))
    return ir.loop(var, last - first, ir.substitute(body, {loop.loop_var: var + first}), loop.kind)
