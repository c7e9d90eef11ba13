"""Leaves out the terms that a mask removes at regular intervals, as in a transposed convolution."""

from tvm import tirx

from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs import ir

from ..nests import perfectly_nested_blocks, try_steps
from ..structures import Alternatives


def skip_periodic_masks(sch: Schedule) -> Alternatives:
    tests = ir.collect(scheduled_func(sch).body, (tirx.EQ, tirx.NE))
    for cursor in perfectly_nested_blocks(sch) if ir.collect(tests, ir.DIVISIONS) else ():
        if cursor.axes(ir.REDUCE):
            sch = try_steps(sch, Schedule.skip_phases, cursor.name) or sch
    yield "", sch
