"""The tests of a call's sizes that pick one of a kernel's variants. This does not import TVM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

UpperBounds: TypeAlias = Mapping[str, int]
"""The greatest value of each of some sizes. With no entry, all calls are within the bounds."""


def is_within(sizes: Mapping[str, int], bounds: UpperBounds) -> bool:
    return all(sizes[name] <= bound for name, bound in bounds.items())


@dataclass(frozen=True)
class SizeCondition:
    """Holds for the sizes that are within ``bounds``, and within none of ``earlier``."""

    bounds: UpperBounds
    earlier: Sequence[UpperBounds] = ()

    def holds(self, sizes: Mapping[str, int]) -> bool:
        is_taken = any(is_within(sizes, bounds) for bounds in self.earlier)
        return is_within(sizes, self.bounds) and not is_taken


def first_match(bounds: Sequence[UpperBounds]) -> list[SizeCondition]:
    """Returns conditions that give each call to the first of the bounds that it is within."""
    return [SizeCondition(own, tuple(bounds[:n])) for n, own in enumerate(bounds)]


def describe_bounds(bounds: UpperBounds) -> str:
    return " and ".join(f"{name} ≤ {bound}" for name, bound in bounds.items()) or "other sizes"
