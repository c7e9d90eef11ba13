"""``tw.tune``: one run of the search, from its budget to its checked winner."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Integral

from tilewright.primitives.schedule import Schedule, with_pinned_layouts
from tilewright.primitives.schedule_files import load_schedule
from tilewright.programs.encodings import MemorySpaceHook
from tilewright.programs.errors import Error, ProgramError, TargetError, warn
from tilewright.programs.files import FileName
from tilewright.programs.frontends.loading import ProgramLike, load
from tilewright.programs.groups import groups_of
from tilewright.programs.program import Program
from tilewright.programs.reference.inputs import named_inputs
from tilewright.programs.signature import Constants, Inputs
from tilewright.programs.size_ranges.values import DEFAULT_VALUES, SizesOption
from tilewright.targets import registry
from tilewright.targets.base import Target
from tilewright.targets.runtime.kernel import Kernel
from tilewright.targets.staging import with_values

from .building.cache import KernelCache
from .building.checks import Check
from .building.group import BuildRequest, build_group
from .building.provenance import provenance_of
from .building.whole_program import GROUPS, as_kernel, kernel_of_whole_record, request_for
from .compiling import with_memory_spaces, with_sizes, without_values
from .explaining import record_explanation, record_roofline
from .measuring import timing
from .measuring.local_workers import start_workers_early
from .measuring.outcome import Outcome
from .records.trials import Records
from .search.budget import Budget
from .search.job import Job
from .search.over_groups import GroupTuner
from .search.over_sizes import RangeTuner
from .search.tuning_run import TuningRun
from .spaces.target_rules import rules_for, with_records

_MIN_SECONDS_FOR_ROOFLINE = 15
"""Only a run at least this long also spends time on measuring the machine's roofline."""
_SECONDS_FOR_LAST_TIMING = 0.03


@dataclass(frozen=True)
class TuningResult:
    """What ``tw.tune`` found."""

    kernel: Kernel
    """The winner, compiled and checked."""
    latency: float
    """The seconds that one call of the kernel takes, measured at the end of the run.

    For a range of sizes, that is at the median one.
    """
    trials: int
    """How many candidates this run measured."""
    failures: dict[str, int] = field(default_factory=dict)
    """How many of those failed, by status: ``compile``, ``crash``, ``timeout`` or ``wrong``."""
    _constants: Constants = field(default_factory=dict, repr=False, compare=False)

    @cached_property
    def schedule(self) -> Schedule:
        """The winner's schedule. Its ``trace`` prints as Python code."""
        provenance = provenance_of(self.kernel)
        program = provenance.program.marked_with(self._constants)
        return Schedule.from_trace(program, provenance.trace)


