"""A sweep's progress on standard error: a bar in a terminal, and plain lines in a file or pipe."""

import math
import sys
import time

from tqdm import tqdm

from ..reports.tables import printable

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left{postfix}"
_LINE_FORMAT = "{desc}: {percentage:.0f}%, {elapsed} so far, {remaining} left{postfix}"
_SECONDS_BETWEEN_LINES = 30


class SweepProgress:
    """Shows each finished point, and the time left. Work is counted in expected seconds."""

    def __init__(self, name: str, finished: int, points: int, work: float, is_shown: bool) -> None:
        self._name, self._finished, self._points = printable(name), finished, points
        self._is_shown = is_shown and sys.stderr is not None
        self._work, self._done, self._end_of_point = work, 0.0, 0.0
        self._start, self._last_line = time.monotonic(), -math.inf
        self._bar = None
        if finished:
            self._write(
                f"{finished} of {points} points are on record. --fresh measures them again."
            )
        if self._is_shown and work and sys.stderr.isatty():
            self._bar = tqdm(total=work, desc=self._name, bar_format=_BAR_FORMAT, smoothing=0)

    def start_point(self, work: float) -> None:
        self._end_of_point = min(self._done + work, self._work)
        self._advance_to(self._done)

    def add_second(self) -> None:
        """Counts a second of the current point, unless that already takes longer than expected."""
        self._advance_to(max(self._done, min(self._done + 1, self._end_of_point - 1)))

    def finish_point(self, summary: str) -> None:
        self._write(summary)
        self._advance_to(self._end_of_point)
        self._finished += 1

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _write(self, line: str) -> None:
        if self._is_shown:
            tqdm.write(line, file=sys.stderr)

    def _advance_to(self, done: float) -> None:
        self._done, now = done, time.monotonic()
        place = f"point {self._finished + 1} of {self._points}"
        if self._bar is not None:
            self._bar.n = done
            self._bar.set_postfix_str(place)
        elif done and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line, elapsed = now, now - self._start
            line = tqdm.format_meter(
                done, self._work, elapsed, prefix=self._name, bar_format=_LINE_FORMAT, postfix=place
            )
            self._write(line)
