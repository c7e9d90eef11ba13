"""Tuning for MPI: the CPU search tunes local programs, and plans are timed on the real ranks.

The budget goes in turn to the local programs of the plan that is predicted best, to timing plans,
and to the local programs of the winning plan.
"""

import math
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tilewright.cost_model.mpi import Rates, estimate_time
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs.errors import LostDeviceError, ProgramError, TargetError, warn
from tilewright.programs.files import FileName, JsonObject
from tilewright.programs.grid_axes import MAX_RANKS
from tilewright.programs.groups import groups_of
from tilewright.programs.ir import Func
from tilewright.programs.limits import usable_memory
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.targets.base import Target
from tilewright.targets.mpi.network import Network, measure_network, network_of
from tilewright.targets.mpi.planning.regions import RankGrid
from tilewright.targets.mpi.planning.sharded_program import ShardedProgram
from tilewright.targets.mpi.runtime.kernel import MpiKernel
from tilewright.targets.mpi.runtime.spawned import RankTimeoutError
from tilewright.targets.mpi.target import MpiTarget
from tilewright.targets.staging import prepared_call

from ..building.checks import Check
from ..building.local_schedules import LocalSchedules, can_measure, is_tunable
from ..measuring.local_workers import SECONDS_FOR_A_FIRST_RUN, Measurer
from ..measuring.outcome import Outcome, Status
from ..measuring.processes import OutOfTimeError
from ..measuring.worker import CandidateRunner
from ..spaces.mpi.space import MpiSpace
from ..spaces.target_rules import TargetRules, space_for
from .budget import Budget
from .job import Job
from .tuning_run import TuningRun

_KERNEL_FRACTION, _PLAN_FRACTION = 0.4, 0.55
"""The fractions of the remaining budget for the first two phases. The third gets the rest."""
_STAND_IN_FRACTION = 0.65
_MIN_WEIGHT = 0.1
"""A local program is tuned only if it has at least this fraction of the heaviest's work."""
_MIN_SECONDS, _MAX_SAMPLES = 3, 20
_SHARE_FOR_A_PLAN, _BYTES_FOR_THE_SEARCH = 0.85, 200 << 20
"""The rest of a rank's memory is for packed operands, and on rank 0 for the search and check."""


def _plan_limits(target: MpiTarget) -> list[int | None]:
    """Returns the limits on a rank's memory to plan for, each to be tried if the last fails.

    Only the user's is binding: the kernel may be meant for export to larger machines.
    """
    if target.memory is not None:
        return [target.memory]
    rooms = dict.fromkeys([target.rank_memory, usable_memory()])
    tight = (int(_SHARE_FOR_A_PLAN * (room - _BYTES_FOR_THE_SEARCH)) for room in rooms)
    return [*sorted({*tight, *rooms}), None]


def space_of(program: Program, target: MpiTarget, network: Network | None = None) -> MpiSpace:
    rates, group = Rates(flops=Rates.flops * target.cpu.threads), target.rank_group
    if network := network or network_of(group):
        rates = rates.measured(network, group.hosts)
    *preferred, last = _plan_limits(target)
    for limit in preferred:
        # The last limit is wider, and raises any other error again.
        with suppress(TargetError):
            return MpiSpace(program, target.grid, limit, rates)
    space = MpiSpace(program, target.grid, last, rates)
    if preferred:
        warn(
            f"no plan of {program.name} on the grid {target.grid} fits the {preferred[-1]:,} bytes "
            "that a rank may use here, so memory is left out of the choice."
        )
    return space


def with_records(target: MpiTarget, db: FileName | None) -> MpiTarget:
    """Returns a target whose local programs take the best recorded or predicted CPU schedule."""
    cpu = target.cpu.with_algebra(target.allows_algebra)
    return target.with_schedules(LocalSchedules(cpu, db, target.rank_memory))


def _groups_in_calls(plan: ShardedProgram, rank: int) -> list[Program]:
    groups = (group for local in plan.local_programs(rank).values() for group in groups_of(local))
    return [group.program for group in groups if not group.is_folded]


