"""The knobs of one stage on a CPU, and the loop extents and order that their values stand for.

Each axis is split into three levels. For a matrix product, that gives::

    for i_0, j_0 in ...:                # OUTER: cache blocks, divided among the threads
        for k_0 in ...:                 # OUTER: cache blocks of the first reduction axis
            for i_1, j_1 in ...:        # MIDDLE: the register tiles in a block
                for k_1 in ...:         # MIDDLE: the reduction
                    for k_2, i_2 in unrolled(...):      # INNER: the rows of the tile
                        for j_2 in vectorized(...):     # INNER: its vectors
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.cost_model.cpu.features import CpuHardware
from tilewright.cost_model.cpu.tilings import (
    INNER,
    MIDDLE,
    OUTER,
    PACKED_BLOCK,
    PACKED_WHOLE,
    UNPACKED,
    Tilings,
)
from tilewright.cost_model.loop_nest import Work, at_axis
from tilewright.programs.dtypes import Array
from tilewright.targets.cpu.instruction_sets import InstructionSet
from tilewright.targets.cpu.passes.dot_products import PAIRS, narrow_factors, terms_per_instruction
from tilewright.targets.cpu.passes.loop_fitting import lanes_for

from ..base import Knob, KnobValue
from ..staged_space import KnobReader
from ..stages import Stage

_PACKINGS = ("none", "whole", "block", "panel")
"""The values of a "pack" knob, in the order of UNPACKED and the PACKED constants."""
_BLOCK_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 4096)
_TILE_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 20, 24, 28)
_TILE_VECTORS = (1, 2, 3, 4, 5, 6, 8)
_MIN_REDUCTION_BLOCK = 32
_MAX_WINDOW = 7
"""A reduction axis up to this long, such as a convolution's window, unrolls fully or not at all."""
_MAX_PACKED_OPERANDS = 3


def _block_counts(extent: int, min_size: int, threads: int) -> list[int]:
    """Returns the numbers of blocks to try for an axis, including multiples of the thread count."""
    counts = {*_BLOCK_COUNTS, *(threads * count for count in _BLOCK_COUNTS[:4])}
    return sorted(count for count in counts if count == 1 or count * min_size <= extent)


