"""The schedules to try for a program with no new trial: those on record, then predicted ones."""

from collections.abc import Iterator
from typing import Any

from ..primitives.trace import Trace
from ..programs.errors import ScheduleError
from ..programs.program import Program
from ..targets.base import Target
from .records import Records
from .search import Search
from .space import Space

_RECORDS_TRIED = 5
_PREDICTIONS_TRIED = 3


def recorded(program: Program, target: Target, db: Any) -> list[Trace]:
    with Records(db, program, target.machine, writes=False) as records:
        return [records.trace_of(trial) for trial in records.best(_RECORDS_TRIED)]


def predicted(space: Space) -> Iterator[Trace]:
    for vector in Search(space, seed=0).propose(_PREDICTIONS_TRIED):
        try:
            yield space.build(vector).trace
        except ScheduleError:
            continue
