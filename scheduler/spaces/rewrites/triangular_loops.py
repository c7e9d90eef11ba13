"""Gives triangular loops constant extents and a predicate, so that they can be tiled.

Before::

    for i in range(N):
        for k in range(i + 1): Y[i] += A[i, k] * X[k]

After::

    for i, k in grid(N, N): Y[i] += A[i, k] * X[k]        # where k <= i
"""

from tvm import tirx

from tilewright.primitives.schedule import Schedule
from tilewright.programs import ir

from ..nests import is_perfect, nests_of, try_steps
from ..structures import Alternatives


def widen_triangular_loops(sch: Schedule) -> Alternatives:
    widened = sch
    for nest in nests_of(sch):
        has_test = type(nest[0].block.body) is tirx.IfThenElse
        is_one_store = len(ir.collect(nest[0].block.body, tirx.BufferStore)) == 1
        if len(nest) == 1 and is_one_store and (has_test or not is_perfect(nest)):
            widened = try_steps(widened, Schedule.widen_loops, nest[0].name) or widened
    yield "", sch
    yield "widened", widened
