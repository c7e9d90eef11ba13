"""Inlines elementwise producers into their readers, accepting more or less recomputation."""

import math

from tvm import tirx

from tilewright.primitives.core.cursor import Cursor, find_block
from tilewright.primitives.core.loop_alignment import distinct
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs import ir
from tilewright.programs.constants import constant_buffers
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.size_ranges.extents import nominal_trip_count
from tilewright.targets.workspace import nominal_bytes

from ..nests import perfectly_nested_blocks, readers_of, try_steps
from ..structures import Alternatives
from ..work import work_of

_MAX_INLINED_NODES = 400
_CHEAP_RECOMPUTATION = 4
"""By default, a value that takes no math function may be computed this many times."""


def _decodes(cursor: Cursor) -> bool:
    """Whether a block widens narrow data, so that its result takes far more memory than that."""
    sources, result = cursor.read, cursor.written[0]
    largest = max(sources, key=nominal_bytes, default=result)
    is_narrow = numpy_type(ir.dtype_of(largest)).itemsize < numpy_type(ir.dtype_of(result)).itemsize
    return is_narrow and sum(map(nominal_bytes, sources)) <= 0.6 * nominal_bytes(result)


def _is_worth_inlining(cursor: Cursor, max_recomputation: float) -> bool:
    """Whether inlining a block keeps the code small, and computes each value few enough times."""
    if cursor.axes(ir.REDUCE):
        return False
    loads = [(reader, reader.loads(cursor.written[0])) for reader in readers_of(cursor)]
    size = len(ir.collect(cursor.block.body, (ir.Load, tirx.Add, tirx.Mul, ir.Call)))
    if size * sum(len(own) for _, own in loads) > _MAX_INLINED_NODES:
        return False
    # A product decodes its operand in registers, or a panel at a time while it packs it.
    if _decodes(cursor) and all(reader.axes(ir.REDUCE) and len(own) == 1 for reader, own in loads):
        return True
    # What is computed from constants alone costs a call nothing, unless it makes them larger.
    constants, result = constant_buffers(cursor.func), cursor.written[0]
    is_prepared = result in constants and any(r.written[0] not in constants for r, _ in loads)
    if is_prepared and nominal_bytes(result) <= 2 * sum(map(nominal_bytes, cursor.read)):
        return False
    uses = sum(nominal_trip_count(reader.all_loops) * len(distinct(own)) for reader, own in loads)
    if math.isfinite(max_recomputation) and work_of(cursor.block.body).calls:
        max_recomputation = 1
    return uses <= max_recomputation * nominal_trip_count(cursor.all_loops)


def _inlined(sch: Schedule, max_recomputation: float) -> Schedule:
    arguments = set(scheduled_func(sch).params)
    for name in [cursor.name for cursor in perfectly_nested_blocks(sch)]:
        cursor = find_block(scheduled_func(sch), name)
        if (
            cursor
            and arguments.isdisjoint(cursor.written)
            and _is_worth_inlining(cursor, max_recomputation)
        ):
            after = try_steps(sch, Schedule.compute_inline, name)
            # A block that stays, to check its indices from data, would be computed twice.
            if after is not None and find_block(scheduled_func(after), name) is None:
                sch = after
    return sch


def inline_producers(sch: Schedule) -> Alternatives:
    free = _inlined(sch, 1)
    yield "", (cheap := _inlined(free, _CHEAP_RECOMPUTATION))
    yield "inlined", _inlined(cheap, math.inf)
    yield "stored", free
