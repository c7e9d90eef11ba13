"""Primitives that keep a copy of a buffer, in another memory or another shape."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import ScheduleError, unknown_name
from tilewright.programs.ir import Buffer, Expr, Func, Stmt
from tilewright.programs.lowering.block_lowering import lower_blocks

from .core import tvm_bridge
from .core.cursor import Cursor, allocating, new_block_name, new_temporary, refind, refreshed
from .core.handles import Block, Loop
from .core.legality import check_races
from .core.loop_alignment import inside
from .core.state import Version, primitive, whole_number
from .placement import Placement

_Way = Callable[[], list[Block]]
_SCOPES = ("global", "shared", "local", "warp", "wmma")


def checked_scope(scope: Any) -> str:
    if not isinstance(scope, str) or scope.partition(".")[0] not in _SCOPES:
        raise ScheduleError(f"names an {unknown_name('storage scope', scope, _SCOPES)}")
    return scope


def copy_nest(
    name: str,
    source: Buffer,
    target: Buffer,
    within: Stmt | None = None,
    outer: Sequence[ir.Loop] = (),
) -> Stmt:
    """A nest that copies a buffer, or the box of it that a statement touches in either."""
    ranges, touched = Ranges(outer), []
    if within is not None and (opened := lower_blocks(within, ranges, {})) is not None:
        touched = [a.indices for buffer in (source, target) for a in ir.accesses(opened, buffer)]
    own = {loop.loop_var for loop in ir.collect(within, tirx.For)} if touched else set()
    loops, axes, values = [], [], []
    for dim, size in enumerate(source.shape):
        start: Expr = 0
        extent, limit = size, ir.constant_int(size)
        window = ranges.window([indices[dim] for indices in touched], own)
        if window is not None and limit and not window[0].terms:
            start = max(window[0].offset, 0)
            extent = max(min(window[0].offset + window[1], limit) - start, 1)
        elif window is not None and limit and window[1] < limit:
            start, extent = window[0].expr(), window[1]
        loops.append((tirx.Var(f"ax{dim}", ir.dtype_of(size)), extent))
        ranges.bind(*loops[-1])
        axes.append(ir.new_axis(tirx.Var(f"v{dim}", ir.dtype_of(size)), size))
        values.append(loops[-1][0] + start)
    cell = [axis.var for axis in axes]
    copy = tirx.BufferStore(target, tirx.BufferLoad(source, cell), cell)
    return ir.grid(
        loops, ir.new_block(name, axes, values, copy, inside(values, source.shape, ranges))
    )


def _staged(
    around: Cursor,
    users: Sequence[Cursor],
    buffer: Buffer,
    scope: str,
    copies_in: bool,
    copies_out: bool,
) -> tuple[Func, list[str]]:
    """Send the users' accesses to a cache that is filled before a statement, and emptied after."""
    func, dtype = around.func, ir.dtype_of(buffer)
    wanted = f"{buffer.name}_{scope.replace('.', '_')}"
    cache = new_temporary(func, wanted, buffer.shape, dtype, scope)

    def move(stmt: Stmt) -> Stmt:
        if any(stmt.same_as(user.node) for user in users):
            if copies_out:
                return ir.redirect(stmt, buffer, cache)
            return ir.rewrite(stmt, ir.Load, lambda load: ir.redirect(load, buffer, cache))
        return ir.map_children(stmt, move)

    moved, names = move(around.node), []
    parts = [moved]
    if copies_in:
        names.append(new_block_name(func, f"{cache.name}_in" if copies_out else str(cache.name)))
        parts.insert(0, copy_nest(names[-1], buffer, cache, moved, around.all_loops))
    if copies_out:
        names.append(new_block_name(func, str(cache.name)))
        parts.append(copy_nest(names[-1], cache, buffer, moved, around.all_loops))
    return allocating(around.replaced_by(refreshed(ir.sequence(parts))), cache), names


