"""The primitive that moves a whole loop nest into a consumer's loop."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges, narrows
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr, Stmt, Store, Var

from .core.arguments import BlockLike
from .core.base import ScheduleBase
from .core.cursor import Cursor, blocks_inside, find_again
from .core.handles import Loop
from .core.recording import primitive
from .core.refusals import loop_label


@dataclass(frozen=True)
class _Interval:
    """The values of a loop's variable that are needed: ``size`` of them, from ``start`` on."""

    start: Linear
    size: int

    def union(self, other: "_Interval | None") -> "_Interval | None":
        if other is None or self.start.terms != other.start.terms:
            return None
        low = min(self.start.offset, other.start.offset)
        high = max(self.start.offset + self.size, other.start.offset + other.size)
        return _Interval(Linear(self.start.terms, low), high - low)


def _in_loop_variables(block: Cursor, indices: Sequence[Expr]) -> list[Expr]:
    for stmt in reversed(block.path[1:]):
        if isinstance(stmt, ir.BlockRealize) and stmt.block.iter_vars:
            indices = ir.substitute(indices, ir.bindings(stmt))
    return list(indices)


def _reads_of(reader: Cursor, store: Store, inner: set[Var], ranges: Ranges) -> list[list[Expr]]:
    """Returns the indices at which a block reads what a store writes. It may add to ``inner``."""
    whole = {}
    for axis in reader.block.iter_vars:
        # The loops of a ragged tile reach past the end of their axis, but the block does not.
        window = ranges.window(_in_loop_variables(reader, [axis.var]), inner)
        extent = ir.constant_int(axis.dom.extent)
        if window and extent and window[1] > extent and ir.constant_int(axis.dom.min) == 0:
            whole[axis.var] = var = tirx.Var(axis.var.name, ir.dtype_of(axis.var))
            ranges.bind(var, extent)
            inner.add(var)
    loads = reader.loads(store.buffer)
    return [_in_loop_variables(reader, ir.substitute(load.indices, whole)) for load in loads]


def _joined(indices: Sequence[Expr], sizes: Sequence[Expr], ranges: Ranges) -> Expr:
    """Returns the one index that stands for some neighbouring ones."""
    flat = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = flat * size + index
    form = ranges.flat_index(indices, sizes) if indices[1:] else None
    return flat if form is None else form.expr(ir.dtype_of(flat))


def _needed_by(
    readers: Sequence[Cursor], writer: Cursor, store: Store, inner: set[Var], ranges: Ranges
) -> dict[Var, _Interval] | None:
    """Returns the intervals of the writer's loops that cover what some blocks read of a store.

    Only the leading term of each index is narrowed. Returns None if they read nothing.
    """
    reads = [at for reader in readers for at in _reads_of(reader, store, inner, ranges)]
    if not reads:
        return None
    needed, shape = {}, ir.listed(store.buffer.shape)
    for run, form in ranges.affine_dimensions(_in_loop_variables(writer, store.indices), shape):
        window = ranges.window([_joined(at[run], shape[run], ranges) for at in reads], inner)
        if window is None or not form.is_affine or max(form.terms.values(), default=0) <= 0:
            continue
        var, stride = max(form.terms.items(), key=lambda term: term[1])
        low, high = ranges.bounds(form - Linear({var: stride}))
        if high - low < stride:
            start, remainder = ranges.divide(window[0] - low, stride)
            size = (ranges.bounds(remainder)[1] + window[1] - 1) // stride + 1
            needed[var] = _Interval(start, size)
    return needed


