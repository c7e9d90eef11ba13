"""The schedules to try for a program with no new trial: those on record, then predicted ones."""

from collections.abc import Callable, Iterator
from typing import Any

from tilewright.primitives.core.trace import Trace
from tilewright.programs.errors import ScheduleError
from tilewright.programs.program import Program
from tilewright.targets.base import Target

from .records.trials import Records
from .search.evolution import Search
from .spaces.base import Space

_RECORDS_TRIED = 5
_PREDICTIONS_TRIED = 3
_FARTHEST_TRUSTED = 3.1
"""In doublings, summed over the loops. Further off, the model knows better than a record."""


def recorded(program: Program, target: Target, db: Any) -> list[Trace]:
    with Records(db, program, target.machine, writes=False) as records:
        return [records.trace_of(trial) for trial in records.best(_RECORDS_TRIED)]


def predicted(
    program: Program, target: Target, db: Any, space_for: Callable[[Program, Any], Space]
) -> Iterator[Trace]:
    """What won at the nearest recorded shape if that is near, then the model's choices."""
    space = space_for(program, target)
    search = Search(space, seed=0)
    with Records(db, program, target.machine, writes=False) as records:
        for distance, trial in records.nearest(str(space.name), 1):
            if distance <= _FARTHEST_TRUSTED:
                search.suggest(trial.decisions)
    for vector in search.propose(_PREDICTIONS_TRIED):
        try:
            yield space.build(vector).trace
        except ScheduleError:
            continue
