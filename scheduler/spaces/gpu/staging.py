"""Copies the operands that a workgroup reuses to shared memory, a slice of the terms at a time."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from tilewright.cost_model.gpu.mappings import (
    ACROSS_THREADS,
    BANKS,
    IN_DOTS,
    MATRIX_ALIGNMENT,
    ON_MATRICES,
    VECTOR,
    Mappings,
    prefetched_registers,
    staged_bytes,
)
from tilewright.primitives.core.handles import Block, Loop
from tilewright.primitives.schedule import Schedule
from tilewright.programs import ir
from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.size_ranges.extents import nominal_extent
from tilewright.targets.spirv.passes.pipelining import PREFETCH
from tilewright.targets.spirv.passes.storage_classes import DOUBLE_BUFFER
from tilewright.targets.spirv.profile import Profile

from ..base import Knob
from ..nests import cursor_on, fuse_all
from ..staged_space import KnobReader
from ..stages import Stage
from .limits import POWERS_OF_TWO, ceil_pow2
from .loops import bind_threads, existing, split_by

MAX_WINDOW = 7
"""A reduction axis up to this long, such as a convolution's window, unrolls fully or not at all."""
_MAX_STAGED_OPERANDS, _MAX_UNROLLED_ROUNDS = 2, 16
_MAX_PREFETCHED_REGISTERS = 32
"""They are live during all the arithmetic. With more, drivers spill or keep few subgroups."""


