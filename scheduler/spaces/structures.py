"""Structures: the ways to inline, fuse and place a program's blocks, before any tiling.

A structure is the first decision of a candidate. Its name is stored with recorded trials.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tvm import tirx

from tilewright.primitives.core.cursor import Cursor, find_block, leaf_blocks
from tilewright.primitives.fusion import EPILOGUE_OF
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs import ir
from tilewright.programs.program import Program

from .stages import (
    Stage,
    nests_of,
    perfectly_nested_blocks,
    spatial_axes_first,
    stage_of,
    try_steps,
    with_separate_nests,
    work_of,
)

_MAX_BLOCKS_WITH_ALTERNATIVES = 16
_MAX_INLINED_NODES = 400


@dataclass(frozen=True)
class Structure:
    """A schedule whose steps are all proved, and the stages that are left to tile."""

    name: str
    schedule: Schedule
    stages: tuple[Stage, ...]
    other_nests: tuple[str, ...]
    """The name of the first block of each nest that is not a stage, and so cannot be tiled."""
    shared_axes: int = 0
    """How many leading axes all the stages have in common and run in one shared loop."""
    attached: dict[str, str] = field(default_factory=dict)
    """Maps each producer that is computed inside its consumer's outer loop to that consumer."""


def _readers(sch: Schedule, producer: Cursor) -> list[Cursor]:
    written = set(producer.written)
    cursors = leaf_blocks(scheduled_func(sch))
    return [s for s in cursors if s.name != producer.name and not written.isdisjoint(s.read)]


def _executions(cursor: Cursor) -> int:
    return math.prod(ir.constant_int(loop.extent) or 1 for loop in cursor.all_loops)


def _is_worth_inlining(sch: Schedule, cursor: Cursor, is_eager: bool) -> bool:
    """Whether inlining a block keeps the code small and recomputes little.

    With ``is_eager``, any amount of recomputation is accepted.
    """
    readers, buffer = _readers(sch, cursor), cursor.written[0]
    loads = [(reader, len(ir.accesses(reader.node, buffer))) for reader in readers]
    size = len(ir.collect(cursor.block.body, (ir.Load, tirx.Add, tirx.Mul, ir.Call)))
    if cursor.axes(ir.REDUCE) or size * sum(count for _, count in loads) > _MAX_INLINED_NODES:
        return False
    recomputed = sum(_executions(reader) * count for reader, count in loads) / _executions(cursor)
    return is_eager or recomputed <= 1 or (recomputed <= 4 and not work_of(cursor).calls)


def _inline_producers(sch: Schedule, is_eager: bool) -> Schedule:
    arguments = set(scheduled_func(sch).params)
    for name in [cursor.name for cursor in perfectly_nested_blocks(sch)]:
        cursor = find_block(scheduled_func(sch), name)
        if (
            cursor
            and arguments.isdisjoint(cursor.written)
            and _is_worth_inlining(sch, cursor, is_eager)
        ):
            after = try_steps(sch, Schedule.compute_inline, name)
            # A block that stays, to check its indices from data, would be computed twice.
            if after is not None and find_block(scheduled_func(after), name) is None:
                sch = after
    return sch


def _fuse_epilogues(sch: Schedule, block: str, spatial_counts: dict[str, int]) -> Schedule:
    """Fuses a reduction's readers into it, as long as no stage gets more than one epilogue."""
    cursor = find_block(scheduled_func(sch), block)
    if cursor is None or not cursor.axes(ir.REDUCE):
        return sch
    readers = _readers(sch, cursor)
    results = math.prod(int(loop.extent) for loop in cursor.loops[: spatial_counts[block]])
    for reader in readers:
        if reader.name in spatial_counts and _executions(reader) * len(readers) <= results:
            fused = try_steps(sch, Schedule.fuse_blocks, block, reader.name)
            if fused is not None and all(
                len(blocks) <= 2 or blocks[0].name not in spatial_counts
                for blocks in nests_of(fused)
            ):
                sch = fused
    return sch


