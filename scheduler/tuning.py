"""``tw.tune``: one run of the search, from its budget to its checked winner."""

import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral, Real
from typing import Any

from tqdm import tqdm

from ..cost_model.nests import Array
from ..primitives.files import load_schedule
from ..primitives.schedule import Schedule, function_of, unproved
from ..primitives.trace import Trace
from ..programs.errors import Error, ProgramError, ScheduleError, TargetError
from ..programs.ir import Func
from ..programs.loading import load
from ..programs.program import Program
from ..programs.reference import Reference
from ..targets import registry
from ..targets.base import Target
from ..targets.kernel import Kernel
from . import timing
from .compiling import first_correct
from .measuring import OutOfTimeError, Workers
from .records import Records, Trial
from .rules import space_for
from .search import Search
from .space import Space
from .user_space import UserSpace

_DEFAULT_SECONDS = 60
_BATCH = 8
_FINALISTS = 6
_FINALIST_MARGIN = 1.15
_PACER_MARGIN = 1.5
_SLOWEST_PACER = 0.25
_SHARE_FOR_FINAL = 0.03
_SECONDS_TO_COMPILE_FINALISTS = 2
_SECONDS_OF_GRACE = 2
_MOST_FRUITLESS_BATCHES = 25


@dataclass(frozen=True)
class Result:
    """What ``tw.tune`` found."""

    kernel: Kernel
    schedule: Schedule
    latency: float
    """Seconds for one call."""
    trials: int
    """How many candidates this run measured."""
    failures: dict[str, int] = field(default_factory=dict)
    """How many of those failed, by class: compile, crash, timeout or wrong."""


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
        kept = min(0.25, _SHARE_FOR_FINAL + _SECONDS_TO_COMPILE_FINALISTS / self.seconds)
        return max(trials / self.trials, self.elapsed / (self.seconds * (1 - kept)))


class _Run:
    def __init__(
        self, program: Program, space: Space, search: Search, records: Records, budget: Budget
    ) -> None:
        self._program, self._space, self._search = program, space, search
        self._records, self._budget = records, budget
        self.known: dict[int, Trial] = {}
        self.statuses: Counter[str] = Counter()
        self.refusal: ScheduleError | None = None
        for trial in records.of_space(space.name) if space.name else ():
            if (vector := space.vector_of(trial.decisions)) is not None:
                self._note(vector, trial)

    @property
    def _best(self) -> float:
        return min(
            (trial.outcome.latency or math.inf for trial in self.known.values()), default=math.inf
        )

    def _note(self, vector: Array, trial: Trial) -> None:
        self.known[trial.id] = trial
        self._search.observe(vector, trial.outcome.latency)

    def _unmeasured(self, vectors: list[Array], batch: list[tuple[Array, Trace]]) -> Iterator[Func]:
        """The candidates' functions, but for those on record; the batch gets their traces."""
        for vector in vectors:
            if batch and self._budget.progress(0) >= 1:
                return
            try:
                sch = self._space.build(vector)
            except ScheduleError as error:
                self.refusal = self.refusal or error
                self._search.observe(vector, None)
                continue
            if trial := self._records.find(sch.trace):
                self._note(vector, trial)
            elif all(sch.trace != trace for _, trace in batch):
                batch.append((vector, sch.trace))
                yield function_of(sch)

    def _function_of(self, trial: Trial) -> Func | None:
        sch = unproved(Schedule(self._program))
        try:
            self._records.trace_of(trial).apply_to_schedule(sch)
        except ScheduleError:
            return None
        return function_of(sch)

    def _choose_pacer(self, workers: Workers) -> None:
        """Change it seldom: with each change, one lucky timing would shift all the later ones."""
        latency = math.inf if workers.pacer is None else workers.pacer[1]
        if self._best < min(latency / _PACER_MARGIN, _SLOWEST_PACER):
            best = min(self.known.values(), key=lambda trial: trial.outcome.latency or math.inf)
            if (func := self._function_of(best)) is not None:
                workers.pacer = func, self._best

    def search(self, workers: Workers, bar: Any) -> None:
        fruitless = 0
        while (progress := self._budget.progress(self.statuses.total())) < 1:
            self._choose_pacer(workers)
            count = int(min(_BATCH, self._budget.trials - self.statuses.total()))
            vectors, known = self._search.propose(count, progress), len(self.known)
            batch: list[tuple[Array, Trace]] = []
            for n, outcome in workers.measure(self._unmeasured(vectors, batch), self._best):
                vector, trace = batch[n]
                decisions = self._space.decisions(vector)
                self._note(vector, self._records.add(trace, self._space.name, decisions, outcome))
                self.statuses[outcome.status] += 1
                self._show(bar)
            fruitless = 0 if len(self.known) > known else fruitless + 1
            if not vectors or fruitless > _MOST_FRUITLESS_BATCHES:
                return

    def _show(self, bar: Any) -> None:
        best, speed = self._best, "none yet"
        if best < math.inf:
            rate = self._program.operations / best / 1e9
            speed = f"{timing.format_seconds(best)}, {rate:.1f} GFLOP/s"
        progress = min(max(self._budget.progress(self.statuses.total()), 1e-9), 1)
        left = min(self._budget.seconds, self._budget.elapsed / progress) - self._budget.elapsed
        bar.set_postfix_str(
            f"{self.statuses.total()} trials, best {speed}, {max(left, 0):.0f} s left",
            refresh=False,
        )
        bar.update(progress - bar.n)

    def ranking(self) -> list[Trial]:
        """The fastest trials. A user's space competes with itself, a built-in one with all."""
        if self._space.name:
            return self._records.best(_FINALISTS)
        correct = [trial for trial in self.known.values() if trial.outcome.latency]
        return sorted(correct, key=lambda trial: trial.outcome.latency or 0)[:_FINALISTS]

    def final(self, workers: Workers) -> list[tuple[Trial, float]]:
        """Time the best few side by side, so that a lucky timing does not pick the winner."""
        ranked = [(trial, trial.outcome.latency or 0) for trial in self.ranking()]
        finalists, funcs = [], []
        for trial, latency in ranked:
            if latency <= _FINALIST_MARGIN * ranked[0][1] and (func := self._function_of(trial)):
                finalists.append(trial)
                funcs.append(func)
        seconds = min(self._budget.seconds, self._budget.elapsed) * _SHARE_FOR_FINAL
        if len(finalists) < 2 or not (latencies := workers.compare(funcs, seconds)):
            return ranked
        timed = sorted(zip(finalists, latencies, strict=True), key=lambda entry: entry[1])
        if self._space.name:
            self._records.crown(timed[0][0], ranked[0][1])
        return timed + [entry for entry in ranked if entry[0] not in finalists]


