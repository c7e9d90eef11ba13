"""Chooses the shardings of all nests together, by a beam search over the nests in program order.

A plan's cost is a sum of terms for one nest (its arithmetic and its reduce-scatter) and for two
(moving a buffer from where one leaves it to where the other needs it). So two partial plans that
agree on every nest with terms still to come can be merged, and only the cheaper one kept. The
search is exact while the beam holds all that are left.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.cost_model.mpi import Rates
from tilewright.programs.analysis.footprints import (
    REDUCTION_LOOP,
    SPATIAL_LOOP,
    BufferFootprint,
    Footprint,
)
from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.regions import Region, shape_of
from tilewright.programs.signature import Argument
from tilewright.targets.mpi.planning import mapping
from tilewright.targets.mpi.planning.mapping import NestMapping, Sharding
from tilewright.targets.mpi.planning.regions import RankGrid, Regions, meet

from .mappings import sharding_options

_BEAM_WIDTH = 1024
_ANCHORS = 2
_RANKS_SAMPLED = 8
_MAX_SOURCES = 8
"""Of the nests that each wrote a part of a buffer, only the last few are counted."""
_NESTS_PER_KERNEL = 4
"""Nests at most this far apart that read the same region are taken to share its fetch."""
_MESSAGES_TO_START = 2
"""The time to start and finish a transfer, as a number of latencies."""
_FLOPS, _COPIED, _SENT, _MESSAGES = range(4)
"""A cost has these four parts, on its last axis, so that it can be weighed for any rates."""


@dataclass(frozen=True)
class _Placement:
    """The region of a buffer on each sampled rank, for each sharding of one nest."""

    nest: int | None
    """The nest on whose sharding it depends. A pinned layout depends on none."""
    low: Array
    high: Array
    """Both are indexed by ``[option, rank, dimension]``."""

    @staticmethod
    def of(nest: int | None, regions: Sequence[Regions]) -> "_Placement":
        return _Placement(
            nest, np.stack([r.low for r in regions]), np.stack([r.high for r in regions])
        )

    @cached_property
    def bounds(self) -> Region:
        return tuple(
            zip(self.low.min((0, 1)).tolist(), self.high.max((0, 1)).tolist(), strict=True)
        )

    def volumes_within(self, low: Array, high: Array) -> Array:
        """Returns how much it has of another's regions, by ``[option, other's option, rank]``."""
        return _volumes(np.maximum(self.low[:, None], low), np.minimum(self.high[:, None], high))


@dataclass
class _Term:
    """A cost that depends on the shardings of up to two nests. None stands for no nest."""

    buffer: str
    """The buffer that moves, or nothing for the cost of a kernel."""
    first: int | None
    second: int | None
    costs: Array
    """By ``[first's option, second's option, part]``."""
    waived: tuple[int | None, Array] | None = None
    """A third nest, and by ``[its option, second's option]`` whether the cost does not arise."""

    @property
    def nests(self) -> list[int]:
        third = self.waived[0] if self.waived else None
        return [nest for nest in (self.first, self.second, third) if nest is not None]

    def seconds(self, weights: Sequence[float], choices: Mapping[int, Array]) -> Array:
        def choice(nest: int | None) -> Array | int:
            return 0 if nest is None else choices[nest]

        seconds = (self.costs @ weights)[choice(self.first), choice(self.second)]
        if self.waived:
            seconds = seconds * ~self.waived[1][choice(self.waived[0]), choice(self.second)]
        return np.asarray(seconds)


def _volumes(low: Array, high: Array) -> Array:
    return np.asarray(np.maximum(high - low, 0).prod(axis=-1, dtype=np.float64))


class LayoutSearch:
    """The costs of a program's possible shardings on one grid.

    A nest in a time loop has one sharding for all its runs, so nests are numbered by first run.
    """

    def __init__(
        self,
        arguments: Sequence[Argument],
        nests: Sequence[Footprint],
        pinned: Mapping[str, Sharding],
        grid: RankGrid,
    ) -> None:
        self._grid, self._pinned = grid.sample(_RANKS_SAMPLED), pinned
        numbers = {block: n for n, block in enumerate(dict.fromkeys(o.block for o in nests))}
        self._numbers = [numbers[nest.block] for nest in nests]
        self._runs = Counter(self._numbers)
        firsts = [nests[self._numbers.index(n)] for n in range(len(numbers))]
        work = [float(nest.operations * self._runs[n]) for n, nest in enumerate(firsts)]
        self._options = sharding_options(firsts, work, pinned, grid)
        heaviest = sorted(range(len(work)), key=lambda n: -work[n])[:_ANCHORS]
        self._anchors = [n for n in heaviest if work[n] >= max(work) / 2]
        self._ranges = [
            [self._grid.partition(nest.extents, sharding) for sharding in options]
            for nest, options in zip(firsts, self._options, strict=True)
        ]
        self._terms = list[_Term]()
        self._add_terms([a for a in arguments if a.role != "scalar"], nests)

    def _add_terms(self, buffers: Sequence[Argument], nests: Sequence[Footprint]) -> None:
        """Follows each buffer's values through the program."""
        small = mapping.replication_limit(buffers, self._grid)
        layouts = {a.name: self._layout_of(a, nests, small) for a in buffers}
        sources = {a.name: [layouts[a.name]] for a in buffers if a.role != "output"}
        seen, last_reads = Counter[int](), dict[str, tuple[float, _Placement | None]]()
        for position, (nest, n) in enumerate(zip(nests, self._numbers, strict=True)):
            # The second run of a nest in a time loop stands for all later ones.
            seen[n] += 1
            if seen[n] > 2:
                continue
            runs = 1 if seen[n] == 1 else self._runs[n] - 1
            self._terms.append(_Term("", None, n, self._kernel_costs(nest, n)[None] * runs))
            for use in (use for use in nest.uses.values() if not use.is_private):
                needed = _Placement.of(n, [mapping.accessed(use, r) for r in self._ranges[n]])
                read_at, fetched = last_reads.get(use.name, (-math.inf, None))
                fetched = fetched if position - read_at <= _NESTS_PER_KERNEL else None
                for source in [] if use.overwrites else sources.get(use.name, []):
                    self._add_move(source, needed, use, runs, fetched)
                last_reads[use.name] = position, None if use.writes else needed
                if use.writes:
                    self._record_write(sources.setdefault(use.name, []), nest, n, use, runs)
        for argument in (a for a in buffers if a.is_written):
            for source in sources.get(argument.name, []):
                self._add_move(source, layouts[argument.name], argument, 1)

    def _layout_of(
        self, argument: Argument, nests: Sequence[Footprint], small: float
    ) -> _Placement:
        shape, at = [int(size) for size in argument.shape or (1,)], None  # type: ignore[arg-type]
        if argument.name in self._pinned:
            layouts = [self._pinned[argument.name]]
        elif (at := mapping.deciding_nest(argument, nests)) is None:
            layouts = [mapping.argument_layout(argument, None, self._grid, small)]
        else:
            users = ((nests[at], NestMapping(own)) for own in self._options[self._numbers[at]])
            layouts = [mapping.argument_layout(argument, user, self._grid, small) for user in users]
        regions = [self._grid.partition(shape, layout) for layout in layouts]
        return _Placement.of(None if at is None else self._numbers[at], regions)

    def _record_write(
        self, sources: list[_Placement], nest: Footprint, n: int, use: BufferFootprint, runs: int
    ) -> None:
        """Adds where a nest leaves its results, and drops the sources that it mostly replaces."""
        grid, pinned, results = self._grid, self._pinned.get(use.name, ()), []
        for sharding in self._options[n]:
            pairs = zip(sharding, nest.roles, strict=True)
            spatial = [axes * (role == SPATIAL_LOOP) for axes, role in pairs]
            regions = mapping.accessed(use, grid.partition(nest.extents, spatial), True)
            for axis in grid.round_factors(NestMapping(sharding).axes(nest, REDUCTION_LOOP)):
                regions = mapping.scattered(regions, axis, pinned, grid)
            results.append(regions)
        written = _Placement.of(n, results)
        if pinned:
            layout = _Placement.of(None, [grid.partition(use.shape, pinned)])
            self._add_move(written, layout, use, runs)
            written = layout
        size = math.prod(shape_of(written.bounds))
        larger = [old for old in sources if math.prod(shape_of(old.bounds)) > 2 * size]
        apart = [old for old in sources if not meet(old.bounds, written.bounds)]
        sources[:] = [*(larger or apart)[1 - _MAX_SOURCES :], written]

    def _kernel_costs(self, nest: Footprint, n: int) -> Array:
        costs = np.zeros((len(self._options[n]), 4))
        for cost, sharding, ranges in zip(costs, self._options[n], self._ranges[n], strict=True):
            cost[_FLOPS] = nest.operations / math.prod(nest.extents) * ranges.volumes.max()
            reducing = self._grid.round_factors(NestMapping(sharding).axes(nest, REDUCTION_LOOP))
            for use in nest.uses.values():
                size = mapping.accessed(use, ranges).volumes.max() * numpy_type(use.dtype).itemsize
                cost[_COPIED] += size / 2
                if reducing and use.writes:
                    cost[_SENT] = size - size / self._grid.count_along(reducing)
                    cost[_COPIED] += size
                    cost[_MESSAGES] = sum(
                        self._grid.size(a) - 1 + _MESSAGES_TO_START for a in reducing
                    )
        return costs

    def _add_move(
        self,
        held: _Placement,
        needed: _Placement,
        buffer: BufferFootprint | Argument,
        runs: int,
        fetched: _Placement | None = None,
    ) -> None:
        """Adds the cost of fetching what a source has of the needed regions.

        It is waived where a nest just before has ``fetched`` them, since one kernel runs both.
        """
        first, last = np.array(held.bounds).T
        low, high = np.maximum(needed.low, first), np.minimum(needed.high, last)
        wanted, local = _volumes(low, high), held.volumes_within(low, high)
        missing, size = (wanted - local).max(axis=-1), numpy_type(buffer.dtype).itemsize
        piece = np.where(local > 0, local, _volumes(held.low, held.high)[:, None]).max(axis=-1)
        messages = np.minimum(np.ceil(missing / np.maximum(piece, 1)), self._grid.max_peers)
        costs = np.zeros((*missing.shape, 4))
        costs[..., _SENT] = missing * size
        costs[..., _COPIED] = (missing > 0) * wanted.max(axis=-1) * size
        costs[..., _MESSAGES] = (missing > 0) * (messages + _MESSAGES_TO_START)
        term = _Term(buffer.name, held.nest, needed.nest, costs * runs)
        if fetched:
            term.waived = fetched.nest, (fetched.volumes_within(low, high) == wanted).all(axis=-1)
        self._terms.append(term)

    def best(self, rates: Rates, free: Collection[str] = ()) -> list[tuple[Sharding, ...]]:
        """Returns plans, cheapest first: the best one for each way to cut the heaviest nests.

        A plan has a sharding for every run of a nest. Moving the ``free`` buffers costs nothing.
        """
        weights = [1 / rates.flops, 1 / rates.copy_bandwidth, 1 / rates.bandwidth, rates.latency]
        count, due = len(self._options), defaultdict[int, list[_Term]](list)
        last_terms = np.arange(count)
        for term in (term for term in self._terms if term.nests and term.buffer not in free):
            due[last := max(term.nests)].append(term)
            last_terms[term.nests] = np.maximum(last_terms[term.nests], last)
        last_terms[self._anchors] = count
        beam, seconds = np.zeros((1, count), np.uint8), np.zeros(1)
        for n, options in enumerate(self._options):
            table = np.tile(seconds[:, None], len(options))
            for term in due[n]:
                choices = {nest: beam[:, nest, None] for nest in term.nests}
                table += term.seconds(weights, {**choices, n: np.arange(len(options))})
            order = np.argsort(table, axis=None, kind="stable")
            rows, chosen = np.divmod(order, len(options))
            (pending,) = np.nonzero(last_terms[:n] > n)
            _, states = np.unique(beam[:, pending], axis=0, return_inverse=True)
            keys = states.ravel()[rows] * len(options) + chosen * (last_terms[n] > n)
            kept = np.sort(np.unique(keys, return_index=True)[1])[:_BEAM_WIDTH]
            beam, seconds = beam[rows[kept]], table.ravel()[order[kept]]
            beam[:, n] = chosen[kept]
        return [tuple(self._options[n][row[n]] for n in self._numbers) for row in beam]
