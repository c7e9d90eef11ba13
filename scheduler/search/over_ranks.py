"""Tuning over ranks: the CPU tuner finds each rank's kernels, and plans race on the real ranks."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from tilewright.cost_model.mpi import Rates
from tilewright.primitives.schedule import Schedule, function_of
from tilewright.programs.errors import LostDeviceError, ProgramError, ScheduleError
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.targets.mpi.planning.sharded_program import ShardedProgram
from tilewright.targets.mpi.runtime.spawned import RankTimeoutError
from tilewright.targets.mpi.target import MpiTarget

from ..known_schedules import predicted, recorded
from ..measuring import timing
from ..measuring.local_workers import SECONDS_FOR_A_FIRST_RUN, Measurer
from ..measuring.outcome import Outcome
from ..measuring.processes import OutOfTimeError
from ..measuring.worker import Bench
from ..spaces.cpu.space import CpuSpace
from ..spaces.mpi.space import MpiSpace
from .job import SECONDS_OF_GRACE, Job
from .tuning_run import Budget, TuningRun

_FIRST_KERNELS, _PLANS = 0.4, 0.55
"""Their shares of what is left of the budget. The winner's kernels get the rest."""
_WORTH_TUNING = 0.1
_SECONDS_TO_BE_WORTH_STARTING = 3


def space_of(program: Program, target: MpiTarget) -> MpiSpace:
    rates = Rates(flops=Rates.flops * target.cpu.threads)
    return MpiSpace(program, target.grid, target.memory, rates)


def with_records(target: MpiTarget, db: Any) -> MpiTarget:
    """A target whose ranks take the best CPU schedule on record for their shares, else a guess."""

    def schedule(share: Program) -> Func:
        cpu = target.cpu
        for trace in chain(recorded(share, cpu, db), predicted(share, cpu, db, CpuSpace)):
            with contextlib.suppress(ScheduleError):
                return function_of(Schedule.from_trace(share, trace))
        return share.func

    return target.with_schedules(schedule)


def calibrated(target: MpiTarget, rates: Rates) -> Rates:
    """With the links as the real ranks measure them. The slowest rank sets the pace."""
    found = np.array(target.crew.each("calibrate", [()] * target.grid.count))
    bandwidth, copying, hidden = found[:, 1:].min(axis=0).tolist()
    return Rates(float(found[:, 0].max()), bandwidth, copying, hidden, rates.flops)


class _OnRanks(Measurer):
    """The ranks are the workers. If one dies, all start anew for the next trial."""

    def __init__(self, job: Job, target: MpiTarget) -> None:
        self._program, self._deadline = job.program, job.budget.deadline + SECONDS_OF_GRACE
        self._target = target.with_patience(SECONDS_FOR_A_FIRST_RUN)
        self._paced: object = None
        self._has_measured = False

    def check_against(self, reference: Reference) -> None:
        self._bench = Bench(self._program, self._target, reference)

    def retime(self, key: str, func: Func, best_so_far: float) -> Outcome:
        if self._has_measured and time.monotonic() > self._deadline:
            raise OutOfTimeError
        self._has_measured = True
        try:
            if self.pacer and self.pacer is not self._paced:
                self._bench.pace_by(*self.pacer)
                self._paced = self.pacer
            return self._bench.compile(key, func) or self._bench.measure(key, best_so_far)
        except LostDeviceError as error:
            status: Any = "timeout" if isinstance(error, RankTimeoutError) else "crash"
            return Outcome(status, message=str(error))

    def measure(
        self, jobs: Iterable[tuple[str, Func]], best_so_far: float
    ) -> Iterator[tuple[str, Outcome]]:
        for key, func in jobs:
            outcome = self.retime(key, func, best_so_far)
            best_so_far = min(best_so_far, outcome.latency or math.inf)
            yield key, outcome


class Campaign:
    def __init__(self, job: Job, target: MpiTarget) -> None:
        self._job, self._target = job, target
        self.statuses: Counter[str] = Counter()
        self._is_interrupted = False

    def _part(self, share: float) -> Budget | None:
        """A share of what is left of the budget, if anything is."""
        whole = self._job.budget
        trials = (whole.trials - self.statuses.total()) * share
        seconds = (whole.seconds - whole.elapsed) * share
        if trials < 1 or seconds < _SECONDS_TO_BE_WORTH_STARTING or self._is_interrupted:
            return None
        return Budget(
            None if trials == math.inf else int(trials), None if seconds == math.inf else seconds
        )

    def _count(self, run: TuningRun) -> TuningRun:
        self.statuses += run.statuses
        self._is_interrupted |= run.is_interrupted
        return run

    def tune_kernels(self, sch: Schedule, share: float) -> None:
        """Those of a plan's first and last rank, each for its share of the arithmetic.

        Of a family only the first is tuned. The rest are near enough to take its decisions.
        """
        job, grid, cpu = self._job, self._target.grid, self._target.cpu
        plan = ShardedProgram(job.program, function_of(sch), grid)
        weights, programs = Counter[str](), dict[str, Program]()
        for program in (p for rank in (0, grid.count - 1) for p in plan.shares(rank).values()):
            sizes = [round(math.log2(extent)) for extent in program.extents]
            weights[kind := f"{program.family}{sizes}"] += max(program.operations, 1)
            programs.setdefault(kind, program)
        heavy = [(k, w) for k, w in weights.most_common() if w >= _WORTH_TUNING * weights.total()]
        left = sum(weight for _, weight in heavy) / share
        for key, weight in heavy:
            budget, left = self._part(weight / left), left - weight
            if budget:
                own = Job(programs[key], cpu, budget, job.db, job.seed, job.progress, job.executor)
                # Random data may not meet its constraints, and the user's is for the whole.
                with contextlib.suppress(ProgramError):
                    self._count(own.search(partial(CpuSpace, own.program, cpu)))
        self._target.forget_schedules()

    def calibrated_space(self) -> MpiSpace:
        """Plans priced by the real links, and by the likeliest one's tuned kernels on all ranks."""
        job, target = self._job, self._target
        space = space_of(job.program, target)
        space.set_rates(rates := calibrated(target, space.rates))
        candidate, sch = space.candidates[space.estimates.argmin()], space.likeliest()
        self.tune_kernels(sch, _FIRST_KERNELS)
        kernel = target.build(job.program, function_of(sch))
        timer = partial(target.time, kernel, job.reference.specimen().values)
        (seconds,) = timing.side_by_side([timer], min(1, job.budget.seconds / 40))
        besides = candidate.seconds(replace(rates, flops=math.inf))
        flops = candidate.outline.operations.max() / max(seconds - besides, seconds / 10)
        space.set_rates(replace(rates, flops=float(flops)))
        return space

    def race_plans(self, space: MpiSpace | None) -> TuningRun:
        budget = self._part(_PLANS) or Budget(1, None)
        job = replace(self._job, budget=budget)
        vars(job)["reference"] = self._job.reference
        return self._count(job.search(lambda: space, _OnRanks(job, self._target)))  # type: ignore[arg-type, return-value]


def tune_plans(job: Job) -> TuningRun:
    target: Any = job.target
    campaign = Campaign(job, target)
    run = campaign.race_plans(None if job.function else campaign.calibrated_space())
    for trace in run.winners[:1]:
        campaign.tune_kernels(Schedule.from_trace(job.program, trace), 1)
    run.statuses = campaign.statuses
    return run
