"""Turns loops that were written without blocks into the nests that the other rules expect.

A private scalar becomes an array, so that its statements can get nests of their own, and the
statement that starts a reduction becomes its ``init``.
"""

from tilewright.primitives.core.cursor import Cursor, leaf_blocks
from tilewright.primitives.schedule import Schedule
from tilewright.programs import ir

from ..nests import compute_all_at_root, is_perfect, nests_of, perfectly_nested_blocks, try_steps
from ..structures import Alternatives

_MAX_ITERATIONS_FOR_AN_ARRAY = 1 << 24


def _separate(sch: Schedule, nest: list[Cursor]) -> None:
    first_writers = {buffer: block for block in reversed(nest) for buffer in block.written}
    for buffer, block in first_writers.items():
        indices = ir.substitute([store.indices for store in block.stores], ir.bindings(block.node))
        is_private = block.loops and not ir.uses(indices, {block.loops[0].loop_var})
        if is_private and ir.trip_count(block.loops) <= _MAX_ITERATIONS_FOR_AN_ARRAY:
            sch.expand_buffer(block.name, str(buffer.name))
    compute_all_at_root(sch, nest)


def _with_inits(sch: Schedule) -> Schedule:
    for update in perfectly_nested_blocks(sch):
        if update.axes(ir.REDUCE) and update.block.init is None:
            users = leaf_blocks(update.func, update.written)
            writers = [user.name for user in users if user.written == update.written]
            if position := writers.index(update.name):
                init = writers[position - 1]
                sch = try_steps(sch, Schedule.compose_reduction, init, update.name) or sch
    return sch


def recover_nests(sch: Schedule) -> Alternatives:
    yield "", _with_inits(sch)
    for nest in nests_of(sch):
        if not is_perfect(nest) and len(nest) > 1:
            sch = try_steps(sch, _separate, nest) or sch
    yield "expanded", _with_inits(sch)
