"""Naming the axes of a rank grid, or factors of them. Importing this module does not import TVM."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from .errors import ScheduleError

MOST_RANKS = 1 << 16
MOST_GRID_AXES = 16


@dataclass(frozen=True)
class GridAxis:
    """A rank's place along it is ``coordinate // stride % size``. No size means the whole axis."""

    axis: int
    size: int | None = None
    stride: int = 1

    @property
    def written(self) -> int | tuple[int, int, int]:
        return self.axis if self.size is None else (self.axis, self.size, self.stride)

    def __repr__(self) -> str:
        return repr(self.written)

    def clashes(self, other: "GridAxis") -> bool:
        """Whether a rank's places along the two are not independent."""
        if self.axis != other.axis:
            return False
        low, high = sorted((self, other), key=lambda factor: factor.stride)
        return low.size is None or high.size is None or high.stride % (low.stride * low.size) != 0


Axes: TypeAlias = tuple[GridAxis, ...]


def _is_within(value: Any, least: int, most: int) -> bool:
    return isinstance(value, Integral) and type(value) is not bool and least <= int(value) <= most


def grid_axes_from(listed: Any) -> Axes:
    """From a list whose entries are an axis's number, or ``(number, size, stride)``."""
    axes = []
    for entry in listed if isinstance(listed, list | tuple) else [listed]:
        is_factor = isinstance(entry, list | tuple) and len(entry) == 3
        number, *factor = entry if is_factor else [entry]
        if not _is_within(number, 0, MOST_GRID_AXES - 1) or not all(
            _is_within(n, 1, MOST_RANKS) for n in factor
        ):
            raise ScheduleError(
                f"needs grid_axes to list axes from 0 to {MOST_GRID_AXES - 1}, or factors "
                f"(axis, size, stride), not {entry!r}."
            )
        axes.append(GridAxis(int(number), *map(int, factor)))
    return tuple(axes)


def as_written(axes: Iterable[GridAxis]) -> list[Any]:
    return [axis.written for axis in axes]


def reused_axis(groups: Iterable[Sequence[GridAxis]]) -> GridAxis | None:
    """A grid axis that splits two things at once, which would leave some shares to nobody."""
    axes = [axis for group in groups for axis in group]
    return next((a for n, a in enumerate(axes) if any(map(a.clashes, axes[:n]))), None)
