"""The interface through which one process sends requests to all ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from .jobs.placement import RankPlacement

Result = TypeVar("Result")
RankRequest: TypeAlias = tuple[list[str], str, Sequence[object]]
"""The keys that the rank should drop, and the name and arguments of a ``RankServer`` method."""
Reply: TypeAlias = Any
"""Whatever that method returns."""


class RankGroup(ABC):
    """Ranks that each run a ``RankServer``, whether we spawned them or a launcher did."""

    def __init__(self, count: int, rank: int = 0) -> None:
        self.count, self.rank = count, rank
        self.live_keys: set[str] = set()
        """The keys of the kernels and shards that the ranks currently store."""
        self._dropped: list[str] = []

    @property
    @abstractmethod
    def _placement(self) -> RankPlacement: ...

    @property
    def hosts(self) -> tuple[int, ...]:
        """The number of each rank's host. Hosts are numbered in the order of their first ranks."""
        return self._placement.hosts

    @property
    def cores_per_rank(self) -> int:
        return max(1, int(self._placement.cores))

    @property
    def placement(self) -> str:
        """The hosts and cores of the ranks. This text is part of the machine in tuning records."""
        return f"{max(self.hosts) + 1} hosts, {self._placement.cores:.3g} cores a rank"

    @abstractmethod
    def _dispatch(self, requests: list[RankRequest], seconds: float) -> list[Reply]:
        """Sends each rank its request, and returns the replies in the order of the ranks."""

    def call_all(
        self, method: str, arguments: Sequence[Sequence[object]], seconds: float = math.inf
    ) -> list[Reply]:
        """Calls a method of every rank's ``RankServer``, each with its own arguments."""
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        return self._dispatch([(dropped, method, own) for own in arguments], seconds)

    def drop(self, key: str) -> None:
        """Frees a kernel or shards with the next request. A finalizer may safely call this."""
        if key in self.live_keys:
            self.live_keys.discard(key)
            self._dropped.append(key)

    def run_on_lead(self, work: Callable[[], Result], key: str) -> Result:
        """Runs ``work`` in the one process that may send requests, and returns its result.

        Under a launcher, all ranks must pass the same ``key``, which identifies the program.
        """
        return work()

    def close(self) -> None:  # noqa: B027
        """Stops any ranks that this process started. They start again when next needed."""
