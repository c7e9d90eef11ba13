"""The trials and the seconds that a run may spend."""

import math
import time
from numbers import Integral, Real

from tilewright.programs.errors import Error

_DEFAULT_SECONDS = 60
FINAL_FRACTION = 0.06
"""At most this fraction of the time is kept for timing the leaders again at the end."""
_OVERRUN_FRACTION = 0.05
"""How far past its seconds a run plans to end, and how much longer a measurement may delay it."""
_SHORTEST_FIRM_BUDGET = 5.0
"""A shorter one may stretch to this, to finish a first trial or the groups' first schedules."""


class Budget:
    """The trials and seconds that a run may spend, counted from when this is made.

    A limit that was not given is infinite, but with neither the run gets 60 seconds.
    """

    def __init__(self, trials: int | None, seconds: float | None) -> None:
        if trials is not None and not (isinstance(trials, Integral) and trials > 0):
            raise Error(f"trials must be a positive integer, not {trials!r}.")
        if seconds is not None and not (isinstance(seconds, Real) and 0 < seconds < math.inf):
            raise Error(f"seconds must be a positive number, not {seconds!r}.")
        self.trials: float = trials or math.inf
        self.seconds: float = seconds or (math.inf if trials else _DEFAULT_SECONDS)
        self._start = time.monotonic()
        self.closing_seconds = 0.0
        """An estimate of the work that follows the search: proving and checking the winner."""
        self.retiming_seconds = math.inf
        """An estimate of timing the leaders again at the end, once there is one."""
        self._is_part = False
        self.closes_itself = False
        """Whether a part's seconds must cover its closing work too."""

    def part(self, trials: float, seconds: float) -> "Budget":
        """Returns a budget that starts now, for a search whose caller does the closing work."""
        part = Budget(None, None)
        part.trials, part.seconds, part._is_part = trials, seconds, True
        return part

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def _search_seconds(self) -> float:
        if self._is_part and not self.closes_itself:
            return self.seconds
        return min(self.seconds, (1 + _OVERRUN_FRACTION) * self.seconds - self.closing_seconds)

    @property
    def deadline(self) -> float:
        """When the search should end, on the monotonic clock."""
        return self._start + self._search_seconds

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def last_moment(self, has_trials: bool) -> float:
        """Returns when a measurement that is still running must be abandoned."""
        moment = self.deadline + _OVERRUN_FRACTION * self.seconds
        if has_trials or self._is_part:
            return moment
        return moment + self.leeway

    @property
    def leeway(self) -> float:
        return max(_SHORTEST_FIRM_BUDGET - self.seconds, 0)

    def progress(self, trials: int) -> float:
        """Returns the fraction that is spent. At 1, some time is left for the last timings."""
        seconds = self._search_seconds
        if seconds < math.inf:
            seconds = max(seconds - min(FINAL_FRACTION * seconds, self.retiming_seconds), 1e-9)
        return max(trials / self.trials, self.elapsed / seconds)
