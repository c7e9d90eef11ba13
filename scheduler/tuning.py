"""``tw.tune``: one run of the search, from its budget to its checked winner."""

import json
import os
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from numbers import Integral
from typing import Any

from tilewright.primitives.schedule import Schedule, with_pinned_layouts
from tilewright.primitives.schedule_files import load_schedule
from tilewright.programs.encodings import Hook
from tilewright.programs.errors import Error, ProgramError, TargetError
from tilewright.programs.frontends.loading import load
from tilewright.targets import registry
from tilewright.targets.base import Target
from tilewright.targets.runtime.kernel import Kernel

from .compiling import fallbacks, first_correct, with_memory_spaces
from .measuring import timing
from .records.database import Database
from .search.job import Job
from .search.tuning_run import Budget, TuningRun
from .spaces.rules import RULES, with_records

_SECONDS_WORTH_A_ROOFLINE = 15


@dataclass(frozen=True)
class TuningResult:
    """What ``tw.tune`` found."""

    kernel: Kernel
    schedule: Schedule
    latency: float
    """Seconds for one call."""
    trials: int
    """How many candidates this run measured."""
    failures: dict[str, int] = field(default_factory=dict)
    """How many of those failed, by class: compile, crash, timeout or wrong."""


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
    memory_space: Hook | None = None,
    progress: bool = True,
    executor: Executor | None = None,
) -> TuningResult:
    """Search for a program's fastest schedule, and give its checked kernel.

    The search ends when ``trials`` or ``seconds`` runs out; with neither, after 60 s. Ctrl-C ends
    it early with the best so far. Every trial goes to ``db``, and a later run goes on from there.
    ``space`` is a function ``schedule(sch)`` that samples its decisions, or a file that has one.
    With an ``executor``, such as one of ``mpi4py.futures``, its workers measure the candidates.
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
    return target.together(partial(_tuned, job), program)


def _tuned(job: Job) -> TuningResult:
    run, target = RULES[job.target.kind].tune(job), job.target
    if job.function is not None and not run.winners:
        raise _no_candidate_works(run)
    traces = chain(run.winners, () if job.function else fallbacks(job.program, target, job.db))
    sch, kernel = first_correct(job.program, target, job.reference, traces)
    latency = timing.trial_latency(partial(target.time, kernel, job.reference.specimen().values))
    failures = {status: count for status, count in run.statuses.items() if status != "ok"}
    if job.budget.elapsed > _SECONDS_WORTH_A_ROOFLINE:
        record_roofline(target, job.db)
    return TuningResult(kernel, sch, latency, run.statuses.total(), failures)


def record_roofline(target: Target, db: Any) -> None:
    """Once for each machine, for the report. It takes about half a second."""

    def seconds_of(call: Callable[[], Any]) -> float:
        return timing.contest([call], rounds=1, turn=0.02)[0]

    with Database(db, writes=True) as database:
        is_known = any(database.rows("SELECT 1 FROM rooflines WHERE machine = ?", target.machine))
        if not is_known and (roofline := target.roofline(seconds_of)):
            row = {"machine": target.machine, "roofline": json.dumps(vars(roofline))}
            database.insert("rooflines", row)


def _no_candidate_works(run: TuningRun) -> Error:
    failed = [entry.trial.outcome for entry in run.standings.values()]
    if run.refusal and not failed:
        return run.refusal
    cause = f"{failed[0].status}: {failed[0].message}" if failed else "there was no time for one"
    return TargetError(f"no candidate of the space works ({cause}).")
