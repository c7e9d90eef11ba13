"""Primitives that give a buffer, or a copy of it, a layout that follows a block's axes."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import takewhile

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Expr, LoadOrStore, Stmt

from .core.arguments import (
    AccessLike,
    BlockLike,
    BufferLike,
    IndexMapLike,
    checked_scope,
    find_buffer,
)
from .core.base import ScheduleBase
from .core.cursor import (
    Cursor,
    find_again,
    leaf_blocks,
    new_block_name,
    new_temporary,
    update_regions,
    with_temporaries,
)
from .core.data_expressions import IndexArithmetic
from .core.handles import Block
from .core.index_checks import check_copyable
from .core.loop_alignment import block_for_store, bounds_checks, in_serial_copies, nest_over_axes
from .core.recording import primitive


def _only_access(cursor: Cursor, buffer: Buffer, role: str) -> LoadOrStore:
    """Returns a block's access of a buffer, and refuses a block that uses several elements."""
    accesses = cursor.loads(buffer) if role == "read" else ir.accesses(cursor.node, buffer)
    is_one_index = all(ir.same(access.indices, accesses[0].indices) for access in accesses)
    if not is_one_index or ir.uses(accesses[0].indices, cursor.inner_loop_vars):
        raise ScheduleError(
            f'needs "{cursor.name}" to use one element of {buffer.name} at a time. '
            f"Try cache_{role}."
        )
    check_copyable(cursor, accesses[0])
    return accesses[0]


def _copy_nest(cursor: Cursor, name: str, store: Stmt, depth: int | None) -> Stmt:
    """Returns loops that run a store for the instances of a block.

    They cover one iteration of its ``depth`` outer loops, or all of its axes if that is None.
    """
    # The block may guard its load with `if_then_else`, as padding does. The copy lacks that guard,
    # so it checks the bounds instead. An index from data must fail, and is never guarded.
    ranges, conditions = Ranges(cursor.all_loops), list[Expr]()
    for load in ir.collect(store, ir.Load)[-1:]:
        element = ir.substitute(load.indices, ir.bindings(cursor.node))
        if ir.collect(cursor.node, ir.Call) and not IndexArithmetic(cursor.func).uses_data(element):
            conditions += bounds_checks(element, load.source.shape, ranges)
    kept, copy = block_for_store(cursor, name, store, cursor.loops[depth or 0 :], conditions)
    if depth is None:
        return nest_over_axes(Cursor(cursor.func, (*cursor.path[:-1], copy)), {}, [])
    return in_serial_copies(kept, copy)


def _with_leading_indices(
    block: Cursor, old: Buffer, new: Buffer, loops: Sequence[ir.Loop]
) -> Stmt:
    """Returns a block that uses an expanded buffer, at the iteration of some loops around it."""
    axes, values, leading = list(block.block.iter_vars), list(block.node.iter_values), []
    for loop in loops:
        n = next((n for n, value in enumerate(values) if value.same_as(loop.loop_var)), len(axes))
        if n == len(axes):
            var = tirx.Var(f"v{loop.loop_var.name}", ir.dtype_of(loop.loop_var))
            axes, values = (
                [*axes, ir.new_axis(var, loop.extent, ir.OPAQUE)],
                [*values, loop.loop_var],
            )
        leading.append(axes[n].var)
        if block.block.init is None and block.written == [old]:
            axes[n] = tirx.IterVar(axes[n].dom, axes[n].var, ir.SPATIAL)
    moved = ir.redirect(block.block, old, new, lambda element: [*leading, *element])
    return update_regions(
        ir.BlockRealize(values, block.node.predicate, ir.replace(moved, iter_vars=axes))
    )


