"""Turns the tilings of one CPU candidate into schedule steps.

Every ``Tilings`` here has a single row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilewright.cost_model.cpu.features import CACHE_LINE_BYTES
from tilewright.cost_model.cpu.tilings import INNER, OUTER, UNPACKED, Tilings
from tilewright.primitives.core.handles import Loop
from tilewright.primitives.schedule import Schedule
from tilewright.programs.dtypes import numpy_type

from ..stages import fuse_all
from ..structures import Structure
from .tiling import StageKnobs

TiledStages: TypeAlias = list[tuple[StageKnobs, Tilings]]


@dataclass(frozen=True)
class _SplitLoop:
    """One of the loops into which an axis is split."""

    loop: Loop
    level: int
    axis: int
    position: int


def _split(sch: Schedule, loops: Sequence[Loop | None], tilings: Tilings) -> list[_SplitLoop]:
    """Splits each axis at the levels where it has more than one iteration, and orders the loops.

    Returns them from the outermost to the innermost. An axis whose loop is None is left out.
    """
    parts = []
    for axis, loop in enumerate(loops):
        sizes = tilings.sizes[0, :, axis].tolist()
        levels = [level for level, size in enumerate(sizes) if size > 1] or [OUTER]
        if loop is not None:
            factors = [None, *(sizes[level] for level in levels[1:])]
            new_loops = sch.split(loop, factors) if len(levels) > 1 else [loop]
            positions = tilings.positions[0, :, axis].tolist()
            parts += [
                _SplitLoop(o, n, axis, positions[n]) for o, n in zip(new_loops, levels, strict=True)
            ]
    ordered = sorted(parts, key=lambda part: part.position)
    if ordered != parts:
        sch.reorder(*(part.loop for part in ordered))
    return ordered


def _run_in_parallel(sch: Schedule, loops: Sequence[Loop]) -> None:
    if loops:
        sch.parallel(fuse_all(sch, loops))


def _pack(
    sch: Schedule,
    knobs: StageKnobs,
    tilings: Tilings,
    parts: list[_SplitLoop],
    operand: int,
    enclosing: Loop | None,
) -> None:
    """Packs an operand, then reorders, vectorizes and parallelizes the loops of the copy."""
    stage, position = knobs.stage, tilings.pack_positions(operand, knobs.stage)[0]
    outside = [part for part in parts if part.position <= position]
    pack_loop = outside[-1].loop if outside else enclosing
    inside = parts[len(outside) :]
    strides, vector = stage.operands[operand].strides, tilings.vector_axis[0]
    # ``pack`` lays the copy out in loop order. An operand that is broadcast to the lanes should
    # keep its contiguous rows, so the loops along those rows go innermost while it is packed.
    keeps_rows = not strides[vector] and stage.operands[operand].is_contiguous and vector >= 0
    row = [p for p in inside if keeps_rows and p.axis == len(strides) - 1 and p.level != OUTER]
    layout = [*(part for part in inside if part not in row), *row]
    if layout != inside:
        sch.reorder(*(part.loop for part in layout))
    dtype = knobs.packed_type(operand)
    copy = sch.pack(stage.block, stage.packable[operand], pack_loop, dtype)
    if layout != inside:
        sch.reorder(*(part.loop for part in inside))
    copied = [p for p in layout if strides[p.axis] and tilings.extents[0, p.axis] > 1]
    if not copied:
        return
    loops = sch.get_loops(copy)[-len(copied) :]
    # ``lane`` is the index of the copy's loop that is vectorized, if any.
    lanes = (n for n, p in enumerate(copied) if p.level == INNER and p.axis == vector)
    lane = len(copied) - 1 if keeps_rows else next(lanes, None)
    if lane is not None and strides[copied[lane].axis] == 1 and pack_loop is not None:
        # Copy in the order of the source, because the hardware prefetches along its rows.
        order = sorted(range(lane), key=lambda n: (-abs(strides[copied[n].axis]), copied[n].level))
        if order != sorted(order):
            sch.reorder(*(loops[n] for n in order))
    if row and len(copied) > len(row):
        # Pad the rows. If their length were a power of two, all would map to the same cache sets.
        line = CACHE_LINE_BYTES // numpy_type(dtype or stage.dtypes[operand]).itemsize
        sch.storage_align(copy, 0, -len(row) - 1, 2 * line, line)
    if lane is not None:
        sch.vectorize(loops[lane])
    if lane != len(copied) - 1 and copied[-1].level == INNER:
        sch.unroll(loops[-1])
    if pack_loop is None and tilings.is_parallel[0] and len(loops) > 1:
        parallel_count = len(loops) - 1 if lane is None else lane
        if lane is not None and strides[copied[lane].axis] != 1:
            # Transposing by shuffles takes several iterations along the source's rows at once, so
            # that loop must stay serial.
            along_rows = (n for n in range(lane) if strides[copied[n].axis] == 1)
            parallel_count = max(along_rows, default=lane)
        _run_in_parallel(sch, loops[: min(2, parallel_count)])


def _tile(
    sch: Schedule,
    knobs: StageKnobs,
    tilings: Tilings,
    loops: Sequence[Loop | None],
    enclosing: Loop | None,
) -> list[Loop]:
    """Tiles a stage, and returns its loops over the cache blocks of its spatial axes.

    ``enclosing`` is the shared loop in which the stage runs, if there is one.
    """
    stage, parts = knobs.stage, _split(sch, loops, tilings)
    for operand in np.flatnonzero(tilings.packing[0] != UNPACKED):
        _pack(sch, knobs, tilings, parts, int(operand), enclosing)
    vector = tilings.vector_axis[0]
    for part in parts:
        if part.level == INNER:
            (sch.vectorize if part.axis == vector else sch.unroll)(part.loop)
    has_reduction = any(part.axis >= stage.spatial_count for part in parts)
    spatial = [part for part in parts if part.axis < stage.spatial_count]
    ends_in_vector = spatial and (spatial[-1].level, spatial[-1].axis) == (INNER, vector)
    if stage.epilogue and has_reduction and ends_in_vector:
        sch.vectorize(sch.get_loops(stage.epilogue)[-1])
    return [part.loop for part in spatial if part.level == OUTER]


def build_separate_nests(sch: Schedule, structure: Structure, stages: TiledStages) -> None:
    """Tiles each stage in its own nest, and moves attached producers into their consumers."""
    for knobs, tilings in stages:
        block = knobs.stage.block
        if block in structure.attached:
            continue
        outer = _tile(sch, knobs, tilings, sch.get_loops(block), None)
        for producer in (p for p, consumer in structure.attached.items() if consumer == block):
            if outer:
                sch.compute_at(producer, outer[-1])
            if len(loops := sch.get_loops(producer)) > len(outer):
                sch.vectorize(loops[-1])
        if tilings.is_parallel[0]:
            _run_in_parallel(sch, outer)


def build_shared_loop(sch: Schedule, structure: Structure, stages: TiledStages) -> None:
    """Tiles the stages inside one loop over their shared axes. The last of those is blocked."""
    count, outer_loops = structure.shared_axes, []
    for knobs, tilings in stages:
        loops = sch.get_loops(knobs.stage.block)
        outer, rows = sch.split(loops[count - 1], [None, int(tilings.extents[0, count - 1])])
        _tile(sch, knobs, tilings, [*[None] * (count - 1), rows, *loops[count:]], outer)
        outer_loops.append(outer)
    sch.merge(*outer_loops)
    first, tilings = stages[0]
    if tilings.is_parallel[0]:
        _run_in_parallel(sch, sch.get_loops(first.stage.block)[:count])
