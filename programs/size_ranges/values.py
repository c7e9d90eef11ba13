"""The ``sizes=`` option, as a few weighted points. This module does not import TVM."""

import itertools
import json
import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TypeAlias

from ..errors import ProgramError, unknown_name
from ..limits import MAX_ELEMENTS

SizesOption: TypeAlias = Mapping[str, int | Iterable[int]]
"""For each symbolic size, the values to be fast at. One that repeats weighs more."""
Point: TypeAlias = dict[str, int]
"""A value for each symbolic size."""

_MAX_LISTED_VALUES = 1_000_000
_MAX_EXACT_VALUES = 12
"""With more distinct values than this, those within each half of an octave count as one."""
_MAX_POINTS = 40
_MAX_VALUES_SHOWN = 6


@dataclass(frozen=True)
class SizeValues:
    """What is wanted of one size: some values in ascending order, each with a weight."""

    text: str
    values: tuple[int, ...]
    weights: tuple[float, ...]
    is_anchor: bool = False
    """Whether this is one value of a wider range, at which a variant is searched for or checked."""

    @classmethod
    def anchor(cls, value: int) -> "SizeValues":
        return cls(str(value), (value,), (1.0,), True)

    @classmethod
    def from_json(cls, text: str) -> "SizeValues":
        shown, values, weights, is_anchor = json.loads(text)
        return cls(str(shown), tuple(map(int, values)), tuple(map(float, weights)), is_anchor)

    def to_json(self) -> str:
        return json.dumps([self.text, self.values, self.weights, self.is_anchor])

    @property
    def median(self) -> int:
        totals = list(itertools.accumulate(self.weights))
        return self.values[bisect_left(totals, totals[-1] / 2)]

    def thinned(self, count: int) -> dict[int, float]:
        """Returns evenly spread values, each with the weights of those that are nearest to it."""
        if count >= len(self.values) or count == 1:
            pairs = zip(self.values, self.weights, strict=True)
            return dict(pairs) if count > 1 else {self.median: 1.0}
        step, kept = (len(self.values) - 1) / (count - 1), dict[int, float]()
        for n, weight in enumerate(self.weights):
            nearest = self.values[round(round(n / step) * step)]
            kept[nearest] = kept.get(nearest, 0) + weight
        return kept


SizeRange: TypeAlias = Mapping[str, SizeValues]

DEFAULT_VALUES = SizeValues("any", (1, 3, 7, 17, 37, 97, 257, 1021), (1.0,) * 8)
"""For a size of which the user has said nothing. Primes favour no tile."""


def _in_order(name: str, given: object) -> Sequence[int]:
    """Returns a size's values sorted, after checking them. A range is not expanded."""
    if isinstance(given, Integral) and not isinstance(given, bool):
        given = [given]
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise ProgramError(
            f"sizes=: {name} takes a range, a list of integers or one integer, not {given!r}."
        )
    ordered: Sequence[int]
    if isinstance(given, range):
        ordered = given if given.step > 0 else given[::-1]
    else:
        listed = list(itertools.islice(given, _MAX_LISTED_VALUES + 1))
        if len(listed) > _MAX_LISTED_VALUES:
            raise ProgramError(f"sizes=: {name} has over {_MAX_LISTED_VALUES:,} values.")
        for value in listed:
            if not isinstance(value, Integral) or isinstance(value, bool):
                raise ProgramError(f"sizes=: {name} must have integers, not {value!r}.")
        ordered = sorted(map(int, listed))
    if not ordered:
        raise ProgramError(f"sizes=: {name} has no values.")
    for value in (ordered[0], ordered[-1]):
        if not 0 <= value <= MAX_ELEMENTS:
            raise ProgramError(f"sizes=: {name} must be from 0 to {MAX_ELEMENTS:,}, not {value}.")
    return ordered


def _distinct(ordered: Sequence[int]) -> Sequence[int]:
    return ordered if isinstance(ordered, range) else list(dict.fromkeys(ordered))


