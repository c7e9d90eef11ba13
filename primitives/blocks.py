"""Primitives that make blocks of blocks, and that annotate."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError, unknown_name
from tilewright.programs.frontends.normalize import with_axes
from tilewright.programs.ir import Func, Stmt

from .core import tvm_bridge
from .core.cursor import Cursor, blocks_of, new_block_name
from .core.handles import Block, Loop
from .core.state import Core, primitive
from .core.trace import map_values
from .intrinsics import INTRINSIC

_RESERVED = ("tilewright.", "pragma_import_")


def _wrapped(name: str, body: Stmt, loops: Sequence[ir.Loop], members: Sequence[Cursor]) -> Stmt:
    """A block around statements, with an axis for each outer loop that they use."""
    realize = ir.BlockRealize([], True, s_tir.SBlock([], [], [], name, body))
    reducing = set().union(*(member.loops_feeding(ir.REDUCE) for member in members))
    for loop in loops:
        if ir.uses(body, {loop.loop_var}):
            kind = ir.REDUCE if loop.loop_var in reducing else ir.SPATIAL
            realize = with_axes(realize, [loop], loops, kind)
    return ir.replace(realize, block=ir.with_regions(realize.block))


def _grouped(sites: Sequence[Cursor]) -> tuple[Func, str]:
    first = sites[0]
    shared = max(
        depth
        for depth in range(1, len(first.path))
        if all(
            len(s.path) > depth and s.path[depth - 1].same_as(first.path[depth - 1]) for s in sites
        )
    )
    parent = Cursor(first.func, first.path[:shared])
    if len(sites) == 1 or not isinstance(parent.node, tirx.SeqStmt):
        parent = Cursor(first.func, first.path[: shared + 1])
    parts = ir.statements_of(parent.node)
    held = [
        n
        for n, part in enumerate(parts)
        if any(s.same_as(part) for site in sites for s in site.path)
    ]
    chosen = parts[held[0] : held[-1] + 1]
    names = {site.name for site in sites}
    members = [
        s
        for s in parent.inside()
        if isinstance(s.node, ir.BlockRealize) and s.scope.name == first.scope.name
    ]
    for member in members:
        if member.name not in names and any(
            s.same_as(part) for part in chosen for s in member.path
        ):
            raise ScheduleError(
                f'would enclose "{member.name}" too, which lies among them. List it, or move it.'
            )
    if any(site.scope.name != first.scope.name for site in sites):
        raise ScheduleError("needs blocks that lie side by side in one block.")
    listed = "_".join(member.name for member in members if member.name in names)
    name = new_block_name(first.func, f"outer_{listed}_")
    block = _wrapped(name, ir.sequence(chosen), parent.loops, sites)
    return parent.replaced_by(*parts[: held[0]], block, *parts[held[-1] + 1 :]), name


def _annotations(site: Cursor) -> dict[str, Any]:
    holder = site.node if isinstance(site.node, tirx.For) else site.block
    return {str(key): value for key, value in holder.annotations.items()}


def _annotated(site: Cursor, annotations: dict[str, Any]) -> Func:
    if isinstance(site.node, tirx.For):
        return site.replaced_by(ir.replace(site.node, annotations=annotations))
    node = ir.replace_block(site.node, annotations=annotations)
    return site.func.with_body(node) if len(site.path) == 1 else site.replaced_by(node)


class Blocks(Core):
    @primitive
    def blockize(
        self, target: Loop | Sequence[Block | str], preserve_unit_iters: bool = True
    ) -> Block:
        """Make one block of a loop, or of blocks that follow each other.

        Before::

            for i_0, i_1 in grid(4, 8): Y[i_0 * 8 + i_1] = X[i_0 * 8 + i_1]

        After ``blockize(i_1)``::

            for i_0 in range(4):
                with block("Y_o"):
                    for i_1 in range(8): Y[vi_o * 8 + i_1] = X[vi_o * 8 + i_1]
        """
        if not isinstance(target, Loop):
            listed = target if isinstance(target, list | tuple) else [target]
            sites = list({s.name: s for s in map(self._inner_block, listed)}.values())  # type: ignore[arg-type]
            if not sites:
                raise ScheduleError("needs a loop, or a list of at least one block.")
            func, name = _grouped(sites)
            self._accept(func)
            return self._block_handle(name)
        site = self._loop(target)
        members = blocks_of(site)

        def by_tvm() -> str:
            func, name = tvm_bridge.run(self._func, "blockize", site, preserve_unit_iters)
            self._commit(func, [member.name for member in members])
            return name

        def by_wrapping() -> str:
            name = new_block_name(self._func, f"{members[0].name if members else site.name}_o")
            self._accept(site.replaced_by(_wrapped(name, site.node, site.loops, members)))
            return name

        return self._block_handle(self._first_legal([by_tvm, by_wrapping]))

    @primitive
    def tensorize(
        self,
        block_or_loop: Block | Loop | str,
        tensor_intrin: str,
        preserve_unit_iters: bool = True,
    ) -> None:
        """Replace a block or a loop by an intrinsic from ``tvm.s_tir.TensorIntrin.register``.

        Before::

            for i_0, i_1 in grid(4, 8): Y[i_0 * 8 + i_1] = X[i_0 * 8 + i_1]

        After ``tensorize(i_1, "copy8")``::

            for i_0 in range(4): copy8(X[i_0 * 8 : i_0 * 8 + 8], Y[i_0 * 8 : i_0 * 8 + 8])

        The loops must match the intrinsic's description. That its implementation does the same
        is checked by ``tw.compile``.
        """
        if (
            not isinstance(tensor_intrin, str)
            or s_tir.TensorIntrin.get(tensor_intrin, True) is None
        ):
            raise ScheduleError(
                "names no registered intrinsic. Call tvm.s_tir.TensorIntrin.register("
                f"{tensor_intrin!r}, description, implementation) first."
            )
        if isinstance(block_or_loop, Loop):
            block_or_loop = self.blockize(block_or_loop, preserve_unit_iters)
        site = self._inner_block(block_or_loop)
        self._accept(_annotated(site, {**_annotations(site), INTRINSIC: tensor_intrin}))

    @primitive
    def annotate(self, block_or_loop: Block | Loop | str, ann_key: str, ann_val: Any) -> None:
        """Attach a note to a block or a loop. Notes never change what a kernel computes.

        Before::

            for i in range(8): ...

        After ``annotate(i, "note", 1)``::

            for i in serial(8, annotations={"note": 1}): ...
        """
        site = self._block_or_loop(block_or_loop)
        if not isinstance(ann_key, str) or ann_key.startswith(_RESERVED):
            raise ScheduleError(
                f"needs a text as its key, and none that starts with {' or '.join(_RESERVED)}."
            )
        notes = _annotations(site)
        if ann_key in notes:
            raise ScheduleError(f"found {ann_key!r} already on {site.name}. Unannotate it first.")
        plain = map_values(
            ann_val, lambda v: v if isinstance(v, bool) or not isinstance(v, int) else int(v)
        )
        self._accept(_annotated(site, {**notes, ann_key: tvm.runtime.convert(plain)}))

    @primitive
    def unannotate(self, block_or_loop: Block | Loop | str, ann_key: str) -> None:
        """Remove a note from a block or a loop.

        Before::

            for i in serial(8, annotations={"note": 1}): ...

        After ``unannotate(i, "note")``::

            for i in range(8): ...
        """
        site = self._block_or_loop(block_or_loop)
        notes = _annotations(site)
        if ann_key not in notes:
            raise ScheduleError(f"names an {unknown_name('annotation', ann_key, notes)}")
        self._accept(
            _annotated(site, {key: value for key, value in notes.items() if key != ann_key})
        )

    def _declared(self, site: Cursor, buf_type: str, index: int) -> int:
        if buf_type not in ("read", "write"):
            raise ScheduleError(
                f"names an {unknown_name('kind of access', buf_type, ['read', 'write'])}"
            )
        return self._buffer(site, index, buf_type)[1]

    @primitive
    def unsafe_hide_buffer_access(
        self, block: Block | str, buf_type: str, buf_index_array: Sequence[int]
    ) -> None:
        """Drop regions from a block's declaration. Proofs use its real accesses, so this is safe.

        Before::

            reads(X[vi], W[vi])

        After ``unsafe_hide_buffer_access(block, "read", [1])``::

            reads(X[vi])
        """
        site = self._inner_block(block)
        hidden = [self._declared(site, buf_type, index) for index in buf_index_array]
        self._accept(
            tvm_bridge.run(self._func, "unsafe_hide_buffer_access", site, buf_type, hidden)[0]
        )

    @primitive
    def annotate_buffer_access(
        self,
        block: Block | str,
        buffer_index: int,
        buf_type: str,
        gen_new_ranges: Callable[..., Any],
    ) -> None:
        """Declare another region for an access, for ``compute_at`` to try. Proofs use the real one.

        Before::

            reads(X[0:32])

        After ``annotate_buffer_access(block, 0, "read", lambda vi: [(vi, vi + 2)])``::

            reads(X[vi : vi + 2])
        """
        site = self._inner_block(block)
        formula = self._formula("gen_new_ranges", gen_new_ranges, len(site.block.iter_vars))
        index = self._declared(site, buf_type, buffer_index)
        self._accept(
            tvm_bridge.run(self._func, "annotate_buffer_access", site, index, buf_type, formula)[0]
        )

    @primitive
    def enter_postproc(self) -> None:
        """Mark in the trace where TVM's post-processing would start. The loops stay the same."""
