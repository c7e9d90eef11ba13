"""What the CPU and GPU cost models know about a loop nest: its axes, operands and arithmetic.

The models describe many candidates at once, so most values are arrays with a row per candidate.
A docstring such as ``[candidate, axis]`` names the dimensions of an array.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from tilewright.programs.dtypes import Array

Features: TypeAlias = dict[str, Array]
"""A column of values for each feature name. Trained models store the names."""


@dataclass(frozen=True)
class Operand:
    """One load or store in a nest."""

    shape: tuple[int, ...]
    itemsize: int
    coefficients: Array
    """``[dimension, axis]``: the coefficient of each loop variable in each index."""
    is_written: bool

    @cached_property
    def uses(self) -> Array:
        """For each axis, whether any index depends on it."""
        return np.asarray(self.coefficients.any(axis=0))

    @cached_property
    def strides(self) -> Array:
        """For each axis, how many elements the address moves in one iteration."""
        sizes = [int(np.prod(self.shape[dim + 1 :])) for dim in range(len(self.shape))]
        return np.asarray(sizes, np.int64) @ self.coefficients

    @property
    def is_contiguous(self) -> bool:
        """Whether the nest's last axis, which is usually the reduction axis, has a stride of 1."""
        return self.strides[-1:].tolist() == [1]


@dataclass(frozen=True)
class Work:
    """The arithmetic in one instance of a block."""

    operations: float = 0
    """The number of instructions. A multiply-add counts as one."""
    calls: tuple[str, ...] = ()
    """The name of each math function call that takes more than one instruction."""
    has_branches: bool = False

    def instructions(self, per_call: int) -> float:
        """Returns the total, if each math function adds ``per_call`` instructions."""
        return self.operations + per_call * len(self.calls)


@dataclass(frozen=True, kw_only=True)
class LoopNest:
    """A perfect nest whose spatial axes come first.

    All the later axes are called reduction axes here, including those of a scan or of any other
    loop that carries a dependence.
    """

    extents: tuple[int, ...]
    spatial_count: int
    operands: tuple[Operand, ...]
    """The loads, and then the stores."""
    work: Work
    epilogue_work: Work
    lanes: int = 1
    """On a CPU, how many iterations fill one vector."""
    dot_length: int = 1
    """On a CPU, how many terms an integer dot product instruction adds to each lane."""

    @property
    def has_reduction(self) -> bool:
        return self.spatial_count < len(self.extents)

    @cached_property
    def spatial_axes(self) -> list[int]:
        """The spatial axes that have more than one iteration."""
        return [axis for axis in range(self.spatial_count) if self.extents[axis] > 1]


def at_axis(values: Array, axis: Array, missing: float) -> Array:
    """Returns each candidate's value at its own ``axis``, or ``missing`` where that axis is -1.

    ``values`` is either ``[axis]`` or ``[candidate, axis]``.
    """
    if values.ndim == 1:
        return np.append(values, missing)[axis]
    padded = np.concatenate([values, np.full((len(axis), 1), missing)], axis=1)
    return padded[np.arange(len(axis)), axis]
