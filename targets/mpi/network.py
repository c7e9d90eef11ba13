"""The links of a group of ranks: those within a host, and those between hosts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from .runtime.links import Link
from .runtime.rank_group import RankGroup


@dataclass(frozen=True)
class Network:
    """Each figure is the worst of any rank. A kind of link that the ranks lack is None."""

    within_hosts: Link | None
    between_hosts: Link | None
    copy_bandwidth: float

    def __str__(self) -> str:
        """This is part of the machine in tuning records, so noise must not change it."""
        assert self.between_hosts is not None
        gigabits = 10.0 ** round(math.log10(8e-9 * self.between_hosts.bandwidth))
        return f"links of about {gigabits:g} Gbit/s a rank"


def _measure_rings(group: RankGroup, rings: Sequence[Sequence[int]]) -> Link | None:
    """Has each rank exchange with those that are half its ring away, all at once."""
    peers = {
        rank: (ring[(n + len(ring) // 2) % len(ring)], ring[n - len(ring) // 2])
        for ring in rings
        for n, rank in enumerate(ring)
    }
    if not (active := [rank for rank, (to, _) in peers.items() if to != rank]):
        return None
    replies = group.call_all("measure_link", [peers[rank] for rank in range(group.count)])
    found = [replies[rank] for rank in active]
    return Link(
        max(link.latency for link in found),
        min(link.bandwidth for link in found),
        min(link.overlap for link in found),
    )


def measure_network(group: RankGroup) -> Network:
    """Only the process that directs the ranks may call this."""
    hosts = [[r for r, own in enumerate(group.hosts) if own == host] for host in set(group.hosts)]
    everyone = [[rank for host in hosts for rank in host]] if len(hosts) > 1 else []
    copying = min(group.call_all("measure_copying", [()] * group.count))
    return Network(_measure_rings(group, hosts), _measure_rings(group, everyone), copying)


@cache
def network_of(group: RankGroup) -> Network | None:
    """Measures a group's links once, if it spans hosts. All launched ranks must make this call."""
    if len(set(group.hosts)) == 1:
        return None
    return group.run_on_lead(partial(measure_network, group), "network")
