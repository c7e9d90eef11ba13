"""How a CPU candidate tiles a loop nest, as arrays that hold many candidates at once.

Each axis is split into three levels. For a matrix product, that gives::

    for i_0, j_0 in ...:                # OUTER: cache blocks, divided among the threads
        for k_0 in ...:                 # OUTER: cache blocks of one reduction axis
            for i_1, j_1 in ...:        # MIDDLE: the register tiles in a block
                for k_1 in ...:         # MIDDLE: the reduction
                    for k_2, i_2 in unrolled(...):      # INNER: the rows of the tile
                        for j_2 in vectorized(...):     # INNER: its vectors
"""

from dataclasses import dataclass

import numpy as np

from tilewright.programs.dtypes import Array

from ..loop_nest import LoopNest

OUTER, MIDDLE, INNER = range(3)
UNPACKED, PACKED_WHOLE, PACKED_BLOCK, PACKED_PANEL = range(4)
"""Where a factor is copied into the order in which it is read: nowhere, before the nest, in each
cache block, or in the innermost loop over tiles on which the factor depends."""
NO_HOST = -1


@dataclass
class Tilings:
    """Each array has one row for each candidate. An axis index of -1 means no axis.

    The rules of the space fill it in, starting from ``untiled``.
    """

    nest: LoopNest
    sizes: Array
    """``[candidate, level, axis]``: the extent of the loop at OUTER, MIDDLE or INNER."""
    positions: Array
    """``[candidate, level, axis]``: sort keys. A loop with a lower one lies further out."""
    vector_axis: Array
    dot_length: Array
    """How many terms one instruction adds to each lane."""
    lane_terms: Array
    """The same where the lanes run along a reduction axis, which needs no packing."""
    row_axis: Array
    column_axis: Array
    """The outer and the inner one of the spatial axes that are unrolled into the register tile."""
    packing: Array
    """``[candidate, factor]``: UNPACKED, or one of the PACKED constants."""
    packed_types: dict[int, str]
    """By factor, the wider type to which packing converts it."""
    wants_host: Array
    host: Array
    """The number of the stage in whose cache blocks the nest runs, or NO_HOST."""
    is_result_local: bool
    """Whether its result is used up within an iteration of the fixed loops around it."""
    extents: Array
    """``[candidate, axis]``: the extents that one run of the nest covers."""
    is_moving: Array
    """``[candidate, axis]``: where a run covers another range in each of the host's blocks."""
    is_aligned: Array
    """``[candidate, axis]``: where that range starts at a multiple of its length."""
    repeats: Array
    """How many times the nest runs. A host's partial block counts as a fraction."""
    tasks: Array
    """The iterations of the loop that is or could be parallel, whether its own or one around it."""
    largest_share: Array
    """The fraction of the work in a task that is not cut short."""
    is_parallel: Array
    launches: Array
    """How often the threads are started for it."""
    unmasked: Array
    """The fraction of its tiles that are not skipped."""
    interleaved_axis: Array
    """The axis whose blocks the threads take in turns, because a mask makes them unequal."""
    imbalance: Array
    """By how much that mask still makes the slowest thread's share larger."""

    @classmethod
    def untiled(cls, nest: LoopNest, count: int) -> "Tilings":
        extents = np.tile(np.array(nest.extents, np.int64), (count, 1))
        sizes = np.stack([np.ones_like(extents), extents, np.ones_like(extents)], axis=1)
        no_axis, ones = np.full(count, -1), np.ones(count)
        return cls(
            nest=nest,
            sizes=sizes,
            positions=np.zeros_like(sizes),
            vector_axis=no_axis,
            dot_length=np.ones(count, np.int64),
            lane_terms=np.ones(count, np.int64),
            row_axis=no_axis,
            column_axis=no_axis,
            packing=np.full((count, len(nest.factors)), UNPACKED),
            packed_types={},
            wants_host=np.zeros(count, bool),
            host=np.full(count, NO_HOST),
            is_result_local=False,
            extents=extents,
            is_moving=np.zeros(extents.shape, bool),
            is_aligned=np.ones(extents.shape, bool),
            repeats=ones,
            tasks=ones,
            largest_share=ones,
            is_parallel=np.zeros(count, bool),
            launches=np.zeros(count),
            unmasked=np.ones(count),
            interleaved_axis=no_axis,
            imbalance=np.ones(count),
        )

    def mask(self, axis: Array) -> Array:
        """Returns ``[candidate, axis]``, which is true at each candidate's given axis."""
        return np.asarray(np.arange(len(self.nest.extents)) == axis[:, None])

    @property
    def block(self) -> Array:
        """``[candidate, axis]``: what one iteration of the spatial OUTER loops covers."""
        block = np.minimum(self.sizes[:, MIDDLE] * self.sizes[:, INNER], self.extents)
        return np.where(self.nest.is_spatial, block, self.extents)

    def pack_positions(self, factor: int) -> Array:
        """Returns the position of the innermost loop around a factor's copy, or -1 for none."""
        count = self.nest.spatial_count
        used, over_tiles = self.nest.factors[factor].uses[:count], self.positions[:, MIDDLE, :count]
        block = self.positions[:, OUTER].max(axis=1, initial=-1)
        panel = np.maximum(block, np.where(used, over_tiles, -1).max(axis=1, initial=-1))
        packing = self.packing[:, factor]
        return np.where(
            packing == PACKED_BLOCK, block, np.where(packing == PACKED_PANEL, panel, -1)
        )
