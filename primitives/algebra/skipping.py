"""The step that trims loops to the iterations in which some instance matters."""

from collections.abc import Sequence
from functools import lru_cache, reduce

import islpy as isl
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.algebra.identities import Identity
from tilewright.programs.algebra.local_buffers import with_local_buffers
from tilewright.programs.algebra.masks import Masks
from tilewright.programs.analysis import reaching_writes
from tilewright.programs.analysis.dataflow import Dataflow
from tilewright.programs.analysis.integer_sets import (
    IN,
    SET,
    Points,
    Relation,
    isl_tuple,
    relation,
    renew_effort,
)
from tilewright.programs.analysis.linear import Linear
from tilewright.programs.analysis.set_expressions import (
    hull_of,
    inequalities,
    is_at_least_zero,
    quotient,
)
from tilewright.programs.analysis.statements import Statement
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr, Func, Loop, Stmt, Var

from ..core.arguments import BlockLike
from ..core.cursor import Cursor, blocks_inside, find_again, root_block
from ..core.index_checks import checked_accesses
from ..core.recording import primitive
from ..core.refusals import NoEffectError
from ..reductions import Reductions
from .fused_loops import UnfusedNest
from .nests import AlgebraBase

_MAX_TESTED = 128


def _outer(points: Points, count: int) -> Points:
    """Returns the iterations of the ``count`` outermost loops in which some executions lie."""
    return points.project_out(SET, count, points.dim(SET) - count).reset_tuple_id()


def _depth(loops: Sequence[Loop]) -> int:
    """Returns how many loops lie outside the register tile. Only those are trimmed."""
    inner = (n for n, loop in enumerate(loops) if loop.kind in (ir.UNROLLED, ir.VECTORIZED))
    return next(inner, len(loops))


