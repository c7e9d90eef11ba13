"""Tuning a program of several groups, which share one budget.

First each distinct group gets its best known schedule, and is timed in its place. Then the search
goes, a slice of the budget at a time, to the group that has most to gain. Last, each new winner
must beat the old schedule in its place, and the groups are linked and checked together.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from tilewright.programs.errors import ProgramError
from tilewright.programs.groups import Group
from tilewright.programs.program import Program
from tilewright.targets.runtime.kernel import Kernel

from ..building.group import BuiltGroup
from ..building.whole_program import GroupedProgram
from ..measuring.outcome import Outcome
from ..measuring.profiling import profile
from ..records.trials import Records
from ..spaces.target_rules import space_for
from .job import Job
from .over_sizes import RangeTuner
from .progress import TuningProgress
from .tuning_run import TuningRun

_SECONDS_TO_LINK_A_GROUP = 0.012
_SLOW_OPERATIONS_PER_SECOND = 4e9
"""Stands for a kernel's speed until it is timed, in the estimate of what checking it takes."""
_PROFILING_FRACTION, _MAX_PROFILING_SECONDS = 0.01, 1.0
_FIRST_SLICE_FRACTION, _SHORTEST_SLICE, _USUAL_SLICE = 0.2, 0.4, 2.0
"""Building leaves this fraction of a short budget for one slice. The others are seconds."""
_FEWEST_TRIALS_IN_A_SLICE, _SLICES_PER_GROUP, _MAX_SLICES = 4, 2, 24
_TRIALS_THAT_A_PREDICTION_IS_WORTH = 12
_BUILDS_IN_A_RANGE_SLICE = 4
"""Choosing variants costs about two builds of the group, so a shorter slice is not worth it."""
_NOISE = 1.03
"""A group's old schedule is kept only if it beats the new one in its place by this factor."""


