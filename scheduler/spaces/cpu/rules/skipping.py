"""Skips the register tiles that a mask has emptied, and shares what is left evenly among threads.

The threads take equal runs of a parallel loop. In a triangular nest the later blocks are heavier,
so each thread gets every n-th block instead.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tilewright.cost_model.cpu.tilings import INNER, NO_HOST, OUTER, Tilings
from tilewright.cost_model.loop_nest import at_axis
from tilewright.primitives.core.cursor import find_block
from tilewright.primitives.core.refusals import NoEffectError
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs.algebra.masked_work import masked_work
from tilewright.programs.dtypes import Array

from ...staged_space import KnobReader
from ...structures import Structure
from .base import Rule, StageMask, TiledNest


def masks_of(structure: Structure) -> dict[int, StageMask]:
    func, masks = scheduled_func(structure.schedule), {}
    found = masked_work(func)
    for number, stage in enumerate(structure.stages):
        if (work := found.get(stage.block)) and (cursor := find_block(func, stage.block)):
            loops = cursor.all_loops[len(stage.outer_loops) :]
            axes = [n for n, loop in enumerate(loops) if loop.loop_var in work.loops]
            # Trimming an inner reduction loop, such as a padded window's, would take the tile out
            # of its registers.
            if set(axes).isdisjoint(stage.reduction_axes[1:]):
                masks[number] = StageMask(work.fraction, axes)
    return masks


class SkippingRule(Rule):
    """It has no knob, because skipping costs nothing. Its steps come after all others."""

    def decide(self, knob: KnobReader, tilings: Tilings, others: Sequence[Tilings]) -> None:
        if (masked := self.context.masks.get(self.number)) is not None:
            # A tile that the mask's edge crosses is computed in full.
            tiles = (tilings.sizes[:, INNER] - 1) / np.array(tilings.nest.extents)
            edge = tiles[:, masked.axes].sum(axis=1) / 2
            tilings.unmasked = np.minimum(masked.fraction + edge, 1)

    def apply(self, sch: Schedule, nest: TiledNest, others: Sequence[TiledNest]) -> None:
        hosts = [int(other.tilings.host[0]) for other in others]
        members = {self.number, *(n for n, host in enumerate(hosts) if host == self.number)}
        outer = self.stage.outer_loops[:1]
        # Stages that share their outer loops are trimmed together, by the last of them.
        sharing = [
            n for n, o in enumerate(others) if outer and outer[0] in set(o.stage.outer_loops[:1])
        ]
        is_last = hosts[self.number] == NO_HOST and self.number == max(sharing, default=self.number)
        if is_last and members.union(sharing) & self.context.masks.keys():
            # The step is refused if the tiles are so large that none is wholly masked.
            with suppress(NoEffectError):
                sch.skip_masked(self.stage.block)


class BalanceRule(Rule):
    def _uneven_axes(self, others: Sequence[Tilings]) -> Array:
        """Returns ``[candidate, axis]``: where the work of a block depends on its position."""
        uneven = np.zeros(others[self.number].extents.shape, bool)
        for number, masked in self.context.masks.items():
            if number == self.number:
                uneven[:, masked.axes] = True
            elif (region := self.context.regions.hosts[number].get(self.number)) is not None:
                uneven |= others[number].wants_host[:, None] & region.steps[masked.axes].any(axis=0)
        return uneven

    def decide(self, knob: KnobReader, tilings: Tilings, others: Sequence[Tilings]) -> None:
        if not self.context.masks or not self.stage.extents:
            return
        threads, blocks = self.context.cpu.threads, tilings.sizes[:, OUTER]
        uneven = self._uneven_axes(others) & self.stage.is_spatial & (blocks > 1)
        axis = np.where(uneven.any(axis=1) & (tilings.launches > 0), uneven.argmax(axis=1), -1)
        before = np.where(np.arange(blocks.shape[1]) < axis[:, None], blocks, 1).prod(axis=1)
        is_uneven = (axis >= 0) & (before % threads != 0)
        count = at_axis(blocks, axis, 1)
        tilings.interleaved_axis = np.where(is_uneven & (count > threads), axis, -1)
        tilings.imbalance = np.where(is_uneven, 1 + (threads - 1) / np.maximum(count, threads), 1)
        for number in self.context.regions.hosts[self.number]:
            joins = tilings.host == number
            tilings.imbalance[joins] = others[number].imbalance[joins]

    def apply(self, sch: Schedule, nest: TiledNest, others: Sequence[TiledNest]) -> None:
        axis = nest.tilings.interleaved_axis[0]
        for n, part in enumerate(nest.parts):
            if (part.level, part.axis) == (OUTER, axis):
                turn, thread = sch.split(part.loop, [None, self.context.cpu.threads])
                nest.parts[n] = replace(part, loop=turn)
                nest.parts.insert(0, replace(part, loop=thread))
                sch.reorder(*nest.block_loops)
                return
