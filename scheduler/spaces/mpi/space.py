"""The built-in MPI space: a list of plans, each priced on a few of its ranks."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.cost_model import mpi
from tilewright.cost_model.loop_nest import Array
from tilewright.cost_model.mpi import Rates
from tilewright.primitives.distribution import MOST_PANELS
from tilewright.primitives.schedule import Schedule, function_of
from tilewright.programs.analysis.footprints import REDUCES, footprints_of
from tilewright.programs.errors import TargetError
from tilewright.programs.grid_axes import as_written
from tilewright.programs.program import Program
from tilewright.programs.sharding import pinned_layouts
from tilewright.targets.mpi.planning.global_plan import GlobalPlan
from tilewright.targets.mpi.planning.mapping import Spread
from tilewright.targets.mpi.planning.rank_scripts import script_of
from tilewright.targets.mpi.planning.regions import RankGrid
from tilewright.targets.mpi.planning.sharded_program import TUNED_SHARES
from tilewright.targets.mpi.runtime.operations import Script

from ..base import Knob, Space
from ..stages import separated
from .mappings import MOST_UNEVEN, mappings_of

_MAPPINGS_WITH_PANELS = 4
_MOST_RANKS_PRICED = 6
_SHALLOWEST_PANEL = 32


@dataclass(frozen=True)
class Candidate:
    spreads: tuple[Spread, ...]
    outline: GlobalPlan

    @cached_property
    def scripts(self) -> list[Script]:
        """Those of every rank of a small grid. On a large one, the first has the longest shares."""
        count = self.outline.grid.count
        ranks = range(count) if count <= _MOST_RANKS_PRICED else (0, count // 2 + count // 5)
        return [script_of(self.outline, rank) for rank in ranks]

    @property
    def peak_bytes(self) -> int:
        return max(script.peak_bytes for script in self.scripts)

    def seconds(self, rates: Rates) -> float:
        return max(mpi.price(script, rates).seconds for script in self.scripts)

    @property
    def name(self) -> str:
        return "; ".join(
            f"{[as_written(axes) for axes in s.cuts]}"
            + f" {s.panels} panels of {s.streamed}{' overlapped' * s.overlaps}" * (s.panels > 1)
            for s in self.spreads
        )


class MpiSpace(Space):
    name = "mpi"

    def __init__(self, program: Program, grid: RankGrid, memory: int | None, rates: Rates) -> None:
        self._program, self._grid, self.rates = program, grid, rates
        self._start = separated(Schedule(program))
        self._nests = footprints_of(function_of(self._start))
        self._pinned = pinned_layouts(program.func)
        mappings = mappings_of(self._nests, self._pinned, grid)
        plain = [self._candidate(tuple(map(Spread, mapping))) for mapping in mappings]
        allowed = max(MOST_UNEVEN, min(map(self.unevenness, plain)))
        plain = [c for c in plain if self.unevenness(c) <= allowed]
        plain.sort(key=lambda candidate: candidate.seconds(rates))
        limit = math.inf if memory is None else memory
        found = list(plain)
        for n, candidate in enumerate(plain):
            fitting = sum(c.peak_bytes <= limit for c in plain[:n])
            if fitting < _MAPPINGS_WITH_PANELS and n < 3 * _MAPPINGS_WITH_PANELS:
                found += self._in_panels(candidate, limit)
        self.candidates = [candidate for candidate in found if candidate.peak_bytes <= limit]
        if not self.candidates:
            raise TargetError(
                f"{program.name} needs at least {min(c.peak_bytes for c in found):,} bytes on a "
                f"rank of the grid {grid}; the limit is {memory:,}."
            )
        self.knobs = [Knob("plan", tuple(candidate.name for candidate in self.candidates))]
        self.set_rates(rates)

    def _candidate(self, spreads: tuple[Spread, ...]) -> Candidate:
        arguments = self._program.arguments
        return Candidate(
            spreads, GlobalPlan(arguments, self._nests, spreads, self._pinned, self._grid)
        )

    def unevenness(self, candidate: Candidate) -> float:
        total = sum(nest.operations for nest in self._nests)
        return float(candidate.outline.operations.max() * self._grid.count / max(total, 1))

    def _in_panels(self, plain: Candidate, limit: float) -> Iterator[Candidate]:
        """The heavy reductions fetch their operands bit by bit, finer while memory is short."""
        heaviest = max(nest.operations for nest in self._nests)
        depths, counts = {}, {2}
        for n, (nest, spread) in enumerate(zip(self._nests, plain.spreads, strict=True)):
            ranks = [math.prod(map(self._grid.size, axes)) for axes in spread.cuts]
            steps = [level for level, role in enumerate(nest.roles) if role == REDUCES]
            if steps and nest.operations > heaviest / 4:
                level = max(steps, key=lambda level: nest.extents[level] // ranks[level])
                depths[n] = level, nest.extents[level] // ranks[level]
                counts.add(max(ranks[:level] + ranks[level + 1 :], default=1))
        if not depths or not any(script.transfers for script in plain.scripts):
            return
        deepest = min(depth for _, depth in depths.values())
        wanted = {c for c in (*counts, 2 * max(counts)) if c * _SHALLOWEST_PANEL <= deepest}
        held = sum(block.size for block in plain.scripts[0].arguments.values())
        is_short = held < limit < plain.peak_bytes
        for count in range(2, min(deepest, MOST_PANELS) + 1):
            if count in wanted or (is_short and count.bit_count() == 1):
                for overlaps in (True, False):
                    spreads = tuple(
                        replace(s, streamed=depths[n][0], panels=count, overlaps=overlaps)
                        if n in depths
                        else s
                        for n, s in enumerate(plain.spreads)
                    )
                    yield (candidate := self._candidate(spreads))
                    is_short = is_short and not (overlaps and candidate.peak_bytes <= limit)

    def set_rates(self, rates: Rates) -> None:
        self.rates = rates
        described = [mpi.describe(candidate.scripts, rates) for candidate in self.candidates]
        self.trends = [mpi.TRENDS.get(name, 0) for name in described[0]]
        self._features = np.array([list(features.values()) for features in described], np.float32)
        self.estimates = np.array([candidate.seconds(rates) for candidate in self.candidates])

    def likeliest(self) -> Schedule:
        return self.build(np.array([self.estimates.argmin()]))

    def identify(self, vectors: Array) -> list[bytes]:
        return [vector.tobytes() for vector in vectors]

    def adapted(self, decisions: Mapping[str, Any], fallback: Array) -> Array:
        """The best plan changes with the shape, and the model has priced each."""
        return fallback

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        return np.resize(rng.permutation(len(self.candidates)), (count, 1))

    def describe(self, vectors: Array) -> tuple[Array, Array]:
        return self._features[vectors[:, 0]], self.estimates[vectors[:, 0]]

    def build(self, vector: Array) -> Schedule:
        sch = self._start.copy()
        for nest, spread in zip(self._nests, self.candidates[vector[0]].spreads, strict=True):
            loops = sch.get_loops(nest.block)
            for level, axes in enumerate(spread.cuts):
                # An empty list says that it runs whole, where propagation might choose otherwise.
                if axes or (level == 0 and not any(spread.cuts) and not nest.obstacles[0]):
                    sch.distribute(loops[level], as_written(axes))
            if spread.streamed is not None:
                sch.stream(loops[spread.streamed], spread.panels, spread.overlaps)
        sch.annotate(self._nests[0].block, TUNED_SHARES, 1)
        return sch