class Caching(Placement):
    def _by_tvm(self, name: str, *args: Any) -> list[Block]:
        func, made = tvm_bridge.run(self._func, name, *args)
        self._commit(func)
        return [self._block_handle(made)]

    def _stagings(
        self,
        users: Sequence[Cursor],
        buffer: Buffer,
        scope: str,
        copies_out: bool,
        always_fills: bool = False,
    ) -> Iterator[_Way]:
        """Ways to cache a buffer for some blocks, from around their nest inwards."""

        def stage(around: Cursor, moved: Sequence[Cursor], copies_in: bool) -> list[Block]:
            func, names = _staged(around, moved, buffer, scope, copies_in, copies_out)
            self._commit(func)
            return [self._block_handle(name) for name in names]

        first = users[0]
        nest = first.outermost_below(first.scope)
        if not all(user.is_within(nest) for user in users):
            nest = Cursor(first.func, (*first.scope.path, first.scope.block.body))
        must_fill = always_fills or not copies_out or first.builds_on(buffer)
        fills = (True,) if must_fill else (False, True)
        # A reduction's initial value may come from another block of the nest.
        shares = copies_out and len(ir.accesses(nest.node, buffer)) > len(
            ir.accesses(first.node, buffer)
        )
        if shares and must_fill and not always_fills:
            yield partial(stage, nest, [nest], False)
        yield from (partial(stage, nest, users, copies_in) for copies_in in fills)
        if shares:
            yield from (partial(stage, nest, [nest], copies_in) for copies_in in fills)
        for loop in map(first.at, first.loops):
            inner = first.outermost_below(loop)
            if all(user.is_within(inner) for user in users):
                yield from (partial(stage, inner, users, copies_in) for copies_in in fills)

    @primitive
    def cache_read(
        self,
        block: Block | str,
        read_buffer_index: int | str,
        storage_scope: str,
        consumer_blocks: Sequence[Block | str] | None = None,
    ) -> Block:
        """Read a buffer through a copy in another storage scope. Gives the block that copies.

        Before::

            for i in range(8): Y[i] = X[i] * 2

        After ``cache_read("Y", 0, "local")``::

            for ax0 in range(8): X_local[ax0] = X[ax0]
            for i in range(8): Y[i] = X_local[i] * 2
        """
        site, scope = self._inner_block(block), checked_scope(storage_scope)
        _, index, buffer = self._buffer(site, read_buffer_index, "read")
        consumers = [self._inner_block(other) for other in consumer_blocks or ()]
        by_tvm = partial(self._by_tvm, "cache_read", site, index, scope, consumers)
        own = self._stagings(consumers or [site], buffer, scope, False)
        # TVM crashes on a consumer that writes the buffer too.
        writes_too = any(buffer in set(consumer.written) for consumer in consumers)
        return self._first_legal(own if writes_too else [by_tvm, *own])[-1]

    @primitive
    def cache_write(
        self,
        block: Block | str,
        write_buffer_index: int | str,
        storage_scope: str,
        consumer_blocks: Sequence[Block | str] | None = None,
    ) -> Block:
        """Write a buffer through a copy in another storage scope. Gives the block that copies back.

        Before::

            for i in range(8): Y[i] = X[i] * 2

        After ``cache_write("Y", 0, "local")``::

            for i in range(8): Y_local[i] = X[i] * 2
            for ax0 in range(8): Y[ax0] = Y_local[ax0]

        If the block builds on the buffer's contents, as in ``Y += ...``, they are copied in first.
        """
        site, scope = self._inner_block(block), checked_scope(storage_scope)
        _, index, buffer = self._buffer(site, write_buffer_index, "write")
        consumers = [self._inner_block(other) for other in consumer_blocks or ()]
        by_tvm: _Way = partial(self._by_tvm, "cache_write", site, index, scope, consumers)
        own = self._stagings([site], buffer, scope, True)
        return self._first_legal([by_tvm, *own])[-1]

    @primitive
    def cache_inplace(
        self, block: Block | str, read_buffer_index: int | str, storage_scope: str
    ) -> list[Block]:
        """Update a buffer in a copy. Gives the block that copies in, and the one that copies back.

        Before::

            for i in range(8): Y[i] += X[i]

        After ``cache_inplace("Y", 0, "local")``::

            for ax0 in range(8): Y_local[ax0] = Y[ax0]
            for i in range(8): Y_local[i] += X[i]
            for ax0 in range(8): Y[ax0] = Y_local[ax0]
        """
        site, scope = self._inner_block(block), checked_scope(storage_scope)
        buffer = self._buffer(site, read_buffer_index, "read")[2]
        if buffer not in set(site.written):
            raise ScheduleError(f'needs "{site.name}" to write {buffer.name} too. Try cache_read.')
        return self._first_legal(self._stagings([site], buffer, scope, True, always_fills=True))

    @primitive
    def read_at(
        self, loop: Loop, block: Block | str, read_buffer_index: int | str, storage_scope: str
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
        self, loop: Loop, block: Block | str, write_buffer_index: int | str, storage_scope: str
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
    def cache_index(
        self, block: Block | str, storage_scope: str, cse_thresh: int = 0
    ) -> list[Block]:
        """Look up a block's index arithmetic in tables. Gives the blocks that fill them.

        Before::

            for i, j in grid(8, 16): Y[i, j] = X[i // 2, j]

        After ``cache_index("Y", "global")``::

            for ax0 in range(8): index_var_0[ax0] = ax0 // 2
            for i, j in grid(8, 16): Y[i, j] = X[index_var_0[i], j]
        """
        site, threshold = self._inner_block(block), whole_number(cse_thresh, "cse_thresh", 0)
        func, scope = self._func, checked_scope(storage_scope)
        names: list[str] = []
        for index in _worth_a_table(site, threshold):
            axes = [axis for axis in site.block.iter_vars if ir.uses(index, {axis.var})]
            shape, cell = [a.dom.min + a.dom.extent for a in axes], [a.var for a in axes]
            table = new_temporary(func, f"index_var_{len(names)}", shape, ir.dtype_of(index), scope)
            loops = [(tirx.Var(f"ax{n}", ir.dtype_of(size)), size) for n, size in enumerate(shape)]
            names.append(new_block_name(func, f"index_{len(names)}"))
            fill = ir.new_block(
                names[-1],
                [ir.new_axis(var, size) for var, size in zip(cell, shape, strict=True)],
                [var for var, _ in loops],
                tirx.BufferStore(table, index, cell),
            )
            reader = refind(func, site)
            func = reader.replaced_by(
                refreshed(_looking_up(reader.node, index, table[tuple(cell)]))
            )
            body = ir.sequence(
                [ir.with_fresh_variables(ir.grid(loops, fill)), func.body.block.body]
            )
            func = ir.with_root(func, body, [*ir.temporaries(func), table])
        check_races(Version(func).meaning)
        self._accept(func)
        return [self._block_handle(name) for name in names]


def _worth_a_table(site: Cursor, threshold: int) -> list[Expr]:
    """The indices of a block's operands that divide, or that it repeats often enough."""
    own, written = {axis.var for axis in site.block.iter_vars}, set(site.written)
    loads = [load for load in ir.collect(site.block.body, ir.Load) if load.source not in written]
    indices = [
        i for load in loads for i in load.indices if ir.operands(i) and ir.variables(i) <= own
    ]
    chosen: list[Expr] = []
    for index in indices:
        repeats = sum(ir.same(index, other) for other in indices)
        is_costly = not Ranges().linear(index).is_affine or 0 < threshold <= repeats
        if is_costly and not any(ir.same(index, other) for other in chosen):
            chosen.append(index)
    return chosen


def _looking_up(stmt: Stmt, index: Expr, entry: Expr) -> Stmt:
    written = {store.buffer for store in ir.collect(stmt, tirx.BufferStore)}

    def rule(load: Expr) -> Expr:
        indices = [entry if ir.same(at, index) else at for at in load.indices]
        return load if load.source in written else ir.with_operands(load, indices)

    return ir.rewrite(stmt, ir.Load, rule)