class GroupTuner:
    """Runs the phases. Dictionaries here are keyed by each distinct group's program."""

    def __init__(self, job: Job, groups: Sequence[Group], records: Records) -> None:
        self._job, self._records = job, records
        self._grouped = GroupedProgram(job.program, groups, job.target, job.check)
        self.statuses: Counter[str] = Counter()
        self.seconds: dict[Program, float] = {}
        """What all the calls of each group take together."""
        self._built: dict[Program, BuiltGroup] = {}
        self._trials: dict[Program, int] = {}
        """How many trials each group has on record, if it may still be searched."""
        self._seconds_to_rebuild: dict[Program, float] = {}
        """Of each group whose best trial is no longer the schedule that it was built with."""

    def _plan_closing(self, latency: float) -> None:
        linking = _SECONDS_TO_LINK_A_GROUP * len(self._grouped.groups)
        checking = self._job.reference.seconds_to_check(latency, self._job.check.max_hard_sets)
        rebuilding = sum(self._seconds_to_rebuild.values())
        self._job.budget.closing_seconds = linking + checking + rebuilding + 4 * latency

    def _profile(self, *variants: Mapping[Program, BuiltGroup]) -> list[Counter[Program]]:
        job, calls = self._job, [self._grouped.calls(built) for built in variants]
        seconds = min(_PROFILING_FRACTION * job.budget.seconds, _MAX_PROFILING_SECONDS)
        if job.budget.seconds == math.inf:
            seconds = _PROFILING_FRACTION * job.budget.elapsed
        totals = [Counter[Program]() for _ in variants]
        timed = profile(job.program, job.target, job.reference, calls, seconds)
        for total, times in zip(totals, timed, strict=True):
            for group, own in zip(self._grouped.groups, times, strict=True):
                total[group.program] += own  # type: ignore[assignment]
        return totals

    def _build_known(self, display: TuningProgress) -> None:
        grouped, budget = self._grouped, self._job.budget
        self._plan_closing(self._job.program.operations / _SLOW_OPERATIONS_PER_SECOND)
        kept = min(_FIRST_SLICE_FRACTION * budget.seconds, _USUAL_SLICE)
        _ = grouped.folded  # These cannot be hurried, so they come before the time runs short.
        self._built = grouped.build(
            grouped.requests(self._records, grouped.distinct),
            lambda: budget.deadline - kept + budget.leeway,
            lambda count: display.show(f"{count} of {len(grouped.distinct)} groups built"),
        )
        self.seconds = dict(self._profile(self._built)[0])
        self._trials = {group: self._records.of(group).count() for group in self._built}
        self._plan_closing(sum(self.seconds.values()))

    def _gain(self, group: Program) -> float:
        """What one more trial should save. After n trials, about 1/sqrt(n) is left to gain."""
        trials = self._trials[group] + _TRIALS_THAT_A_PREDICTION_IS_WORTH
        return float(self.seconds[group] * trials**-1.5)

    def _next_slice(self, group: Program) -> tuple[float, float]:
        """Returns the trials and the seconds of a search of one group."""
        budget = self._job.budget
        slices = min(_SLICES_PER_GROUP * len(self._trials) - 1, _MAX_SLICES)
        rebuilding = self._built[group].seconds * (group not in self._seconds_to_rebuild)
        trials_left, seconds_left = budget.trials - self.statuses.total(), budget.seconds_left
        trials = max(budget.trials / slices, _FEWEST_TRIALS_IN_A_SLICE)
        seconds = max(budget.seconds / slices, _USUAL_SLICE, 8 * self._built[group].seconds)
        # A remainder too short for a slice of its own goes to this one.
        seconds = math.inf if seconds_left < 1.5 * seconds else seconds
        trials = min(trials, trials_left)
        return trials if trials == math.inf else int(trials), min(
            seconds, seconds_left - rebuilding
        )

    def _search(
        self, group: Program, trials: float, seconds: float, display: TuningProgress
    ) -> bool:
        """Searches one group. Returns whether the user interrupted it."""
        check, current = self._grouped.check_of(group), self._built[group].candidate
        assert check is not None

        def show(run: TuningRun) -> None:
            display.show_trials((self.statuses + run.statuses).total(), sum(self.seconds.values()))

        job = replace(self._job, check=check, budget=self._job.budget.part(trials, seconds))
        try:
            _ = check.reference
        except ProgramError:
            # Its indices or the lengths of its loops must come from the groups before it.
            job = replace(job, check=self._grouped.with_real_inputs(check))
        if group.is_ranged:
            return self._search_range(job, display)
        first = [current.decisions] if current.origin == "predicted" else []
        run = job.search(partial(space_for, group, job.target), None, show, first)
        self.statuses += run.statuses
        self._trials[group] += run.statuses.total()
        if not run.statuses:
            del self._trials[group]
        if run.winners:
            if current.origin != "tuned" or run.winners[0].trace != current.trace:
                self._seconds_to_rebuild[group] = run.closing_seconds
            # Timed alone, the group may seem faster than in its place, but never slower.
            alone = self._grouped.counts[group] * run.leaderboard.best
            self.seconds[group] = min(self.seconds[group], max(alone, self.seconds[group] / 2))
        self._plan_closing(sum(self.seconds.values()))
        return run.is_interrupted

    def _search_range(self, job: Job, display: TuningProgress) -> bool:
        """A group with symbolic sizes gets one slice, in which its variants are also chosen."""
        group, before = job.program, self.statuses.total()

        def show(trials: int, _: float) -> None:
            display.show_trials(before + trials, sum(self.seconds.values()))

        job.budget.closes_itself = True
        tuner = RangeTuner(job, self._records.of(group), show)
        tuner.search()
        self.statuses += tuner.statuses
        if tuner.statuses and (built := tuner.finish()):
            self._built[group] = built
        del self._trials[group]
        return tuner.is_interrupted

    def _share_of_range(self, group: Program) -> tuple[float, float]:
        """Like ``_next_slice``. Groups that would get too little leave their share to this one."""
        budget, shares = self._job.budget, {g: self._gain(g) ** 0.5 for g in self._trials}
        least = _BUILDS_IN_A_RANGE_SLICE * self._built[group].seconds
        share = shares[group] / (sum(shares.values()) or 1)
        if budget.seconds_left < least / 2:
            return 0, 0
        trials_left = budget.trials - self.statuses.total()
        trials = min(max(share * trials_left, _FEWEST_TRIALS_IN_A_SLICE), trials_left)
        seconds = min(max(share * budget.seconds_left, least), budget.seconds_left)
        return trials if trials == math.inf else int(trials), seconds

    def _share_budget(self, display: TuningProgress) -> None:
        while self._trials:
            group = max(self._trials, key=self._gain)
            trials, seconds = (self._share_of_range if group.is_ranged else self._next_slice)(group)
            if trials < 1 or seconds < _SHORTEST_SLICE:
                return
            if self._search(group, trials, seconds, display):
                return

    def _keep_on_record(self, group: Program, seconds: float) -> BuiltGroup:
        """Makes a group's old schedule its winner, so that ``compile`` picks it too."""
        old, records = self._built[group], self._records.of(group)
        candidate, outcome = old.candidate, Outcome("ok", seconds / self._grouped.counts[group])
        trial = records.find(candidate.trace)
        trial = trial or records.add(candidate.trace, candidate.space, candidate.decisions, outcome)
        records.set_winner(trial, records.best(1)[0].outcome.latency or 0.0)
        return replace(old, candidate=replace(candidate, origin="tuned"))

    def _take_winners(self) -> None:
        """Builds the new winners, and takes each unless the old schedule is faster in its place."""
        if not (changed := list(self._seconds_to_rebuild)):
            return
        new = self._built | self._grouped.build(self._grouped.requests(self._records, changed))
        before, after = self._profile(self._built, new)
        self.seconds = dict(after)
        for group in changed:
            if self._built[group].candidate.space and _NOISE * before[group] < after[group]:
                new[group], self.seconds[group] = (
                    self._keep_on_record(group, before[group]),
                    before[group],
                )
        self._built = new

    def run(self) -> Kernel:
        """Returns the checked kernel. Ctrl-C ends the search, and leaves the best so far."""
        with self._job.progress_display() as display:
            self._build_known(display)
            try:
                self._share_budget(display)
            except KeyboardInterrupt:
                if not self.statuses:
                    raise
        self._take_winners()
        return self._grouped.as_kernel(*self._grouped.link(self._built))
