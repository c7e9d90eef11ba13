"""Primitives that split, fuse, reorder, merge, partition and add loops."""

import math
from collections.abc import Sequence
from itertools import pairwise

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.footprints import GRID_AXES, PANELS
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Func, Stmt
from tilewright.programs.lowering.llvm import row_major

from .core.arguments import BlockOrLoop, Factors, checked_int, constant_extent
from .core.base import ScheduleBase
from .core.cursor import Cursor, find_again, new_block_name
from .core.handles import Loop
from .core.loop_alignment import split_off
from .core.rebinding import rebind_loops
from .core.recording import primitive
from .core.refusals import loop_label

_MAX_ITERATIONS = 2**31 - 1


def _check_plain(cursor: Cursor, allowed: Sequence[str] = ()) -> None:
    """Refuse to reshape a loop that is bound to a thread or has annotations that would be lost.

    As in TVM, a parallel, vectorized or unrolled loop can be reshaped, and becomes serial.
    """
    keys = {str(key) for key in cursor.node.annotations}.difference(allowed)
    if cursor.node.kind == ir.THREAD_BINDING or keys:
        state = "annotated" if keys else "bound to a thread"
        state = "spread over ranks" if keys & {GRID_AXES, PANELS} else state
        raise ScheduleError(
            f"needs a plain loop, and {loop_label(cursor)} is {state}. "
            "Reshape it first, and bind, annotate or distribute it afterwards."
        )


def _pair(first: Cursor, second: Cursor, relation: str) -> str:
    """Returns two loops' names around some words. Loops of two nests get their blocks' names."""
    return f"{loop_label(first, second)} {relation} {loop_label(second, first)}"


def _checked_factors(factors: Factors) -> list[int | None]:
    if not isinstance(factors, list | tuple) or not factors:
        raise ScheduleError("needs a list of at least 1 factor, such as [None, 8].")
    checked = [None if factor is None else checked_int(factor, "a factor") for factor in factors]
    if checked.count(None) > 1:
        raise ScheduleError("can work out only one factor, and several are None.")
    return checked


def _reordered(chain: list[Cursor], order: list[ir.Loop]) -> Stmt:
    """Returns a chain of nested loops in a new order.

    A statement between two of the loops may end up outside loops that enclosed it. It is then
    wrapped in copies of those loops.
    """
    before: list[list[Stmt]] = [[] for _ in order]
    after: list[list[Stmt]] = [[] for _ in order]
    for depth, (outer, inner) in enumerate(pairwise(chain)):
        enclosing = {cursor.node.loop_var for cursor in chain[: depth + 1]}
        level = next(n for n, loop in enumerate(order) if loop.loop_var not in enclosing)
        exited = [loop for loop in order[level:] if loop.loop_var in enclosing]
        refusal = f"would cross the `if` between {outer.name} and {inner.name}."
        first, last = split_off(outer.node.body, inner.node, exited, refusal)
        before[level], after[level] = [*before[level], first], [last, *after[level]]
    body = chain[-1].node.body
    for level in reversed(range(len(order))):
        body = ir.sequence([*before[level], ir.replace(order[level], body=body), *after[level]])
    return body


def _renamed_blocks(func: Func, body: Stmt, suffix: str) -> Stmt:
    def rename(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, ir.BlockRealize):
            return stmt
        return ir.replace_block(
            stmt, name_hint=new_block_name(func, f"{ir.name_of(stmt)}_{suffix}")
        )

    return ir.transform(body, rename)


