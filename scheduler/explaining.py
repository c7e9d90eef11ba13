"""``tw.explain``: where a kernel's time goes, and why."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tvm import tirx

from tilewright.primitives.core.trace import Trace
from tilewright.programs import ir
from tilewright.programs.algebra.identities import describe
from tilewright.programs.analysis.size_expressions import as_size
from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.files import FileName
from tilewright.programs.groups import Group
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.programs.reference.inputs import named_inputs
from tilewright.programs.signature import Argument, Inputs
from tilewright.programs.size_ranges.conditions import describe_bounds, is_within
from tilewright.programs.size_ranges.extents import value_at
from tilewright.targets import registry
from tilewright.targets.base import Target
from tilewright.targets.roofline import Roofline
from tilewright.targets.runtime.kernel import BoundKernel, Kernel
from tilewright.targets.staging import StagedCalls, StagedKernel, prepared_call
from tilewright.targets.workspace import nominal_bytes, plan_slots

from .building.checks import Check
from .building.group import BuiltGroup
from .building.provenance import Provenance, group_calls, identities_in, provenance_of
from .building.schedule_facts import ScheduleFacts
from .building.whole_program import why_unscheduled
from .measuring import timing
from .measuring.profiling import profile
from .records.database import Database
from .reports.explanation import Explanation, GroupExplanation

_SECONDS_TO_TIME = 0.3
_MAX_GROUPS_STUDIED = 12
"""Only the slowest groups have their schedules studied for the database, or steps tried on them."""
_MAX_NAMES_LISTED = 12
_measured_rooflines: dict[str, Roofline | None] = {}


def _roofline(target: Target, database: Database) -> Roofline | None:
    """Returns the machine's roofline from the database, or measures it in about half a second."""

    def seconds_of(call: Callable[[], object]) -> float:
        return timing.median_turns([call], rounds=1, turn=0.02)[0]

    for row in list(database.select("rooflines", "WHERE machine = ?", target.machine)):
        return Roofline(**row["roofline"])
    if target.machine not in _measured_rooflines:
        _measured_rooflines[target.machine] = target.roofline(seconds_of)
    return _measured_rooflines[target.machine]


def record_roofline(target: Target, db: FileName | None) -> None:
    """Measures and stores the machine's roofline for the report, unless it is on record already."""
    with Database(db, writes=True) as database:
        if roofline := _roofline(target, database):
            row = {"machine": target.machine, "roofline": json.dumps(vars(roofline))}
            database.insert("rooflines", row)


def _origin(built: BuiltGroup) -> str:
    return {
        "tuned": "tuned: the fastest that was measured on this machine",
        "predicted": "predicted, and never measured. tw.tune may find a faster one",
        "given": "given, and compiled as it was written",
        "unscheduled": f"none, {why_unscheduled(built)}",
    }[built.origin]


def _variants_text(built: BuiltGroup, sizes: Mapping[str, int]) -> str:
    if len(built.variants) < 2:
        return ""
    listed = [describe_bounds(bounds) for bounds, _ in built.variants]
    own = next(describe_bounds(bounds) for bounds, _ in built.variants if is_within(sizes, bounds))
    return f". It has variants for {', for '.join(listed)}. This is the one for {own}"


