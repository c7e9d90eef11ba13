"""Chooses a few of some candidates for a range of sizes, and the sizes at which each takes over.

It works on a table of times, which may be estimated or measured.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import compress, pairwise

import numpy as np

from tilewright.programs.dtypes import Array
from tilewright.programs.size_ranges.conditions import UpperBounds
from tilewright.programs.size_ranges.values import Point, median_point

_MAX_VARIANTS = 5
_COST_OF_A_VARIANT, _COST_OF_A_LAYOUT = 0.008, 0.03
"""The mean loss that more code must save, and that another copy of the constants must save too."""
_COST_OF_A_TEST = 0.002
_LEAST_ANCHOR_DISTANCE = math.log(1.9)

Grid = Sequence[tuple[Point, float]]
"""Points with their weights."""


def _logs(grid: Grid) -> Array:
    return np.log([list(point.values()) for point, _ in grid])


def _weights(grid: Grid) -> Array:
    """Every point counts for something, since the user has asked to be fast at each."""
    weights = np.array([weight for _, weight in grid])
    return np.asarray((weights / weights.sum() + 1 / len(grid)) / 2)


def anchors_of(grid: Grid, count: int) -> list[tuple[Point, Grid]]:
    """Returns up to ``count`` points to search at, each with the part of the grid nearest to it.

    The most typical one comes first.
    """
    logs = _logs(grid)
    distances = np.linalg.norm(logs[:, None] - logs, axis=2)
    chosen = [[point for point, _ in grid].index(median_point(grid))]
    while len(chosen) < count:
        nearest = distances[chosen].min(axis=0)
        if nearest.max() < _LEAST_ANCHOR_DISTANCE:
            break
        # The smallest sizes want the most different code, so they come second.
        left = (np.minimum(nearest, distances) ** 2) @ _weights(grid)
        chosen.append(int(left.argmin()) if chosen[1:] or not chosen[0] else 0)
    owners = distances[chosen].argmin(axis=0)
    return [
        (grid[at][0], [pair for pair, owner in zip(grid, owners, strict=True) if owner == n])
        for n, at in enumerate(chosen)
    ]


def _best_subset(losses: Array, layouts: Sequence[Hashable], doubt: float) -> list[int]:
    """Adds and swaps candidates for as long as that pays."""

    def cost(subset: Sequence[int]) -> float:
        copies = len({layouts[n] for n in subset})
        loss = float(losses[subset].min(axis=0).sum())
        return loss + doubt * _COST_OF_A_VARIANT * len(subset) + _COST_OF_A_LAYOUT * copies

    chosen = [int(losses.sum(axis=1).argmin())]
    while True:
        rests = [chosen[:n] + chosen[n + 1 :] for n in range(len(chosen))]
        bases = [*rests, *[chosen] * (len(chosen) < _MAX_VARIANTS)]
        options = [[*base, n] for base in bases for n in range(len(losses))]
        best = min([*options, *filter(None, rests)], key=cost)
        if cost(best) >= cost(chosen) - 1e-9:
            return chosen
        chosen = best


def _leaves(
    losses: Array, points: Sequence[Point], bounds: UpperBounds
) -> Iterator[tuple[UpperBounds, int]]:
    """Yields the leaves of a decision tree, from the left, each with its best candidate.

    In that order, a call belongs to the first leaf whose upper bounds it is within.
    """
    totals, splits = losses.sum(axis=1), []
    for name in points[0]:
        values = np.array([point[name] for point in points])
        distinct = np.unique(values).tolist()
        for below, above in pairwise(distinct):
            is_left = values <= below
            loss = sum(losses[:, side].sum(axis=1).min() for side in (is_left, ~is_left))
            splits.append((loss, name, math.isqrt(below * above), is_left))
    best = min(splits, key=lambda split: split[0], default=None)
    if best is None or best[0] + _COST_OF_A_TEST > totals.min():
        yield bounds, int(totals.argmin())
        return
    _, name, bound, is_left = best
    for side, own in ((is_left, {**bounds, name: bound}), (~is_left, bounds)):
        yield from _leaves(losses[:, side], list(compress(points, side)), own)


def choose_variants(
    times: Array, grid: Grid, layouts: Sequence[Hashable], doubt: float = 1
) -> list[tuple[UpperBounds, int]]:
    """Returns the bounds of each variant, and the number of its candidate.

    ``times`` is ``[candidate, point]``. Equal ``layouts`` share one copy of the constants.
    ``doubt`` multiplies what a variant must gain, for times that are only estimated.
    """
    regrets = np.log(times / times.min(axis=0))
    # One size that is far too slow is worse than many that are a little slow.
    losses = (regrets + 2 * regrets**2) * _weights(grid)
    subset, variants = _best_subset(losses, layouts, doubt), list[tuple[UpperBounds, int]]()
    for bounds, n in _leaves(losses[subset], [point for point, _ in grid], {}):
        if variants and variants[-1][1] == subset[n] and bounds.keys() <= variants[-1][0].keys():
            is_wider = all(bound >= variants[-1][0][name] for name, bound in bounds.items())
            del variants[len(variants) - is_wider :]
        variants.append((bounds, subset[n]))
    return variants