def tune(
    program: Any,
    target: str | Target = "cpu",
    *,
    trials: int | None = None,
    seconds: float | None = None,
    db: str | os.PathLike[str] | None = None,
    seed: int = 0,
    space: Callable[[Schedule], Any] | str | os.PathLike[str] | None = None,
    inputs: Any = None,
    tolerance: float | None = None,
    progress: bool = True,
) -> Result:
    """Search for a program's fastest schedule, and give its checked kernel.

    The search ends when ``trials`` or ``seconds`` runs out; with neither, after 60 s. Ctrl-C ends
    it early with the best so far. Every trial goes to ``db``, and a later run goes on from there.
    ``space`` is a function ``schedule(sch)`` that samples its decisions, or a file that has one.
    """
    budget = Budget(trials, seconds)
    if not isinstance(seed, Integral) or seed < 0:
        raise Error(f"seed must be an integer from 0 up, not {seed!r}.")
    if isinstance(program, Schedule):
        raise ProgramError("tune takes a program. To tune a schedule's decisions, pass space=.")
    program, target = load(program), registry.target(target)
    if program.sizes:
        example = ", ".join(f"{name}=1024" for name in program.sizes)
        raise ProgramError(
            f"tuning needs concrete sizes, and {program.name} has the symbolic "
            f"{', '.join(program.sizes)}. Tune program.specialize({example}) instead."
        )
    target.check_runnable()
    function = space if space is None or callable(space) else load_schedule(space)
    with (
        Records(db, program, target.machine, writes=True) as records,
        Workers(program, target, budget.deadline + _SECONDS_OF_GRACE) as workers,
    ):
        reference = Reference(program, inputs, tolerance)
        workers.check_against(reference)
        searched = space_for(program, target) if function is None else UserSpace(program, function)
        run = _Run(program, searched, Search(searched, int(seed)), records, budget)
        ranked = _run_to_the_end(run, workers, program.name, progress)
        traces = [records.trace_of(trial) for trial, _ in ranked]
    if function is not None and not ranked:
        failed = [trial.outcome for trial in run.known.values()]
        cause = (
            f"{failed[0].status}: {failed[0].message}" if failed else "there was no time for one"
        )
        raise (
            run.refusal
            if run.refusal and not failed
            else TargetError(f"no candidate of the space works ({cause}).")
        )
    trace, sch, kernel = first_correct(
        program, target, reference, iter(traces), or_predicted=function is None
    )
    if trace in traces:
        latency = ranked[traces.index(trace)][1]
    else:
        latency = timing.trial_latency(partial(target.time, kernel, reference.specimen().values))
    failures = {status: count for status, count in run.statuses.items() if status != "ok"}
    return Result(kernel, sch, latency, run.statuses.total(), failures)


def _run_to_the_end(
    run: _Run, workers: Workers, name: str, progress: bool
) -> list[tuple[Trial, float]]:
    layout = "{desc} {percentage:3.0f}%|{bar}|{postfix}"
    with tqdm(
        total=1, desc=name, bar_format=layout, file=sys.stderr, disable=not progress, miniters=0
    ) as bar:
        try:
            run.search(workers, bar)
            return run.final(workers)
        except OutOfTimeError:
            pass
        except KeyboardInterrupt:
            if not run.ranking():
                raise
    return [(trial, trial.outcome.latency or 0) for trial in run.ranking()]
