"""Building a program of any size: each distinct group once, and then one kernel that calls them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from tilewright.programs.algebra.identities import Identity
from tilewright.programs.deferred import Deferred
from tilewright.programs.errors import Error, ProgramError, warn
from tilewright.programs.groups import Group, as_one_group, groups_of
from tilewright.programs.program import Program, operations_in
from tilewright.programs.reference.checking import MAX_HARD_SETS, MIN_HARD_SETS
from tilewright.targets.base import Target
from tilewright.targets.group_calls import GroupCall
from tilewright.targets.runtime.kernel import Kernel

from ..records.trials import Records
from .cache import KernelCache, key_of
from .checks import Check, unscheduled_error
from .group import NO_SCHEDULE, BuildRequest, BuiltGroup, build_group, program_stamp
from .known_schedules import nearby_decisions, recorded_candidates
from .long_chains import chain_mismatch
from .many_groups import ManyGroups
from .provenance import Provenance, group_calls, identities_in

GROUPS = "groups"
"""The space of a trial that stands for the best schedules of a program's groups, run together."""
_HARD_SETS_OF_ALL_GROUPS = 160
_MAX_NAMES_LISTED = 5
_MAX_UNSCHEDULED_FOLDING = 1 << 28
"""Folded groups with more operations than this take longer to run as they are than to schedule."""


def request_for(records: Records, target: Target, check: Check | None) -> BuildRequest:
    """Returns the request for a program's best known schedule."""
    known = tuple(recorded_candidates(records))
    return BuildRequest(records.program, target, check, known, nearby_decisions(records, target))


def finished(
    kernel: Kernel,
    target: Target,
    groups: Sequence[Group],
    built: Sequence[BuiltGroup],
    whole: Program,
) -> Kernel:
    """Returns a kernel loaded, and able to say how it was made. It lacks only its constants."""
    provenance = Provenance(target.spec, Deferred.of((whole, groups)), built)
    kernel.origin, kernel._provenance = provenance.origin, provenance
    if target.is_local and target.runs_here and target.can_check:
        kernel._prepare_first_call()
    return kernel


def as_kernel(program: Program, target: Target, built: BuiltGroup, check: Check | None) -> Kernel:
    """Returns the kernel of a program that was built as one group, and warns of what it lacks."""
    if built.origin == "unscheduled":
        warn(f"{program.name} is unscheduled, {why_unscheduled(built)}.")
    _warn_if_unchecked(built.kernel, check)
    return finished(built.kernel, target, as_one_group(program), [built], program)


def why_unscheduled(built: BuiltGroup) -> str:
    if built.candidate.origin != "unscheduled":
        return f"since the best {built.candidate.origin} schedule leaves its loops as they are"
    if built.dropped:
        return "since none of the schedules that were tried works"
    return built.cause or "since no schedule applies to it"


def _warn_if_unchecked(kernel: Kernel, check: Check | None) -> None:
    if check is not None and not kernel.is_checked:
        warn(
            f"{kernel.name} is not checked: on the inputs used, none of its results is a number "
            "that is known closely enough to compare. Pass inputs= on which some are."
        )


def compile_program(records: Records, target: Target, check: Check | None) -> Kernel:
    """Returns the kernel of a program's best known schedules."""
    program, cache = records.program, KernelCache()
    request = request_for(records, target, check)
    groups = groups_of(program) if target.is_local else as_one_group(program)
    if len(groups) == 1:
        return as_kernel(program, target, build_group(request, cache), check)
    if kernel := kernel_of_whole_record(request, cache):
        return kernel
    check = check and replace(check, in_parts=True)
    return GroupedProgram(program, groups, target, check).compile(records)


def kernel_of_whole_record(request: BuildRequest, cache: KernelCache) -> Kernel | None:
    """Builds a program of several groups as one, if its best trial scheduled it as one.

    Such trials come from a user's own space, from a batch, or from an earlier release.
    """
    if not request.known or request.known[0].space == GROUPS:
        return None
    known = tuple(candidate for candidate in request.known if candidate.space != GROUPS)
    try:
        built = build_group(replace(request, known=known, suggestions=None), cache)
    except ProgramError:
        raise
    except Error:
        return None  # Each of them has been dropped with a warning.
    return as_kernel(request.program, request.target, built, request.check)


