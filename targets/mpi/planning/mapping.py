"""Which grid axes cut each loop and each argument. What a schedule leaves open is propagated."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilewright.programs.analysis.footprints import ORDERED, REDUCES, BufferFootprint, Footprint
from tilewright.programs.grid_axes import Axes, reused_axis
from tilewright.programs.signature import Argument

from .regions import RankGrid, Regions, joined

Cuts: TypeAlias = tuple[Axes, ...]
"""The grid axes of each loop of a nest, or of each dimension of a buffer."""
_LARGEST_COPIED = 64 << 10
_EVEN_ENOUGH = 8


@dataclass(frozen=True)
class Spread:
    """How one nest runs on the grid."""

    cuts: Cuts
    streamed: int | None = None
    """The loop that runs in panels."""
    panels: int = 1
    overlaps: bool = False

    def axes(self, nest: Footprint, role: str | None = None) -> Axes:
        pairs = zip(self.cuts, nest.roles, strict=True)
        return tuple(axis for axes, own in pairs if role in (None, own) for axis in axes)


def touched(use: BufferFootprint, ranges: Regions, only_writes: bool = False) -> Regions:
    """The cells of a buffer that ranges of a nest's outer loops may touch."""
    first, last, boxes = ranges.low, ranges.high - 1, []
    for reach in use.writes if only_writes else use.reaches:
        rising, falling = np.maximum(reach.steps, 0).T, np.minimum(reach.steps, 0).T
        low = reach.low + first @ rising + last @ falling
        high = reach.high + last @ rising + first @ falling + 1
        # A guarded access may reach past the buffer. Its code still needs a cell to point at.
        shape, least = np.array(use.shape), int(not only_writes)
        boxes.append(Regions(np.clip(low, 0, shape - least), np.clip(high, least, shape)))
    return joined(boxes).only(ranges.exist)


def links(nest: Footprint, use: BufferFootprint) -> Iterator[tuple[int, int]]:
    """Each dimension of a buffer with the loop that walks along it, where one does."""
    steps = np.array([reach.steps for reach in use.reaches])
    spans = np.where((steps == steps[0]).all(axis=0), steps[0], 0) * (np.array(nest.extents) - 1)
    for dim, span in enumerate(spans if nest.extents else ()):
        if span.max() > 0:
            yield dim, int(span.argmax())


def _carried(nest: Footprint, cuts: Cuts, use: BufferFootprint) -> Cuts:
    dims: list[Axes] = [()] * len(use.shape)
    for dim, level in links(nest, use):
        dims[dim] = () if reused_axis([*dims, cuts[level]]) else cuts[level]
    return tuple(dims)


def _inferred(nest: Footprint, known: Mapping[str, Cuts]) -> Cuts:
    """The buffer that it writes decides first, then loops that need no combining, then size."""
    offers = [
        (not use.writes, nest.roles[level] == REDUCES, -math.prod(use.shape), level, use.name, dim)
        for use in nest.uses.values()
        if use.name in known
        for dim, level in links(nest, use)
        if nest.roles[level] != ORDERED
    ]
    cuts: list[Axes] = [()] * len(nest.extents)
    for *_, level, name, dim in sorted(offers):
        if not cuts[level] and not reused_axis([*cuts, known[name][dim]]):
            cuts[level] = known[name][dim]
    return tuple(cuts)


def propagated(
    nests: Sequence[Footprint], given: Mapping[int, Cuts], pinned: Mapping[str, Cuts]
) -> list[Cuts]:
    """The cuts of every nest. They spread from the given ones, forwards and then backwards."""
    cuts, known = dict(given), dict(pinned)

    def pass_on(n: int) -> None:
        for use in nests[n].uses.values():
            dims = _carried(nests[n], cuts[n], use)
            if use.name not in pinned and any(dims) and (use.writes or use.name not in known):
                known[use.name] = dims

    for n in given:
        pass_on(n)
    count = -1
    while count < (count := len(cuts)):
        for n in (*range(len(nests)), *reversed(range(len(nests)))):
            if n not in cuts and any(found := _inferred(nests[n], known)):
                cuts[n] = found
                pass_on(n)
    return [cuts.get(n, ((),) * len(nest.extents)) for n, nest in enumerate(nests)]


def cut_further(sizes: Sequence[int], axes: Axes, grid: RankGrid, rather: Sequence[int]) -> Cuts:
    """Where more axes go: to a preferred or leading dimension that cuts evenly, or the longest."""
    left, cuts = list(sizes), [Axes()] * len(sizes)
    for axis in axes:
        count = grid.size(axis)
        fitting = (
            dim
            for dim in (*rather, *range(len(left)))
            if left[dim] % count == 0 or left[dim] >= _EVEN_ENOUGH * count
        )
        dim = next(fitting, int(np.argmax(left)))
        cuts[dim], left[dim] = (*cuts[dim], axis), -(-left[dim] // count)
    return tuple(cuts)


def layouts_for(
    arguments: Sequence[Argument],
    nests: Sequence[Footprint],
    spreads: Sequence[Spread],
    pinned: Mapping[str, Cuts],
    grid: RankGrid,
) -> dict[str, Cuts]:
    """An argument lies where it is first read or last written, and no two ranks hold one cell.

    The exception is an input too small to be worth fetching, such as a bias.
    """
    buffers = [argument for argument in arguments if argument.role != "scalar"]
    small = min(_LARGEST_COPIED, max(a.size for a in buffers) / grid.count / 2)
    layouts = dict(pinned)
    for argument in (a for a in buffers if a.name not in pinned):
        name, shape = argument.name, [int(size) for size in argument.shape]  # type: ignore[arg-type]
        users = [(n, s) for n, s in zip(nests, spreads, strict=True) if name in n.uses]
        if argument.is_written:
            users = [(n, s) for n, s in reversed(users) if n.uses[name].writes]
        dims: Cuts = ((),) * len(shape)
        rather, reducing = list[int](), Axes()
        if users and shape:
            nest, spread = users[0]
            dims = _carried(nest, spread.cuts, nest.uses[name])
            rather = [dim for dim, at in links(nest, nest.uses[name]) if at == spread.streamed]
            reducing = spread.axes(nest, REDUCES) * argument.is_written
        if shape and (argument.is_written or argument.size > small):
            rest = grid.in_rounds((*reducing, *grid.besides([*sum(dims, ()), *reducing])))
            more = cut_further(grid.shares(shape, dims).sizes[0].tolist(), rest, grid, rather)
            dims = tuple(own + added for own, added in zip(dims, more, strict=True))
        layouts[name] = dims
    return {argument.name: layouts[argument.name] for argument in buffers}