def _main_dtype(program: Program) -> str:
    """Returns the type of the largest input, which stands for that of the arithmetic."""
    arrays = [a for a in program.arguments if a.role != "scalar"]
    inputs = [a for a in arrays if not a.is_written] or arrays
    return max(inputs, key=lambda a: a.size // numpy_type(a.dtype).itemsize).dtype


def _bytes(arguments: Iterable[Argument], sizes: Mapping[str, int]) -> int:
    arrays = (argument for argument in arguments if argument.role != "scalar")
    return sum(replace(a, shape=a.shape_given(dict(sizes))).size for a in arrays)


def _bytes_touched(
    program: Program, arguments: Sequence[Argument], sizes: Mapping[str, int]
) -> int:
    """Of a table whose rows data picks, such as an embedding's, a call reads only those."""
    looked_up = Counter[str]()
    for path in (path for path in ir.walk(program.func.body) if type(path[-1]) is tirx.BufferStore):
        trips = math.prod(value_at(as_size(o.extent) or 1, sizes) for o in ir.loops_on(path))
        for load in (x for x in ir.collect(path[-1], ir.Load) if ir.collect(x.indices, ir.Load)):
            looked_up[str(load.source.name)] += trips * numpy_type(ir.dtype_of(load)).itemsize
    whole = {argument.name: _bytes([argument], sizes) for argument in arguments}
    return sum(min(size, looked_up.get(name, size)) for name, size in whole.items())


def _call_arguments(kernel: Kernel) -> Sequence[Argument]:
    """Returns what a call reads and writes, with constants in the form in which it reads them."""
    return (kernel.main if isinstance(kernel, StagedKernel) else kernel).arguments


def _memory(provenance: Provenance, sizes: Mapping[str, int]) -> tuple[int, list[str]]:
    """Returns the bytes that a call touches, and notes on those of them that are constant."""
    whole, arguments, slots = provenance.program, _call_arguments(provenance.built[0].kernel), []
    if len(provenance.groups) > 1:
        staged = StagedCalls(whole, group_calls(provenance.groups, provenance.built))
        arguments = staged.main.arguments
        slots = plan_slots(staged.main.func, [call.arguments for call in staged.calls])
    touched = _bytes(arguments, sizes) + sum(max(map(nominal_bytes, slot)) for slot in slots)
    if not (constants := [a for a in whole.arguments if a.name in whole.constant_names]):
        return touched, []
    held = _bytes(arguments, sizes) - _bytes(whole.passed(whole.arguments), sizes)
    at_most = "at most " * any(built.variants for built in provenance.built)
    notes = [
        f"Constants: {_listed([a.name for a in constants])}. They have "
        f"{_bytes(constants, sizes):,} bytes, and the kernel holds {at_most}{held:,} once they "
        "are prepared."
    ]
    if folded := [name for group in provenance.groups if group.is_folded for name in group.blocks]:
        notes.append(f"Computed from them at build time: {_listed(folded)}.")
    return touched, notes


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES_LISTED} more" * (len(names) > _MAX_NAMES_LISTED)
    return ", ".join(names[:_MAX_NAMES_LISTED]) + more


def _explanation(
    provenance: Provenance,
    target: Target,
    seconds: Mapping[Program, float],
    sizes: Mapping[str, int],
    is_thorough: bool,
) -> Explanation:
    """``seconds`` has the time of each distinct group, or is empty if they were not timed."""
    whole, counts = provenance.program, Counter(group.program for group in provenance.groups)
    firsts: dict[Program, tuple[Group, BuiltGroup]] = {}
    for pair in zip(provenance.groups, provenance.built, strict=True):
        if not pair[0].is_folded:
            firsts.setdefault(pair[0].program, pair)
    explained = []
    for rank, program in enumerate(sorted(firsts, key=lambda p: -seconds.get(p, 0))):
        (group, built), is_slow = firsts[program], rank < _MAX_GROUPS_STUDIED
        variants, built = _variants_text(built, sizes), built.variant_at(sizes)
        size = _bytes_touched(program, _call_arguments(built.kernel), sizes)
        amounts = seconds.get(program), program.operations_at(sizes), size, _main_dtype(program)
        own = GroupExplanation(group.blocks, counts[program], *amounts, _origin(built) + variants)
        own = replace(own, algebra=describe(identities_in(group, built)))
        if is_thorough or is_slow:
            facts = ScheduleFacts(program, built.func.value, built.candidate.trace, target)
            obstacles = [f"A schedule was dropped: {cause}" for cause in built.dropped]
            obstacles += [*facts.obstacles(is_thorough and is_slow), *built.kernel._remarks()]
            # On ranks, the loops that run are those of the local programs.
            local = built.kernel._local_schedules()
            parts = [ScheduleFacts(p, func, Trace(), target) for p, func in local] or [facts]
            rows: dict[str, Any] = {
                row: list(dict.fromkeys(text for part in parts for text in getattr(part, row)()))
                for row in ("vectorized", "parallel", "packed", "fused")
            }
            own = replace(own, **rows, obstacles=obstacles)
        explained.append(own)
    notes = [f"Timed at {', '.join(f'{k}={v}' for k, v in sizes.items())}."] * bool(sizes)
    if not target.keeps_nan and any(ir.is_float(a.dtype) for a in whole.arguments):
        notes.append("This device may assume that floats are finite: NaN and infinity can be lost.")
    working_set, on_constants = _memory(provenance, sizes)
    return Explanation(whole.name, target.spec, working_set, explained, notes + on_constants)


