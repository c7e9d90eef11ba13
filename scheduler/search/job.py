"""One request to tune, and running a search for it to the end."""

import math
import sys
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from tqdm import tqdm

from tilewright.primitives.schedule import Schedule
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.targets.base import Target

from ..measuring import timing
from ..measuring.executor_workers import ExecutorWorkers
from ..measuring.local_workers import LocalWorkers, Measurer
from ..measuring.processes import OutOfTimeError
from ..records.trials import Records
from ..spaces.base import Space
from ..spaces.user_space import UserSpace
from .tuning_run import Budget, TuningRun

SECONDS_OF_GRACE = 2


@dataclass(frozen=True)
class Job:
    program: Program
    target: Target
    budget: Budget
    db: Any
    seed: int
    progress: bool
    executor: Executor | None = None
    function: Callable[[Schedule], Any] | None = None
    """The user's own space, if any."""
    inputs: Any = None
    tolerance: float | None = None

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.program, self.inputs, self.tolerance)

    def search(self, space: Callable[[], Space], measurer: Measurer | None = None) -> TuningRun:
        """With no measurer, candidates run in worker processes, here or through the executor."""
        where = self.program, self.target, self.budget.deadline + SECONDS_OF_GRACE
        with Records(self.db, self.program, self.target.machine, writes=True) as records:
            measurer = measurer or (
                ExecutorWorkers(self.executor, *where) if self.executor else LocalWorkers(*where)
            )
            with measurer:
                measurer.check_against(self.reference)
                searched = UserSpace(self.program, self.function) if self.function else space()
                run = TuningRun(self.program, searched, self.seed, records, self.budget)
                _run_to_the_end(run, measurer, self.progress)
            run.finish()
        return run


def _show(run: TuningRun, bar: Any) -> None:
    best, budget, speed = run.standings.best, run.budget, "none yet"
    if best < math.inf:
        speed = f"{timing.format_seconds(best)}, {run.program.operations / best / 1e9:.1f} GFLOP/s"
    progress = min(max(run.progress, 1e-9), 1)
    left = max(min(budget.seconds, budget.elapsed / progress) - budget.elapsed, 0)
    bar.set_postfix_str(f"{run.statuses.total()} trials, best {speed}, {left:.0f} s left", False)
    bar.update(progress - bar.n)


def _run_to_the_end(run: TuningRun, measurer: Measurer, progress: bool) -> None:
    name, layout = run.program.name, "{desc} {percentage:3.0f}%|{bar}|{postfix}"
    with tqdm(
        total=1, desc=name, bar_format=layout, file=sys.stderr, disable=not progress, miniters=0
    ) as bar:
        try:
            run.search(measurer, partial(_show, run, bar))
            run.final(measurer)
        except OutOfTimeError:
            pass
        except KeyboardInterrupt:
            run.is_interrupted = True
            if not run.standings.ranked():
                raise
