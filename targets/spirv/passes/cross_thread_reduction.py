"""A reduction whose loop is bound to threads: each keeps a partial result, and they combine."""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.dataflow import Dataflow
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.reductions import as_update
from tilewright.programs.ir import Expr, Loop, Stmt
from tilewright.programs.lowering.block_lowering import branch, decide

from ...passes.accumulators import ReductionNest, nest_at, starts_at_first_step, tile_guards
from ..profile import Profile
from ..shader import IS_ELECTED, SUBGROUP_COUNT, SUBGROUP_ID, subgroup_total
from .storage_classes import Placer
from .workgroups import is_thread_loop, serial

_RADIX = 8
_SUBGROUP_OPERATORS = (tirx.Add, tirx.Mul, tirx.Min, tirx.Max)


class Folder:
    def __init__(
        self, dataflow: Dataflow, ranges: Ranges, profile: Profile, placer: Placer
    ) -> None:
        self._dataflow, self._ranges, self._profile, self._placer = (
            dataflow,
            ranges,
            profile,
            placer,
        )

    def fold(self, body: Stmt) -> Stmt:
        self._threads = list(filter(is_thread_loop, ir.collect(body, tirx.For)))
        self._folded = {o.loop_var for o in self._threads if self._dataflow.is_folded(o.loop_var)}
        return self._visit(body, ()) if self._folded else body

    def _visit(self, stmt: Stmt, outer: tuple[Loop, ...]) -> Stmt:
        if isinstance(stmt, tirx.For):
            nest = nest_at(stmt, self._ranges)
            if nest is not None and (combined := self._combined(nest, outer)) is not None:
                return combined
            stmt = serial(stmt) if stmt.loop_var in self._folded else stmt
            outer = (*outer, stmt)
        return ir.map_children(stmt, lambda child: self._visit(child, outer))

    def _uses_subgroups(
        self, lanes: Loop, nest: ReductionNest, operator: type, outer: tuple[Loop, ...]
    ) -> bool:
        """Vulkan does not say which threads form a subgroup, so all must share the reduction."""
        is_whole = not any(map(is_thread_loop, outer)) and all(
            int(o.extent)
            <= (int(lanes.extent) if ir.thread_axis(o) == ir.thread_axis(lanes) else 1)
            for o in self._threads
        )
        has_operation = operator in _SUBGROUP_OPERATORS and ir.dtype_of(nest.store.buffer) in (
            "float32",
            "int32",
        )
        return is_whole and has_operation and "subgroup_arithmetic" in self._profile.features

    def _new_loop(self, extent: Expr, like: Loop | None = None, kind: int = ir.SERIAL) -> Loop:
        var = tirx.Var("lane", "int32")
        self._ranges.bind(var, extent)
        loop = ir.loop(var, extent, ir.no_op(), kind)
        return (
            loop
            if like is None
            else ir.replace(loop, kind=like.kind, thread_binding=like.thread_binding)
        )

    def _combined(self, nest: ReductionNest, outer: tuple[Loop, ...]) -> Stmt | None:
        ranges, store, tile = self._ranges, nest.store, nest.tile
        lanes = next((loop for loop in nest.loops if loop.loop_var in self._folded), None)
        update, guards = as_update(store), tile_guards(nest, ranges)
        if (
            lanes is None
            or update is None
            or guards is None
            or not starts_at_first_step(nest, ranges)
        ):
            return None
        dtype, width, cell = (
            ir.dtype_of(store.buffer),
            int(lanes.extent),
            [o.loop_var for o in tile],
        )
        shape = [loop.extent for loop in tile]
        own = self._placer.add("partial", shape, dtype, (*outer, lanes), "private")
        pooled = self._placer.add("partials", [*shape, width], dtype, outer, "workgroup")
        partial = tirx.BufferLoad(own, cell)

        def pool(at: Expr) -> Expr:
            return tirx.BufferLoad(pooled, [*cell, at])

        step = tirx.BufferStore(own, update.operator(partial, update.term), cell)
        steps = [serial(o) if is_thread_loop(o) else o for o in nest.loops if not o.same_as(lanes)]
        count: Expr = width
        share = tirx.BufferStore(pooled, partial, [*cell, lanes.loop_var])
        if self._uses_subgroups(lanes, nest, update.operator, outer):
            ranges.bind(SUBGROUP_ID, width)
            ranges.bind(SUBGROUP_COUNT, width, 1)
            elected = ir.guarded(
                [IS_ELECTED], tirx.BufferStore(pooled, partial, [*cell, SUBGROUP_ID])
            )
            share = ir.sequence(
                [tirx.BufferStore(own, subgroup_total(update.operator, partial), cell), elected]
            )
            count, width = SUBGROUP_COUNT, 0
        each_thread = [
            ir.nest(tile, tirx.BufferStore(own, update.identity, cell)),
            ir.nest(steps, ir.guarded(nest.guards, step)),
            ir.nest(tile, share),
        ]
        stmts = [ir.replace(lanes, body=ir.sequence(each_thread))]
        while width > _RADIX:
            count = -(-width // _RADIX)
            thread, turn = (
                self._new_loop(count, lanes),
                self._new_loop(_RADIX - 1, kind=ir.UNROLLED),
            )
            into, other = thread.loop_var, thread.loop_var + (turn.loop_var + 1) * count
            fold = tirx.BufferStore(pooled, update.operator(pool(into), pool(other)), [*cell, into])
            stmts.append(
                ir.nest(
                    [thread, *tile, turn],
                    branch([decide(other < width, ranges)], fold) or ir.no_op(),
                )
            )
            width = count
        last, result = self._new_loop(count), tirx.BufferLoad(store.buffer, store.indices)
        finish = [
            ir.replace(
                last, body=ir.replace(store, value=update.operator(result, pool(last.loop_var)))
            )
        ]
        if nest.init is not None:
            first = ir.substitute(nest.init, nest.steps)
            finish.insert(
                0,
                branch([decide(c, ranges) for c in ir.conjuncts(first.condition)], first.then_case),
            )
        return ir.sequence(
            [*stmts, ir.nest(tile, branch(guards, ir.sequence(finish)) or ir.no_op())]
        )
