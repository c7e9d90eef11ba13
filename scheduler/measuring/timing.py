"""Timing calls: one quickly, or several side by side."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

Timer = Callable[[int], float]
"""Makes some calls, and gives the seconds that one took."""

_SHORTEST_SAMPLE = 1e-4
"""Quicker calls are timed in groups, so that the clock's own cost does not count."""
_HOPELESS, _FAR_BEHIND, _PROMISING, _USUAL_DRIFT = 1.6, 1.2, 1.03, 1.1
_SECONDS_FOR_A_TRIAL = 0.03
_SECONDS_FOR_A_TURN = 0.005
_SECONDS_FOR_A_PACED_TURN = 0.002
_MOST_ROUNDS, _ROUNDS_OF_SLOW_CALLS = 40, 3
_IDLE_INTERVAL = 0.01


def format_seconds(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.4g} {unit}"


def fastest_call(timer: Timer, seconds: float, samples: int, hopeless: float = math.inf) -> float:
    """The best of at least some samples, taken for at least some seconds, unless it is hopeless."""
    deadline = time.perf_counter() + seconds
    best, taken = timer(1), 1
    calls = math.ceil(_SHORTEST_SAMPLE / max(best, 1e-7))
    while (taken < samples and best < 1) or time.perf_counter() < deadline:
        best, taken = min(best, timer(calls)), taken + 1
        if best > hopeless:
            break
    return best


def trial_latency(timer: Timer, best_so_far: float = math.inf) -> float:
    return fastest_call(timer, _SECONDS_FOR_A_TRIAL, 4, _HOPELESS * best_so_far)


class ReferenceKernel:
    """One fixed kernel, in turns with which the others are timed.

    On a shared machine, speed drifts by tens of percent within seconds. The ratio does not.
    """

    def __init__(self, timer: Timer, latency: float) -> None:
        self._timer, self._latency = timer, latency
        self._fastest = fastest_call(timer, _SECONDS_FOR_A_TURN, 2)

    def latency_of(self, timer: Timer, best_so_far: float) -> float:
        start, latencies, fastest = time.perf_counter(), [], math.inf
        while True:
            own, paced = (
                fastest_call(t, _SECONDS_FOR_A_PACED_TURN, 1) for t in (timer, self._timer)
            )
            fastest, self._fastest = min(fastest, own), min(self._fastest, paced)
            latencies.append(self._latency * own / paced)
            behind = statistics.median_low(latencies) / best_so_far
            effort = 0 if behind > _HOPELESS else 1 if behind > _PROMISING else 2.5
            spent = time.perf_counter() - start
            if len(latencies) >= max(2, 2 * effort) and spent > _SECONDS_FOR_A_TRIAL * effort:
                break
        # A neighbour may slow the pacer alone. Such a lead would put every earlier trial out of the
        # race, so one that the clock does not bear out is a tie, and is timed again later.
        borne_out = self._latency * fastest / self._fastest / _USUAL_DRIFT
        # If it is far from that, a core may be taken, and a serial kernel must not win by a tie.
        tie = best_so_far * (_PROMISING if borne_out > _FAR_BEHIND * best_so_far else 1)
        return max(statistics.median_low(latencies), min(borne_out, tie))


def side_by_side(timers: Sequence[Timer], seconds: float) -> list[float]:
    """Each one's median over rounds in which they take turns, with each round's drift taken out."""
    deadline = time.perf_counter() + seconds
    rounds: list[list[float]] = []
    while not rounds or (time.perf_counter() < deadline and len(rounds) < _MOST_ROUNDS):
        rounds.append([fastest_call(timer, _SECONDS_FOR_A_TURN, 2) for timer in timers])
    paces = list(map(statistics.geometric_mean, rounds))
    shares = [[turn / pace for turn in turns] for turns, pace in zip(rounds, paces, strict=True)]
    return [statistics.median(own) * statistics.median(paces) for own in zip(*shares, strict=True)]


def wait_until_idle() -> None:
    """Wait for this process's thread pools to stop spinning, for a few seconds at most."""
    for _ in range(300):
        used = time.process_time()
        time.sleep(_IDLE_INTERVAL)
        if time.process_time() - used < _IDLE_INTERVAL / 10:
            return


def _mean_of(call: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def turns(calls: Sequence[Callable[[], Any]], rounds: int, turn: float) -> list[list[float]]:
    """The fastest call of each turn, for rivals with thread pools of their own."""
    found: list[list[float]] = [[] for _ in calls]
    for done in range(1, rounds + 1):
        for times, call in zip(found, calls, strict=True):
            wait_until_idle()
            times.append(fastest_call(partial(_mean_of, call), turn, 3))
        if done >= _ROUNDS_OF_SLOW_CALLS and found[0][0] > 1:
            break
    return found


def contest(calls: Sequence[Callable[[], Any]], rounds: int = 5, turn: float = 0.05) -> list[float]:
    return list(map(statistics.median, turns(calls, rounds, turn)))