def _narrowed(nest: Stmt, loop: ir.Loop, interval: _Interval, ranges: Ranges) -> Stmt:
    """Returns a nest in which one loop runs only over an interval, within its old range."""
    extent = ir.constant_int(loop.extent)
    if not narrows(interval.size, loop.extent):
        return nest
    var, (low, high) = loop.loop_var, ranges.bounds(interval.start)
    value = ir.cast((interval.start + Linear({var: 1})).expr(ir.dtype_of(var)), ir.dtype_of(var))
    may_overrun = extent is None or high + interval.size > extent
    guards = [value >= 0] * (low < 0) + [value < loop.extent] * may_overrun

    def rule(stmt: Stmt) -> Stmt:
        if isinstance(stmt, tirx.For) and stmt.loop_var.same_as(var):
            return ir.replace(stmt, extent=ir.cast(interval.size, ir.dtype_of(var)))
        if not isinstance(stmt, ir.BlockRealize):
            return stmt
        values, predicate = (
            ir.substitute(part, {var: value}) for part in (stmt.iter_values, stmt.predicate)
        )
        return ir.replace(stmt, iter_values=values, predicate=ir.all_of([predicate, *guards]))

    return ir.transform(nest, rule)


def _only_blocks_use(loop: ir.Loop) -> bool:
    """Whether a loop's variable reaches its body only through the axes and predicates of blocks."""
    blocks = ir.blocks_in(loop.body)
    controls = [inner.extent for inner in ir.collect(loop.body, tirx.For)]
    controls += [test.condition for test in ir.collect(loop.body, (tirx.IfThenElse, tirx.While))]
    is_flat = all(len(ir.blocks_in(block)) == 1 for block in blocks)
    return is_flat and not ir.uses([*controls, *(b.block for b in blocks)], {loop.loop_var})


class NestPlacement(ScheduleBase):
    """The ``compute_nest_at`` method of ``Schedule``, which TVM does not have."""

    @primitive
    def compute_nest_at(self, block: BlockLike, loop: Loop) -> None:
        """:meth:`compute_at` for a block's whole nest, which keeps its loops and its other blocks.

        Before::

            for i in range(64):
                for k in range(16): S[i] += X[i, k]
                P[i] = relu(S[i])
            for i_0, i_1 in grid(8, 8): Y[i_0 * 8 + i_1] = P[i_0 * 8 + i_1] + 1

        After ``compute_nest_at("S", i_0)``::

            for i_0 in range(8):
                for i in range(8):
                    for k in range(16): S[i_0 * 8 + i] += X[i_0 * 8 + i, k]
                    P[i_0 * 8 + i] = relu(S[i_0 * 8 + i])
                for i_1 in range(8): Y[i_0 * 8 + i_1] = P[i_0 * 8 + i_1] + 1

        Each loop around all of the nest's blocks shrinks to what one iteration reads, and its
        handle stays valid.
        """
        cursor, target = self._inner_block(block), self._loop(loop)
        nest = cursor.outermost_below(cursor.scope)
        if target.is_within(nest) or target.scope.name != cursor.scope.name:
            raise ScheduleError(
                f'needs a loop of another nest beside "{cursor.name}", unlike {loop_label(target)}.'
            )
        writers = [c for c in nest.inside() if isinstance(c.node, ir.BlockRealize)]
        readers = [c for c in blocks_inside(target) if nest.feeds(c) and not blocks_inside(c)]
        if not readers:
            raise ScheduleError(
                f'needs a loop around a consumer of "{cursor.name}", unlike {loop_label(target)}.'
            )
        inner = ir.collect(target.node.body, tirx.For)
        ranges = Ranges([*target.all_loops, target.node, *reversed(inner)])
        for own in reversed(ir.collect(nest.node, tirx.For)):
            ranges.enter(own)
        variables = {o.loop_var for o in inner}
        found = [_needed_by(readers, w, s, variables, ranges) for w in writers for s in w.stores]
        first, *others = (needed for needed in found if needed is not None)
        moved, writes_argument = nest.node, not set(nest.written).isdisjoint(self._func.params)
        for own in cursor.loops:
            interval = first.get(own.loop_var)
            for needed in others:
                interval = interval and interval.union(needed.get(own.loop_var))
            is_around_all = len(ir.blocks_in(own)) == len(writers)
            # An argument must be written in full, and not only where the readers look.
            is_needed_whole = interval and writes_argument and not interval.start.terms
            if interval and is_around_all and _only_blocks_use(own) and not is_needed_whole:
                moved = _narrowed(moved, own, interval, ranges)
        func = nest.replaced_by()
        reader = find_again(func, readers[0]).outermost_below(find_again(func, target))
        self._commit(reader.preceded_by(moved))
