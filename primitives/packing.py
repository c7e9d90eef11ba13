"""The primitive that copies an operand into the order in which the loops read it."""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr

from .core.cursor import Cursor, allocating, new_block_name, new_temporary, refind, refreshed
from .core.handles import Block, Loop
from .core.loop_alignment import copies_of, storing_block
from .core.state import Core, primitive

_WIDER = {
    **dict.fromkeys(("int8", "uint8"), ("int16", "int32")),
    **dict.fromkeys(("int16", "uint16"), ("int32",)),
    **dict.fromkeys(("float16", "bfloat16"), ("float32",)),
}


def _layout(site: Cursor, axes: list[Expr], inner: list[ir.Loop]) -> list[tuple[Expr, Expr]]:
    """Each dimension of the packed buffer: its index, in terms of the block's axes, and its size.

    An axis is cut into digits where its loops cut it. Digits of inner loops come last, in order.
    """
    ranges, bindings = Ranges(site.all_loops), ir.bindings(site.node)
    extents = {loop.loop_var: ir.constant_int(loop.extent) for loop in inner}
    outer, digits = [], {}
    for axis in axes:
        moving, _ = ranges.linear(bindings[axis.var]).split(extents)
        reached = 1
        for var, step in sorted(moving.terms.items(), key=lambda term: term[1]):
            if (
                not moving.is_affine
                or step < reached
                or step % reached
                or not extents[var]
                or var in digits
            ):
                raise ScheduleError(
                    "needs each inner loop to be a constant part of one axis, unlike those of "
                    f"{axis.var}. Pack before fusing them."
                )
            if step > reached:
                outer.append((axis.var // reached % (step // reached), step // reached))
            digits[var] = axis.var // step % extents[var], extents[var]
            reached = step * (extents[var] or 1)
        tiles = ranges.analyzer.simplify(tirx.ceildiv(axis.dom.min + axis.dom.extent, reached))
        if ir.constant_int(tiles) != 1:
            outer.append((axis.var // reached, tiles))
    return [*outer, *(digits[loop.loop_var] for loop in inner if loop.loop_var in digits)]


def _reading(stmt: ir.Stmt, source: ir.Buffer, cell: Expr) -> ir.Stmt:
    """A statement that reads a cell of the copy instead. A cast needs no detour by the old type."""
    stand_in = ir.cast(cell, ir.dtype_of(source))

    def rule(expr: Expr) -> Expr:
        if isinstance(expr, ir.Load):
            return stand_in if expr.source.same_as(source) else expr
        return ir.cast(cell, ir.dtype_of(expr)) if expr.value.same_as(stand_in) else expr

    return ir.rewrite(stmt, (ir.Load, tirx.Cast), rule)


class Packing(Core):
    @primitive
    def pack(
        self,
        block: Block | str,
        buffer: int | str,
        loop: Loop | None = None,
        dtype: str | None = None,
    ) -> Block:
        """Copy what a block reads of a buffer within a loop, in the order in which it is read.

        Before::

            for j_0 in range(4):
                for i, k, j_1 in grid(64, 32, 16): C[i, j] += A[i, k] * B[k, j_0 * 16 + j_1]

        After ``pack("C", "B", j_0)``::

            for j_0 in range(4):
                for k, j_1 in grid(32, 16): B_packed[j_0, k, j_1] = B[k, j_0 * 16 + j_1]
                for i, k, j_1 in grid(64, 32, 16): C[i, j] += A[i, k] * B_packed[j_0, k, j_1]

        With no loop, the whole buffer is packed before the nest. ``dtype`` widens the copy, so
        that each value is converted once and not at every use. Gives the block that copies.
        """
        site = self._inner_block(block)
        source = self._buffer(site, buffer, "read")[2]
        outer = site.scope if loop is None else self._loop(loop)
        if not site.is_within(outer) or (loop is not None and outer.scope.name != site.scope.name):
            names = ", ".join(str(o.loop_var.name) for o in site.loops)
            raise ScheduleError(f'needs a loop around "{site.name}". Its loops: {names}.')
        loads = ir.accesses(site.node, source)
        if source in set(site.written) or not all(ir.same(load, loads[0]) for load in loads):
            raise ScheduleError(
                f'needs "{site.name}" to read {source.name} in one way. Try cache_read.'
            )
        axes = [axis for axis in site.block.iter_vars if ir.uses(loads[0], {axis.var})]
        if ir.uses(loads[0], {o.loop_var for o in ir.collect(site.node, tirx.For)}):
            raise ScheduleError(f'needs a block with no loops inside, unlike "{site.name}".')
        inner = ir.loops_on(site.path[len(outer.path) :])
        layout = _layout(site, axes, inner)
        shape, index = [size for _, size in layout], [at for at, _ in layout]
        narrow = ir.dtype_of(source)
        if (wide := dtype or narrow) != narrow and wide not in _WIDER.get(narrow, ()):
            known = ", ".join([narrow, *_WIDER.get(narrow, ())])
            raise ScheduleError(f"needs a dtype that holds every {narrow}. Known: {known}.")
        packed = new_temporary(self._func, f"{source.name}_packed", shape, wide, "global")
        name = new_block_name(self._func, str(packed.name))
        store = tirx.BufferStore(packed, ir.cast(loads[0], wide), index)
        copy = copies_of(*storing_block(site, name, store, inner))
        func = site.replaced_by(
            refreshed(_reading(site.node, source, tirx.BufferLoad(packed, index)))
        )
        nest = refind(func, site).outermost_below(refind(func, outer))
        self._commit(allocating(nest.preceded_by(copy), packed))
        return self._block_handle(name)
