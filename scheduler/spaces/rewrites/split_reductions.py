"""Splits each long reduction with few outputs into parts, which threads can sum at once.

Before::

    for k in range(4096): Y[0] += X[k]

After::

    for part, k in grid(2, 2048): Y_rf[part, 0] += X[part * 2048 + k]
    for part in range(2): Y[0] += Y_rf[part, 0]
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright.primitives.core.cursor import Cursor
from tilewright.primitives.schedule import Schedule
from tilewright.programs import ir
from tilewright.programs.size_ranges.extents import nominal_extent, nominal_trip_count

from ..nests import fuse_all, loops_over_own_elements, perfectly_nested_blocks, try_steps
from ..stages import stage_of
from ..structures import Alternatives, Rewrite

_FEW_OUTPUTS = 4096
_LONG_REDUCTION = 1024
_WHOLE_VECTORS = 64
"""A part of at least this many iterations is rounded up to a multiple of it."""


@dataclass(frozen=True)
class LongReduction:
    outputs: int
    terms: int
    """How many go into each output."""
    is_contiguous: bool
    """Whether the terms of an output are neighbours in the largest operand."""


def _split(sch: Schedule, cursor: Cursor, spatial: list[int], parts: int) -> None:
    loops, extents = (
        sch.get_loops(cursor.name),
        [nominal_extent(loop.extent) for loop in cursor.loops],
    )
    reduced = [n for n in range(len(loops)) if n not in spatial]
    if (order := [*spatial, *reduced]) != sorted(order):
        sch.reorder(*(loops[n] for n in order))
    # Fusing makes indices irregular, so it takes only as many loops as there must be parts.
    sizes = [math.prod(extents[n] for n in reduced[:count]) for count in range(len(reduced) + 1)]
    count = next((n for n, size in enumerate(sizes) if size >= parts), len(reduced))
    length = -(-sizes[count] // parts)
    length += -length % _WHOLE_VECTORS * (length >= 4 * _WHOLE_VECTORS)
    whole = fuse_all(sch, [loops[n] for n in reduced[:count]])
    sch.rfactor(sch.split(whole, [None, length])[0], 0)


def split_reductions(parts_for: Callable[[LongReduction], int]) -> Rewrite:
    """Returns the rule for a target, which says into how many parts to split a reduction."""

    def rewrite(sch: Schedule) -> Alternatives:
        yield "", sch
        for cursor in perfectly_nested_blocks(sch):
            if not cursor.axes(ir.REDUCE) or (spatial := loops_over_own_elements(cursor)) is None:
                continue
            outputs = nominal_trip_count(cursor.loops[n] for n in spatial)
            terms = nominal_trip_count(cursor.loops) // outputs
            if terms >= _LONG_REDUCTION and outputs <= max(_FEW_OUTPUTS, terms):
                operands = stage_of(cursor, len(cursor.loops), 0).operands
                strides = max(operands, key=lambda operand: operand.bytes).strides
                is_contiguous = 1 in np.delete(strides, spatial)
                if (parts := parts_for(LongReduction(outputs, terms, is_contiguous))) > 1:
                    sch = try_steps(sch, _split, cursor, spatial, parts) or sch
        yield "split", sch

    return rewrite
