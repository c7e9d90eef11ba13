"""Timing calls on a noisy machine: one on its own, or several in turns.

A sample is one timed group of calls. A turn is a few milliseconds of samples of one kernel, and
counts as its fastest sample. A round is one turn of each kernel.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

Timer = Callable[[int], float]
"""Makes the given number of calls, and returns the mean seconds that one took."""

_SHORTEST_SAMPLE = 1e-4
"""Calls quicker than this many seconds are timed in groups, to hide the cost of the clock."""
_HOPELESS, _FAR_BEHIND, _PROMISING, _USUAL_DRIFT = 1.6, 1.2, 1.05, 1.1
"""Three thresholds on a candidate's latency, as multiples of the best so far, and the factor by
which a machine's speed commonly varies within a run."""
_SECONDS_FOR_A_TRIAL = 0.01
_SECONDS_FOR_A_TURN = 0.005
_SECONDS_FOR_A_SHORT_TURN = 0.0015
_MAX_ROUNDS, _ROUNDS_OF_SLOW_CALLS = 40, 3
_IDLE_INTERVAL = 0.01


def format_seconds(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.4g} {unit}"


def fastest_call(
    timer: Timer, seconds: float, samples: int, give_up_above: float = math.inf
) -> float:
    """Returns the fastest of at least ``samples`` samples, taken for at least ``seconds``.

    It stops early if the best is still above ``give_up_above`` after two samples. The count of
    samples is waived for a call that takes a second or more.
    """
    deadline = time.perf_counter() + seconds
    best, taken = timer(1), 1
    calls = math.ceil(_SHORTEST_SAMPLE / max(best, 1e-7))
    while (taken < samples and best < 1) or time.perf_counter() < deadline:
        best, taken = min(best, timer(calls)), taken + 1
        if best > give_up_above:
            break
    return best


def _as_sample(first_call: float) -> float:
    """A kernel's first call counts as a sample if it is long enough to hide its cold start."""
    return first_call if first_call > _SECONDS_FOR_A_TURN else math.inf


def trial_latency(timer: Timer, best_so_far: float, first_call: float) -> float:
    """Returns a candidate's latency with no reference kernel. A hopeless one gets little time."""
    first = _as_sample(first_call)
    samples = 4 if first == math.inf else 2
    return min(first, fastest_call(timer, _SECONDS_FOR_A_TRIAL, samples, _HOPELESS * best_so_far))


def _is_settled(latencies: Sequence[float], best_so_far: float, seconds: float) -> bool:
    """Whether a candidate has had enough rounds. The closer to the best, the more it gets."""
    slowdown = statistics.median_low(latencies) / best_so_far
    if slowdown > _PROMISING:
        return slowdown > _FAR_BEHIND or seconds > _SECONDS_FOR_A_TRIAL
    # Two rounds that disagree need a third to decide between them.
    agree = len(latencies) == 2 and max(latencies) <= _PROMISING * min(latencies)
    return seconds > 2 * _SECONDS_FOR_A_TRIAL and (agree or len(latencies) > 2)


class ReferenceKernel:
    """A fixed kernel of known latency, which candidates are timed against.

    On a shared machine, speed drifts by tens of percent within seconds. The ratio between two
    kernels that are timed in turns does not.
    """

    def __init__(self, timer: Timer, latency: float) -> None:
        self._timer, self._latency = timer, latency
        self._fastest = fastest_call(timer, _SECONDS_FOR_A_TURN, 2)

    def latency_of(self, timer: Timer, best_so_far: float, first_call: float = math.inf) -> float:
        """Returns a candidate's latency: its median ratio to this kernel, times this one's.

        ``first_call`` is the time of a call that was made just before.
        """
        start, latencies, fastest = time.perf_counter(), list[float](), math.inf
        earlier = _as_sample(first_call)
        while not latencies or not _is_settled(latencies, best_so_far, time.perf_counter() - start):
            # The first turn may be the only one, so one interrupted call must not decide it.
            samples = 1 if latencies or earlier < math.inf else 2
            own = min(earlier, fastest_call(timer, _SECONDS_FOR_A_SHORT_TURN, samples))
            reference = fastest_call(self._timer, _SECONDS_FOR_A_SHORT_TURN, 1)
            fastest, self._fastest = min(fastest, own), min(self._fastest, reference)
            latencies.append(self._latency * own / reference)
            earlier = math.inf
        # Another process may slow down the reference kernel alone, and the candidate would then
        # seem to beat every earlier trial. So it becomes the best only if its own fastest time is
        # better too, allowing for drift. Otherwise it ties at most, and is timed again later.
        by_own_time = self._latency * fastest / self._fastest / _USUAL_DRIFT
        # When another process takes a core, a parallel reference kernel slows down and serial
        # candidates look too fast. So one whose own time is far behind is put just after the best.
        tie = best_so_far * (_PROMISING if by_own_time > _FAR_BEHIND * best_so_far else 1)
        return max(statistics.median_low(latencies), min(by_own_time, tie))


def side_by_side(
    timers: Sequence[Timer], seconds: float, turn: float = _SECONDS_FOR_A_TURN
) -> list[float]:
    """Times several kernels in turns for about ``seconds``, and returns the latency of each.

    To cancel drift, each turn is divided by the geometric mean of its round. A latency is the
    median of those ratios, times the median of the means.
    """
    deadline = time.perf_counter() + seconds
    rounds: list[list[float]] = []
    while not rounds or (time.perf_counter() < deadline and len(rounds) < _MAX_ROUNDS):
        rounds.append([fastest_call(timer, turn, 2) for timer in timers])
    means = list(map(statistics.geometric_mean, rounds))
    ratios = [[turn / mean for turn in times] for times, mean in zip(rounds, means, strict=True)]
    return [statistics.median(own) * statistics.median(means) for own in zip(*ratios, strict=True)]


def wait_until_idle() -> None:
    """Waits for this process's thread pools to stop spinning, for a few seconds at most."""
    for _ in range(300):
        used = time.process_time()
        time.sleep(_IDLE_INTERVAL)
        if time.process_time() - used < _IDLE_INTERVAL / 10:
            return


def _mean_seconds(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def time_turns(
    calls: Sequence[Callable[[], object]], rounds: int, turn: float
) -> list[list[float]]:
    """Times several calls in turns of ``turn`` seconds, and returns the turns of each.

    The calls may be libraries with thread pools of their own, so each turn waits until the threads
    of the one before are idle. If the first call takes over a second, there are fewer rounds.
    """
    all_times: list[list[float]] = [[] for _ in calls]
    for done in range(1, rounds + 1):
        for times, call in zip(all_times, calls, strict=True):
            wait_until_idle()
            times.append(fastest_call(partial(_mean_seconds, call), turn, 3))
        if done >= _ROUNDS_OF_SLOW_CALLS and all_times[0][0] > 1:
            break
    return all_times


def median_turns(
    calls: Sequence[Callable[[], object]], rounds: int = 5, turn: float = 0.05
) -> list[float]:
    """Times several calls in turns of ``turn`` seconds, and returns the median turn of each."""
    return list(map(statistics.median, time_turns(calls, rounds, turn)))
