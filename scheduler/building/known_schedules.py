"""The schedules to try for a program without tuning it: recorded ones, then predicted ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.primitives.core.trace import Trace
from tilewright.programs.dtypes import Array
from tilewright.programs.errors import ScheduleError, warn
from tilewright.programs.files import FileName, JsonObject
from tilewright.programs.program import Program
from tilewright.programs.size_ranges.values import DEFAULT_VALUES
from tilewright.targets.base import Target
from tilewright.targets.runtime.kernel import Origin

from ..records.database import RANGE
from ..records.trials import Records, Trial
from ..search.evolution import EvolutionarySearch
from ..spaces.base import Space
from ..spaces.size_choice import anchors_of, choose_variants

_RECORDS_TRIED = 5
_PREDICTIONS_TRIED = 3
_PREDICTED_ANCHORS, _PREDICTIONS_PER_ANCHOR = 4, 48
_DOUBT_OF_ESTIMATES = 2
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
    if not records.program.is_ranged:
        return [Candidate.of_trial(trial, records) for trial in records.best(_RECORDS_TRIED)]
    # A program whose lengths are scalars may also have been tuned for one value of them.
    plain = records.of(records.program.with_size_range({}), registers=False)
    wider = [Candidate("tuned", trace, RANGE) for trace in records.winners_of_ranges()]
    return [*wider, *([] if records.program.sizes else recorded_candidates(plain))]


def recorded_traces(program: Program, target: Target, db: FileName | None) -> list[Trace]:
    with Records(db, program, target.machine, writes=False) as records:
        return [candidate.trace for candidate in recorded_candidates(records)]


def nearby_decisions(
    records: Records, target: Target, max_distance: float = _MAX_SHAPE_DISTANCE
) -> tuple[JsonObject, ...]:
    """Returns the decisions that won at the nearest recorded shape, if that is close enough."""
    nearest = [] if records.program.is_ranged else records.nearest_winners(target.kind, 1)
    return tuple(trial.decisions for distance, trial in nearest if distance <= max_distance)


def predicted_candidates(
    program: Program, space: Space, suggestions: Sequence[JsonObject]
) -> Iterator[Candidate]:
    """Yields the schedules that are likely to be fast, without measuring any.

    The first are the closest to the suggested decisions, where those suit the program. The rest
    are those that the cost model ranks highest.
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


def predicted_variants(program: Program, space: Space) -> Candidate | None:
    """Returns the schedules that are estimated to serve a range of sizes best, as one trace."""
    grid, pool, times, layouts = program.points, list[tuple[Space, Array]](), [], []
    if not grid:
        return None
    is_guessed = all(own == DEFAULT_VALUES for own in program.size_range.values())
    for anchor, _ in anchors_of(grid, _PREDICTED_ANCHORS - is_guessed):
        focused = space.at(anchor)
        vectors = EvolutionarySearch(focused, seed=0).best_estimated(_PREDICTIONS_PER_ANCHOR)
        # The first anchor's best, with its tiles cut down, shares that one's packed constants.
        vectors = np.array([*vectors, *(vector for _, vector in pool[:1])])
        pool += [(focused, vector) for vector in vectors]
        times.append(np.transpose([focused.estimates_at(vectors, point) for point, _ in grid]))
        layouts += focused.constant_layouts(vectors)
    table, traces = np.concatenate(times), dict[int, Trace]()
    for _ in range(_PREDICTIONS_TRIED):
        chosen = choose_variants(table, grid, layouts, _DOUBT_OF_ESTIMATES)
        try:
            for _, n in chosen:
                traces[n] = traces.get(n) or pool[n][0].build(pool[n][1]).trace
        except ScheduleError as error:
            warn(f"a predicted schedule of {program.name} is dropped: {error}")
            table[n] = table.max()
        else:
            variants = [(bounds, traces[n]) for bounds, n in chosen]
            return Candidate("predicted", Trace.of_variants(variants), RANGE)
    return None
