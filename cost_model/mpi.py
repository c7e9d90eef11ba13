"""Estimates the time of a rank's script from network and compute rates, and describes plans."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewright.programs.regions import shape_of
from tilewright.targets.mpi.network import Network
from tilewright.targets.mpi.runtime.links import Link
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
    hosts: tuple[int, ...] = ()
    """The host of each rank, if there are several."""
    between_hosts: Link | None = None
    """The link to the ranks of other hosts. The figures above then hold within a host."""

    def link(self, rank: int, peer: int) -> Link:
        if self.between_hosts and self.hosts[rank] != self.hosts[peer]:
            return self.between_hosts
        return self._within_hosts

    @cached_property
    def _within_hosts(self) -> Link:
        return Link(self.latency, self.bandwidth, self.overlap)

    @property
    def on_slowest_link(self) -> "Rates":
        """The rates if all transfers went between hosts."""
        far = self.between_hosts or self._within_hosts
        return Rates(far.latency, far.bandwidth, self.copy_bandwidth, far.overlap, self.flops)

    def measured(self, network: Network, hosts: tuple[int, ...]) -> "Rates":
        """Returns these rates with the figures of a real network."""
        near, copying = network.within_hosts or self._within_hosts, network.copy_bandwidth
        figures = near.latency, near.bandwidth, copying, near.overlap, self.flops
        return Rates(*figures, hosts, network.between_hosts)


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


def _seconds_by_link(transfer: Transfer, rates: Rates, rank: int) -> dict[Link, float]:
    """Assumes that a rank sends and receives at once, but one message at a time each way."""
    found: dict[Link, float] = {}
    for side in (transfer.sends, transfer.receives):
        seconds = defaultdict[Link, float](float)
        for view, peer in side:
            link = rates.link(rank, peer)
            seconds[link] += link.latency + view.nbytes / link.bandwidth
        found |= {link: max(own, found.get(link, 0)) for link, own in seconds.items()}
    return found


def estimate_time(script: RankScript, rates: Rates, rank: int = 0) -> TimeEstimate:
    """Follows a rank's script on a clock, with peers that keep the same pace.

    Each link carries its transfers in turn, while the rank computes or waits. The share of a
    transfer that cannot overlap also takes the rank's own time.
    """
    compute = waiting = 0.0
    copying = len(script.operations) * _SECONDS_PER_OPERATION
    busy_until, pending = defaultdict[Link, float](float), dict[Transfer, tuple[float, float]]()
    for op in script.operations:
        match op:
            case RunKernel():
                compute += _kernel_seconds(op, rates)
            case Copy():
                copying += op.target.nbytes / rates.copy_bandwidth * (1.5 if op.combine else 1)
            case Fill():
                copying += op.target.nbytes / rates.copy_bandwidth / 2
            case Transfer():
                now, seconds = compute + waiting, _seconds_by_link(op, rates, rank)
                for link, own in seconds.items():
                    busy_until[link] = max(busy_until[link], now) + own
                in_foreground = sum((1 - link.overlap) * own for link, own in seconds.items())
                pending[op] = max(map(busy_until.__getitem__, seconds)), in_foreground
            case Wait():
                end, in_foreground = pending.pop(op.transfer)
                waiting += max(end - (compute + waiting), in_foreground)
    return TimeEstimate(compute, waiting, copying)


def describe(scripts: Mapping[int, RankScript], rates: Rates) -> dict[str, float]:
    """Returns the features of the slowest script: its times, traffic and largest kernel's shape."""
    costs = [(estimate_time(script, rates, rank), script) for rank, script in scripts.items()]
    cost, script = max(costs, key=lambda pair: pair[0].seconds)
    runs = script.kernel_runs
    largest = max(runs, key=lambda run: run.flop_count, default=RunKernel(0, (), (), 0, 0))
    sizes = [shape_of(view.region) for view in largest.views] or [(1,)]
    touched = total_bytes(largest.views)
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