def record_explanation(
    kernel: Kernel, target: Target, seconds: Mapping[Program, float], db: FileName | None
) -> None:
    """Stores what the report says of a tuned kernel. ``seconds`` is by distinct group."""
    provenance = provenance_of(kernel)
    explanation = _explanation(provenance, target, seconds, provenance.program.focus, False)
    groups = explanation.groups
    if rest := groups[_MAX_GROUPS_STUDIED:]:
        share = sum(group.seconds or 0 for group in rest) / explanation.seconds
        note = f"{sum(g.calls for g in rest)} more groups, left out here, take {share:.0%}."
        notes = [*explanation.notes, note]
        explanation = replace(explanation, groups=groups[: -len(rest)], notes=notes)
    row = {"program": provenance.program.key, "machine": target.machine}
    with Database(db, writes=True) as database:
        database.insert("explanations", row | {"explanation": explanation.to_json()}, replaces=True)


def seconds_by_group(
    provenance: Provenance, target: Target, reference: Reference
) -> dict[Program, float]:
    if len(provenance.groups) == 1:
        values = reference.guarded_arguments().values
        timer = partial(target.time, *prepared_call(provenance.built[0].kernel, values))
        return {provenance.groups[0].program: timing.side_by_side([timer], _SECONDS_TO_TIME)[0]}
    calls, totals = group_calls(provenance.groups, provenance.built), dict[Program, float]()
    (times,) = profile(provenance.program, target, reference, [calls], _SECONDS_TO_TIME)
    for group, seconds in zip(provenance.groups, times, strict=True):
        totals[group.program] = totals.get(group.program, 0) + seconds
    return totals


def _raw_constants(kernel: Kernel, program: Program) -> dict[str, Array]:
    """Returns the inputs that a kernel holds as they were given. They may steer its loops."""
    held = kernel._constants if isinstance(kernel, BoundKernel) else {}
    return {
        a.name: np.asarray(kernel._on_host(held[a.name]), numpy_type(a.dtype))
        for a in program.arguments
        if a.name in held
    }


def explain(
    kernel: Kernel, *, inputs: Inputs | None = None, db: FileName | None = None
) -> Explanation:
    """Times each group of a kernel in its place, and says what makes it as fast or slow as it is.

    Args:
        kernel: A kernel from ``tw.compile`` or ``tw.tune``.
        inputs: The data to time with, by name or in order. The default is random data.
        db: A tuning database that may hold the machine's peak rates, by default the one in your
            cache folder. It is only read, and otherwise they are measured now.

    Returns:
        An explanation that prints as text. Its ``groups`` hold the same facts as data.
    """
    provenance = provenance_of(kernel)
    target, program = registry.target(provenance.target), provenance.program

    def work() -> Explanation:
        if not (target.runs_here and target.can_check):
            sizes = dict.fromkeys(program.open_sizes, 64) | program.focus
            return _explanation(provenance, target, {}, sizes, True)
        data = _raw_constants(kernel, program) | named_inputs(program, inputs)
        reference = Check(
            program, data, None, in_parts=True, rank_memory=target.rank_memory
        ).reference
        seconds = seconds_by_group(provenance, target, reference)
        with Database(db, writes=False) as database:
            roofline = _roofline(target, database)
        sizes = {n: int(reference.inputs.get(n, 0)) for n in program.open_sizes} | reference.sizes
        explanation = _explanation(provenance, target, seconds, sizes, is_thorough=True)
        return replace(explanation, roofline=roofline)

    return target.run_on_lead(work)
