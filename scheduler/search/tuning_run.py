"""One run of the search: candidates are proposed, measured, recorded, and timed again."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import numpy as np

from tilewright.primitives.core.trace import Trace
from tilewright.primitives.schedule import Schedule, scheduled_func, without_proofs
from tilewright.programs.dtypes import Array
from tilewright.programs.errors import ScheduleError, warn
from tilewright.programs.files import JsonObject
from tilewright.programs.ir import Func

from ..building.checks import Check
from ..building.known_schedules import Candidate
from ..measuring.local_workers import Measurer
from ..measuring.outcome import Outcome
from ..records.trials import Records, Trial
from ..spaces.base import Space
from .budget import FINAL_FRACTION, Budget
from .evolution import EvolutionarySearch
from .leaderboard import Leaderboard, LeaderboardEntry

_FINALISTS = 4
"""How many recorded trials a run starts by competing with, and how many winners it returns."""
_NEAREST_SHAPES = 3
_REFERENCE_MARGIN = 1.5
"""The leader replaces the reference kernel once it is faster by this factor."""
_SLOWEST_REFERENCE = 0.25
"""A kernel that takes more seconds than this is too slow to run beside every candidate."""
_RETIMING_FRACTION = 0.1
"""The fraction of the elapsed time that may go to timing the leaders again during the search."""
_FINAL_TIMINGS = 24
"""The end of a run takes at most this many timings, even if all its contenders are new."""
_RESUMED_TRIALS = 200
"""A run learns from this many of the fastest trials on record, and as many of the newest."""
_PROPOSING_FRACTION, _MAX_BATCH_GROWTH = 0.1, 4
"""A batch grows, up to a factor, until proposing it takes only this fraction of its time."""
_PROOF_COST = 4
"""Replaying a trace with its proofs takes about this many times as long as without."""
_MAX_FRUITLESS_BATCHES = 25
"""The search gives up after more than this many batches in a row that add no new trial."""
_BUILT_AHEAD = 2
"""How many candidates of a batch are built before the one before it ends."""


@dataclass
class _Batch:
    """Candidates that were proposed together."""

    schedules: Iterator[tuple[Array, Schedule]]
    """Each is built when it is asked for."""
    estimates: dict[bytes, float]
    """The space's estimated times, if it has any, by the bytes of each vector."""
    is_empty: bool
    started: dict[str, tuple[Array, Trace, Func]] = field(default_factory=dict)
    finished: set[str] = field(default_factory=set)
    following: "_Batch | None" = None


