"""Rectangular regions of a buffer. Importing this module does not import TVM."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

Region: TypeAlias = tuple[tuple[int, int], ...]
"""A rectangular range: the start and the exclusive end of each dimension."""


def whole_region(shape: Sequence[int]) -> Region:
    return tuple((0, size) for size in shape)


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(max(end - start, 0) for start, end in region)


def volume_of(region: Region) -> int:
    return math.prod(shape_of(region))


def intersection(a: Region, b: Region) -> Region:
    return tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True))


def hull(a: Region, b: Region) -> Region:
    """Returns the smallest region that contains two which are not empty."""
    return tuple((min(x[0], y[0]), max(x[1], y[1])) for x, y in zip(a, b, strict=True))


def slices_within(region: Region, outer: Region) -> Any:
    """Returns the index of a region in an array that holds the ``outer`` one.

    It selects a view even if there are no dimensions.
    """
    pairs = zip(region, outer, strict=True)
    return (*(slice(start - base, end - base) for (start, end), (base, _) in pairs), ...)


def blocks_of(region: Region, max_elements: int) -> Iterator[Region]:
    """Cuts a region into blocks of a limited size, in row-major order. Rows stay whole if they fit.

    Each block is contiguous in an array that holds the region.
    """
    steps, room = list[int](), max_elements
    for size in reversed(shape_of(region)):
        steps.insert(0, max(min(size, room), 1))
        room //= max(size, 1)
    spans = (
        [(at, min(at + step, end)) for at in range(start, end, step)]
        for (start, end), step in zip(region, steps, strict=True)
    )
    return itertools.product(*spans)
