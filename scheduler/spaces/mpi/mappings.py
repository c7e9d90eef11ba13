"""Enumerates promising ways to assign grid axes to a program's loops.

A *split* of a nest says into how many pieces each of its outer loops is cut. Splits are ranked here
by a cheap measure, so that the search over the whole program has few options for each nest.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import combinations_with_replacement, islice, product

import numpy as np

from tilewright.programs.analysis.footprints import REDUCTION_LOOP, Footprint
from tilewright.programs.grid_axes import Axes
from tilewright.targets.mpi.planning.mapping import (
    NestMapping,
    Sharding,
    buffer_sharding,
    infer_nest_sharding,
    place_axes,
)
from tilewright.targets.mpi.planning.regions import RankGrid

MAX_IMBALANCE = 1.5
"""The limit on the busiest rank's arithmetic, as a multiple of an even division."""
_OPTIONS_PER_NEST, _SPLITS_PER_NEST, _MAX_SPLITS, _MAX_AXIS_ASSIGNMENTS = 24, 10, 50_000, 64
_NEGLIGIBLE = 0.02
"""A nest with less than this fraction of a rank's arithmetic may be repeated on several ranks."""


def _prime_factors(number: int) -> Iterator[int]:
    for prime in range(2, number + 1):
        while number % prime == 0:
            yield prime
            number //= prime


def _splits(nest: Footprint, ranks: int) -> list[list[int]]:
    """Returns the splits whose numbers of pieces multiply to ``ranks``."""
    choices = [
        [(prime, chosen) for chosen in combinations_with_replacement(nest.shareable_loops, count)]
        for prime, count in Counter(_prime_factors(ranks)).items()
    ]
    return [
        [math.prod(p ** chosen.count(n) for p, chosen in choice) for n in range(len(nest.extents))]
        for choice in islice(product(*choices), _MAX_SPLITS)
    ]