class TuningRun:
    """The loop of one run. Call ``search``, then ``retime_finalists``, then ``finish``."""

    def __init__(
        self, check: Check, space: Space, seed: int, records: Records, budget: Budget
    ) -> None:
        self.program, self.budget, self._check = check.program, budget, check
        self._space, self._search, self._records = space, EvolutionarySearch(space, seed), records
        self.leaderboard = Leaderboard()
        self.statuses: Counter[str] = Counter()
        """How many of this run's trials ended with each status."""
        self.build_error: ScheduleError | None = None
        """The first error from building a candidate, which explains a run with no trials."""
        self.winners: list[Candidate] = []
        """The best few candidates, best first. ``finish`` sets them."""
        self.first_prediction: Candidate | None = None
        """The first candidate that was built, which stands in if none gets measured."""
        self.seconds_for_space = self.closing_seconds = 0.0
        """What deriving the space took, and an estimate of proving and checking the winner."""
        self._seconds_to_build = self._seconds_proposing = 0.0
        self._batches = 0
        self.is_interrupted = False
        self._failures: list[Outcome] = []
        self._seconds_retiming, self._retimings = 0.0, 0
        self._recorded_until = 0.0
        """The seconds of this run that are already attributed to stored trials."""
        # A built-in space resumes from its earlier trials, and must beat the best on record. A
        # user's space has no name, and its candidates compete only with one another.
        if space.name:
            trials = records.trials_of_space(space.name, _RESUMED_TRIALS)
            known = [(t, v) for t in trials if (v := space.vector_of(t.decisions)) is not None]
            latencies = [self.leaderboard.enter(*pair).latency for pair in known]
            self._search.observe_all([vector for _, vector in known], latencies)
            for trial in records.best(_FINALISTS):
                self.leaderboard.enter(trial, None)
            nearest = records.nearest_winners(space.name, _NEAREST_SHAPES)
            self.suggest(trial.decisions for _, trial in nearest)

    def suggest(self, suggestions: Iterable[JsonObject]) -> None:
        """Has the candidates that are closest to some decisions measured early."""
        for decisions in suggestions:
            self._search.suggest(decisions)

    def _plan_closing(self, measurer: Measurer) -> None:
        """Moves the end of the search, so that the winner is proved and checked in time."""
        latency = self.leaderboard.best if self.leaderboard.best < math.inf else 0
        checking = self._check.reference.seconds_to_check(latency, self._check.max_hard_sets)
        proving = self.seconds_for_space / 2 + _PROOF_COST * self._seconds_to_build
        self.closing_seconds = proving + measurer.seconds_to_compile + checking + 2 * latency
        self.budget.closing_seconds = self.closing_seconds
        measurer.deadline = self.budget.last_moment(bool(self.statuses))

    def _batch_size(self, measurer: Measurer) -> int:
        size = measurer.batch_size
        if trials := self.statuses.total():
            per_trial = (self.budget.elapsed - self._seconds_proposing) / trials
            wanted = self._seconds_proposing / self._batches / _PROPOSING_FRACTION / per_trial
            # Early on, each trial teaches the ranker much, so the batches stay small.
            size = int(np.clip(min(wanted, trials / 2), size, _MAX_BATCH_GROWTH * size))
        return size

    @property
    def progress(self) -> float:
        return self.budget.progress(self.statuses.total())

    def _observe(self, trial: Trial, vector: Array, func: Func | None = None) -> None:
        """Tells both the leaderboard and the search about a trial."""
        self._search.observe(vector, self.leaderboard.enter(trial, vector, func).latency)

    def _function_of(self, entry: LeaderboardEntry) -> Func | None:
        """Returns an entry's scheduled function, replaying its trace if needed.

        If the trace no longer applies, it returns None and the entry drops out of the ranking.
        """
        if entry.func is None:
            sch = without_proofs(Schedule(self.program))
            try:
                self._records.trace_of(entry.trial).apply_to_schedule(sch)
                entry.func = scheduled_func(sch)
            except ScheduleError as error:
                warn(
                    f"a schedule of {self.program.name} in the database {self._records.path} no "
                    f"longer applies, and is dropped: {error}"
                )
                entry.timings.clear()
        return entry.func

    def _built(self, vectors: list[Array]) -> Iterator[tuple[Array, Schedule]]:
        for vector in vectors:
            try:
                start, sch = time.monotonic(), self._space.build(vector)
            except ScheduleError as error:
                self.build_error = self.build_error or error
                self._search.observe(vector, None)
                continue
            self._seconds_to_build = max(time.monotonic() - start, 0.8 * self._seconds_to_build)
            if self.first_prediction is None:
                decisions = self._space.decisions(vector)
                self.first_prediction = Candidate(
                    "predicted", sch.trace, self._space.name, decisions
                )
            yield vector, sch

    def _propose(self, measurer: Measurer, running: int = 0) -> _Batch:
        """Returns the next batch. ``running`` counts the trials that have started and not ended."""
        start, left = time.monotonic(), self.budget.trials - self.statuses.total() - running
        count = int(min(self._batch_size(measurer), left))
        vectors = self._search.propose(count, min(self.progress, 1))
        self._seconds_proposing += time.monotonic() - start
        self._batches += 1
        schedules = self._built(vectors)
        ahead = list(islice(schedules, _BUILT_AHEAD if running else 0))
        return _Batch(chain(ahead, schedules), self._estimates(vectors), not vectors)

    def _jobs(self, batch: _Batch, measurer: Measurer) -> Iterator[tuple[str, Func]]:
        """Yields the key and the function of each of a batch's candidates that is not on record."""
        for vector, sch in batch.schedules:
            if trial := self._records.find(sch.trace):
                self._observe(trial, vector)
            elif (key := sch.trace.to_json()) not in batch.started:
                batch.started[key] = vector, sch.trace, scheduled_func(sch)
                yield key, scheduled_func(sch)
            if batch.started and self.budget.progress(0) >= 1:
                return
        # Workers would be idle while the next batch is proposed. So that happens while they
        # compile the last of this one, as long as most of its results are in.
        running = len(batch.started) - len(batch.finished)
        has_budget = self.budget.progress(self.statuses.total() + running) < 1
        if has_budget and 0 < running <= len(batch.finished):
            batch.following = self._propose(measurer, running)

    def _estimates(self, vectors: list[Array]) -> dict[bytes, float]:
        if not vectors or (times := self._space.describe(np.array(vectors))[1]) is None:
            return {}
        return dict(zip(map(np.ndarray.tobytes, vectors), times.tolist(), strict=True))

    def _choose_reference_kernel(self, measurer: Measurer) -> None:
        """Makes the leader the reference kernel, if it is much faster than the present one.

        Changes are kept rare, since at each one a single lucky timing would shift all later ones.
        """
        latency = math.inf if measurer.reference_kernel is None else measurer.reference_kernel[1]
        if self.leaderboard.best < min(latency / _REFERENCE_MARGIN, _SLOWEST_REFERENCE):
            leader = self.leaderboard.ranked()[0]
            if (func := self._function_of(leader)) is not None:
                measurer.reference_kernel = func, leader.latency

    def _add_timing(self, entry: LeaderboardEntry, outcome: Outcome) -> None:
        """Records the outcome of timing an entry again.

        Only a wrong result outweighs its earlier timings. It has compiled and run before, so any
        other failure is more likely the worker's, which may have been killed or starved.
        """
        if outcome.latency:
            entry.timings.append(outcome.latency)
            self._records.update_outcome(entry.trial, replace(outcome, latency=entry.latency))
            return
        self._failures.append(outcome)
        if outcome.status == "wrong":
            entry.timings.clear()
            self._records.update_outcome(entry.trial, outcome)
        else:
            entry.lost_timings += 1

    def _retime(self, measurer: Measurer, seconds: float) -> None:
        """Times the leaders again, until the winner is clear or ``seconds`` have passed."""
        start = time.monotonic()
        while time.monotonic() - start < seconds and (entry := self.leaderboard.next_to_retime()):
            if (func := self._function_of(entry)) is not None:
                key = self._records.trace_of(entry.trial).to_json()
                outcome = measurer.retime(key, func, self.leaderboard.best)
                self._retimings += 1
                if outcome.machine:  # A timing from another kind of machine is not comparable.
                    continue
                self._add_timing(entry, outcome)
            if entry.vector is not None:
                self._search.observe(entry.vector, entry.latency)
        self._seconds_retiming += time.monotonic() - start
        if self._retimings:
            each = self._seconds_retiming / self._retimings
            self.budget.retiming_seconds = _FINAL_TIMINGS * each

    def _record(self, batch: _Batch, key: str, outcome: Outcome) -> None:
        vector, trace, func = batch.started[key]
        decisions = self._space.decisions(vector)
        # On another kind of machine, the same decisions would mean another schedule.
        space = None if outcome.machine else self._space.name
        estimate = None if outcome.machine else batch.estimates.get(vector.tobytes())
        spent = self.budget.elapsed - self._recorded_until
        trial = self._records.add(trace, space, decisions, outcome, estimate, spent)
        self._recorded_until += spent
        if not outcome.machine:
            self._observe(trial, vector, func)
        if key not in batch.finished:
            batch.finished.add(key)
            self.statuses[outcome.status] += 1
        if outcome.status != "ok":
            self._failures.append(outcome)

    def search(self, measurer: Measurer, on_trial: Callable[[], None]) -> None:
        """Proposes, measures and records batches until the budget or the space is exhausted."""
        fruitless, following = 0, None
        self._plan_closing(measurer)
        while self.progress < 1 or self._may_try_once(measurer):
            self._choose_reference_kernel(measurer)
            if self.statuses:
                self._retime(
                    measurer, _RETIMING_FRACTION * self.budget.elapsed - self._seconds_retiming
                )
            known, batch = len(self.leaderboard), following or self._propose(measurer)
            jobs = self._jobs(batch, measurer)
            for key, outcome in measurer.measure(jobs, self.leaderboard.best):
                self._record(batch, key, outcome)
                self._plan_closing(measurer)
                on_trial()
            following = batch.following
            fruitless = 0 if len(self.leaderboard) > known else fruitless + 1
            if batch.is_empty or fruitless > _MAX_FRUITLESS_BATCHES:
                return

    def _may_try_once(self, measurer: Measurer) -> bool:
        """Whether the run has only the time for closing left, but may overrun for a first trial."""
        is_early = self.budget.elapsed < self.budget.seconds
        return not self._batches and is_early and time.monotonic() < measurer.deadline

    def retime_finalists(self, measurer: Measurer) -> None:
        """Times the best few again, so that a lucky timing does not pick the winner."""
        self._choose_reference_kernel(measurer)
        self._retime(measurer, min(FINAL_FRACTION * self.budget.elapsed, self.budget.seconds_left))

    def _warn_of_failures(self) -> None:
        """Warns once of each kind of failure that a correct compiler and machine would not have."""
        name = self.program.name
        for status, what in (("wrong", "gave a wrong result"), ("crash", "lost its worker")):
            if found := [outcome for outcome in self._failures if outcome.status == status]:
                times = f" {len(found)} times" * (len(found) > 1)
                warn(f"a candidate for {name} {what}{times}. The first cause: {found[0].message}")
        cause = self._failures[0].message if self._failures else self.build_error
        # For a user's own space, this is an error of the whole call instead.
        if self._space.name and cause and not self.leaderboard.ranked():
            warn(f"no candidate for {name} works. The first cause: {cause}")

    def finish(self) -> None:
        """Sets ``winners``, and records the best as the winner if the space is a built-in one."""
        order = self.leaderboard.final_order()[:_FINALISTS]
        if order and self._space.name:
            self._records.set_winner(order[0].trial, self.leaderboard.best)
        self.winners = [Candidate.of_trial(entry.trial, self._records) for entry in order]
        self._warn_of_failures()
