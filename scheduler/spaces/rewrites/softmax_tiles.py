"""Cuts the rows of a softmax into tiles, and leaves it to the target to share the loops.

With running sums, one workgroup can walk along a row and keep a single tile. Without, the tiles are
independent, which gives a few long rows enough workgroups. Unlike other rules, these yield nothing
for a program that they do not suit.
"""

import math
from collections.abc import Iterator

from tilewright.primitives.algebra.softmax import sums_of_powers
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs import ir
from tilewright.programs.algebra.definitions import Definitions
from tilewright.programs.size_ranges.extents import nominal_extent

from ..nests import try_steps
from ..structures import Alternatives

_RUNNING_TILE, _SPLIT_TILE = 64, 128
_FEW_ROWS, _MOST_TILES = 512, 256


def _maxima(sch: Schedule) -> Iterator[tuple[str, int, int, int]]:
    """Yields the name of each softmax's maximum, its rows, their length, and its number of sums."""
    definitions = Definitions(scheduled_func(sch), only_plain=True)
    for block in (block for block in definitions.blocks if len(block.reducing) == 1):
        length = ir.constant_int(block.reducing[0][1]) or 0
        if length > _RUNNING_TILE and (sums := sums_of_powers(definitions, block)):
            rows = math.prod(nominal_extent(extent) for _, extent in block.spatial)
            yield block.name, rows, length, len(sums)


def keep_running_sums(sch: Schedule) -> Alternatives:
    tiled = sch
    for name, _, _, sums in _maxima(sch):
        # A plain softmax needs its powers again at the end, so running sums would save it nothing.
        if sums > 1:
            tiled = try_steps(tiled, Schedule.tile_softmax, name, _RUNNING_TILE, True) or tiled
    if tiled is not sch:
        yield "running softmax", tiled


def split_softmax_rows(sch: Schedule) -> Alternatives:
    tiled = sch
    for name, rows, length, _ in _maxima(sch):
        if rows <= _FEW_ROWS and length >= 4 * _SPLIT_TILE:
            size = _SPLIT_TILE * 2 ** (length // (_SPLIT_TILE * _MOST_TILES)).bit_length()
            tiled = try_steps(tiled, Schedule.tile_softmax, name, size) or tiled
    if tiled is not sch:
        yield "split softmax", tiled
