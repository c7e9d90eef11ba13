"""Tuning for MPI: the CPU search tunes local programs, and plans are timed on the real ranks.

The budget goes in turn to the local programs of the plan that is predicted best, to timing plans,
and to the local programs of the winning plan.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tilewright.cost_model.mpi import Rates
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs.errors import LostDeviceError, ProgramError, ScheduleError, warn
from tilewright.programs.files import FileName
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.targets.mpi.planning.sharded_program import ShardedProgram
from tilewright.targets.mpi.runtime.spawned import RankTimeoutError
from tilewright.targets.mpi.target import MpiTarget

from ..building.checks import Check
from ..building.whole_program import request_for
from ..measuring import timing
from ..measuring.local_workers import SECONDS_FOR_A_FIRST_RUN, Measurer
from ..measuring.outcome import Outcome, Status
from ..measuring.processes import OutOfTimeError
from ..measuring.worker import CandidateRunner
from ..records.trials import Records
from ..spaces.cpu.space import CpuSpace
from ..spaces.mpi.space import MpiSpace
from ..spaces.target_rules import TargetRules
from .budget import Budget
from .job import Job
from .tuning_run import TuningRun

_KERNEL_FRACTION, _PLAN_FRACTION = 0.4, 0.55
"""The fractions of the remaining budget for the first two phases. The third gets the rest."""
_MIN_WEIGHT = 0.1
"""A local program is tuned only if it has at least this fraction of the arithmetic."""
_MIN_SECONDS = 3


def space_of(program: Program, target: MpiTarget) -> MpiSpace:
    rates = Rates(flops=Rates.flops * target.cpu.threads)
    return MpiSpace(program, target.grid, target.memory, rates)


def with_records(target: MpiTarget, db: FileName | None) -> MpiTarget:
    """Returns a target whose local programs take the best recorded or predicted CPU schedule.

    They apply no algebra, since the check of the whole program could not allow for it.
    """

    def schedule(local: Program) -> Func:
        with Records(db, local, target.cpu.machine, writes=False, algebra=False) as records:
            request = request_for(records, target.cpu.with_algebra(False), None)
        for candidate in request.candidates():
            if candidate.origin == "unscheduled":
                break
            try:
                return scheduled_func(Schedule.from_trace(local, candidate.trace))
            except ScheduleError as error:
                warn(f"a schedule of the local program {local.name} is dropped: {error}")
        warn(f"the local program {local.name} runs unscheduled, since no schedule applies.")
        return local.func

    return target.with_schedules(schedule)


def calibrated(target: MpiTarget, rates: Rates) -> Rates:
    """Returns the rates with the network figures of the real ranks, each the worst of any rank."""
    found = np.array(target.rank_group.call_all("calibrate", [()] * target.grid.count))
    bandwidth, copying, overlap = found[:, 1:].min(axis=0).tolist()
    return Rates(float(found[:, 0].max()), bandwidth, copying, overlap, rates.flops)


class _RankMeasurer(Measurer):
    """Measures plans on the target's ranks. If one dies, all are restarted for the next trial."""

    def __init__(self, job: Job, target: MpiTarget) -> None:
        self._program = job.program
        self._target = target.with_timeout(SECONDS_FOR_A_FIRST_RUN)
        self._timed_against: object = None
        self._has_measured = False

    def check_against(self, reference: Reference) -> None:
        self._bench = CandidateRunner(self._program, self._target, reference)

    def retime(self, key: str, func: Func, best_so_far: float) -> Outcome:
        if self._has_measured and time.monotonic() > self.deadline:
            raise OutOfTimeError
        self._has_measured = True
        try:
            if self.reference_kernel and self.reference_kernel is not self._timed_against:
                self._bench.set_reference_kernel(*self.reference_kernel)
                self._timed_against = self.reference_kernel
            return self._bench.compile(key, func) or self._bench.measure(key, best_so_far)
        except LostDeviceError as error:
            status: Status = "timeout" if isinstance(error, RankTimeoutError) else "crash"
            return Outcome(status, message=str(error))

    def measure(
        self, jobs: Iterable[tuple[str, Func]], best_so_far: float
    ) -> Iterator[tuple[str, Outcome]]:
        for key, func in jobs:
            outcome = self.retime(key, func, best_so_far)
            best_so_far = min(best_so_far, outcome.latency or math.inf)
            yield key, outcome


