"""One run of the search: candidates are proposed, measured, recorded, and timed again."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Integral, Real

import numpy as np

from tilewright.cost_model.loop_nest import Array
from tilewright.primitives.core.trace import Trace
from tilewright.primitives.schedule import Schedule, function_of, unproved
from tilewright.programs.errors import Error, ScheduleError
from tilewright.programs.ir import Func
from tilewright.programs.program import Program

from ..measuring.local_workers import Measurer
from ..records.trials import Records, Trial
from ..spaces.base import Space
from .evolution import Search
from .leaderboard import Entry, Leaderboard

_DEFAULT_SECONDS = 60
_RECORDS_IN_THE_RACE = 4
_SHAPES_LEARNED_FROM = 3
_PACER_MARGIN = 1.5
_SLOWEST_PACER = 0.25
_SHARE_FOR_RETIMING = 0.1
_SHARE_FOR_FINAL = 0.06
_MOST_FRUITLESS_BATCHES = 25


class Budget:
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
        """From 0 to 1, which leaves some of the time for the final."""
        return max(trials / self.trials, self.elapsed / (self.seconds * (1 - _SHARE_FOR_FINAL)))


class TuningRun:
    def __init__(
        self, program: Program, space: Space, seed: int, records: Records, budget: Budget
    ) -> None:
        self.program, self.budget = program, budget
        self._space, self._search, self._records = space, Search(space, seed), records
        self.standings = Leaderboard()
        self.statuses: Counter[str] = Counter()
        self.refusal: ScheduleError | None = None
        self.winners: list[Trace] = []
        """The traces of the best few, best first, once it has finished."""
        self.is_interrupted = False
        self._seconds_retiming = 0.0
        self._recorded_until = 0.0
        # A user's space competes with itself, and a built-in one with all that is on record.
        if space.name:
            for trial in records.of_space(space.name):
                if (vector := space.vector_of(trial.decisions)) is not None:
                    self._note(trial, vector)
            for trial in records.best(_RECORDS_IN_THE_RACE):
                self.standings.enter(trial, None)
            for _, trial in records.nearest(space.name, _SHAPES_LEARNED_FROM):
                self._search.suggest(trial.decisions)

    @property
    def progress(self) -> float:
        return self.budget.progress(self.statuses.total())

    def _note(self, trial: Trial, vector: Array, func: Func | None = None) -> None:
        self._search.observe(vector, self.standings.enter(trial, vector, func).latency)

    def _function_of(self, entry: Entry) -> Func | None:
        if entry.func is None:
            sch = unproved(Schedule(self.program))
            try:
                self._records.trace_of(entry.trial).apply_to_schedule(sch)
                entry.func = function_of(sch)
            except ScheduleError:
                entry.timings.clear()
        return entry.func

    def _unmeasured(
        self, vectors: list[Array], batch: dict[str, tuple[Array, Trace, Func]]
    ) -> Iterator[tuple[str, Func]]:
        """The candidates that are not on record, by key. The batch gets the rest about them."""
        for vector in vectors:
            if batch and self.budget.progress(0) >= 1:
                return
            try:
                sch = self._space.build(vector)
            except ScheduleError as error:
                self.refusal = self.refusal or error
                self._search.observe(vector, None)
                continue
            if trial := self._records.find(sch.trace):
                self._note(trial, vector)
            elif (key := sch.trace.to_json()) not in batch:
                batch[key] = vector, sch.trace, function_of(sch)
                yield key, function_of(sch)

    def _estimates(self, vectors: list[Array]) -> dict[bytes, float]:
        found = self._space.describe(np.array(vectors))[1] if vectors else None
        return (
            {}
            if found is None
            else dict(zip(map(np.ndarray.tobytes, vectors), found.tolist(), strict=True))
        )

    def _choose_pacer(self, workers: Measurer) -> None:
        """Change it seldom: with each change, one lucky timing would shift all the later ones."""
        latency = math.inf if workers.pacer is None else workers.pacer[1]
        if self.standings.best < min(latency / _PACER_MARGIN, _SLOWEST_PACER):
            leader = self.standings.ranked()[0]
            if (func := self._function_of(leader)) is not None:
                workers.pacer = func, leader.latency

    def _retime(self, workers: Measurer, seconds: float) -> None:
        start = time.monotonic()
        while time.monotonic() - start < seconds and (entry := self.standings.most_in_doubt()):
            if (func := self._function_of(entry)) is not None:
                key = self._records.trace_of(entry.trial).to_json()
                outcome = workers.retime(key, func, self.standings.best)
                if outcome.machine:
                    continue
                entry.timings = [*entry.timings, outcome.latency] if outcome.latency else []
                self._records.revise(
                    entry.trial, replace(outcome, latency=outcome.latency and entry.latency)
                )
            if entry.vector is not None:
                self._search.observe(entry.vector, entry.latency)
        self._seconds_retiming += time.monotonic() - start

    def search(self, workers: Measurer, on_trial: Callable[[], None]) -> None:
        fruitless = 0
        while (progress := self.progress) < 1:
            self._choose_pacer(workers)
            if self.statuses:
                self._retime(
                    workers, _SHARE_FOR_RETIMING * self.budget.elapsed - self._seconds_retiming
                )
            count = int(min(workers.batch, self.budget.trials - self.statuses.total()))
            vectors, known = self._search.propose(count, progress), len(self.standings)
            batch: dict[str, tuple[Array, Trace, Func]] = {}
            jobs, counted = self._unmeasured(vectors, batch), set[str]()
            estimates = self._estimates(vectors)
            for key, outcome in workers.measure(jobs, self.standings.best):
                vector, trace, func = batch[key]
                decisions = self._space.decisions(vector)
                # On another kind of machine, the same decisions would mean another schedule.
                space = None if outcome.machine else self._space.name
                spent = self.budget.elapsed - self._recorded_until
                estimate = None if outcome.machine else estimates.get(vector.tobytes())
                trial = self._records.add(trace, space, decisions, outcome, estimate, spent)
                self._recorded_until += spent
                if not outcome.machine:
                    self._note(trial, vector, func)
                if key not in counted:
                    counted.add(key)
                    self.statuses[outcome.status] += 1
                on_trial()
            fruitless = 0 if len(self.standings) > known else fruitless + 1
            if not vectors or fruitless > _MOST_FRUITLESS_BATCHES:
                return

    def final(self, workers: Measurer) -> None:
        """Time the best few again, so that a lucky timing does not pick the winner."""
        self._choose_pacer(workers)
        self._retime(workers, _SHARE_FOR_FINAL * min(self.budget.seconds, self.budget.elapsed))

    def finish(self) -> None:
        """The records remember the winner."""
        order = self.standings.final_order()[:_RECORDS_IN_THE_RACE]
        if order and self._space.name:
            self._records.crown(order[0].trial, self.standings.best)
        self.winners = [self._records.trace_of(entry.trial) for entry in order]
