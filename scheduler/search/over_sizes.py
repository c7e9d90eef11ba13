"""Tuning one group for a range of sizes.

Symbolic candidates are searched at a few *anchors* of the range. The best of each are then timed
across the whole range, and those times decide which become variants, and where each takes over.
"""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from tilewright.programs.dtypes import Array
from tilewright.programs.errors import ProgramError, TargetError
from tilewright.programs.reference.checking import MIN_HARD_SETS, Reference
from tilewright.programs.size_ranges.conditions import UpperBounds, first_match
from tilewright.programs.size_ranges.values import Point, describe_point
from tilewright.targets.staging import with_values

from ..building.cache import KernelCache
from ..building.group import BuildRequest, BuiltGroup, build_group, link_variants
from ..building.known_schedules import Candidate, predicted_candidates, recorded_candidates
from ..building.many_groups import ManyGroups
from ..building.variants import check_at, point_for
from ..measuring import timing
from ..measuring.outcome import Outcome
from ..records.database import RANGE
from ..records.trials import Records
from ..spaces.base import Space
from ..spaces.size_choice import Grid, anchors_of, choose_variants
from ..spaces.target_rules import space_for
from .budget import Budget
from .job import Job
from .tuning_run import TuningRun

_MAX_ANCHORS, _SECONDS_FOR_AN_ANCHOR, _TRIALS_FOR_AN_ANCHOR = 5, 5.0, 4
_FEWEST_ANCHORS, _LEAST_TRIALS_AT_AN_ANCHOR, _SHORTEST_SEARCH = 3, 12, 0.5
_FIRST_SHARE = 0.85
_OPTIONAL_FRACTION = 0.06
"""The share of the seconds that may go to building alternatives to the anchors' winners."""
_TIMING_FRACTION, _MAX_TIMING_SECONDS, _SHORTEST_TIMING = 0.07, 6.0, 0.001
_LEADERS = 6
_TERMS_FOR_DATA = 100_000
"""The reference at a point of the grid only has to find valid data, so it computes little."""
_HARD_SETS_OF_ALL_ENTRANTS = 48


@dataclass(frozen=True)
class _Entrant:
    """A candidate that is timed across the range."""

    candidate: Candidate
    anchor: Point
    layout: Hashable = None
    """Equal for those that prepare the constants alike. None if that is not known."""
    is_optional: bool = False
    """Whether it is only an alternative to its anchor's winner, and is built if there is time."""


