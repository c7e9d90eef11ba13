"""From loops bound to threads to the one program that all of a workgroup's invocations run.

Code outside the thread loops of an axis runs on that axis's first thread. A thread loop inside
another of the same axis is *cooperative* if it fills a shared buffer that is the same for all
threads: they then fill one copy together. Barriers follow from the accesses.
"""

from collections.abc import Collection, Mapping, Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt, Var

from ..shader import MATRIX, SUBGROUP_ID, barrier


def is_group_loop(loop: Loop) -> bool:
    return ir.thread_axis(loop).startswith("blockIdx")


def is_thread_loop(stmt: Stmt) -> bool:
    return isinstance(stmt, tirx.For) and ir.thread_axis(stmt).startswith("threadIdx")


def written_in(stmt: Stmt) -> set[Buffer]:
    return {store.buffer for store in ir.collect(stmt, tirx.BufferStore)}


def serial(loop: Loop) -> Loop:
    return ir.replace(loop, kind=ir.SERIAL, thread_binding=None)


def diverges(stmt: Stmt, threads: Collection[Var]) -> bool:
    """Whether a statement's own control flow rules out a barrier inside it."""
    if isinstance(stmt, tirx.For):
        return ir.uses(stmt.extent, threads) or bool(ir.collect(stmt.extent, ir.Load))
    if isinstance(stmt, tirx.IfThenElse):
        return bool(ir.collect(stmt.condition, ir.Load))
    return isinstance(stmt, tirx.While)


def settle_threads(
    stmt: Stmt, uniform: set[Buffer], outer: Sequence[Loop] = (), is_divergent: bool = False
) -> Stmt:
    """Run in order each bound loop that cannot have threads of its own."""
    if outer and uniform and written_in(stmt) <= uniform:
        outer, uniform = (), set()
    is_divergent = is_divergent or diverges(stmt, {loop.loop_var for loop in outer})
    if isinstance(stmt, tirx.For) and stmt.kind in (ir.THREAD_BINDING, ir.PARALLEL):
        is_free = ir.thread_axis(stmt) not in map(ir.thread_axis, outer)
        if is_thread_loop(stmt) and is_free and ir.constant_int(stmt.extent) and not is_divergent:
            outer = (*outer, stmt)
        else:
            stmt = serial(stmt)
    return ir.map_children(stmt, lambda child: settle_threads(child, uniform, outer, is_divergent))


class _Spreader:
    def __init__(
        self,
        threads: Mapping[str, tuple[Var, int]],
        spaces: Mapping[Buffer, str],
        uniform: set[Buffer],
        doubled: Mapping[Buffer, Var],
    ) -> None:
        self._threads, self._spaces, self._uniform, self._doubled = (
            threads,
            spaces,
            uniform,
            doubled,
        )
        self._pending: set[tuple[Buffer, bool]] = set()
        """The buffers touched since the last barrier, each with whether it was a write."""

    def _touched(self, stmt: Stmt) -> set[tuple[Buffer, bool]]:
        found = {(ir.buffer_of(a), isinstance(a, tirx.BufferStore)) for a in ir.accesses(stmt)}
        return {touch for touch in found if self._spaces[touch[0]] != "private"}

    def _barrier_before(self, touched: set[tuple[Buffer, bool]]) -> Stmt | None:
        pending = self._pending
        if not any(
            (b, True) in pending or (writes and (b, False) in pending) for b, writes in touched
        ):
            return None
        # Storage that is touched on both sides of a barrier must be ordered by it, or by the next.
        in_storage = {b for b, _ in pending if self._spaces[b] == "storage"}
        orders_storage = any(
            b in in_storage and (writes or (b, True) in pending) for b, writes in touched
        )
        self._pending = {
            touch for touch in pending if touch[0] in in_storage and not orders_storage
        }
        return barrier(orders_storage)

    def _leaf(self, stmt: Stmt, guards: Sequence[Expr]) -> Stmt:
        touched = self._touched(stmt)
        wait = self._barrier_before(touched)
        self._pending |= touched
        return ir.sequence([wait, ir.guarded(guards, stmt)])

    def visit(self, stmt: Stmt, bound: frozenset[str], guards: tuple[Expr, ...]) -> Stmt:
        written, loops = written_in(stmt), ir.collect(stmt, tirx.For)
        if bound and written and written <= self._uniform:
            ids = {var for var, _ in self._threads.values()}
            uniform, self._uniform = self._uniform, set()
            together = self.visit(
                stmt, frozenset(), tuple(g for g in guards if not ir.uses(g, ids))
            )
            self._uniform = uniform
            return together
        if isinstance(stmt, tirx.For) and MATRIX in stmt.annotations and not bound:
            return self._leaf(stmt, (*guards, SUBGROUP_ID == 0))
        has_regions = any(
            is_thread_loop(o) or (MATRIX in o.annotations and not bound) for o in loops
        )
        if not has_regions and not (bound and written & self._uniform):
            idle = [
                var == 0
                for axis, (var, size) in self._threads.items()
                if axis not in bound and size > 1
            ]
            return self._leaf(stmt, (*guards, *idle))
        if is_thread_loop(stmt):
            axis = ir.thread_axis(stmt)[-1]
            var, size = self._threads[axis]
            inside = [var < int(stmt.extent)] * (int(stmt.extent) < size)
            return self.visit(
                ir.substitute(stmt.body, {stmt.loop_var: var}), bound | {axis}, (*guards, *inside)
            )
        if isinstance(stmt, tirx.For):
            before = set(self._pending)
            body = self.visit(stmt.body, bound, guards)
            again = {
                t for t in self._touched(stmt) if not stmt.loop_var.same_as(self._doubled.get(t[0]))
            }
            body = ir.sequence([body, self._barrier_before(again)])
            self._pending |= before
            return ir.replace(stmt, body=body)
        if isinstance(stmt, tirx.IfThenElse):
            sides = zip(ir.children(stmt), (stmt.condition, tirx.Not(stmt.condition)), strict=False)
            return ir.sequence([self.visit(side, bound, (*guards, test)) for side, test in sides])
        return ir.sequence([self.visit(part, bound, guards) for part in stmt.seq])


def spread(
    body: Stmt,
    threads: Mapping[str, tuple[Var, int]],
    spaces: Mapping[Buffer, str],
    uniform: set[Buffer],
    doubled: Mapping[Buffer, Var],
) -> Stmt:
    """The code of one invocation. Conditions sink below the barriers, which all must reach."""
    return _Spreader(threads, spaces, uniform, doubled).visit(body, frozenset(), ())