def tune(
    program: ProgramLike | Schedule,
    target: str | Target = "cpu",
    *,
    trials: int | None = None,
    seconds: float | None = None,
    db: FileName | None = None,
    seed: int = 0,
    space: Callable[[Schedule], object] | FileName | None = None,
    sizes: SizesOption | None = None,
    constants: Constants | None = None,
    inputs: Inputs | None = None,
    tolerance: float | None = None,
    memory_space: MemorySpaceHook | None = None,
    progress: bool = True,
    executor: Executor | None = None,
    algebra: bool = True,
) -> TuningResult:
    """Searches for a program's fastest schedule, and returns it with its checked kernel.

    The search ends when ``trials`` or ``seconds`` runs out; with neither, after 60 s. Ctrl-C ends
    it early, with the best schedule so far.

    Args:
        program: A ``Program``, or anything that ``tw.load`` takes. A ``Schedule`` is accepted only
            if it does nothing but ``shard``, which fixes those layouts.
        target: What to tune for, as a ``Target`` or as text such as ``"cpu"``, ``"vulkan"`` or
            ``"mpi:2x2"``.
        trials: The most candidates to measure in this run.
        seconds: How long the call may take, with checking the winner.
        db: The tuning database, by default the one in your cache folder. Every trial is stored
            there at once, and a later run continues from those trials.
        seed: Seeds the search's random choices.
        space: A search space to use instead of the built-in one: a function ``schedule(sch)`` that
            samples its decisions, or a file that defines such a function.
        sizes: For each symbolic size, the values to be fast at, such as ``{"n": range(1, 513)}``.
            One that repeats weighs more. The kernel holds a few schedules, picks one in each call,
            and is right at every size.
        constants: The values of inputs that never change, by name, beside those that the program
            carries. The kernel does not take them, and candidates are timed without the work that
            depends on them alone. The records serve any values.
        inputs: The data to check and time with, by name or in order. The default is random data.
        tolerance: Lets a float result be off by ``tolerance * (1 + abs(value))``, instead of by the
            computed bound on its rounding error.
        memory_space: A function of ``(shape, dtype, encoding)`` that returns a buffer's memory
            space, or None for the default.
        progress: Whether to show progress on standard error.
        executor: An executor, such as one from ``mpi4py.futures``, whose workers measure the
            candidates. By default, processes on this machine do.
        algebra: Whether the schedule may apply identities that go beyond reordering a reduction,
            such as a running softmax or Winograd's convolution. docs/semantics.md lists them.

    Returns:
        The winning ``kernel`` and ``schedule``, its ``latency`` in seconds, and the counts of
            ``trials`` and ``failures``.
    """
    budget = Budget(trials, seconds)
    if not isinstance(seed, Integral) or seed < 0:
        raise Error(f"seed must be an integer from 0 up, not {seed!r}.")
    if isinstance(program := with_pinned_layouts(program), Schedule):
        raise ProgramError("tune takes a program. To tune a schedule's decisions, pass space=.")
    if not isinstance(executor, Executor | None):
        raise Error(f"executor= takes a concurrent.futures.Executor, not {executor!r}.")
    subject = load(program).with_constants({} if constants is None else constants)
    target = with_records(registry.target(target).with_algebra(algebra), db)
    program = with_memory_spaces(without_values(subject), memory_space)
    if program.sizes or program.size_range or sizes is not None:
        program = with_sizes(program, sizes, target)
        _check_sizes_given(program)
    target.check_runnable()
    function = space if space is None or callable(space) else load_schedule(space)
    if target.is_local:
        start_workers_early(target)
    check = Check(program, named_inputs(subject, inputs), tolerance, rank_memory=target.rank_memory)
    job = Job(check, target, budget, db, int(seed), progress, executor, function)
    result = target.run_on_lead(partial(_run_job, job), program)
    # Under a launcher the values come in only here, since each rank takes its own part of them.
    constants = subject.constants
    return replace(result, kernel=with_values(result.kernel, constants), _constants=constants)


def _check_sizes_given(program: Program) -> None:
    known = program.size_range
    if missing := [name for name in program.sizes if known.get(name) in (None, DEFAULT_VALUES)]:
        ranges = ", ".join(f'"{name}": range(1, 513)' for name in missing)
        fixed = ", ".join(f"{name}=1024" for name in missing)
        raise ProgramError(
            f"tuning needs to know the sizes to be fast at, and {program.name} has the symbolic "
            f"{', '.join(missing)}. Pass sizes={{{ranges}}}, or tune program.specialize({fixed})."
        )


def _run_job(job: Job) -> TuningResult:
    program, target = job.program, job.target
    is_whole = job.space_function is not None or not target.is_local
    if is_whole or len(groups := groups_of(program)) == 1:
        kernel, statuses = (_tune_for_range if program.is_ranged else _tune_as_one_group)(job)
        latency = _latencies(job, with_values(kernel, job.reference.inputs))[0]
        seconds = {program: latency}
    else:
        with job.records() as records:
            # What an earlier release recorded for the whole program may still be the fastest.
            rival = kernel_of_whole_record(request_for(records, target, job.check), KernelCache())
            job = replace(job, check=replace(job.check, in_parts=True))
            tuner = GroupTuner(job, groups, records)
            linked = with_values(tuner.run(), job.check.inputs)
            rival = rival and with_values(rival, job.check.inputs)
            kernel, latency = _faster_of(job, records, linked, rival)
        statuses, seconds = tuner.statuses, {program: latency} if kernel is rival else tuner.seconds
    if not statuses:
        _warn_of_no_trials(job, kernel)
    if job.budget.elapsed > _MIN_SECONDS_FOR_ROOFLINE:
        record_roofline(target, job.db)
    if kernel.origin == "tuned" and job.space_function is None:
        record_explanation(kernel, target, seconds, job.db)
    failures = {status: count for status, count in statuses.items() if status != "ok"}
    return TuningResult(kernel, latency, statuses.total(), failures)