class StagingRule:
    def __init__(self, stage: Stage, profile: Profile, local: Collection[str] = ()) -> None:
        """``local`` names the buffers that the same dispatch writes, which are not copied."""
        self._stage, self._is_gpu = stage, profile.kind == "gpu"
        self._subgroup = profile.subgroup_size
        moves, reduces = np.array(stage.extents) > 1, stage.is_one_update and stage.has_reduction
        reused = (f for f in stage.factors if f.is_packable and (moves & ~f.uses).any())
        loads = [f.operands[0] for f in reused if reduces and not f.work and f.uses[-1]]
        loads = [n for n in loads if not stage.operands[n].is_irregular.any()]
        self._operands = [n for n in loads if stage.buffers[n] not in local][:_MAX_STAGED_OPERANDS]

    def knobs(self) -> list[Knob]:
        if not self._operands:
            return []
        return [
            Knob("depth", POWERS_OF_TWO[2:6]),
            *(Knob(name, (0, 1)) for name in ("pad", "double")),
            *(Knob(f"stage {n}", (0, 1)) for n in self._operands),
            Knob("prefetch", (0, 1) if self._is_gpu else (0,), default=0),
        ]

    def decide(self, knob: KnobReader, direct: Mappings, room: Array | int) -> Mappings:
        """Stages the chosen operands, in the candidates where they all fit in ``room`` bytes."""
        if not self._operands or (terms := self._stage.extents_in_focus[-1]) <= MAX_WINDOW:
            return direct
        is_shared = (direct.threads_x * direct.threads_y > 1) | (direct.mode == ON_MATRICES)
        staged = direct.staged.copy()
        for n in self._operands:
            staged[:, n] = knob(f"stage {n}", 0) * is_shared * (direct.mode != ACROSS_THREADS)
        # Narrow terms come in slices of as many bytes as wide ones.
        scale = np.where(
            direct.mode >= ON_MATRICES, max(4 // self._stage.operands[0].itemsize, 1), 1
        )
        depth = np.maximum(np.minimum(knob("depth", 1) * scale, ceil_pow2(terms)), direct.unroll)
        wanted = replace(
            direct,
            staged=staged,
            depth=np.where(direct.mode == ON_MATRICES, np.gcd(depth, terms), depth),
            is_padded=knob("pad", 0),
            is_double_buffered=knob("double", 0),
            is_prefetched=knob("prefetch", 0),
        )
        is_light = (
            prefetched_registers(self._stage, wanted, self._subgroup) <= _MAX_PREFETCHED_REGISTERS
        )
        wanted = replace(wanted, is_prefetched=wanted.is_prefetched * is_light)
        return wanted.where(
            staged.any(axis=1) & (staged_bytes(self._stage, wanted) <= room), direct
        )


def add_copies(sch: Schedule, stage: Stage, m: Mappings) -> list[Block]:
    """Adds a copy of each staged operand, with the axis last along which it is read in vectors."""
    copies, last = [], len(stage.extents) - 1
    for n in np.flatnonzero(m.staged[0]).tolist():
        cursor, operand = cursor_on(sch, stage.block), stage.operands[n]
        innermost = [int(m.y_axis[0]), int(m.x_axis[0])]
        if m.mode[0] == IN_DOTS or (m.mode[0] == ON_MATRICES and operand.is_contiguous):
            innermost.append(last)
        axes = np.flatnonzero(operand.uses).tolist()
        axes.sort(key=lambda axis: innermost.index(axis) if axis in innermost else -1)
        values = [hash(value) for value in cursor.node.iter_values]
        places = [values.index(hash(cursor.loops[axis].loop_var)) for axis in axes]
        layout = lambda *at, places=places: [at[place] for place in places]  # noqa: E731
        copies.append(sch.reindex_cache_read(stage.block, operand.buffer, "shared", layout))
    return copies


def _in_source_order(sch: Schedule, copy: Block, count: int) -> list[Loop]:
    """Orders a copy's last loops so that neighbouring threads read neighbouring elements."""
    cursor, loops = cursor_on(sch, str(sch.get(copy).name_hint)), sch.get_loops(copy)[-count:]
    indices = ir.substitute(ir.listed(cursor.block.body.value.indices), ir.bindings(cursor.node))

    def dimension(loop: Loop) -> int:
        used = (n for n, at in enumerate(indices) if ir.uses(at, {sch.get(loop).loop_var}))
        return max(used, default=-1)

    if (ordered := sorted(loops, key=dimension)) != loops:
        sch.reorder(*ordered)
    return ordered


def fill_together(
    sch: Schedule, copies: Sequence[Block], at: Loop, threads: Sequence[int], m: Mappings
) -> None:
    """Moves the copies under the loop ``at``, and divides each among the threads z, y and x."""
    for copy in copies:
        sch.compute_at(copy, at)
        around = [sch.get(loop).loop_var for loop in sch.get_loops(copy)]
        if (
            count := len(around)
            - 1
            - [hash(var) for var in around].index(hash(sch.get(at).loop_var))
        ):
            loops = _in_source_order(sch, copy, count)
            extents = [nominal_extent(sch.get(loop).extent) for loop in loops]
            each = int(np.prod(extents)) / int(np.prod(threads))
            width = VECTOR if extents[-1] % VECTOR == 0 and each >= VECTOR else 1
            rounds, z, y, x, lane = split_by(sch, fuse_all(sch, loops), [*threads, width])
            sch.reorder(*existing(z, y, x, rounds))
            bind_threads(sch, x, y, z)
            for loop in existing(rounds) if each <= _MAX_UNROLLED_ROUNDS * width else ():
                sch.unroll(loop)
            for loop in existing(lane):
                sch.vectorize(loop)
        (region,) = sch.get(copy).writes
        if m.is_padded[0] and len(region.region) > 1:
            unit = (
                MATRIX_ALIGNMENT // numpy_type(ir.dtype_of(region.source)).itemsize
                if m.mode[0] == ON_MATRICES
                else VECTOR
            )
            sch.storage_align(copy, 0, -2, 2 * unit if m.mode[0] >= ON_MATRICES else BANKS, unit)
    for name, is_on in ((DOUBLE_BUFFER, m.is_double_buffered), (PREFETCH, m.is_prefetched)):
        if copies and is_on[0]:
            sch.annotate(at, name, 1)
