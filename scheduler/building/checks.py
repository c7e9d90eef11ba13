"""What a kernel is checked with, and the check itself."""

import hashlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from tilewright.programs.algebra.identities import Identity, describe, identities_of
from tilewright.programs.dtypes import Array
from tilewright.programs.errors import Error, ScheduleError, TargetError
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.reference.by_regions.reference import RegionReference, is_too_large_to_hold
from tilewright.programs.reference.checking import MAX_HARD_SETS, Reference
from tilewright.programs.signature import ArgumentValue
from tilewright.targets.base import Target
from tilewright.targets.runtime.kernel import Kernel
from tilewright.targets.staging import StagedKernel

from .cache import KernelCache, key_of


def _prepared_once(kernel: StagedKernel, reference: Reference) -> Callable[..., object]:
    """Returns a function of all the arguments that calls the kernel as its user will."""
    # Preparing waits for the first call, so that its failure is reported like any other.
    prepared = cache(partial(kernel.with_values, reference.inputs))

    def call(*values: ArgumentValue) -> None:
        pairs = zip(kernel.arguments, values, strict=True)
        prepared()(*(value for argument, value in pairs if argument.name not in kernel.constants))

    return call


def find_mismatch(
    kernel: Kernel, reference: Reference, target: Target, max_hard_sets: int = MAX_HARD_SETS
) -> str | None:
    """Runs a kernel on tame and hard data, and returns how it differs from the reference, or None.

    It also sets ``kernel.is_checked``. ``target`` tells which special values it must keep.
    """
    call: Callable[..., object] = kernel
    fixed: Collection[str] = ()
    if isinstance(kernel, StagedKernel):
        call, fixed = _prepared_once(kernel, reference), kernel.constants
    verdict = reference.check(call, target.keeps_nan, fixed, target.keeps_subnormals, max_hard_sets)
    kernel.is_checked = verdict.mismatch is None and verdict.is_informative
    return verdict.mismatch


def check_algebra_allowed(func: Func, target: Target) -> None:
    if not target.allows_algebra and (used := describe(identities_of(func))):
        raise ScheduleError(f"algebra is turned off, but the schedule has some: {'; '.join(used)}.")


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
    """The user's data, and the values of the constants. What is missing is drawn at random."""
    tolerance: float | None
    max_hard_sets: int = MAX_HARD_SETS
    in_parts: bool = False
    """Whether the kernel is linked from groups, which ``long_chains.py`` can follow one by one."""
    rank_memory: int | None = None
    """The target's, if it has ranks. A program that is large beside it is checked by regions."""

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "reference"}

    @property
    def is_by_regions(self) -> bool:
        return self.rank_memory is not None and is_too_large_to_hold(self.program, self.rank_memory)

    @cached_property
    def reference(self) -> Reference:
        if self.is_by_regions:
            return RegionReference(self.program, self.inputs, self.tolerance)
        return Reference(self.program, self.inputs, self.tolerance, in_parts=self.in_parts)

    def with_hard_sets(self, count: int) -> "Check":
        """Returns the check with at most so many sets of hard data, and the same reference."""
        other = replace(self, max_hard_sets=min(count, self.max_hard_sets))
        vars(other)["reference"] = self.reference
        return other

    def _digests(self, names: Iterable[str]) -> list[tuple[object, ...]]:
        arrays = ((name, self.inputs[name]) for name in names if name in self.inputs)
        return [
            (name, array.shape, hashlib.sha256(np.ravel(array).view(np.uint8).data).hexdigest())
            for name, array in arrays
        ]

    @cached_property
    def stamp(self) -> tuple[object, ...]:
        """All but the constants that decides the verdict on a kernel, for its key in the cache."""
        constants = self.program.constant_names
        return self._digests(name for name in self.inputs if name not in constants), self.tolerance

    @cached_property
    def _constants_stamp(self) -> list[tuple[object, ...]]:
        return self._digests(sorted(self.program.constant_names))

    def mismatch(
        self, kernel: Kernel, target: Target, identities: Collection[Identity] = ()
    ) -> str | None:
        """``identities`` are those that the kernel's schedule has applied."""
        reference = self.reference.allowing(self.program, kernel._algebra().union(identities))
        return find_mismatch(kernel, reference, target, self.max_hard_sets)

    def note_verdict(self, kernel: Kernel, entries: KernelCache, key: str | None) -> None:
        """Stores that the code under a key has passed with these constants, if there are any."""
        if key and self.program.constant_names:
            entries.put(key_of(key, self._constants_stamp), kernel.is_checked)

    def accepts_cached(
        self, kernel: Kernel, entries: KernelCache, key: str | None, mismatch: Callable[[], object]
    ) -> bool:
        """Whether the code under a key passes. It serves any constants, so new ones are tried."""
        if not self.program.constant_names:
            return True
        if (is_checked := entries.get(key_of(key, self._constants_stamp))) is not None:
            kernel.is_checked = is_checked
        elif mismatch():
            return False
        else:
            self.note_verdict(kernel, entries, key)
        return True
