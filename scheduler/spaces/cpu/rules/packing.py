"""Copies the factors of a stage into the order in which its loops read them.

That is the rule for layouts: it blocks channels, transposes, unfolds windows and pads. A factor
with arithmetic, such as a masked or a decoded operand, is computed on its way into the copy.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby

import numpy as np

from tilewright.cost_model.cpu.hardware import CACHE_LINE_BYTES
from tilewright.cost_model.cpu.tilings import (
    INNER,
    OUTER,
    PACKED_BLOCK,
    PACKED_WHOLE,
    UNPACKED,
    Tilings,
)
from tilewright.cost_model.loop_nest import ReusedFactor, at_axis
from tilewright.primitives.core.handles import Block, Loop
from tilewright.primitives.schedule import Schedule
from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.size_ranges.extents import nominal_extent

from ...base import Knob
from ...nests import parallelize_together
from ...staged_space import KnobReader
from .base import Context, Rule, SplitLoop, TiledNest

_PLACES = ("none", "whole", "block", "panel")
"""The values of a "pack" knob, in the order of UNPACKED and the PACKED constants."""
_TASKS_OF_A_COPY = 32
"""The outer loops of a whole copy are fused until the threads have this many iterations."""


class PackingRule(Rule):
    def __init__(self, context: Context, number: int) -> None:
        super().__init__(context, number)
        stage = self.stage
        # Packing pays for a factor that moves with the reduction.
        self._names = {
            n: f"pack {'factor ' * (factor.work is not None)}{factor.operands[0]}"
            for n, factor in enumerate(stage.factors)
            if factor.is_packable and factor.uses[stage.reduction_axes].any() and stage.commutes
        }

    def knobs(self) -> list[Knob]:
        return [Knob(name, _PLACES, default="none") for name in self._names.values()]

    def _may_pack_whole(
        self, factor: ReusedFactor, tilings: Tilings, others: Sequence[Tilings]
    ) -> Array:
        """Whether all of a factor exists before the nest, and its copy would not be far larger."""
        operands = [self.stage.operands[n] for n in factor.operands]
        is_decoded = factor.work and numpy_type(factor.dtype).itemsize > operands[0].itemsize
        allowed = np.full(len(tilings.host), not is_decoded and not self.stage.outer_loops)
        for other, written in zip(others, self.context.regions.writes, strict=True):
            if any(operand.buffer in written for operand in operands):
                allowed &= ~other.wants_host
        return allowed

    def decide(self, knob: KnobReader, tilings: Tilings, others: Sequence[Tilings]) -> None:
        stage = self.stage
        for n, name in self._names.items():
            factor, place = stage.factors[n], knob(name, UNPACKED)
            operand = stage.operands[factor.operands[0]]
            # A dot product reads each lane's terms from adjacent elements of the right type. Only
            # an operand that is broadcast to the lanes can have that layout without packing.
            is_in_place = operand.is_contiguous and n not in tilings.packed_types
            is_in_place &= at_axis(operand.strides, tilings.vector_axis, 0) == 0
            must_pack = (tilings.dot_length > 1) & ~is_in_place
            place = np.where(must_pack & (place == UNPACKED), PACKED_BLOCK, place)
            is_too_early = (place == PACKED_WHOLE) & ~self._may_pack_whole(factor, tilings, others)
            place = np.where(is_too_early, PACKED_BLOCK, place)
            # The copy's layout counts tiles from the start of each axis.
            place = np.where((tilings.is_aligned | ~factor.uses).all(axis=1), place, UNPACKED)
            tilings.dot_length = np.where(must_pack & (place == UNPACKED), 1, tilings.dot_length)
            tilings.packing[:, n] = place
        for n, factor in enumerate(stage.factors):
            for k, load in enumerate(stage.factors):
                if factor.work and load.work is None and load.operands[0] in factor.operands:
                    # A factor's sources are packed too only if that is free.
                    is_free = stage.operands[load.operands[0]].is_constant
                    is_kept = is_free & (tilings.packing[:, k] == PACKED_WHOLE)
                    tilings.packing[(tilings.packing[:, n] != UNPACKED) & ~is_kept, k] = UNPACKED

    def apply(self, sch: Schedule, nest: TiledNest, others: Sequence[TiledNest]) -> None:
        buffers = self.stage.buffers
        for n in np.flatnonzero(nest.tilings.packing[0] != UNPACKED).tolist():
            factor = self.stage.factors[n]
            source = buffers[factor.operands[0]]
            is_laid_out = source != self.stage.buffers[factor.operands[0]]
            copy = _Copy(sch, nest, n, source, is_laid_out)
            buffers[factor.operands[0]] = str(sch.get(copy.block).writes[0].source.name)
            copy.schedule()


def constant_layouts(tilings: Tilings, candidate: int) -> Iterator[Hashable]:
    """Yields for each constant that a call reads its name, and the order of its elements."""
    nest, sizes = tilings.nest, tilings.sizes[candidate]
    loops = sorted(np.ndindex(sizes.shape), key=lambda at: tilings.positions[candidate][at])
    for n, factor in enumerate(nest.factors):
        if factor.work is None and (operand := nest.operands[factor.operands[0]]).is_constant:
            kept = (at for at in loops if factor.uses[at[1]] and sizes[at] > 1)
            # Neighbouring loops of one axis are one dimension, and the outermost takes the rest.
            runs = [(axis, [*run]) for axis, run in groupby(kept, lambda at: at[1])]
            order = tuple((axis, int(sizes[run[-1][0] + 1 :, axis].prod())) for axis, run in runs)
            yield operand.buffer, order * int(tilings.packing[candidate, n] == PACKED_WHOLE)


class _Copy:
    """Packs one factor, and then reorders, vectorizes and parallelizes the loops of its copy."""

    def __init__(
        self, sch: Schedule, nest: TiledNest, number: int, source: str, is_laid_out: bool
    ) -> None:
        stage, tilings = nest.stage, nest.tilings
        factor, self._vector = stage.factors[number], tilings.vector_axis[0]
        self._sch, self._tilings, self._is_laid_out = sch, tilings, is_laid_out
        self._strides = strides = stage.operands[factor.operands[0]].strides
        self._is_whole = tilings.packing[0, number] == PACKED_WHOLE
        outside = [p for p in nest.parts if p.position <= tilings.pack_positions(number)[0]]
        loop = None if self._is_whole else outside[-1].loop if outside else nest.enclosing
        inside = nest.parts[len(outside) :]
        # ``pack`` lays the copy out in loop order. A factor that is broadcast to the lanes should
        # keep its contiguous rows, so the loops along those rows go innermost while it is packed.
        is_broadcast = self._vector >= 0 and not factor.uses[self._vector]
        self._keeps_rows = is_broadcast and strides[-1] == 1 and not is_laid_out
        last = len(strides) - 1
        self._row = [p for p in inside if self._keeps_rows and p.axis == last and p.level != OUTER]
        layout = [*(part for part in inside if part not in self._row), *self._row]
        if layout != inside:
            sch.reorder(*(part.loop for part in layout))
        dtype = tilings.packed_types.get(number)
        options = {"with_factor": True} if factor.work else {}
        self.block: Block = sch.pack(stage.block, source, loop, dtype, **options)
        if layout != inside:
            sch.reorder(*(part.loop for part in inside))
        self._itemsize = numpy_type(dtype or factor.dtype).itemsize
        self._parts = [p for p in layout if factor.uses[p.axis] and tilings.extents[0, p.axis] > 1]

    def _lane(self) -> int | None:
        """Returns the position among its loops of the one that is vectorized, if any."""
        lanes = (n for n, p in enumerate(self._parts) if (p.level, p.axis) == (INNER, self._vector))
        return len(self._parts) - 1 if self._keeps_rows else next(lanes, None)

    def _follow_source(self, loops: Sequence[Loop], parts: Sequence[SplitLoop]) -> None:
        """Copies in the order of the source, because the hardware prefetches along its rows."""
        keys = [(-abs(self._strides[part.axis]), part.level) for part in parts]
        if (order := sorted(range(len(parts)), key=keys.__getitem__)) != sorted(order):
            self._sch.reorder(*(loops[n] for n in order))

    def schedule(self) -> None:
        if not (parts := self._parts):
            return
        sch, strides, lane = self._sch, self._strides, self._lane()
        all_loops = sch.get_loops(self.block)
        loops = all_loops[-len(parts) :]
        is_transposing = lane is not None and strides[parts[lane].axis] != 1
        if lane is not None and not (is_transposing or self._is_whole or self._is_laid_out):
            self._follow_source(loops, parts[:lane])
        is_long = self._tilings.extents[0, -1] * self._itemsize > CACHE_LINE_BYTES
        if self._row and is_long and len(parts) > len(self._row):
            # Pad the rows. If their length were a power of two, all would map to the same sets.
            line = CACHE_LINE_BYTES // self._itemsize
            sch.storage_align(self.block, 0, -len(self._row) - 1, 2 * line, line)
        if lane is not None:
            sch.vectorize(loops[lane])
        if lane != len(parts) - 1 and parts[-1].level == INNER:
            sch.unroll(loops[-1])
        if self._is_whole and self._tilings.is_parallel[0]:
            count = len(parts) - 1 if lane is None else lane
            if is_transposing:
                # Transposing by shuffles takes several iterations along the source's rows at once,
                # so that loop must stay serial.
                count = max((n for n in range(count) if strides[parts[n].axis] == 1), default=count)
            outer = all_loops[: len(all_loops) - len(parts) + count]
            sizes = np.cumprod([nominal_extent(sch.get(loop).extent) for loop in outer])
            if chosen := outer[: 1 + int((sizes < _TASKS_OF_A_COPY).sum())]:
                parallelize_together(sch, chosen)
