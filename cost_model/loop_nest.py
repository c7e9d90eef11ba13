"""A loop nest as the cost model sees it, and many tilings of it as arrays."""

from dataclasses import dataclass
from functools import cached_property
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

    @cached_property
    def uses(self) -> Array:
        """For each axis, whether it moves the operand at all."""
        return np.asarray(self.steps.any(axis=0))

    @property
    def is_deep(self) -> bool:
        """Whether the last axis walks through neighbouring cells."""
        return self.strides[-1:].tolist() == [1]

    @cached_property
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
    """Math functions."""
    has_branches: bool = False
    scalar_calls: int = 0
    """Those that a CPU runs one lane at a time."""
    call_operations: int = 0
    """Its instructions for the others."""


@dataclass(frozen=True)
class LoopNest:
    """Axes that are independent come first. The rest are steps, which keep their order."""

    extents: tuple[int, ...]
    independent: int
    operands: tuple[Operand, ...]
    work: Work
    epilogue: Work
    lanes: int
    group: int = 1
    """How many steps one instruction takes, where the lanes are independent."""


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

    def pack_ranks(self, operand: int, nest: LoopNest) -> Array:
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
class Surroundings:
    """What the rest of a program does to the caches of one nest."""

    working_set: Array
    """For each candidate, the bytes of all the nests; in a fused group, of one share of them."""
    arguments: int
    """Their bytes."""
    is_first_use: Array
    """For each operand, whether it is an argument that no earlier nest has touched."""


@dataclass(frozen=True)
class Hardware:
    registers: int
    vector_bytes: int
    caches: tuple[int, int, int]
    threads: int
