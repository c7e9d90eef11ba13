"""Building one group: the first of some schedules that is proved, compiles and passes the check."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilewright.primitives.core.trace import Trace
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs.algebra.identities import STEPS, Identity, identities_of
from tilewright.programs.analysis.outlining import corresponding_names
from tilewright.programs.deferred import Deferred
from tilewright.programs.errors import Error, LostDeviceError, ScheduleError, TargetError, warn
from tilewright.programs.files import JsonObject
from tilewright.programs.ir import Func
from tilewright.programs.keys import unkeyed_details
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import MIN_HARD_SETS
from tilewright.programs.size_ranges.conditions import UpperBounds, first_match, is_within
from tilewright.programs.size_ranges.values import Point
from tilewright.targets.base import Target
from tilewright.targets.group_calls import GroupCall
from tilewright.targets.runtime.kernel import Kernel, Origin

from ..records.database import RANGE
from ..spaces.target_rules import space_for
from .cache import KernelCache, key_of, user_models_stamp
from .checks import Check, check_algebra_allowed, unscheduled_error
from .known_schedules import Candidate, predicted_candidates, predicted_variants
from .variants import check_of_variant, point_for

NO_SCHEDULE = Candidate("unscheduled", Trace())
ORIGINS: tuple[Origin, ...] = ("given", "tuned", "predicted", "unscheduled")
"""A kernel has the first of these that any of its groups or variants has."""


@dataclass(frozen=True)
class BuildRequest:
    """A program, or a group of one, with the schedules to try for it, in order."""

    program: Program
    target: Target
    check: Check | None
    known: tuple[Candidate, ...] = ()
    """Schedules that are at hand, such as recorded ones."""
    suggestions: tuple[JsonObject, ...] | None = None
    """Next come predictions, which start from these decisions for other shapes, and then no
    schedule at all. With None, nothing comes next."""

    def unscheduled(self) -> "BuildRequest":
        """The cheapest request for the program: no schedule, and no check of its own."""
        return BuildRequest(self.program, self.target, None, (NO_SCHEDULE,))

    def at(self, sizes: Point, candidate: Candidate) -> "BuildRequest":
        """Returns the request for one variant, which is checked at some sizes."""
        program = self.program.at(sizes)
        check = self.check and check_of_variant(self.check, program)
        return BuildRequest(program, self.target, check, (candidate,), self.suggestions and ())

    def candidates(self) -> Iterator[Candidate]:
        yield from self.known
        if self.suggestions is not None:
            if self.program.is_ranged:
                space = space_for(self.program, self.target)
                yield from filter(None, [predicted_variants(self.program, space)])
            elif self.program.size_range or not self.program.sizes:
                space = space_for(self.program, self.target)
                yield from predicted_candidates(self.program, space, self.suggestions)
            yield NO_SCHEDULE

    @property
    def cache_key(self) -> str | None:
        """The key of what the first candidate gives, or None if that cannot be cached."""
        # A micro-kernel is the user's code, which may have changed since.
        steps = [step for candidate in self.known[:1] for step in candidate.trace]
        if not self.target.is_local or any(step.primitive == "tensorize" for step in steps):
            return None
        first: object = self.suggestions, user_models_stamp(), self.target.allows_algebra
        if self.known:
            first = self.known[0].origin, self.known[0].trace.to_json()
        check = self.check and (self.check.stamp, self.check.max_hard_sets)
        preparer = self.program.constant_names and self.target.preparer.stamp
        return key_of(program_stamp(self.program), self.target.stamp, preparer or "", first, check)


def program_stamp(program: Program) -> tuple[object, ...]:
    """All of a program that its kernel depends on, the names in its messages included."""
    arguments = [argument.name for argument in program.arguments]
    return (
        program.key,
        program.name,
        program.names,
        arguments,
        program.sizes,
        unkeyed_details(program.func),
    )


@dataclass(frozen=True)
class BuiltGroup:
    """A kernel, with the schedule that it was built from."""

    kernel: Kernel
    candidate: Candidate
    func: Deferred[Func]
    seconds: float
    """How long proving, compiling and checking it took."""
    dropped: tuple[str, ...] = ()
    """Why each schedule that was tried before this one was given up."""
    cause: str = ""
    """Why no schedule was tried at all, if there was a reason not to."""
    variants: tuple[tuple[UpperBounds, "BuiltGroup"], ...] = ()
    """If its kernel picks one of several schedules by the sizes, those. ``func`` is the last's."""

    def variant_at(self, sizes: Mapping[str, int]) -> "BuiltGroup":
        return next((own for bounds, own in self.variants if is_within(sizes, bounds)), self)

    @property
    def identities(self) -> frozenset[Identity]:
        """The algebra that its schedule applies. The function is slow to load from the cache."""
        if self.variants:
            return frozenset().union(*(own.identities for _, own in self.variants))
        is_used = any(step.primitive in STEPS for step in self.candidate.trace)
        return self.kernel._algebra().union(identities_of(self.func.value) if is_used else ())

    @property
    def origin(self) -> Origin:
        is_scheduled = self.candidate.trace or self.candidate.origin == "given"
        return self.candidate.origin if is_scheduled else "unscheduled"


