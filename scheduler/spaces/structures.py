"""The ways to inline, fuse and place a program's blocks, before any tiling."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise

from tvm import tirx

from tilewright.primitives.core.cursor import Cursor, find_block, leaf_blocks
from tilewright.primitives.schedule import Schedule, function_of
from tilewright.programs import ir
from tilewright.programs.program import Program

from .stages import (
    Stage,
    attempt,
    is_epilogue,
    members_of,
    nests_of,
    plain_blocks,
    separated,
    spatial_axes_first,
    stage_of,
    work_of,
)

_MOST_BLOCKS_WITH_CHOICES = 16
_MOST_INLINED_NODES = 400


@dataclass(frozen=True)
class Structure:
    """A schedule whose steps are all proved, and the stages that are left to tile."""

    name: str
    schedule: Schedule
    stages: tuple[Stage, ...]
    others: tuple[str, ...]
    """The first block of each nest that is no stage."""
    shared_axes: int = 0
    """How many leading axes of all the stages are tiled alike, and run in one loop."""
    attached: dict[str, str] = field(default_factory=dict)
    """Producers that run inside their consumer's outer loop."""


def _readers(sch: Schedule, producer: Cursor) -> list[Cursor]:
    written = set(producer.written)
    sites = leaf_blocks(function_of(sch))
    return [s for s in sites if s.name != producer.name and not written.isdisjoint(s.read)]


def _points(site: Cursor) -> int:
    return math.prod(ir.constant_int(loop.extent) or 1 for loop in site.all_loops)


def _is_worth_inlining(sch: Schedule, site: Cursor, is_eager: bool) -> bool:
    readers, buffer = _readers(sch, site), site.written[0]
    loads = [(reader, len(ir.accesses(reader.node, buffer))) for reader in readers]
    size = len(ir.collect(site.block.body, (ir.Load, tirx.Add, tirx.Mul, ir.Call)))
    if site.axes(ir.REDUCE) or size * sum(count for _, count in loads) > _MOST_INLINED_NODES:
        return False
    recomputed = sum(_points(reader) * count for reader, count in loads) / _points(site)
    return is_eager or recomputed <= 1 or (recomputed <= 4 and not work_of(site).calls)


def _inlined(sch: Schedule, is_eager: bool) -> Schedule:
    arguments = set(function_of(sch).params)
    for name in [site.name for site in plain_blocks(sch)]:
        site = find_block(function_of(sch), name)
        if site and arguments.isdisjoint(site.written) and _is_worth_inlining(sch, site, is_eager):
            sch = attempt(sch, lambda s, name=name: s.compute_inline(name)) or sch  # type: ignore[misc]
    return sch


def structure_of(name: str, sch: Schedule, fuses: bool) -> Structure:
    independent = {}
    for plain in plain_blocks(sch):
        sch, independent[plain.name] = spatial_axes_first(sch, plain)
    for block in list(independent) if fuses else ():
        site = find_block(function_of(sch), block)
        readers = [] if site is None or not site.axes(ir.REDUCE) else _readers(sch, site)
        for reader in readers:
            if (
                site
                and reader.name in independent
                and _points(reader) * len(readers)
                <= math.prod(int(loop.extent) for loop in site.loops[: independent[block]])
            ):
                pair = block, reader.name
                fused = attempt(sch, lambda s, pair=pair: s.fuse_blocks(*pair))  # type: ignore[misc]
                if fused is not None and all(
                    len(members_of(nest)) <= 2 or members_of(nest)[0].name not in independent
                    for nest in nests_of(fused)
                ):
                    sch = fused
    stages, others = [], []
    for nest in nests_of(sch):
        first, *rest = members_of(nest)
        if first.name in independent and all(map(is_epilogue, rest)):
            stages.append(stage_of(first, independent[first.name], next(iter(rest), None)))
        else:
            others.append(first.name)
    return Structure(name, sch, tuple(stages), tuple(others))


def _sharing_rows(structure: Structure) -> Structure | None:
    """All stages in one loop over their common leading axes, so that temporaries stay in cache."""
    stages = structure.stages
    if len(stages) < 2 or structure.others:
        return None
    for count in range(min(stage.independent for stage in stages), 0, -1):
        leading = stages[0].extents[:count]
        if math.prod(leading) > 1 and all(
            a.extents[:count] == b.extents[:count] for a, b in pairwise(stages)
        ):

            def merge(sch: Schedule, count: int = count) -> None:
                sch.merge(*(sch.get_loops(stage.block)[count - 1] for stage in stages))
                for loop in sch.get_loops(stages[0].block)[:count]:
                    sch.parallel(loop)

            if attempt(structure.schedule, merge):
                return replace(structure, name=f"{structure.name}, shared rows", shared_axes=count)
    return None


def _attaching_producers(structure: Structure) -> Structure | None:
    sch = structure.schedule
    attached: dict[str, str] = {}
    stages = {stage.block: stage for stage in structure.stages}
    for stage in structure.stages:
        site = find_block(function_of(sch), stage.block)
        if (
            site is None
            or stage.independent < len(stage.extents)
            or stage.block in attached.values()
        ):
            continue
        readers = [reader.name for reader in _readers(sch, site)]
        if len(readers) == 1 and readers[0] in stages and stages[readers[0]].independent:
            host = stages[readers[0]]

            def attach(sch: Schedule, block: str = stage.block, host: Stage = host) -> None:
                loops = sch.get_loops(host.block)[: host.independent]
                sch.compute_at(block, loops[-1])
                sch.parallel(loops[0])

            if attempt(sch, attach):
                attached[stage.block] = host.block
    return (
        replace(structure, name=f"{structure.name}, attached", attached=attached)
        if attached
        else None
    )


def inlinings(program: Program) -> tuple[Schedule, Schedule | None]:
    """With the cheap producers inlined, and with all; a very long program gets only the first."""
    lean = _inlined(separated(Schedule(program)), is_eager=False)
    has_choices = len(leaf_blocks(program.func)) <= _MOST_BLOCKS_WITH_CHOICES
    return lean, _inlined(lean, is_eager=True) if has_choices else None


def distinct(structures: Iterable[Structure | None]) -> list[Structure]:
    found: dict[tuple[str, int, bool], Structure] = {}
    for s in filter(None, structures):
        found.setdefault((str(s.schedule.trace), s.shared_axes, bool(s.attached)), s)
    return list(found.values())


def structures_of(program: Program) -> list[Structure]:
    """Those that suit a machine with caches."""
    lean, eager = inlinings(program)
    fused = structure_of("fused", lean, fuses=True)
    if eager is None:
        return [fused]
    unfused, inlined = structure_of("unfused", lean, False), structure_of("inlined", eager, True)
    placed = _sharing_rows(fused), _attaching_producers(fused)
    return distinct([fused, *placed, unfused, inlined, _sharing_rows(inlined)])
