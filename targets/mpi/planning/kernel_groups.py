"""Joins consecutive nests into kernels, and finds the arrays that several kernels can share."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.programs.analysis.footprints import BufferFootprint, Footprint
from tilewright.programs.grid_axes import Axes

from .mapping import accessed
from .regions import Regions
from .value_history import RankArray

_MAX_HALO_GROWTH = 2
"""A shared array is less than this many times as large as what each of its kernels needs."""


@dataclass
class KernelGroup:
    """Consecutive nests that can run as one kernel, since no data has to move between them."""

    members: list[tuple[Footprint, Regions]] = field(default_factory=list)
    needed: dict[str, Regions] = field(default_factory=dict)
    """For each buffer, the region around everything that the members access."""
    written: dict[str, tuple[Regions, Axes]] = field(default_factory=dict)
    """For each written buffer, the regions written and the axes that cut the writing nest."""
    first_uses: dict[str, BufferFootprint] = field(default_factory=dict)
    shared: dict[str, RankArray] = field(default_factory=dict)
    """The arrays in which other groups work too."""

    @property
    def block(self) -> str:
        """The name of its first block, which recurs in each iteration of a time loop."""
        return self.members[0][0].block

    def can_add(self, nest: Footprint, ranges: Regions, axes: Axes) -> bool:
        """Whether a nest accesses the group's results only where the same rank wrote them."""
        if any(member.block == nest.block for member, _ in self.members):
            return False
        for name in nest.uses.keys() & self.needed.keys():
            use, earlier = nest.uses[name], self.needed[name]
            needed = accessed(use, ranges)
            if name in self.written:
                regions, own_axes = self.written[name]
                writes_elsewhere = use.writes and not (
                    accessed(use, ranges, True).contain(regions) and set(axes) == set(own_axes)
                )
                if writes_elsewhere or not regions.contain(needed):
                    return False
            elif (earlier.union(needed).volumes > earlier.volumes + needed.volumes).any():
                # One region around both reads would fetch more than the two apart.
                return False
        return True

    def add(self, nest: Footprint, ranges: Regions, axes: Axes) -> None:
        self.members.append((nest, ranges))
        for name, use in nest.uses.items():
            needed = accessed(use, ranges)
            self.needed[name] = self.needed.get(name, needed).union(needed)
            self.first_uses.setdefault(name, use)
            if use.writes:
                self.written.setdefault(name, (accessed(use, ranges, True), axes))


def share_arrays(groups: Sequence[KernelGroup]) -> None:
    """Gives one array to the groups that need nearly the same region of a buffer.

    A stencil then writes its result beside the room for the halo, and reads it there. What a time
    loop never changes is fetched once. Other inputs are not kept, since that takes memory.
    """
    users = defaultdict[str, list[KernelGroup]](list)
    for group in groups:
        for name in (name for name, use in group.first_uses.items() if not use.is_private):
            users[name].append(group)
    for name, candidates in users.items():
        runs = Counter(group.block for group in candidates)
        candidates.sort(key=lambda g: (-runs[g.block], -g.needed[name].volumes.max()))
        regions, members = candidates[0].needed[name], list[KernelGroup]()
        largest = regions.volumes.max()
        for group in candidates:
            joined, own = regions.union(group.needed[name]), group.needed[name].volumes.max()
            if joined.volumes.max() < _MAX_HALO_GROWTH * min(own, largest):
                regions = joined
                members.append(group)
        is_repeated = runs[candidates[0].block] > 1
        if len(members) > 1 and (is_repeated or any(name in group.written for group in members)):
            array = RankArray(name, members[0].first_uses[name].dtype, regions)
            for group in members:
                group.shared[name] = array
