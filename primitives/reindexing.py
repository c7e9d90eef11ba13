"""Primitives that keep a copy of a buffer whose layout follows a block's axes."""

from functools import partial
from typing import Any

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Expr, Stmt

from .caching import checked_scope
from .core.cursor import Cursor, allocating, new_block_name, new_temporary, refind, refreshed
from .core.handles import Block
from .core.loop_alignment import copies_of, inside, over_axes, storing_block
from .core.state import Core, primitive


def _only_access(site: Cursor, buffer: Buffer, role: str) -> Any:
    accesses = ir.accesses(site.node, buffer)
    if role == "read":
        accesses = [access for access in accesses if isinstance(access, ir.Load)]
    inner = {loop.loop_var for loop in ir.collect(site.node, tirx.For)}
    if not all(ir.same(access.indices, accesses[0].indices) for access in accesses) or ir.uses(
        accesses[0].indices, inner
    ):
        raise ScheduleError(
            f'needs "{site.name}" to touch one cell of {buffer.name} at a time. Try cache_{role}.'
        )
    return accesses[0]


def _copy_nest(site: Cursor, name: str, store: Stmt, depth: int | None) -> Stmt:
    """Loops that run a store for a block's points: all, or those inside its first loops."""
    # The block may read under a test, as padding does, which the copy does not have.
    ranges, conditions = Ranges(site.all_loops), list[Expr]()
    for load in ir.collect(store, ir.Load)[-1:]:
        cell = ir.substitute(load.indices, ir.bindings(site.node))
        conditions += (
            inside(cell, load.source.shape, ranges) if ir.collect(site.node, ir.Call) else []
        )
    kept, copy = storing_block(site, name, store, site.loops[depth or 0 :], conditions)
    if depth is None:
        return over_axes(Cursor(site.func, (*site.path[:-1], copy)), {}, [])
    return copies_of(kept, copy)


class Reindexing(Core):
    def _reindexed(
        self,
        site: Cursor,
        role: str,
        access: Any,
        cache: Buffer,
        cell: list[Expr],
        depths: list[Any],
    ) -> Block:
        """Send a block's accesses to a cell of a cache, copied at the first depth that is legal."""
        buffer = ir.buffer_of(access)
        name = new_block_name(self._func, str(cache.name))
        fill = tirx.BufferStore(cache, tirx.BufferLoad(buffer, access.indices), cell)
        flush = tirx.BufferStore(buffer, tirx.BufferLoad(cache, cell), access.indices)

        def move(other: Any) -> Any:
            if not ir.buffer_of(other).same_as(buffer):
                return other
            if isinstance(other, ir.Load):
                return flush.value
            return other if role == "read" else tirx.BufferStore(cache, other.value, cell)

        func = site.replaced_by(refreshed(ir.rewrite(site.node, (ir.Load, tirx.BufferStore), move)))
        moved = refind(func, site)

        def stage(depth: int | None, fills: bool) -> None:
            nest = moved.outermost_below(moved.at(moved.loops[depth - 1]) if depth else moved.scope)
            filler = name if role == "read" else new_block_name(func, f"{name}_in")
            before = _copy_nest(site, filler, fill, depth) if fills else None
            after = _copy_nest(site, name, flush, depth) if role == "write" else None
            self._commit(allocating(nest.replaced_by(before, nest.node, after), cache))

        choices = (True,) if role == "read" or site.builds_on(buffer) else (False, True)
        self._first_legal(partial(stage, depth, fills) for depth in depths for fills in choices)
        return self._block_handle(name)

    @primitive
    def reindex(self, block: Block | str, buffer: tuple[str, int] | str) -> Block:
        """Use a buffer through a copy that is indexed by the block's own axes.

        Before::

            for i, k in grid(8, 3): Y[i] += X[i + k]

        After ``reindex("Y", "X")``::

            for i, k in grid(8, 3): X_reindex[i, k] = X[i + k]
            for i, k in grid(8, 3): Y[i] += X_reindex[i, k]
        """
        site = self._inner_block(block)
        role, _, source = self._buffer(site, buffer)
        access = _only_access(site, source, role)
        axes = [axis for axis in site.block.iter_vars if ir.uses(access.indices, {axis.var})]
        shape, dtype = [axis.dom.min + axis.dom.extent for axis in axes], ir.dtype_of(source)
        cache = new_temporary(self._func, f"{source.name}_reindex", shape, dtype, source.scope())
        depths = [None, *range(1, len(site.loops) + 1)]
        return self._reindexed(site, role, access, cache, [axis.var for axis in axes], depths)

    def _mapped_cache(
        self, role: str, block: Block | str, index: int | str, scope: str, index_map: Any
    ) -> Block:
        site = self._inner_block(block)
        formula = self._formula("index_map", index_map, len(site.block.iter_vars))
        source, axes = self._buffer(site, index, role)[2], site.block.iter_vars
        name = f"{source.name}_{checked_scope(scope).replace('.', '_')}"
        shape = formula.shape_after([axis.dom.min + axis.dom.extent for axis in axes])
        cache = new_temporary(self._func, name, shape, ir.dtype_of(source), scope)
        cell, access = formula.indices([a.var for a in axes]), _only_access(site, source, role)
        return self._reindexed(site, role, access, cache, cell, list(range(len(site.loops) + 1)))

    @primitive
    def reindex_cache_read(
        self, block: Block | str, read_buffer_index: int | str, storage_scope: str, index_map: Any
    ) -> Block:
        """:meth:`cache_read` into a layout that is a function of the block's axes.

        Before::

            for i, j in grid(8, 16): Y[i, j] = X[i, j] * 2

        After ``reindex_cache_read("Y", 0, "local", lambda i, j: (j, i))``::

            for i, j in grid(8, 16): X_local[j, i] = X[i, j]
            for i, j in grid(8, 16): Y[i, j] = X_local[j, i] * 2
        """
        return self._mapped_cache("read", block, read_buffer_index, storage_scope, index_map)

    @primitive
    def reindex_cache_write(
        self, block: Block | str, write_buffer_index: int | str, storage_scope: str, index_map: Any
    ) -> Block:
        """:meth:`cache_write` into a layout that is a function of the block's axes.

        Before::

            for i, j in grid(8, 16): Y[i, j] = X[i, j] * 2

        After ``reindex_cache_write("Y", 0, "local", lambda i, j: (j, i))``::

            for i, j in grid(8, 16): Y_local[j, i] = X[i, j] * 2
            for i, j in grid(8, 16): Y[i, j] = Y_local[j, i]
        """
        return self._mapped_cache("write", block, write_buffer_index, storage_scope, index_map)
