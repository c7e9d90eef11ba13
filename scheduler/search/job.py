"""The arguments of one ``tw.tune`` call, and the setup of a search: records, workers, progress."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass

from tilewright.primitives.schedule import Schedule
from tilewright.programs.files import FileName, JsonObject
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.targets.base import Target

from ..building.checks import Check
from ..measuring.executor_workers import ExecutorWorkers
from ..measuring.local_workers import LocalWorkers, Measurer
from ..measuring.processes import OutOfTimeError
from ..records.trials import Records
from ..spaces.base import Space
from ..spaces.user_space import UserSpace
from .budget import Budget
from .progress import TuningProgress
from .tuning_run import TuningRun


@dataclass(frozen=True)
class Job:
    """What to tune and how. The fields are the checked arguments of ``tw.tune``."""

    check: Check
    """The program, with the data and the tolerance that its candidates are checked with."""
    target: Target
    budget: Budget
    db: FileName | None
    seed: int
    progress: bool
    executor: Executor | None = None
    space_function: Callable[[Schedule], object] | None = None
    """The user's own search space, if any: a function that samples decisions on a schedule."""

    @property
    def program(self) -> Program:
        return self.check.program

    @property
    def reference(self) -> Reference:
        return self.check.reference

    def records(self) -> Records:
        machine, algebra = self.target.machine, self.target.allows_algebra
        return Records(self.db, self.program, machine, writes=True, algebra=algebra)

    def progress_display(self) -> TuningProgress:
        operations = self.program.operations
        return TuningProgress(self.program.name, operations, self.budget, self.progress)

    def search(
        self,
        space: Callable[[], Space],
        measurer: Measurer | None = None,
        on_trial: Callable[[TuningRun], None] | None = None,
        suggestions: Sequence[JsonObject] = (),
    ) -> TuningRun:
        """Runs one search until its budget is spent, and returns the finished run.

        ``space`` makes the built-in space, and is not called if the user gave one. With no
        ``measurer``, candidates run in worker processes, on this machine or through the executor.
        ``on_trial`` replaces the display of progress. ``suggestions`` are measured early.
        """
        where = self.program, self.target, self.budget.last_moment(has_trials=False)
        with ExitStack() as stack:
            records = stack.enter_context(self.records())
            measurer = measurer or (
                ExecutorWorkers(self.executor, *where) if self.executor else LocalWorkers(*where)
            )
            with measurer:
                measurer.check_against(self.reference)
                start, function = time.monotonic(), self.space_function
                searched = UserSpace(self.program, function) if function else space()
                run = TuningRun(self.check, searched, self.seed, records, self.budget)
                run.seconds_for_space = time.monotonic() - start
                run.suggest(suggestions)
                display = None if on_trial else stack.enter_context(self.progress_display())

                def report() -> None:
                    if display is not None:
                        display.show_trials(run.statuses.total(), run.leaderboard.best)
                    elif on_trial is not None:
                        on_trial(run)

                _search_until_stopped(run, measurer, report)
            run.finish()
        return run


def _search_until_stopped(run: TuningRun, measurer: Measurer, report: Callable[[], None]) -> None:
    """Ctrl-C ends the search normally if some candidate has succeeded."""
    try:
        run.search(measurer, report)
        run.retime_finalists(measurer)
    except OutOfTimeError:
        pass
    except KeyboardInterrupt:
        run.is_interrupted = True
        if not run.leaderboard.ranked():
            raise
