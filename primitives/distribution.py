"""Primitives that distribute a program over a grid of ranks.

They record their choices as annotations, which the MPI target reads. Other targets run the program
as one rank.
"""

import json
from functools import partial

from tilewright.programs import ir
from tilewright.programs.analysis.footprints import GRID_AXES, PANELS
from tilewright.programs.encodings import SHARDINGS, buffers_of, tags, with_tags
from tilewright.programs.errors import ScheduleError
from tilewright.programs.grid_axes import grid_axes_from, plain_axes
from tilewright.programs.sharding import IS_DISTRIBUTED, check_sharding

from .core.arguments import GridAxesLike, check_known, checked_int
from .core.base import ScheduleBase
from .core.cursor import Cursor, find_again, loops_in, root_block
from .core.handles import Loop
from .core.loop_alignment import split_off
from .core.recording import primitive

MAX_PANELS = 256


def _isolate_loop(cursor: Cursor, kept: int) -> ir.Func:
    """Returns the function in which a loop is perfectly nested in the loops around it.

    This is loop fission: the other statements in those loops move into copies of them. The
    outermost ``kept`` loops stay as they are.
    """
    loops, before, after = cursor.all_loops[kept:], list[ir.Stmt](), list[ir.Stmt]()
    refusal = f"needs only loops around {cursor.name}, and no block or `if`."
    for depth, (outer, inner) in enumerate(zip(loops, [*loops[1:], cursor.node], strict=False), 1):
        first, last = split_off(outer.body, inner, loops[:depth], refusal)
        before, after = [*before, first], [last, *after]
    if all(stmt is None for stmt in (*before, *after)):
        return cursor.func
    return cursor.at(loops[0]).replaced_by(*before, ir.nest(loops, cursor.node), *after)


class Distribution(ScheduleBase):
    """The ``distribute``, ``stream`` and ``shard`` methods of ``Schedule``."""

    def _annotate_loop(self, cursor: Cursor, key: str, value: object) -> None:
        """Annotate a loop for the MPI target, in a nest of its own, if ranks can run it so."""
        if key in cursor.node.annotations:
            raise ScheduleError(f"has already been applied to {cursor.name}.")

        def isolate(kept: int) -> None:
            if not (isolated := _isolate_loop(cursor, kept)).same_as(self._func):
                self._commit(isolated)

        # A loop that fission cannot split may be a time loop, whose steps the ranks take together.
        self._first_legal(partial(isolate, kept) for kept in range(len(cursor.all_loops) + 1))
        cursor = find_again(self._func, cursor)
        annotations = {**cursor.node.annotations, key: json.dumps(value)}
        func = cursor.replaced_by(ir.replace(cursor.node, annotations=annotations))
        check_sharding(func)
        self._commit_unproved(func.with_attr(IS_DISTRIBUTED, True))

    @primitive
    def distribute(self, loop: Loop, grid_axes: GridAxesLike) -> None:
        """Give each rank along some axes of the grid a contiguous part of a loop's iterations.

        Before::

            for i, j, k in grid(64, 64, 64): C[i, j] += A[i, k] * B[k, j]

        After ``distribute(i, grid_axes=[0])``, on the second of two ranks::

            for i, j, k in grid(32, 64, 64): C[32 + i, j] += A[32 + i, k] * B[k, j]

        Other nests are distributed to match their accesses, and transfers are inserted. Ranks that
        share a reduction loop combine their results, with the initial value counted once.
        Statements beside the loop move to nests of their own. A loop around it whose iterations
        depend on each other, such as a stencil's time loop, runs on all ranks in step.
        """
        cursor, axes = self._loop(loop), plain_axes(grid_axes_from(grid_axes))
        loops = loops_in(cursor.outermost_below(root_block(self._func)))
        with self._hinting("Legal loops", cursor, loops, lambda sch, at: sch.distribute(at, axes)):
            self._annotate_loop(cursor, GRID_AXES, axes)

    @primitive
    def stream(self, loop: Loop, panels: int, overlap: int = True) -> None:
        """Run a loop of a reduction in parts called panels, and move data one panel at a time.

        Before::

            fetch(B[0:64, :])
            for i, j, k in grid(32, 64, 64): C[i, j] += A[i, k] * B[k, j]

        After ``stream(k, panels=4)``::

            for p in range(4):
                fetch(B[16 * p : 16 * p + 16, :])
                for i, j, k in grid(32, 64, 16): C[i, j] += A[i, 16 * p + k] * B[16 * p + k, j]

        Each rank starts at a different panel. With ``overlap``, a rank fetches the next panel while
        it computes the current one. A number lets the fetches run that many panels ahead, which
        keeps a slow link busy but takes more memory.

        The loop may also be spatial. If ranks share the reduction, each panel's partial result then
        leaves for its owner while the following panels are computed.
        """
        cursor, count = self._loop(loop), checked_int(panels, "panels")
        if count > MAX_PANELS:
            raise ScheduleError(f"asks for {count:,} panels; the limit is {MAX_PANELS}.")
        ahead = overlap if isinstance(overlap, bool) else checked_int(overlap, "overlap", 0)
        loops = loops_in(cursor.outermost_below(root_block(self._func)))
        with self._hinting("Legal loops", cursor, loops, lambda sch, at: sch.stream(at, count)):
            self._annotate_loop(cursor, PANELS, [count, ahead])

    @primitive
    def shard(self, buffer: str | ir.Buffer, dim: int, grid_axes: GridAxesLike) -> None:
        """Pin a buffer's layout: one dimension is divided along some axes of the grid.

        Before::

            A: float32[64, 64]
            for i, j in grid(64, 64): Y[i, j] = A[i, j] * 2

        After ``shard("A", dim=0, grid_axes=[0])``, on the second of two ranks::

            A: float32[32:64, 0:64]
            for i, j in grid(32, 64): Y[32 + i, j] = A[32 + i, j] * 2

        The buffer is replicated along the grid axes that no call names. Loop nests are distributed
        to match their accesses.
        """
        known = {str(b.name): b for b in buffers_of(self._func)}
        name = str(getattr(buffer, "name", buffer))
        check_known("buffer", name, known)
        ndim, axes = len(known[name].shape), plain_axes(grid_axes_from(grid_axes))
        if (dim := checked_int(dim, "dim", -ndim)) >= ndim:
            raise ScheduleError(f"names dimension {dim}, and {name} has {ndim}.")
        shardings = tags(self._func, SHARDINGS)
        dims = json.loads(shardings[name]) if name in shardings else [[]] * ndim
        if dims[dim]:
            raise ScheduleError(f"finds dimension {dim} of {name} already cut along {dims[dim]}.")
        dims[dim] = axes
        func = with_tags(self._func, SHARDINGS, {**shardings, name: json.dumps(dims)})
        self._commit_unproved(func.with_attr(IS_DISTRIBUTED, True))