def structure_of(name: str, sch: Schedule, fuses: bool) -> Structure:
    """Puts spatial loops first, fuses epilogues if ``fuses`` is set, and reads off the stages."""
    spatial_counts = {}
    for cursor in perfectly_nested_blocks(sch):
        sch, spatial_counts[cursor.name] = spatial_axes_first(sch, cursor)
    for block in spatial_counts if fuses else ():
        sch = _fuse_epilogues(sch, block, spatial_counts)
    stages, other_nests = [], []
    for first, *rest in nests_of(sch):
        if first.name in spatial_counts and all(EPILOGUE_OF in c.block.annotations for c in rest):
            stages.append(stage_of(first, spatial_counts[first.name], next(iter(rest), None)))
        else:
            other_nests.append(first.name)
    return Structure(name, sch, tuple(stages), tuple(other_nests))


def _merge_in_parallel(sch: Schedule, stages: Sequence[Stage], depth: int) -> None:
    sch.merge(*(sch.get_loops(stage.block)[depth - 1] for stage in stages))
    for loop in sch.get_loops(stages[0].block)[:depth]:
        sch.parallel(loop)


def _with_shared_rows(structure: Structure) -> Structure | None:
    """Runs all stages in one loop over their common leading axes, to keep temporaries in cache.

    Returns None if that is not legal. The merge is only tried here; ``build`` applies it.
    """
    stages = structure.stages
    if len(stages) < 2 or structure.other_nests:
        return None
    for count in range(min(stage.spatial_count for stage in stages), 0, -1):
        leading = stages[0].extents[:count]
        are_common = math.prod(leading) > 1 and all(s.extents[:count] == leading for s in stages)
        if are_common and try_steps(structure.schedule, _merge_in_parallel, stages, count):
            return replace(structure, name=f"{structure.name}, shared rows", shared_axes=count)
    return None


def _attach_in_parallel(sch: Schedule, producer: str, consumer: Stage) -> None:
    loops = sch.get_loops(consumer.block)[: consumer.spatial_count]
    sch.compute_at(producer, loops[-1])
    sch.parallel(loops[0])


def _with_attached_producers(structure: Structure) -> Structure | None:
    """Computes each elementwise stage that has one reader inside that reader's outer loop.

    Returns None if no stage qualifies. The move is only tried here; ``build`` applies it.
    """
    sch = structure.schedule
    attached: dict[str, str] = {}
    consumers = {stage.block: stage for stage in structure.stages if stage.spatial_count}
    for stage in structure.stages:
        cursor = find_block(scheduled_func(sch), stage.block)
        if cursor is None or stage.has_reduction or stage.block in attached.values():
            continue
        readers = _readers(sch, cursor)
        consumer = consumers.get(readers[0].name) if len(readers) == 1 else None
        if consumer and try_steps(sch, _attach_in_parallel, stage.block, consumer):
            attached[stage.block] = consumer.block
    name = f"{structure.name}, attached"
    return replace(structure, name=name, attached=attached) if attached else None


def inlined_schedules(program: Program) -> tuple[Schedule, Schedule | None]:
    """Returns one schedule with the cheap producers inlined, and one with all of them inlined.

    The second is None for a program with many blocks, which then gets a single structure.
    """
    cheap_inlined = _inline_producers(with_separate_nests(Schedule(program)), is_eager=False)
    is_short = len(leaf_blocks(program.func)) <= _MAX_BLOCKS_WITH_ALTERNATIVES
    return cheap_inlined, _inline_producers(cheap_inlined, is_eager=True) if is_short else None


def distinct_structures(structures: Iterable[Structure | None]) -> list[Structure]:
    """Drops each None, and each structure that repeats an earlier one under another name."""
    found: dict[tuple[str, int, bool], Structure] = {}
    for s in filter(None, structures):
        found.setdefault((str(s.schedule.trace), s.shared_axes, bool(s.attached)), s)
    return list(found.values())


def cpu_structures(program: Program) -> list[Structure]:
    """Returns the structures that suit a machine with caches."""
    cheap_inlined, all_inlined = inlined_schedules(program)
    fused = structure_of("fused", cheap_inlined, fuses=True)
    if all_inlined is None:
        return [fused]
    unfused, inlined = (
        structure_of("unfused", cheap_inlined, False),
        structure_of("inlined", all_inlined, True),
    )
    placed = _with_shared_rows(fused), _with_attached_producers(fused)
    return distinct_structures([fused, *placed, unfused, inlined, _with_shared_rows(inlined)])
