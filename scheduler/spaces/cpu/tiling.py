"""The knobs of one stage, and the loop extents and order that their values stand for.

From the outside in, a stage runs: blocks of its independent axes, shared among threads; blocks of
its first step axis; tiles within a block; the steps; and a register tile of rows and vectors.
"""

from collections.abc import Callable

import numpy as np

from tilewright.cost_model.loop_nest import (
    INNER,
    MIDDLE,
    OUTER,
    PACKED_BLOCK,
    PACKED_WHOLE,
    UNPACKED,
    Array,
    Hardware,
    LoopNest,
    Tilings,
    Work,
)
from tilewright.targets.cpu.passes.dot_products import PAIRS

from ..base import Knob
from ..stages import Stage

PACKINGS = ("none", "whole", "block", "panel")
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 4096)
_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 20, 24, 28)
_VECTORS = (1, 2, 3, 4, 5, 6, 8)
_UNROLLS = (1, 2, 4)
_SHORTEST_DEPTH = 32
_LONGEST_WINDOW = 7
_MOST_PACKED_OPERANDS = 3


def block_counts(extent: int, smallest: int, threads: int) -> tuple[int, ...]:
    """Numbers of blocks for an axis. Those that suit the threads are among them."""
    counts = {*_COUNTS, *(threads * count for count in _COUNTS[:4])}
    return tuple(sorted(count for count in counts if count == 1 or count * smallest <= extent))


