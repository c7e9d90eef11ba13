"""The schedules to try for a program without tuning it: recorded ones, then predicted ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tilewright.primitives.core.trace import Trace
from tilewright.programs.errors import ScheduleError, warn
from tilewright.programs.files import FileName, JsonObject
from tilewright.programs.program import Program
from tilewright.targets.base import Target
from tilewright.targets.runtime.kernel import Origin

from ..records.trials import Records, Trial
from ..search.evolution import EvolutionarySearch
from ..spaces.base import Space

_RECORDS_TRIED = 5
_PREDICTIONS_TRIED = 3
_MAX_SHAPE_DISTANCE = 3.1
"""The largest distance between two shapes at which one borrows the other's best decisions.

The distance is the sum of ``abs(log2(ratio))`` over the loop lengths, so the ratios may multiply to
about 8. Further off, the cost model predicts better than the record does.
"""


@dataclass(frozen=True)
class Candidate:
    """A schedule to try, and where it came from."""

    origin: Origin
    trace: Trace
    space: str | None = None
    decisions: JsonObject = field(default_factory=dict)
    """The space and the knobs' values that gave it, with which it can be recorded as a trial."""

    @classmethod
    def of_trial(cls, trial: Trial, records: Records) -> "Candidate":
        return cls("tuned", records.trace_of(trial), trial.space, trial.decisions)


def recorded_candidates(records: Records) -> list[Candidate]:
    """Returns the program's best trials on this machine, best first."""
    return [Candidate.of_trial(trial, records) for trial in records.best(_RECORDS_TRIED)]


def recorded_traces(program: Program, target: Target, db: FileName | None) -> list[Trace]:
    with Records(db, program, target.machine, writes=False) as records:
        return [candidate.trace for candidate in recorded_candidates(records)]


def nearby_decisions(records: Records, target: Target) -> tuple[JsonObject, ...]:
    """Returns the decisions that won at the nearest recorded shape, if that is close enough."""
    nearest = records.nearest_winners(target.kind, 1)
    return tuple(trial.decisions for distance, trial in nearest if distance <= _MAX_SHAPE_DISTANCE)


def predicted_candidates(
    program: Program, space: Space, suggestions: Sequence[JsonObject]
) -> Iterator[Candidate]:
    """Yields the schedules that are likely to be fast, without measuring any.

    The first are the closest to the suggested decisions. The rest are those that the cost model
    ranks highest.
    """
    search = EvolutionarySearch(space, seed=0)
    for decisions in suggestions:
        search.suggest(decisions)
    for vector in search.propose(_PREDICTIONS_TRIED):
        try:
            trace = space.build(vector).trace
        except ScheduleError as error:
            warn(f"a predicted schedule of {program.name} is dropped: {error}")
        else:
            yield Candidate("predicted", trace, space.name, space.decisions(vector))