class GroupedProgram:
    """A program of several groups. Dictionaries here are keyed by each distinct group's program."""

    def __init__(
        self, program: Program, groups: Sequence[Group], target: Target, check: Check | None
    ) -> None:
        self.program, self.groups, self.target, self.check = program, groups, target, check
        self.counts = Counter(group.program for group in groups)
        self._firsts = {group.program: group for group in reversed(groups)}
        work = {p: n * operations_in(p.func.body, min_per_store=1) for p, n in self.counts.items()}
        self._folding = {p: n for p, n in work.items() if self._firsts[p].is_folded}
        """The operations of each distinct folded group. These are not tuned."""
        in_call = (group for group in work if group not in self._folding)
        self.distinct = sorted(in_call, key=work.__getitem__, reverse=True)
        """The other distinct groups, with those that do the most work first."""
        self._real_inputs: dict[Program, Check] = {}
        self._cache = KernelCache()

    def check_of(self, group: Program) -> Check | None:
        """Returns a group's own check, on random data but for what the user gave."""
        if self.check is None or group in self._real_inputs:
            return self._real_inputs.get(group)
        # A folded group marks no constants, so real values would enter its key in the cache.
        given = {} if group in self._folding else self.check.inputs
        inputs = {a.name: given[a.name] for a in group.arguments if a.name in given}
        sets = min(
            max(_HARD_SETS_OF_ALL_GROUPS // len(self.distinct), MIN_HARD_SETS), MAX_HARD_SETS
        )
        return Check(group, inputs, self.check.tolerance, sets)

    def with_real_inputs(self, check: Check) -> Check:
        """Returns a group's check on the data that reaches it in the whole program."""
        assert self.check is not None
        group, nest = check.program, self._firsts[check.program].first_nest
        names = [argument.name for argument in group.arguments if argument.role != "output"]
        inputs = self.check.reference.intermediates({nest: names})[nest]
        self._real_inputs[group] = replace(check, inputs=inputs)
        return self._real_inputs[group]

    def requests(self, records: Records, groups: Sequence[Program]) -> list[BuildRequest]:
        requests = []
        for group in groups:
            request = request_for(records.of(group), self.target, self.check_of(group))
            # A user's own steps could reach beyond the group once they are part of a longer trace.
            known = tuple(candidate for candidate in request.known if candidate.space)
            requests.append(replace(request, known=known))
        return requests

    def _build_here(self, request: BuildRequest) -> BuiltGroup:
        try:
            return build_group(request, self._cache)
        except ProgramError:
            # Its indices or the lengths of its loops must come from the groups before it.
            if request.check is None or request.program in self._real_inputs:
                raise
        return build_group(
            replace(request, check=self.with_real_inputs(request.check)), self._cache
        )

    def build(
        self,
        requests: Sequence[BuildRequest],
        deadline: Callable[[], float] = lambda: math.inf,
        on_progress: Callable[[int], object] = lambda count: None,
    ) -> dict[Program, BuiltGroup]:
        builder = ManyGroups(requests, self._cache, self._build_here, deadline)
        results = builder.run(on_progress)
        for n in builder.hurried:
            results[n] = replace(results[n], cause="since the budget ended first")
        return {request.program: built for request, built in zip(requests, results, strict=True)}

    @cached_property
    def folded(self) -> dict[Program, BuiltGroup]:
        """The folded groups, built for this host. Their schedules are no part of the kernel's."""
        if not self._folding:
            return {}
        # The check of the whole would not know of their algebra.
        requests, preparer = [], self.target.preparer.with_algebra(False)
        for group, work in self._folding.items():
            request = BuildRequest(group, preparer, self.check_of(group), (), ())
            is_light = work <= _MAX_UNSCHEDULED_FOLDING
            requests.append(
                replace(request, known=(NO_SCHEDULE,), suggestions=None) if is_light else request
            )
        return {
            group: replace(built, candidate=NO_SCHEDULE, func=Deferred.of(group.func))
            for group, built in self.build(requests).items()
        }

    def _in_order(self, built: Mapping[Program, BuiltGroup]) -> list[BuiltGroup]:
        return [(self.folded if g.is_folded else built)[g.program] for g in self.groups]

    def _identities(self, built: Sequence[BuiltGroup]) -> list[Identity]:
        return [x for pair in zip(self.groups, built, strict=True) for x in identities_in(*pair)]

    def calls(self, built: Mapping[Program, BuiltGroup]) -> list[GroupCall]:
        return group_calls(self.groups, self._in_order(built))

    def _mismatch(self, kernel: Kernel, built: Sequence[BuiltGroup]) -> str | None:
        if (check := self.check) is None:
            return None
        if check.reference.is_long_chain:
            calls = group_calls(self.groups, built)
            mismatch = chain_mismatch(self.groups, calls, kernel, check.reference)
            kernel.is_checked = mismatch is None
            # That has seen one size. At the others, faults that need no results are still found.
            if mismatch or not check.reference.sizes:
                return mismatch
        return check.mismatch(kernel, self.target, self._identities(built))

    def link(self, built: Mapping[Program, BuiltGroup]) -> tuple[Kernel, list[BuiltGroup]]:
        """Returns the checked kernel of the whole program, and what each group's part of it is."""
        kernel = self.target.link(self.program, self.calls(built))
        if mismatch := self._mismatch(kernel, self._in_order(built)):
            if not any(own.candidate.trace for own in built.values()):
                raise unscheduled_error(self.program, mismatch)
            cause = f"together they give a wrong result on {self.target.spec}: {mismatch}"
            warn(f"the schedules of the groups of {self.program.name} are dropped: {cause}.")
            plain = self.build([BuildRequest(p, self.target, None).unscheduled() for p in built])
            return self.link({p: replace(own, dropped=(cause,)) for p, own in plain.items()})
        return kernel, self._in_order(built)

    def as_kernel(self, kernel: Kernel, built: Sequence[BuiltGroup]) -> Kernel:
        """Returns a linked kernel as the user gets it, and warns of what it lacks."""
        # After many layers, every result may be NaN or have a wide bound. Then the groups vouch.
        are_all_checked = all(own.kernel.is_checked for own in built)
        kernel.is_checked = kernel.is_checked or (self.check is not None and are_all_checked)
        causes: dict[str, list[str]] = {}
        for group, own in zip(self.groups, built, strict=True):
            if own.candidate.origin == "unscheduled" and not group.is_folded:
                causes.setdefault(why_unscheduled(own), []).append(group.blocks[0])
        for cause, blocks in causes.items():
            listed = ", ".join(
                blocks[:_MAX_NAMES_LISTED] + ["..."] * (len(blocks) > _MAX_NAMES_LISTED)
            )
            warn(
                f"{len(blocks)} of the {len(built)} groups of {self.program.name} are unscheduled, "
                f"{cause}. They start at the blocks {listed}."
            )
        _warn_if_unchecked(kernel, self.check)
        return finished(kernel, self.target, self.groups, built, self.program)

    def _cache_key(self, requests: Sequence[BuildRequest]) -> str | None:
        keys = [replace(request, check=None).cache_key for request in requests]
        check = self.check and self.check.stamp
        return None if None in keys else key_of(program_stamp(self.program), keys, check)

    def compile(self, records: Records) -> Kernel:
        requests, check = self.requests(records, self.distinct), self.check
        linked = self._cache.get(key := self._cache_key(requests))
        if linked is None or not (
            check is None
            or check.accepts_cached(linked[0], self._cache, key, partial(self._mismatch, *linked))
        ):
            if check is not None:
                _ = check.reference  # Bad data is reported before any group is built.
            linked = self.link(self.build(requests))
            if not any(own.dropped for own in linked[1]):
                self._cache.put(key, linked)
                if check is not None:
                    check.note_verdict(linked[0], self._cache, key)
        return self.as_kernel(*linked)
