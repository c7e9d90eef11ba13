"""Primitives that spread a program over a grid of ranks. Other targets run it as one rank."""

import json
from typing import Any

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.encodings import SHARDINGS, buffers_of, tags, with_tags
from tilewright.programs.errors import ScheduleError, unknown_name
from tilewright.programs.grid_axes import as_written, grid_axes_from
from tilewright.programs.sharding import GRID_AXES, IS_SPREAD, PANELS, check_sharding

from .core.cursor import Cursor, refind, root_of
from .core.handles import Loop
from .core.state import Core, primitive, whole_number
from .loops import in_copies

MOST_PANELS = 256


def _in_a_nest_of_its_own(site: Cursor) -> ir.Func:
    """The statements beside a loop, and beside those around it, get copies of the outer loops."""
    loops, before, after = site.all_loops, [], []
    for depth, (outer, inner) in enumerate(zip(loops, [*loops[1:], site.node], strict=False), 1):
        parts = ir.statements_of(outer.body)
        place = next((n for n, part in enumerate(parts) if part.same_as(inner)), None)
        if place is None:
            raise ScheduleError(f"needs only loops around {site.name}, and no block or `if`.")
        if place:
            before.append(in_copies(loops[:depth], ir.sequence(parts[:place])))
        if parts[place + 1 :]:
            after.append(in_copies(loops[:depth], ir.sequence(parts[place + 1 :])))
    if not before and not after:
        return site.func
    top = site.at(loops[0])
    return top.replaced_by(*before, ir.nest(loops, site.node), *reversed(after))


class Distribution(Core):
    def _note_on(self, site: Cursor, key: str, value: Any) -> None:
        if key in site.node.annotations:
            raise ScheduleError(f"has already been applied to {site.name}.")
        if not (apart := _in_a_nest_of_its_own(site)).same_as(self._func):
            self._commit(apart)
        site = refind(self._func, site)
        notes = {**site.node.annotations, key: json.dumps(value)}
        func = site.replaced_by(ir.replace(site.node, annotations=notes))
        check_sharding(func)
        self._accept(func.with_attr(IS_SPREAD, True))

    def _loops_near(self, site: Cursor) -> list[Cursor]:
        nest = site.outermost_below(root_of(self._func))
        return [other for other in nest.inside() if isinstance(other.node, tirx.For)]

    @primitive
    def distribute(self, loop: Loop, grid_axes: Any) -> None:
        """Give each rank along some axes of the grid one stretch of a loop's iterations.

        Before::

            for i, j, k in grid(64, 64, 64): C[i, j] += A[i, k] * B[k, j]

        After ``distribute(i, grid_axes=[0])``, on the second of two ranks::

            for i, j, k in grid(32, 64, 64): C[32 + i, j] += A[32 + i, k] * B[k, j]

        Other nests follow by their accesses, and transfers are inserted. Ranks that share a
        reduction's loop combine their results, with its initial value counted once. Statements
        beside the loop move to nests of their own.
        """
        site, axes = self._loop(loop), as_written(grid_axes_from(grid_axes))
        with self._offering(
            "Legal loops", self._loops_near(site), lambda sch, at: sch.distribute(at, axes)
        ):
            self._note_on(site, GRID_AXES, axes)

    @primitive
    def stream(self, loop: Loop, panels: int, overlap: bool = True) -> None:
        """Run a reduction's loop in panels, and let each rank fetch operands for one at a time.

        Before::

            fetch(B[0:64, :])
            for i, j, k in grid(32, 64, 64): C[i, j] += A[i, k] * B[k, j]

        After ``stream(k, panels=4)``::

            for p in range(4):
                fetch(B[16 * p : 16 * p + 16, :])
                for i, j, k in grid(32, 64, 16): C[i, j] += A[i, 16 * p + k] * B[16 * p + k, j]

        Each rank starts at another panel. With ``overlap``, the next is fetched during each.
        """
        site, count = self._loop(loop), whole_number(panels, "panels")
        if count > MOST_PANELS:
            raise ScheduleError(f"asks for {count:,} panels; the limit is {MOST_PANELS}.")
        with self._offering(
            "Legal loops", self._loops_near(site), lambda sch, at: sch.stream(at, count)
        ):
            self._note_on(site, PANELS, [count, bool(overlap)])

    @primitive
    def shard(self, buffer: Any, dim: int, grid_axes: Any) -> None:
        """Pin a buffer's layout: one dimension is cut along some axes of the grid.

        Before::

            A: float32[64, 64]

        After ``shard("A", dim=0, grid_axes=[0])``, on the second of two ranks::

            A: float32[32:64, 0:64]

        Ranks along the axes that no call names hold copies. Nests follow by their accesses.
        """
        known = {str(b.name): b for b in buffers_of(self._func)}
        name = str(getattr(buffer, "name", buffer))
        if name not in known:
            raise ScheduleError(f"names an {unknown_name('buffer', name, known)}")
        count, axes = len(known[name].shape), as_written(grid_axes_from(grid_axes))
        if whole_number(dim, "dim", -count) >= count:
            raise ScheduleError(f"names dimension {dim}, and {name} has {count}.")
        texts = tags(self._func, SHARDINGS)
        dims = json.loads(texts[name]) if name in texts else [[]] * count
        if dims[dim]:
            raise ScheduleError(f"finds dimension {dim} of {name} already cut along {dims[dim]}.")
        dims[dim] = axes
        func = with_tags(self._func, SHARDINGS, {**texts, name: json.dumps(dims)})
        self._accept(func.with_attr(IS_SPREAD, True))
