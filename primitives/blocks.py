"""Primitives that wrap statements in a block, tensorize it, and edit annotations and regions."""

from collections.abc import Callable, Collection, Sequence
from numbers import Integral

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import TensorIntrin

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import ScheduleError
from tilewright.programs.frontends.normalize import with_axes
from tilewright.programs.ir import Expr, Func, Stmt

from .core import tvm_bridge
from .core.arguments import (
    Annotation,
    BlockLike,
    BlockOrLoop,
    BufferLike,
    check_known,
    checked_list,
    find_buffer,
)
from .core.cursor import Cursor, blocks_inside, find_again, leaf_blocks, new_block_name
from .core.handles import Block, Loop
from .core.recording import primitive
from .core.trace import map_values
from .intrinsics.matching import match_description, mismatch
from .intrinsics.replacement import INTRINSIC
from .loops import LoopShapes

_RESERVED = ("tilewright.", "pragma_import_")
"""Annotations with these prefixes can change what a kernel computes, so users cannot set them."""


def _stored_elements(func: ir.Func, blocks: Collection[str]) -> set[tuple[str, int, int, int]]:
    """Returns the buffer, the dimension and the bounds of each index that some blocks store to."""
    found = set()
    for cursor in (cursor for cursor in leaf_blocks(func) if cursor.name in blocks):
        ranges = Ranges(cursor.all_loops)
        for store in cursor.stores:
            indices = ir.listed(store.indices)
            for outer in (x for x in reversed(cursor.path) if isinstance(x, ir.BlockRealize)):
                indices = ir.substitute(indices, ir.bindings(outer))
            for dim, index in enumerate(indices):
                found.add((str(store.buffer.name), dim, *ranges.bounds(ranges.linear(index))))
    return found


def _block_around(
    name: str, body: Stmt, loops: Sequence[ir.Loop], members: Sequence[Cursor]
) -> Stmt:
    """Returns a block around statements, with an axis for each outer loop that they use."""
    realize = ir.BlockRealize([], True, s_tir.SBlock([], [], [], name, body))
    reducing = set().union(*(member.loop_vars_of(ir.REDUCE) for member in members))
    for loop in loops:
        if ir.uses(body, {loop.loop_var}):
            kind = ir.REDUCE if loop.loop_var in reducing else ir.SPATIAL
            realize = with_axes(realize, [loop], loops, kind)
    return ir.replace(realize, block=ir.with_regions(realize.block))


def _group_blocks(cursors: Sequence[Cursor]) -> tuple[Func, str]:
    """Returns the function with one block around neighbouring blocks, and that block's name."""
    first = cursors[0]
    # The length of the path to the innermost statement that encloses all the blocks.
    shared = max(
        depth
        for depth, ancestor in enumerate(first.path[:-1], 1)
        if all(len(c.path) > depth and c.path[depth - 1].same_as(ancestor) for c in cursors)
    )
    parent = Cursor(first.func, first.path[:shared])
    if len(cursors) == 1 or not isinstance(parent.node, tirx.SeqStmt):
        parent = Cursor(first.func, first.path[: shared + 1])
    parts = ir.statements_of(parent.node)
    on_paths = [stmt for cursor in cursors for stmt in cursor.path]
    positions = [n for n, part in enumerate(parts) if any(map(part.same_as, on_paths))]
    chosen = parts[positions[0] : positions[-1] + 1]
    names = {cursor.name for cursor in cursors}
    blocks = [inner for inner in parent.inside() if isinstance(inner.node, ir.BlockRealize)]
    members = [inner for inner in blocks if inner.scope.name == first.scope.name]
    for member in members:
        is_enclosed = any(stmt.same_as(part) for part in chosen for stmt in member.path)
        if is_enclosed and member.name not in names:
            raise ScheduleError(
                f'would enclose "{member.name}" too, which lies among them. List it, or move it.'
            )
    if any(cursor.scope.name != first.scope.name for cursor in cursors):
        raise ScheduleError("needs blocks that lie side by side in one block.")
    listed = "_".join(member.name for member in members if member.name in names)
    name = new_block_name(first.func, f"outer_{listed}_")
    block = _block_around(name, ir.sequence(chosen), parent.loops, cursors)
    return parent.replaced_by(*parts[: positions[0]], block, *parts[positions[-1] + 1 :]), name


def _annotations(cursor: Cursor) -> dict[str, object]:
    owner = cursor.node if isinstance(cursor.node, tirx.For) else cursor.block
    return {str(key): value for key, value in owner.annotations.items()}