class RangeTuner:
    """Call ``search``, and then ``finish``."""

    def __init__(self, job: Job, records: Records, show: Callable[[int, float], None]) -> None:
        """``show`` is told the number of trials so far, and the best time at the anchor."""
        self._job, self._records, self._show = job, records, show
        self._grid = job.program.points
        self.statuses: Counter[str] = Counter()
        self.is_interrupted = False
        self.runs: list[TuningRun] = []
        self._seconds_searching = 0.0
        self._entrants: dict[str, _Entrant] = {}
        self._timing_seconds = min(_TIMING_FRACTION * job.budget.seconds, _MAX_TIMING_SECONDS)

    def _enter(self, entrant: _Entrant) -> None:
        self._entrants.setdefault(entrant.candidate.trace.to_json(), entrant)

    def _most_robust(self, space: Space, run: TuningRun, near: Grid) -> Array | None:
        """Returns the leader that should be fastest around its anchor, and not just at it."""
        leaders = [entry for entry in run.leaderboard.ranked() if entry.vector is not None]
        if not (leaders := leaders[:_LEADERS]) or space.name is None:
            return None
        vectors = np.array([entry.vector for entry in leaders])
        points = [run.program.focus, *(point for point, _ in near)]
        logs = np.log(np.array([space.estimates_at(vectors, point) for point in points]))
        expected = np.log([entry.latency for entry in leaders]) + logs[1:].mean(axis=0) - logs[0]
        return np.asarray(vectors[expected.argmin()])

    def _enter_vector(self, space: Space, vector: Array, anchor: Point) -> None:
        candidate = Candidate("tuned", space.build(vector).trace, space.name)
        self._enter(_Entrant(candidate, anchor, space.constant_layouts(vector[None])[0], True))

    def _enter_leaders(self, space: Space, run: TuningRun, near: Grid) -> None:
        anchor, entries = run.program.focus, run.leaderboard.final_order()
        if run.winners:
            vector = entries[0].vector if run.winners[0].space else None
            layout = None if vector is None else space.constant_layouts(vector[None])[0]
            self._enter(_Entrant(run.winners[0], anchor, layout))
        if self._job.space_function is not None:
            return
        if not run.statuses and run.first_prediction is not None:
            self._enter(_Entrant(run.first_prediction, anchor))
        if (robust := self._most_robust(space, run, near)) is not None:
            self._enter_vector(space, robust, anchor)
        # If one that shares the first winner's packed constants is nearly as fast, it is taken.
        first = next(iter(self._entrants.values()), None)
        for vector in (entry.vector for entry in entries if entry.vector is not None):
            if first and first.layout and space.constant_layouts(vector[None])[0] == first.layout:
                self._enter_vector(space, vector, anchor)
                break

    @property
    def _seconds_to_build(self) -> float:
        """What one more entrant takes: closing a run does the same, and the cores share that."""
        each = [run.closing_seconds for run in self.runs if run.statuses]
        return statistics.mean(each or [0]) / self._job.target.cores

    def _plan_closing(self, anchors: int) -> None:
        optional = min(
            _OPTIONAL_FRACTION * self._job.budget.seconds, anchors * self._seconds_to_build
        )
        building = (anchors + 1) * self._seconds_to_build + optional
        self._job.budget.closing_seconds = building + self._timing_seconds

    def _anchors_affordable(self, left: int) -> int:
        """Where starting a search is slow, fewer anchors get more of the time each."""
        trials = self.statuses.total()
        least = _LEAST_TRIALS_AT_AN_ANCHOR * self._seconds_searching / max(trials, 1)
        affordable = self._job.budget.seconds_left / max(least, _SHORTEST_SEARCH)
        return int(np.clip(affordable, min(left, _FEWEST_ANCHORS - len(self.runs)), left)) or 1

    def _next_share(self, left: int) -> Budget | None:
        """Returns the budget for the next of some anchors, or None if too little is left."""
        budget, is_first = self._job.budget, not self.runs
        self._plan_closing(len(self.runs) + left)
        sharing = min(left, _FEWEST_ANCHORS) if is_first else self._anchors_affordable(left)
        self._plan_closing(len(self.runs) + sharing)
        trials, seconds = budget.trials - self.statuses.total(), budget.seconds_left / sharing
        if not is_first and (trials < 1 or seconds < _SHORTEST_SEARCH):
            return None
        # The first share is taken before the cost of closing is known, so it is cut short.
        seconds = max(seconds * (_FIRST_SHARE if is_first else 1), _SHORTEST_SEARCH)
        return budget.part(trials if trials == math.inf else math.ceil(trials / left), seconds)

    def _search_at(self, whole: Space, anchor: Point, part: Budget) -> TuningRun:
        job = self._job
        check = check_at(job.check, job.program.at(anchor))
        if any(check.reference.sizes.get(name) != size for name, size in anchor.items()):
            raise ProgramError(
                f"{job.program.name} cannot run on random data at {describe_point(anchor)}. "
                "Give sizes= only values that it takes."
            )
        # The first winner, with its tiles cut down, would share its packed constants.
        suggestions = [winner.decisions for run in self.runs[:1] for winner in run.winners[:1]]
        own = replace(job, check=check, budget=part)
        return own.search(partial(whole.at, anchor), None, self._on_trial, suggestions)

    def search(self) -> None:
        job, budget = self._job, self._job.budget
        count = min(budget.seconds / _SECONDS_FOR_AN_ANCHOR, budget.trials / _TRIALS_FOR_AN_ANCHOR)
        anchors = anchors_of(self._grid, int(np.clip(count, _FEWEST_ANCHORS, _MAX_ANCHORS)))
        whole = space_for(job.program, job.target)
        for number, (anchor, near) in enumerate(anchors):
            if part := self._next_share(len(anchors) - number):
                self.runs.append(run := self._search_at(whole, anchor, part))
                self._seconds_searching += part.elapsed
                self.statuses += run.statuses
                self._enter_leaders(whole.at(anchor), run, near)
                if run.is_interrupted:
                    self.is_interrupted = True
                    return
            elif number < _FEWEST_ANCHORS and budget.seconds_left > 0 and not job.space_function:
                # With few trials, the sizes that got none are still served as `compile` would.
                predicted = predicted_candidates(job.program, whole.at(anchor), ())
                for candidate in islice(predicted, 1):
                    self._enter(_Entrant(candidate, anchor))

    def _on_trial(self, run: TuningRun) -> None:
        self._show((self.statuses + run.statuses).total(), run.leaderboard.best)

    def _enter_known(self) -> None:
        """The variants on record compete again, so that a later run never loses speed."""
        if self._job.space_function is None:
            for known in recorded_candidates(self._records)[:1]:
                variants = known.trace.variants()
                conditions = first_match([bounds for bounds, _ in variants])
                for (_, trace), condition in zip(variants, conditions, strict=True):
                    anchor = point_for(self._job.program, condition)
                    self._enter(_Entrant(replace(known, trace=trace), anchor))

    def _build(self, entrants: Sequence[_Entrant]) -> list[BuiltGroup]:
        job, cache = self._job, KernelCache()
        sets = max(_HARD_SETS_OF_ALL_ENTRANTS // len(entrants), MIN_HARD_SETS)
        check = replace(job.check, max_hard_sets=min(sets, job.check.max_hard_sets))
        whole = BuildRequest(job.program, job.target, check, (), ())
        requests = [whole.at(entrant.anchor, entrant.candidate) for entrant in entrants]
        return ManyGroups(
            requests, cache, partial(build_group, cache=cache), min_for_workers=2
        ).run()

    def _times(self, built: Sequence[BuiltGroup]) -> Iterator[tuple[Point, float, list[float]]]:
        """Yields each point that random data suits, with its weight and the kernels' times."""
        job, start = self._job, time.monotonic()
        kernels = [with_values(own.kernel, job.check.inputs) for own in built]
        for number, (point, weight) in enumerate(self._grid):
            check = check_at(job.check, job.program.at(point))
            try:
                reference = Reference(check.program, check.inputs, 1, _TERMS_FOR_DATA)
            except ProgramError:
                continue  # The program's data must meet constraints at this size.
            if all(reference.sizes.get(name) == size for name, size in point.items()):
                values = job.program.passed(reference.guarded_arguments().values)
                timers = [partial(job.target.time, kernel, values) for kernel in kernels]
                left = self._timing_seconds - (time.monotonic() - start)
                seconds = max(left / (len(self._grid) - number), _SHORTEST_TIMING)
                yield point, weight, timing.side_by_side(timers, seconds, _SHORTEST_TIMING)

    def _record(self, built: BuiltGroup, grid: Grid, seconds: Sequence[float]) -> None:
        program, points = self._job.program, [point for point, _ in grid]
        curve = {
            "spans": [[own.values[0], own.values[-1]] for own in program.size_range.values()],
            "points": points,
            "seconds": list(seconds),
            "operations": [program.operations_at(point) for point in points],
        }
        latency = seconds[points.index(program.focus) if program.focus in points else -1]
        outcome, spent = Outcome("ok", latency), self._job.budget.elapsed
        trial = self._records.add(built.candidate.trace, RANGE, curve, outcome, None, spent)
        self._records.set_winner(trial, latency)

    def finish(self) -> BuiltGroup | None:
        """Returns the checked kernel of the best variants, or None if no candidate works."""
        self._enter_known()
        if not (entrants := list(self._entrants.values())):
            return None
        job, optional = self._job, [entrant for entrant in entrants if entrant.is_optional]
        spare = _OPTIONAL_FRACTION * job.budget.seconds / max(self._seconds_to_build, 1e-3)
        entrants = [entrant for entrant in entrants if not entrant.is_optional]
        built = self._build(entrants := entrants + optional[: int(min(spare, len(optional)))])
        if not (timed := list(self._times(built))):
            raise TargetError(f"{job.program.name} cannot run on random data at any of its sizes.")
        grid, table = [row[:2] for row in timed], np.transpose([row[2] for row in timed])
        layouts = [n if own.layout is None else own.layout for n, own in enumerate(entrants)]
        layouts = layouts if job.program.constant_names else [0] * len(entrants)
        chosen = choose_variants(table, grid, layouts)
        variants: list[tuple[UpperBounds, BuiltGroup]] = [(b, built[n]) for b, n in chosen]
        linked = link_variants(BuildRequest(job.program, job.target, job.check), variants)
        conditions = list(zip(first_match([b for b, _ in chosen]), chosen, strict=True))
        owners = [next(n for test, (_, n) in conditions if test.holds(at)) for at, _ in grid]
        if linked.origin == "tuned":
            self._record(linked, grid, table[owners, range(len(grid))].tolist())
        return linked
