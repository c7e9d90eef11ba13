"""Extracts one rank's operations from the global plan, and places its arrays in a workspace."""

import itertools
from collections.abc import Sequence

import numpy as np

from tilewright.programs.regions import Region

from ..runtime.operations import (
    Agree,
    Allocation,
    Copy,
    Fill,
    Operation,
    RankScript,
    RunKernel,
    Transfer,
    View,
    Wait,
    total_bytes,
    views_of,
)
from .global_plan import AwaitFetch, Compute, FillIdentity, GlobalOperation, GlobalPlan
from .regions import Regions
from .value_history import Fetch, RankArray

_CACHE_LINE = 64


def _collective_name(fetch: Fetch) -> str:
    """Returns the usual name of the collective that a fetch amounts to, for the printed plan."""
    sources, wanted = fetch.source.regions, fetch.wanted
    if fetch.combine:
        return "reduce-scatter"
    common = sources.overlap(wanted)
    if (wanted.volumes < 2 * common.volumes)[wanted.nonempty].all():
        return "halo exchange"
    if wanted.contain(sources):
        return "all-gather"
    return "all-to-all" if (common.volumes > 0)[wanted.nonempty].all() else "shift"


class _ScriptBuilder:
    """Translates global operations into one rank's copies, transfers and kernel runs."""

    def __init__(self, global_plan: GlobalPlan, rank: int) -> None:
        self._rank, self._grid, self.operations = rank, global_plan.grid, list[Operation]()
        self.arguments = {
            name: Allocation(name, array.dtype, array.regions[rank], is_argument=True)
            for name, array in global_plan.arguments.items()
        }
        self._allocations = {a: self.arguments[name] for name, a in global_plan.arguments.items()}
        self._completions: dict[Fetch, list[Operation]] = {}
        """For each fetch that has started, the wait and the copies that will finish it."""
        self._begun_sums = set[tuple[RankArray, Region]]()
        """The regions for which a first partial result has arrived, or is on its way."""

    def _view(self, array: RankArray, region: Region | None = None) -> View:
        """Returns a view of an array, by default of all of it. The first use allocates it."""
        whole, owner = array.regions[self._rank], array.alias_of
        if array not in self._allocations and not (owner and self._try_alias(array, owner)):
            self._allocations[array] = Allocation(array.name, array.dtype, whole)
        return View(self._allocations[array], region or whole)

    def _try_alias(self, array: RankArray, owner: RankArray) -> bool:
        """Lets an array use the owner's memory if it is a contiguous part of that.

        Returns whether the array now has memory.
        """
        view = self._view(owner, array.regions[self._rank])
        if view.fits and view.is_contiguous:
            self._allocations[array] = view.allocation
        return array in self._allocations

    def _overlaps(self, fetch: Fetch, regions: Regions, own: Regions) -> dict[int, Region]:
        """Returns, for each rank of the team, where its region meets this rank's ``own`` region."""
        leaders = self._grid.team_leaders(fetch.source.axes)
        common = regions.intersect(own[self._rank])
        peers = np.flatnonzero(common.nonempty & (leaders == leaders[self._rank]))
        return {peer: common[peer] for peer in peers.tolist()}

    def _start_fetch(self, fetch: Fetch) -> None:
        """Emits the transfer of a fetch, and prepares the operations that finish it.

        Messages must be contiguous, so any other region is packed into a temporary before it is
        sent, or unpacked from one after it arrives.
        """
        rank, source, target = self._rank, fetch.source.array, fetch.target
        outgoing = self._overlaps(fetch, fetch.wanted, fetch.source.regions)
        incoming = self._overlaps(fetch, fetch.source.regions, fetch.wanted)
        outgoing.pop(rank, None)
        is_new = target not in self._allocations
        if fetch.may_alias and is_new and incoming.get(rank) == target.regions[rank]:
            self._try_alias(target, source)
        packed: dict[Region, View] = {}
        for region in dict.fromkeys(outgoing.values()):
            packed[region] = view = self._view(source, region)
            if not view.is_contiguous:
                packed[region] = View(Allocation(source.name, source.dtype, region), region)
                self.operations.append(Copy(view, packed[region]))
        receives, copies = [], list[Operation]()
        # The rank's own part comes last, so that a peer's partial result can arrive in place.
        for peer, region in sorted(incoming.items(), key=lambda item: item[0] == rank):
            view = origin = self._view(target, region)
            combine = fetch.combine if (target, region) in self._begun_sums else None
            if fetch.combine:
                self._begun_sums.add((target, region))
            if peer == rank:
                origin = self._view(source, region)
            else:
                if combine or not view.is_contiguous:
                    origin = View(Allocation(target.name, target.dtype, region), region)
                receives.append((origin, peer))
            copies += [Copy(origin, view, combine)] * (origin != view)
        sends = tuple((packed[region], peer) for peer, region in outgoing.items())
        if sends or receives:
            transfer = Transfer(_collective_name(fetch), sends, tuple(receives))
            self.operations.append(transfer)
            copies.insert(0, Wait(transfer))
        self._completions[fetch] = copies

    def _run_kernel(self, compute: Compute, index: int) -> None:
        """Emits this rank's kernel, unless it would write nothing but temporaries of its own."""
        rank, arrays = self._rank, compute.arrays
        nests = [nest for nest, _ in compute.on_rank(rank)]
        if any(use.writes and use.name in arrays for nest in nests for use in nest.uses.values()):
            views = tuple(self._view(a) for a in arrays.values() if a.regions.nonempty[rank])
            scratch = (Allocation("", a.dtype, a.regions[rank]) for a in compute.scratch.values())
            blocks, flops = tuple(nest.block for nest in nests), float(compute.flop_counts[rank])
            self.operations.append(RunKernel(index, blocks, views, flops, total_bytes(scratch)))

    def build(self, operations: Sequence[GlobalOperation]) -> RankScript:
        compute_indices = itertools.count()
        for op in operations:
            match op:
                case Fetch():
                    self._start_fetch(op)
                case AwaitFetch():
                    self.operations += self._completions.pop(op.fetch)
                case FillIdentity() if (
                    op.ranks[self._rank] and op.array.regions.nonempty[self._rank]
                ):
                    self.operations.append(Fill(self._view(op.array), op.value))
                case Compute():
                    if (index := next(compute_indices)) and op.has_loop_over_data:
                        self.operations.append(Agree())
                    self._run_kernel(op, index)
        return RankScript(tuple(self.operations), self.arguments, _assign_offsets(self.operations))