def ceildiv(a: Array | int, b: Array | int) -> Array:
    return -(np.negative(a) // b)


class StageKnobs:
    """The knobs of one stage, and the tilings that their values stand for."""

    def __init__(self, stage: Stage, cpu: CpuHardware, isa: InstructionSet, prefix: str) -> None:
        self._cpu, self._axes = cpu, np.arange(len(stage.extents))
        self._is_spatial = self._axes < stage.spatial_count
        self._reduction_axes = [
            n for n in range(stage.spatial_count, len(stage.extents)) if stage.extents[n] > 1
        ]
        self._packable = list(stage.packable)[:_MAX_PACKED_OPERANDS]
        self.stage = replace(stage, lanes=lanes_for(stage.body, cpu.vector_bytes))
        if self._packable == [0, 1] and len(stage.operands) == 3 and narrow_factors(stage.body):
            # An integer dot product handles several terms, with their casts, in one instruction.
            length = terms_per_instruction(list(stage.dtypes[:2]), isa)
            if self._reduction_axes and 1 < length <= stage.extents[self._reduction_axes[-1]]:
                self.stage = replace(self.stage, dot_length=length, work=Work(1))
        divided = {name: stage.extents[axis] for name, axis in self._block_knobs().items()}
        self.knobs = [
            Knob(prefix + name, tuple(values), divided.get(name))
            for name, values in self._choices().items()
        ]

    def packed_type(self, operand: int) -> str | None:
        """Returns the wider type to which packing converts an operand, or None if there is none."""
        dtype = self.stage.dtypes[operand]
        if dtype in ("float16", "bfloat16"):
            return "float32"
        return "int16" if self.stage.dot_length == PAIRS and dtype != "int16" else None

    def _block_knobs(self) -> dict[str, int]:
        """Returns the name of each knob that counts cache blocks, and the axis that it divides."""
        spatial = {f"blocks {axis}": axis for axis in self.stage.spatial_axes}
        return spatial | ({"depth blocks": self._reduction_axes[0]} if self._reduction_axes else {})

    def _vector_axes(self) -> list[int]:
        """Returns the axes that need the fewest gathers if they are vectorized."""
        axes = self.stage.spatial_axes + (self._reduction_axes[-1:] if self.stage.commutes else [])
        # Packing makes an operand contiguous, and a reduction's result stays in registers.
        in_place = [
            operand
            for n, operand in enumerate(self.stage.operands)
            if n not in self._packable and not (operand.is_written and self._reduction_axes)
        ]
        gathers = {axis: sum(o.strides[axis] not in (0, 1) for o in in_place) for axis in axes}
        return [axis for axis in axes if gathers[axis] == min(gathers.values())] or [-1]

    def _choices(self) -> dict[str, Sequence[KnobValue]]:
        """Returns the values of each knob. Trials are recorded under these names."""
        stage, cpu = self.stage, self._cpu
        choices: dict[str, Sequence[KnobValue]] = {
            "vector axis": self._vector_axes(),
            "vectors": _TILE_VECTORS if self._reduction_axes else (1, 2, 4),
            "parallel": (0, 1) if cpu.threads > 1 else (0,),
        }
        for axis in stage.spatial_axes:
            choices[f"blocks {axis}"] = _block_counts(stage.extents[axis], 1, cpu.threads)
        if self._reduction_axes:
            reduction_extent = stage.extents[self._reduction_axes[0]]
            choices |= {
                "row axis": range(max(1, len(stage.spatial_axes) - (not stage.commutes)))[:3],
                "rows": [rows for rows in _TILE_ROWS if rows < cpu.registers],
                "depth blocks": _block_counts(reduction_extent, _MIN_REDUCTION_BLOCK, 1),
                "unroll": (1, 2, 4),
                "vector outside": (0, 1),
                **{f"pack {n}": _PACKINGS for n in self._packable},
            }
        return choices

    def tilings(
        self, knob: KnobReader, extents: Array, repeats: Array, is_parallel: Array | None
    ) -> Tilings:
        """Turns the knob values of many candidates into their tilings.

        ``is_parallel`` is None for a nest on its own. For a nest inside a loop that it shares with
        others, it says whether that loop is parallel, ``repeats`` counts that loop's iterations,
        and ``extents`` are those of one iteration.
        """
        vector = knob("vector axis", -1)
        is_dot = (self.stage.dot_length > 1) & (vector >= 0) & (vector < self.stage.spatial_count)
        is_vector = self._axes == vector[:, None]
        is_row = self._row_axis(knob, extents, is_vector)
        tile = self._register_tile(knob, extents, is_vector, is_row, is_dot)
        is_row &= tile > 1
        sizes = self._loop_sizes(knob, extents, tile, in_shared_loop=is_parallel is not None)
        if is_parallel is None:
            tasks = sizes[:, OUTER, self._is_spatial].prod(axis=1)
            is_parallel = (knob("parallel", 0) == 1) & (tasks > 1)
        positions = self._loop_order(knob, is_vector, is_row, is_dot)
        packing = self._packing(knob, vector, is_dot, repeats)
        row = np.where(is_row, self._axes, -1).max(axis=1, initial=-1)
        return Tilings(sizes, positions, vector, row, packing, is_parallel, extents, repeats)

    def _row_axis(self, knob: KnobReader, extents: Array, is_vector: Array) -> Array:
        """Returns a mask ``[candidate, axis]`` of the axis along which the tile's rows lie.

        Only a reduction has rows. The knob counts outwards from the innermost eligible axis.
        """
        eligible = self._is_spatial & ~is_vector & (extents > 1) & bool(self._reduction_axes)
        from_inside = np.cumsum(eligible[:, ::-1], axis=1)[:, ::-1] - 1
        chosen = np.minimum(knob("row axis", 0), eligible.sum(axis=1) - 1)
        return eligible & (from_inside == chosen[:, None])

    def _register_tile(
        self, knob: KnobReader, extents: Array, is_vector: Array, is_row: Array, is_dot: Array
    ) -> Array:
        """Returns the INNER extents: the vectors' width, the rows that fit, and the unrolling."""
        lanes, vector_extent = self.stage.lanes, at_axis(extents, knob("vector axis", -1), 1)
        width = np.minimum(knob("vectors", 1) * lanes, vector_extent)
        rows = np.clip(self._cpu.registers // ceildiv(width, lanes), 1, knob("rows", 1))
        tile = np.where(is_row, rows[:, None], 1)
        if self._reduction_axes:
            last, unroll = self._reduction_axes[-1], knob("unroll", 1)
            if self.stage.extents[last] <= _MAX_WINDOW:
                unroll = np.where(unroll > 1, self.stage.extents[last], 1)
            tile[:, last] = np.where(is_dot, self.stage.dot_length, unroll)
        return np.minimum(np.where(is_vector, width[:, None], tile), extents)

    def _loop_sizes(
        self, knob: KnobReader, extents: Array, tile: Array, in_shared_loop: bool
    ) -> Array:
        """Groups each axis's tiles into cache blocks, and returns ``Tilings.sizes``."""
        blocks = np.ones_like(tile)
        # A shared loop already divides the work for threads and caches. Inside one, cache blocks
        # only serve to bound the size of packed copies.
        if self._packable or not in_shared_loop:
            for name, axis in self._block_knobs().items():
                blocks[:, axis] = knob(name, 1)
        tiles = ceildiv(extents, tile)
        tiles_per_block = ceildiv(tiles, blocks)
        return np.stack([ceildiv(tiles, tiles_per_block), tiles_per_block, tile], axis=1)

    def _loop_order(
        self, knob: KnobReader, is_vector: Array, is_row: Array, is_dot: Array
    ) -> Array:
        """Returns ``Tilings.positions``. Each level lies wholly inside the one before it."""
        axes, count = self._axes, len(self._axes)
        level_span = 2 * count + 4
        positions = np.empty((len(is_vector), 3, count), np.int64)
        positions[:, OUTER] = axes
        # MIDDLE: the other spatial axes, the row axis, and then the reduction axes. The vector axis
        # is the first or the last of the spatial ones.
        vector_position = np.where(knob("vector outside", 0), 0, count + 2)[:, None]
        spatial = np.select([is_vector, is_row], [vector_position, count + 1], axes + 1)
        positions[:, MIDDLE] = level_span + np.where(self._is_spatial, spatial, count + 3 + axes)
        # INNER: the unrolled reduction, the rows, the vector, and then a dot product's terms.
        inner = np.select([is_vector, is_row], [count + 1, count], axes)
        positions[:, INNER] = 2 * level_span + inner
        if self._reduction_axes:
            positions[is_dot, INNER, self._reduction_axes[-1]] = positions.max() + 1
        return positions

    def _packing(self, knob: KnobReader, vector: Array, is_dot: Array, repeats: Array) -> Array:
        """Returns ``Tilings.packing``: the knobs' choices, overruled where they cannot work."""
        packing = np.full((len(vector), len(self.stage.operands)), UNPACKED)
        for n in self._packable:
            operand, chosen = self.stage.operands[n], knob(f"pack {n}", UNPACKED)
            # A dot product reads each lane's terms from adjacent elements of the right type. Only
            # an operand that is broadcast to the lanes can have that layout without packing.
            has_layout = operand.is_contiguous and not self.packed_type(n)
            must_pack = is_dot & ~(has_layout & (operand.strides[vector] == 0))
            packing[:, n] = np.where(must_pack & (chosen == UNPACKED), PACKED_BLOCK, chosen)
        if (repeats > 1).any():
            # Inside a shared loop, the whole operand may not have been computed yet.
            packing[packing == PACKED_WHOLE] = PACKED_BLOCK
        return packing

    def attached_tilings(self, consumer: Stage, outer: Tilings) -> Tilings:
        """Returns this stage's tilings when it runs in each cache block of a consumer.

        ``outer`` holds the consumer's tilings. The stage computes what one block reads, including
        any halo. Its own knobs are ignored: it vectorizes its last axis.
        """
        stage, is_spatial = self.stage, np.arange(len(consumer.extents)) < consumer.spatial_count
        block = np.where(is_spatial, outer.sizes[:, MIDDLE:].prod(axis=1), outer.extents)
        extents = np.tile(np.array(stage.extents, np.int64), (len(block), 1))
        for name, read in zip(consumer.buffers, consumer.operands, strict=True):
            if name == stage.buffers[-1]:
                spans = 1 + (block - 1) @ np.abs(read.coefficients).T
                needed = spans @ (stage.operands[-1].coefficients != 0)
                extents = np.where(needed > 0, np.minimum(needed, extents), extents)
        fixed = {"vector axis": len(stage.extents) - 1, "vectors": 4}

        def knob(name: str, default: int) -> Array:
            return np.full(len(block), fixed.get(name, default))

        repeats = outer.sizes[:, OUTER, is_spatial].prod(axis=1)
        return self.tilings(knob, extents, repeats, outer.is_parallel)
