"""``tw.tune``: one run of the search, from its budget to its checked winner."""

import json
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from numbers import Integral

from tilewright.primitives.schedule import Schedule, with_pinned_layouts
from tilewright.primitives.schedule_files import load_schedule
from tilewright.programs.encodings import MemorySpaceHook
from tilewright.programs.errors import Error, ProgramError, TargetError, warn
from tilewright.programs.files import FileName
from tilewright.programs.frontends.loading import ProgramLike, load
from tilewright.programs.signature import Inputs
from tilewright.targets import registry
from tilewright.targets.base import Target
from tilewright.targets.runtime.kernel import Kernel

from .compiling import fallback_candidates, first_correct, measured_candidates, with_memory_spaces
from .measuring import timing
from .records.database import Database
from .search.job import Job
from .search.tuning_run import Budget, TuningRun
from .spaces.rules import RULES, with_records

_MIN_SECONDS_FOR_ROOFLINE = 15
"""Only a run at least this long also spends time on measuring the machine's roofline."""


@dataclass(frozen=True)
class TuningResult:
    """What ``tw.tune`` found."""

    kernel: Kernel
    """The winner, compiled and checked."""
    schedule: Schedule
    """The winner's schedule. Its ``trace`` prints as Python code."""
    latency: float
    """The seconds that one call of the kernel takes, measured at the end of the run."""
    trials: int
    """How many candidates this run measured."""
    failures: dict[str, int] = field(default_factory=dict)
    """How many of those failed, by status: ``compile``, ``crash``, ``timeout`` or ``wrong``."""


def tune(
    program: ProgramLike | Schedule,
    target: str | Target = "cpu",
    *,
    trials: int | None = None,
    seconds: float | None = None,
    db: FileName | None = None,
    seed: int = 0,
    space: Callable[[Schedule], object] | FileName | None = None,
    inputs: Inputs | None = None,
    tolerance: float | None = None,
    memory_space: MemorySpaceHook | None = None,
    progress: bool = True,
    executor: Executor | None = None,
) -> TuningResult:
    """Searches for a program's fastest schedule, and returns it with its checked kernel.

    The search ends when ``trials`` or ``seconds`` runs out; with neither, after 60 s. Ctrl-C ends
    it early, with the best schedule so far.

    Args:
        program: A ``Program`` with concrete sizes, or anything that ``tw.load`` takes. A
            ``Schedule`` is accepted only if it does nothing but ``shard``, which fixes those
            layouts.
        target: What to tune for, as a ``Target`` or as text such as ``"cpu"``, ``"vulkan"`` or
            ``"mpi:2x2"``.
        trials: The most candidates to measure in this run.
        seconds: How long to search for.
        db: The tuning database, by default the one in your cache folder. Every trial is stored
            there at once, and a later run continues from those trials.
        seed: Seeds the search's random choices.
        space: A search space to use instead of the built-in one: a function ``schedule(sch)`` that
            samples its decisions, or a file that defines such a function.
        inputs: The data to check and time with, by name or in order. The default is random data.
        tolerance: Lets a float result be off by ``tolerance * (1 + abs(value))``, instead of by the
            computed bound on its rounding error.
        memory_space: A function of ``(shape, dtype, encoding)`` that returns a buffer's memory
            space, or None for the default.
        progress: Whether to show a progress bar on standard error.
        executor: An executor, such as one from ``mpi4py.futures``, whose workers measure the
            candidates. By default, processes on this machine do.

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
    program = with_memory_spaces(load(program), memory_space)
    target = with_records(registry.target(target), db)
    if program.sizes:
        example = ", ".join(f"{name}=1024" for name in program.sizes)
        raise ProgramError(
            f"tuning needs concrete sizes, and {program.name} has the symbolic "
            f"{', '.join(program.sizes)}. Tune program.specialize({example}) instead."
        )
    target.check_runnable()
    function = space if space is None or callable(space) else load_schedule(space)
    job = Job(
        program, target, budget, db, int(seed), progress, executor, function, inputs, tolerance
    )
    return target.run_on_lead(partial(_run_job, job), program)


def _run_job(job: Job) -> TuningResult:
    """Runs the search, then replays its winner with every proof, and checks and times it."""
    run, target = RULES[job.target.kind].tune(job), job.target
    if job.space_function is not None and not run.winners:
        raise _no_winner_error(run)
    if not run.winners:
        warn(f"{job.program.name} is not tuned, since no candidate works ({_first_failure(run)}).")
    fallbacks = () if job.space_function else fallback_candidates(job.program, target, job.db)
    candidates = chain(measured_candidates(run.winners), fallbacks)
    sch, kernel = first_correct(job.program, target, job.reference, candidates)
    latency = timing.trial_latency(
        partial(target.time, kernel, job.reference.guarded_arguments().values)
    )
    failures = {status: count for status, count in run.statuses.items() if status != "ok"}
    if job.budget.elapsed > _MIN_SECONDS_FOR_ROOFLINE:
        record_roofline(target, job.db)
    return TuningResult(kernel, sch, latency, run.statuses.total(), failures)


def record_roofline(target: Target, db: FileName | None) -> None:
    """Measures and stores the machine's roofline for the report, unless it is on record already.

    Measuring takes about half a second.
    """

    def seconds_of(call: Callable[[], object]) -> float:
        return timing.median_turns([call], rounds=1, turn=0.02)[0]

    with Database(db, writes=True) as database:
        is_known = any(database.rows("SELECT 1 FROM rooflines WHERE machine = ?", target.machine))
        if not is_known and (roofline := target.roofline(seconds_of)):
            row = {"machine": target.machine, "roofline": json.dumps(vars(roofline))}
            database.insert("rooflines", row)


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
