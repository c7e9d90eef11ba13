"""Gives the hot loop of a partial tile a copy for each number of rows that a symbolic size leaves.

Before, where ``4 * i + 3 < n`` is known to fail::

    for k in range(K):
        for r in unrolled(4):
            if 4 * i + r < n: held[r] += A[4 * i + r, k] * B[k]

After::

    if 4 * i + 2 < n:
        for k in range(K):
            for r in unrolled(3): held[r] += A[4 * i + r, k] * B[k]
    elif 4 * i + 1 < n: ...

The tests would halve a product's speed. The code around the loop is not copied, and keeps its
guards. Where the edge cuts vectors, each copy has only those with some lanes, and masks them.
"""

from collections.abc import Collection
from functools import partial

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges, less_than_zero
from tilewright.programs.ir import Expr, Loop, Stmt, Var
from tilewright.programs.lowering.block_lowering import folded_if

_MAX_COPIES = 14


def _multiplies_loads(stmt: Stmt) -> bool:
    products = ir.collect(stmt, tirx.Mul)
    return any(all(ir.collect(side, ir.Load) for side in ir.operands(x)) for x in products)


class PartialProducts:
    """Copies each hot loop for one edge at most, so a tile's corner keeps the other's guards."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges, self._copies = ranges, set[Var]()

    def specialized(self, stmt: Stmt, outer: Linear, least: int) -> Stmt:
        """Rewrites a partial tile, whose guards test ``outer``. That is ``least`` or more here."""
        if type(stmt) is tirx.For and stmt.loop_var in self._copies:
            return stmt
        is_serial = type(stmt) is tirx.For and stmt.kind == ir.SERIAL
        if is_serial and (copies := self._copies_of(stmt, outer, least)) is not None:
            return copies
        return ir.map_children(stmt, partial(self.specialized, outer=outer, least=least))

    def _copies_of(self, top: Loop, outer: Linear, least: int) -> Stmt | None:
        loops, guard = {}, top
        while type(guard) is tirx.For:
            loops[guard.loop_var], guard = guard, guard.body
        if type(guard) is not tirx.IfThenElse or guard.else_case is not None:
            return None
        stores = ir.collect(guard, tirx.BufferStore)
        if ir.uses([store.indices for store in stores], {top.loop_var}):
            return None
        tests = ir.conjuncts(guard.condition)
        for test in tests if _multiplies_loads(guard) else ():
            if (form := self._ranges.inequality_form(test)) is None:
                continue
            moving, fixed = form.split(loops)
            if fixed.terms == outer.terms and moving.terms and moving.is_affine:
                others = [other for other in tests if other is not test]
                # Another stage's edge may have made this tail, and then this tile may be whole.
                is_partial = least + fixed.offset + self._ranges.bounds(moving)[1] >= 0
                return (
                    self._by_count(top, guard, others, moving, fixed, loops) if is_partial else None
                )
        return None

    def _by_count(
        self,
        top: Loop,
        guard: Stmt,
        others: Collection[Expr],
        moving: Linear,
        fixed: Linear,
        loops: dict[Var, Loop],
    ) -> Stmt | None:
        var, stride = max(moving.terms.items(), key=lambda term: term[1])
        extent, is_row = ir.constant_int(loops[var].extent) or 0, moving.terms == {var: 1}
        is_cut = loops[var].kind == ir.UNROLLED and min(moving.terms.values()) > 0
        if not is_cut or not 1 < extent <= _MAX_COPIES:
            return None
        result = None
        for count in range(1, extent + (not is_row)):

            def rule(stmt: Stmt, count: int = count) -> Stmt:
                if type(stmt) is tirx.For and stmt.loop_var.same_as(var):
                    return ir.replace(stmt, extent=ir.cast(count, ir.dtype_of(var)))
                is_settled = is_row and stmt.same_as(guard)
                return ir.guarded(others, guard.then_case) if is_settled else stmt

            copy = ir.with_fresh_variables(ir.transform(top, rule))
            self._copies.add(copy.loop_var)
            result = folded_if([less_than_zero(fixed + (count - 1) * stride)], copy, result)
        return result
