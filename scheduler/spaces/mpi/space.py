"""The built-in MPI space: a list of plans, each with a time estimated from a few of its ranks."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product, zip_longest

import numpy as np
from tvm import tirx

from tilewright.cost_model import mpi
from tilewright.cost_model.mpi import Rates
from tilewright.primitives.distribution import MAX_PANELS
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs import ir
from tilewright.programs.analysis.footprints import Footprint, footprints_of
from tilewright.programs.analysis.time_loops import iterations_of
from tilewright.programs.dtypes import Array
from tilewright.programs.errors import ScheduleError, TargetError, warn
from tilewright.programs.grid_axes import plain_axes
from tilewright.programs.program import Program
from tilewright.programs.sharding import pinned_layouts
from tilewright.targets.mpi.planning.global_plan import GlobalPlan
from tilewright.targets.mpi.planning.local_programs import USE_TUNED_SCHEDULES
from tilewright.targets.mpi.planning.mapping import NestMapping
from tilewright.targets.mpi.planning.rank_scripts import build_script
from tilewright.targets.mpi.planning.regions import RankGrid
from tilewright.targets.mpi.runtime.operations import RankScript, total_bytes

from ..base import Knob, Space
from ..nests import with_separate_nests
from .layout_search import LayoutSearch
from .mappings import MAX_IMBALANCE
from .streams import Streams, choices_of_streams

_PLANS_PER_LINK, _PLANS_WITH_PANELS = 12, 2
_NESTS_PER_LINK, _KERNELS_IN_VARIANTS = 200, 1000
"""A long program gets fewer plans, since each takes longer to derive."""
_PANELS_TO_EXTRAPOLATE = 16
_ABOUT_AS_FAST, _ABOUT_AS_LEAN = 1.03, 1.05
_MAX_RANKS_ESTIMATED, _MAX_RANKS_CHECKED = 6, 64
_LINKS = (Rates(), Rates(latency=5e-5, bandwidth=1e7))
"""The real link is measured only later, so the space has the best plans for both extremes."""


@dataclass(frozen=True, eq=False)
class CandidatePlan:
    mappings: tuple[NestMapping, ...]
    global_plan: GlobalPlan
    first_runs: Sequence[int]
    """The position of each nest's first run. In a time loop, its later runs are mapped alike."""
    constants: Collection[str]

    def _script(self, rank: int) -> RankScript:
        return build_script(self.global_plan, rank).holding(self.constants)

    @cached_property
    def scripts_by_rank(self) -> dict[int, RankScript]:
        """The scripts of a call on all ranks of a small grid, or on two ranks of a large one.

        One of the two is rank 0, which gets the largest piece of every uneven cut.
        """
        count = self.global_plan.grid.count
        ranks = range(count) if count <= _MAX_RANKS_ESTIMATED else (0, count // 2 + count // 5)
        return {rank: self._script(rank) for rank in ranks}

    @property
    def scripts(self) -> list[RankScript]:
        return list(self.scripts_by_rank.values())

    @property
    def peak_bytes(self) -> int:
        return max(script.peak_bytes for script in self.scripts)

    @cached_property
    def _peak_of_all_ranks(self) -> int:
        ranks = self.global_plan.grid.sample(_MAX_RANKS_CHECKED).ranks.tolist()
        return max(self._script(rank).peak_bytes for rank in ranks)

    def peak_near(self, limit: float) -> int:
        """Returns the most memory of a rank, from all ranks if the limit is close enough to matter.

        With uneven cuts, a rank may have to copy a panel that the sampled ones use in place.
        """
        workspace = max(script.workspace_bytes for script in self.scripts)
        is_close = self.peak_bytes <= limit < self.peak_bytes + workspace
        is_sampled = len(self.scripts) < self.global_plan.grid.count
        return self._peak_of_all_ranks if is_close and is_sampled else self.peak_bytes

    @property
    def moved_bytes(self) -> int:
        return max(total_bytes(side) for s in self.scripts for side in (s.sent, s.received))

    @property
    def moved_buffers(self) -> int:
        return len({view.allocation.name for script in self.scripts for view in script.received})

    def seconds(self, rates: Rates) -> float:
        pairs = self.scripts_by_rank.items()
        return max(mpi.estimate_time(script, rates, rank).seconds for rank, script in pairs)

    @property
    def name(self) -> str:
        """The value of the ``plan`` knob, which tuning records store."""
        return "; ".join(
            f"{[plain_axes(axes) for axes in m.sharding]}"
            + f" {m.panels} panels of {m.streamed_loop}" * (m.panels > 1)
            + " overlapped" * (m.panels > 1 and m.lookahead > 0)
            + f" by {m.lookahead}" * (m.lookahead > 1)
            for m in (self.mappings[n] for n in self.first_runs)
        )


def _warn_of_long_time_loops(nests: Sequence[Footprint], grid: RankGrid) -> None:
    """Warns of a loop that was too long to unroll, if that leaves most of the work unshared."""
    total = sum(nest.operations for nest in nests)
    for nest in (n for n in nests if not n.shareable_loops and n.operations > total / 2):
        if grid.count > 1 and nest.loops and len(ir.collect(nest.stmt, tirx.For)) > 1:
            try:
                iterations_of(nest.loops[0])
            except ScheduleError as error:
                warn(f"every rank repeats all of {nest.block}, since the search {error}")


class MpiSpace(Space):
    """Has one knob, which picks a plan from those that are balanced and fit in memory."""

    name = "mpi"

    def __init__(self, program: Program, grid: RankGrid, memory: int | None, rates: Rates) -> None:
        self._program, self._grid, self.rates = program, grid, rates
        self._start = with_separate_nests(Schedule(program))
        self._nests = footprints_of(scheduled_func(self._start), unroll_time_loops=True)
        self._first_runs = sorted(
            {nest.block: n for n, nest in [*enumerate(self._nests)][::-1]}.values()
        )
        _warn_of_long_time_loops(self._nests, grid)
        self._pinned = pinned_layouts(program.func)
        self._found: dict[tuple[NestMapping, ...], CandidatePlan] = {}
        limit = math.inf if memory is None else memory
        rankings = self._add_plain_plans(rates)
        fitting = (plan for plan in rankings[0] if self._add_fitting(plan, limit))
        promising = [
            plan for plans in (fitting, *rankings) for plan in islice(plans, _PLANS_WITH_PANELS)
        ]
        self._add_overlapped(promising)
        found = self._found.values()
        self.candidates = [candidate for candidate in found if candidate.peak_near(limit) <= limit]
        if not self.candidates:
            least = min(candidate.peak_near(limit) for candidate in found)
            raise TargetError(
                f"{program.name} needs at least {least:,} bytes on a rank of "
                f"the grid {grid}; the limit is {memory:,}."
            )
        self.knobs = [Knob("plan", tuple(candidate.name for candidate in self.candidates))]
        self.set_rates(rates)

    def _add(self, mappings: tuple[NestMapping, ...]) -> CandidatePlan:
        if mappings not in self._found:
            plan = GlobalPlan(
                self._program.arguments, self._nests, mappings, self._pinned, self._grid
            )
            self._found[mappings] = CandidatePlan(
                mappings, plan, self._first_runs, self._program.constant_names
            )
        return self._found[mappings]

    def imbalance(self, candidate: CandidatePlan) -> float:
        """Returns the busiest rank's arithmetic as a multiple of an even division."""
        total = sum(nest.operations for nest in self._nests)
        return float(candidate.global_plan.flop_counts.max() * self._grid.count / max(total, 1))

    def _add_plain_plans(self, rates: Rates) -> list[list[CandidatePlan]]:
        """Adds the balanced plans without panels. Returns them for each link, fastest first."""
        program, links = self._program, dict.fromkeys((rates, *_LINKS))
        search = LayoutSearch(program.arguments, self._nests, self._pinned, self._grid)
        count = min(max(_NESTS_PER_LINK // len(self._nests), 1), _PLANS_PER_LINK)
        # Constants move only once, but plans in which they stay take less memory.
        for link, free in product(links, dict.fromkeys([tuple(program.constant_names), ()])):
            for shardings in search.best(link.on_slowest_link, free)[:count]:
                self._add(tuple(map(NestMapping, shardings)))
        allowed = max(MAX_IMBALANCE, min(map(self.imbalance, self._found.values())))
        self._found = {key: c for key, c in self._found.items() if self.imbalance(c) <= allowed}
        return [sorted(self._found.values(), key=lambda c: c.seconds(link)) for link in links]

    def _streams(self, plain: CandidatePlan) -> list[Streams]:
        moves_data = any(script.transfers for script in plain.scripts)
        return list(choices_of_streams(self._nests, plain.mappings, self._grid)) * moves_data

    def _add_overlapped(self, plans: Iterable[CandidatePlan]) -> None:
        """Adds variants whose panels hide transfers: the coarsest first, up to a limit."""
        choices = [streams for plan in dict.fromkeys(plans) for streams in self._streams(plan)]
        variants = (m for row in zip_longest(*map(Streams.for_speed, choices)) for m in row if m)
        kernels = 0
        for mappings in variants:
            kernels += sum(mapping.panels for mapping in mappings)
            if kernels <= _KERNELS_IN_VARIANTS:
                self._add(mappings)

    def _add_fitting(self, plain: CandidatePlan, limit: float) -> bool:
        """Adds variants with the fewest panels that fit in memory. Returns whether any does."""
        fits = plain.peak_near(limit) <= limit
        if fits or total_bytes(plain.scripts[0].arguments.values()) > limit:
            return fits
        for streams in self._streams(plain):
            finest = min(streams.shortest, MAX_PANELS)
            for lookahead in (0, 1):
                count, peaks = 1, list[int]()
                while count < finest and not (peaks and peaks[-1] <= limit):
                    count = min(2 * count, finest)
                    peaks.append(self._add(streams.in_panels(count, lookahead)).peak_near(limit))
                    # Twice the panels save half as much again, so all finer ones save this much.
                    if count >= _PANELS_TO_EXTRAPOLATE and 2 * peaks[-1] - peaks[-2] > limit:
                        break
                if peaks[-1] > limit:
                    break
                fits = True
        return fits

    def set_rates(self, rates: Rates) -> None:
        """Recomputes the features and estimates of all plans for these rates."""
        self.rates = rates
        described = [mpi.describe(plan.scripts_by_rank, rates) for plan in self.candidates]
        self.trends = [mpi.TRENDS.get(name, 0) for name in described[0]]
        self._features = np.array([list(features.values()) for features in described], np.float32)
        self.estimates = np.array([candidate.seconds(rates) for candidate in self.candidates])

    def predicted_best(self) -> Schedule:
        return self.build(np.array([self.first_pick]))

    @property
    def first_pick(self) -> int:
        """The number of the fastest plan, or of one about as fast that moves less.

        Estimates leave out that transfers compete for links, and that ranks wait for each other.
        """
        is_close = self.estimates <= self.estimates.min() * _ABOUT_AS_FAST
        moved = np.array([candidate.moved_bytes for candidate in self.candidates])
        is_lean = is_close & (moved <= moved[is_close].min() * _ABOUT_AS_LEAN)
        buffers = np.array([candidate.moved_buffers for candidate in self.candidates])
        return int(np.lexsort((self.estimates, buffers, ~is_lean))[0])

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
        for n in self._first_runs:
            nest, mapping = self._nests[n], self.candidates[vector[0]].mappings[n]
            loops = sch.get_loops(nest.block)[nest.depth :]
            for level, axes in enumerate(mapping.sharding):
                # Distributing over no axes keeps a nest whole, which propagation might cut.
                if axes or (level == 0 and not any(mapping.sharding) and not nest.obstacles[0]):
                    sch.distribute(loops[level], plain_axes(axes))
            if mapping.streamed_loop is not None:
                overlap = mapping.lookahead if mapping.lookahead > 1 else bool(mapping.lookahead)
                sch.stream(loops[mapping.streamed_loop], mapping.panels, overlap)
        sch.annotate(self._nests[0].block, USE_TUNED_SCHEDULES, 1)
        return sch
