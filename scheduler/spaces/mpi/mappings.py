"""The ways to lay a grid on a program's loops, before any is priced in full."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations_with_replacement, islice, product

import numpy as np

from tilewright.programs.analysis.footprints import ORDERED, REDUCES, Footprint
from tilewright.programs.grid_axes import Axes
from tilewright.targets.mpi.planning.mapping import Cuts, propagated
from tilewright.targets.mpi.planning.regions import RankGrid

MOST_UNEVEN = 1.5
"""The busiest rank's arithmetic, as a multiple of an even share."""
_ANCHORS, _EACH, _MOST_SPLITS, _MOST_WHOLE = 3, 10, 50_000, 64
_NEGLIGIBLE = 0.02


def _primes(number: int) -> Iterator[int]:
    for prime in range(2, number + 1):
        while number % prime == 0:
            yield prime
            number //= prime


def _free_loops(nest: Footprint) -> list[int]:
    return [n for n, role in enumerate(nest.roles) if role != ORDERED and nest.extents[n] > 1]


def _splits(nest: Footprint, ranks: int) -> list[list[int]]:
    """Into how many stretches each loop can be cut, so that there is one cell for each rank."""
    choices = [
        [(prime, chosen) for chosen in combinations_with_replacement(_free_loops(nest), count)]
        for prime, count in Counter(_primes(ranks)).items()
    ]
    return [
        [math.prod(p ** chosen.count(n) for p, chosen in choice) for n in range(len(nest.extents))]
        for choice in islice(product(*choices), _MOST_SPLITS)
    ]


def _best_splits(nest: Footprint, ranks: int, count: int, before: Sequence[int]) -> list[list[int]]:
    """Those that are even enough, by the cells that a rank touches. It already has some cuts."""
    if not (splits := _splits(nest, ranks)) or not nest.extents:
        return []
    parts = np.array(splits) * before
    sizes = -(-np.array(nest.extents) // parts)
    uneven = (sizes * parts / nest.extents).prod(axis=1)
    is_shared = (parts[:, [role == REDUCES for role in nest.roles]] > 1).any(axis=1)
    cells = np.zeros(len(parts))
    for use in nest.uses.values():
        reach = use.reaches[0]
        spans = np.minimum(
            (sizes - 1) @ np.abs(reach.steps).T + reach.high - reach.low + 1, use.shape
        )
        cells += spans.prod(axis=1, dtype=float) * (1 + 0.01 * is_shared * bool(use.writes))
    cost = cells * uneven**3
    keys = zip(np.maximum(uneven, MOST_UNEVEN).tolist(), cost.tolist(), splits, strict=True)
    return [split for *_, split in heapq.nsmallest(count, keys, key=lambda key: key[:2])]


def _laid(split: Sequence[int], axes: Axes, grid: RankGrid) -> Cuts:
    """Factors of grid axes for each loop, and whole axes wherever one fits."""
    wanted, cuts = list(split), [Axes()] * len(split)
    for axis in axes:
        left = grid.size(axis)
        for level in sorted(range(len(split)), key=lambda level: wanted[level] % left != 0):
            if (size := math.gcd(wanted[level], left)) > 1:
                wanted[level], left = wanted[level] // size, left // size
                cuts[level] += (grid.factor(axis.axis, size, axis.stride * left),)
    return tuple(cuts)


def _filled(nest: Footprint, cuts: Cuts, grid: RankGrid) -> Cuts:
    """A nest's cuts, with the grid axes along which it would only be repeated put to use."""
    rest = grid.besides(sum(cuts, ()))
    before = [math.prod(map(grid.size, axes)) for axes in cuts]
    for split in _best_splits(nest, math.prod(map(grid.size, rest)), 1, before):
        return tuple(a + b for a, b in zip(cuts, _laid(split, rest, grid), strict=True))
    return cuts


def _seeds(nest: Footprint, grid: RankGrid, is_pinned: bool) -> Iterator[Cuts]:
    axes, count = grid.besides(()), len(nest.extents)
    for split in _best_splits(nest, grid.count, _EACH, [1] * count):
        yield _laid(split, axes, grid)
    # Beside a pinned layout, it also matters which axis of the grid a loop gets.
    levels = product(_free_loops(nest), repeat=len(axes)) if is_pinned else ()
    for chosen in islice(levels, _MOST_WHOLE):
        yield tuple(
            tuple(a for a, at in zip(axes, chosen, strict=True) if at == n) for n in range(count)
        )


def mappings_of(
    nests: Sequence[Footprint], pinned: Mapping[str, Cuts], grid: RankGrid
) -> list[tuple[Cuts, ...]]:
    """One of the heaviest nests leads and the others follow, or each goes its own way."""
    total = sum(nest.operations for nest in nests)
    heaviest = sorted(range(len(nests)), key=lambda n: -nests[n].operations)[:_ANCHORS]
    anchors = [n for n in heaviest if nests[n].operations >= total / 2 / len(nests)]
    givens = [{n: cuts} for n in anchors for cuts in _seeds(nests[n], grid, bool(pinned))]
    own = {n: _filled(nest, ((),) * len(nest.extents), grid) for n, nest in enumerate(nests)}
    found = []
    for given in (*[dict[int, Cuts]()] * bool(pinned), *givens, own):
        mapping = []
        for nest, cuts in zip(nests, propagated(nests, given, pinned), strict=True):
            share = nest.operations / math.prod(map(grid.size, sum(cuts, ())))
            is_light = share < _NEGLIGIBLE * total / grid.count
            mapping.append(cuts if is_light else _filled(nest, cuts, grid))
        found.append(tuple(mapping))
    return list(dict.fromkeys(found))