class Reindexing(ScheduleBase):
    """The ``reindex*`` methods of ``Schedule``, and ``expand_buffer``."""

    @primitive
    def expand_buffer(self, block: BlockLike, write_buffer_index: BufferLike) -> None:
        """Give each iteration of the loops around a temporary its own elements of it.

        Before::

            for i in range(8):
                S[0] = 0
                for k in range(16): S[0] += X[i, k]
                Y[i] = S[0]

        After ``expand_buffer("S", 0)``::

            for i in range(8):
                S[i, 0] = 0
                for k in range(16): S[i, 0] += X[i, k]
                Y[i] = S[i, 0]

        It takes the outermost loops of constant length that carry none of the temporary's values.
        Those can then be split among the blocks.
        """
        old = find_buffer(self._inner_block(block), write_buffer_index, "write").buffer
        if old in set(self._func.params):
            raise ScheduleError(f"needs a temporary, and {old.name} is an argument.")
        users = [leaf for leaf in leaf_blocks(self._func, [old]) if ir.accesses(leaf.node, old)]
        private = self._state.analyzed.value_flow.dataflow.allocation_loops(old)
        loops = list(takewhile(lambda loop: ir.constant_int(loop.extent), private))
        if not loops or not all(
            user.scope.is_root and len(user.loops) >= len(loops) for user in users
        ):
            raise ScheduleError(
                f"finds no loop whose iterations could each have their own {old.name}."
            )
        shape = [*(loop.extent for loop in loops), *old.shape]
        if not all(map(ir.constant_int, shape)) or math.prod(map(int, shape)) >= 2**31:
            raise ScheduleError(f"would make {old.name} too large.")
        func, new = self._func, ir.new_buffer(old.name, shape, ir.dtype_of(old), old.scope())
        for user in users:
            func = find_again(func, user).replaced_by(_with_leading_indices(user, old, new, loops))
        self._commit_race_free(with_temporaries(func, new))

    def _add_cache(
        self,
        cursor: Cursor,
        role: str,
        access: LoadOrStore,
        cache: Buffer,
        element: list[Expr],
        depths: Sequence[int | None],
    ) -> Block:
        """Redirect a block's accesses to an element of a cache. Returns the block that copies.

        The copies are placed at the first of the loop depths where they are legal.
        """
        buffer = ir.buffer_of(access)
        name = new_block_name(self._func, str(cache.name))
        fill = tirx.BufferStore(cache, tirx.BufferLoad(buffer, access.indices), element)
        flush = tirx.BufferStore(buffer, tirx.BufferLoad(cache, element), access.indices)

        def redirect(other: LoadOrStore) -> LoadOrStore:
            if not ir.buffer_of(other).same_as(buffer):
                return other
            if isinstance(other, ir.Load):
                return flush.value
            return other if role == "read" else tirx.BufferStore(cache, other.value, element)

        func = cursor.replaced_by(
            update_regions(ir.rewrite(cursor.node, (ir.Load, tirx.BufferStore), redirect))
        )
        moved = find_again(func, cursor)

        def add_copies(depth: int | None, fills: bool) -> None:
            nest = moved.outermost_below(moved.at(moved.loops[depth - 1]) if depth else moved.scope)
            fill_name = name if role == "read" else new_block_name(func, f"{name}_in")
            before = _copy_nest(cursor, fill_name, fill, depth) if fills else None
            after = _copy_nest(cursor, name, flush, depth) if role == "write" else None
            self._commit(with_temporaries(nest.replaced_by(before, nest.node, after), cache))

        choices = (True,) if role == "read" or cursor.reads_prior_value(buffer) else (False, True)
        self._first_legal(
            partial(add_copies, depth, fills) for depth in depths for fills in choices
        )
        return self._block_handle(name)

    @primitive
    def reindex(self, block: BlockLike, buffer: AccessLike) -> Block:
        """Use a buffer through a copy indexed by the block's axes. Returns the copying block.

        Before::

            for i, k in grid(8, 3): Y[i] += X[i + k]

        After ``reindex("Y", "X")``::

            for i, k in grid(8, 3): X_reindex[i, k] = X[i + k]
            for i, k in grid(8, 3): Y[i] += X_reindex[i, k]
        """
        cursor = self._inner_block(block)
        role, _, source = find_buffer(cursor, buffer)
        access = _only_access(cursor, source, role)
        axes = [axis for axis in cursor.block.iter_vars if ir.uses(access.indices, {axis.var})]
        shape, dtype = [axis.dom.min + axis.dom.extent for axis in axes], ir.dtype_of(source)
        cache = new_temporary(self._func, f"{source.name}_reindex", shape, dtype, source.scope())
        depths = [None, *range(1, len(cursor.loops) + 1)]
        return self._add_cache(cursor, role, access, cache, [axis.var for axis in axes], depths)

    def _add_mapped_cache(
        self, role: str, block: BlockLike, index: BufferLike, scope: str, index_map: IndexMapLike
    ) -> Block:
        cursor = self._inner_block(block)
        formula = self._index_function("index_map", index_map, len(cursor.block.iter_vars))
        source, axes = find_buffer(cursor, index, role).buffer, cursor.block.iter_vars
        name = f"{source.name}_{checked_scope(scope).replace('.', '_')}"
        shape = formula.shape_after([axis.dom.min + axis.dom.extent for axis in axes])
        cache = new_temporary(self._func, name, shape, ir.dtype_of(source), scope)
        element = formula.indices([axis.var for axis in axes])
        access = _only_access(cursor, source, role)
        return self._add_cache(cursor, role, access, cache, element, range(len(cursor.loops) + 1))

    @primitive
    def reindex_cache_read(
        self,
        block: BlockLike,
        read_buffer_index: BufferLike,
        storage_scope: str,
        index_map: IndexMapLike,
    ) -> Block:
        """:meth:`cache_read` into a layout that is a function of the block's axes.

        Before::

            for i, j in grid(8, 16): Y[i, j] = X[i, j] * 2

        After ``reindex_cache_read("Y", 0, "local", lambda i, j: (j, i))``::

            for i, j in grid(8, 16): X_local[j, i] = X[i, j]
            for i, j in grid(8, 16): Y[i, j] = X_local[j, i] * 2
        """
        return self._add_mapped_cache("read", block, read_buffer_index, storage_scope, index_map)

    @primitive
    def reindex_cache_write(
        self,
        block: BlockLike,
        write_buffer_index: BufferLike,
        storage_scope: str,
        index_map: IndexMapLike,
    ) -> Block:
        """:meth:`cache_write` into a layout that is a function of the block's axes.

        Before::

            for i, j in grid(8, 16): Y[i, j] = X[i, j] * 2

        After ``reindex_cache_write("Y", 0, "local", lambda i, j: (j, i))``::

            for i, j in grid(8, 16): Y_local[j, i] = X[i, j] * 2
            for i, j in grid(8, 16): Y[i, j] = Y_local[j, i]
        """
        return self._add_mapped_cache("write", block, write_buffer_index, storage_scope, index_map)
