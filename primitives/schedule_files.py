"""Loading schedule files, which are Python scripts that define ``schedule(sch)``."""

import os
from collections.abc import Callable

from tilewright.programs.errors import ProgramError, ScheduleError
from tilewright.programs.files import FileName
from tilewright.programs.frontends.user_scripts import locate_errors_in, read_script, run_script
from tilewright.programs.program import Program

from .core.trace import Trace
from .schedule import Schedule
from .trace_parsing import trace_from_python

_UNIT_LOOP_ADVICE = (
    "If loops of one iteration are missing, call restore_unit_loops(block, count) for get_loops."
)


def _as_trace(text: str) -> Trace | None:
    """Returns the steps of a file that has nothing else, or None if it needs Python to run."""
    try:
        return trace_from_python(text)
    except ScheduleError:
        return None


def load_schedule(path: FileName) -> Callable[[Schedule], object]:
    """Returns the function that a schedule file defines. Its errors name the file and the line.

    A file that only lists steps is replayed as a trace, and so also fits shapes with a size of 1.
    """
    if not isinstance(path, str | os.PathLike):
        raise ScheduleError(f"a space is a function or a file name, not {type(path).__name__}.")
    try:
        function = run_script(text := read_script(path), str(path), ScheduleError).get("schedule")
    except ProgramError as error:
        raise ScheduleError(str(error)) from None
    if not callable(function):
        raise ScheduleError(f"{path} must define a function schedule(sch).")

    trace = _as_trace(text)

    def schedule(sch: Schedule) -> object:
        if trace is not None:
            try:
                trace.apply_to_schedule(sch)
            except ScheduleError as error:
                raise ScheduleError(f"{path}, {error}") from None
            return None
        with locate_errors_in(str(path), ScheduleError):
            try:
                return function(sch)
            except ValueError as error:
                if str(error).startswith("not enough values to unpack"):
                    error.args = (f"{error}. {_UNIT_LOOP_ADVICE}",)
                raise

    return schedule


def schedule_from_file(path: FileName, program: Program) -> Schedule:
    """Returns the schedule that a file makes of a program. Any samples are drawn with seed 0."""
    sch = Schedule(program, seed=0)
    returned = load_schedule(path)(sch)
    return returned if isinstance(returned, Schedule) else sch