def cached_group(request: BuildRequest, cache: KernelCache, key: str | None) -> BuiltGroup | None:
    """Returns the entry under a key, unless it fails the request's check with new constants."""
    if (built := cache.get(key)) is None:
        return None
    assert isinstance(built, BuiltGroup)
    if (check := request.check) is None:
        return built
    is_accepted = check.accepts_cached(
        built.kernel,
        cache,
        key,
        lambda: check.mismatch(built.kernel, request.target, built.identities),
    )
    return built if is_accepted else None


def cache_group(
    request: BuildRequest, cache: KernelCache, key: str | None, built: BuiltGroup
) -> None:
    # After a failure the next run tries again, so that its warning is not lost.
    if not built.dropped:
        cache.put(key, built)
        if request.check is not None:
            request.check.note_verdict(built.kernel, cache, key)


def build_group(request: BuildRequest, cache: KernelCache) -> BuiltGroup:
    """Returns the request's kernel from the cache, or else builds it and stores it there."""
    if (built := cached_group(request, cache, key := request.cache_key)) is None:
        built = _first_correct(request, request.candidates())
        cache_group(request, cache, key, built)
    return built


def link_variants(
    request: BuildRequest, variants: Sequence[tuple[UpperBounds, BuiltGroup]]
) -> BuiltGroup:
    """Returns the checked kernel that picks one of some variants by the sizes of each call."""
    program, target, start = request.program, request.target, time.monotonic()
    parts, names = [own for _, own in variants], corresponding_names(program.func, program.func)
    pairs = zip(parts, first_match([bounds for bounds, _ in variants]), strict=True)
    calls = [GroupCall(own.kernel, own.func, names, condition=test) for own, test in pairs]
    trace = Trace.of_variants([(bounds, own.candidate.trace) for bounds, own in variants])
    origin = min((own.origin for own in parts), key=ORIGINS.index)
    kernel = target.link(program, calls) if parts[1:] else parts[0].kernel
    dropped = tuple(cause for own in parts for cause in own.dropped)
    built = BuiltGroup(kernel, Candidate(origin, trace, RANGE), parts[-1].func, 0, dropped)
    built = replace(built, variants=tuple(variants))
    if request.check is not None:
        # The variants have each had their hard data. This adds the user's, and the edge sizes.
        check = request.check.with_hard_sets(MIN_HARD_SETS)
        if mismatch := check.mismatch(kernel, target, built.identities):
            raise TargetError(f"{program.name} gives a wrong result on {target.spec}: {mismatch}.")
    seconds = time.monotonic() - start + sum({id(own): own.seconds for own in parts}.values())
    return replace(built, seconds=seconds)


def build_variants(
    request: BuildRequest, candidate: Candidate, build: Callable[[BuildRequest], BuiltGroup]
) -> BuiltGroup:
    """Builds each distinct variant of a trace, and links them."""
    variants, built = candidate.trace.variants(), dict[str, BuiltGroup]()
    conditions = first_match([bounds for bounds, _ in variants])
    for (_, trace), condition in zip(variants, conditions, strict=True):
        if trace.to_json() not in built:
            sizes = point_for(request.program, condition)
            built[trace.to_json()] = build(request.at(sizes, replace(candidate, trace=trace)))
    return link_variants(request, [(bounds, built[own.to_json()]) for bounds, own in variants])


def _first_correct(request: BuildRequest, candidates: Iterable[Candidate]) -> BuiltGroup:
    """Builds the first candidate that is legal, compiles and is correct.

    Each trace is replayed with every legality proof, and each that is dropped gets a warning. If
    none works, the last error is raised.
    """
    program, target, check = request.program, request.target, request.check
    if check is not None:
        _ = check.reference  # Bad data is reported before any time goes into a schedule.
    failures: list[Error] = []
    for candidate in candidates:
        start, trace = time.monotonic(), candidate.trace
        try:
            if len(trace.variants()) > 1:
                built = build_variants(
                    request, candidate, partial(build_group, cache=KernelCache())
                )
                return replace(built, dropped=(*map(str, failures), *built.dropped))
            func = scheduled_func(Schedule.from_trace(program, trace)) if trace else program.func
            check_algebra_allowed(func, target)
            kernel = target.build(program, func)
        except LostDeviceError:
            raise
        except (ScheduleError, TargetError) as error:
            failures.append(error)
        else:
            mismatch = check.mismatch(kernel, target, identities_of(func)) if check else None
            if mismatch is None:
                seconds, dropped = time.monotonic() - start, tuple(map(str, failures))
                return BuiltGroup(kernel, candidate, Deferred.of(func), seconds, dropped)
            wrong = f"{program.name} gives a wrong result on {target.spec}: {mismatch}."
            failures.append(TargetError(wrong) if trace else unscheduled_error(program, mismatch))
        if candidate.origin != "unscheduled":
            warn(f"a {candidate.origin} schedule of {program.name} is dropped: {failures[-1]}")
    raise failures[-1]
