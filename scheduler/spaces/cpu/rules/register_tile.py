"""Chooses the loops that become straight-line code: the vectors, and what is unrolled around them.

For a reduction, that is the tile of its result which stays in registers.
"""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.cost_model.cpu.instructions import instructions_in
from tilewright.cost_model.cpu.tilings import INNER, Tilings
from tilewright.cost_model.loop_nest import at_axis, ceildiv
from tilewright.primitives.schedule import Schedule
from tilewright.programs.dtypes import Array

from ...base import Knob
from ...staged_space import KnobReader
from .base import Context, Rule, TiledNest

_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 20, 24, 28)
_STENCIL_ROWS = (1, 2, 3, 4)
_COLUMNS = (1, 2, 3, 4, 6)
_VECTORS = (1, 2, 3, 4, 5, 6, 8)
_MAX_WINDOW = 7
"""A reduction axis up to this long, such as a convolution's window, unrolls fully or not at all."""
_MAX_WINDOW_AREA = 9
_MAX_UNROLLED_INSTRUCTIONS = 400
_MAX_FOLDED_ITERATIONS = 8
"""The axes in conditions and shifts are always unrolled, if they are this short together."""


def _nth_from_inside(eligible: Array, n: Array) -> Array:
    """Returns the n-th true axis of ``[candidate, axis]`` from the end, or the first, or -1."""
    from_inside = np.cumsum(eligible[:, ::-1], axis=1)[:, ::-1] - 1
    is_chosen = eligible & (from_inside == np.minimum(n, eligible.sum(axis=1) - 1)[:, None])
    return np.where(is_chosen, np.arange(eligible.shape[1]), -1).max(axis=1, initial=-1)