class LoopShapes(ScheduleBase):
    """The methods of ``Schedule`` that reshape loops."""

    def _distinct_loops(self, loops: Sequence[Loop]) -> list[Cursor]:
        cursors = [self._loop(loop) for loop in loops]
        for n, cursor in enumerate(cursors):
            if any(cursor.node.same_as(earlier.node) for earlier in cursors[:n]):
                raise ScheduleError(f"got the loop {cursor.name} twice.")
        return cursors

    @primitive
    def split(
        self,
        loop: Loop,
        factors: Factors,
        preserve_unit_iters: bool = True,
        disable_predication: bool = False,
    ) -> list[Loop]:
        """Split a loop into nested ones. One factor may be None, and factors need not divide.

        Before::

            for i in range(100): Y[i] = X[i]

        After ``split(i, [None, 8])``::

            for i_0, i_1 in grid(13, 8):
                if i_0 * 8 + i_1 < 100: Y[i_0 * 8 + i_1] = X[i_0 * 8 + i_1]

        Compiling peels the last tile, so whole tiles run with no guard. The new loops are serial.
        If the loop was given to :meth:`distribute` or :meth:`stream`, that passes to the outermost.
        """
        cursor, sizes = self._loop(loop), _checked_factors(factors)
        annotations = cursor.node.annotations
        _check_plain(cursor, allowed=(GRID_AXES, PANELS))
        extent, product = ir.constant_int(cursor.node.extent), math.prod(s or 1 for s in sizes)
        if None not in sizes and (extent is None or product < extent):
            raise ScheduleError(
                f"covers {product} of the {cursor.node.extent} iterations of {cursor.name}. "
                "Make one factor None."
            )
        if product + (extent or 0) > _MAX_ITERATIONS:
            raise ScheduleError(f"would count past {_MAX_ITERATIONS:,}, the limit of one loop.")
        var, analyzer = cursor.node.loop_var, Ranges(cursor.all_loops).analyzer
        rest = analyzer.simplify(tirx.ceildiv(cursor.node.extent, product))
        extents = [size or rest for size in sizes]
        new_vars = [tirx.Var(f"{var.name}_{n}", ir.dtype_of(var)) for n in range(len(sizes))]
        value = Ranges().simplify(row_major(new_vars, extents))
        is_exact = disable_predication or analyzer.can_prove(
            tirx.EQ(ir.cast(math.prod(extents), ir.dtype_of(var)), cursor.node.extent)
        )
        loops = list(zip(new_vars, extents, strict=True))
        guards = [] if is_exact else [value < cursor.node.extent]
        nest = rebind_loops(
            cursor, loops, {var: value}, cursor.node.body, guards, preserve_unit_iters
        )
        nest = ir.replace(nest, annotations=annotations) if annotations else nest
        # Only a split that omits its guard on the caller's word can change the results.
        (self._commit if disable_predication else self._commit_unproved)(cursor.replaced_by(nest))
        return [self._loop_handle(var) for var in new_vars]

    @primitive
    def fuse(self, *loops: Loop, preserve_unit_iters: bool = True) -> Loop:
        """Fuse directly nested loops into one.

        Before::

            for i, j in grid(4, 8): Y[i, j] = X[i, j]

        After ``fuse(i, j)``::

            for f in range(32): Y[f // 8, f % 8] = X[f // 8, f % 8]
        """
        cursors = self._distinct_loops(loops)
        if not cursors:
            raise ScheduleError("needs at least one loop.")

        for cursor in cursors:
            _check_plain(cursor)
        for outer, inner in pairwise(cursors):
            if not outer.node.body.same_as(inner.node):
                raise ScheduleError(
                    f"needs {_pair(inner, outer, 'to be alone inside')}. Reorder them first."
                )
        if math.prod(ir.constant_int(c.node.extent) or 1 for c in cursors) > _MAX_ITERATIONS:
            raise ScheduleError(f"would count past {_MAX_ITERATIONS:,}, the limit of one loop.")
        variables = [cursor.node.loop_var for cursor in cursors]
        for cursor in cursors:
            if ir.uses(cursor.node.extent, variables):
                raise ScheduleError(
                    f"needs the extent of {cursor.name} not to depend on the others."
                )
        dtype = max(map(ir.dtype_of, variables))
        fused = tirx.Var("_".join([*(cursor.name for cursor in cursors), "fused"]), dtype)
        values, stride = {}, tirx.const(1, dtype)
        for cursor in reversed(cursors):
            var, extent = cursor.node.loop_var, cursor.node.extent
            # Inside an empty loop nothing runs, so any value will do.
            if 0 in (ir.constant_int(stride), ir.constant_int(extent)):
                values[var] = tirx.const(0, dtype)
            else:
                values[var] = fused // stride if cursor is cursors[0] else fused // stride % extent
            stride *= extent
        body = cursors[-1].node.body
        nest = rebind_loops(cursors[0], [(fused, stride)], values, body, (), preserve_unit_iters)
        self._commit_unproved(cursors[0].replaced_by(nest))
        return self._loop_handle(fused)

    @primitive
    def reorder(self, *ordered_loops: Loop) -> None:
        """Put loops of one nest in the given order. Loops that are not named keep their places.

        Before::

            for i, j in grid(4, 8):
                for k in range(16): S[i, j] += X[i, k] * W[k, j]
                Y[i, j] = relu(S[i, j])

        After ``reorder(k, j)``::

            for i in range(4):
                for k, j in grid(16, 8): S[i, j] += X[i, k] * W[k, j]
                for j in range(8): Y[i, j] = relu(S[i, j])
        """
        cursors = self._distinct_loops(ordered_loops)

        if len(cursors) < 2:
            return
        deepest = max(cursors, key=lambda cursor: len(cursor.path))
        for cursor in cursors:
            if not deepest.is_within(cursor) or cursor.scope.name != deepest.scope.name:
                raise ScheduleError(
                    f"needs loops of one nest, and {_pair(cursor, deepest, 'is not around')}."
                )
        top = min(len(cursor.loops) for cursor in cursors)
        chain = [deepest.at(loop) for loop in (*deepest.loops[top:], deepest.node)]
        named, wanted = {cursor.node.loop_var for cursor in cursors}, iter(cursors)
        order = [(next(wanted) if s.node.loop_var in named else s).node for s in chain]
        for level, loop in enumerate(order):
            for inner in order[level + 1 :]:
                if ir.uses(loop.extent, {inner.loop_var}):
                    nesting = f"{loop.loop_var.name} outside {inner.loop_var.name}"
                    raise ScheduleError(f"would put {nesting}, on which its extent depends.")
        self._commit(chain[0].replaced_by(_reordered(chain, order)))

    @primitive
    def merge(self, *loops: Loop) -> Loop:
        """Merge loops of the same extent from different nests into one, with their outer loops.

        Before::

            for i in range(8): P[i] = X[i] * 2
            for i in range(8): Q[i] = X[i] + 1

        After ``merge(first_i, second_i)``::

            for i_m in range(8):
                P[i_m] = X[i_m] * 2
                Q[i_m] = X[i_m] + 1
        """
        cursors = self._distinct_loops(loops)
        if len(cursors) < 2:
            raise ScheduleError("needs at least two loops.")

        first = cursors[0]
        shared = 0  # The number of outer loops that they all have in common.
        while all(
            len(s.loops) > shared and s.loops[shared].same_as(first.loops[shared]) for s in cursors
        ):
            shared += 1
        nests = [[*cursor.loops[shared:], cursor.node] for cursor in cursors]
        extents = [loop.extent for loop in nests[0]]
        for cursor, nest in zip(cursors, nests, strict=True):
            if cursor.scope.name != first.scope.name or (
                cursor is not first and cursor.is_within(first)
            ):
                raise ScheduleError(
                    f"needs loops side by side, unlike {_pair(first, cursor, 'and')}."
                )
            if not all(outer.body.same_as(inner) for outer, inner in pairwise(nest)):
                raise ScheduleError(
                    f"needs {loop_label(cursor)} to be alone inside the loops that merge with it."
                )
            if not ir.same(own := [loop.extent for loop in nest], extents):
                raise ScheduleError(
                    f"needs nests of the same extents, not {extents} at {loop_label(first)} "
                    f"and {own} at {loop_label(cursor)}."
                )
            for loop in nest:
                _check_plain(cursor.at(loop))
        fresh = [tirx.Var(f"{o.loop_var.name}_m", ir.dtype_of(o.loop_var)) for o in nests[0]]
        tops = [cursor.at(nest[0]) for cursor, nest in zip(cursors, nests, strict=True)]
        position = {s.node.loop_var: n for n, s in enumerate(self._all_loops())}
        members = sorted(zip(tops, nests, strict=True), key=lambda m: position[m[0].node.loop_var])
        bodies = [
            ir.substitute(nest[-1].body, {o.loop_var: v for o, v in zip(nest, fresh, strict=True)})
            for _, nest in members
        ]
        merged = ir.grid(list(zip(fresh, extents, strict=True)), ir.sequence(bodies))

        def merge_at(replaced: Cursor) -> None:
            func = replaced.replaced_by(merged)
            for top in tops:
                if top is not replaced:
                    func = find_again(func, top).replaced_by()
            self._commit(func)

        # The merged nest stands where the first nest stood, or else where the last one did.
        self._first_legal([lambda: merge_at(members[0][0]), lambda: merge_at(members[-1][0])])
        return self._loop_handle(fresh[-1])

    @primitive
    def loop_partition(
        self, loop: Loop, factors: Factors, preserve_unit_iters: bool = True
    ) -> list[Loop]:
        """Cut a loop into loops that follow each other. Their blocks are named after them.

        Before::

            for j in range(10): Y[j] = X[j]          # block "copy"

        After ``loop_partition(j, [8, None])``::

            for j0 in range(8): Y[j0] = X[j0]        # block "copy_j0"
            for j1 in range(2): Y[j1 + 8] = X[j1 + 8]  # block "copy_j1"
        """
        cursor, sizes = self._loop(loop), _checked_factors(factors)
        _check_plain(cursor)
        extent, covered = constant_extent(cursor), sum(size or 0 for size in sizes)
        if covered > extent or (covered == extent and None in sizes):
            raise ScheduleError(f"leaves a part empty: {cursor.name} has {extent} iterations.")
        if None not in sizes and covered < extent:
            sizes.append(None)
        parts, start = [], 0
        for number, size in enumerate(size or extent - covered for size in sizes):
            var = tirx.Var(f"{cursor.name}{number}", ir.dtype_of(cursor.node.loop_var))
            body = ir.with_fresh_variables(cursor.node.body)
            body = ir.substitute(body, {cursor.node.loop_var: var + start})
            parts.append(ir.loop(var, size, _renamed_blocks(self._func, body, var.name)))
            start += size
        self._commit_unproved(cursor.replaced_by(*parts))
        return [self._loop_handle(part.loop_var) for part in parts]

    @primitive
    def add_unit_loop(self, block_or_loop: BlockOrLoop) -> Loop:
        """Put a loop of one iteration around a block or a loop.

        Before::

            Y[()] = X[()]

        After ``add_unit_loop(block)``::

            for u in range(1): Y[()] = X[()]
        """
        cursor = self._block_or_loop(block_or_loop)
        if cursor.is_root:
            raise ScheduleError("does not apply to the root block.")
        var = tirx.Var("u", "int32")
        self._commit_unproved(cursor.replaced_by(ir.loop(var, 1, cursor.node)))
        return self._loop_handle(var)
