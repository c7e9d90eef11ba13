"""Building a finished schedule again for ``Kernel.bind``, as if its program had those constants."""

import time

import numpy as np

from tilewright.programs.algebra.identities import identities_of
from tilewright.programs.constants import constant_buffers, with_constant_names
from tilewright.programs.deferred import Deferred
from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.errors import ProgramError, warn
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.signature import Constants
from tilewright.targets.base import Target
from tilewright.targets.runtime.kernel import Kernel

from .checks import Check
from .group import BuiltGroup
from .known_schedules import Candidate


def _fault_of(kernel: Kernel, func: Func, target: Target, check: Check) -> str | None:
    """Returns why a kernel is not known to compute its program, or None if it is."""
    try:
        mismatch = check.mismatch(kernel, target, identities_of(func))
    except ProgramError as error:
        return f"cannot be checked: {error}"
    return mismatch and f"gives a wrong result: {mismatch}"


def build_bound(
    program: Program,
    scheduled: Func,
    candidate: Candidate,
    target: Target,
    constants: Constants,
    checks: bool,
) -> BuiltGroup | None:
    """Builds a scheduled function for a program in which ``constants`` are now marked.

    Returns None if no work would leave the call. It does so too, with a warning, if the new
    kernel's results cannot be confirmed. ``bind`` then uses the original kernel.
    """
    start = time.monotonic()
    func = target.with_constant_blocks_lifted(with_constant_names(scheduled, constants))
    if constant_buffers(func) <= set(func.params):
        return None
    kernel, dtypes = target.build(program, func), {a.name: a.dtype for a in program.arguments}
    data: dict[str, Array] = {
        name: np.asarray(value, numpy_type(dtypes[name])) for name, value in constants.items()
    }
    if checks and (fault := _fault_of(kernel, func, target, Check(program, data, None))):
        warn(
            f"{program.name} repeats its work on {', '.join(constants)} in every call, because "
            f"the kernel that does it once {fault.rstrip('.')}."
        )
        return None
    return BuiltGroup(kernel, candidate, Deferred.of(func), time.monotonic() - start)
