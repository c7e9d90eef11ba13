"""Primitives that move a block into another block's loops."""

from collections.abc import Callable, Iterator
from functools import partial

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Func

from .core import tvm_bridge
from .core.cursor import Cursor, blocks_of, refind
from .core.handles import Block, Loop
from .core.loop_alignment import covering, in_step_with, latest_first, over_axes
from .core.state import primitive, whole_number
from .fusion import Fusion

INLINE, AS_IT_IS = "inline", "root"
"""What a sampled place can be, if it is no loop."""


def readers_in(loop: Cursor, producer: Cursor) -> list[Cursor]:
    written = set(producer.written)
    leaves = [
        site for site in blocks_of(loop) if not blocks_of(site) and not site.is_within(producer)
    ]
    return [site for site in leaves if not written.isdisjoint(site.read)]


def _writers_in(loop: Cursor, consumer: Cursor) -> list[Cursor]:
    read = set(consumer.read)
    peers = [site for site in blocks_of(loop) if site.scope.name == loop.scope.name]
    return [
        site for site in peers if site.name != consumer.name and not read.isdisjoint(site.written)
    ]


def _moved(block: Cursor, loop: Cursor, anchor: Cursor, stmt: ir.Stmt, is_before: bool) -> Func:
    """The function without the block, and with a statement in the loop, beside the anchor."""
    func = block.replaced_by()
    beside = refind(func, anchor).outermost_below(refind(func, loop))
    return beside.preceded_by(stmt) if is_before else beside.followed_by(stmt)


class Placement(Fusion):
    def _places_for(
        self, block: Cursor, partners: Callable[[Cursor, Cursor], list[Cursor]]
    ) -> list[Cursor]:
        return [loop for loop in self._all_loops() if partners(loop, block)]

    def _check_place(self, block: Cursor, loop: Cursor, partners: list[Cursor], role: str) -> None:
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
    def compute_root(self, block: Block | str) -> None:
        """Take a block out of its loops, and give it one plain loop for each of its axes.

        Before::

            for i in range(8):
                for ax0 in range(16): P[i, ax0] = X[i, ax0] * 2
                for j in range(16): Y[i, j] = P[i, j] + 1

        After ``compute_root("P")``::

            for i, j in grid(8, 16): P[i, j] = X[i, j] * 2
            for i, j in grid(8, 16): Y[i, j] = P[i, j] + 1
        """
        site = self._inner_block(block)
        nest, alone = site.outermost_below(site.scope), over_axes(site, {}, [])
        rest = ir.transform(nest.node, lambda stmt: None if stmt.same_as(site.node) else stmt)
        orders = (alone, rest), (rest, alone)
        self._first_legal(partial(self._commit, nest.replaced_by(*order)) for order in orders)

    @primitive
    def compute_at(
        self, block: Block | str, loop: Loop, preserve_unit_loops: bool = False, index: int = -1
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
        if isinstance(loop, Loop) and isinstance(place := self._place(loop), str):
            if place == INLINE:
                self.compute_inline(block)
            return
        site, target = self._inner_block(block), self._loop(loop)
        whole_number(index, "index", -2)
        readers = readers_in(target, site)

        def by_tvm() -> None:
            self._commit(
                tvm_bridge.run(self._func, "compute_at", site, target, preserve_unit_loops, index)[
                    0
                ]
            )

        def by_box() -> None:
            self._commit(_moved(site, target, readers[0], covering(site, readers, target), True))

        places = self._places_for(site, readers_in)
        with self._offering("Legal places", places, lambda sch, at: sch.compute_at(block, at)):
            self._check_place(site, target, readers, "consumer")
            is_shared = site.written[0].scope().startswith("shared") and not preserve_unit_loops
            ways = [by_box, by_tvm] if is_shared else [by_tvm, by_box]
            self._first_legal(ways if index < 0 else [by_tvm])

    @primitive
    def reverse_compute_at(
        self, block: Block | str, loop: Loop, preserve_unit_loops: bool = False, index: int = -1
    ) -> None:
        """Move a consumer into its producer's loop, to use what each iteration has just written.

        Before::

            for i, j in grid(8, 16): P[i, j] = X[i, j] * 2
            for i, j in grid(8, 16): Y[i, j] = P[i, j] + 1

        After ``reverse_compute_at("Y", i)``::

            for i in range(8):
                for j in range(16): P[i, j] = X[i, j] * 2
                for ax0 in range(16): Y[i, ax0] = P[i, ax0] + 1

        A consumer that only overwrites its own output may sit inside a reduction's loop, since
        its last execution is right.
        """
        site, target = self._inner_block(block), self._loop(loop)
        whole_number(index, "index", -2)
        writers = _writers_in(target, site)

        def by_tvm() -> None:
            arguments = site, target, preserve_unit_loops, index
            self._commit(tvm_bridge.run(self._func, "reverse_compute_at", *arguments)[0])

        def by_cells(leader: Cursor, load: ir.Expr) -> None:
            nest = in_step_with(leader, len(target.loops) + 1, site, load)
            self._commit(_moved(site, target, writers[-1], nest, False))

        def attempts() -> Iterator[Callable[[], None]]:
            yield by_tvm
            for leader in reversed(writers) if index < 0 else ():
                loads = [
                    x for x in ir.collect(site.node, ir.Load) if x.source in set(leader.written)
                ]
                for load in latest_first(loads)[:2]:
                    if not ir.uses(
                        load.indices, {o.loop_var for o in ir.collect(site.node, tirx.For)}
                    ):
                        yield partial(by_cells, leader, load)

        places = self._places_for(site, _writers_in)
        with self._offering(
            "Legal places", places, lambda sch, at: sch.reverse_compute_at(block, at)
        ):
            self._check_place(site, target, writers, "producer")
            self._first_legal(attempts())
