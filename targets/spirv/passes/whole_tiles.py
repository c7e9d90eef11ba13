"""Giving the tiles that no edge cuts a copy of the code with no guards.

Before::

    for k in unroll(16):
        if k_0 * 16 + k < 503: ...

After, where the test is the same for all the threads of a workgroup::

    if k_0 * 16 + 15 < 503:
        for k in unroll(16): ...
    else:
        for k in range(16):
            if k_0 * 16 + k < 503: ...
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges, less_than_zero
from tilewright.programs.ir import Buffer, Expr, Stmt, Var
from tilewright.programs.lowering.block_lowering import folded_if

from ...passes.tails import is_straight_line
from ..shader import is_barrier, is_guard, is_matrix_loop
from .unrolled_code import operations_on_data

_MIN_TESTS = 4
_MAX_OPERATIONS = 16
"""A statement with more arithmetic than this hardly notices its guard."""
_MAX_TILE = 4096


@dataclass(frozen=True)
class WholeTiles:
    ranges: Ranges
    thread_ids: Collection[Var]
    spaces: Mapping[Buffer, str]

    def _worst_case(self, test: Expr, inner: Collection[Var]) -> Linear | None:
        """Return a form that is negative if a test holds throughout the tile, and may be so."""
        if (form := self.ranges.inequality_form(test)) is None:
            return None
        moving, fixed = form.split({*inner, *self.thread_ids})
        low, high = self.ranges.bounds(moving)
        is_useful = fixed.terms and self.ranges.bounds(fixed + high)[0] < 0
        return fixed + high if is_useful and high - low <= _MAX_TILE else None

    def _rolled(self, stmt: Stmt) -> Stmt:
        """The edge runs seldom, so its outer loops stay loops if no register depends on them."""
        if not isinstance(stmt, tirx.For) or not ir.collect(stmt.body, tirx.For):
            return stmt
        private = [
            x.indices for x in ir.accesses(stmt) if self.spaces[ir.buffer_of(x)] == "private"
        ]
        if ir.uses(private, {stmt.loop_var}):
            return stmt
        return ir.replace(stmt, kind=ir.SERIAL, body=self._rolled(stmt.body))

    def _tests(self, stmt: Stmt) -> dict[int, tuple[Expr, Linear]]:
        """Return the tests that are worth removing, each with its worst case, by address."""
        found, count = {}, 0
        for path in ir.walk(stmt):
            if is_guard(guard := path[-1]) and not ir.collect(guard, ir.Call):
                loops, stores = ir.loops_on(path), ir.collect(guard, tirx.BufferStore)
                is_light = all(operations_on_data(store) <= _MAX_OPERATIONS for store in stores)
                for test in ir.conjuncts(guard.condition) if is_light else ():
                    if worst := self._worst_case(test, {loop.loop_var for loop in loops}):
                        found[hash(test)] = test, worst
                        count += ir.trip_count(filter(is_straight_line, loops))
        return found if count >= _MIN_TESTS else {}

    def rewrite(self, stmt: Stmt) -> Stmt:
        if is_matrix_loop(stmt):
            return stmt
        is_whole = isinstance(stmt, tirx.For) and not any(
            is_barrier(x) or is_matrix_loop(x) for *_, x in ir.walk(stmt)
        )
        if not is_whole or not (tests := self._tests(stmt)):
            return ir.map_children(stmt, self.rewrite)

        def without_tests(inner: Stmt) -> Stmt | None:
            if not is_guard(inner):
                return inner
            kept = [x for x in ir.conjuncts(inner.condition) if hash(x) not in tests]
            return folded_if(kept, inner.then_case)

        worst: dict[frozenset[object], Linear] = {}
        for _, form in sorted(tests.values(), key=lambda pair: pair[1].offset):
            worst[frozenset(form.terms.items())] = form
        inside = ir.map_children(ir.transform(stmt, without_tests), self.rewrite)
        is_inside = ir.all_of(map(less_than_zero, worst.values()))
        return tirx.IfThenElse(is_inside, inside, self._rolled(stmt))
