"""Groups the register tiles along each axis into blocks, for the caches and for the threads."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.cost_model.cpu.tilings import INNER, MIDDLE, NO_HOST, OUTER, Tilings
from tilewright.cost_model.loop_nest import ceildiv
from tilewright.programs.dtypes import Array

from ...base import Knob
from ...staged_space import KnobReader
from .base import Context, Rule

_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 4096)
_MIN_TERMS_IN_A_BLOCK = 32


class CacheBlocksRule(Rule):
    def __init__(self, context: Context, number: int) -> None:
        super().__init__(context, number)
        stage = self.stage
        self._axes = {f"blocks {axis}": axis for axis in stage.spatial_axes}
        if axes := stage.reduction_axes:
            # Unless the terms commute, a block of any axis but the first would change their order.
            longest = max(axes, key=stage.extents.__getitem__)
            self._axes["depth blocks"] = longest if stage.commutes else axes[0]

    def knobs(self) -> list[Knob]:
        stage, threads, knobs = self.stage, self.context.cpu.threads, []
        terms = math.prod(stage.extents[stage.spatial_count :])
        for name, axis in self._axes.items():
            extent = stage.extents[axis]
            if stage.is_spatial[axis]:
                counts = {*_COUNTS, *(threads * count for count in _COUNTS[:4])}
                # A block of one row is the smallest, whatever the number of rows.
                counts = {count for count in counts if count <= extent} | {min(extent, _COUNTS[-1])}
            else:
                most = max(min(extent, terms // _MIN_TERMS_IN_A_BLOCK), 1)
                counts = {count for count in _COUNTS if count <= most}
            knobs.append(Knob(name, tuple(sorted(counts)), extent))
        return knobs

    def _unit(self, tilings: Tilings, others: Sequence[Tilings]) -> Array:
        """Returns a length for each axis that holds whole tiles of this stage and of its guests."""
        unit = tilings.sizes[:, INNER].copy()
        for number, hosts in enumerate(self.context.regions.hosts):
            guest = others[number]
            if (region := hosts.get(self.number)) is not None and guest.nest.factors:
                is_exact = (region.steps == 1) & (region.low == region.high)[:, None]
                for axis, own in zip(*np.nonzero(is_exact), strict=True):
                    tile = np.where(guest.wants_host, guest.sizes[:, INNER, axis], 1)
                    unit[:, own] = np.lcm(unit[:, own], tile)
        return np.where((tilings.host == NO_HOST)[:, None], unit, tilings.sizes[:, INNER])

    def decide(self, knob: KnobReader, tilings: Tilings, others: Sequence[Tilings]) -> None:
        extents, counts = tilings.extents, np.ones_like(tilings.extents)
        unclipped = self._unit(tilings, others)
        tile = tilings.sizes[:, INNER] = np.minimum(tilings.sizes[:, INNER], extents)
        for name, axis in self._axes.items():
            counts[:, axis] = knob(name, 1)
        # A host's blocks already divide the work. Inside one, blocks only bound the packed copies.
        has_copies = self.stage.reduction_axes and any(f.is_packable for f in self.stage.factors)
        is_guest = (tilings.host != NO_HOST)[:, None]
        counts[tilings.is_moving | (is_guest & (not has_copies))] = 1
        unit, tiles = self._unit(tilings, others), ceildiv(extents, tile)
        middle = ceildiv(ceildiv(extents, unit), counts) * (unit // tile)
        if (stage := self.stage).is_symbolic.any():
            # There the knob divides the nominal extent, so a block is as long at every size.
            block = ceildiv(ceildiv(np.array(stage.extents), unclipped), counts) * unclipped
            is_whole = (counts == 1) | (block >= stage.extents_in_focus)
            middle = np.where(stage.is_symbolic, np.where(is_whole, tiles, block // tile), middle)
        middle = np.minimum(middle, tiles)
        tilings.sizes[:, OUTER], tilings.sizes[:, MIDDLE] = ceildiv(tiles, middle), middle
        tilings.is_aligned &= ~tilings.is_moving | (extents % tile == 0)