def _text_of(distinct: Sequence[int]) -> str:
    if len(distinct) <= _MAX_VALUES_SHOWN and distinct[-1] - distinct[0] >= len(distinct):
        return ", ".join(map(str, distinct))
    return f"{distinct[0]} to {distinct[-1]}" if len(distinct) > 1 else str(distinct[0])


def _values_of(ordered: Sequence[int]) -> SizeValues:
    text = _text_of(_distinct(ordered))
    # A call of size 0 does no work, so there is nothing to make fast.
    ordered = ordered[bisect_left(ordered, 1) :] or [1]
    starts = _distinct(ordered)
    if len(starts) > _MAX_EXACT_VALUES:
        starts = sorted({1, *(factor << n for n in range(31) for factor in (2, 3))})
    cuts = [*(bisect_left(ordered, start) for start in starts), len(ordered)]
    values, weights = [], []
    for bucket in filter(None, (ordered[a:b] for a, b in itertools.pairwise(cuts))):
        # An odd size has ragged tiles, as most of its neighbours do.
        middle = bucket[(len(bucket) - 1) // 2 :][:2]
        is_last = bucket[-1] == ordered[-1]
        values.append(bucket[-1] if is_last else max(middle, key=lambda value: value % 2))
        # A wide bucket counts for less than its values, or small sizes would not count at all.
        weights.append(len(bucket) / math.sqrt(len(_distinct(bucket))))
    return SizeValues(text, tuple(values), tuple(round(w / sum(weights), 6) for w in weights))


def checked_sizes(sizes: object, names: Sequence[str]) -> dict[str, SizeValues]:
    """Returns the ``sizes=`` option for a program whose symbolic sizes have some names."""
    if not isinstance(sizes, Mapping):
        example = f'{{"{names[0] if names else "n"}": range(1, 513)}}'
        raise ProgramError(f"sizes= takes a dict such as {example}, not {type(sizes).__name__}.")
    for name in sizes:
        if not names:
            raise ProgramError(f"sizes= names {name!r}, but the program has no symbolic size.")
        if name not in names:
            raise ProgramError(f"sizes=: {unknown_name('size', name, names)}")
    return {name: _values_of(_in_order(name, sizes[name])) for name in names if name in sizes}


def describe_range(wanted: SizeRange) -> str:
    return "; ".join(f"{name}={own.text}" for name, own in wanted.items())


def describe_point(point: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in point.items())


def points_of(wanted: SizeRange) -> list[tuple[Point, float]]:
    """Returns a grid over a range, with the weight of each point."""
    counts = {name: len(own.values) for name, own in wanted.items()}
    while math.prod(counts.values()) > _MAX_POINTS:
        counts[max(reversed(counts), key=counts.__getitem__)] -= 1
    axes = [own.thinned(counts[name]).items() for name, own in wanted.items()]
    return [
        (dict(zip(wanted, (v for v, _ in pairs), strict=True)), math.prod(w for _, w in pairs))
        for pairs in itertools.product(*axes)
    ]


def median_point(points: Sequence[tuple[Point, float]]) -> Point:
    """Returns the point that halves the weight, in the order of the sizes' product."""
    ordered = sorted(points, key=lambda pair: math.prod(pair[0].values()))
    totals = list(itertools.accumulate(weight for _, weight in ordered))
    return ordered[bisect_left(totals, totals[-1] / 2)][0]


def parse_values(name: str, text: str) -> range | list[int]:
    """Reads ``1:512``, which includes both ends, ``8:512:8``, or a list such as ``1,1,128``."""
    is_span = ":" in text
    parts = [part.strip() for part in text.split(":" if is_span else ",")]
    are_numbers = all(part.isdecimal() and len(part) < 12 for part in parts)
    if not are_numbers or (is_span and (len(parts) > 3 or (parts[2:] and not int(parts[2])))):
        raise ProgramError(
            f"the size {name} takes values such as 1:512, 8:512:8 or 1,1,128, not {text!r}."
        )
    numbers = list(map(int, parts))
    return range(numbers[0], numbers[1] + 1, *numbers[2:]) if is_span else numbers
