"""The arguments of one ``tw.tune`` call, and the setup of a search: records, workers, progress."""

import math
import sys
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NoReturn

from tqdm import tqdm

from tilewright.primitives.schedule import Schedule
from tilewright.programs.files import FileName
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.programs.signature import Inputs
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
"""How long a measurement may run past the budget's deadline before it is abandoned."""


@dataclass(frozen=True)
class Job:
    """What to tune and how. The fields are the checked arguments of ``tw.tune``."""

    program: Program
    target: Target
    budget: Budget
    db: FileName | None
    seed: int
    progress: bool
    executor: Executor | None = None
    space_function: Callable[[Schedule], object] | None = None
    """The user's own search space, if any: a function that samples decisions on a schedule."""
    inputs: Inputs | None = None
    tolerance: float | None = None

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.program, self.inputs, self.tolerance)

    def search(self, space: Callable[[], Space], measurer: Measurer | None = None) -> TuningRun:
        """Runs one search until its budget is spent, and returns the finished run.

        ``space`` makes the built-in space, and is not called if the user gave one. With no
        ``measurer``, candidates run in worker processes, on this machine or through the executor.
        """
        where = self.program, self.target, self.budget.deadline + SECONDS_OF_GRACE
        with Records(self.db, self.program, self.target.machine, writes=True) as records:
            measurer = measurer or (
                ExecutorWorkers(self.executor, *where) if self.executor else LocalWorkers(*where)
            )
            with measurer:
                measurer.check_against(self.reference)
                searched = (
                    UserSpace(self.program, self.space_function) if self.space_function else space()
                )
                run = TuningRun(self.program, searched, self.seed, records, self.budget)
                _search_with_progress_bar(run, measurer, self.progress)
            run.finish()
        return run


def _update_progress_bar(run: TuningRun, bar: "tqdm[NoReturn]") -> None:
    best, budget, speed = run.leaderboard.best, run.budget, "none yet"
    if best < math.inf:
        speed = f"{timing.format_seconds(best)}, {run.program.operations / best / 1e9:.1f} GFLOP/s"
    progress = min(max(run.progress, 1e-9), 1)
    left = max(min(budget.seconds, budget.elapsed / progress) - budget.elapsed, 0)
    bar.set_postfix_str(f"{run.statuses.total()} trials, best {speed}, {left:.0f} s left", False)
    bar.update(progress - bar.n)


def _search_with_progress_bar(run: TuningRun, measurer: Measurer, progress: bool) -> None:
    """Searches under a progress bar. Ctrl-C ends it normally if some candidate has succeeded."""
    name, layout = run.program.name, "{desc} {percentage:3.0f}%|{bar}|{postfix}"
    with tqdm(
        total=1, desc=name, bar_format=layout, file=sys.stderr, disable=not progress, miniters=0
    ) as bar:
        try:
            run.search(measurer, partial(_update_progress_bar, run, bar))
            run.retime_finalists(measurer)
        except OutOfTimeError:
            pass
        except KeyboardInterrupt:
            run.is_interrupted = True
            if not run.leaderboard.ranked():
                raise