def _best_splits(nest: Footprint, ranks: int, count: int, prior: Sequence[int]) -> list[list[int]]:
    """Returns the ``count`` balanced splits in which a rank accesses the fewest elements.

    Unbalanced splits come last. ``prior`` is the number of pieces that each loop already has.
    """
    if not (splits := _splits(nest, ranks)) or not nest.extents or 0 in nest.extents:
        return []
    parts = np.array(splits) * prior
    sizes = -(-np.array(nest.extents) // parts)
    imbalance = (sizes * parts / nest.extents).prod(axis=1)
    is_shared = (parts[:, [role == REDUCTION_LOOP for role in nest.roles]] > 1).any(axis=1)
    elements = np.zeros(len(parts))
    for use in nest.uses.values():
        reach = use.accesses[0]
        spans = (sizes - 1) @ np.abs(reach.strides).T + reach.high - reach.low + 1
        # Cutting a reduction loop costs a reduce-scatter, so it loses ties.
        factor = 1 + 0.01 * is_shared * bool(use.writes)
        elements += np.minimum(spans, use.shape).prod(axis=1, dtype=float) * factor
    cost = elements * imbalance**3
    keys = zip(np.maximum(imbalance, MAX_IMBALANCE).tolist(), cost.tolist(), splits, strict=True)
    return [split for *_, split in heapq.nsmallest(count, keys, key=lambda key: key[:2])]


def _assign_axes(split: Sequence[int], axes: Axes, grid: RankGrid) -> Sharding:
    """Realizes a split with factors of the grid's axes, using a whole axis wherever one fits."""
    wanted, sharding = list(split), [Axes()] * len(split)
    for axis in axes:
        left = grid.size(axis)
        for level in sorted(range(len(split)), key=lambda level: wanted[level] % left != 0):
            if (size := math.gcd(wanted[level], left)) > 1:
                wanted[level], left = wanted[level] // size, left // size
                sharding[level] += (grid.factor(axis.axis, size, axis.stride * left),)
    return tuple(sharding)


def _use_idle_axes(nest: Footprint, sharding: Sharding, grid: RankGrid) -> Sharding:
    """Extends a nest's sharding to the grid axes along which it would only be repeated."""
    rest = grid.other_axes(sum(sharding, ()))
    prior = [grid.count_along(axes) for axes in sharding]
    for split in _best_splits(nest, grid.count_along(rest), 1, prior):
        return tuple(a + b for a, b in zip(sharding, _assign_axes(split, rest, grid), strict=True))
    return sharding


def _own_shardings(nest: Footprint, grid: RankGrid, is_pinned: bool) -> Iterator[Sharding]:
    """Yields the shardings that suit a nest by itself, best first."""
    axes, count = grid.other_axes(()), len(nest.extents)
    splits = _best_splits(nest, grid.count, _SPLITS_PER_NEST, [1] * count)
    yield from (_assign_axes(split, axes, grid) for split in splits)
    # The first loop is cut across the slowest links, those between hosts. Try the last one too.
    yield from (_assign_axes(split[::-1], axes, grid)[::-1] for split in splits[:2])
    # With a pinned layout, it also matters which grid axis cuts which loop.
    levels = product(nest.shareable_loops, repeat=len(axes)) if is_pinned else ()
    for chosen in islice(levels, _MAX_AXIS_ASSIGNMENTS):
        yield tuple(
            tuple(a for a, at in zip(axes, chosen, strict=True) if at == n) for n in range(count)
        )


def _layout(nest: Footprint, sharding: Sharding, name: str, grid: RankGrid) -> Sharding:
    """Returns how a nest cuts a buffer. A result of a shared reduction is scattered too."""
    use = nest.uses[name]
    dims = buffer_sharding(nest, sharding, use)
    if not use.writes or not (reducing := NestMapping(sharding).axes(nest, REDUCTION_LOOP)):
        return dims
    sizes = [-(-size // grid.count_along(axes)) for size, axes in zip(use.shape, dims, strict=True)]
    more = place_axes(sizes, grid.round_factors(reducing), grid, ())
    return tuple(own + added for own, added in zip(dims, more, strict=True))


class _Options:
    """The shardings of one nest that are worth trying, each with a priority."""

    def __init__(
        self,
        nest: Footprint,
        grid: RankGrid,
        negligible: float,
        completed: dict[Sharding, Sharding],
    ) -> None:
        self.nest, self._grid, self._negligible = nest, grid, negligible
        self.priorities: dict[Sharding, float] = {}
        self._completed = completed
        """Remembers ``_use_idle_axes``, for all nests of this form."""

    def add(self, sharding: Sharding, priority: float) -> None:
        """Adds a sharding, cut along its idle axes too unless repeating the work is negligible."""
        if sharding not in self._completed:
            self._completed[sharding] = _use_idle_axes(self.nest, sharding, self._grid)
        per_rank = self.nest.operations / self._grid.count_along(sum(sharding, ()))
        for option in [sharding] * (per_rank < self._negligible) + [self._completed[sharding]]:
            self.priorities[option] = max(priority, self.priorities.get(option, 0))

    def match(self, other: "_Options", name: str) -> None:
        """Adds the shardings that cut a buffer as another nest's best options do."""
        for sharding in other.best():
            layout = _layout(other.nest, sharding, name, self._grid)
            self.add(infer_nest_sharding(self.nest, {name: layout}), other.priorities[sharding])

    def best(self) -> list[Sharding]:
        return heapq.nlargest(_OPTIONS_PER_NEST, self.priorities, key=self.priorities.__getitem__)

    def balanced(self) -> list[Sharding]:
        """Returns the first and the best options, unless they leave one rank too much work."""
        loads = {}
        for sharding in (*self.best(), next(iter(self.priorities))):
            pieces = zip(self.nest.extents, map(self._grid.count_along, sharding), strict=True)
            share = math.prod(-(-extent // count) / extent for extent, count in pieces)
            loads[sharding] = share * self.nest.operations
        even = self.nest.operations / self._grid.count
        allowed = max(MAX_IMBALANCE * even, self._negligible, min(loads.values()))
        return [sharding for sharding, load in loads.items() if load <= allowed]


def sharding_options(
    nests: Sequence[Footprint],
    work: Sequence[float],
    pinned: Mapping[str, Sharding],
    grid: RankGrid,
) -> list[list[Sharding]]:
    """Returns the shardings to try for each nest. ``work`` is the arithmetic of all its runs.

    They are those that suit the nest itself, and those that match a pinned layout, or an option of
    a nest with which it exchanges a buffer. What comes from a heavier nest is preferred.
    """
    negligible = min(_NEGLIGIBLE, (MAX_IMBALANCE - 1) / 2 / len(nests)) * sum(work) / grid.count
    found, writers, flows = list[_Options](), dict[str, _Options](), []
    completed = defaultdict[Hashable, dict[Sharding, Sharding]](dict)
    for nest, weight in zip(nests, work, strict=True):
        form = nest.extents, nest.roles, *((u.shape, u.accesses[0].key) for u in nest.uses.values())
        per_run = negligible * nest.operations / max(weight, 1)
        found.append(options := _Options(nest, grid, per_run, completed[form]))
        options.add(((),) * len(nest.extents), weight)
        for known in (pinned, *({name: pinned[name]} for name in nest.uses if name in pinned)):
            if any(sharding := infer_nest_sharding(nest, known)):
                options.add(sharding, 2 * max(work))
        for n, sharding in enumerate(_own_shardings(nest, grid, bool(pinned)), 1):
            options.add(sharding, weight / n)
        flows += [(writers[name], options, name) for name in nest.uses if name in writers]
        writers |= {name: options for name, use in nest.uses.items() if use.writes}
    for writer, reader, name in flows:
        reader.match(writer, name)
    for writer, reader, name in reversed(flows):
        writer.match(reader, name)
    return [options.balanced() for options in found]
