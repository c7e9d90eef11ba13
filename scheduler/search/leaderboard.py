"""The candidates of a run by speed, as their timings add up."""

import math
import statistics
from dataclasses import dataclass, field

from tilewright.cost_model.loop_nest import Array
from tilewright.programs.ir import Func

from ..records.trials import Trial

_CONTENDERS = 4
_MARGIN = 1.15
_ENOUGH_TO_LEAD = 3
_MOST_TIMINGS = 7


@dataclass
class Entry:
    trial: Trial
    vector: Array | None
    """None for a recorded trial of another space."""
    func: Func | None = None
    timings: list[float] = field(default_factory=list)

    @property
    def latency(self) -> float:
        return statistics.median_high(self.timings or [math.inf])


class Leaderboard(dict[int, Entry]):
    """Entries by trial id.

    The fastest of many noisy timings is mostly the luckiest. So the leaders are timed again and
    again, at different moments of the run, and stand at their median.
    """

    def enter(self, trial: Trial, vector: Array | None, func: Func | None = None) -> Entry:
        timings = [] if trial.outcome.latency is None else [trial.outcome.latency]
        return self.setdefault(trial.id, Entry(trial, vector, func, timings))

    def ranked(self) -> list[Entry]:
        return sorted((e for e in self.values() if e.timings), key=lambda entry: entry.latency)

    @property
    def best(self) -> float:
        return min((entry.latency for entry in self.values()), default=math.inf)

    def most_in_doubt(self) -> Entry | None:
        """The contender that most needs another timing, if the lead is open."""
        close = [e for e in self.ranked()[:_CONTENDERS] if e.latency <= _MARGIN * self.best]
        if len(close) < 2:
            return None
        if len(close[0].timings) < _ENOUGH_TO_LEAD:
            return close[0]
        entry = min(close, key=lambda entry: len(entry.timings))
        return entry if len(entry.timings) < _MOST_TIMINGS else None

    def final_order(self) -> list[Entry]:
        """Best first, where a contender with enough timings beats one that may have been lucky."""
        limit = _MARGIN * self.best
        return sorted(
            self.ranked(), key=lambda e: len(e.timings) < _ENOUGH_TO_LEAD or e.latency > limit
        )
