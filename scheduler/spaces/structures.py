"""Structures: the ways to rewrite a program before any tiling, each with the stages that it has.

A structure is the first decision of a candidate. Its name is stored with recorded trials.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.primitives.core.cursor import Cursor, blocks_inside, find_block, leaf_blocks
from tilewright.primitives.fusion import EPILOGUE_OF
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs import ir
from tilewright.programs.analysis.grouping import MAX_BLOCKS_IN_A_GROUP
from tilewright.programs.constants import constant_buffers
from tilewright.programs.program import Program
from tilewright.programs.size_ranges.extents import nominal_trip_count

from .nests import (
    is_perfect,
    nests_of,
    own_loops,
    readers_of,
    spatial_axes_first,
    try_steps,
    with_separate_nests,
)
from .stages import Stage, stage_of

Alternatives: TypeAlias = Iterator[tuple[str, Schedule]]
"""Schedules, each with a label for its structure's name. The first is the default, and has none."""
Rewrite: TypeAlias = Callable[[Schedule], Alternatives]
"""A rule of ``rewrites/``. It yields the ways in which it can leave a schedule."""

_MAX_STRUCTURES = 12


@dataclass(frozen=True)
class Structure:
    """A schedule whose steps are all proved, and the stages that are left to tile."""

    name: str
    schedule: Schedule
    stages: tuple[Stage, ...]
    other_nests: tuple[str, ...]
    """The name of the first block of each nest that is not a stage as a whole."""


def _with_epilogues(sch: Schedule, block: str, spatial_counts: dict[str, int]) -> Schedule:
    """Fuses a reduction's readers into it, as long as no stage gets more than one epilogue."""
    cursor = find_block(scheduled_func(sch), block)
    if cursor is None or not cursor.axes(ir.REDUCE):
        return sch
    readers = readers_of(cursor)
    results = nominal_trip_count(cursor.loops[: spatial_counts[block]])
    for reader in readers:
        is_small = nominal_trip_count(reader.all_loops) * len(readers) <= results
        is_elementwise = len(reader.stores) == 1 and not reader.axes(ir.REDUCE)
        if reader.name in spatial_counts and is_small and is_elementwise:
            fused = try_steps(sch, Schedule.fuse_blocks, block, reader.name)
            if fused is not None and all(
                len(blocks) <= 2 or blocks[0].name not in spatial_counts
                for blocks in nests_of(fused)
            ):
                sch = fused
    return sch


class _StageFinder:
    """Puts the spatial loops of a schedule's blocks first, and then reads off its stages."""

    def __init__(self, sch: Schedule, has_inner_stages: bool) -> None:
        self._schedule, self._has_inner_stages = sch, has_inner_stages
        self._loop_counts: dict[str, tuple[int, int]] = {}
        """For each block that is a stage, the numbers of its loops and of the spatial ones."""
        self._whole_nests: dict[str, int] = {}
        """The same for the stages that are a top-level nest, with only the second number."""
        for nest in nests_of(sch):
            for cursor in nest:
                if (is_whole := is_perfect(nest)) or has_inner_stages:
                    self._find_loops(cursor, is_whole)

    def _find_loops(self, cursor: Cursor, is_whole: bool) -> None:
        if blocks_inside(cursor):
            return
        count = len(own_loops(cursor))
        self._schedule, spatial = spatial_axes_first(self._schedule, cursor, count)
        # A loop that carries a dependence, such as one over time, may have parallel loops inside.
        if self._has_inner_stages and not spatial and not cursor.axes(ir.REDUCE):
            for fewer in range(count - 1, 0, -1):
                self._schedule, spatial = spatial_axes_first(self._schedule, cursor, fewer)
                if spatial:
                    count, is_whole = fewer, False
                    break
        self._loop_counts[cursor.name] = count, spatial
        if is_whole:
            self._whole_nests[cursor.name] = spatial

    def structures(self, labels: Sequence[str]) -> Iterator[Structure]:
        """Yields the structure with its epilogues fused, and then without, if that differs."""
        fused = self._schedule
        for block in self._whole_nests:
            fused = _with_epilogues(fused, block, self._whole_nests)
        yield self._structure(", ".join(labels) or "fused", fused)
        if fused is not self._schedule:
            yield self._structure(", ".join([*labels, "unfused"]), self._schedule)

    def _structure(self, name: str, sch: Schedule) -> Structure:
        stages, other_nests, constants = [], [], constant_buffers(scheduled_func(sch))
        for first, *rest in nests_of(sch):
            has_one_block = all(EPILOGUE_OF in c.block.annotations for c in rest)
            if constants.issuperset(b for block in (first, *rest) for b in block.written):
                continue  # It runs once, when the kernel is built.
            if first.name in self._whole_nests and has_one_block:
                counts = self._loop_counts[first.name]
                stages.append(stage_of(first, *counts, next(iter(rest), None), constants))
            else:
                other_nests.append(first.name)
                inner = (c for c in (first, *rest) if c.name in self._loop_counts)
                stages += [stage_of(c, *self._loop_counts[c.name], None, constants) for c in inner]
        return Structure(name, sch, tuple(stages), tuple(other_nests))


def _rewritten(
    sch: Schedule, rewrites: Iterable[Rewrite], limit: int
) -> list[tuple[tuple[str, ...], Schedule]]:
    """Returns the distinct combinations of the rules' alternatives, the plainest first."""
    drafts: list[tuple[tuple[str, ...], Schedule]] = [((), sch)]
    for rewrite in rewrites:
        found: dict[str, tuple[tuple[str, ...], Schedule]] = {}
        for labels, draft in drafts:
            for label, other in rewrite(draft):
                found.setdefault(other.trace.to_json(), ((*labels, *filter(None, [label])), other))
                if limit == 1:
                    break
        drafts = sorted(found.values(), key=lambda pair: len(pair[0]))[:limit]
    return drafts


def structures_of(
    program: Program, rewrites: Iterable[Rewrite], *, has_inner_stages: bool
) -> list[Structure]:
    """Returns a program's structures. A very long program gets only the default one.

    With ``has_inner_stages``, a block's innermost loops are a stage even where the loops around
    them cannot be tiled.
    """
    limit = _MAX_STRUCTURES if len(leaf_blocks(program.func)) <= MAX_BLOCKS_IN_A_GROUP else 1
    sch = Schedule(program)
    for scalar in (name for name in program.size_range if name not in program.sizes):
        sch.assume_positive(scalar)
    drafts = _rewritten(with_separate_nests(sch), rewrites, limit)
    pairs = [list(_StageFinder(sch, has_inner_stages).structures(labels)) for labels, sch in drafts]
    return [*(pair[0] for pair in pairs), *(pair[1] for pair in pairs if pair[1:])][:limit]
