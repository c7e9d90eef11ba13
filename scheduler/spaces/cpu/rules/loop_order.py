"""Orders the loops into which the other rules split a stage's axes."""

from collections.abc import Sequence

import numpy as np

from tilewright.cost_model.cpu.tilings import INNER, MIDDLE, NO_HOST, OUTER, Tilings
from tilewright.primitives.schedule import Schedule

from ...base import Knob
from ...staged_space import KnobReader
from .base import Rule, SplitLoop, TiledNest


class LoopOrderRule(Rule):
    def knobs(self) -> list[Knob]:
        is_free = self.stage.reduction_axes or len(self.stage.spatial_axes) > 1
        return [Knob("vector outside", (0, 1) if is_free else (0,), default=0)]

    def decide(self, knob: KnobReader, tilings: Tilings, others: Sequence[Tilings]) -> None:
        """Each level lies wholly inside the one before it."""
        stage, count = self.stage, len(self.stage.extents)
        axes, level_span = np.arange(count), 2 * count + 5
        is_vector, is_row = tilings.mask(tilings.vector_axis), tilings.mask(tilings.row_axis)
        is_column, is_outside = (
            tilings.mask(tilings.column_axis),
            knob("vector outside", 0)[:, None],
        )
        tilings.positions[:, OUTER] = axes
        # MIDDLE: the other spatial axes, the rows, and then the reduction axes. The tile's inner
        # axis, which is its vector or else its column, is the first or the last spatial one.
        is_inner = is_vector & stage.is_spatial
        is_inner |= is_column & ~is_inner.any(axis=1, keepdims=True)
        spatial = np.where(is_row, count + 1, axes + 1)
        spatial = np.where(is_inner, np.where(is_outside, 0, count + 2), spatial)
        tilings.positions[:, MIDDLE] = level_span + np.where(
            stage.is_spatial, spatial, count + 3 + axes
        )
        # INNER: the unrolled terms, the rows, the columns, the vector, and a dot product's terms.
        inner = np.where(stage.is_spatial, count + axes, axes)
        for n, is_chosen in enumerate((is_row, is_column, is_vector)):
            inner = np.where(is_chosen, 2 * count + n, inner)
        if stage.reduction_axes:
            inner[tilings.dot_length > 1, stage.reduction_axes[-1]] = 2 * count + 3
        tilings.positions[:, INNER] = 2 * level_span + inner

    def apply(self, sch: Schedule, nest: TiledNest, others: Sequence[TiledNest]) -> None:
        """Splits each axis at the levels where it has more than one iteration, and reorders."""
        is_placed = nest.tilings.host[0] == NO_HOST or nest.enclosing is not None
        if nest.parts or not is_placed:
            return
        parts = []
        for axis, loop in enumerate(nest.loops):
            sizes, positions = nest.tilings.sizes[0, :, axis], nest.tilings.positions[0, :, axis]
            levels = [level for level, size in enumerate(sizes) if size > 1] or [OUTER]
            factors = [None, *(int(sizes[level]) for level in levels[1:])]
            loops = sch.split(loop, factors) if len(levels) > 1 else [loop]
            parts += [
                SplitLoop(o, n, axis, positions[n]) for o, n in zip(loops, levels, strict=True)
            ]
        nest.parts = sorted(parts, key=lambda part: part.position)
        if nest.parts != parts:
            sch.reorder(*(part.loop for part in nest.parts))
