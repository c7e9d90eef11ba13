"""``tw.compile``: from a schedule or a program to a checked kernel."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TypeAlias

from tilewright.primitives.core.trace import Trace
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs.encodings import MemorySpaceHook, tag_memory_spaces
from tilewright.programs.errors import Error, LostDeviceError, ScheduleError, TargetError, warn
from tilewright.programs.files import FileName
from tilewright.programs.frontends.loading import ProgramLike, load
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.programs.signature import Inputs
from tilewright.targets import registry
from tilewright.targets.base import Target
from tilewright.targets.runtime.kernel import Kernel, Origin

from .known_schedules import predicted_traces, recorded_traces
from .spaces.rules import space_for, with_records

Candidate: TypeAlias = tuple[Origin, Trace]


def find_mismatch(kernel: Kernel, reference: Reference, target: Target) -> str | None:
    """Runs a kernel on tame and hard data, and returns how it differs from the reference, or None.

    It also sets ``kernel.is_checked``. ``target`` tells which special values it must keep.
    """
    verdict = reference.check(kernel, target.keeps_nan, keeps_subnormals=target.keeps_subnormals)
    kernel.is_checked = verdict.mismatch is None and verdict.is_informative
    return verdict.mismatch


def compile(
    program: ProgramLike | Schedule,
    target: str | Target = "cpu",
    *,
    db: FileName | None = None,
    inputs: Inputs | None = None,
    tolerance: float | None = None,
    check: bool = True,
    memory_space: MemorySpaceHook | None = None,
) -> Kernel:
    """Compiles a schedule exactly as it is written, or a program with its best known schedule.

    Args:
        program: A ``Schedule``, a ``Program``, or anything that ``tw.load`` takes. A program gets
            the best schedule on record in ``db``, or else the one that is predicted to be best.
        target: What to compile for, as a ``Target`` or as text such as ``"cpu"``, ``"vulkan"`` or
            ``"mpi:2x2"``.
        db: The tuning database, by default the one in your cache folder. It is only read.
        inputs: The data to check with, by name or in order. The default is random data. Hard
            variants of it, with NaN, infinities and extremes, are tried too.
        tolerance: Lets a float result be off by ``tolerance * (1 + abs(value))``, instead of by the
            computed bound on its rounding error.
        check: Whether to run the kernel and compare its results with those of the unscheduled
            program.
        memory_space: A function of ``(shape, dtype, encoding)`` that returns a buffer's memory
            space, or None for the default.

    Returns:
        The kernel, which is called with the program's arguments. Its ``origin`` says where its
        schedule came from. If a schedule was dropped on the way, or there is none, a
        ``RuntimeWarning`` gives the cause.

    Raises:
        ScheduleError: The schedule changes the results. The message names the first step that does.
        TargetError: The target cannot build or run the kernel.
    """
    device = registry.target(target)
    options = db, inputs, tolerance, check, memory_space
    source = program if isinstance(program, Schedule) else load(program)
    subject = source.program if isinstance(source, Schedule) else source
    return device.run_on_lead(lambda: schedule_and_compile(source, device, *options)[1], subject)


def with_memory_spaces(program: Program, hook: MemorySpaceHook | None) -> Program:
    """Returns the program with each buffer in the memory space that the user's hook chooses."""
    if hook is None:
        return program
    return Program(tag_memory_spaces(program.func, hook, set(program.names)), program.name)


def schedule_and_compile(
    source: Program | Schedule,
    target: Target,
    db: FileName | None,
    inputs: Inputs | None,
    tolerance: float | None,
    check: bool,
    hook: MemorySpaceHook | None = None,
) -> tuple[Schedule, Kernel]:
    """Does the work of :func:`compile`, and returns the schedule that it used with the kernel."""
    target = with_records(target, db)
    program = source.program if isinstance(source, Schedule) else with_memory_spaces(source, hook)
    reference = Reference(program, inputs, tolerance) if check and target.can_check else None
    if isinstance(source, Schedule):
        return source, checked_kernel(source, target, reference, hook)
    recorded = measured_candidates(recorded_traces(program, target, db))
    candidates = chain(recorded, fallback_candidates(program, target, db))
    return first_correct(program, target, reference, candidates)


