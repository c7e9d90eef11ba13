"""Timing kernels: one quickly, or several side by side."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

from ..targets.base import Target
from ..targets.kernel import Kernel

_SHORTEST_SAMPLE = 1e-4
"""Quicker calls are timed in groups, so that the clock's own cost does not count."""
_HOPELESS = 1.6
_SECONDS_FOR_A_TRIAL = 0.03
_SECONDS_FOR_A_TURN = 0.01


def fastest_call(
    target: Target,
    kernel: Kernel,
    values: Sequence[Any],
    seconds: float,
    samples: int,
    give_up_above: float = math.inf,
) -> float:
    """The best of at least some samples, taken for at least some seconds."""
    deadline = time.perf_counter() + seconds
    best = target.time(kernel, values, 1)
    calls = math.ceil(_SHORTEST_SAMPLE / max(best, 1e-7))
    for taken in range(1, 10_000):
        # One slow sample can be a cold cache; a very slow one, or two, cannot.
        if best > give_up_above * (3 if taken == 1 and calls == 1 else 1) and (
            taken > 1 or calls == 1
        ):
            break
        if (taken >= samples or best > 1) and time.perf_counter() >= deadline:
            break
        best = min(best, target.time(kernel, values, calls))
    return best


def trial_latency(
    target: Target, kernel: Kernel, values: Sequence[Any], best_so_far: float
) -> float:
    return fastest_call(target, kernel, values, _SECONDS_FOR_A_TRIAL, 4, _HOPELESS * best_so_far)


def side_by_side(
    target: Target, kernels: Sequence[Kernel], values: Sequence[Any], seconds: float
) -> list[float]:
    """Each kernel's median over rounds in which they take turns, so that drift hits all alike."""
    deadline = time.perf_counter() + seconds
    rounds: list[list[float]] = []
    while not rounds or (time.perf_counter() < deadline and len(rounds) < 40):
        rounds.append([fastest_call(target, k, values, _SECONDS_FOR_A_TURN, 3) for k in kernels])
    return [statistics.median(turns) for turns in zip(*rounds, strict=True)]
