"""The ranks as one process sees them when it gives the orders."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class RankGroup(ABC):
    def __init__(self, count: int) -> None:
        self.count = count
        self.kept: set[str] = set()
        """The keys of the kernels and shards that the ranks have now."""
        self._dropped: list[str] = []

    @property
    @abstractmethod
    def cores_each(self) -> int:
        """A rank's share of its host's cores."""

    @property
    @abstractmethod
    def placement(self) -> str:
        """How the ranks lie on hosts and cores."""

    @abstractmethod
    def _order(self, orders: list[Any], seconds: float) -> list[Any]:
        """Each rank's answer to its order."""

    def each(self, method: str, arguments: Sequence[Any], seconds: float = math.inf) -> list[Any]:
        """Call a method of every rank's ``Host``, each with its own arguments."""
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        return self._order([(dropped, method, own) for own in arguments], seconds)

    def drop(self, key: str) -> None:
        """It goes with the next order, so that this is safe in a finalizer."""
        if key in self.kept:
            self.kept.discard(key)
            self._dropped.append(key)

    @property
    def rank(self) -> int:
        return 0

    def together(self, work: Callable[[], _Result], subject: str) -> _Result:
        return work()

    def close(self) -> None:  # noqa: B027
        """Stop any ranks that it started. They start again when they are next needed."""
