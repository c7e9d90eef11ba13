"""A run's progress on standard error: a bar in a terminal, and a line now and then elsewhere."""

import math
import sys
from contextlib import AbstractContextManager

from tqdm import tqdm

from ..measuring.timing import format_seconds
from .budget import Budget

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}|{postfix}"
_MIN_SECONDS_BETWEEN_LINES, _MAX_SECONDS_BETWEEN_LINES = 10, 300


class TuningProgress(AbstractContextManager["TuningProgress"]):
    """Shows how much of a budget is spent, and what it has bought."""

    def __init__(self, name: str, operations: int, budget: Budget, is_shown: bool) -> None:
        self._name, self._operations, self._budget = name, operations, budget
        self._is_shown = is_shown and sys.stderr is not None
        self._bar, self._next_line, self._unwritten = None, 0.0, ""
        if self._is_shown and sys.stderr.isatty():
            self._bar = tqdm(total=1, desc=name, bar_format=_BAR_FORMAT, miniters=0)

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._unwritten:
            print(self._unwritten, file=sys.stderr, flush=True)

    def show_trials(self, trials: int, best: float) -> None:
        speed = "none yet"
        if best < math.inf:
            speed = f"{format_seconds(best)}, {self._operations / best / 1e9:.1f} GFLOP/s"
        self.show(f"{trials} trials, best {speed}", trials)

    def show(self, state: str, trials: int = 0) -> None:
        budget = self._budget
        spent, elapsed = min(max(budget.progress(trials), 1e-9), 1), budget.elapsed
        if trials or budget.seconds < math.inf:
            state += f", {max(min(budget.seconds, elapsed / spent) - elapsed, 0):.0f} s left"
        if self._bar is not None:
            self._bar.set_postfix_str(state, refresh=False)
            self._bar.update(spent - self._bar.n)
        elif self._is_shown:
            self._unwritten = f"{self._name}: {spent:.0%}, {state}"
            if elapsed >= self._next_line:
                # The longer a run has lasted, the fewer lines it needs.
                pause = max(elapsed / 4, _MIN_SECONDS_BETWEEN_LINES)
                self._next_line = elapsed + min(pause, _MAX_SECONDS_BETWEEN_LINES)
                print(self._unwritten, file=sys.stderr, flush=True)
                self._unwritten = ""
