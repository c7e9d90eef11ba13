"""Where the shards of an argument lie. Importing this module does not import TVM."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from tilewright.programs.errors import TargetError

from ..planning.regions import Regions
from .transport import binding, is_launched


@dataclass(frozen=True)
class Layout:
    """One argument's shards. Under a launcher, a method's rank defaults to this one."""

    shape: tuple[int, ...]
    dtype: str
    grid_axes: tuple[tuple[Any, ...], ...]
    """For each dimension, the grid axes along which it is cut, as ``np.array_split`` does."""
    encoding: Any
    boxes: Regions = field(repr=False, compare=False)

    def slices(self, rank: int | None = None) -> tuple[slice, ...]:
        """The index of a rank's shard in the whole array."""
        rank = binding().COMM_WORLD.rank if rank is None and is_launched() else rank
        count = len(self.boxes.low)
        if not isinstance(rank, Integral) or not 0 <= int(rank) < count:
            raise TargetError(f"a layout needs a rank from 0 to {count - 1}, not {rank!r}.")
        return tuple(slice(*span) for span in self.boxes[int(rank)][: len(self.shape)])

    def local_shape(self, rank: int | None = None) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.slices(rank))
