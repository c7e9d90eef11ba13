"""Measures the link between two ranks, while all ranks use theirs as they would in a plan."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .progress import making_progress
from .transport import Communicator, MpiRequest, least_of_all, post, wait

_SMALL_BYTES, _PROBE_BYTES, _LARGE_BYTES = 8, 1 << 18, 4 << 20
_SECONDS_PER_ROUND = 0.04
_ROUNDS = 7
_MICROSECONDS = 1e6


@dataclass(frozen=True)
class Link:
    """The speed of one rank's transfers to some of the others."""

    latency: float
    """The seconds that a message takes, besides the time for its bytes."""
    bandwidth: float
    """Bytes per second, each way."""
    overlap: float
    """The fraction of a transfer that can proceed while the rank computes."""


def seconds_of(comm: Communicator, action: Callable[[], object]) -> float:
    """Times an action that all ranks start together."""
    wait([comm.Ibarrier()])
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _median_seconds(comm: Communicator, action: Callable[[], object]) -> float:
    return statistics.median(seconds_of(comm, action) for _ in range(_ROUNDS))


def copy_bandwidth(comm: Communicator) -> float:
    source, target = np.ones((2, _LARGE_BYTES), np.uint8)
    return _LARGE_BYTES / _median_seconds(comm, lambda: np.copyto(target, source))


def measure_link(comm: Communicator, to: int, origin: int) -> Link:
    """Sends to one rank and receives from another. All ranks must call this."""
    out, back = np.ones((2, _LARGE_BYTES), np.uint8)

    def start(size: int) -> list[MpiRequest]:
        return post(comm, [(out[:size], to)], [(back[:size], origin)])

    def slowest(seconds: float) -> float:
        return -least_of_all(comm, -round(seconds * _MICROSECONDS) - 1) / _MICROSECONDS

    latency = _median_seconds(comm, lambda: wait(start(_SMALL_BYTES)))
    # A slow link gets smaller messages, so that measuring it takes about a second.
    probe = slowest(_median_seconds(comm, lambda: wait(start(_PROBE_BYTES))))
    size = int(np.clip(_PROBE_BYTES * _SECONDS_PER_ROUND / probe, _PROBE_BYTES, _LARGE_BYTES))
    transfer = _median_seconds(comm, lambda: wait(start(size)))
    # The stand-in for a kernel is one call that leaves Python, and lasts as long as the transfer.
    row = np.ones(1 << 10)
    totals = np.empty_like(row)

    def compute(count: int) -> None:
        np.add.reduce(np.broadcast_to(row, (count, len(row))), axis=0, out=totals)

    count = int(1000 * slowest(transfer) / _median_seconds(comm, lambda: compute(1000))) + 1

    def both() -> None:
        with making_progress(requests := start(size)):
            compute(count)
        wait(requests)

    alone = _median_seconds(comm, lambda: compute(count))
    hidden = (alone + transfer - _median_seconds(comm, both)) / transfer
    return Link(latency, size / transfer, float(np.clip(hidden, 0, 1)))
