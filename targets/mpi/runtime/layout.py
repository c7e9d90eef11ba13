"""Describes where the shards of an argument are. Importing this module does not import TVM."""

from dataclasses import dataclass, field
from numbers import Integral

from tilewright.programs.errors import TargetError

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

    def slices(self, rank: int | None = None) -> tuple[slice, ...]:
        """Returns the index of a rank's shard in the whole array."""
        rank = load_mpi().COMM_WORLD.rank if rank is None and is_launched() else rank
        count = len(self.regions.low)
        if not isinstance(rank, Integral) or not 0 <= int(rank) < count:
            raise TargetError(f"a layout needs a rank from 0 to {count - 1}, not {rank!r}.")
        return tuple(slice(*span) for span in self.regions[int(rank)][: len(self.shape)])

    def local_shape(self, rank: int | None = None) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.slices(rank))