def _assign_offsets(operations: Sequence[Operation]) -> int:
    """Places each allocation at the lowest offset that is free throughout its lifetime.

    Returns the size of the workspace in bytes.
    """
    lifetimes: dict[Allocation, list[int]] = {}
    for time, op in enumerate(operations):
        for view in views_of(op):
            if not view.allocation.is_argument:
                lifetimes.setdefault(view.allocation, [time, time])[1] = time
    # The columns are the first use, the last use, and the start and end in the workspace.
    # Larger allocations are placed first.
    placed = np.zeros((len(lifetimes), 4), np.int64)
    sizes = {a: -(-a.nbytes // _CACHE_LINE) * _CACHE_LINE for a in lifetimes}
    for n, allocation in enumerate(sorted(lifetimes, key=lambda allocation: -sizes[allocation])):
        (first, last), others = lifetimes[allocation], placed[:n]
        others = others[(others[:, 0] <= last) & (first <= others[:, 1])]
        others = others[np.argsort(others[:, 2])]
        starts = np.concatenate([[0], np.maximum.accumulate(others[:, 3])])
        has_room = np.append(others[:, 2] - starts[:-1] >= sizes[allocation], True)
        allocation.offset = int(starts[has_room.argmax()])
        placed[n] = first, last, allocation.offset, allocation.offset + sizes[allocation]
    return int(placed[:, 3].max(initial=0))


def build_script(global_plan: GlobalPlan, rank: int) -> RankScript:
    return _ScriptBuilder(global_plan, rank).build(global_plan.operations)