class _Trimmer:
    """Trims one top-level nest, readers first: a writer must cover all that they still read."""

    def __init__(self, masks: Masks, nest: Stmt) -> None:
        self._masks, self._dataflow, self._nest = masks, masks.dataflow, nest
        self._statements = [s for s in self._dataflow.statements if s.nest.same_as(nest)]
        self._executed: dict[str, Points] = {}
        """The executions that are left of each statement that has been trimmed."""
        self._limits: dict[Var, list[Linear]] = {}
        """By loop, the forms that are at least zero in the iterations that it keeps."""
        self._guards: dict[Var | str, list[Linear]] = {}
        """The same for a whole tile that is directly in shared loops, by its loop or its block."""
        self._blocks_in: dict[Var, set[str]] = {}
        for statement in self._statements:
            for loop in filter(lambda loop: type(loop) is tirx.For, statement.loops):
                self._blocks_in.setdefault(loop.loop_var, set()).add(statement.block)

    def _executions(self, statement: Statement) -> Points:
        if statement.name in self._executed:
            return self._executed[statement.name]
        return relation(self._dataflow.instance_map(statement)).domain()

    def _touched(self, use: reaching_writes.BufferUse) -> Relation:
        touched = reaching_writes.touched_elements(use.instance_map, use.access)
        is_trimmed = use.name in self._executed
        return touched.intersect_domain(self._executed[use.name]) if is_trimmed else touched

    def _wanted(self, statement: Statement) -> Points:
        """Returns the executions of a statement that write an element which is read."""
        buffer, executions = statement.write.buffer, self._executions(statement)
        if buffer in self._dataflow.arguments:
            return executions
        uses = self._dataflow.uses(buffer)
        roles = ("read",) if statement.reducer else ("read", "update")
        readers, depth = [u for u in uses if u.role in roles], reaching_writes.shared_depth(uses)

        def by_iteration(touched: Relation) -> Relation:
            return touched.project_out(IN, depth, touched.dim(IN) - depth).reset_tuple_id(IN)

        own = next(use for use in uses if use.name == statement.name and use.role != "read")
        written = reaching_writes.touched_elements(own.instance_map, own.access)
        if not readers or reaching_writes.regular_flow(uses) is None:
            return executions
        read = reduce(isl.Map.union, (by_iteration(self._touched(use)) for use in readers))
        read = read.coalesce().add_dims(IN, written.dim(IN) - depth)
        return written.intersect(read.set_tuple_name(IN, statement.name)).domain()

    def _box(self, statement: Statement) -> Points:
        """Returns the iterations in which a block's axes are in range, whatever its predicate.

        A loop is not trimmed just for a ragged edge. Lowering peels that off, at constant extents.
        """
        loops, realize = statement.loops, self._masks.block_of(statement)
        assert realize is not None
        names = {loop.loop_var: f"l{n}" for n, loop in enumerate(loops)}
        printer, tests = self._dataflow.parameters.printer(names), list[Expr]()
        spans = [(loop.loop_var, loop) for loop in loops]
        spans += zip(
            realize.iter_values, (axis.dom for axis in realize.block.iter_vars), strict=True
        )
        for value, span in spans:
            tests += [span.min <= value, value < span.min + span.extent]
        where = " and ".join(f"({printer.condition(test)[0]})" for test in tests) or "0 = 0"
        prefix = f"[{', '.join(self._dataflow.parameters.names)}]"
        return isl.Set(f"{prefix} -> {{ {isl_tuple('', 'l', len(loops))} : {where} }}")

    def _narrowed(
        self, loops: Sequence[Loop], first: int, needed: Points, box: Points
    ) -> tuple[Points, dict[Var, list[Linear]]]:
        """Returns the iterations that the loops from ``first`` on keep, and their new limits."""
        hulls, limits = [], {}
        for count in range(len(loops), first, -1):
            needed, box = _outer(needed, count).coalesce(), _outer(box, count)
            hulls.append((hull_of(needed), hull_of(box)))
        kept = isl.BasicSet.universe(isl.Space.set_alloc(needed.get_ctx(), 0, first))
        for count, (hull, bounds) in enumerate(reversed(hulls), first + 1):
            kept = kept.add_dims(SET, 1)
            added = hull.gist(bounds.intersect(kept)).remove_divs()
            kept = kept.intersect(added)
            variables = [loop.loop_var for loop in loops[:count]]
            limits[variables[-1]] = inequalities(added, variables)
        return isl.Set.from_basic_set(kept), limits

    def _is_simple(self, statements: Sequence[Statement]) -> bool:
        realize = self._masks.block_of(statements[-1])
        return (
            all(self._masks.block_of(s) is not None for s in statements)
            and all(type(loop) is tirx.For for loop in statements[-1].loops)
            and not checked_accesses(self._dataflow.func, realize)
        )

    def _trim_block(self, statements: Sequence[Statement]) -> None:
        """``statements`` are a block's ``init``, if it has one, and its body."""
        *inits, body = statements
        loops = body.loops[: _depth(body.loops)]
        first = sum(len(self._blocks_in[loop.loop_var]) > 1 for loop in loops)
        needed = self._wanted(body)
        if (masked := self._masks.masked_terms(body)) is not None:
            placement = relation(self._dataflow.instance_map(body))
            needed = needed.intersect(placement.subtract_range(masked).domain())
        if not loops:
            return
        kept, limits = self._narrowed(loops, min(first, len(loops) - 1), needed, self._box(body))
        if not any(limits.values()):
            return
        kept = kept.add_dims(SET, len(body.loops) - len(loops))
        executed = {s.name: self._executions(s) & kept.set_tuple_name(s.name) for s in statements}
        self._executed[body.name] = executed[body.name]
        if all(self._wanted(init).is_subset(executed[init.name]) for init in inits):
            self._executed |= executed
            if first < len(loops):
                self._limits |= limits
            else:
                own = (o.loop_var for o in body.loops if len(self._blocks_in[o.loop_var]) == 1)
                self._guards[next(own, body.block)] = limits[loops[-1].loop_var]
        else:
            del self._executed[body.name]

    def _trim_shared_loop(self, loops: Sequence[Loop]) -> None:
        """Drops the iterations of the last of some loops in which nothing is left to run."""
        blocks = self._blocks_in[loops[-1].loop_var]
        inside = [s for s in self._statements if s.block in blocks and s.part.startswith("body")]
        if all(statement.name in self._executed for statement in inside):
            needed, box = (
                reduce(isl.Set.union, (_outer(points_of(s), len(loops)) for s in inside))
                for points_of in (self._executions, self._box)
            )
            self._limits |= self._narrowed(loops, len(loops) - 1, needed, box)[1]

    def trimmed(self) -> Stmt:
        for name in dict.fromkeys(statement.block for statement in reversed(self._statements)):
            renew_effort()
            if self._is_simple(statements := [s for s in self._statements if s.block == name]):
                self._trim_block(statements)
        for statement in (s for s in self._statements if s.name in self._executed):
            for count, loop in enumerate(statement.loops[: _depth(statement.loops)], 1):
                is_shared = len(self._blocks_in[loop.loop_var]) > 1
                if is_shared and loop.kind == ir.SERIAL and loop.loop_var not in self._limits:
                    self._trim_shared_loop(statement.loops[:count])
        for statement in self._statements:
            known = list[Linear]()
            for var in (loop.loop_var for loop in statement.loops if type(loop) is tirx.For):
                self._limits[var] = [x for x in self._limits.get(var, ()) if x not in known]
                known += self._limits[var]
        return ir.transform(self._nest, self._rewritten)

    def _rewritten(self, stmt: Stmt) -> Stmt:
        if type(stmt) is tirx.For and self._limits.get(stmt.loop_var):
            return self._with_limits(stmt, self._limits[stmt.loop_var])
        if type(stmt) not in (tirx.For, ir.BlockRealize):
            return stmt
        guards = self._guards.get(stmt.loop_var if type(stmt) is tirx.For else ir.name_of(stmt), ())
        return ir.guarded(map(is_at_least_zero, guards), stmt)

    def _with_limits(self, loop: Loop, limits: Sequence[Linear]) -> Stmt:
        var, dtype = loop.loop_var, ir.dtype_of(loop.loop_var)
        start, stop, outside, inside = loop.min, loop.min + loop.extent, [], []
        # A later start enters every index inside the loop, which costs more than a few tests.
        has_loops = any(inner.kind == ir.SERIAL for inner in ir.collect(loop.body, tirx.For))
        is_cheap_to_test = has_loops and (ir.constant_int(loop.extent) or 0) <= _MAX_TESTED
        for form in limits:
            moving, rest = form.split({var})
            if not moving.terms:
                outside.append(is_at_least_zero(form))
            elif not moving.is_affine or loop.kind != ir.SERIAL:
                inside.append(is_at_least_zero(form))
            elif (slope := sum(moving.terms.values())) < 0:
                stop = tirx.min(stop, ir.cast((quotient(rest, -slope) + 1).expr(), dtype))
            elif is_cheap_to_test:
                inside.append(is_at_least_zero(form))
            else:
                start = tirx.max(start, ir.cast((quotient(rest, slope) * -1).expr(), dtype))
        body = ir.guarded(inside, loop.body)
        return ir.guarded(outside, ir.replace(loop, min=start, extent=stop - start, body=body))


