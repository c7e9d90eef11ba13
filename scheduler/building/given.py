"""Building the user's own schedule, and naming the step at fault if its results are wrong."""

import time

from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs.algebra.identities import identities_of
from tilewright.programs.constants import with_constant_names
from tilewright.programs.deferred import Deferred
from tilewright.programs.encodings import MemorySpaceHook, memory_spaces_of, tag_memory_spaces
from tilewright.programs.errors import Error, ScheduleError, TargetError
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.targets.base import Target

from .cache import KernelCache, key_of
from .checks import Check, check_algebra_allowed, unscheduled_error
from .group import BuildRequest, BuiltGroup, build_variants, cache_group, cached_group
from .known_schedules import Candidate


def build_given(
    sch: Schedule,
    program: Program,
    target: Target,
    check: Check | None,
    hook: MemorySpaceHook | None = None,
) -> BuiltGroup:
    """Builds a schedule, whose steps are proved already, and raises if it fails the check.

    ``program`` is the schedule's own, but it may have more constants.
    """
    func, candidate = scheduled_func(sch), Candidate("given", sch.trace)
    if len(sch.trace.variants()) > 1:

        def build(own: BuildRequest) -> BuiltGroup:
            variant = Schedule.from_trace(sch.program, own.known[0].trace)
            return build_given(variant, own.program, target, own.check, hook)

        return build_variants(BuildRequest(program, target, check), candidate, build)
    check_algebra_allowed(func, target)
    if hook is not None:
        func = tag_memory_spaces(func, hook, set(program.names))
    request, cache = BuildRequest(program, target, check, (candidate,)), KernelCache()
    has_new_constants = program.constant_names != sch.program.constant_names
    key = request.cache_key
    key = key and key_of(key, memory_spaces_of(func), has_new_constants)
    if (built := cached_group(request, cache, key)) is None:
        start = time.monotonic()
        if has_new_constants:
            func = with_constant_names(func, program.constant_names)
            func = target.with_constant_blocks_lifted(func)
        kernel = target.build(program, func)
        if check is not None and (mismatch := check.mismatch(kernel, target, identities_of(func))):
            raise _blame_step(sch, target, check, mismatch)
        built = BuiltGroup(kernel, candidate, Deferred.of(func), time.monotonic() - start)
        cache_group(request, cache, key, built)
    return built


def _mismatch_if_it_builds(func: Func, target: Target, check: Check) -> str | None:
    """Checks a function, but one that cannot be built counts as matching.

    The first few steps of a valid schedule may exceed a device's limits.
    """
    try:
        kernel = target.build(check.program, func)
    except TargetError:
        return None
    return check.mismatch(kernel, target, identities_of(func))


def _blame_step(sch: Schedule, target: Target, check: Check, mismatch: str) -> Error:
    """Returns an error that names the first step of a schedule that changes the results."""
    replayed = Schedule(check.program)
    func = scheduled_func(replayed)
    if unscheduled := _mismatch_if_it_builds(func, target, check):
        return unscheduled_error(sch.program, unscheduled)
    for number, step in enumerate(sch.trace.replay(replayed), 1):
        if not scheduled_func(replayed).same_as(func):
            func = scheduled_func(replayed)
            if changed := _mismatch_if_it_builds(func, target, check):
                return ScheduleError(
                    f"step {number}, `{step}`, is the first to change the result: {changed}."
                )
    return ScheduleError(f"the schedule changes the result: {mismatch}.")
