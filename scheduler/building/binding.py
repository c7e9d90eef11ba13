"""Building a finished schedule again for ``Kernel.bind``, as if its program had those constants."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.programs.algebra.identities import identities_of
from tilewright.programs.constants import constant_buffers, with_constant_names
from tilewright.programs.deferred import Deferred
from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.errors import ProgramError, warn
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.signature import Constants
from tilewright.programs.size_ranges.conditions import first_match
from tilewright.targets.base import Target

from .checks import Check
from .group import BuildRequest, BuiltGroup, link_variants
from .known_schedules import Candidate
from .variants import check_at, point_for


def _fault_of(built: BuiltGroup, target: Target, check: Check) -> str | None:
    """Returns why a kernel is not known to compute its program, or None if it is."""
    parts = [own for _, own in built.variants] or [built]
    identities = {identity for own in parts for identity in identities_of(own.func.value)}
    conditions = first_match([bounds for bounds, _ in built.variants])
    programs = (check.program.at(point_for(check.program, own)) for own in conditions)
    try:
        for own in [check_at(check, program) for program in programs] or [check]:
            if mismatch := own.mismatch(built.kernel, target, identities):
                return f"gives a wrong result: {mismatch}"
    except ProgramError as error:
        return f"cannot be checked: {error}"
    return None


def is_confirmed(built: BuiltGroup, target: Target, check: Check) -> bool:
    """Checks a kernel that prepares its constants once, and warns if it cannot be used."""
    if fault := _fault_of(built, target, check):
        program = check.program
        names = (a.name for a in program.arguments if a.name in program.constant_names)
        warn(
            f"{program.name} repeats its work on {', '.join(names)} in every call, because "
            f"the kernel that does it once {fault.rstrip('.')}."
        )
    return not fault


def build_bound(
    program: Program,
    scheduled: Sequence[Func],
    candidate: Candidate,
    target: Target,
    constants: Constants,
    checks: bool,
) -> BuiltGroup | None:
    """Builds a schedule's variants for a program in which ``constants`` are now marked.

    Returns None if no work would leave the call. It does so too, with a warning, if the new
    kernel's results cannot be confirmed. ``bind`` then uses the original kernel.
    """
    funcs = [with_constant_names(func, constants) for func in scheduled]
    funcs = list(map(target.with_constant_blocks_lifted, funcs))
    if all(constant_buffers(func) <= set(func.params) for func in funcs):
        return None
    variants = []
    for func, (bounds, trace) in zip(funcs, candidate.trace.variants(), strict=True):
        start, own = time.monotonic(), replace(candidate, trace=trace)
        kernel = target.build(program, func)
        variants.append(
            (bounds, BuiltGroup(kernel, own, Deferred.of(func), time.monotonic() - start))
        )
    built = variants[0][1]
    if variants[1:]:
        built = link_variants(BuildRequest(program, target, None), variants)
    dtypes = {argument.name: argument.dtype for argument in program.arguments}
    data: dict[str, Array] = {
        name: np.asarray(value, numpy_type(dtypes[name])) for name, value in constants.items()
    }
    return built if not checks or is_confirmed(built, target, Check(program, data, None)) else None