def _tune_as_one_group(job: Job) -> tuple[Kernel, Counter[str]]:
    """Runs the search, then replays its winner with every proof, and checks it."""
    run, program, target = rules_for(job.target).tune(job), job.program, job.target
    request = BuildRequest(program, target, job.check, tuple(run.winners))
    if job.space_function is not None:
        if not run.winners:
            raise _no_winner_error(run)
    else:
        request = replace(request, suggestions=())
        if run.statuses and not run.winners:
            warn(f"{program.name} is not tuned, since no candidate works ({_first_failure(run)}).")
        elif not run.winners and run.first_prediction:
            request = replace(request, known=(run.first_prediction,))
    return as_kernel(program, target, build_group(request, KernelCache()), job.check), run.statuses


def _tune_for_range(job: Job) -> tuple[Kernel, Counter[str]]:
    program, target = job.program, job.target
    with job.records() as records:
        with job.progress_display() as display:
            tuner = RangeTuner(job, records, display.show_trials)
            tuner.search()
        if (built := tuner.finish()) is None:
            if job.space_function is not None:
                raise _no_winner_error(tuner.runs[0])
            built = build_group(request_for(records, target, job.check), KernelCache())
    return as_kernel(program, target, built, job.check), tuner.statuses


def _latencies(job: Job, *kernels: Kernel) -> list[float]:
    values = job.program.passed(job.reference.guarded_arguments().values)
    timers = [partial(job.target.time, kernel, values) for kernel in kernels]
    if len(timers) > 1:
        return timing.side_by_side(timers, _SECONDS_FOR_LAST_TIMING * len(timers))
    return [timing.fastest_call(timers[0], _SECONDS_FOR_LAST_TIMING, 2)]


def _faster_of(
    job: Job, records: Records, linked: Kernel, rival: Kernel | None
) -> tuple[Kernel, float]:
    """Returns the faster kernel and its latency. If that is the linked one, it is recorded."""
    latency, *others = _latencies(job, linked, *filter(None, [rival]))
    if rival is not None and (others[0] < latency or linked.origin != "tuned"):
        return rival, others[0]
    if linked.origin == "tuned":
        outcome, trace = Outcome("ok", latency), provenance_of(linked).trace
        records.set_winner(
            records.add(trace, GROUPS, {}, outcome, None, job.budget.elapsed), latency
        )
    return linked, latency


def _warn_of_no_trials(job: Job, kernel: Kernel) -> None:
    state = "it keeps its schedule on record" if kernel.origin == "tuned" else "it is not tuned"
    cause = "the space has no candidate left"
    if job.budget.progress(0) > 0.5:
        cause = f"{job.budget.seconds:g} s were too few, on this machine as busy as it is"
    warn(f"no candidate for {job.program.name} was measured, so {state}: {cause}.")


def _no_winner_error(run: TuningRun) -> Error:
    """Returns the error that explains why a user's own space produced no working candidate."""
    if run.build_error and not run.leaderboard.values():
        return run.build_error
    return TargetError(f"no candidate of the space works ({_first_failure(run)}).")


def _first_failure(run: TuningRun) -> str:
    for entry in run.leaderboard.values():
        outcome = entry.trial.outcome
        return (
            f"{'wrong result' if outcome.status == 'wrong' else outcome.status}: {outcome.message}"
        )
    return str(run.build_error or "there was no time for one")
