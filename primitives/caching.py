"""Primitives that access a buffer through a copy in another storage scope, or tabulate indices."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Expr, Func, Stmt
from tilewright.programs.lowering.block_lowering import lower_blocks

from .core.arguments import (
    BlockLike,
    BufferLike,
    checked_int,
    checked_list,
    checked_scope,
    find_buffer,
)
from .core.cursor import (
    Cursor,
    find_again,
    new_block_name,
    new_temporary,
    update_regions,
    with_temporaries,
)
from .core.handles import Block, Loop
from .core.loop_alignment import bounds_checks, distinct
from .core.recording import primitive
from .placement import Placement

_CacheAttempt = Callable[[], list[Block]]
"""One way to add a cache. It commits the function, and returns the blocks that copy."""


def copy_nest(
    name: str,
    source: Buffer,
    target: Buffer,
    within: Stmt | None = None,
    outer: Sequence[ir.Loop] = (),
) -> Stmt:
    """Returns a loop nest that copies one buffer to another of the same shape.

    Given a statement ``within`` and the loops around it, the nest copies only the region that this
    statement accesses in either buffer.
    """
    ranges, accessed = Ranges(outer), []
    if within is not None and (lowered := lower_blocks(within, ranges, {})) is not None:
        accessed = [a.indices for buffer in (source, target) for a in ir.accesses(lowered, buffer)]
    inner_vars = {loop.loop_var for loop in ir.collect(within, tirx.For)} if accessed else set()
    loops, axes, values = [], [], []
    for dim, size in enumerate(source.shape):
        start: Expr = 0
        extent, limit = size, ir.constant_int(size)
        window = ranges.window([indices[dim] for indices in accessed], inner_vars)
        if window is not None and limit and not window[0].terms:
            start = max(window[0].offset, 0)
            extent = max(min(window[0].offset + window[1], limit) - start, 1)
        elif window is not None and limit and window[1] < limit:
            start, extent = window[0].expr(), window[1]
        loops.append((tirx.Var(f"ax{dim}", ir.dtype_of(size)), extent))
        ranges.bind(*loops[-1])
        axes.append(ir.new_axis(tirx.Var(f"v{dim}", ir.dtype_of(size)), size))
        values.append(loops[-1][0] + start)
    element = [axis.var for axis in axes]
    copy = tirx.BufferStore(target, tirx.BufferLoad(source, element), element)
    return ir.grid(
        loops, ir.new_block(name, axes, values, copy, bounds_checks(values, source.shape, ranges))
    )


def _with_cache(
    around: Cursor,
    users: Sequence[Cursor],
    buffer: Buffer,
    scope: str,
    copies_in: bool,
    copies_out: bool,
) -> tuple[Func, list[str]]:
    """Redirect the users' accesses to a cache, with copies before and after ``around``.

    Without ``copies_out``, only loads are redirected. Returns the function and the names of the
    blocks that copy.
    """
    func, dtype = around.func, ir.dtype_of(buffer)
    wanted = f"{buffer.name}_{scope.replace('.', '_')}"
    cache = new_temporary(func, wanted, buffer.shape, dtype, scope)

    def redirect(stmt: Stmt) -> Stmt:
        if any(stmt.same_as(user.node) for user in users):
            if copies_out:
                return ir.redirect(stmt, buffer, cache)
            return ir.rewrite(stmt, ir.Load, lambda load: ir.redirect(load, buffer, cache))
        return ir.map_children(stmt, redirect)

    moved, names = redirect(around.node), []
    parts = [moved]
    if copies_in:
        names.append(new_block_name(func, f"{cache.name}_in" if copies_out else str(cache.name)))
        parts.insert(0, copy_nest(names[-1], buffer, cache, moved, around.all_loops))
    if copies_out:
        names.append(new_block_name(func, str(cache.name)))
        parts.append(copy_nest(names[-1], cache, buffer, moved, around.all_loops))
    return with_temporaries(around.replaced_by(update_regions(ir.sequence(parts))), cache), names


class Caching(Placement):
    """The ``cache_*``, ``read_at`` and ``write_at`` methods of ``Schedule``."""

    def _cache_by_tvm(self, primitive: str, *args: object) -> list[Block]:
        name = self._commit_by_tvm(primitive, *args)
        # Inside a block that holds others, TVM may size the cache by that block's axes.
        shapes = [size for b in ir.temporaries(self._func) for size in b.shape]
        if used := {var for size in shapes for var in ir.variables(size)}:
            axes = {
                var for realize in ir.blocks_in(self._func.body) for var in ir.bindings(realize)
            }
            if used & axes:
                raise ScheduleError("the size of the cache would depend on a block's axis.")
        return [self._block_handle(name)]

    def _consumers(self, blocks: Sequence[BlockLike] | None) -> list[Cursor]:
        return list(map(self._inner_block, checked_list(blocks or (), "consumer blocks")))

    def _cache_attempts(
        self,
        users: Sequence[Cursor],
        buffer: Buffer,
        scope: str,
        copies_out: bool,
        always_fills: bool = False,
    ) -> Iterator[_CacheAttempt]:
        """Yields our own ways to cache a buffer for some blocks, the preferred ones first.

        The copies go around the whole nest if they can, and otherwise into ever deeper loops. A
        cache that is written is filled first only if it has to be.
        """

        def add_cache(around: Cursor, moved: Sequence[Cursor], copies_in: bool) -> list[Block]:
            func, names = _with_cache(around, moved, buffer, scope, copies_in, copies_out)
            self._commit(func)
            return [self._block_handle(name) for name in names]

        first = users[0]
        nest = first.outermost_below(first.scope)
        if not all(user.is_within(nest) for user in users):
            nest = Cursor(first.func, (*first.scope.path, first.scope.block.body))
        must_fill = always_fills or not copies_out or first.reads_prior_value(buffer)
        fills = (True,) if must_fill else (False, True)
        # Another block of the nest may write a reduction's initial value. The whole nest can then
        # use the cache.
        in_nest, in_block = (len(ir.accesses(part.node, buffer)) for part in (nest, first))
        nest_uses_it = copies_out and in_nest > in_block
        if nest_uses_it and must_fill and not always_fills:
            yield partial(add_cache, nest, [nest], False)
        yield from (partial(add_cache, nest, users, copies_in) for copies_in in fills)
        if nest_uses_it:
            yield from (partial(add_cache, nest, [nest], copies_in) for copies_in in fills)
        for loop in map(first.at, first.loops):
            inner = first.outermost_below(loop)
            if all(user.is_within(inner) for user in users):
                yield from (partial(add_cache, inner, users, copies_in) for copies_in in fills)

    @primitive
    def cache_read(
        self,
        block: BlockLike,
        read_buffer_index: BufferLike,
        storage_scope: str,
        consumer_blocks: Sequence[BlockLike] | None = None,
    ) -> Block:
        """Read a buffer through a copy in another storage scope. Returns the block that copies.

        Before::

            for i in range(8): Y[i] = X[i] * 2

        After ``cache_read("Y", 0, "local")``::

            for ax0 in range(8): X_local[ax0] = X[ax0]
            for i in range(8): Y[i] = X_local[i] * 2

        If ``consumer_blocks`` are given, those read the copy.
        """
        cursor, scope = self._inner_block(block), checked_scope(storage_scope)
        _, index, buffer = find_buffer(cursor, read_buffer_index, "read")
        consumers = self._consumers(consumer_blocks)
        by_tvm = partial(self._cache_by_tvm, "cache_read", cursor, index, scope, consumers)
        ours = self._cache_attempts(consumers or [cursor], buffer, scope, False)
        # TVM crashes on a consumer that writes the buffer too.
        writes_too = any(buffer in set(consumer.written) for consumer in consumers)
        return self._first_legal(ours if writes_too else [by_tvm, *ours])[-1]

    @primitive
    def cache_write(
        self,
        block: BlockLike,
        write_buffer_index: BufferLike,
        storage_scope: str,
        consumer_blocks: Sequence[BlockLike] | None = None,
    ) -> Block:
        """Write a buffer through a copy in another storage scope. Returns the copying block.

        Before::

            for i in range(8): Y[i] = X[i] * 2

        After ``cache_write("Y", 0, "local")``::

            for i in range(8): Y_local[i] = X[i] * 2
            for ax0 in range(8): Y[ax0] = Y_local[ax0]

        If the block reads the buffer's earlier contents, as ``Y += ...`` does, they are copied in
        first.
        """
        cursor, scope = self._inner_block(block), checked_scope(storage_scope)
        _, index, buffer = find_buffer(cursor, write_buffer_index, "write")
        consumers = self._consumers(consumer_blocks)
        by_tvm: _CacheAttempt = partial(
            self._cache_by_tvm, "cache_write", cursor, index, scope, consumers
        )
        return self._first_legal([by_tvm, *self._cache_attempts([cursor], buffer, scope, True)])[-1]

    @primitive
    def cache_inplace(
        self, block: BlockLike, read_buffer_index: BufferLike, storage_scope: str
    ) -> list[Block]:
        """Update a buffer in a copy. Returns the blocks that copy in and out.

        Before::

            for i in range(8): Y[i] += X[i]

        After ``cache_inplace("Y", 0, "local")``::

            for ax0 in range(8): Y_local[ax0] = Y[ax0]
            for i in range(8): Y_local[i] += X[i]
            for ax0 in range(8): Y[ax0] = Y_local[ax0]
        """
        cursor, scope = self._inner_block(block), checked_scope(storage_scope)
        buffer = find_buffer(cursor, read_buffer_index, "read").buffer
        if buffer not in set(cursor.written):
            raise ScheduleError(
                f'needs "{cursor.name}" to write {buffer.name} too. Try cache_read.'
            )
        return self._first_legal(
            self._cache_attempts([cursor], buffer, scope, True, always_fills=True)
        )

    @primitive
    def read_at(
        self, loop: Loop, block: BlockLike, read_buffer_index: BufferLike, storage_scope: str
    ) -> Block:
        """:meth:`cache_read`, with the copy made in each iteration of a loop.

        Before::

            for i, j in grid(8, 16): Y[i, j] = X[i, j] * 2

        After ``read_at(i, "Y", 0, "local")``::

            for i in range(8):
                for ax0 in range(16): X_local[i, ax0] = X[i, ax0]
                for j in range(16): Y[i, j] = X_local[i, j] * 2
        """
        copy = self.cache_read(block, read_buffer_index, storage_scope, [block])
        self.compute_at(copy, loop)
        return copy

    @primitive
    def write_at(
        self, loop: Loop, block: BlockLike, write_buffer_index: BufferLike, storage_scope: str
    ) -> Block:
        """:meth:`cache_write`, with the copy written back in each iteration of a loop.

        Before::

            for i, j in grid(8, 16): Y[i, j] = X[i, j] * 2

        After ``write_at(i, "Y", 0, "local")``::

            for i in range(8):
                for j in range(16): Y_local[i, j] = X[i, j] * 2
                for ax0 in range(16): Y[i, ax0] = Y_local[i, ax0]
        """
        copy = self.cache_write(block, write_buffer_index, storage_scope)
        self.reverse_compute_at(copy, loop)
        return copy

    @primitive
    def cache_index(self, block: BlockLike, storage_scope: str, cse_thresh: int = 0) -> list[Block]:
        """Precompute a block's index arithmetic in tables. Returns the blocks that fill them.

        Before::

            for i, j in grid(8, 16): Y[i, j] = X[i // 2, j]

        After ``cache_index("Y", "global")``::

            for ax0 in range(8): index_var_0[ax0] = ax0 // 2
            for i, j in grid(8, 16): Y[i, j] = X[index_var_0[i], j]

        An index gets a table if it is not affine, or if ``cse_thresh`` is positive and the index
        occurs at least that often.
        """
        cursor, threshold = self._inner_block(block), checked_int(cse_thresh, "cse_thresh", 0)
        func, scope = self._func, checked_scope(storage_scope)
        names: list[str] = []
        for index in _indices_to_tabulate(cursor, threshold):
            axes = [axis for axis in cursor.block.iter_vars if ir.uses(index, {axis.var})]
            shape, element = [a.dom.min + a.dom.extent for a in axes], [a.var for a in axes]
            table = new_temporary(func, f"index_var_{len(names)}", shape, ir.dtype_of(index), scope)
            loops = [(tirx.Var(f"ax{n}", ir.dtype_of(size)), size) for n, size in enumerate(shape)]
            names.append(new_block_name(func, f"index_{len(names)}"))
            fill = ir.new_block(
                names[-1],
                [ir.new_axis(var, size) for var, size in zip(element, shape, strict=True)],
                [var for var, _ in loops],
                tirx.BufferStore(table, index, element),
            )
            reader = find_again(func, cursor)
            func = reader.replaced_by(
                update_regions(_with_table_lookups(reader.node, index, table[tuple(element)]))
            )
            body = ir.sequence(
                [ir.with_fresh_variables(ir.grid(loops, fill)), func.body.block.body]
            )
            func = ir.with_root(func, body, [*ir.temporaries(func), table])
        self._commit_race_free(func)
        return [self._block_handle(name) for name in names]


def _indices_to_tabulate(cursor: Cursor, threshold: int) -> list[Expr]:
    """Returns the indices of a block's operands that are not affine, or that often repeat."""
    axes, written = {axis.var for axis in cursor.block.iter_vars}, set(cursor.written)
    loads = [load for load in ir.collect(cursor.block.body, ir.Load) if load.source not in written]
    indices = [i for load in loads for i in load.indices if ir.operands(i)]

    def is_costly(index: Expr) -> bool:
        repeats = sum(ir.same(index, other) for other in indices)
        return not Ranges().linear(index).is_affine or 0 < threshold <= repeats

    return [i for i in distinct(indices) if ir.variables(i) <= axes and is_costly(i)]


def _with_table_lookups(stmt: Stmt, index: Expr, entry: Expr) -> Stmt:
    """Returns a statement whose loads of operands use a table's entry in the place of an index."""
    written = {store.buffer for store in ir.collect(stmt, tirx.BufferStore)}

    def rule(load: Expr) -> Expr:
        indices = [entry if ir.same(at, index) else at for at in load.indices]
        return load if load.source in written else ir.with_operands(load, indices)

    return ir.rewrite(stmt, ir.Load, rule)
