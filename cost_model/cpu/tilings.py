"""How a CPU candidate tiles a loop nest, as arrays that hold many candidates at once."""

from dataclasses import dataclass

import numpy as np

from tilewright.programs.dtypes import Array

from ..loop_nest import LoopNest

OUTER, MIDDLE, INNER = range(3)
"""The levels into which an axis is split: over cache blocks, over tiles, and within a tile."""
UNPACKED, PACKED_WHOLE, PACKED_BLOCK, PACKED_PANEL = range(4)
"""Where an operand is copied into the order in which it is read: nowhere, before the nest, in each
cache block, or in the innermost loop over tiles on which the operand depends."""


@dataclass(frozen=True)
class Tilings:
    """Each array has one row for each candidate. An axis index of -1 means no axis."""

    sizes: Array
    """``[candidate, level, axis]``: the extent of the loop at OUTER, MIDDLE or INNER."""
    positions: Array
    """``[candidate, level, axis]``: sort keys. A loop with a lower one lies further out."""
    vector_axis: Array
    row_axis: Array
    """The spatial axis that is unrolled into the rows of the register tile."""
    packing: Array
    """``[candidate, operand]``: UNPACKED, or one of the PACKED constants."""
    is_parallel: Array
    extents: Array
    """``[candidate, axis]``: the extents that one run of the nest covers."""
    repeats: Array
    """How many times the nest runs. It exceeds 1 inside a loop that other nests share."""

    def pack_positions(self, operand: int, nest: LoopNest) -> Array:
        """Returns the position of the innermost loop around an operand's copy, or -1 for none."""
        used = nest.operands[operand].uses[: nest.spatial_count]
        over_tiles = self.positions[:, MIDDLE, : nest.spatial_count]
        block = self.positions[:, OUTER].max(axis=1, initial=-1)
        panel = np.maximum(block, np.where(used, over_tiles, -1).max(axis=1, initial=-1))
        packing = self.packing[:, operand]
        return np.select([packing == PACKED_BLOCK, packing == PACKED_PANEL], [block, panel], -1)
