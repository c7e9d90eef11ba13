"""The ranking of a run's candidates, and the choice of which one to time again."""

import math
import statistics
from dataclasses import dataclass, field

from tilewright.programs.dtypes import Array
from tilewright.programs.ir import Func

from ..records.trials import Trial

_MAX_CONTENDERS = 4
_MARGIN = 1.15
"""Of the first few candidates, those within this factor of the best are contenders."""
_MIN_TIMINGS_TO_WIN = 3
_MAX_TIMINGS = 7
_MAX_LOST_TIMINGS = 2


@dataclass
class LeaderboardEntry:
    """A trial with all its timings in this run. One that failed has none."""

    trial: Trial
    vector: Array | None
    """None for a recorded trial that this run's search space cannot express."""
    func: Func | None = None
    """The scheduled function. For a recorded trial, it is built only when it is needed."""
    timings: list[float] = field(default_factory=list)
    lost_timings: int = 0
    """How often its worker died or stalled while it was timed again."""

    @property
    def latency(self) -> float:
        return statistics.median_high(self.timings or [math.inf])


class Leaderboard(dict[int, LeaderboardEntry]):
    """The entries of a run, by trial id.

    The fastest of many noisy timings is usually just the luckiest. So the leaders are timed
    repeatedly, at different moments of the run, and are ranked by their median.
    """

    def enter(
        self, trial: Trial, vector: Array | None, func: Func | None = None
    ) -> LeaderboardEntry:
        """Adds a trial unless it is there already, and returns its entry."""
        timings = [] if trial.outcome.latency is None else [trial.outcome.latency]
        return self.setdefault(trial.id, LeaderboardEntry(trial, vector, func, timings))

    def ranked(self) -> list[LeaderboardEntry]:
        """Returns the successful entries, fastest first."""
        return sorted((e for e in self.values() if e.timings), key=lambda entry: entry.latency)

    @property
    def best(self) -> float:
        return min((entry.latency for entry in self.values()), default=math.inf)

    def next_to_retime(self) -> LeaderboardEntry | None:
        """Returns the contender that most needs another timing, or None if the winner is clear."""
        close = [e for e in self.ranked()[:_MAX_CONTENDERS] if e.latency <= _MARGIN * self.best]
        if len(close) < 2:
            return None
        if not (close := [entry for entry in close if entry.lost_timings < _MAX_LOST_TIMINGS]):
            return None
        if len(close[0].timings) < _MIN_TIMINGS_TO_WIN:
            return close[0]
        entry = min(close, key=lambda entry: len(entry.timings))
        return entry if len(entry.timings) < _MAX_TIMINGS else None

    def final_order(self) -> list[LeaderboardEntry]:
        """Returns the entries best first, preferring contenders that were timed often enough.

        One with few timings may only have been lucky.
        """
        limit = _MARGIN * self.best
        return sorted(
            self.ranked(), key=lambda e: len(e.timings) < _MIN_TIMINGS_TO_WIN or e.latency > limit
        )
