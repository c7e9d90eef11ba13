"""Rectangular regions of a buffer, one for each rank, and cutting them along the axes of a grid.

The regions of all ranks are kept in NumPy arrays, so that thousands of ranks are planned at once.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from tilewright.programs.dtypes import Array
from tilewright.programs.errors import TargetError
from tilewright.programs.grid_axes import Axes, GridAxis
from tilewright.programs.regions import Region


def meet(first: Region, second: Region) -> bool:
    """Whether two regions have an element in common."""
    return all(a[0] < b[1] and b[0] < a[1] for a, b in zip(first, second, strict=True))


@dataclass(frozen=True, eq=False)
class Regions:
    """One region for each rank. Methods work rank by rank, and a region may be empty."""

    low: Array
    high: Array
    """Both are indexed by ``[rank, dimension]``. ``high`` is exclusive."""

    def __getitem__(self, rank: int) -> Region:
        return tuple(zip(self.low[rank].tolist(), self.high[rank].tolist(), strict=True))

    @cached_property
    def sizes(self) -> Array:
        return np.asarray(np.maximum(self.high - self.low, 0))

    @cached_property
    def volumes(self) -> Array:
        return np.asarray(self.sizes.prod(axis=1, dtype=np.float64))

    @cached_property
    def nonempty(self) -> Array:
        return np.asarray(self.volumes > 0)

    def only_on(self, ranks: Array) -> "Regions":
        """Returns these regions, emptied on the ranks where the mask is false."""
        return Regions(self.low, np.where(ranks[:, None], self.high, self.low))

    def cut(self, dim: int, count: int, index: Array) -> "Regions":
        """Cuts a dimension into ``count`` pieces, and keeps each rank's piece number ``index``.

        The pieces are those of ``np.array_split``: the first ones may be longer by one.
        """
        low, high = self.low.copy(), self.high.copy()
        size, remainder = divmod(self.sizes[:, dim], count)
        low[:, dim] += index * size + np.minimum(index, remainder)
        high[:, dim] = low[:, dim] + size + (index < remainder)
        return Regions(low, high)

    def of_ranks(self, ranks: Array) -> "Regions":
        """Returns regions in which rank ``r`` has the region of rank ``ranks[r]``."""
        return Regions(self.low[ranks], self.high[ranks])

    def intersect(self, region: Region) -> "Regions":
        low, high = np.array(region).T
        return Regions(np.maximum(self.low, low), np.minimum(self.high, high))

    def overlap(self, other: "Regions") -> "Regions":
        """Returns, on each rank, what the two regions have in common."""
        return Regions(np.maximum(self.low, other.low), np.minimum(self.high, other.high))

    def union(self, other: "Regions") -> "Regions":
        """Returns the smallest regions that contain both. An empty region adds nothing."""
        mine, theirs = self.nonempty[:, None], other.nonempty[:, None]
        low, high = np.where(mine, [self.low, self.high], [other.low, other.high])
        low = np.where(theirs, np.minimum(low, other.low), low)
        return Regions(low, np.where(theirs, np.maximum(high, other.high), high))

    def contiguous_in(self, whole: "Regions") -> "Regions":
        """Returns the smallest regions around these that are contiguous in row-major arrays."""
        is_long = self.sizes > 1
        is_inner = np.cumsum(is_long, axis=1) > is_long
        low, high = np.where(is_inner, [whole.low, whole.high], [self.low, self.high])
        return Regions(low, high).only_on(self.nonempty)

    def contain(self, other: "Regions") -> bool:
        """Whether, on every rank, this region contains the other one."""
        is_inside = ((self.low <= other.low) & (other.high <= self.high)).all(axis=1)
        return bool((is_inside | ~other.nonempty).all())

    @cached_property
    def bounds(self) -> Region:
        """The smallest region that contains those of all ranks."""
        low, high = self.low[self.nonempty].min(axis=0), self.high[self.nonempty].max(axis=0)
        return tuple(zip(low.tolist(), high.tolist(), strict=True))


class RankGrid:
    """The shape of a grid of ranks, which are numbered in row-major order.

    A *team* along some axes is a set of ranks whose coordinates differ only along those axes.
    """

    max_peers = 16
    """Gathers and reductions among more ranks than this go in rounds, to send fewer messages."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape, self.count = tuple(shape), math.prod(shape)
        self.ranks = np.arange(self.count)
        self._leaders: dict[Axes, Array] = {}

    def __str__(self) -> str:
        return "x".join(map(str, self.shape))

    def sample(self, count: int) -> "RankGrid":
        """Returns the grid with only some of its ranks, the first and the last among them.

        That suffices to cut regions, but not to form teams.
        """
        grid = RankGrid(self.shape)
        if count < self.count:
            grid.ranks = np.unique(np.linspace(0, self.count - 1, count).astype(np.int64))
        return grid

    def size(self, axis: GridAxis) -> int:
        """Returns the number of ranks along an axis. Raises ``TargetError`` if it does not fit."""
        if axis.axis >= len(self.shape):
            raise TargetError(f"the schedule uses grid axis {axis}, which the grid {self} lacks.")
        if self.shape[axis.axis] % ((axis.size or 1) * axis.stride):
            raise TargetError(f"the schedule uses {axis}, which is no factor of the grid {self}.")
        return axis.size or self.shape[axis.axis]

    def count_along(self, axes: Iterable[GridAxis]) -> int:
        """Returns the number of ranks in a team along these axes."""
        return math.prod(map(self.size, axes))

    def _stride(self, axis: GridAxis) -> int:
        return math.prod(self.shape[axis.axis + 1 :]) * axis.stride

    def coordinates(self, axis: GridAxis) -> Array:
        """Returns each rank's coordinate along an axis."""
        return self.ranks // self._stride(axis) % self.size(axis)

    def team_leaders(self, axes: Iterable[GridAxis]) -> Array:
        """Returns, for each rank, the lowest rank of its team along these axes."""
        if (axes := tuple(axes)) not in self._leaders:
            offsets = sum(self.coordinates(axis) * self._stride(axis) for axis in axes)
            self._leaders[axes] = self.ranks - offsets
        return self._leaders[axes]

    def factor(self, axis: int, size: int, stride: int) -> GridAxis:
        """Returns a factor of a grid axis, written as the whole axis if it covers that."""
        return GridAxis(axis) if size == self.shape[axis] else GridAxis(axis, size, stride)

    def round_factors(self, axes: Iterable[GridAxis]) -> Axes:
        """Factors the axes so that each factor has at most ``max_peers`` ranks, where possible."""
        factors = []
        for axis in axes:
            remaining = self.size(axis)
            while remaining > 1:
                divisors = [n for n in range(2, remaining + 1) if remaining % n == 0]
                size = max((n for n in divisors if n <= self.max_peers), default=divisors[0])
                remaining //= size
                factors.append(self.factor(axis.axis, size, axis.stride * remaining))
        return tuple(factors)

    def sum_along(self, values: Array, axis: GridAxis) -> Array:
        """Returns, for each rank, the sum of the values of its team along an axis."""
        leaders = self.team_leaders([axis])
        return np.asarray(np.bincount(leaders, values)[leaders])

    def union_along(self, regions: Regions, axis: GridAxis) -> Regions | None:
        """Returns what each team along an axis holds together, or None if that has gaps."""
        leaders = self.team_leaders([axis])
        members = (leaders + n * self._stride(axis) for n in range(self.size(axis)))
        whole = reduce(Regions.union, map(regions.of_ranks, members))
        return whole if (self.sum_along(regions.volumes, axis) == whole.volumes).all() else None

    def other_axes(self, axes: Sequence[GridAxis]) -> Axes:
        """Returns the axes, or factors of axes, that make up the rest of the grid."""
        rest = []
        for number, top in enumerate(self.shape):
            for used in sorted((a for a in axes if a.axis == number), key=lambda a: -a.stride):
                above = used.stride * self.size(used)
                rest += [self.factor(number, top // above, above)] * (top > above)
                top = used.stride
            rest += [self.factor(number, top, 1)] * (top > 1)
        return tuple(rest)

    def cut(self, regions: Regions, dims: Sequence[Axes]) -> Regions:
        """Cuts each dimension along its first grid axis, each piece along the next, and so on."""
        for dim, axes in enumerate(dims):
            for axis in axes:
                regions = regions.cut(dim, self.size(axis), self.coordinates(axis))
        return regions

    def partition(self, shape: Sequence[int], dims: Sequence[Axes]) -> Regions:
        """Returns each rank's part of a shape whose dimensions are cut along these grid axes."""
        high = np.tile(np.array(shape, np.int64), (len(self.ranks), 1))
        return self.cut(Regions(np.zeros_like(high), high), dims)
