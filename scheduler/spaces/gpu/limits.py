"""What bounds a thread's tile on any GPU: the powers of two, and the length of unrolled code."""

from functools import reduce

import numpy as np

from tilewright.cost_model.loop_nest import Work
from tilewright.programs.dtypes import Array
from tilewright.targets.spirv.passes.unrolled_code import operations_on_data

from ..stages import Stage

POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128, 256)
MAX_TILE_INSTRUCTIONS = 2600
"""Drivers take many seconds to compile an unrolled tile that is longer than this."""
_INSTRUCTIONS_PER_CALL, _INSTRUCTIONS_PER_ACCESS = 40, 5


def ceil_pow2(size: Array | float) -> Array:
    return np.asarray(2 ** np.ceil(np.log2(np.maximum(size, 1)))).astype(np.int64)


def floor_pow2(size: Array | float) -> Array:
    return np.asarray(2 ** np.floor(np.log2(np.maximum(size, 1)))).astype(np.int64)


def smallest(first: Array, *others: Array | int) -> Array:
    return np.asarray(reduce(np.minimum, others, first))


def _length(work: Work, accesses: int) -> float:
    return max(work.instructions(_INSTRUCTIONS_PER_CALL) + _INSTRUCTIONS_PER_ACCESS * accesses, 1)


def instance_length(stage: Stage) -> float:
    """Estimates the code of one more unrolled instance, which shares the loads that it reuses."""
    moves = np.array(stage.extents) > 1
    loads = (o for o in stage.operands if not (o.is_written and stage.has_reduction))
    own = sum(not (moves & ~operand.uses).any() for operand in loads)
    return max(_length(stage.work, own), operations_on_data(stage.body) / 4)


def epilogue_length(stage: Stage) -> float:
    return _length(stage.epilogue_work, max(len(stage.epilogue_operands) - 1, 0))
