"""Carrying values in registers from one iteration of a loop with barriers to the next.

A loop annotated with ``prefetch`` issues the next iteration's loads from storage before this one's
arithmetic, which then hides their latency.

Before::

    for k in range(K):
        S[t] = X[k, t]
        barrier(); compute(S); barrier()

After::

    R = X[0, t]
    for k in range(K):
        S[t] = R
        barrier(); R = X[min(k + 1, K - 1), t]; compute(S); barrier()

Likewise, the sums of cooperative matrices are loaded before a loop and stored after it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, reads_data
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt

from ...passes.tails import is_straight_line
from ..shader import (
    COOPERATIVE_MATRIX,
    MATRIX_PHASES,
    barrier,
    is_barrier,
    is_guard,
    is_matrix_loop,
    written_buffers,
)

PREFETCH = "prefetch"
"""The annotation of a loop whose shared caches are loaded one iteration ahead."""
_MAX_PREFETCHED = 128


def _is_inline(loop: Loop) -> bool:
    return is_straight_line(loop) or ir.constant_int(loop.extent) == 1


@dataclass
class Pipeliner:
    """Rewrites the loops of one shader, after its barriers have been placed."""

    spaces: dict[Buffer, str]
    speculative: set[Buffer]
    """It adds the new registers to both."""
    written: set[Buffer]

    def rewrite(self, stmt: Stmt) -> Stmt:
        if is_matrix_loop(stmt):
            return stmt
        stmt = ir.map_children(stmt, self.rewrite)
        if not isinstance(stmt, tirx.For) or is_straight_line(stmt):
            return stmt
        first_loads, stmt = self._prefetched(stmt) if PREFETCH in stmt.annotations else ([], stmt)
        return ir.sequence([*first_loads, self._with_sums_held(stmt)])

    def _is_fill(self, stmt: Stmt) -> bool:
        """Whether a statement only copies to workgroup memory what the shader does not change."""
        loads, stores = ir.collect(stmt, ir.Load), ir.collect(stmt, tirx.BufferStore)
        loops, tests = ir.collect(stmt, tirx.For), ir.collect(stmt, tirx.IfThenElse)
        steering = [*(x.indices for x in (*loads, *stores)), *(x.condition for x in tests)]
        return (
            len(stores) == 1
            and self.spaces[stores[0].buffer] == "workgroup"
            and bool(loads)
            and not any(load.source in self.written for load in loads)
            and all(map(_is_inline, loops))
            and ir.trip_count(loops) * len(loads) <= _MAX_PREFETCHED
            and not ir.collect(stmt, tirx.While)
            and not reads_data(steering)
        )

    def _through_registers(self, fill: Stmt) -> tuple[Stmt, Stmt]:
        """Return a fill's loads into registers, which need no guards, and the rest of it."""
        path = next(path for path in ir.walk(fill) if isinstance(path[-1], tirx.BufferStore))
        loops, at, stores = ir.loops_on(path), Linear(), []
        for loop in loops:
            at = at * int(loop.extent) + Linear({loop.loop_var: 1})

        def from_register(load: Expr) -> Expr:
            size = ir.trip_count(loops)
            registers = ir.new_buffer(f"{load.source.name}_next", [size], ir.dtype_of(load))
            self.spaces[registers] = "private"
            self.speculative.add(registers)
            stores.append(tirx.BufferStore(registers, load, [at.expr()]))
            return tirx.BufferLoad(registers, [at.expr()])

        rest = ir.rewrite(fill, ir.Load, from_register)
        return ir.nest(loops, ir.sequence(stores)), rest

    def _prefetched(self, loop: Loop) -> tuple[list[Stmt], Loop]:
        parts = ir.statements_of(loop.body)
        fills = [n for n, part in enumerate(parts) if self._is_fill(part)]
        waits = [n for n, part in enumerate(parts) if is_barrier(part) and fills and n > fills[-1]]
        if not waits or reads_data(loop.extent):
            return [], loop
        loads, var = [], loop.loop_var
        for n in fills:
            own, parts[n] = self._through_registers(parts[n])
            loads.append(own)
        following = tirx.Min(var + 1, ir.cast(loop.extent - 1, ir.dtype_of(var)))
        parts[waits[0] + 1 : waits[0] + 1] = [ir.substitute(x, {var: following}) for x in loads]
        first = [ir.substitute(x, {var: 0}) for x in loads]
        return first, ir.replace(loop, body=ir.sequence(parts))

    def _phases(self, loop: Loop, part: Stmt) -> Iterator[Stmt]:
        """Yield a matrix nest once for each phase, if its sums may stay in matrices in a loop."""
        guards, nest = list[Expr](), part
        while is_guard(nest):
            guards, nest = [*guards, nest.condition], nest.then_case
        if not is_matrix_loop(nest) or nest.annotations[COOPERATIVE_MATRIX] in MATRIX_PHASES:
            return
        stores = ir.collect(nest, tirx.BufferStore)
        fixed = [*guards, *(store.indices for store in stores)]
        is_alone = all(
            len(ir.accesses(loop, buffer)) == len(ir.accesses(nest, buffer))
            for buffer in written_buffers(nest)
        )
        if is_alone and not ir.uses(fixed, {loop.loop_var}) and not reads_data(fixed):
            for phase in MATRIX_PHASES:
                yield ir.guarded(guards, ir.replace(nest, annotations={COOPERATIVE_MATRIX: phase}))

    def _with_sums_held(self, loop: Loop) -> Stmt:
        parts = ir.statements_of(loop.body)
        for n, part in enumerate(parts if any(map(is_barrier, parts)) else ()):
            if phases := list(self._phases(loop, part)):
                load, parts[n], store = phases
                wait = barrier(any(self.spaces[b] == "storage" for b in written_buffers(part)))
                held = ir.replace(loop, body=ir.sequence(parts))
                return ir.sequence([wait, load, held, store, wait])
        return loop
