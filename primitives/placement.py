"""Primitives that move a block into another block's loops."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Func

from .core.arguments import BlockLike, checked_int
from .core.cursor import Cursor, blocks_inside, child_blocks, find_again
from .core.handles import Loop
from .core.loop_alignment import aligned_nest, latest_first, nest_over_axes, producer_nest
from .core.recording import primitive
from .core.refusals import HintedError, loop_label, loop_labels
from .fusion import Fusion

INLINE, KEEP_IN_PLACE = "inline", "root"
"""What ``sample_compute_location`` may return instead of a loop: inline the block, or leave it."""
_PLACEMENTS = "compute_at", "reverse_compute_at"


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


def _own_loops(block: Cursor) -> list[ir.Loop]:
    """Returns the innermost loops around a block that hold nothing else, outermost first."""
    own: list[ir.Loop] = []
    for stmt in reversed(block.path[:-1]):
        if not isinstance(stmt, tirx.For):
            break
        own.insert(0, stmt)
    return own


def _axes_in_order(block: Cursor) -> list[ir.IterVar]:
    """Returns a block's axes, and the enclosing block's axes of extent 1 that it uses directly.

    ``blockize`` leaves such an axis to the outer block alone.
    """
    outer = [
        axis
        for axis in block.scope.block.iter_vars
        if ir.constant_int(axis.dom.extent) == 1 and ir.uses(block.block.body, {axis.var})
    ]
    indices = [index for store in block.stores for index in store.indices]

    def dimension(axis: ir.IterVar) -> int:
        return next((n for n, at in enumerate(indices) if ir.uses(at, {axis.var})), len(indices))

    axes = list(block.block.iter_vars)
    return sorted([*outer, *axes], key=dimension) if outer else axes


def _axes_without_loops(block: Cursor) -> list[ir.Var]:
    """Returns the axes of a block that would have a loop of their own if a size were not 1.

    Those come first that index a dimension along which a neighbour's inner loops run, since the
    block was placed to cover that neighbour's region. Other axes of extent 1 follow, innermost
    first.
    """
    own, values = _own_loops(block), ir.bindings(block.node)
    outer = {loop.loop_var for loop in block.all_loops}
    parent = Cursor(block.func, block.path[: -len(own) - 1])
    swept = set()
    for other in blocks_inside(parent) if isinstance(parent.node, tirx.SeqStmt) else ():
        inner = {loop.loop_var for loop in other.all_loops} - outer
        for access in ir.accesses(other.block.body):
            element = enumerate(ir.substitute(access.indices, ir.bindings(other.node)))
            swept |= {(ir.buffer_of(access), dim) for dim, at in element if ir.uses(at, inner)}
    following = ir.variables(
        [
            index
            for access in ir.accesses(block.block.body)
            for dim, index in enumerate(access.indices)
            if (ir.buffer_of(access), dim) in swept
        ]
    )
    lost = [
        axis.var
        for axis in reversed(_axes_in_order(block))
        if not ir.uses(values.get(axis.var, ()), {loop.loop_var for loop in own})
        and (axis.var in following or ir.constant_int(axis.dom.extent) == 1)
    ]
    return sorted(lost, key=lambda var: var not in following)


def _with_unit_loops(block: Cursor, axes: list[ir.Var]) -> Func:
    """Returns the function with a loop of one iteration for some axes, in the order of the axes."""
    own, values = _own_loops(block), ir.bindings(block.node)
    loops, order = list(own), [axis.var for axis in _axes_in_order(block)]
    for n, axis in enumerate(order):
        if any(map(axis.same_as, axes)):
            var = tirx.Var(f"u{len(loops) - len(own)}", ir.dtype_of(axis))
            later = ir.variables([values.get(other, other) for other in order[n + 1 :]])
            level = next((k for k, o in enumerate(loops) if o.loop_var in later), len(loops))
            loops.insert(level, ir.loop(var, 1, block.node))
            if axis in values:
                values[axis] += var
    nest = ir.nest(loops, ir.replace(block.node, iter_values=list(values.values())))
    return (block.at(own[0]) if own else block).replaced_by(nest)


class Placement(Fusion):
    """The ``compute_at`` family of ``Schedule``'s methods."""

    def _check_place(self, block: Cursor, loop: Cursor, partners: list[Cursor], role: str) -> None:
        """Refuse a loop that a block cannot move into. It must hold a consumer or a producer."""
        if loop.is_within(block):
            raise ScheduleError(f'got {loop_label(loop)}, a loop inside "{block.name}" itself.')
        if not partners:
            raise ScheduleError(
                f'needs a loop around a {role} of "{block.name}", unlike {loop_label(loop)}.'
            )
        if block.scope.name != loop.scope.name:
            inner = max(block.scope, loop.scope, key=lambda scope: len(scope.path))
            raise ScheduleError(f'would cross the edge of the block "{inner.name}".')

    @contextmanager
    def _placing(self, block: Cursor, loop: Cursor, is_reverse: bool) -> Iterator[None]:
        """If the body refuses a place, list the legal ones, and suggest the opposite primitive."""
        start, name, opposite = self.copy(), *_PLACEMENTS[:: -1 if is_reverse else 1]

        def places(primitive_name: str) -> list[Cursor]:
            partners_in = readers_in if primitive_name == "compute_at" else _writers_in
            near = [other for other in start._all_loops() if partners_in(other, block)]
            return start._legal_loops(
                near, lambda sch, at: getattr(sch, primitive_name)(block.name, at)
            )

        def hint() -> str:
            legal = places(name)
            listed = f"Legal places: {loop_labels(legal, loop)}."
            roles = bool(_writers_in(loop, block)), bool(readers_in(loop, block))
            if roles != (not is_reverse, is_reverse):
                return listed
            others = places(opposite)
            if any(other.node.same_as(loop.node) for other in others):
                meant = f'{opposite}("{block.name}", {loop.name})?'
            else:
                meant = f"{opposite}? Its legal places: {loop_labels(others, loop)}."
            role = "consumer" if is_reverse else "producer"
            return f"That loop is around a {role}. Did you mean {meant}\n{listed if legal else ''}"

        try:
            yield
        except ScheduleError as error:
            raise HintedError(error.args[0], hint) from None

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

        with self._placing(cursor, target, is_reverse=False):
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

        with self._placing(cursor, target, is_reverse=True):
            self._check_place(cursor, target, writers, "producer")
            self._first_legal(attempts())

    @primitive
    def restore_unit_loops(self, block: BlockLike, count: int) -> list[Loop]:
        """:meth:`get_loops` for ``count`` loops, which puts back any that a size of 1 removed.

        Before::

            for j_0 in range(4):
                for i, j_1 in grid(1, 8): P[i, j_0 * 8 + j_1] = ...
                for ax0 in range(8): Y[0, j_0 * 8 + ax0] = P[0, j_0 * 8 + ax0]

        After ``restore_unit_loops("Y", 3)``::

            for j_0 in range(4):
                for i, j_1 in grid(1, 8): P[i, j_0 * 8 + j_1] = ...
                for u0, ax0 in grid(1, 8): Y[u0, j_0 * 8 + ax0] = P[u0, j_0 * 8 + ax0]

        As in TVM, the steps that place a block give it no loops of one iteration. With this, a
        schedule has the same loops at every shape. Replaying a trace calls it where it is needed.
        """
        cursor = self._inner_block(block)
        present = len(cursor.loops)
        if missing := checked_int(count, "count", 0) - present:
            lost = _axes_without_loops(cursor)
            if not 0 < missing <= len(lost):
                raise ScheduleError(
                    f'finds {present} loops around "{cursor.name}", and {len(lost)} to restore.'
                )
            self._commit_unproved(_with_unit_loops(cursor, lost[:missing]))
        return [self._loop_handle(loop.loop_var) for loop in self._block(block).loops]
