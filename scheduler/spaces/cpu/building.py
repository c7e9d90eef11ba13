"""Turning one candidate's tilings into schedule steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.cost_model.loop_nest import INNER, OUTER, UNPACKED, Tilings
from tilewright.primitives.core.handles import Loop
from tilewright.primitives.schedule import Schedule
from tilewright.programs.dtypes import numpy_type

from ..structures import Structure
from .tiling import StageKnobs

_CACHE_LINE = 64


@dataclass(frozen=True)
class _Piece:
    """One of the loops into which an axis is split."""

    loop: Loop
    level: int
    axis: int
    rank: int


def _split(sch: Schedule, loops: Sequence[Loop | None], tilings: Tilings) -> list[_Piece]:
    """Split each axis at the levels where it has more than one iteration; in nesting order."""
    pieces = []
    for axis, loop in enumerate(loops):
        sizes = tilings.sizes[0, :, axis].tolist()
        levels = [level for level, size in enumerate(sizes) if size > 1] or [OUTER]
        if loop is not None:
            factors = [None, *(sizes[level] for level in levels[1:])]
            made = sch.split(loop, factors) if len(levels) > 1 else [loop]
            ranks = tilings.ranks[0, :, axis]
            pieces += [_Piece(o, n, axis, int(ranks[n])) for o, n in zip(made, levels, strict=True)]
    ordered = sorted(pieces, key=lambda piece: piece.rank)
    if ordered != pieces:
        sch.reorder(*(piece.loop for piece in ordered))
    return ordered


def _run_in_parallel(sch: Schedule, loops: Sequence[Loop]) -> None:
    if loops:
        sch.parallel(sch.fuse(*loops) if len(loops) > 1 else loops[0])


def _pack(
    sch: Schedule,
    knobs: StageKnobs,
    tilings: Tilings,
    pieces: list[_Piece],
    operand: int,
    around: Loop | None,
) -> None:
    stage, rank = knobs.stage, tilings.pack_ranks(operand, knobs.nest)[0]
    outside = [piece for piece in pieces if piece.rank <= rank]
    place = outside[-1].loop if outside else around
    strides, vector, inside = (
        stage.operands[operand].strides,
        tilings.vector_axis[0],
        pieces[len(outside) :],
    )
    # The copy's layout follows the loops. One whose cells are broadcast keeps its long rows.
    keeps_rows = not strides[vector] and stage.operands[operand].is_deep and vector >= 0
    row = [p for p in inside if keeps_rows and p.axis == len(strides) - 1 and p.level != OUTER]
    laid = [*(piece for piece in inside if piece not in row), *row]
    if laid != inside:
        sch.reorder(*(piece.loop for piece in laid))
    copy = sch.pack(stage.block, stage.packable[operand] or 0, place, knobs.packed_type(operand))
    if laid != inside:
        sch.reorder(*(piece.loop for piece in inside))
    copied = [p for p in laid if strides[p.axis] and tilings.extents[0, p.axis] > 1]
    if not copied:
        return
    loops = sch.get_loops(copy)[-len(copied) :]
    lanes = [n for n, p in enumerate(copied) if p.level == INNER and p.axis == vector]
    lane = len(copied) - 1 if keeps_rows else next(iter(lanes), None)
    if lane is not None and strides[copied[lane].axis] == 1 and place is not None:
        # Follow the source, whose long rows the hardware prefetches.
        order = sorted(range(lane), key=lambda n: (-abs(strides[copied[n].axis]), copied[n].level))
        if order != sorted(order):
            sch.reorder(*(loops[n] for n in order))
    if row and len(copied) > len(row):
        # Rows of a power of two would all fall into the same sets of the cache.
        line = (
            _CACHE_LINE // numpy_type(knobs.packed_type(operand) or stage.dtypes[operand]).itemsize
        )
        sch.storage_align(copy, 0, -len(row) - 1, 2 * line, line)
    if lane is not None:
        sch.vectorize(loops[lane])
    if lane != len(copied) - 1 and copied[-1].level == INNER:
        sch.unroll(loops[-1])
    if place is None and tilings.is_parallel[0] and len(loops) > 1:
        shared = len(loops) - 1 if lane is None else lane
        if lane is not None and strides[copied[lane].axis] != 1:
            # Shuffles need several steps along the source's rows, so that loop stays serial.
            steps = (n for n in range(lane) if strides[copied[n].axis] == 1)
            shared = max(steps, default=lane)
        _run_in_parallel(sch, loops[: min(2, shared)])


def _tile(
    sch: Schedule,
    knobs: StageKnobs,
    tilings: Tilings,
    loops: Sequence[Loop | None],
    around: Loop | None,
) -> list[Loop]:
    """Tile a stage. Gives its loops over blocks of the independent axes."""
    stage, pieces = knobs.stage, _split(sch, loops, tilings)
    for operand in np.flatnonzero(tilings.packing[0] != UNPACKED):
        _pack(sch, knobs, tilings, pieces, int(operand), around)
    vector = tilings.vector_axis[0]
    for piece in pieces:
        if piece.level == INNER:
            (sch.vectorize if piece.axis == vector else sch.unroll)(piece.loop)
    has_steps = any(piece.axis >= stage.independent for piece in pieces)
    cells = [piece for piece in pieces if piece.axis < stage.independent]
    if (
        stage.epilogue
        and has_steps
        and cells
        and (cells[-1].level, cells[-1].axis) == (INNER, vector)
    ):
        sch.vectorize(sch.get_loops(stage.epilogue)[-1])
    return [p.loop for p in pieces if p.level == OUTER and p.axis < stage.independent]


def build_apart(
    sch: Schedule, structure: Structure, stages: Sequence[tuple[StageKnobs, Tilings]]
) -> None:
    for knobs, tilings in stages:
        block = knobs.stage.block
        if block in structure.attached:
            continue
        outer = _tile(sch, knobs, tilings, sch.get_loops(block), None)
        for producer in (name for name, host in structure.attached.items() if host == block):
            if outer:
                sch.compute_at(producer, outer[-1])
            if len(loops := sch.get_loops(producer)) > len(outer):
                sch.vectorize(loops[-1])
        if tilings.is_parallel[0]:
            _run_in_parallel(sch, outer)


def build_shared(
    sch: Schedule, structure: Structure, stages: Sequence[tuple[StageKnobs, Tilings]]
) -> None:
    """Every stage in one loop over shares of the leading axes, the last cut in blocks."""
    count, cuts = structure.shared_axes, []
    for knobs, tilings in stages:
        loops = sch.get_loops(knobs.stage.block)
        cut, rows = sch.split(loops[count - 1], [None, int(tilings.extents[0, count - 1])])
        _tile(sch, knobs, tilings, [*[None] * (count - 1), rows, *loops[count:]], cut)
        cuts.append(cut)
    sch.merge(*cuts)
    first, tilings = stages[0]
    if tilings.is_parallel[0]:
        _run_in_parallel(sch, sch.get_loops(first.stage.block)[:count])
