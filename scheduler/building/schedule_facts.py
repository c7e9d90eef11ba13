"""Reads off a scheduled function what it does for speed, and what keeps it from doing more.

It looks at the function and not at the space, so it serves hand-written schedules too.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

from tvm import tirx

from tilewright.primitives.core.cursor import Cursor, leaf_blocks
from tilewright.primitives.core.handles import Loop
from tilewright.primitives.core.trace import Trace
from tilewright.primitives.fusion import EPILOGUE_OF
from tilewright.primitives.intrinsics.replacement import INTRINSIC
from tilewright.primitives.schedule import Schedule
from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.constants import constant_buffers
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.size_ranges.extents import nominal_trip_count
from tilewright.targets.base import Target

_MIN_SHARE_OF_WORK = 0.02
"""A block that runs less than this fraction of the group's instances is not worth a remark."""
_MAX_BLOCKS_TRIED = 4


def _is_threaded(loop: ir.Loop) -> bool:
    return bool(loop.kind == ir.PARALLEL or ir.thread_axis(loop))


def _loop_text(loop: ir.Loop) -> str:
    thread = f" as {ir.thread_axis(loop)}" if ir.thread_axis(loop) else ""
    return f"{loop.loop_var.name} ({loop.extent}){thread}"


def _vector_loop(cursor: Cursor) -> ir.Loop | None:
    loops = [*cursor.all_loops, *ir.collect(cursor.node, tirx.For)]
    return next((loop for loop in loops if loop.kind == ir.VECTORIZED), None)


def _is_copy(cursor: Cursor) -> bool:
    value = getattr(cursor.block.body, "value", None)
    while isinstance(value, tirx.Cast):
        value = value.value
    return isinstance(value, ir.Load)