@lru_cache(maxsize=16)
def masked_blocks(func: Func) -> list[str]:
    masks = Masks(Dataflow(func))
    return [s.block for s in masks.dataflow.statements if masks.masked_terms(s) is not None]


class Skipping(AlgebraBase, Reductions):
    """The ``skip_masked`` method of ``Schedule``."""

    def _separate_inits(self, block: Cursor) -> None:
        """Gives its own loops to each ``init`` in a block's nest that runs with a masked term."""
        top = block.outermost_below(root_block(block.func))
        masks = Masks(Dataflow(top.replaced_by(UnfusedNest(top.node).nest)))
        for cursor in blocks_inside(top):
            if cursor.block.init is None or not cursor.written:
                continue
            own = [s for s in masks.dataflow.users(cursor.written[0]) if s.block == cursor.name]
            if (masked := masks.masked_terms(own[-1])) is None:
                continue
            for n, axis in enumerate(cursor.block.iter_vars):
                if axis.iter_type == ir.REDUCE:
                    masked = masked.fix_val(SET, n, ir.constant_int(axis.dom.min) or 0)
            reducing = [o for o in cursor.loops if o.loop_var in cursor.loop_vars_of(ir.REDUCE)]
            if reducing and not masked.is_empty():
                handle = self._block_handle(cursor.name)
                self.decompose_reduction(handle, self._loop_handle(reducing[0].loop_var))
                self._rename(self._block(handle), cursor.name)

    @primitive
    def skip_masked(self, block: BlockLike) -> None:
        """Trim the loops of a block's top-level nest to the iterations that matter.

        Apply it last, after tiling and placement, and to a reader's nest before its producer's.
        Before::

            for i_0 in range(16):
                for j_0 in range(4):
                    for i_1, j_1 in tile(4, 16): S[i, j] = ...
                for j in range(64):
                    for i_1 in tile(4): Y[i] += (S[i, j] if j <= i else 0) * V[j]

        After ``skip_masked("Y")``::

            for i_0 in range(16):
                for j_0 in range(i_0 // 4 + 1):
                    for i_1, j_1 in tile(4, 16): S[i, j] = ...
                for j in range(4 * i_0 + 4):
                    for i_1 in tile(4): Y[i] += (S[i, j] if j <= i else 0) * V[j]

        A term is left out if a mask has made it the identity of its reduction, and a value if no
        instance that is left reads it. Unrolled and vectorized loops stay whole, and the masks stay
        in place, so every value that is read is still computed as it was. Only a NaN can be lost,
        where a masked term is ``0 * inf`` or the like.
        """
        cursor = self._inner_block(block)
        if not cursor.all_loops:
            raise ScheduleError(f'needs a block in a loop, unlike "{cursor.name}".')
        self._separate_inits(cursor)
        top = find_again(self._func, cursor).outermost_below(root_block(self._func))
        unfused = UnfusedNest(top.node)
        masks = Masks(Dataflow(top.replaced_by(unfused.nest)))
        if (nest := _Trimmer(masks, unfused.nest).trimmed()).same_as(unfused.nest):
            raise NoEffectError(
                f'finds no iteration to skip in the nest of "{cursor.name}". It skips whole '
                "register tiles, where a condition on indices masks all of their work."
            )
        masked = masked_blocks(self.program.func) or [cursor.name]
        dataflow, nest = masks.dataflow, unfused.fused_again(nest)
        local = [
            buffer
            for buffer in top.written
            if buffer not in dataflow.arguments
            and all(user.nest.same_as(unfused.nest) for user in dataflow.users(buffer))
            and reaching_writes.regular_flow(dataflow.uses(buffer)) is not None
        ]
        func = with_local_buffers(top.replaced_by(nest), nest, local)
        self._commit_identities(func, (Identity("skip_masked", x) for x in masked))
