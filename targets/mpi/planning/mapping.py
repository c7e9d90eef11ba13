"""Decides which grid axes cut each loop and each argument.

A schedule may distribute only some loops and pin only some layouts. The rest is propagated from
those through the buffers that the nests share, so that little data has to move.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np

from tilewright.programs.analysis.footprints import (
    ORDERED_LOOP,
    REDUCTION_LOOP,
    BufferFootprint,
    Footprint,
)
from tilewright.programs.grid_axes import Axes, GridAxis, reused_axis
from tilewright.programs.signature import Argument

from .regions import RankGrid, Regions

Sharding: TypeAlias = tuple[Axes, ...]
"""The grid axes that cut each outer loop of a nest, or each dimension of a buffer."""
_MAX_REPLICATED_BYTES = 64 << 10
"""Only an input of at most this size may be copied to every rank."""
_MIN_UNEVEN_PIECE = 8
"""A dimension that the ranks do not divide is cut evenly enough if its pieces are this long."""


@dataclass(frozen=True)
class NestMapping:
    """How one loop nest runs on the grid."""

    sharding: Sharding
    streamed_loop: int | None = None
    """The level of the loop that runs in panels, if there is one."""
    panels: int = 1
    lookahead: int = 0
    """How many other panels' transfers may be pending while one panel is computed."""

    def axes(self, nest: Footprint, role: str | None = None) -> Axes:
        """Returns the grid axes that cut the nest's loops, or only its loops of one role."""
        pairs = zip(self.sharding, nest.roles, strict=True)
        return tuple(axis for axes, own in pairs if role in (None, own) for axis in axes)


def accessed(use: BufferFootprint, ranges: Regions, only_writes: bool = False) -> Regions:
    """Returns the region of a buffer that each rank may access in its range of a nest's loops."""
    first, last, regions = ranges.low, ranges.high - 1, []
    for access in use.writes if only_writes else use.accesses:
        rising, falling = np.maximum(access.strides, 0).T, np.minimum(access.strides, 0).T
        low = access.low + first @ rising + last @ falling
        high = access.high + last @ rising + first @ falling + 1
        # A guarded access may lie wholly outside the buffer, but its array must not be empty.
        min_size = np.minimum(shape := np.array(use.shape), int(not only_writes))
        low = np.minimum(np.maximum(low, 0), shape - min_size)
        regions.append(Regions(low, np.minimum(np.maximum(high, min_size), shape)))
    return reduce(Regions.union, regions).only_on(ranges.nonempty)


def indexing_loops(nest: Footprint, use: BufferFootprint) -> Iterator[tuple[int, int]]:
    """Yields ``(dimension, loop level)`` for the loop that moves furthest along each dimension.

    Only a loop that has the same positive stride in every access to the buffer counts.
    """
    strides = np.array([access.strides for access in use.accesses])
    common = np.where((strides == strides[0]).all(axis=0), strides[0], 0)
    for dim, span in enumerate(common * (np.array(nest.extents) - 1) if nest.extents else ()):
        if span.max() > 0:
            yield dim, int(span.argmax())


def buffer_sharding(nest: Footprint, sharding: Sharding, use: BufferFootprint) -> Sharding:
    """Returns the layout in which each dimension is cut like the loop that indexes it."""
    dims: list[Axes] = [()] * len(use.shape)
    for dim, level in indexing_loops(nest, use):
        dims[dim] = () if reused_axis([*dims, sharding[level]]) else sharding[level]
    return tuple(dims)


def infer_nest_sharding(nest: Footprint, known: Mapping[str, Sharding]) -> Sharding:
    """Cuts a nest's loops like the dimensions that they index in buffers of known layout.

    Where buffers disagree, a written buffer wins, then a spatial loop, then the larger buffer.
    """
    proposals = [
        (
            not use.writes,
            nest.roles[level] == REDUCTION_LOOP,
            -math.prod(use.shape),
            level,
            use.name,
            dim,
        )
        for use in nest.uses.values()
        if use.name in known
        for dim, level in indexing_loops(nest, use)
        if nest.roles[level] != ORDERED_LOOP
    ]
    sharding: list[Axes] = [()] * len(nest.extents)
    for *_, level, name, dim in sorted(proposals):
        if not sharding[level] and not reused_axis([*sharding, known[name][dim]]):
            sharding[level] = known[name][dim]
    return tuple(sharding)


