"""Tracks where the current values of each buffer lie, and derives the fetches that bring them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.programs.grid_axes import Axes
from tilewright.programs.regions import Region, shape_of

from .regions import RankGrid, Regions, meet

_MAX_WIDENING = 2.5


@dataclass(eq=False)
class RankArray:
    """An array on every rank, which stores that rank's region of a buffer."""

    name: str
    dtype: str
    regions: Regions
    alias_of: "RankArray | None" = None
    """An array that is to hold the same values. Using its memory saves a copy."""


@dataclass(frozen=True, eq=False)
class LiveValues:
    """The regions of an array that hold current values of its buffer."""

    array: RankArray
    regions: Regions
    axes: Axes
    """Each team along these axes has all the values between its ranks, in disjoint regions."""
    has_gaps: bool = False
    """Whether older values show between the regions, and so could not be dropped."""
    copies: dict[RankArray, Regions] = field(default_factory=dict)
    """The arrays that have already fetched some of these values, and which ones."""


@dataclass(frozen=True, eq=False)
class Fetch:
    """Starts to fill each rank's wanted region of the target from the ranks of its team."""

    source: LiveValues
    target: RankArray
    wanted: Regions
    may_alias: bool = False
    """Whether a rank that already holds its whole region may use it in place, with no copy."""
    combine: str | None = None
    """For partial results of a reduction: the NumPy ufunc that combines them.

    The pieces that reach a target, in one such fetch or in several, are equal or disjoint.
    """


def _parts_outside(region: Region, hole: Region) -> Iterator[Region]:
    """Yields disjoint regions that cover what lies outside a hole which meets the region."""
    inner = list(region)
    for dim, ((start, end), (low, high)) in enumerate(zip(region, hole, strict=True)):
        for span in ((start, low), (high, end)):
            if span[0] < span[1]:
                yield (*inner[:dim], span, *inner[dim + 1 :])
        inner[dim] = max(start, low), min(end, high)


class ValueHistory:
    """For each buffer, its values from oldest to newest. Newer ones override older ones."""

    def __init__(self, grid: RankGrid) -> None:
        self._grid, self._values = grid, dict[str, list[LiveValues]]()

    def __getitem__(self, name: str) -> list[LiveValues]:
        return self._values.get(name, [])

    def is_disjoint(self, name: str) -> bool:
        """Whether no stale value is left, so that fetches may go into an array that is in use."""
        return not any(live.has_gaps for live in self[name][1:])

    def record(self, live: LiveValues) -> None:
        """Adds newly written values, and drops those that they replace."""
        if not live.regions.nonempty.any():
            return
        name, bounds = live.array.name, live.regions.bounds
        volume = live.regions.volumes[self._grid.team_leaders(live.axes) == 0].sum()
        has_gaps, kept = volume != math.prod(shape_of(bounds)), []
        for old in self[name]:
            if has_gaps or not meet(old.regions.bounds, bounds):
                kept.append(old)
                continue
            parts = map(old.regions.intersect, _parts_outside(old.regions.bounds, bounds))
            kept += [
                replace(old, regions=part, copies=dict(old.copies))
                for part in parts
                if part.nonempty.any()
            ]
        self._values[name] = [
            *kept,
            replace(live, has_gaps=bool(has_gaps), copies={live.array: live.regions}),
        ]

    def missing(self, name: str, wanted: Regions) -> float:
        """Returns how many of the wanted elements of a buffer the ranks do not hold themselves."""
        held = [wanted.overlap(live.regions).volumes for live in self[name]]
        return float((wanted.volumes - np.max(held, axis=0, initial=0)).sum())

    def widened_in_place(self, name: str, wanted: Regions) -> Regions:
        """Returns wider regions that all ranks can use with no copy, or else the wanted ones.

        Each offset into the wider rows takes a kernel of its own, so they are at most about twice
        as wide.
        """
        for live in self[name] if len(self[name]) == 1 else ():
            wide = wanted.contiguous_in(live.array.regions)
            is_held = live.regions.contain(wanted) and live.regions.contain(wide)
            if is_held and (wide.volumes <= _MAX_WIDENING * wanted.volumes).all():
                return wide
        return wanted

    def fetches(self, array: RankArray, wanted: Regions, may_alias: bool = True) -> list[Fetch]:
        """Returns the fetches that fill the wanted regions of an array, oldest values first."""
        if not wanted.nonempty.any():
            return []
        sources = [live for live in self[array.name] if meet(live.regions.bounds, wanted.bounds)]
        fetches = list[Fetch]()
        for live in sources:
            part = wanted.intersect(live.regions.bounds)
            if array not in live.copies or not live.copies[array].contain(part):
                live.copies[array] = part
                rounds, source = self._gather_rounds(live, part)
                fetches += [*rounds, Fetch(source, array, part, may_alias and len(sources) == 1)]
        return fetches

    def _gather_rounds(self, live: LiveValues, wanted: Regions) -> tuple[list[Fetch], LiveValues]:
        """Gathers within small teams first, until a rank needs data from few enough peers.

        Returns the fetches of those rounds, and where the values are afterwards.
        """
        grid, axes, rounds = self._grid, list(self._grid.round_factors(live.axes)), []
        for axis in axes[::-1]:
            if wanted.volumes.max() <= grid.max_peers * live.regions.volumes.max():
                break
            gathered = grid.union_along(live.regions, axis)
            if gathered is not None and wanted.contain(gathered):
                axes.remove(axis)
                array = RankArray(live.array.name, live.array.dtype, gathered)
                rounds.append(Fetch(replace(live, axes=(axis,)), array, gathered))
                live = LiveValues(array, gathered, tuple(axes))
        return rounds, live