def _with_annotations(cursor: Cursor, annotations: dict[str, object]) -> Func:
    if isinstance(cursor.node, tirx.For):
        return cursor.replaced_by(ir.replace(cursor.node, annotations=annotations))
    node = ir.replace_block(cursor.node, annotations=annotations)
    return cursor.func.with_body(node) if cursor.is_root else cursor.replaced_by(node)


def _plain_value(value: object) -> object:
    """Turns a subclass of ``int``, such as a sample, into a plain ``int``."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        if not -(2**63) <= int(value) < 2**63:
            raise ScheduleError(f"needs an integer of at most 64 bits, not {value}.")
        return int(value)
    return value


def _declared_position(block: Cursor, role: str, buffer: BufferLike) -> int:
    """Returns a buffer's position among the regions that a block declares as read or written."""
    check_known("kind of access", role, ["read", "write"])
    return find_buffer(block, buffer, role).position


def _is_index_or_range(entry: object) -> bool:
    if isinstance(entry, list):
        return len(entry) == 2 and all(isinstance(end, int | tvm.ir.Expr) for end in entry)
    return isinstance(entry, tvm.ir.Expr)


class BlockStructure(LoopShapes):
    """The methods of ``Schedule`` that change blocks and annotations, and move no computation."""

    @primitive
    def blockize(
        self, target: Loop | Sequence[BlockLike], preserve_unit_iters: bool = True
    ) -> Block:
        """Wrap a loop, or blocks that follow each other, in a new block. Returns that block.

        Before::

            for i_0, i_1 in grid(4, 8): Y[i_0 * 8 + i_1] = X[i_0 * 8 + i_1]

        After ``blockize(i_1)``::

            for i_0 in range(4):
                with block("Y_o"):
                    for i_1 in range(8): Y[vi_o * 8 + i_1] = X[vi_o * 8 + i_1]
        """
        if not isinstance(target, Loop):
            listed = target if isinstance(target, list | tuple) else [target]
            cursors = list({c.name: c for c in map(self._inner_block, listed)}.values())  # type: ignore[arg-type]
            if not cursors:
                raise ScheduleError("needs a loop, or a list of at least one block.")
            func, name = _group_blocks(cursors)
            self._commit_unproved(func)
            return self._block_handle(name)
        cursor = self._loop(target)
        members = blocks_inside(cursor)

        rewritten = [member.name for member in members]

        def by_tvm() -> str:
            func, name = tvm_bridge.run(self._func, "blockize", cursor, bool(preserve_unit_iters))
            # TVM drops the offset of an axis such as `i + 2`, and the proof cannot match the
            # instances of rewritten blocks.
            if _stored_elements(func, rewritten) != _stored_elements(self._func, rewritten):
                raise ScheduleError("would change the elements that are written.")
            self._commit(func, rewritten)
            return name

        def by_wrapping() -> str:
            name = new_block_name(self._func, f"{members[0].name if members else cursor.name}_o")
            self._commit_unproved(
                cursor.replaced_by(_block_around(name, cursor.node, cursor.loops, members))
            )
            return name

        return self._block_handle(self._first_legal([by_tvm, by_wrapping]))

    @primitive
    def tensorize(
        self, block_or_loop: BlockOrLoop, tensor_intrin: str, preserve_unit_iters: bool = True
    ) -> None:
        """Replace a block or a loop by an intrinsic from ``tvm.s_tir.TensorIntrin.register``.

        Before::

            for i_0, i_1 in grid(4, 8): Y[i_0 * 8 + i_1] = X[i_0 * 8 + i_1]

        After ``tensorize(i_1, "copy8")``::

            for i_0 in range(4): copy8(X[i_0 * 8 : i_0 * 8 + 8], Y[i_0 * 8 : i_0 * 8 + 8])

        The loops must compute what the intrinsic's description says. Its axes may be declared in
        any order, and so may its loops, if :meth:`reorder` would allow that. That its
        implementation does the same is checked by ``tw.compile``.
        """
        if not isinstance(tensor_intrin, str) or TensorIntrin.get(tensor_intrin, True) is None:
            raise ScheduleError(
                "names no registered intrinsic. Call tvm.s_tir.TensorIntrin.register("
                f"{tensor_intrin!r}, description, implementation) first."
            )
        if isinstance(block_or_loop, Loop):
            block_or_loop = self.blockize(block_or_loop, preserve_unit_iters)
        cursor, description = self._inner_block(block_or_loop), TensorIntrin.get(tensor_intrin).desc
        if order := match_description(cursor, tensor_intrin, description).loop_order:
            try:
                self.reorder(*map(self._loop_handle, order))
            except ScheduleError as error:
                cause = f"the orders of their loops differ, and reordering {error}"
                raise mismatch(cursor, tensor_intrin, description, cause) from None
            cursor = find_again(self._func, cursor)
        self._commit_unproved(
            _with_annotations(cursor, {**_annotations(cursor), INTRINSIC: tensor_intrin})
        )

    @primitive
    def annotate(self, block_or_loop: BlockOrLoop, ann_key: str, ann_val: Annotation) -> None:
        """Attach an annotation to a block or a loop. It never changes what a kernel computes.

        Before::

            for i in range(8): ...

        After ``annotate(i, "hint", 1)``::

            for i in serial(8, annotations={"hint": 1}): ...
        """
        cursor = self._block_or_loop(block_or_loop)
        if not isinstance(ann_key, str) or ann_key.startswith(_RESERVED):
            raise ScheduleError(
                f"needs a string as its key, and none that starts with {' or '.join(_RESERVED)}."
            )
        annotations = _annotations(cursor)
        if ann_key in annotations:
            raise ScheduleError(f"found {ann_key!r} already on {cursor.name}. Unannotate it first.")
        annotations[ann_key] = tvm.runtime.convert(map_values(ann_val, _plain_value))
        self._commit_unproved(_with_annotations(cursor, annotations))

    @primitive
    def unannotate(self, block_or_loop: BlockOrLoop, ann_key: str) -> None:
        """Remove an annotation from a block or a loop.

        Before::

            for i in serial(8, annotations={"hint": 1}): ...

        After ``unannotate(i, "hint")``::

            for i in range(8): ...
        """
        cursor = self._block_or_loop(block_or_loop)
        annotations = _annotations(cursor)
        check_known("annotation", ann_key, annotations)
        del annotations[ann_key]
        self._commit_unproved(_with_annotations(cursor, annotations))

    @primitive
    def unsafe_hide_buffer_access(
        self, block: BlockLike, buf_type: str, buf_index_array: Sequence[BufferLike]
    ) -> None:
        """Drop regions from those that a block declares as ``"read"`` or as ``"write"``.

        Before::

            for i in range(8):
                reads(X[i], W[i])
                Y[i] = X[i] * W[i]

        After ``unsafe_hide_buffer_access("Y", "read", [1])``::

            for i in range(8):
                reads(X[i])
                Y[i] = X[i] * W[i]

        Despite TVM's name for it, this is safe: proofs use the block's real accesses.
        """
        cursor = self._inner_block(block)
        check_known("kind of access", buf_type, ["read", "write"])
        listed = checked_list(buf_index_array, "buffers")
        hidden = [_declared_position(cursor, buf_type, index) for index in listed]
        self._commit_unproved(self._by_tvm("unsafe_hide_buffer_access", cursor, buf_type, hidden))

    @primitive
    def annotate_buffer_access(
        self,
        block: BlockLike,
        buffer_index: BufferLike,
        buf_type: str,
        gen_new_ranges: Callable[..., Sequence[Expr | tuple[Expr, Expr]]],
    ) -> None:
        """Declare another region for an access, which ``compute_at`` will then try.

        Before::

            for i in range(8):
                reads(X[0:32])
                Y[i] = X[f(i)]

        After ``annotate_buffer_access("Y", 0, "read", lambda i: [(i, i + 2)])``::

            for i in range(8):
                reads(X[i : i + 2])
                Y[i] = X[f(i)]

        ``gen_new_ranges`` maps the block's axes to an index or a ``(start, end)`` for each
        dimension. Proofs still use the real access.
        """
        cursor = self._inner_block(block)
        ranges = self._index_function("gen_new_ranges", gen_new_ranges, len(cursor.block.iter_vars))
        n = _declared_position(cursor, buf_type, buffer_index)
        region = ranges(*(axis.var for axis in cursor.block.iter_vars))
        if not isinstance(region, list) or not all(map(_is_index_or_range, region)):
            raise ScheduleError("needs a function that lists indices, or pairs (start, end).")
        self._commit_unproved(self._by_tvm("annotate_buffer_access", cursor, n, buf_type, ranges))

    @primitive
    def enter_postproc(self) -> None:
        """Mark in the trace where TVM's post-processing would start. The loops stay the same."""
