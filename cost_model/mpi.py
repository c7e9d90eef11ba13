"""Estimates the time of a rank's script from network and compute rates, and describes plans."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.targets.mpi.planning.regions import shape_of
from tilewright.targets.mpi.runtime.operations import (
    Copy,
    Fill,
    RankScript,
    RunKernel,
    Transfer,
    Wait,
    total_bytes,
)

TRENDS = dict.fromkeys(("compute", "waiting", "copying", "bytes", "messages", "operations"), -1)
"""The features of which more is known to be worse."""
_SECONDS_PER_OPERATION = 4e-6
_LANES = 16


@dataclass(frozen=True)
class Rates:
    """The speeds of one rank. The defaults are typical; tuning measures them."""

    latency: float = 5e-6
    """The seconds that a message takes, besides the time for its bytes."""
    bandwidth: float = 5e9
    """Bytes per second between ranks."""
    copy_bandwidth: float = 10e9
    """Bytes per second within a rank."""
    overlap: float = 0.0
    """The fraction of a transfer that can proceed while the rank computes."""
    flops: float = 50e9


@dataclass(frozen=True)
class TimeEstimate:
    """Seconds, by what they are spent on. The field names are also names of features."""

    compute: float
    waiting: float
    copying: float

    @property
    def seconds(self) -> float:
        return self.compute + self.waiting + self.copying


def _kernel_seconds(run: RunKernel, rates: Rates) -> float:
    """Returns the time of a kernel's arithmetic, plus that of one pass over its operands."""
    return run.flop_count / rates.flops + total_bytes(run.views) / rates.copy_bandwidth / 2


def _transfer_seconds(transfer: Transfer, rates: Rates) -> float:
    """Assumes that a rank sends and receives at once, but one message at a time each way."""
    return max(
        len(side) * rates.latency + sum(view.nbytes for view, _ in side) / rates.bandwidth
        for side in (transfer.sends, transfer.receives)
    )


def estimate_time(script: RankScript, rates: Rates) -> TimeEstimate:
    """Adds up a script's operations. A kernel can hide part of the transfers pending during it."""
    compute = waiting = hideable = 0.0
    copying = len(script.operations) * _SECONDS_PER_OPERATION
    for op in script.operations:
        match op:
            case RunKernel():
                hideable = _kernel_seconds(op, rates)
                compute += hideable
            case Copy():
                copying += op.target.nbytes / rates.copy_bandwidth * (1.5 if op.combine else 1)
            case Fill():
                copying += op.target.nbytes / rates.copy_bandwidth / 2
            case Transfer():
                hideable = 0
            case Wait():
                seconds = _transfer_seconds(op.transfer, rates)
                hidden = min(rates.overlap * seconds, hideable)
                waiting, hideable = waiting + seconds - hidden, hideable - hidden
    return TimeEstimate(compute, waiting, copying)


def describe(scripts: Sequence[RankScript], rates: Rates) -> dict[str, float]:
    """Returns the features of the slowest script: its times, traffic and largest kernel's shape."""
    script = max(scripts, key=lambda script: estimate_time(script, rates).seconds)
    runs = script.kernel_runs
    largest = max(runs, key=lambda run: run.flop_count, default=RunKernel(0, (), (), 0, 0))
    sizes = [shape_of(view.region) for view in largest.views] or [(1,)]
    touched, cost = total_bytes(largest.views), estimate_time(script, rates)
    return {
        **vars(cost),
        "bytes": total_bytes(script.received),
        "messages": len(script.received),
        "peak": script.peak_bytes,
        "kernels": len(runs),
        "operations": sum(run.flop_count for run in runs),
        "touched": touched,
        "intensity": largest.flop_count / max(touched, 1),
        "shortest_rows": min(size[-1] for size in sizes),
        "fewest_rows": min(math.prod(size[:-1]) for size in sizes),
        "lanes_used": min(size[-1] / (math.ceil(size[-1] / _LANES) * _LANES) for size in sizes),
    }
