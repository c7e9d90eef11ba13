"""A loop nest as the cost model sees it, and many tilings of it as arrays."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

OUTER, MIDDLE, INNER = range(3)
UNPACKED, PACKED_WHOLE, PACKED_BLOCK, PACKED_PANEL = range(4)


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    itemsize: int
    steps: Array
    """``[dimension, axis]``: how far one step of an axis moves the index of a dimension."""
    is_written: bool

    @property
    def uses(self) -> Array:
        """For each axis, whether it moves the operand at all."""
        return np.asarray(self.steps.any(axis=0))

    @property
    def strides(self) -> Array:
        """For each axis, how many elements one step of it moves."""
        sizes = [int(np.prod(self.shape[dim + 1 :])) for dim in range(len(self.shape))]
        return np.asarray(sizes, np.int64) @ self.steps


@dataclass(frozen=True)
class Work:
    """The arithmetic at one point of a nest."""

    operations: float = 0
    """Instructions, with a multiply and its add as one."""
    calls: int = 0
    """Math functions, which run one lane at a time."""
    has_branches: bool = False


@dataclass(frozen=True)
class Nest:
    """Axes that are independent come first. The rest are steps, which keep their order."""

    extents: tuple[int, ...]
    independent: int
    operands: tuple[Operand, ...]
    work: Work
    epilogue: Work
    lanes: int


@dataclass(frozen=True)
class Tilings:
    """Each array has one row for each candidate. An axis index of -1 means none."""

    sizes: Array
    """``[candidate, level, axis]``: the extent of the loop at OUTER, MIDDLE or INNER."""
    ranks: Array
    """``[candidate, level, axis]``: loops nest in the order of their ranks."""
    vector_axis: Array
    row_axis: Array
    packing: Array
    """``[candidate, operand]``"""
    is_parallel: Array
    extents: Array
    """``[candidate, axis]``: the nest's extents, or those of its share of a fused group."""
    repeats: Array
    """How many shares a fused group has; 1 for a nest on its own."""

    def pack_ranks(self, operand: int, nest: Nest) -> Array:
        """The rank of the innermost loop around the copy of an operand; -1 if there is none."""
        used = nest.operands[operand].uses[: nest.independent]
        block = self.ranks[:, OUTER].max(axis=1, initial=-1)
        panel = np.where(used, self.ranks[:, MIDDLE, : nest.independent], -1).max(
            axis=1, initial=-1
        )
        packing = self.packing[:, operand]
        return np.select(
            [packing == PACKED_BLOCK, packing == PACKED_PANEL],
            [block, np.maximum(block, panel)],
            -1,
        )


@dataclass(frozen=True)
class Hardware:
    registers: int
    vector_bytes: int
    caches: tuple[int, int, int]
    threads: int
