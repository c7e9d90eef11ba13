"""Where the ranks of a job run: their hosts, and the cores that each can count on."""

from dataclasses import dataclass

from ....cpu.runtime.cores import allowed_cpus, usable_cores
from ..transport import Communicator, load_mpi


@dataclass(frozen=True)
class RankPlacement:
    hosts: tuple[int, ...]
    """The number of each rank's host."""
    cores: float
    """The fewest that any rank has, which is below 1 on an oversubscribed host."""


def survey(comm: Communicator) -> tuple[RankPlacement, list[int]]:
    """Returns the placement, and the ranks that may run on this one's CPUs. All ranks call this."""
    same_host, allowed = comm.Split_type(load_mpi().COMM_TYPE_SHARED), set(allowed_cpus())
    neighbours = same_host.allgather((comm.rank, allowed))
    same_host.Free()
    sharers = [rank for rank, cpus in neighbours if not allowed.isdisjoint(cpus)]
    found = comm.allgather((neighbours[0][0], usable_cores() / len(sharers)))
    first_ranks, cores = zip(*found, strict=True)
    numbers = {first: number for number, first in enumerate(dict.fromkeys(first_ranks))}
    return RankPlacement(tuple(numbers[first] for first in first_ranks), min(cores)), sharers