def checked_kernel(
    sch: Schedule, target: Target, reference: Reference | None, hook: MemorySpaceHook | None = None
) -> Kernel:
    """Builds a schedule, and raises if its results differ from the reference, if there is one."""
    func, names = scheduled_func(sch), set(sch.program.names)
    kernel = target.build(
        sch.program, func if hook is None else tag_memory_spaces(func, hook, names)
    )
    if reference is not None and (mismatch := find_mismatch(kernel, reference, target)):
        raise _blame_step(sch, target, reference, mismatch)
    return _accepted(kernel, "given", reference)


def _accepted(kernel: Kernel, origin: Origin, reference: Reference | None) -> Kernel:
    kernel.origin = origin
    if reference is not None and not kernel.is_checked:
        warn(
            f"{kernel.name} is not checked: on the inputs used, none of its results is a number "
            "that is known closely enough to compare. Pass inputs= on which some are."
        )
    return kernel


def measured_candidates(traces: Iterable[Trace]) -> Iterator[Candidate]:
    return (("tuned", trace) for trace in traces)


def fallback_candidates(
    program: Program, target: Target, db: FileName | None
) -> Iterator[Candidate]:
    """Yields what to try when no measured schedule works: predicted ones, then none at all."""
    if not program.sizes:
        yield from (("predicted", t) for t in predicted_traces(program, target, db, space_for))
    yield "unscheduled", Trace()


def first_correct(
    program: Program, target: Target, reference: Reference | None, candidates: Iterable[Candidate]
) -> tuple[Schedule, Kernel]:
    """Returns the schedule and kernel of the first candidate that is legal, builds and is correct.

    Each trace is replayed with every legality proof. Each that is dropped gets a warning, and so
    does a kernel with no schedule. If none works, the last error is raised.
    """
    failures: list[Error] = []
    for origin, trace in candidates:
        try:
            sch = Schedule.from_trace(program, trace)
            kernel = target.build(program, scheduled_func(sch))
        except LostDeviceError:
            raise
        except (ScheduleError, TargetError) as error:
            failures.append(error)
        else:
            mismatch = None if reference is None else find_mismatch(kernel, reference, target)
            if mismatch is None:
                if not trace:
                    warn(f"{program.name} is unscheduled, {_why_unscheduled(program, origin)}.")
                return sch, _accepted(kernel, origin if trace else "unscheduled", reference)
            wrong = TargetError(
                f"{program.name} gives a wrong result on {target.spec}: {mismatch}."
            )
            failures.append(wrong if trace else _unscheduled_error(program, mismatch))
        if origin != "unscheduled":
            warn(f"a {origin} schedule of {program.name} is dropped: {failures[-1]}")
    raise failures[-1]


def _why_unscheduled(program: Program, origin: Origin) -> str:
    if program.sizes:
        sizes = ", ".join(f"{name}=..." for name in program.sizes)
        return f"since its sizes are symbolic. For speed, compile program.specialize({sizes})"
    if origin == "unscheduled":
        return "since none of the schedules that were tried works"
    return f"since the best {origin} schedule leaves its loops as they are"


def _unscheduled_error(program: Program, mismatch: str) -> Error:
    """Returns the error for a program that misses its reference even with no schedule."""
    return TargetError(
        f"even with no schedule, {program.name} gives a wrong result: {mismatch}. "
        "If that is rounding, pass a wider tolerance=, or inputs= on which it is well conditioned."
    )


def _mismatch_if_it_builds(
    program: Program, func: Func, target: Target, reference: Reference
) -> str | None:
    """Like ``find_mismatch``, but a function that cannot be built counts as matching.

    The first few steps of a valid schedule may exceed a device's limits.
    """
    try:
        kernel = target.build(program, func)
    except TargetError:
        return None
    return find_mismatch(kernel, reference, target)


def _blame_step(sch: Schedule, target: Target, reference: Reference, mismatch: str) -> Error:
    """Returns an error that names the first step of a schedule that changes the results."""
    replayed = Schedule(sch.program)
    func = scheduled_func(replayed)
    if unscheduled := _mismatch_if_it_builds(sch.program, func, target, reference):
        return _unscheduled_error(sch.program, unscheduled)
    for number, step in enumerate(sch.trace.replay(replayed), 1):
        if not scheduled_func(replayed).same_as(func):
            func = scheduled_func(replayed)
            if changed := _mismatch_if_it_builds(sch.program, func, target, reference):
                return ScheduleError(
                    f"step {number}, `{step}`, is the first to change the result: {changed}."
                )
    return ScheduleError(f"the schedule changes the result: {mismatch}.")
