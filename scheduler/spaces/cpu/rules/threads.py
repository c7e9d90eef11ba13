"""Divides the cache blocks of a stage among the threads, unless a loop around it already does."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.cost_model.cpu.tilings import OUTER, Tilings
from tilewright.primitives.schedule import Schedule
from tilewright.programs import ir

from ...base import Knob
from ...nests import parallelize_together
from ...staged_space import KnobReader
from .base import Rule, TiledNest


class ThreadsRule(Rule):
    @property
    def _parallel_outer_loop(self) -> int | None:
        loops = enumerate(self.stage.outer_loops)
        return next((n for n, loop in loops if loop.kind == ir.PARALLEL), None)

    def knobs(self) -> list[Knob]:
        may_fork = self.context.cpu.threads > 1 and self._parallel_outer_loop is None
        return [Knob("parallel", (0, 1) if may_fork else (0,))]

    def decide(self, knob: KnobReader, tilings: Tilings, others: Sequence[Tilings]) -> None:
        stage, ones = self.stage, np.ones(len(tilings.host))
        lanes = [stage.lanes if loop.kind == ir.VECTORIZED else 1 for loop in stage.outer_loops]
        pairs = zip(tilings.nest.outer_extents, lanes, strict=True)
        trips = [max(extent / n, 1) for extent, n in pairs]
        tilings.repeats = ones * math.prod(trips)
        if (outer := self._parallel_outer_loop) is not None:
            tilings.tasks, tilings.largest_share = ones * trips[outer], ones / trips[outer]
            tilings.is_parallel = ones > 0
            return
        tilings.tasks = tilings.sizes[:, OUTER, stage.is_spatial].prod(axis=1) * ones
        tilings.largest_share = (tilings.block / tilings.extents).prod(axis=1)
        tilings.is_parallel = (knob("parallel", 0) == 1) & (tilings.tasks > 1)
        tilings.launches = tilings.is_parallel * tilings.repeats
        for number in self.context.regions.hosts[self.number]:
            host, joins = others[number], tilings.host == number
            tilings.tasks[joins], tilings.launches[joins] = host.tasks[joins], 0
            tilings.largest_share[joins] = host.largest_share[joins]
            tilings.is_parallel[joins] = host.is_parallel[joins]
            # A partial block saves work only along the axes that the stage's region moves with.
            steps = self.context.regions.hosts[self.number][number].steps.any(axis=0)
            counts = np.where(steps, host.extents / host.block, -(-host.extents // host.block))
            tilings.repeats[joins] = counts[joins].prod(axis=1)

    def apply(self, sch: Schedule, nest: TiledNest, others: Sequence[TiledNest]) -> None:
        if nest.tilings.launches[0]:
            parallelize_together(sch, nest.block_loops)
