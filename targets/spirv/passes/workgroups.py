"""Lowering loops bound to threads into the one program that every invocation of a workgroup runs.

Before::

    for t in thread_binding(32, "threadIdx.x"): S[t] = X[t]
    for t in thread_binding(16, "threadIdx.x"): Y[t] = S[2 * t] + S[2 * t + 1]

After::

    S[thread_x] = X[thread_x]
    barrier()
    if thread_x < 16: Y[thread_x] = S[2 * thread_x] + S[2 * thread_x + 1]

Code outside the thread loops of an axis runs on that axis's first thread. Barriers are placed
between accesses that conflict.

A *cooperative* buffer is a shared buffer that is computed inside thread loops, with the same
contents for every thread. The threads fill one copy of it together, so the statement that writes it
may bind an axis again that the loops around it have already bound.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt, Var

from ..shader import SUBGROUP_ID, Axes, barrier, is_matrix_loop, written_buffers

_Accesses: TypeAlias = set[tuple[Buffer, bool]]
"""Buffers that are accessed, each with whether the access is a write."""


def is_group_loop(loop: Loop) -> bool:
    return ir.thread_axis(loop).startswith("blockIdx")


def has_group_loops(stmt: Stmt) -> bool:
    return any(map(is_group_loop, ir.collect(stmt, tirx.For)))


def is_thread_loop(stmt: Stmt) -> bool:
    return isinstance(stmt, tirx.For) and ir.thread_axis(stmt).startswith("threadIdx")


def as_serial(loop: Loop) -> Loop:
    return ir.replace(loop, kind=ir.SERIAL, thread_binding=None)


def branches_of(stmt: Stmt) -> Iterator[tuple[Stmt, Expr]]:
    """Return the one or two branches of an ``if``, each with the condition under which it runs."""
    return zip(ir.children(stmt), (stmt.condition, tirx.Not(stmt.condition)), strict=False)


def diverges(stmt: Stmt, threads: Collection[Var]) -> bool:
    """Return whether threads may take different paths through a statement's own control flow.

    No barrier can be placed inside such a statement.
    """
    if isinstance(stmt, tirx.For):
        return ir.uses(stmt.extent, threads) or bool(ir.collect(stmt.extent, ir.Load))
    if isinstance(stmt, tirx.IfThenElse):
        return bool(ir.collect(stmt.condition, ir.Load))
    return isinstance(stmt, tirx.While)


def legalize_threads(
    stmt: Stmt, cooperative: set[Buffer], outer: Sequence[Loop] = (), is_divergent: bool = False
) -> Stmt:
    """Make serial each parallel or bound loop that cannot have threads of its own.

    A ``threadIdx`` loop keeps its threads if its extent is constant, no loop around it has bound
    the same axis, and the control flow around it does not diverge.
    """
    if outer and cooperative and written_buffers(stmt) <= cooperative:
        outer, cooperative = (), set()
    is_divergent = is_divergent or diverges(stmt, {loop.loop_var for loop in outer})
    if isinstance(stmt, tirx.For) and stmt.kind in (ir.THREAD_BINDING, ir.PARALLEL):
        is_free = ir.thread_axis(stmt) not in map(ir.thread_axis, outer)
        if is_thread_loop(stmt) and is_free and ir.constant_int(stmt.extent) and not is_divergent:
            outer = (*outer, stmt)
        else:
            stmt = as_serial(stmt)
    return ir.map_children(stmt, lambda c: legalize_threads(c, cooperative, outer, is_divergent))


@dataclass
class ThreadLowering:
    """Replaces the thread loops of one dispatch by thread ids, and inserts its barriers."""

    threads: Axes
    spaces: Mapping[Buffer, str]
    cooperative: set[Buffer]
    double_buffered: Mapping[Buffer, Var | None]
    """For each buffer, the variable of the loop that alternates between its two copies, if any."""
    status: Buffer
    """The status of the bounds checks, whose atomic accesses need no barrier."""
    _pending: _Accesses = field(default_factory=set)
    """The accesses that no barrier has ordered yet."""

    def _shared_accesses(self, stmt: Stmt) -> _Accesses:
        found = {(ir.buffer_of(a), isinstance(a, tirx.BufferStore)) for a in ir.accesses(stmt)}
        found -= {(self.status, False), (self.status, True)}
        return {(b, is_write) for b, is_write in found if self.spaces[b] != "private"}

    def _barrier_before(self, accesses: _Accesses) -> Stmt | None:
        """Return a barrier if any of the accesses conflicts with a pending one."""
        hazards = {
            buffer
            for buffer, is_write in accesses
            if (buffer, True) in self._pending or (is_write and (buffer, False) in self._pending)
        }
        if not hazards:
            return None
        # Every barrier orders workgroup memory, but storage memory only where it has a hazard.
        # Otherwise the accesses to storage stay pending, for a later barrier.
        orders_storage = any(self.spaces[buffer] == "storage" for buffer in hazards)
        in_storage = {access for access in self._pending if self.spaces[access[0]] == "storage"}
        self._pending = set() if orders_storage else in_storage
        return barrier(orders_storage)

    def _leaf(self, stmt: Stmt, guards: Sequence[Expr]) -> Stmt:
        """Guard a statement that needs no barrier inside, and put one before it if necessary."""
        accesses = self._shared_accesses(stmt)
        wait = self._barrier_before(accesses)
        self._pending |= accesses
        return ir.sequence([wait, ir.guarded(guards, stmt)])

    def lower(
        self, stmt: Stmt, bound: frozenset[str] = frozenset(), guards: tuple[Expr, ...] = ()
    ) -> Stmt:
        """Return the code that one invocation runs for a statement.

        ``bound`` has the axes of the thread loops around the statement, and ``guards`` the
        conditions around it. Every thread must reach every barrier, so the conditions are pushed
        down to the statements between the barriers.
        """
        written, loops = written_buffers(stmt), ir.collect(stmt, tirx.For)
        if bound and written and written <= self.cooperative:
            # All threads help to fill it, even those that a guard on their ids would leave out.
            ids = {var for var, _ in self.threads.values()}
            cooperative, self.cooperative = self.cooperative, set()
            fill = self.lower(stmt, frozenset(), tuple(g for g in guards if not ir.uses(g, ids)))
            self.cooperative = cooperative
            return fill
        if is_matrix_loop(stmt) and not bound:
            return self._leaf(stmt, (*guards, SUBGROUP_ID == 0))
        if is_thread_loop(stmt) and is_matrix_loop(stmt.body) and not bound:
            # Each iteration takes a subgroup. A row of the workgroup holds at least one.
            nest = ir.substitute(stmt.body, {stmt.loop_var: SUBGROUP_ID})
            return self._leaf(nest, (*guards, int(stmt.extent) > SUBGROUP_ID))
        needs_threads = any(is_thread_loop(o) or (is_matrix_loop(o) and not bound) for o in loops)
        if not needs_threads and not (bound and written & self.cooperative):
            unbound = [
                var for axis, (var, n) in self.threads.items() if axis not in bound and n > 1
            ]
            return self._leaf(stmt, (*guards, *(var == 0 for var in unbound)))
        if is_thread_loop(stmt):
            axis = ir.thread_axis(stmt)[-1]
            var, size = self.threads[axis]
            in_range = [var < int(stmt.extent)] if int(stmt.extent) < size else []
            body = ir.substitute(stmt.body, {stmt.loop_var: var})
            return self.lower(body, bound | {axis}, (*guards, *in_range))
        if isinstance(stmt, tirx.For):
            before = set(self._pending)
            body = self.lower(stmt.body, bound, guards)
            # The next iteration repeats the accesses, though on the other copy of a double buffer.
            repeated = {
                (buffer, is_write)
                for buffer, is_write in self._shared_accesses(stmt)
                if not stmt.loop_var.same_as(self.double_buffered.get(buffer))
            }
            body = ir.sequence([body, self._barrier_before(repeated)])
            self._pending |= before  # The loop may have no iterations.
            return ir.replace(stmt, body=body)
        if isinstance(stmt, tirx.IfThenElse):
            return ir.sequence(
                [self.lower(case, bound, (*guards, test)) for case, test in branches_of(stmt)]
            )
        return ir.sequence([self.lower(part, bound, guards) for part in stmt.seq])
