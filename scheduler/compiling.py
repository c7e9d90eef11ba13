"""``tw.compile``: from a schedule or a program to a checked kernel."""

from tilewright.primitives.schedule import Schedule
from tilewright.programs.encodings import MemorySpaceHook, tag_memory_spaces
from tilewright.programs.errors import ProgramError, TargetError
from tilewright.programs.files import FileName
from tilewright.programs.frontends.loading import ProgramLike, load
from tilewright.programs.program import Program
from tilewright.programs.reference.inputs import named_inputs
from tilewright.programs.signature import Constants, Inputs
from tilewright.programs.size_ranges.values import (
    DEFAULT_VALUES,
    SizesOption,
    checked_sizes,
    describe_range,
)
from tilewright.targets import registry
from tilewright.targets.base import Target
from tilewright.targets.runtime.kernel import Kernel
from tilewright.targets.staging import with_values

from .building.checks import Check
from .building.given import build_given
from .building.whole_program import as_kernel, compile_program
from .records.trials import Records
from .spaces.target_rules import with_records


def compile(
    program: ProgramLike | Schedule,
    target: str | Target = "cpu",
    *,
    db: FileName | None = None,
    sizes: SizesOption | None = None,
    constants: Constants | None = None,
    inputs: Inputs | None = None,
    tolerance: float | None = None,
    check: bool = True,
    memory_space: MemorySpaceHook | None = None,
    algebra: bool = True,
) -> Kernel:
    """Compiles a schedule exactly as it is written, or a program with its best known schedule.

    Args:
        program: A ``Schedule``, a ``Program``, or anything that ``tw.load`` takes. A program gets
            the best schedule on record in ``db``, or else the one that is predicted to be best.
        target: What to compile for, as a ``Target`` or as text such as ``"cpu"``, ``"vulkan"`` or
            ``"mpi:2x2"``.
        db: The tuning database, by default the one in your cache folder. It is only read.
        sizes: For each symbolic size, the values to be fast at, such as ``{"n": range(1, 513)}``.
            One that repeats weighs more. The kernel is right at every size. Without this, it gets
            the range that was tuned last, or else predicted schedules for small and large sizes.
        constants: The values of inputs that never change, by name, beside those that the program
            carries. The kernel does not take them. It keeps a snapshot, and the work that depends
            on them alone, such as packing, is done now.
        inputs: The data to check with, by name or in order. The default is random data. Hard
            variants of it, with NaN, infinities and extremes, are tried too.
        tolerance: Lets a float result be off by ``tolerance * (1 + abs(value))``, instead of by the
            computed bound on its rounding error.
        check: Whether to run the kernel and compare its results with those of the unscheduled
            program.
        memory_space: A function of ``(shape, dtype, encoding)`` that returns a buffer's memory
            space, or None for the default.
        algebra: Whether the schedule may apply identities that go beyond reordering a reduction,
            such as a running softmax or Winograd's convolution. docs/semantics.md lists them.

    Returns:
        The kernel, which is called with the program's arguments, except the constants. Its
        ``origin`` says where its schedule came from. If a schedule was dropped on the way, or there
        is none, a ``RuntimeWarning`` gives the cause. Its code is cached for the script's next run.

    Raises:
        ScheduleError: The schedule changes the results. The message names the first step that does.
        TargetError: The target cannot build or run the kernel.
    """
    device = with_records(registry.target(target).with_algebra(algebra), db)
    constants, sch = {} if constants is None else constants, None
    if isinstance(program, Schedule):
        sch, subject = program, program.program.marked_with(constants)
        if subject.sizes != sch.program.sizes:
            sch = Schedule.from_trace(subject.marked(sch.program.constant_names), sch.trace)
    else:
        subject = load(program).with_constants(constants)
    bare = without_values(subject)

    def work() -> Kernel:
        tagged = with_memory_spaces(bare, memory_space) if sch is None else bare
        if sch is None or sizes is not None:
            tagged = with_sizes(tagged, sizes, device)
        checks = check and device.can_check
        data = named_inputs(subject, inputs) if checks else {}
        against = Check(tagged, data, tolerance, rank_memory=device.rank_memory) if checks else None
        if sch is not None:
            built = build_given(sch, tagged, device, against, memory_space)
            return as_kernel(tagged, device, built, against)
        with Records(db, tagged, device.machine, writes=False, algebra=algebra) as records:
            return compile_program(records, device, against)

    return with_values(device.run_on_lead(work, bare), subject.constants)


def without_values(program: Program) -> Program:
    """Returns a program that only names its constants, once it is known that they can be built in.

    The values then reach the check and the finished kernel alone.
    """
    names = program.constant_names
    if missing := sorted(names - program.constants.keys()):
        raise ProgramError(
            f"{program.name} has no value for its constant {missing[0]}, as after it was printed "
            "and parsed. Pass it in constants=."
        )
    return program.marked(names)


def with_sizes(program: Program, sizes: SizesOption | None, target: Target) -> Program:
    """Returns a program with the range of the ``sizes=`` option, and defaults for what it lacks."""
    names = [name for name in program.open_sizes if name not in program.constant_names]
    wanted = {} if sizes is None else checked_sizes(sizes, names)
    if not target.is_local:
        if wanted:
            raise TargetError(
                f"{target.kind} plans its transfers for fixed shapes, so it takes no sizes=. "
                "Use program.specialize(...)."
            )
        return program
    if len(names) < len(program.open_sizes) and not program.sizes:
        return program  # Its lengths are constants, and their values are not in the program.
    known = dict.fromkeys(program.open_sizes, DEFAULT_VALUES) | dict(program.size_range) | wanted
    ranged = program.with_size_range(known)
    if wanted and not ranged.points:
        raise ProgramError(
            f"sizes=: {program.name} would be too large, or index out of range, at every size in "
            f"{describe_range(wanted)}."
        )
    return ranged


def with_memory_spaces(program: Program, hook: MemorySpaceHook | None) -> Program:
    """Returns the program with each buffer in the memory space that the user's hook chooses."""
    if hook is None:
        return program
    return Program(tag_memory_spaces(program.func, hook, set(program.names)), program.name)
