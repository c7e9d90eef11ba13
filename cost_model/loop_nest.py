"""What the CPU and GPU cost models know about a loop nest: its axes, operands and arithmetic.

The models describe many candidates at once, so most values are arrays with a row per candidate.
A docstring such as ``[candidate, axis]`` names the dimensions of an array.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from tilewright.programs.dtypes import Array

Features: TypeAlias = dict[str, Array]
"""A column of values for each feature name. Trained models store the names."""
IRREGULAR_STRIDE = 1000
"""Stands for the stride along an axis in which an index is not affine."""


@dataclass(frozen=True)
class Operand:
    """One load or store in a nest, or several whose indices differ only by constants."""

    buffer: str
    dtype: str
    shape: tuple[int, ...]
    """Neighbouring dimensions count as one where only their joint index is affine."""
    itemsize: int
    coefficients: Array
    """``[dimension, axis]``: the coefficient of each loop variable in each index."""
    is_irregular: Array
    """``[dimension, axis]``: where an index is not affine. Its coefficient is then 1."""
    lowest: Array
    highest: Array
    """``[dimension]``: the range of the indices' constant terms."""
    is_written: bool
    is_constant: bool
    """Whether the buffer's contents are known before any call."""

    @cached_property
    def uses(self) -> Array:
        """For each axis, whether any index depends on it."""
        return np.asarray(self.coefficients.any(axis=0))

    @cached_property
    def strides(self) -> Array:
        """For each axis, how many elements the address moves in one iteration."""
        sizes = [int(np.prod(self.shape[dim + 1 :])) for dim in range(len(self.shape))]
        affine = np.asarray(sizes, np.int64) @ self.coefficients
        return np.where(self.is_irregular.any(axis=0), IRREGULAR_STRIDE, affine)

    @property
    def is_contiguous(self) -> bool:
        """Whether the nest's last axis, which is usually the reduction axis, has a stride of 1."""
        return self.strides[-1:].tolist() == [1]

    @property
    def bytes(self) -> int:
        return int(np.prod(self.shape)) * self.itemsize


@dataclass(frozen=True)
class Work:
    """The arithmetic in one instance of a block, or in a part of it."""

    operations: float = 0
    """The number of instructions. A multiply-add counts as one."""
    calls: tuple[str, ...] = ()
    """The name of each math function call that takes more than one instruction."""
    has_loops: bool = False
    guards: int = 0
    """How many selects test indices, as padding does. They are among the operations too."""

    def instructions(self, per_call: int) -> float:
        """Returns the total, if each math function adds ``per_call`` instructions."""
        return self.operations + per_call * len(self.calls)


@dataclass(frozen=True)
class ReusedFactor:
    """A part of a nest's arithmetic that is the same along some axis, or a load of a constant."""

    operands: tuple[int, ...]
    """The numbers of its loads among the nest's operands, the largest first."""
    uses: Array
    """For each axis, whether its value depends on it."""
    dtype: str
    work: Work | None
    """None for a bare load."""
    is_packable: bool
    """Whether it may be computed ahead, even for the instances that do not use it."""


@dataclass(frozen=True, kw_only=True)
class LoopNest:
    """A perfect nest whose spatial axes come first.

    All the later axes are called reduction axes here, including those of a scan or of any other
    loop that carries a dependence.
    """

    extents: tuple[int, ...]
    spatial_count: int
    outer_extents: tuple[float, ...] = ()
    """The typical extent of each loop around the nest."""
    operands: tuple[Operand, ...]
    """The loads, and then the stores."""
    factors: tuple[ReusedFactor, ...]
    """The bare loads, and then the others."""
    work: Work
    epilogue_operands: tuple[Operand, ...]
    epilogue_work: Work
    lanes: int = 1
    """On a CPU, how many iterations fill one vector."""

    @property
    def has_reduction(self) -> bool:
        return self.spatial_count < len(self.extents)

    @cached_property
    def is_spatial(self) -> Array:
        return np.arange(len(self.extents)) < self.spatial_count

    @cached_property
    def spatial_axes(self) -> list[int]:
        """The spatial axes that have more than one iteration."""
        return [axis for axis in range(self.spatial_count) if self.extents[axis] > 1]

    @cached_property
    def reduction_axes(self) -> list[int]:
        """The reduction axes that have more than one iteration."""
        return [n for n in range(self.spatial_count, len(self.extents)) if self.extents[n] > 1]

    @cached_property
    def result(self) -> Operand:
        """The last store, which is the epilogue's if there is one."""
        return [o for o in (*self.operands, *self.epilogue_operands) if o.is_written][-1]

    @cached_property
    def regions(self) -> list[Operand]:
        """The operands and the epilogue's, with those joined that differ only by constants."""
        joined: dict[tuple[str, tuple[int, ...], bytes], Operand] = {}
        for operand in (*self.operands, *self.epilogue_operands):
            # Two accesses of one buffer differ in shape if only one has joined dimensions.
            key = operand.buffer, tuple(operand.shape), operand.coefficients.tobytes()
            other = joined.get(key, operand)
            joined[key] = replace(
                operand,
                lowest=np.minimum(operand.lowest, other.lowest),
                highest=np.maximum(operand.highest, other.highest),
                is_written=operand.is_written or other.is_written,
            )
        return list(joined.values())


def at_axis(values: Array, axis: Array, missing: float) -> Array:
    """Returns each candidate's value at its own ``axis``, or ``missing`` where that axis is -1.

    ``values`` is either ``[axis]`` or ``[candidate, axis]``.
    """
    if not values.shape[-1]:
        return np.full(len(axis), missing)
    found = values[axis] if values.ndim == 1 else values[np.arange(len(axis)), axis]
    return np.where(axis < 0, missing, found)


def ceildiv(a: Array | int, b: Array | int) -> Array:
    return -(np.negative(a) // b)
