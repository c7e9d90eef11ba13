"""Describes where the shards of an argument are. Importing this module does not import TVM."""

import hashlib
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np

from tilewright.programs.errors import TargetError
from tilewright.programs.regions import Region

from ..planning.regions import Regions
from .transport import is_launched, load_mpi


@dataclass(frozen=True)
class Layout:
    """How one argument is sharded. Under a launcher, ``rank`` defaults to the calling rank."""

    shape: tuple[int, ...]
    dtype: str
    grid_axes: tuple[tuple[int | tuple[int, int, int], ...], ...]
    """For each dimension, the grid axes along which it is cut, as ``np.array_split`` does."""
    encoding: object
    regions: Regions = field(repr=False, compare=False)

    @property
    def rank_count(self) -> int:
        return len(self.regions.low)

    def region(self, rank: int) -> Region:
        return self.regions[rank][: len(self.shape)]

    def slices(self, rank: int | None = None) -> tuple[slice, ...]:
        """Returns the index of a rank's shard in the whole array."""
        rank = load_mpi().COMM_WORLD.rank if rank is None and is_launched() else rank
        if not isinstance(rank, Integral) or not 0 <= int(rank) < self.rank_count:
            last = self.rank_count - 1
            raise TargetError(f"a layout needs a rank from 0 to {last}, not {rank!r}.")
        return tuple(slice(*span) for span in self.region(int(rank)))

    def local_shape(self, rank: int | None = None) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.slices(rank))

    def holders(self, rank: int) -> list[int]:
        """Returns the ranks that hold the same region as this one. Any other is disjoint."""
        low, high = self.regions.low, self.regions.high
        return np.flatnonzero(((low == low[rank]) & (high == high[rank])).all(axis=1)).tolist()

    @property
    def digest(self) -> str:
        """Equal for layouts that give each rank the same elements of the same kind of array."""
        ends = np.array([self.regions.low, self.regions.high], np.int64)
        return hashlib.sha256(f"{self.dtype}{self.shape}".encode() + ends.tobytes()).hexdigest()
