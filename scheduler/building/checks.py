"""What a kernel is checked with, and the check itself."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.programs.dtypes import Array
from tilewright.programs.errors import Error, TargetError
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import MAX_HARD_SETS, Reference
from tilewright.targets.base import Target
from tilewright.targets.runtime.kernel import Kernel


def find_mismatch(
    kernel: Kernel, reference: Reference, target: Target, max_hard_sets: int = MAX_HARD_SETS
) -> str | None:
    """Runs a kernel on tame and hard data, and returns how it differs from the reference, or None.

    It also sets ``kernel.is_checked``. ``target`` tells which special values it must keep.
    """
    verdict = reference.check(kernel, target.keeps_nan, (), target.keeps_subnormals, max_hard_sets)
    kernel.is_checked = verdict.mismatch is None and verdict.is_informative
    return verdict.mismatch


def unscheduled_error(program: Program, mismatch: str) -> Error:
    """Returns the error for a program that misses its reference even with no schedule."""
    return TargetError(
        f"even with no schedule, {program.name} gives a wrong result: {mismatch}. "
        "If that is rounding, pass a wider tolerance=, or inputs= on which it is well conditioned."
    )


@dataclass(frozen=True, eq=False)
class Check:
    """How one program's kernels are checked. The reference is computed only once it is needed."""

    program: Program
    inputs: dict[str, Array]
    tolerance: float | None
    max_hard_sets: int = MAX_HARD_SETS

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "reference"}

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.program, self.inputs, self.tolerance)

    @cached_property
    def stamp(self) -> tuple[object, ...]:
        """All that decides the verdict on a kernel of the program, for the key of a cache entry."""
        data = [
            (name, array.shape, hashlib.sha256(np.ravel(array).view(np.uint8).data).hexdigest())
            for name, array in self.inputs.items()
        ]
        return data, self.tolerance

    def mismatch(self, kernel: Kernel, target: Target) -> str | None:
        return find_mismatch(kernel, self.reference, target, self.max_hard_sets)
