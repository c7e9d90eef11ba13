"""One box of cells for each rank, and cutting boxes along the axes of a grid."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.programs.errors import TargetError
from tilewright.programs.grid_axes import Axes, GridAxis

Array: TypeAlias = NDArray[Any]
Box: TypeAlias = tuple[tuple[int, int], ...]
"""The start and the end of each dimension."""


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(max(end - start, 0) for start, end in box)


def stretch(extent: Any, count: Any, place: Any) -> tuple[Any, Any]:
    """The start and size of one of ``count`` stretches, cut as by ``np.array_split``."""
    size, longer = divmod(extent, count)
    return place * size + np.minimum(place, longer), size + (place < longer)


@dataclass(frozen=True, eq=False)
class Regions:
    low: Array
    high: Array
    """Both ``[rank, dimension]``; the end is exclusive."""

    @classmethod
    def whole(cls, shape: Sequence[int], ranks: int) -> "Regions":
        high = np.tile(np.array(shape, np.int64), (ranks, 1))
        return cls(np.zeros_like(high), high)

    def __getitem__(self, rank: int) -> Box:
        return tuple(zip(self.low[rank].tolist(), self.high[rank].tolist(), strict=True))

    @cached_property
    def sizes(self) -> Array:
        return np.asarray(np.maximum(self.high - self.low, 0))

    @cached_property
    def volumes(self) -> Array:
        return np.asarray(self.sizes.prod(axis=1, dtype=np.float64))

    @cached_property
    def exist(self) -> Array:
        return np.asarray(self.volumes > 0)

    def only(self, ranks: Array) -> "Regions":
        return Regions(self.low, np.where(ranks[:, None], self.high, self.low))

    def cut(self, dim: int, count: int, places: Array) -> "Regions":
        low, high = self.low.copy(), self.high.copy()
        start, size = stretch(self.sizes[:, dim], count, places)
        low[:, dim] += start
        high[:, dim] = low[:, dim] + size
        return Regions(low, high)

    def within(self, box: Box) -> "Regions":
        low, high = np.array(box).T
        return Regions(np.maximum(self.low, low), np.minimum(self.high, high))

    def joined(self, other: "Regions") -> "Regions":
        """The least boxes that hold both."""
        mine, theirs = self.exist[:, None], other.exist[:, None]

        def pick(both: Array, own: Array, others: Array) -> Array:
            return np.where(mine & theirs, both, np.where(mine, own, others))

        return Regions(
            pick(np.minimum(self.low, other.low), self.low, other.low),
            pick(np.maximum(self.high, other.high), self.high, other.high),
        )

    def hold(self, other: "Regions") -> bool:
        """Whether each rank's box holds its other one."""
        return bool((self.joined(other).volumes == self.volumes).all())

    @cached_property
    def hull(self) -> Box:
        low, high = self.low[self.exist].min(axis=0), self.high[self.exist].max(axis=0)
        return tuple(zip(low.tolist(), high.tolist(), strict=True))


def joined(boxes: Iterable[Regions]) -> Regions:
    return reduce(Regions.joined, boxes)


class RankGrid:
    """The shape of a grid. Ranks are numbered in row-major order."""

    most_peers = 16
    """Among more ranks than this, gathers and reductions go in rounds, to save messages."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape, self.count = tuple(shape), math.prod(shape)
        self.ranks = np.arange(self.count)
        self._teams: dict[Axes, Array] = {}

    def __str__(self) -> str:
        return "x".join(map(str, self.shape))

    def size(self, axis: GridAxis) -> int:
        if axis.axis >= len(self.shape):
            raise TargetError(f"the schedule uses grid axis {axis}, which the grid {self} lacks.")
        if self.shape[axis.axis] % ((axis.size or 1) * axis.stride):
            raise TargetError(f"the schedule uses {axis}, which is no factor of the grid {self}.")
        return axis.size or self.shape[axis.axis]

    def _stride(self, axis: GridAxis) -> int:
        return math.prod(self.shape[axis.axis + 1 :]) * axis.stride

    def places(self, axis: GridAxis) -> Array:
        return self.ranks // self._stride(axis) % self.size(axis)

    def teams(self, axes: Iterable[GridAxis]) -> Array:
        """For each rank, the first of the ranks that differ from it along these axes alone."""
        if (axes := tuple(axes)) not in self._teams:
            self._teams[axes] = self.ranks - sum(self.places(a) * self._stride(a) for a in axes)
        return self._teams[axes]

    def factor(self, axis: int, size: int, stride: int) -> GridAxis:
        return GridAxis(axis) if size == self.shape[axis] else GridAxis(axis, size, stride)

    def in_rounds(self, axes: Iterable[GridAxis]) -> Axes:
        """The same ranks, along factors that are small enough for one round where that can be."""
        factors = []
        for axis in axes:
            left = self.size(axis)
            while left > 1:
                divisors = [n for n in range(2, left + 1) if left % n == 0]
                size = max((n for n in divisors if n <= self.most_peers), default=divisors[0])
                left //= size
                factors.append(self.factor(axis.axis, size, axis.stride * left))
        return tuple(factors)

    def joined_along(self, boxes: Regions, axis: GridAxis) -> Regions | None:
        """What the ranks along an axis hold between them, if that is a box."""
        teams, size = self.teams([axis]), self.size(axis)
        members = (teams + n * self._stride(axis) for n in range(size))
        whole = joined(Regions(boxes.low[ranks], boxes.high[ranks]) for ranks in members)
        return whole if (np.bincount(teams, boxes.volumes)[teams] == whole.volumes).all() else None

    def besides(self, axes: Sequence[GridAxis]) -> Axes:
        """The rest of the grid."""
        rest = []
        for number, top in enumerate(self.shape):
            for used in sorted((a for a in axes if a.axis == number), key=lambda a: -a.stride):
                above = used.stride * self.size(used)
                rest += [self.factor(number, top // above, above)] * (top > above)
                top = used.stride
            rest += [self.factor(number, top, 1)] * (top > 1)
        return tuple(rest)

    def cut(self, boxes: Regions, dims: Sequence[Axes]) -> Regions:
        """Each dimension is cut along its first grid axis, each piece along the next, and so on."""
        for dim, axes in enumerate(dims):
            for axis in axes:
                boxes = boxes.cut(dim, self.size(axis), self.places(axis))
        return boxes

    def shares(self, shape: Sequence[int], dims: Sequence[Axes]) -> Regions:
        return self.cut(Regions.whole(shape, self.count), dims)