class PlanTuner:
    """Runs the phases of an MPI tuning job, which share one budget."""

    def __init__(self, job: Job, target: MpiTarget) -> None:
        self._job, self._target = job, target
        self.statuses: Counter[str] = Counter()
        self._is_interrupted = False

    def _sub_budget(self, fraction: float) -> Budget | None:
        """Returns a fraction of the remaining budget, or None if that is too little to use."""
        whole = self._job.budget
        trials = (whole.trials - self.statuses.total()) * fraction
        seconds = whole.seconds_left * fraction
        if trials < 1 or seconds < _MIN_SECONDS or self._is_interrupted:
            return None
        return whole.part(trials if trials == math.inf else int(trials), seconds)

    def _tally(self, run: TuningRun) -> TuningRun:
        self.statuses += run.statuses
        self._is_interrupted |= run.is_interrupted
        return run

    def tune_kernels(self, sch: Schedule, fraction: float) -> None:
        """Tunes the local programs of a plan's first and last rank on the CPU.

        Each gets budget in proportion to its arithmetic. Of programs in one family with similar
        sizes, only the first is tuned: the others are near enough to reuse its decisions.
        """
        job, grid, cpu = self._job, self._target.grid, self._target.cpu.with_algebra(False)
        plan = ShardedProgram(job.program, scheduled_func(sch), grid)
        weights, programs = Counter[str](), dict[str, Program]()
        for program in (
            p for rank in (0, grid.count - 1) for p in plan.local_programs(rank).values()
        ):
            sizes = [round(math.log2(max(extent, 1))) for extent in program.extents]
            weights[kind := f"{program.family}{sizes}"] += max(program.operations, 1)
            programs.setdefault(kind, program)
        heavy = [(k, w) for k, w in weights.most_common() if w >= _MIN_WEIGHT * weights.total()]
        left = sum(weight for _, weight in heavy) / fraction
        for key, weight in heavy:
            budget, left = self._sub_budget(weight / left), left - weight
            if budget:
                check = Check(programs[key], {}, None)
                own = Job(check, cpu, budget, job.db, job.seed, job.progress, job.executor)
                try:
                    self._tally(own.search(partial(CpuSpace, own.program, cpu)))
                except ProgramError as error:
                    # It needs other than random data, and the user's fit only the whole program.
                    warn(f"the local program {own.program.name} is not tuned: {error}")
        self._target.forget_schedules()

    def calibrated_space(self) -> MpiSpace:
        """Returns the space of plans, with estimates that are based on measurements.

        It measures the network, and then tunes and times the plan that is predicted best, to learn
        the ranks' arithmetic speed.
        """
        job, target = self._job, self._target
        space = space_of(job.program, target)
        space.set_rates(rates := calibrated(target, space.rates))
        candidate, sch = space.candidates[space.estimates.argmin()], space.predicted_best()
        self.tune_kernels(sch, _KERNEL_FRACTION)
        kernel = target.build(job.program, scheduled_func(sch))
        timer = partial(target.time, kernel, job.reference.guarded_arguments().values)
        (seconds,) = timing.side_by_side([timer], min(1, job.budget.seconds / 40))
        overhead = candidate.seconds(replace(rates, flops=math.inf))
        flops = candidate.global_plan.flop_counts.max() / max(seconds - overhead, seconds / 10)
        space.set_rates(replace(rates, flops=float(flops)))
        return space

    def search_plans(self, space: MpiSpace | None) -> TuningRun:
        """Times plans on the ranks. ``space`` is None if the job has a space of the user's."""
        budget = self._sub_budget(_PLAN_FRACTION) or Budget(1, None)
        job = replace(self._job, budget=budget)
        return self._tally(job.search(lambda: space, _RankMeasurer(job, self._target)))  # type: ignore[arg-type, return-value]


def tune_plans(job: Job) -> TuningRun:
    assert isinstance(job.target, MpiTarget)
    tuner = PlanTuner(job, job.target)
    run = tuner.search_plans(None if job.space_function else tuner.calibrated_space())
    job.budget.closing_seconds = run.closing_seconds
    for winner in run.winners[:1]:
        tuner.tune_kernels(Schedule.from_trace(job.program, winner.trace), 1)
    run.statuses = tuner.statuses
    return run


RULES = TargetRules(space_of, tune_plans, with_records)