class RegisterTileRule(Rule):
    def __init__(self, context: Context, number: int) -> None:
        super().__init__(context, number)
        stage, self._folded = self.stage, list[int]()
        for axis in sorted(stage.tested_axes, key=stage.extents.__getitem__):
            iterations = math.prod(stage.extents[n] for n in (*self._folded, axis))
            if iterations <= _MAX_FOLDED_ITERATIONS and (stage.commutes or stage.is_spatial[axis]):
                self._folded.append(axis)
        self._overlapping = np.zeros(len(stage.extents), bool)
        """The axes along which neighbouring instances load some of the same elements."""
        for region in (region for region in stage.regions if not region.is_written):
            self._overlapping |= region.coefficients[region.highest > region.lowest].any(axis=0)
        self._max_copies = int(_MAX_UNROLLED_INSTRUCTIONS / instructions_in(stage.work, 1))

    def knobs(self) -> list[Knob]:
        stage = self.stage
        if not stage.reduction_axes:
            rows = [Knob("rows", _STENCIL_ROWS, default=1)] * bool(self._overlapping.any())
            return [Knob("vectors", (1, 2, 4)), *rows]
        row_axes = min(max(len(stage.spatial_axes), 1), 4)
        return [
            Knob("vectors", _VECTORS),
            Knob("row axis", tuple(range(row_axes))),
            Knob("rows", tuple(rows for rows in _ROWS if rows < self.context.cpu.registers)),
            Knob("columns", _COLUMNS if row_axes > 1 else (1,), default=1),
            Knob("unroll", (1, 2, 4)),
            Knob("unroll window", (0, 1) if self._window() else (0,), default=0),
        ]

    def _window(self) -> list[int]:
        """Returns the last two reduction axes, if they are short enough to unroll together."""
        axes = self.stage.reduction_axes[-2:]
        is_small = math.prod(self.stage.extents[axis] for axis in axes) <= _MAX_WINDOW_AREA
        return axes if len(axes) == 2 and is_small else []

    def _unrolled_terms(self, knob: KnobReader, tilings: Tilings, tile: Array) -> None:
        stage, unroll = self.stage, knob("unroll", 1)
        last = next((n for n in reversed(stage.reduction_axes) if n not in self._folded), None)
        if last is not None:
            is_window = stage.extents[last] <= _MAX_WINDOW
            tile[:, last] = np.where(unroll > 1, stage.extents[last], 1) if is_window else unroll
        for axis in self._window():
            tile[knob("unroll window", 0) == 1, axis] = stage.extents[axis]
        is_dot = tilings.dot_length > 1
        tile[is_dot, stage.reduction_axes[-1]] = tilings.dot_length[is_dot]

    def decide(self, knob: KnobReader, tilings: Tilings, others: Sequence[Tilings]) -> None:
        stage, is_vector = self.stage, tilings.mask(tilings.vector_axis)
        # A symbolic axis gets whole vectors, which also suit the sizes near the one in focus.
        extents = np.tile(np.array(stage.extents_in_focus, np.int64), (len(is_vector), 1))
        whole_vectors = ceildiv(extents, stage.lanes) * stage.lanes
        extents = np.where(is_vector & stage.is_symbolic, whole_vectors, extents)
        tile, is_folded = np.ones_like(extents), np.isin(range(len(stage.extents)), self._folded)
        lanes = stage.lanes * tilings.lane_terms
        width = np.minimum(knob("vectors", 1) * lanes, at_axis(extents, tilings.vector_axis, 1))
        if stage.reduction_axes:
            self._unrolled_terms(knob, tilings, tile)
            # Heavy arithmetic gains nothing from many copies, and takes long to compile.
            terms = np.where(is_vector, 1, tile).prod(axis=1) // tilings.dot_length
            most = np.minimum(self.context.cpu.registers, self._max_copies // terms)
            width = np.minimum(width, np.maximum(most, 1) * lanes)
            free = most // ceildiv(width, lanes)
            eligible = stage.is_spatial & ~is_vector & ~is_folded & (extents > 1)
            row = _nth_from_inside(eligible, knob("row axis", 0))
            column = _nth_from_inside(eligible & ~tilings.mask(row), np.zeros_like(row))
            rows = np.minimum(np.clip(free, 1, knob("rows", 1)), at_axis(extents, row, 1))
            columns = np.clip(free // rows, 1, knob("columns", 1))
            tile = np.where(tilings.mask(row), rows[:, None], tile)
            tile = np.where(tilings.mask(column), columns[:, None], tile)
            tilings.row_axis = np.where(rows > 1, row, -1)
            tilings.column_axis = np.where(columns > 1, column, -1)
        elif self._overlapping.any():
            # A stencil's rows share loads. That gains little, so the code is kept smaller.
            eligible = self._overlapping & ~is_vector & ~is_folded & (extents > 1)
            row = _nth_from_inside(eligible, np.zeros(len(tile), np.int64))
            free = self._max_copies // 3 // ceildiv(width, lanes)
            rows = np.minimum(np.clip(free, 1, knob("rows", 1)), at_axis(extents, row, 1))
            tile = np.where(tilings.mask(row), rows[:, None], tile)
            tilings.row_axis = np.where(rows > 1, row, -1)
        tile = np.where(is_vector, width[:, None], np.where(is_folded, extents, tile))
        tilings.sizes[:, INNER] = np.minimum(tile, extents)

    def apply(self, sch: Schedule, nest: TiledNest, others: Sequence[TiledNest]) -> None:
        stage, vector = self.stage, nest.tilings.vector_axis[0]
        for part in nest.parts:
            if part.level == INNER:
                (sch.vectorize if part.axis == vector else sch.unroll)(part.loop)
        spatial = [part for part in nest.parts if stage.is_spatial[part.axis]]
        ends_in_vector = spatial and (spatial[-1].level, spatial[-1].axis) == (INNER, vector)
        if stage.epilogue and stage.has_reduction and ends_in_vector:
            sch.vectorize(sch.get_loops(stage.epilogue)[-1])