def propagate(
    nests: Sequence[Footprint], given: Mapping[int, Sharding], pinned: Mapping[str, Sharding]
) -> list[Sharding]:
    """Returns the sharding of every nest, inferred from the given nests and the pinned buffers.

    It sweeps forwards and backwards until nothing changes. A nest that it never reaches is not cut.
    """
    sharding, known = dict(given), dict(pinned)

    def update_buffers(n: int) -> None:
        for use in nests[n].uses.values():
            dims = buffer_sharding(nests[n], sharding[n], use)
            if use.name not in pinned and any(dims) and (use.writes or use.name not in known):
                known[use.name] = dims

    for n in given:
        update_buffers(n)
    count = -1
    while count < (count := len(sharding)):
        for n in (*range(len(nests)), *reversed(range(len(nests)))):
            if n not in sharding and any(found := infer_nest_sharding(nests[n], known)):
                sharding[n] = found
                update_buffers(n)
    return [sharding.get(n, ((),) * len(nest.extents)) for n, nest in enumerate(nests)]


def place_axes(sizes: Sequence[int], axes: Axes, grid: RankGrid, prefer: Sequence[int]) -> Sharding:
    """Assigns each grid axis to a dimension of the given sizes.

    An axis takes the first dimension that it cuts evenly enough, trying those in ``prefer`` first.
    If there is none, it takes the longest.
    """
    remaining, sharding = list(sizes), [Axes()] * len(sizes)
    for axis in axes:
        count = grid.size(axis)
        fitting = (
            dim
            for dim in (*prefer, *range(len(remaining)))
            if remaining[dim] % count == 0 or remaining[dim] >= _MIN_UNEVEN_PIECE * count
        )
        dim = next(fitting, int(np.argmax(remaining)))
        sharding[dim], remaining[dim] = (*sharding[dim], axis), -(-remaining[dim] // count)
    return tuple(sharding)


def scattered(regions: Regions, axis: GridAxis, layout: Sharding, grid: RankGrid) -> Regions:
    """Returns the pieces that a reduce-scatter along one axis leaves of each team's region.

    They follow the buffer's layout, if it has one, so that they need not move again.
    """
    prefer = [dim for dim, own in enumerate(layout) if any(map(axis.overlaps, own))]
    return grid.cut(regions, place_axes(regions.sizes[0].tolist(), (axis,), grid, prefer))


def deciding_nest(argument: Argument, nests: Sequence[Footprint]) -> int | None:
    """Returns the position of the nest that last writes an argument, or else first reads it."""
    for n in range(len(nests))[:: -1 if argument.is_written else 1]:
        use = nests[n].uses.get(argument.name)
        if use and (use.writes or not argument.is_written):
            return n
    return None


def replication_limit(buffers: Sequence[Argument], grid: RankGrid) -> float:
    """Returns the size up to which an input, such as a bias, is too small to be worth fetching."""
    return min(_MAX_REPLICATED_BYTES, max(a.size for a in buffers) / grid.count / 2)


def argument_layout(
    argument: Argument, user: tuple[Footprint, NestMapping] | None, grid: RankGrid, small: float
) -> Sharding:
    """Returns the sharding of an argument that is not pinned, given its deciding nest.

    It is cut like that nest, and then along the remaining grid axes too, so that no two ranks hold
    the same element. The exception is an input of at most ``small`` bytes.
    """
    shape = [int(size) for size in argument.shape]  # type: ignore[arg-type]
    dims: Sharding = ((),) * len(shape)
    prefer, reducing = list[int](), Axes()
    if user and shape:
        (nest, mapping), use = user, user[0].uses[argument.name]
        dims = buffer_sharding(nest, mapping.sharding, use)
        prefer = [dim for dim, level in indexing_loops(nest, use) if level == mapping.streamed_loop]
        reducing = mapping.axes(nest, REDUCTION_LOOP) * argument.is_written
    if not shape or not (argument.is_written or argument.size > small):
        return dims
    rest = grid.round_factors((*reducing, *grid.other_axes([*sum(dims, ()), *reducing])))
    more = place_axes(grid.partition(shape, dims).sizes[0].tolist(), rest, grid, prefer)
    return tuple(own + added for own, added in zip(dims, more, strict=True))


def argument_layouts(
    buffers: Sequence[Argument],
    nests: Sequence[Footprint],
    mappings: Sequence[NestMapping],
    pinned: Mapping[str, Sharding],
    grid: RankGrid,
) -> dict[str, Sharding]:
    """Returns the sharding of each buffer argument."""
    small, layouts = replication_limit(buffers, grid), dict(pinned)
    for argument in (a for a in buffers if a.name not in pinned):
        user = None if (n := deciding_nest(argument, nests)) is None else (nests[n], mappings[n])
        layouts[argument.name] = argument_layout(argument, user, grid, small)
    return {argument.name: layouts[argument.name] for argument in buffers}
