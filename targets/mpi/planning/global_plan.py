"""The global plan: what every rank computes, and which regions move between ranks.

Gathers, halo exchanges and reshardings are all the same operation, ``Fetch``: each rank gets the
region that it needs from the ranks that hold its elements. For ``C = A @ B`` with the rows of all
three cut along the grid, the plan is::

    Fetch A (each rank already has its rows), Fetch B (an all-gather), AwaitFetch for both
    Compute the rank's rows of C
    Fetch C into the argument (nothing moves), AwaitFetch
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.footprints import (
    REDUCTION_LOOP,
    SPATIAL_LOOP,
    BufferFootprint,
    Footprint,
)
from tilewright.programs.dtypes import Array
from tilewright.programs.grid_axes import Axes
from tilewright.programs.regions import Region
from tilewright.programs.signature import Argument

from .kernel_groups import KernelGroup, share_arrays
from .mapping import NestMapping, Sharding, accessed, argument_layouts, scattered
from .regions import RankGrid, Regions
from .value_history import Fetch, LiveValues, RankArray, ValueHistory

FROM_INIT, FROM_IDENTITY, FROM_MEMORY = range(3)
"""A rank starts a reduction from its ``init``, from the identity, or from the value in memory."""
_FLOPS_WORTH_A_COPY = 2048
"""With more arithmetic than this for each element of an operand, packing it costs next to nothing.

The kernel then stays a plain one, which more tuning records fit.
"""
_UFUNCS = {
    tirx.Add: "add",
    tirx.Mul: "multiply",
    tirx.Max: "maximum",
    tirx.Min: "minimum",
    tirx.And: "logical_and",
    tirx.Or: "logical_or",
    tirx.BitwiseAnd: "bitwise_and",
    tirx.BitwiseOr: "bitwise_or",
    tirx.BitwiseXor: "bitwise_xor",
}


@dataclass(frozen=True)
class AwaitFetch:
    """Waits for the data of an earlier ``Fetch``."""

    fetch: Fetch


@dataclass(frozen=True, eq=False)
class FillIdentity:
    """Fills an array with a reduction's identity, on the ranks where the mask is true."""

    array: RankArray
    ranks: Array
    value: float


@dataclass(frozen=True, eq=False)
class Compute:
    """Runs one or more loop nests as one kernel on each rank."""

    nests: Sequence[tuple[Footprint, Regions]]
    """Each nest, with every rank's range of its outer loops."""
    arrays: dict[str, RankArray]
    scratch: dict[str, RankArray]
    """Buffers that live only within the kernel."""
    starts: Array
    """For each rank, ``FROM_INIT``, ``FROM_IDENTITY`` or ``FROM_MEMORY``."""

    @property
    def flop_counts(self) -> Array:
        """The arithmetic that each rank does."""
        return np.sum([n.operations / math.prod(n.extents) * r.volumes for n, r in self.nests], 0)

    @cached_property
    def has_loop_over_data(self) -> bool:
        """Whether data decides how long one of its loops runs."""
        nests = [nest.stmt for nest, _ in self.nests]
        extents = [loop.extent for loop in ir.collect(nests, tirx.For)]
        return bool(ir.collect(nests, tirx.While) or ir.collect(extents, ir.Load))

    def on_rank(self, rank: int) -> list[tuple[Footprint, Region]]:
        """Returns the nests of which a rank runs any iterations, each with its loop ranges."""
        return [(nest, ranges[rank]) for nest, ranges in self.nests if ranges.nonempty[rank]]


GlobalOperation: TypeAlias = Fetch | AwaitFetch | FillIdentity | Compute


