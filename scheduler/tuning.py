"""``tw.tune``: one run of the search, from its budget to its checked winner."""

import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any

from tqdm import tqdm

from ..primitives.files import load_schedule
from ..primitives.schedule import Schedule
from ..programs.encodings import Hook
from ..programs.errors import Error, ProgramError, TargetError
from ..programs.loading import load
from ..programs.reference import Reference
from ..targets import registry
from ..targets.base import Target
from ..targets.kernel import Kernel
from . import timing
from .compiling import first_correct, with_memory_spaces
from .measuring import OutOfTimeError, Workers
from .records import Records
from .rules import space_for
from .run import Budget, Run
from .user_space import UserSpace

_SECONDS_OF_GRACE = 2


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
    program, target = with_memory_spaces(load(program), memory_space), registry.target(target)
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
        run = Run(program, searched, int(seed), records, budget)
        _run_to_the_end(run, workers, progress)
        traces = run.finish()
    if function is not None and not traces:
        raise _no_candidate_works(run)
    sch, kernel = first_correct(
        program, target, reference, iter(traces), or_predicted=function is None
    )
    latency = timing.trial_latency(partial(target.time, kernel, reference.specimen().values))
    failures = {status: count for status, count in run.statuses.items() if status != "ok"}
    return Result(kernel, sch, latency, run.statuses.total(), failures)


def _no_candidate_works(run: Run) -> Error:
    failed = [entry.trial.outcome for entry in run.standings.values()]
    if run.refusal and not failed:
        return run.refusal
    cause = f"{failed[0].status}: {failed[0].message}" if failed else "there was no time for one"
    return TargetError(f"no candidate of the space works ({cause}).")


def _show(run: Run, bar: Any) -> None:
    best, budget, speed = run.standings.best, run.budget, "none yet"
    if best < math.inf:
        speed = f"{timing.format_seconds(best)}, {run.program.operations / best / 1e9:.1f} GFLOP/s"
    progress = min(max(run.progress, 1e-9), 1)
    left = max(min(budget.seconds, budget.elapsed / progress) - budget.elapsed, 0)
    bar.set_postfix_str(f"{run.statuses.total()} trials, best {speed}, {left:.0f} s left", False)
    bar.update(progress - bar.n)


def _run_to_the_end(run: Run, workers: Workers, progress: bool) -> None:
    name, layout = run.program.name, "{desc} {percentage:3.0f}%|{bar}|{postfix}"
    with tqdm(
        total=1, desc=name, bar_format=layout, file=sys.stderr, disable=not progress, miniters=0
    ) as bar:
        try:
            run.search(workers, partial(_show, run, bar))
            run.final(workers)
        except OutOfTimeError:
            pass
        except KeyboardInterrupt:
            if not run.standings.ranked():
                raise
