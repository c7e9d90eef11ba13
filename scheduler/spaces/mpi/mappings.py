"""Enumerates promising ways to assign grid axes to a program's loops.

A *split* of a nest says into how many pieces each of its outer loops is cut. Splits are ranked here
by a cheap measure, so that only a few need a whole plan and an estimate of their time.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations_with_replacement, islice, product

import numpy as np

from tilewright.programs.analysis.footprints import ORDERED_LOOP, REDUCTION_LOOP, Footprint
from tilewright.programs.grid_axes import Axes
from tilewright.targets.mpi.planning.mapping import Sharding, propagate
from tilewright.targets.mpi.planning.regions import RankGrid

MAX_IMBALANCE = 1.5
"""The limit on the busiest rank's arithmetic, as a multiple of an even division."""
_MAX_ANCHORS, _SPLITS_PER_ANCHOR, _MAX_SPLITS, _MAX_AXIS_ASSIGNMENTS = 3, 10, 50_000, 64
_NEGLIGIBLE = 0.02
"""A nest with less than this fraction of a rank's arithmetic may be repeated on several ranks."""


def _prime_factors(number: int) -> Iterator[int]:
    for prime in range(2, number + 1):
        while number % prime == 0:
            yield prime
            number //= prime


def _legal_loops(nest: Footprint) -> list[int]:
    """Returns the levels of the loops that can be distributed."""
    return [n for n, role in enumerate(nest.roles) if role != ORDERED_LOOP and nest.extents[n] > 1]


def _splits(nest: Footprint, ranks: int) -> list[list[int]]:
    """Returns the splits whose numbers of pieces multiply to ``ranks``."""
    choices = [
        [(prime, chosen) for chosen in combinations_with_replacement(_legal_loops(nest), count)]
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


def _seeds(nest: Footprint, grid: RankGrid, is_pinned: bool) -> Iterator[Sharding]:
    """Yields the shardings of an anchor nest from which to propagate to the other nests."""
    axes, count = grid.other_axes(()), len(nest.extents)
    for split in _best_splits(nest, grid.count, _SPLITS_PER_ANCHOR, [1] * count):
        yield _assign_axes(split, axes, grid)
    # With a pinned layout, it also matters which grid axis cuts which loop.
    levels = product(_legal_loops(nest), repeat=len(axes)) if is_pinned else ()
    for chosen in islice(levels, _MAX_AXIS_ASSIGNMENTS):
        yield tuple(
            tuple(a for a, at in zip(axes, chosen, strict=True) if at == n) for n in range(count)
        )


def candidate_shardings(
    nests: Sequence[Footprint], pinned: Mapping[str, Sharding], grid: RankGrid
) -> list[tuple[Sharding, ...]]:
    """Returns the candidates, each of which has one sharding for every nest.

    Most are propagated from an anchor, which is one of the nests with the most arithmetic. One
    follows the pinned layouts alone, if there are any. In the last, each nest is cut as suits it
    best.
    """
    total = sum(nest.operations for nest in nests)
    heaviest = sorted(range(len(nests)), key=lambda n: -nests[n].operations)[:_MAX_ANCHORS]
    anchors = [n for n in heaviest if nests[n].operations >= total / 2 / len(nests)]
    seeds = [{n: seed} for n in anchors for seed in _seeds(nests[n], grid, bool(pinned))]
    alone = {n: _use_idle_axes(o, ((),) * len(o.extents), grid) for n, o in enumerate(nests)}
    found = []
    for seed in (*[dict[int, Sharding]()] * bool(pinned), *seeds, alone):
        shardings = []
        for nest, sharding in zip(nests, propagate(nests, seed, pinned), strict=True):
            per_rank = nest.operations / grid.count_along(sum(sharding, ()))
            is_light = per_rank < _NEGLIGIBLE * total / grid.count
            shardings.append(sharding if is_light else _use_idle_axes(nest, sharding, grid))
        found.append(tuple(shardings))
    return list(dict.fromkeys(found))
