"""Primitives that move a block into another block's loops."""

from collections.abc import Callable, Iterator
from functools import partial

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Func

from .core.arguments import BlockLike, checked_int
from .core.cursor import Cursor, blocks_inside, child_blocks, find_again
from .core.handles import Loop
from .core.loop_alignment import aligned_nest, latest_first, nest_over_axes, producer_nest
from .core.recording import primitive
from .fusion import Fusion

INLINE, KEEP_IN_PLACE = "inline", "root"
"""What ``sample_compute_location`` may return instead of a loop: inline the block, or leave it."""


def readers_in(loop: Cursor, producer: Cursor) -> list[Cursor]:
    """Returns the leaf blocks inside a loop or a block that read what a producer writes."""
    leaves = [block for block in blocks_inside(loop) if not blocks_inside(block)]
    return [leaf for leaf in leaves if not leaf.is_within(producer) and producer.feeds(leaf)]


def _writers_in(loop: Cursor, consumer: Cursor) -> list[Cursor]:
    """Returns the outermost blocks inside a loop that write what a consumer reads."""
    return [b for b in child_blocks(loop) if b.name != consumer.name and b.feeds(consumer)]


def _move_block(
    block: Cursor, loop: Cursor, anchor: Cursor, stmt: ir.Stmt, is_before: bool
) -> Func:
    """Returns the function without a block, and with a statement in a loop, beside the anchor."""
    func = block.replaced_by()
    beside = find_again(func, anchor).outermost_below(find_again(func, loop))
    return beside.preceded_by(stmt) if is_before else beside.followed_by(stmt)


class Placement(Fusion):
    """The ``compute_at`` family of ``Schedule``'s methods."""

    def _check_place(self, block: Cursor, loop: Cursor, partners: list[Cursor], role: str) -> None:
        """Refuse a loop that a block cannot move into. It must hold a consumer or a producer."""
        if loop.is_within(block):
            raise ScheduleError(f'got {loop.name}, a loop inside "{block.name}" itself.')
        if not partners:
            raise ScheduleError(
                f'needs a loop around a {role} of "{block.name}", unlike {loop.name}.'
            )
        if block.scope.name != loop.scope.name:
            inner = max(block.scope, loop.scope, key=lambda scope: len(scope.path))
            raise ScheduleError(f'would cross the edge of the block "{inner.name}".')

    @primitive
    def compute_root(self, block: BlockLike) -> None:
        """Take a block out of its loops, and give it one plain loop for each of its axes.

        Before::

            for i in range(8):
                for ax0 in range(16): P[i, ax0] = X[i, ax0] * 2
                for j in range(16): Y[i, j] = P[i, j] + 1

        After ``compute_root("P")``::

            for i, j in grid(8, 16): P[i, j] = X[i, j] * 2
            for i, j in grid(8, 16): Y[i, j] = P[i, j] + 1
        """
        cursor = self._inner_block(block)
        nest, alone = cursor.outermost_below(cursor.scope), nest_over_axes(cursor, {}, [])
        rest = ir.transform(nest.node, lambda stmt: None if stmt.same_as(cursor.node) else stmt)
        orders = (alone, rest), (rest, alone)
        self._first_legal(partial(self._commit, nest.replaced_by(*order)) for order in orders)

    @primitive
    def compute_at(
        self, block: BlockLike, loop: Loop, preserve_unit_loops: bool = False, index: int = -1
    ) -> None:
        """Move a producer into its consumer's loop, to compute just what each iteration reads.

        Before::

            for i, j in grid(8, 16): P[i, j] = X[i, j] * 2
            for i, j in grid(8, 16): Y[i, j] = P[i, j] + 1

        After ``compute_at("P", i)``::

            for i in range(8):
                for ax0 in range(16): P[i, ax0] = X[i, ax0] * 2
                for j in range(16): Y[i, j] = P[i, j] + 1
        """
        if isinstance(loop, Loop) and isinstance(place := self._referent(loop), str):
            if place == INLINE:
                self.compute_inline(block)
            return
        cursor, target = self._inner_block(block), self._loop(loop)
        index, preserve_unit_loops = checked_int(index, "index", -2), bool(preserve_unit_loops)
        readers = readers_in(target, cursor)

        by_tvm = partial(
            self._commit_by_tvm, "compute_at", cursor, target, preserve_unit_loops, index
        )

        def by_region() -> None:
            nest = producer_nest(cursor, readers, target)
            self._commit(_move_block(cursor, target, readers[0], nest, is_before=True))

        places = [other for other in self._all_loops() if readers_in(other, cursor)]
        with self._hinting("Legal places", places, lambda sch, at: sch.compute_at(block, at)):
            self._check_place(cursor, target, readers, "consumer")
            # For shared memory ours goes first, as its region serves all threads of a workgroup.
            # Only TVM's can place the block at a given `index`.
            is_shared = cursor.written[0].scope().startswith("shared") and not preserve_unit_loops
            attempts: list[Callable[[], object]] = (
                [by_region, by_tvm] if is_shared else [by_tvm, by_region]
            )
            self._first_legal(attempts if index < 0 else [by_tvm])

    @primitive
    def reverse_compute_at(
        self, block: BlockLike, loop: Loop, preserve_unit_loops: bool = False, index: int = -1
    ) -> None:
        """Move a consumer into its producer's loop, to use what each iteration has just written.

        Before::

            for i, j in grid(8, 16): P[i, j] = X[i, j] * 2
            for i, j in grid(8, 16): Y[i, j] = P[i, j] + 1

        After ``reverse_compute_at("Y", i)``::

            for i in range(8):
                for j in range(16): P[i, j] = X[i, j] * 2
                for ax0 in range(16): Y[i, ax0] = P[i, ax0] + 1

        A consumer that only overwrites its own output may sit inside a reduction loop, because its
        last execution reads the finished result.
        """
        cursor, target = self._inner_block(block), self._loop(loop)
        index, preserve_unit_loops = checked_int(index, "index", -2), bool(preserve_unit_loops)
        writers = _writers_in(target, cursor)

        def by_elements(writer: Cursor, load: ir.Expr) -> None:
            nest = aligned_nest(writer, len(target.loops) + 1, cursor, load)
            self._commit(_move_block(cursor, target, writers[-1], nest, is_before=False))

        def attempts() -> Iterator[Callable[[], object]]:
            yield partial(
                self._commit_by_tvm,
                "reverse_compute_at",
                cursor,
                target,
                preserve_unit_loops,
                index,
            )
            for writer in reversed(writers) if index < 0 else ():
                for load in latest_first(cursor.loads(*writer.written))[:2]:
                    if not ir.uses(load.indices, cursor.inner_loop_vars):
                        yield partial(by_elements, writer, load)

        places = [other for other in self._all_loops() if _writers_in(other, cursor)]
        with self._hinting(
            "Legal places", places, lambda sch, at: sch.reverse_compute_at(block, at)
        ):
            self._check_place(cursor, target, writers, "producer")
            self._first_legal(attempts())