def _stand_in_for(group: Program, rank_memory: int) -> Program | None:
    """Returns a program small enough to tune, whose best decisions the group can borrow.

    That is the group itself, or else one rank's part of it on a grid that is large enough.
    """
    found: Program | None = group
    count = 1
    while found and not is_tunable(found, rank_memory) and (count := 2 * count) <= MAX_RANKS:
        grid = RankGrid([count])
        sch = MpiSpace(group, grid, None, Rates()).predicted_best()
        parts = _groups_in_calls(ShardedProgram(group, scheduled_func(sch), grid), 0)
        found = next((part for part in parts if part.family == group.family), None)
    return found if count <= MAX_RANKS else None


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
        except TargetError as error:  # A rank has no room for this plan's shards or copies.
            return Outcome("crash", message=str(error))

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
        job, target = self._job, self._target
        plan = ShardedProgram(job.program, scheduled_func(sch), target.grid)
        cpu = target.cpu.with_algebra(target.allows_algebra and plan.allows_algebra)
        weights, programs = Counter[str](), dict[str, Program]()
        for rank in (0, target.grid.count - 1):
            for program in _groups_in_calls(plan, rank):
                sizes = [round(math.log2(max(extent, 1))) for extent in program.extents]
                weights[kind := f"{program.family}{sizes}"] += max(program.operations, 1)
                programs.setdefault(kind, program)
        least = _MIN_WEIGHT * max(weights.values(), default=0)
        heavy = [(kind, weight) for kind, weight in weights.most_common() if weight >= least]
        left = sum(weight for _, weight in heavy) / fraction
        for kind, weight in heavy:
            # One that is passed over leaves its share to the lighter ones.
            if budget := self._sub_budget(weight / left):
                self._tune_group(programs[kind], cpu, budget)
            left -= weight
        if isinstance(target.schedules, LocalSchedules):
            target.schedules.forget()

    def _search_on_cpu(
        self, program: Program, cpu: Target, budget: Budget, first: Sequence[JsonObject] = ()
    ) -> TuningRun:
        job = replace(self._job, check=Check(program, {}, None), target=cpu, budget=budget)
        job = replace(job, space_function=None)
        return self._tally(job.search(partial(space_for, program, cpu), suggestions=first))

    def _tune_group(self, group: Program, cpu: Target, budget: Budget) -> None:
        """Searches on a stand-in if the group is large, and then tries the winners at full size."""
        memory = self._target.rank_memory
        program = _stand_in_for(group, memory) or group
        if not can_measure(program, memory):
            warn(f"the local program {group.name} is too large to tune, and cannot be cut.")
            return
        is_confirmed = program is not group and can_measure(group, memory) and budget.trials > 2
        share = _STAND_IN_FRACTION if is_confirmed else 1
        trials = budget.trials if budget.trials == math.inf else int(share * budget.trials)
        try:
            run = self._search_on_cpu(
                program, cpu, budget.part(trials, share * budget.seconds_left)
            )
            left = budget.part(budget.trials - run.statuses.total(), budget.seconds_left)
            if is_confirmed and left.seconds > 0 and not self._is_interrupted:
                self._search_on_cpu(group, cpu, left, [own.decisions for own in run.winners])
        except ProgramError as error:
            # It needs other than random data, and the user's fit only the whole program.
            warn(f"the local program {group.name} is not tuned: {error}")

    def calibrated_space(self) -> MpiSpace:
        """Returns the space of plans, with estimates that are based on measurements.

        It measures the network, and then tunes and times the plan that is predicted best, to learn
        the ranks' arithmetic speed.
        """
        job, target = self._job, self._target
        space = space_of(job.program, target, measure_network(target.rank_group))
        candidate, sch = space.candidates[space.first_pick], space.predicted_best()
        self.tune_kernels(sch, _KERNEL_FRACTION)
        built = target.build(job.program, scheduled_func(sch))
        kernel, values = prepared_call(built, job.reference.guarded_arguments().values)
        assert isinstance(kernel, MpiKernel)
        deadline, samples = time.monotonic() + min(1, job.budget.seconds / 40), list[float]()
        while not samples or (time.monotonic() < deadline and len(samples) < _MAX_SAMPLES):
            target.time(kernel, values, 1)
            samples.append(kernel.kernel_seconds())
        # Processor time leaves out the turns of the other ranks that share a core.
        seconds = statistics.median_low(samples) / min(target.rank_group._placement.cores, 1)
        rates = space.rates
        on_memory = estimate_time(candidate.scripts[0], replace(rates, flops=math.inf)).compute
        flops = candidate.global_plan.flop_counts.max() / max(
            seconds - on_memory, seconds / 10, 1e-9
        )
        space.set_rates(replace(rates, flops=max(float(flops), 1)))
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
