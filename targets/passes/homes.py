"""Finds each temporary's home: the loops around all its uses that carry none of its values.

A temporary may be allocated inside its home, with the size of what one iteration touches. In most
schedules, no two iterations touch the same element, which the indices show at a glance::

    for f in range(64):
        for j in range(16): S[f // 8, f % 8 * 16 + j] = ...
        for j in range(16): ... = S[f // 8, f % 8 * 16 + j]

Only where they do not is the exact dataflow asked, which takes ten times as long.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.algebra.local_buffers import is_noted_as_local
from tilewright.programs.analysis.dataflow import Dataflow
from tilewright.programs.analysis.linear import Linear, Ranges
from tilewright.programs.analysis.reaching_writes import shared_depth
from tilewright.programs.ir import Buffer, Expr, Func, Loop, Stmt, Var

from .reduction_nests import is_injective


class _Digit(NamedTuple):
    """The expression ``var % end // start``. An ``end`` of 0 stands for no modulo."""

    var: Var
    start: int
    end: int


def _as_digit(expr: Expr) -> _Digit | None:
    if type(expr) is tirx.Var:
        return _Digit(expr, 1, 0)
    if type(expr) not in (tirx.FloorDiv, tirx.FloorMod) or (ir.constant_int(expr.b) or 0) <= 0:
        return None
    if (inner := _as_digit(expr.a)) is None or inner.end % (cut := inner.start * int(expr.b)):
        return None
    return inner._replace(start=cut) if type(expr) is tirx.FloorDiv else inner._replace(end=cut)


def _determine(digits: Sequence[_Digit], loop: Loop, ranges: Ranges) -> bool:
    """Whether the values of the digits leave only one iteration of a loop that starts at zero."""
    known = 1  # The loop's variable is known modulo this.
    for digit in sorted(digits, key=lambda digit: digit.start):
        if digit.var.same_as(loop.loop_var) and digit.start == known:
            if not digit.end:
                return True
            known = digit.end
    return ranges.bounds(Linear({loop.loop_var: 1}))[1] < known


def _shared_loops(stmt: Stmt, buffer: Buffer) -> tuple[list[Loop], Stmt]:
    """Returns the loops around all the uses of a buffer, and the statement that they enclose."""
    loops = []
    while type(stmt) in (tirx.For, tirx.IfThenElse, tirx.SeqStmt):
        users = [child for child in ir.children(stmt) if ir.uses(child, [buffer])]
        own = [getattr(stmt, field, None) for field in ("extent", "condition")]
        if len(users) != 1 or ir.uses(own, [buffer]):
            break
        loops += [stmt] if type(stmt) is tirx.For else []
        stmt = users[0]
    return loops, stmt


def _guarded_indices(
    stmt: Stmt, buffer: Buffer, ranges: Ranges, guards: tuple[Linear, ...] = ()
) -> Iterator[tuple[list[Expr], tuple[Linear, ...]]]:
    """Yields the indices of each access, with forms that are negative wherever it runs."""
    own: ir.Tree = stmt
    if type(stmt) in (tirx.For, tirx.IfThenElse, tirx.SeqStmt):
        own = [getattr(stmt, field, None) for field in ("min", "extent", "condition")]
        for number, child in enumerate(ir.children(stmt)):
            if ir.uses(child, [buffer]):
                is_guarded = type(stmt) is tirx.IfThenElse and number == 0
                tests = map(
                    ranges.inequality_form, ir.conjuncts(stmt.condition) if is_guarded else ()
                )
                yield from _guarded_indices(child, buffer, ranges, (*guards, *filter(None, tests)))
    yield from ((ir.listed(access.indices), guards) for access in ir.accesses(own, buffer))


def _reach(form: Linear, inner: Sequence[Var], guards: Sequence[Linear], ranges: Ranges) -> int:
    """Returns an upper bound of a form over the ``inner`` loops. A ragged split has a guard."""
    moving = form.split(inner)[0]
    limits = (-guard.offset - 1 for guard in guards if guard.terms == moving.terms)
    return min([ranges.bounds(moving)[1], *limits]) + form.offset


def _are_apart(loops: Sequence[Loop], body: Stmt, buffer: Buffer, ranges: Ranges) -> bool:
    """Whether the element that is accessed determines the iteration of every loop."""
    inner = [loop.loop_var for loop in ir.collect(body, tirx.For)]
    touched = list(_guarded_indices(body, buffer, ranges))
    digits: list[_Digit] = []
    for indices in zip(*(indices for indices, _ in touched), strict=True):
        if (window := ranges.window(indices, inner)) is None:
            continue
        (start, size), forms = window, list(map(ranges.linear, indices))
        if all(form.split(inner)[1].terms == start.terms for form in forms):
            pairs = zip(forms, touched, strict=True)
            end = max(_reach(form, inner, guards, ranges) for form, (_, guards) in pairs)
            size = min(size, max(end - start.offset + 1, 1))
        spans = {term: ranges.bounds(Linear({term: 1})) for term in start.terms}
        strides = [(abs(start.terms[t]), high - low + 1) for t, (low, high) in spans.items()]
        if is_injective([(1, size), *strides]):
            digits += filter(None, (_as_digit(Linear({term: 1}).expr()) for term in start.terms))
    return all(_determine(digits, loop, ranges) for loop in loops)


class Homes:
    """The homes of a function's temporaries."""

    def __init__(self, func: Func) -> None:
        self._func = func

    @cached_property
    def _dataflow(self) -> Dataflow:
        return Dataflow(self._func)

    def exact(self, buffer: Buffer) -> Sequence[Loop]:
        """Returns a temporary's home, outermost first, from the function's dataflow."""
        if is_noted_as_local(self._func, buffer):
            return self._dataflow.users(buffer)[0].loops[
                : shared_depth(self._dataflow.uses(buffer))
            ]
        return self._dataflow.allocation_loops(buffer)

    def find(self, buffer: Buffer, lowered: Stmt, ranges: Ranges) -> Sequence[Loop]:
        """Like ``exact``, but first tries the indices in the function's body without blocks."""
        loops, body = _shared_loops(lowered, buffer)
        is_plain = not loops or _are_apart(loops, body, buffer, ranges)
        return loops if is_plain else self.exact(buffer)
