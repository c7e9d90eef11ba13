"""Runs a stage inside the cache blocks of a later one, so that its result stays in cache.

Each stage decides for itself. It joins the host of its readers, or its reader if that has no host,
and computes there what one block reads, with any halo. It is still tiled by its own knobs.
"""

from collections.abc import Sequence

import numpy as np

from tilewright.cost_model.cpu.tilings import NO_HOST, OUTER, Tilings
from tilewright.primitives.schedule import Schedule

from ...base import Knob
from ...staged_space import KnobReader
from .base import Rule, TiledNest

ATTACHED = "attached"


class AttachmentRule(Rule):
    """The wish for a host. It is known early, so that a host can size its blocks for its guests."""

    def knobs(self) -> list[Knob]:
        has_hosts = bool(self.context.regions.hosts[self.number])
        return [Knob(ATTACHED, (0, 1), default=0)] if has_hosts else []

    def decide(self, knob: KnobReader, tilings: Tilings, others: Sequence[Tilings]) -> None:
        tilings.wants_host = knob(ATTACHED, 0) == 1


class PlacementRule(Rule):
    def decide(self, knob: KnobReader, tilings: Tilings, others: Sequence[Tilings]) -> None:
        regions, limits = self.context.regions, tilings.nest.extents
        readers, outer = regions.readers[self.number], set(self.stage.outer_loops[:1])
        tilings.is_result_local = bool(outer and readers) and all(
            n > self.number and outer == set(self.context.stages[n].outer_loops[:1])
            for n in readers
        )
        for number, region in regions.hosts[self.number].items():
            host = others[number]
            joins = tilings.wants_host & (host.host == NO_HOST) & (host.tasks > 1)
            for reader in set(regions.readers[self.number]) - {number}:
                joins &= others[reader].host == number
            is_divided = (host.sizes[:, OUTER] > 1) & host.nest.is_spatial
            if regions.writes_argument(self.number):
                # Two threads must not write the same element of an argument.
                joins &= ~(is_divided & ~region.steps.any(axis=0)).any(axis=1)
            if not joins.any():
                continue
            block, is_divided = host.block[joins], is_divided[joins]
            extents = region.extents(block, limits).astype(np.int64)
            moves = (is_divided * block)[:, None] * region.steps
            is_aligned = (moves % extents[..., None] == 0).all(axis=2) & (region.low == 0)
            tilings.host[joins], tilings.extents[joins] = number, extents
            tilings.is_moving[joins] = moves.any(axis=2) & (extents < limits)
            tilings.is_aligned[joins] = is_aligned | ~tilings.is_moving[joins]

    def apply(self, sch: Schedule, nest: TiledNest, others: Sequence[TiledNest]) -> None:
        if (host := nest.tilings.host[0]) != NO_HOST:
            nest.enclosing = others[host].block_loops[-1]
            sch.compute_nest_at(self.stage.block, nest.enclosing)
