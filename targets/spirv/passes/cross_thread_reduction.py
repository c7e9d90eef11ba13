"""Lowering a reduction whose loop is bound to threads.

Each thread reduces its own terms into a private partial result. The partial results are then
combined through workgroup memory, by subgroup operations or by a tree.

Before::

    for t in thread_binding(64, "threadIdx.x"):
        for k in range(16):
            Y[i] += X[i, k * 64 + t]

After, with a tree::

    for t in thread_binding(64, "threadIdx.x"):
        partial = 0
        for k in range(16): partial += X[i, k * 64 + t]
        partials[t] = partial
    for t in thread_binding(8, "threadIdx.x"):
        for n in unroll(7): partials[t] += partials[t + (n + 1) * 8]
    for n in range(8): Y[i] += partials[n]
"""

from dataclasses import dataclass

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.dataflow import Dataflow
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.reductions import as_update
from tilewright.programs.ir import Expr, Loop, Stmt
from tilewright.programs.lowering.block_lowering import fold_condition, folded_if

from ...passes.reduction_nests import (
    ReductionNest,
    first_init,
    init_runs_first,
    match_guarded_nest,
    match_reduction_nest,
    tile_guards,
)
from ..profile import Profile
from ..shader import IS_ELECTED, SUBGROUP_COUNT, SUBGROUP_ID, loop_vars, subgroup_reduce
from .storage_classes import StorageAllocator
from .workgroups import as_serial, is_thread_loop

_RADIX = 8
"""How many partial results one thread combines at each level of the tree."""
_SUBGROUP_OPERATORS = (tirx.Add, tirx.Mul, tirx.Min, tirx.Max)


@dataclass
class CrossThreadReducer:
    """Rewrites the reductions of one dispatch that run across threads."""

    dataflow: Dataflow
    ranges: Ranges
    profile: Profile
    allocator: StorageAllocator

    def rewrite(self, body: Stmt) -> Stmt:
        self._thread_loops = list(filter(is_thread_loop, ir.collect(body, tirx.For)))
        self._reduction_vars = set(
            filter(self.dataflow.is_reduction_loop, loop_vars(self._thread_loops))
        )
        return self._visit(body, ()) if self._reduction_vars else body

    def _visit(self, stmt: Stmt, outer: tuple[Loop, ...]) -> Stmt:
        if isinstance(stmt, tirx.For):
            guarded = match_guarded_nest(stmt)
            nest = match_reduction_nest(guarded, self.ranges) if guarded else None
            if nest is not None and (rewritten := self._rewrite_nest(nest, outer)) is not None:
                return rewritten
            # The threads of a reduction that cannot be rewritten would race, so it runs serially.
            stmt = as_serial(stmt) if stmt.loop_var in self._reduction_vars else stmt
            outer = (*outer, stmt)
        return ir.map_children(stmt, lambda child: self._visit(child, outer))

    def _can_use_subgroups(
        self, threads: Loop, dtype: str, operator: type, outer: tuple[Loop, ...]
    ) -> bool:
        """Return whether subgroup operations can combine the partial results.

        Vulkan does not say which threads form a subgroup, so every thread of the workgroup must
        take part in the same reduction.
        """
        extents = {ir.thread_axis(threads): int(threads.extent)}
        spans_workgroup = not any(map(is_thread_loop, outer)) and all(
            int(loop.extent) <= extents.get(ir.thread_axis(loop), 1) for loop in self._thread_loops
        )
        is_supported = operator in _SUBGROUP_OPERATORS and dtype in ("float32", "int32")
        return spans_workgroup and is_supported and "subgroup_arithmetic" in self.profile.features

    def _new_loop(self, extent: Expr, kind: int = ir.SERIAL) -> Loop:
        """Return a loop with a new variable and an empty body."""
        var = tirx.Var("lane", "int32")
        self.ranges.bind(var, extent)
        return ir.loop(var, extent, ir.no_op(), kind)

    def _rewrite_nest(self, nest: ReductionNest, outer: tuple[Loop, ...]) -> Stmt | None:
        """Return the nest with partial results, or None if the rewrite does not apply to it."""
        ranges, store, tile = self.ranges, nest.body, nest.tile
        extents = [loop.extent for loop in nest.loops]
        if not isinstance(store, tirx.BufferStore) or ir.collect(extents, ir.Load):
            return None
        threads = next((o for o in nest.loops if o.loop_var in self._reduction_vars), None)
        update, guards = as_update(store), tile_guards(nest, ranges)
        if threads is None or update is None or guards is None or not init_runs_first(nest, ranges):
            return None
        dtype, width, combine = ir.dtype_of(store.buffer), int(threads.extent), update.operator
        element, shape = [loop.loop_var for loop in tile], [loop.extent for loop in tile]
        private = self.allocator.add("partial", shape, dtype, (*outer, threads), "private")
        shared = self.allocator.add("partials", [*shape, width], dtype, outer, "workgroup")
        partial = tirx.BufferLoad(private, element)

        def shared_at(index: Expr) -> Expr:
            return tirx.BufferLoad(shared, [*element, index])

        # Each thread reduces its own terms, and publishes the result in workgroup memory.
        accumulate = tirx.BufferStore(private, combine(partial, update.term), element)
        rest = [
            as_serial(o) if is_thread_loop(o) else o for o in nest.loops if not o.same_as(threads)
        ]
        count: Expr = width
        publish = tirx.BufferStore(shared, partial, [*element, threads.loop_var])
        if self._can_use_subgroups(threads, dtype, combine, outer):
            reduce = tirx.BufferStore(private, subgroup_reduce(combine, partial), element)
            publish = tirx.BufferStore(shared, partial, [*element, SUBGROUP_ID])
            publish = ir.sequence([reduce, ir.guarded([IS_ELECTED], publish)])
            count, width = SUBGROUP_COUNT, 0  # One result for each subgroup needs no tree.
        per_thread = [
            ir.nest(tile, tirx.BufferStore(private, update.identity, element)),
            ir.nest(rest, ir.guarded(nest.guards, accumulate)),
            ir.nest(tile, publish),
        ]
        stmts = [ir.replace(threads, body=ir.sequence(per_thread))]

        # Each level of the tree leaves `count` partial results of the `width` before it.
        while width > _RADIX:
            count = -(-width // _RADIX)
            level, peers = self._new_loop(count), self._new_loop(_RADIX - 1, ir.UNROLLED)
            level = ir.replace(level, kind=threads.kind, thread_binding=threads.thread_binding)
            own, peer = level.loop_var, level.loop_var + (peers.loop_var + 1) * count
            add = tirx.BufferStore(
                shared, combine(shared_at(own), shared_at(peer)), [*element, own]
            )
            stmts.append(
                ir.nest(
                    [level, *tile, peers],
                    folded_if([fold_condition(peer < width, ranges)], add) or ir.no_op(),
                )
            )
            width = count

        # One thread runs the init, and combines the remaining partial results into the output.
        last, output = self._new_loop(count), tirx.BufferLoad(store.buffer, store.indices)
        finish = ir.replace(
            last, body=ir.replace(store, value=combine(output, shared_at(last.loop_var)))
        )
        finish = ir.sequence([folded_if(*first_init(nest, ranges)), finish])
        return ir.sequence([*stmts, ir.nest(tile, folded_if(guards, finish) or ir.no_op())])
