"""The schedules to try for a program without tuning it: recorded ones, then predicted ones."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from tilewright.primitives.core.trace import Trace
from tilewright.programs.errors import ScheduleError, warn
from tilewright.programs.files import FileName
from tilewright.programs.program import Program
from tilewright.targets.base import Target

from .records.trials import Records
from .search.evolution import EvolutionarySearch
from .spaces.base import Space

_T = TypeVar("_T", bound=Target)
_RECORDS_TRIED = 5
_PREDICTIONS_TRIED = 3
_MAX_SHAPE_DISTANCE = 3.1
"""The largest distance between two shapes at which one borrows the other's best decisions.

The distance is the sum of ``abs(log2(ratio))`` over the loop lengths, so the ratios may multiply to
about 8. Further off, the cost model predicts better than the record does.
"""


def recorded_traces(program: Program, target: Target, db: FileName | None) -> list[Trace]:
    """Returns the traces of the program's best trials on this machine, best first."""
    with Records(db, program, target.machine, writes=False) as records:
        return [records.trace_of(trial) for trial in records.best(_RECORDS_TRIED)]


def predicted_traces(
    program: Program, target: _T, db: FileName | None, space_for: Callable[[Program, _T], Space]
) -> Iterator[Trace]:
    """Yields the traces that are likely to be fast, without measuring any.

    The first takes the decisions that won at the nearest recorded shape, if that shape is close
    enough. The rest are those that the cost model ranks highest.
    """
    space = space_for(program, target)
    search = EvolutionarySearch(space, seed=0)
    with Records(db, program, target.machine, writes=False) as records:
        for distance, trial in records.nearest_winners(str(space.name), 1):
            if distance <= _MAX_SHAPE_DISTANCE:
                search.suggest(trial.decisions)
    for vector in search.propose(_PREDICTIONS_TRIED):
        try:
            trace = space.build(vector).trace
        except ScheduleError as error:
            warn(f"a predicted schedule of {program.name} is dropped: {error}")
        else:
            yield trace