def ceildiv(a: Array | int, b: Array | int) -> Array:
    return -(np.negative(a) // b)


class StageKnobs:
    def __init__(self, stage: Stage, hardware: Hardware, prefix: str, group: int) -> None:
        self.stage, self._hardware, self._prefix = stage, hardware, prefix
        widest = max(max(operand.itemsize for operand in stage.operands), 1)
        lanes = hardware.vector_bytes // widest
        self._steps = [
            axis for axis in range(stage.independent, len(stage.extents)) if stage.extents[axis] > 1
        ]
        group = group if self._steps and stage.extents[self._steps[-1]] >= group else 1
        work = stage.work if group == 1 else Work(1)
        self.nest = LoopNest(
            stage.extents,
            stage.independent,
            stage.operands,
            work,
            stage.epilogue_work,
            lanes,
            group,
        )
        self._packed = [n for n, read in enumerate(stage.packable) if read is not None][
            :_MOST_PACKED_OPERANDS
        ]
        cut = {f"blocks {axis}": extent for axis, extent in enumerate(stage.extents)}
        cut["depth blocks"] = stage.extents[self._steps[0]] if self._steps else 1
        self.knobs = [
            Knob(prefix + name, tuple(values), cut.get(name))
            for name, values in self._choices().items()
        ]

    def packed_type(self, operand: int) -> str | None:
        """The wider type that the arithmetic takes, if any."""
        dtype = self.stage.dtypes[operand]
        if dtype in ("float16", "bfloat16"):
            return "float32"
        return "int16" if self.nest.group == PAIRS and dtype != "int16" else None

    def _vector_axes(self) -> list[int]:
        """The axes along which every operand is contiguous, constant, or can be packed."""
        stage = self.stage
        axes = [axis for axis in range(stage.independent) if stage.extents[axis] > 1]
        axes += self._steps[-1:] if stage.commutes else []

        def gathers(axis: int) -> int:
            unpackable = (o for n, o in enumerate(stage.operands) if n not in self._packed)
            return sum(
                o.strides[axis] not in (0, 1) and not (o.is_written and self._steps)
                for o in unpackable
            )

        fewest = min(map(gathers, axes), default=0)
        return [axis for axis in axes if gathers(axis) == fewest] or [-1]

    def _choices(self) -> dict[str, tuple[int | str, ...] | list[int]]:
        stage, hardware = self.stage, self._hardware
        free = [axis for axis in range(stage.independent) if stage.extents[axis] > 1]
        choices: dict[str, tuple[int | str, ...] | list[int]] = {
            "vector axis": self._vector_axes(),
            "vectors": _VECTORS if self._steps else (1, 2, 4),
            "parallel": (0, 1) if hardware.threads > 1 else (0,),
        }
        for axis in free:
            choices[f"blocks {axis}"] = block_counts(stage.extents[axis], 1, hardware.threads)
        if self._steps:
            choices["row axis"] = list(range(max(1, len(free) - (not stage.commutes))))[:3]
            choices["rows"] = [rows for rows in _ROWS if rows < hardware.registers]
            choices["depth blocks"] = block_counts(
                stage.extents[self._steps[0]], _SHORTEST_DEPTH, 1
            )
            choices["unroll"] = _UNROLLS
            choices["vector outside"] = (0, 1)
            choices.update({f"pack {n}": PACKINGS for n in self._packed})
        return choices

    def tilings(
        self,
        value: Callable[[str], Array],
        extents: Array,
        repeats: Array,
        is_parallel: Array | None,
    ) -> Tilings:
        """``value`` gives each candidate's value for a knob; a packing is given by its index."""
        stage, count = self.stage, len(extents)
        names = {knob.name for knob in self.knobs}
        axes, free = (
            np.arange(len(stage.extents)),
            np.arange(len(stage.extents)) < stage.independent,
        )

        def knob(name: str, default: int) -> Array:
            return (
                value(self._prefix + name)
                if self._prefix + name in names
                else np.full(count, default)
            )

        vector = knob("vector axis", -1)
        is_dot = (self.nest.group > 1) & (vector >= 0) & (vector < stage.independent)
        is_vector = axes == vector[:, None]
        width = np.minimum(
            knob("vectors", 1) * self.nest.lanes,
            np.where(is_vector, extents, 1).max(axis=1, initial=1),
        )
        # Row axes are numbered from the innermost independent axis that is not the vector's.
        eligible = free & ~is_vector & (extents > 1) & bool(self._steps)
        from_inside = np.cumsum(eligible[:, ::-1], axis=1)[:, ::-1] - 1
        wanted = np.minimum(knob("row axis", 0), eligible.sum(axis=1) - 1)
        is_row = eligible & (from_inside == wanted[:, None])
        rows = np.minimum(
            knob("rows", 1),
            np.maximum(self._hardware.registers // ceildiv(width, self.nest.lanes), 1),
        )
        inner = np.where(is_vector, width[:, None], np.where(is_row, rows[:, None], 1))
        blocks = np.ones_like(inner)
        for axis in range(stage.independent):
            blocks[:, axis] = knob(f"blocks {axis}", 1)
        if self._steps:
            first, last = self._steps[0], self._steps[-1]
            blocks[:, first] = knob("depth blocks", 1)
            unroll = knob("unroll", 1)
            if stage.extents[last] <= _LONGEST_WINDOW:
                unroll = np.where(unroll > 1, stage.extents[last], 1)
            unroll = np.where(is_dot, self.nest.group, unroll)
            inner[:, last] = np.where(vector == last, inner[:, last], unroll)
        if is_parallel is not None and not self._packed:
            blocks[...] = 1  # The group's own loop already cuts it for threads and caches.
        inner = np.minimum(inner, extents)
        tiles = ceildiv(extents, inner)
        middle = ceildiv(tiles, blocks)
        sizes = np.stack([ceildiv(tiles, middle), middle, inner], axis=1)
        is_row &= inner > 1
        row = np.where(is_row, axes, -1).max(axis=1, initial=-1)
        if is_parallel is None:
            is_parallel = (knob("parallel", 0) == 1) & (sizes[:, OUTER, free].prod(axis=1) > 1)
        packing = np.full((count, len(stage.operands)), UNPACKED)
        for n in self._packed:
            packing[:, n] = knob(f"pack {n}", UNPACKED)
            # A dot product takes a lane's steps from neighbouring cells of the right type.
            strides = stage.operands[n].strides
            is_ready = stage.operands[n].is_deep and not self.packed_type(n)
            must_pack = is_dot & ((strides[vector] != 0) | (not is_ready))
            packing[must_pack & (packing[:, n] == UNPACKED), n] = PACKED_BLOCK
        if (repeats > 1).any():
            packing[packing == PACKED_WHOLE] = PACKED_BLOCK
        ranks = self._ranks(is_vector, is_row, knob("vector outside", 0) == 1)
        if self._steps:
            ranks[is_dot, INNER, self._steps[-1]] = ranks.max() + 1
        return Tilings(sizes, ranks, vector, row, packing, is_parallel, extents, repeats)

    def within(self, host: Stage, theirs: Tilings) -> Tilings:
        """Its tiling as a producer that runs in each block of a host. No knob has a say."""
        stage, free = self.stage, np.arange(len(host.extents)) < host.independent
        block = np.where(free, theirs.sizes[:, MIDDLE:].prod(axis=1), theirs.extents)
        extents = np.tile(np.array(stage.extents, np.int64), (len(block), 1))
        for name, read in zip(host.sources, host.operands, strict=True):
            if name == stage.sources[-1]:
                spans = 1 + (block - 1) @ np.abs(read.steps).T
                along_axes = spans @ (stage.operands[-1].steps != 0)
                extents = np.where(along_axes > 0, np.minimum(along_axes, extents), extents)
        fixed = {"vector axis": len(stage.extents) - 1, "vectors": 4}

        def value(name: str) -> Array:
            return np.full(len(block), fixed.get(name.removeprefix(self._prefix), 1))

        repeats = theirs.sizes[:, OUTER, free].prod(axis=1)
        return self.tilings(value, extents, repeats, theirs.is_parallel)

    def _ranks(self, is_vector: Array, is_row: Array, vector_outside: Array) -> Array:
        count = len(self.stage.extents)
        axes = np.broadcast_to(np.arange(count), is_vector.shape)
        free, span = axes < self.stage.independent, 2 * count + 4
        ranks = np.empty((len(axes), 3, count), np.int64)
        ranks[:, OUTER] = axes
        tile = np.where(is_row, count + 1, axes + 1)
        tile = np.where(is_vector, np.where(vector_outside, 0, count + 2)[:, None], tile)
        ranks[:, MIDDLE] = span + np.where(free, tile, count + 3 + axes)
        ranks[:, INNER] = 2 * span + np.where(is_vector, count + 1, np.where(is_row, count, axes))
        return ranks
