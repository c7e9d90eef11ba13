"""One run of the search: candidates are proposed, measured, recorded, and timed again."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Integral, Real

import numpy as np

from tilewright.primitives.core.trace import Trace
from tilewright.primitives.schedule import Schedule, scheduled_func, without_proofs
from tilewright.programs.dtypes import Array
from tilewright.programs.errors import Error, ScheduleError, warn
from tilewright.programs.ir import Func
from tilewright.programs.program import Program

from ..measuring.local_workers import Measurer
from ..measuring.outcome import Outcome
from ..records.trials import Records, Trial
from ..spaces.base import Space
from .evolution import EvolutionarySearch
from .leaderboard import Leaderboard, LeaderboardEntry

_DEFAULT_SECONDS = 60
_FINALISTS = 4
"""How many recorded trials a run starts by competing with, and how many winners it returns."""
_NEAREST_SHAPES = 3
_REFERENCE_MARGIN = 1.5
"""The leader replaces the reference kernel once it is faster by this factor."""
_SLOWEST_REFERENCE = 0.25
"""A kernel that takes more seconds than this is too slow to run beside every candidate."""
_RETIMING_FRACTION = 0.1
"""The fraction of the elapsed time that may go to timing the leaders again during the search."""
_FINAL_FRACTION = 0.06
"""The fraction of the time that is reserved for timing the leaders again at the end."""
_MAX_FRUITLESS_BATCHES = 25
"""The search gives up after more than this many batches in a row that add no new trial."""


class Budget:
    """The trials and seconds that a run may spend, counted from when this is made.

    A limit that was not given is infinite, but with neither the run gets 60 seconds.
    """

    def __init__(self, trials: int | None, seconds: float | None) -> None:
        if trials is not None and not (isinstance(trials, Integral) and trials > 0):
            raise Error(f"trials must be a positive integer, not {trials!r}.")
        if seconds is not None and not (isinstance(seconds, Real) and 0 < seconds < math.inf):
            raise Error(f"seconds must be a positive number, not {seconds!r}.")
        self.trials = trials or math.inf
        self.seconds = seconds or (math.inf if trials else _DEFAULT_SECONDS)
        self._start = time.monotonic()
        self.deadline = self._start + self.seconds

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def progress(self, trials: int) -> float:
        """Returns the fraction that is spent. At 1, some time is left for the last timings."""
        return max(trials / self.trials, self.elapsed / (self.seconds * (1 - _FINAL_FRACTION)))


class TuningRun:
    """The loop of one run. Call ``search``, then ``retime_finalists``, then ``finish``."""

    def __init__(
        self, program: Program, space: Space, seed: int, records: Records, budget: Budget
    ) -> None:
        self.program, self.budget = program, budget
        self._space, self._search, self._records = space, EvolutionarySearch(space, seed), records
        self.leaderboard = Leaderboard()
        self.statuses: Counter[str] = Counter()
        """How many of this run's trials ended with each status."""
        self.build_error: ScheduleError | None = None
        """The first error from building a candidate, which explains a run with no trials."""
        self.winners: list[Trace] = []
        """The traces of the best few candidates, best first. ``finish`` sets them."""
        self.is_interrupted = False
        self._failures: list[Outcome] = []
        self._seconds_retiming = 0.0
        self._recorded_until = 0.0
        """The seconds of this run that are already attributed to stored trials."""
        # A built-in space resumes from its earlier trials, and must beat the best on record. A
        # user's space has no name, and its candidates compete only with one another.
        if space.name:
            for trial in records.trials_of_space(space.name):
                if (vector := space.vector_of(trial.decisions)) is not None:
                    self._observe(trial, vector)
            for trial in records.best(_FINALISTS):
                self.leaderboard.enter(trial, None)
            for _, trial in records.nearest_winners(space.name, _NEAREST_SHAPES):
                self._search.suggest(trial.decisions)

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

    def _unmeasured(
        self, vectors: list[Array], batch: dict[str, tuple[Array, Trace, Func]]
    ) -> Iterator[tuple[str, Func]]:
        """Builds candidates one by one, and yields the key and function of those not on record.

        Each is also added to ``batch``, with its vector and trace.
        """
        for vector in vectors:
            if batch and self.budget.progress(0) >= 1:
                return
            try:
                sch = self._space.build(vector)
            except ScheduleError as error:
                self.build_error = self.build_error or error
                self._search.observe(vector, None)
                continue
            if trial := self._records.find(sch.trace):
                self._observe(trial, vector)
            elif (key := sch.trace.to_json()) not in batch:
                batch[key] = vector, sch.trace, scheduled_func(sch)
                yield key, scheduled_func(sch)

    def _estimates(self, vectors: list[Array]) -> dict[bytes, float]:
        """Returns the space's estimated times, if it has any, by the bytes of each vector."""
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
                if outcome.machine:  # A timing from another kind of machine is not comparable.
                    continue
                self._add_timing(entry, outcome)
            if entry.vector is not None:
                self._search.observe(entry.vector, entry.latency)
        self._seconds_retiming += time.monotonic() - start

    def search(self, measurer: Measurer, on_trial: Callable[[], None]) -> None:
        """Proposes, measures and records batches until the budget or the space is exhausted."""
        fruitless = 0
        while (progress := self.progress) < 1:
            self._choose_reference_kernel(measurer)
            if self.statuses:
                self._retime(
                    measurer, _RETIMING_FRACTION * self.budget.elapsed - self._seconds_retiming
                )
            count = int(min(measurer.batch_size, self.budget.trials - self.statuses.total()))
            vectors, known = self._search.propose(count, progress), len(self.leaderboard)
            batch: dict[str, tuple[Array, Trace, Func]] = {}
            jobs, counted = self._unmeasured(vectors, batch), set[str]()
            estimates = self._estimates(vectors)
            for key, outcome in measurer.measure(jobs, self.leaderboard.best):
                vector, trace, func = batch[key]
                decisions = self._space.decisions(vector)
                # On another kind of machine, the same decisions would mean another schedule.
                space = None if outcome.machine else self._space.name
                estimate = None if outcome.machine else estimates.get(vector.tobytes())
                spent = self.budget.elapsed - self._recorded_until
                trial = self._records.add(trace, space, decisions, outcome, estimate, spent)
                self._recorded_until += spent
                if not outcome.machine:
                    self._observe(trial, vector, func)
                if key not in counted:
                    counted.add(key)
                    self.statuses[outcome.status] += 1
                if outcome.status != "ok":
                    self._failures.append(outcome)
                on_trial()
            fruitless = 0 if len(self.leaderboard) > known else fruitless + 1
            if not vectors or fruitless > _MAX_FRUITLESS_BATCHES:
                return

    def retime_finalists(self, measurer: Measurer) -> None:
        """Times the best few again, so that a lucky timing does not pick the winner."""
        self._choose_reference_kernel(measurer)
        self._retime(measurer, _FINAL_FRACTION * min(self.budget.seconds, self.budget.elapsed))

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
        self.winners = [self._records.trace_of(entry.trial) for entry in order]
        self._warn_of_failures()
