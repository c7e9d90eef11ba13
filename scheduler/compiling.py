"""``tw.compile``: from a schedule or a program to a checked kernel."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from tilewright.primitives.core.trace import Trace
from tilewright.primitives.schedule import Schedule, function_of
from tilewright.programs.encodings import Hook, placed
from tilewright.programs.errors import Error, ScheduleError, TargetError
from tilewright.programs.frontends.loading import load
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.targets import registry
from tilewright.targets.base import Target
from tilewright.targets.runtime.kernel import Kernel

from .known_schedules import predicted, recorded
from .spaces.rules import space_for, with_records


def fault_of(kernel: Kernel, reference: Reference) -> str | None:
    specimen = reference.specimen()
    kernel(*specimen.values)
    fault = specimen.fault()
    kernel.is_checked = fault is None
    return fault


def compile(
    program: Any,
    target: str | Target = "cpu",
    *,
    db: str | os.PathLike[str] | None = None,
    inputs: Any = None,
    tolerance: float | None = None,
    check: bool = True,
    memory_space: Hook | None = None,
) -> Kernel:
    """A kernel for a schedule, exactly as written, or for a program.

    A program gets the best schedule on record in ``db``, else the one predicted to be best. Unless
    ``check`` is False, the kernel is compared with the unscheduled program, on ``inputs`` if given.
    ``memory_space(shape, dtype, encoding)`` gives a buffer's memory space, or None for the default.
    """
    device = registry.target(target)
    options = db, inputs, tolerance, check, memory_space
    source = program if isinstance(program, Schedule) else load(program)
    subject = source.program if isinstance(source, Schedule) else source
    return device.together(lambda: choose(source, device, *options)[1], subject)


def with_memory_spaces(program: Program, hook: Hook | None) -> Program:
    if hook is None:
        return program
    return Program(placed(program.func, hook, set(program.names)), program.name)


def choose(
    source: Any,
    target: Target,
    db: Any,
    inputs: Any,
    tolerance: float | None,
    check: bool,
    hook: Hook | None = None,
) -> tuple[Schedule, Kernel]:
    """What :func:`compile` does, with the schedule that it took."""
    target = with_records(target, db)
    program = (
        source.program if isinstance(source, Schedule) else with_memory_spaces(load(source), hook)
    )
    reference = Reference(program, inputs, tolerance) if check and target.can_check else None
    if isinstance(source, Schedule):
        return source, checked_kernel(source, target, reference, hook)
    traces = chain(recorded(program, target, db), fallbacks(program, target, db))
    return first_correct(program, target, reference, traces)


def checked_kernel(
    sch: Schedule, target: Target, reference: Reference | None, hook: Hook | None = None
) -> Kernel:
    func = function_of(sch)
    kernel = target.build(
        sch.program, func if hook is None else placed(func, hook, set(sch.program.names))
    )
    if reference is not None and (fault := fault_of(kernel, reference)):
        raise _blame(sch, target, reference, fault)
    return kernel


def fallbacks(program: Program, target: Target, db: Any) -> Iterator[Trace]:
    """The schedules for when no record serves. The last is to have none."""
    if not program.sizes:
        yield from predicted(program, target, db, space_for)
    yield Trace()


def first_correct(
    program: Program,
    target: Target,
    reference: Reference | None,
    traces: Iterable[Trace],
) -> tuple[Schedule, Kernel]:
    """The first trace whose every step is proved, and whose kernel gives the right results."""
    failures: list[Error] = []
    for trace in traces:
        try:
            sch = Schedule.from_trace(program, trace)
            kernel = target.build(program, function_of(sch))
        except (ScheduleError, TargetError) as error:
            failures.append(error)
            continue
        fault = None if reference is None else fault_of(kernel, reference)
        if fault is None:
            return sch, kernel
        failures.append(
            _beyond_tolerance(program, fault)
            if not trace
            else TargetError(f"{program.name} gives a wrong result on {target.spec}: {fault}.")
        )
    raise failures[-1]


def _beyond_tolerance(program: Program, fault: str) -> Error:
    return TargetError(
        f"even with no schedule, {program.name} does not match its float64 reference: {fault}. "
        "If that is rounding, pass a wider tolerance=, or inputs= on which it is well conditioned."
    )


def _fault_if_it_builds(
    program: Program, func: Func, target: Target, reference: Reference
) -> str | None:
    """A schedule that is only half done may be past a device's limits."""
    try:
        return fault_of(target.build(program, func), reference)
    except TargetError:
        return None


def _blame(sch: Schedule, target: Target, reference: Reference, fault: str) -> Error:
    """Replay a schedule that gives wrong results, to find the first step that changes them."""
    replayed = Schedule(sch.program)
    func = function_of(replayed)
    if unscheduled := _fault_if_it_builds(sch.program, func, target, reference):
        return _beyond_tolerance(sch.program, unscheduled)
    for number, step in enumerate(sch.trace.replay(replayed), 1):
        if not function_of(replayed).same_as(func):
            func = function_of(replayed)
            if changed := _fault_if_it_builds(sch.program, func, target, reference):
                return ScheduleError(
                    f"step {number}, `{step}`, is the first to change the result: {changed}."
                )
    return ScheduleError(f"the schedule changes the result: {fault}.")