class ScheduleFacts:
    """Each public method returns phrases for one row of ``tw.explain``."""

    def __init__(self, program: Program, func: Func, trace: Trace, target: Target) -> None:
        self._program, self._trace, self._target = program, trace, target
        known, leaves = constant_buffers(func), leaf_blocks(func)
        self._prepared = [cursor for cursor in leaves if not known.isdisjoint(cursor.written)]
        """The blocks that run when the kernel is built."""
        self._blocks = [cursor for cursor in leaves if known.isdisjoint(cursor.written)]
        self._original = {cursor.name for cursor in leaf_blocks(program.func)}

    def vectorized(self) -> list[str]:
        found = []
        for cursor in self._blocks:
            if intrinsic := cursor.block.annotations.get(INTRINSIC):
                found.append(f"{cursor.name} by the micro-kernel {intrinsic}")
            elif (loop := _vector_loop(cursor)) is not None:
                rows = [str(o.extent) for o in cursor.all_loops if o.kind == ir.UNROLLED]
                tile = f", unrolled {' by '.join(rows)} times" if rows else ""
                found.append(f"{cursor.name} along {_loop_text(loop)}{tile}")
        return found

    def parallel(self) -> list[str]:
        blocks_by_loops: dict[str, list[str]] = {}
        for cursor in self._blocks:
            if loops := ", ".join(map(_loop_text, filter(_is_threaded, cursor.all_loops))):
                blocks_by_loops.setdefault(loops, []).append(cursor.name)
        return [f"{', '.join(blocks)} over {loops}" for loops, blocks in blocks_by_loops.items()]

    def packed(self) -> list[str]:
        found = [
            f"{', '.join(str(b.name) for b in c.read if b not in set(c.written)) or c.name} into "
            f"{c.written[0].name}, at build time"
            for c in self._prepared
        ]
        for cursor in self._blocks:
            if cursor.name not in self._original and _is_copy(cursor) and cursor.written:
                readers = (c for c in self._blocks if cursor.feeds(c))
                shared = {o.loop_var for reader in readers for o in reader.all_loops}
                around = [loop for loop in cursor.all_loops if loop.loop_var in shared]
                where = f"in each iteration of {around[-1].loop_var.name}" if around else "once"
                found.append(f"{cursor.read[0].name} into {cursor.written[0].name}, {where}")
        return found

    def fused(self) -> list[str]:
        remaining, found = {cursor.name for cursor in (*self._prepared, *self._blocks)}, []
        if gone := [c.name for c in leaf_blocks(self._program.func) if c.name not in remaining]:
            found.append(f"{', '.join(gone)} merged into other blocks")
        nests: dict[ir.Var, list[str]] = {}
        for cursor in self._blocks:
            if EPILOGUE_OF in cursor.block.annotations:
                found.append(f"{cursor.name} as an epilogue")
            elif cursor.name in self._original and cursor.all_loops:
                nests.setdefault(cursor.all_loops[0].loop_var, []).append(cursor.name)
        shared = (pair for pair in nests.items() if len(pair[1]) > 1)
        return found + [f"{', '.join(names)} in one loop, {var.name}" for var, names in shared]

    @cached_property
    def _schedule(self) -> Schedule:
        return Schedule.from_trace(self._program, self._trace)

    def _refusal(self, cursor: Cursor, step: Callable[[Schedule, Loop], object], n: int) -> str:
        """Returns why a step on a block's n-th loop is refused, or nothing if it is not."""
        try:
            loops = (sch := self._schedule.copy()).get_loops(cursor.name)
            if not loops:
                return "It has no loop of its own."
            step(sch, loops[n])
        except ScheduleError as error:
            return str(error).splitlines()[0]
        return ""

    def _gathers(self, cursor: Cursor, loop: ir.Loop) -> Iterator[str]:
        ranges, bindings = Ranges(cursor.all_loops), ir.bindings(cursor.node)
        is_reduction, slow = bool(cursor.axes(ir.REDUCE)), {}
        for access in ir.accesses(cursor.block.body):
            buffer, indices = ir.buffer_of(access), ir.substitute(access.indices, bindings)
            # A reduction's result stays in registers while its terms are added.
            if not ir.uses(indices, {loop.loop_var}) or (is_reduction and buffer in cursor.written):
                continue
            *rows, last = (ranges.linear(i).split({loop.loop_var})[0] for i in indices)
            if any(ir.uses(load, {loop.loop_var}) for load in ir.collect(indices, ir.Load)):
                slow[buffer.name] = "at indices from data"
            elif not last.is_affine or any(not row.is_affine for row in rows):
                slow[buffer.name] = "at indices that are not affine"
            elif any(row.terms for row in rows) or abs(last.terms.get(loop.loop_var, 1)) != 1:
                slow[buffer.name] = "with a stride"
        for name, how in slow.items():
            yield f"The vectors of {cursor.name} access {name} {how}, which is slow."

    def obstacles(self, tries_steps: bool) -> list[str]:
        """With ``tries_steps``, it asks the primitives why a loop is not a vector or parallel."""
        work = [nominal_trip_count(cursor.all_loops) for cursor in self._blocks]
        order = sorted(range(len(work)), key=work.__getitem__, reverse=True)[:_MAX_BLOCKS_TRIED]
        found: list[str] = []
        for cursor in (self._blocks[n] for n in order if work[n] >= _MIN_SHARE_OF_WORK * sum(work)):
            loop, name = _vector_loop(cursor), cursor.name
            is_threaded = any(map(_is_threaded, cursor.all_loops))
            found += self._target.obstacles_in(cursor.block)
            if loop is not None and not _is_copy(cursor):
                found += self._gathers(cursor, loop)
            is_scalar = loop is None and INTRINSIC not in cursor.block.annotations
            if is_scalar and self._target.needs_vectors:
                why = self._refusal(cursor, Schedule.vectorize, -1) if tries_steps else ""
                found.append(f"{name} runs one element at a time. {why}".strip())
            if not is_threaded and self._target.has_threads:
                why = self._refusal(cursor, Schedule.parallel, 0) if tries_steps else ""
                found.append(f"{name} runs on one thread. {why}".strip())
        return found
