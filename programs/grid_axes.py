"""Naming the axes of a rank grid, or factors of them. Importing this module does not import TVM."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from .errors import ScheduleError

MAX_RANKS = 1 << 16
MAX_GRID_AXES = 16


@dataclass(frozen=True)
class GridAxis:
    """One axis of a grid of ranks, or a factor of it.

    A rank whose coordinate on ``axis`` is ``c`` has the position ``c // stride % size``. A ``size``
    of None stands for the whole axis.
    """

    axis: int
    size: int | None = None
    stride: int = 1

    @property
    def plain(self) -> int | tuple[int, int, int]:
        """The form in which users write it: the axis's number, or ``(axis, size, stride)``."""
        return self.axis if self.size is None else (self.axis, self.size, self.stride)

    def __repr__(self) -> str:
        return repr(self.plain)

    def overlaps(self, other: "GridAxis") -> bool:
        """Whether a rank's position along one of the two constrains that along the other."""
        if self.axis != other.axis:
            return False
        low, high = sorted((self, other), key=lambda factor: factor.stride)
        return low.size is None or high.size is None or high.stride % (low.stride * low.size) != 0


Axes: TypeAlias = tuple[GridAxis, ...]


def _is_within(value: object, least: int, most: int) -> bool:
    return isinstance(value, Integral) and type(value) is not bool and least <= int(value) <= most


def grid_axes_from(listed: Any) -> Axes:
    """Parses a ``grid_axes`` argument: a list of axis numbers and ``(axis, size, stride)``."""
    axes = []
    for entry in listed if isinstance(listed, list | tuple) else [listed]:
        is_factor = isinstance(entry, list | tuple) and len(entry) == 3
        number, *factor = entry if is_factor else [entry]
        if not _is_within(number, 0, MAX_GRID_AXES - 1) or not all(
            _is_within(n, 1, MAX_RANKS) for n in factor
        ):
            raise ScheduleError(
                f"needs grid_axes to list axes from 0 to {MAX_GRID_AXES - 1}, or factors "
                f"(axis, size, stride), not {entry!r}."
            )
        axes.append(GridAxis(int(number), *map(int, factor)))
    return tuple(axes)


def plain_axes(axes: Iterable[GridAxis]) -> list[int | tuple[int, int, int]]:
    """Returns grid axes as the numbers and tuples that ``grid_axes_from`` reads."""
    return [axis.plain for axis in axes]


def reused_axis(groups: Iterable[Sequence[GridAxis]]) -> GridAxis | None:
    """Returns a grid axis that overlaps an earlier one in any of the groups, or None.

    If two loops or dimensions were split over the same axis, no rank would get the off-diagonal
    parts.
    """
    axes = [axis for group in groups for axis in group]
    return next((a for n, a in enumerate(axes) if any(map(a.overlaps, axes[:n]))), None)
