"""The CPU schedules of ranks' local programs: group by group, the best recorded or predicted."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs import ir
from tilewright.programs.analysis.nests import top_level_nests
from tilewright.programs.constants import constant_buffers
from tilewright.programs.errors import ScheduleError, warn
from tilewright.programs.files import FileName
from tilewright.programs.groups import groups_of
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import bytes_to_check
from tilewright.programs.reference.nests import Nests
from tilewright.targets.base import Target
from tilewright.targets.workspace import nominal_bytes

from ..records.trials import Records
from .group import BuildRequest
from .known_schedules import Candidate, nearby_decisions
from .provenance import joined_func
from .whole_program import request_for

_MIN_BYTES_TO_MEASURE, _MAX_BYTES_TO_MEASURE = 8 << 20, 600 << 20
_MAX_BYTES_TO_SEARCH, _MAX_OPERATIONS_TO_SEARCH = 128 << 20, 3e9
"""A trial of a larger program takes so long that a smaller one of its family teaches more."""
_TIMES_TOO_LARGE_TO_MEASURE = 8
_SHARE_FOR_COPIES, _MIN_BYTES_FOR_COPIES = 1 / 20, 16 << 20


def can_measure(group: Program, rank_memory: int) -> bool:
    """Whether a rank can afford a few trials of a group at its real size, beside its shards."""
    limit = min(max(rank_memory / 8, _MIN_BYTES_TO_MEASURE), _MAX_BYTES_TO_MEASURE)
    is_quick = group.operations <= _TIMES_TOO_LARGE_TO_MEASURE * _MAX_OPERATIONS_TO_SEARCH
    return is_quick and bytes_to_check(group, Nests(group.func), {}) <= limit


def is_tunable(group: Program, rank_memory: int) -> bool:
    """Whether a whole search of a group is best made at its real size."""
    is_quick = group.operations <= _MAX_OPERATIONS_TO_SEARCH
    return is_quick and can_measure(group, min(rank_memory, 8 * _MAX_BYTES_TO_SEARCH))


class LocalSchedules:
    """Chooses schedules, and remembers them until tuning adds records."""

    def __init__(self, cpu: Target, db: FileName | None, rank_memory: int) -> None:
        self._cpu, self._db, self._rank_memory = cpu, db, rank_memory
        self._chosen: dict[tuple[object, ...], Func] = {}

    def forget(self) -> None:
        self._chosen.clear()

    def __call__(self, local: Program, may_use_algebra: bool) -> Func:
        cpu = self._cpu.with_algebra(may_use_algebra and self._cpu.allows_algebra)
        groups = groups_of(local)
        return joined_func(local, groups, [self._of_group(g.program, cpu) for g in groups])

    def _of_group(self, group: Program, cpu: Target) -> Func:
        # The names are in the key because a kernel's errors quote them.
        if (key := (group.key, cpu.allows_algebra, *group.names)) not in self._chosen:
            self._chosen[key] = self._best_known(group, cpu)
        return self._chosen[key]

    def _best_known(self, group: Program, cpu: Target) -> Func:
        algebra = cpu.allows_algebra
        with Records(self._db, group, cpu.machine, writes=False, algebra=algebra) as records:
            request = request_for(records, cpu, None)
            if not request.suggestions and not is_tunable(group, self._rank_memory):
                request = replace(request, suggestions=nearby_decisions(records, cpu, math.inf))
        too_large = list[Func]()
        for candidate in _with_leaner_variants(request):
            try:
                func = scheduled_func(Schedule.from_trace(group, candidate.trace))
            except ScheduleError as error:
                warn(f"a schedule of the local program {group.name} is dropped: {error}")
                continue
            # A plan's memory leaves out the packed copies, so they must stay small beside it.
            room = max(self._rank_memory * _SHARE_FOR_COPIES, _MIN_BYTES_FOR_COPIES)
            if _scratch_bytes(func) <= _scratch_bytes(group.func) + room:
                return func
            too_large.append(func)
        if too_large:
            return min(too_large, key=_scratch_bytes)
        warn(f"the local program {group.name} runs unscheduled, since no schedule applies.")
        return group.func


def _scratch_bytes(func: Func) -> int:
    """Counts the temporaries that pass between top-level nests. The others shrink to a block."""
    uses = Counter(address for nest in top_level_nests(func) for address in nest.used)
    whole = {b for b in ir.temporaries(func) if uses[hash(b)] > 1} - constant_buffers(func)
    return sum(map(nominal_bytes, whole))


def _with_leaner_variants(request: BuildRequest) -> Iterator[Candidate]:
    """Yields a request's schedules, and then those of them that pack in blocks and not whole."""
    leaner = []
    for candidate in takewhile(lambda own: own.origin != "unscheduled", request.candidates()):
        yield candidate
        leaner.append({k: "block" if v == "whole" else v for k, v in candidate.decisions.items()})
    again = replace(request, known=(), suggestions=tuple(leaner))
    yield from takewhile(lambda own: own.origin != "unscheduled", again.candidates())
