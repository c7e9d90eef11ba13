"""Interval arithmetic on a nest's description, to find the indices that need no check.

Shapes and extents are passed at run time, so LLVM cannot remove those checks itself. The lowering's
analyses are not used, so that a fault in one of them cannot hide in the reference too.
"""

from collections.abc import Sequence
from typing import TypeAlias

from tvm import tirx

from .templates import Description

_Range: TypeAlias = tuple[int, int] | None
"""The least and the greatest value, or None if they are not known."""
_INDEX_TYPES = ("int32", "int64")
_LIMIT = 2**31


class IndexRanges:
    """The ranges of one nest's loop variables and axes. ``integers`` has its constants."""

    def __init__(self, integers: Sequence[int]) -> None:
        self._integers = integers
        self._locals: dict[int, _Range] = {}

    def bind(self, var: Description, value: Description) -> None:
        self._locals[var[1]] = self._range(value)

    def bind_loop(self, var: Description, extent: Description) -> None:
        lengths = self._range(extent)
        self._locals[var[1]] = lengths and (0, max(lengths[1] - 1, 0))

    def is_within(self, index: Description, size: object) -> bool:
        span = self._range(index)
        return span is not None and isinstance(size, int) and span[0] >= 0 and span[1] < size

    def _range(self, expr: Description) -> _Range:
        """Whatever could wrap, in any index type, has no range."""
        span = self._unwrapped(expr)
        return span if span is not None and span[0] >= -_LIMIT and span[1] < _LIMIT else None

    def _unwrapped(self, expr: Description) -> _Range:
        tag = expr[0]
        if tag == "local" and expr[2] in _INDEX_TYPES:
            return self._locals.get(expr[1])
        if tag == "integer" and expr[2] in _INDEX_TYPES:
            return self._integers[expr[1]], self._integers[expr[1]]
        if tag == "literal" and expr[1] in _INDEX_TYPES:
            return expr[2], expr[2]
        if tag == "cast" and expr[1] in _INDEX_TYPES:
            return self._range(expr[2])
        if tag not in (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod):
            return None
        if (a := self._range(expr[1])) is None or (b := self._range(expr[2])) is None:
            return None
        if tag is tirx.Add:
            return a[0] + b[0], a[1] + b[1]
        if tag is tirx.Sub:
            return a[0] - b[1], a[1] - b[0]
        if tag is not tirx.Mul and b[0] <= 0:
            return None
        if tag is tirx.FloorMod:
            return 0, b[1] - 1
        corners = [x * y if tag is tirx.Mul else x // y for x in a for y in b]
        return min(corners), max(corners)