class GlobalPlan:
    """The operations of all ranks in order, and the layouts of the arguments."""

    def __init__(
        self,
        arguments: Sequence[Argument],
        nests: Sequence[Footprint],
        mappings: Sequence[NestMapping],
        pinned: Mapping[str, Sharding],
        grid: RankGrid,
    ) -> None:
        self.grid, self.operations = grid, list[GlobalOperation]()
        buffers = [argument for argument in arguments if argument.role != "scalar"]
        self.layouts = argument_layouts(buffers, nests, mappings, pinned, grid)
        self.arguments: dict[str, RankArray] = {}
        self._history, self._shared_in_use = ValueHistory(grid), set[RankArray]()
        for argument in buffers:
            name, sharding = argument.name, self.layouts[argument.name]
            regions = grid.partition(argument.shape or (1,), sharding)  # type: ignore[arg-type]
            array = self.arguments[name] = RankArray(name, argument.dtype, regions)
            if argument.role != "output":
                self._history.record(LiveValues(array, regions, sum(sharding, ())))
        self._last_users = {
            name: n
            for n, nest in enumerate(nests)
            for name, u in nest.uses.items()
            if not u.is_private
        }
        groups = self._group(nests, mappings)
        share_arrays(list(groups.values()))
        for n, (nest, mapping) in enumerate(zip(nests, mappings, strict=True)):
            if n in groups:
                self._emit_group(groups[n], n + len(groups[n].members))
            elif self._runs_alone(nest, mapping):
                self._emit_reduction(nest, mapping, grid.partition(nest.extents, mapping.sharding))
        for argument in (a for a in buffers if a.is_written):
            array, history = self.arguments[argument.name], self._history[argument.name]
            if argument.role == "output" and len(history) == 1:
                history[0].array.alias_of = array
            self._fetch_now(self._history.fetches(array, array.regions, may_alias=False))

    def _runs_alone(self, nest: Footprint, mapping: NestMapping) -> bool:
        return mapping.panels > 1 or self.grid.count_along(mapping.axes(nest, REDUCTION_LOOP)) > 1

    def _group(
        self, nests: Sequence[Footprint], mappings: Sequence[NestMapping]
    ) -> dict[int, KernelGroup]:
        """Returns the groups of the nests that do not run alone, by their first nest's position."""
        groups, group = dict[int, KernelGroup](), None
        for n, (nest, mapping) in enumerate(zip(nests, mappings, strict=True)):
            if self._runs_alone(nest, mapping):
                group = None
                continue
            ranges, axes = self.grid.partition(nest.extents, mapping.sharding), mapping.axes(nest)
            if group is None or not group.can_add(nest, ranges, axes):
                group = groups[n] = KernelGroup()
            group.add(nest, ranges, axes)
        return groups

    @property
    def computes(self) -> list[Compute]:
        return [op for op in self.operations if isinstance(op, Compute)]

    @property
    def flop_counts(self) -> Array:
        """The arithmetic that each rank does in the whole plan."""
        return sum((compute.flop_counts for compute in self.computes), np.zeros(self.grid.count))

    def _in_signature_order(self, arrays: dict[str, RankArray]) -> dict[str, RankArray]:
        """Puts the arguments first, in the program's order.

        A local program then has the same key, and so the same tuning records, as the whole program
        written at that size.
        """
        return {name: arrays[name] for name in self.arguments if name in arrays} | arrays

    def _fetch_now(self, fetches: Sequence[Fetch]) -> None:
        self.operations.extend(self._start(fetches))

    def _start(self, fetches: Sequence[Fetch]) -> list[AwaitFetch]:
        """Emits the fetches, and returns the waits that the caller still has to emit.

        Fetches of the same buffer run one after another, since a later one may read or overwrite
        what an earlier one brought.
        """
        waits: dict[str, AwaitFetch] = {}
        for fetch in fetches:
            self.operations += filter(None, [waits.pop(fetch.target.name, None), fetch])
            waits[fetch.target.name] = AwaitFetch(fetch)
        return list(waits.values())

    def _emit_group(self, group: KernelGroup, end: int) -> None:
        """Emits a group's fetches and its kernel, unless nothing uses what it writes.

        ``end`` is the position of the nest that follows it.
        """
        escaping = [
            name
            for name in group.needed
            if name in self.arguments or self._history[name] or self._last_users.get(name, 0) >= end
        ]
        if group.written.keys().isdisjoint(escaping):
            return
        arrays, stores, fetches = dict[str, RankArray](), dict[str, RankArray](), list[Fetch]()
        for name, needed in group.needed.items():
            use, shared = group.first_uses[name], group.shared.get(name)
            if shared and self._history.is_disjoint(name):
                window = needed.contiguous_in(shared.regions)
                arrays[name], stores[name] = RankArray(name, use.dtype, window, shared), shared
                # Filling all of it at once saves fetching the edges that no nest writes later on.
                needed = needed if shared in self._shared_in_use else shared.regions
                self._shared_in_use.add(shared)
            else:
                arrays[name] = stores[name] = RankArray(name, use.dtype, needed)
            fetches += [] if use.overwrites else self._history.fetches(stores[name], needed)
        self._fetch_now(fetches)
        scratch = {name: arrays.pop(name) for name in group.needed if name not in escaping}
        arrays, starts = self._in_signature_order(arrays), np.full(self.grid.count, FROM_INIT)
        self.operations.append(Compute(group.members, arrays, scratch, starts))
        for name in (name for name in group.written if name in arrays):
            self._history.record(LiveValues(stores[name], *group.written[name]))

    def _panels(
        self, nest: Footprint, mapping: NestMapping, ranges: Regions, kept: Regions
    ) -> list[Regions]:
        """Returns the loop ranges of each panel, in the order in which the ranks run them.

        Ranks start at different panels, so that they do not all fetch from one rank at once. No
        arithmetic hides the first panel's operands or the last one's results, so a rank either
        starts or ends with its own panels, whichever moves less then. ``kept`` is its part of the
        result.
        """
        if (level := mapping.streamed_loop) is None:
            return [ranges]
        count = min(mapping.panels, int(ranges.sizes[ranges.nonempty, level].min()))

        def rotated(axes_by_loop: Sequence[Axes], shift: int = 0) -> list[Regions]:
            offset = np.full(self.grid.count, shift)
            for axes in axes_by_loop:
                span = count
                for axis in axes:
                    offset += self.grid.coordinates(axis) * span // self.grid.size(axis)
                    span //= self.grid.size(axis)
            return [ranges.cut(level, count, (offset + n) % count) for n in range(count)]

        def exposed(panels: list[Regions]) -> float:
            last = accessed(nest.result, panels[-1], True)
            operands = (
                self._history.missing(use.name, accessed(use, panels[0])) for use in nest.operands
            )
            return sum(operands) + float((last.volumes - last.overlap(kept).volumes).sum())

        cuts = zip(mapping.sharding, nest.roles, strict=True)
        others = [
            axes for n, (axes, role) in enumerate(cuts) if role == SPATIAL_LOOP and n != level
        ]
        if nest.roles[level] == REDUCTION_LOOP:
            return rotated(others if nest.is_single_block or not nest.has_init else ())
        if not (reducing := mapping.axes(nest, REDUCTION_LOOP)):
            return rotated(others)
        own = -(-count // self.grid.count_along(reducing))
        return min(rotated([reducing], own), rotated([reducing]), key=exposed)

    def _operands(
        self, nest: Footprint, panels: Sequence[Regions], starts: Sequence[Array]
    ) -> list[tuple[dict[str, RankArray], list[Fetch]]]:
        """Returns, for each panel of a reduction, its operands and the fetches that fill them."""
        found = [(dict[str, RankArray](), list[Fetch]()) for _ in panels]
        for use in nest.operands:
            array = None
            for panel, start, (arrays, fetches) in zip(panels, starts, found, strict=True):
                wanted = accessed(use, panel).only_on((start == FROM_INIT) | (not use.is_init_only))
                if nest.operations <= _FLOPS_WORTH_A_COPY * math.prod(use.shape):
                    wanted = self._history.widened_in_place(use.name, wanted)
                # An operand that is the same in all panels is fetched once.
                if not (array and array.regions.contain(wanted) and wanted.contain(array.regions)):
                    array = RankArray(use.name, use.dtype, wanted)
                    fetches += self._history.fetches(array, wanted)
                arrays[use.name] = array
        return found

    def _emit_reduction(self, nest: Footprint, mapping: NestMapping, ranges: Regions) -> None:
        """Emits a reduction that runs in panels, or whose reduction loop is cut among ranks.

        Only the leader of each reducing team starts from the initial value, so that it counts once.
        The panels of a reduction loop add to one partial result. Those of a spatial loop each have
        their own, which leaves for its owners while later panels are computed.
        """
        assert nest.update is not None
        grid, result, ahead = self.grid, nest.result, mapping.lookahead
        reducing, ufunc = mapping.axes(nest, REDUCTION_LOOP), _UFUNCS[nest.update.operator]
        is_leader, identity = grid.team_leaders(reducing) == grid.ranks, nest.update.identity
        (team, total), *later_rounds = self._scatter_rounds(result, ranges, reducing)
        panels = self._panels(nest, mapping, ranges, total.regions)
        accumulates = mapping.streamed_loop is None or (
            nest.roles[mapping.streamed_loop] == REDUCTION_LOOP
        )
        first = np.where(is_leader, FROM_INIT, FROM_IDENTITY if result.overwrites else FROM_MEMORY)
        later = np.full(grid.count, FROM_MEMORY) if accumulates else first
        starts = [first, *[later] * (len(panels) - 1)]
        operands = self._operands(nest, panels, starts)
        arriving, leaving = list[list[AwaitFetch]](), list[AwaitFetch]()
        for n, panel in enumerate(panels):
            while len(arriving) < min(n + max(ahead, 1), len(panels)):
                arriving.append(self._start(operands[len(arriving)][1]))
            self.operations += arriving[n]
            if ahead and len(arriving) < len(panels):
                arriving.append(self._start(operands[len(arriving)][1]))
            if n == 0 or not accumulates:
                covered = ranges if accumulates else panel
                partial = RankArray(result.name, result.dtype, accessed(result, covered))
                if not result.overwrites:
                    old = partial.regions.only_on(is_leader)
                    self._fetch_now(self._history.fetches(partial, old, may_alias=accumulates))
                    self.operations.append(FillIdentity(partial, ~is_leader, _as_number(identity)))
            arrays = self._in_signature_order({result.name: partial, **operands[n][0]})
            self.operations.append(Compute([(nest, panel)], arrays, {}, starts[n]))
            written = LiveValues(partial, accessed(result, covered, True), team)
            if accumulates and not team:
                total = written
            elif n == len(panels) - 1 or not accumulates:
                partial.alias_of = None if team else total.array
                fetch = Fetch(written, total.array, total.regions, combine=ufunc if team else None)
                leaving += self._start([fetch])
                self.operations += [leaving.pop(0)] if len(leaving) > ahead else []
        self.operations += leaving
        for team, pieces in later_rounds:
            source = replace(total, axes=team)
            self._fetch_now([Fetch(source, pieces.array, pieces.regions, combine=ufunc)])
            total = pieces
        self._history.record(replace(total, axes=mapping.axes(nest)))

    def _scatter_rounds(
        self, result: BufferFootprint, ranges: Regions, reducing: Axes
    ) -> list[tuple[Axes, LiveValues]]:
        """Returns the rounds of a reduce-scatter: each one's team, and where it leaves the sums.

        With no reduction among ranks, there is one round in which each rank is a team.
        """
        grid, axes = self.grid, self.grid.round_factors(reducing)
        rounds = list[tuple[Axes, Regions]]()
        held = accessed(result, ranges, True)
        regions, layout = held.of_ranks(grid.team_leaders(axes)), self.layouts.get(result.name, ())
        for axis in axes:
            regions = scattered(regions, axis, layout, grid)
            # With more ranks than terms, no rank of a team may have a partial result.
            held = regions.only_on(grid.sum_along(held.nonempty, axis) > 0)
            rounds.append(((axis,), held))
        return [
            (team, LiveValues(RankArray(result.name, result.dtype, held), held, ()))
            for team, held in rounds or [((), held)]
        ]


def _as_number(identity: ir.Expr) -> float:
    if isinstance(identity, tirx.FloatImm | tirx.IntImm):
        return identity.value
    # All bits are set: the identity of a bitwise and, or the largest uint64.
    dtype = ir.dtype_of(identity)
    return int(np.iinfo(dtype).max) if dtype.startswith("u") else -1
