"""The built-in MPI space: a list of plans, each with a time estimated from a few of its ranks."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.cost_model import mpi
from tilewright.cost_model.mpi import Rates
from tilewright.primitives.distribution import MAX_PANELS
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs.analysis.footprints import footprints_of
from tilewright.programs.dtypes import Array
from tilewright.programs.errors import TargetError
from tilewright.programs.grid_axes import plain_axes
from tilewright.programs.program import Program
from tilewright.programs.sharding import pinned_layouts
from tilewright.targets.mpi.planning.global_plan import GlobalPlan
from tilewright.targets.mpi.planning.mapping import NestMapping
from tilewright.targets.mpi.planning.rank_scripts import build_script
from tilewright.targets.mpi.planning.regions import RankGrid
from tilewright.targets.mpi.planning.sharded_program import USE_TUNED_SCHEDULES
from tilewright.targets.mpi.runtime.operations import RankScript, total_bytes

from ..base import Knob, Space
from ..nests import with_separate_nests
from .mappings import MAX_IMBALANCE, candidate_shardings
from .streams import choices_of_streams

_MAPPINGS_WITH_PANELS = 2
_MAX_RANKS_ESTIMATED = 6
_LINKS = (Rates(), Rates(latency=5e-5, bandwidth=1e7))
"""The real link is measured only later, so the space has the best plans for both extremes."""


@dataclass(frozen=True, eq=False)
class CandidatePlan:
    mappings: tuple[NestMapping, ...]
    global_plan: GlobalPlan

    @cached_property
    def scripts(self) -> list[RankScript]:
        """The scripts of all ranks of a small grid, or of two ranks of a large one.

        One of the two is rank 0, which gets the largest piece of every uneven cut.
        """
        count = self.global_plan.grid.count
        ranks = range(count) if count <= _MAX_RANKS_ESTIMATED else (0, count // 2 + count // 5)
        return [build_script(self.global_plan, rank) for rank in ranks]

    @property
    def peak_bytes(self) -> int:
        return max(script.peak_bytes for script in self.scripts)

    def seconds(self, rates: Rates) -> float:
        return max(mpi.estimate_time(script, rates).seconds for script in self.scripts)

    @property
    def name(self) -> str:
        """The value of the ``plan`` knob, which tuning records store."""
        return "; ".join(
            f"{[plain_axes(axes) for axes in m.sharding]}"
            + f" {m.panels} panels of {m.streamed_loop}" * (m.panels > 1)
            + " overlapped" * (m.panels > 1 and m.lookahead > 0)
            + f" by {m.lookahead}" * (m.lookahead > 1)
            for m in self.mappings
        )


def _most_promising(plans: list[CandidatePlan], rates: Rates, limit: float) -> list[CandidatePlan]:
    """Returns the fastest few plans that fit in memory, and a few faster ones that do not."""
    chosen = list[CandidatePlan]()
    for plan in sorted(plans, key=lambda plan: plan.seconds(rates))[: 6 * _MAPPINGS_WITH_PANELS]:
        if sum(other.peak_bytes <= limit for other in chosen) < _MAPPINGS_WITH_PANELS:
            chosen.append(plan)
    return chosen


class MpiSpace(Space):
    """Has one knob, which picks a plan from those that are balanced and fit in memory."""

    name = "mpi"

    def __init__(self, program: Program, grid: RankGrid, memory: int | None, rates: Rates) -> None:
        self._program, self._grid, self.rates = program, grid, rates
        self._start = with_separate_nests(Schedule(program))
        self._nests = footprints_of(scheduled_func(self._start))
        self._pinned = pinned_layouts(program.func)
        mappings = candidate_shardings(self._nests, self._pinned, grid)
        plain = [self._candidate(tuple(map(NestMapping, mapping))) for mapping in mappings]
        allowed = max(MAX_IMBALANCE, min(map(self.imbalance, plain)))
        plain = [c for c in plain if self.imbalance(c) <= allowed]
        plain.sort(key=lambda candidate: candidate.seconds(rates))
        limit = math.inf if memory is None else memory
        found = list(plain)
        promising = [c for link in (rates, *_LINKS) for c in _most_promising(plain, link, limit)]
        for candidate in dict.fromkeys(promising):
            found += self._streamed_variants(candidate, limit)
        found = list({candidate.mappings: candidate for candidate in found}.values())
        self.candidates = [candidate for candidate in found if candidate.peak_bytes <= limit]
        if not self.candidates:
            raise TargetError(
                f"{program.name} needs at least {min(c.peak_bytes for c in found):,} bytes on a "
                f"rank of the grid {grid}; the limit is {memory:,}."
            )
        self.knobs = [Knob("plan", tuple(candidate.name for candidate in self.candidates))]
        self.set_rates(rates)

    def _candidate(self, mappings: tuple[NestMapping, ...]) -> CandidatePlan:
        plan = GlobalPlan(self._program.arguments, self._nests, mappings, self._pinned, self._grid)
        return CandidatePlan(mappings, plan)

    def imbalance(self, candidate: CandidatePlan) -> float:
        """Returns the busiest rank's arithmetic as a multiple of an even division."""
        total = sum(nest.operations for nest in self._nests)
        return float(candidate.global_plan.flop_counts.max() * self._grid.count / max(total, 1))

    def _streamed_variants(self, plain: CandidatePlan, limit: float) -> Iterator[CandidatePlan]:
        """Yields variants of a plan whose large reductions fetch their operands in panels.

        While the plan exceeds the memory limit, ever finer panels are tried too.
        """
        if not any(script.transfers for script in plain.scripts):
            return
        shard_bytes = total_bytes(plain.scripts[0].arguments.values())
        for streams in choices_of_streams(self._nests, plain.mappings, self._grid):
            yield from map(self._candidate, streams.for_speed())
            count, finest = 2, min(streams.shortest, MAX_PANELS)
            while shard_bytes < limit < plain.peak_bytes and count <= finest:
                yield self._candidate(streams.in_panels(count, 0))
                yield (overlapped := self._candidate(streams.in_panels(count, 1)))
                if overlapped.peak_bytes <= limit:
                    break
                count *= 2

    def set_rates(self, rates: Rates) -> None:
        """Recomputes the features and estimates of all plans for these rates."""
        self.rates = rates
        described = [mpi.describe(candidate.scripts, rates) for candidate in self.candidates]
        self.trends = [mpi.TRENDS.get(name, 0) for name in described[0]]
        self._features = np.array([list(features.values()) for features in described], np.float32)
        self.estimates = np.array([candidate.seconds(rates) for candidate in self.candidates])

    def predicted_best(self) -> Schedule:
        return self.build(np.array([self.estimates.argmin()]))

    def schedule_keys(self, vectors: Array) -> list[bytes]:
        return [vector.tobytes() for vector in vectors]

    def closest_vector(self, decisions: Mapping[str, object], fallback: Array) -> Array:
        """Ignores the decisions for another shape, since the best plan changes with the shape."""
        return fallback

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        return np.resize(rng.permutation(len(self.candidates)), (count, 1))

    def describe(self, vectors: Array) -> tuple[Array, Array]:
        return self._features[vectors[:, 0]], self.estimates[vectors[:, 0]]

    def build(self, vector: Array) -> Schedule:
        sch = self._start.copy()
        for nest, mapping in zip(self._nests, self.candidates[vector[0]].mappings, strict=True):
            loops = sch.get_loops(nest.block)
            for level, axes in enumerate(mapping.sharding):
                # Distributing over no axes keeps a nest whole, which propagation might cut.
                if axes or (level == 0 and not any(mapping.sharding) and not nest.obstacles[0]):
                    sch.distribute(loops[level], plain_axes(axes))
            if mapping.streamed_loop is not None:
                overlap = mapping.lookahead if mapping.lookahead > 1 else bool(mapping.lookahead)
                sch.stream(loops[mapping.streamed_loop], mapping.panels, overlap)
        sch.annotate(self._nests[0].block, USE_TUNED_SCHEDULES, 1)
        return sch
