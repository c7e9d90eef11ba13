"""Loading schedule files, which are Python scripts that define ``schedule(sch)``."""

import os
from collections.abc import Callable

from tilewright.programs.errors import ProgramError, ScheduleError
from tilewright.programs.files import FileName
from tilewright.programs.frontends.user_scripts import locate_errors_in, read_script, run_script
from tilewright.programs.program import Program

from .schedule import Schedule


def load_schedule(path: FileName) -> Callable[[Schedule], object]:
    """Returns the function that a schedule file defines. Its errors name the file and the line."""
    if not isinstance(path, str | os.PathLike):
        raise ScheduleError(f"a space is a function or a file name, not {type(path).__name__}.")
    try:
        function = run_script(read_script(path), str(path), ScheduleError).get("schedule")
    except ProgramError as error:
        raise ScheduleError(str(error)) from None
    if not callable(function):
        raise ScheduleError(f"{path} must define a function schedule(sch).")

    def schedule(sch: Schedule) -> object:
        with locate_errors_in(str(path), ScheduleError):
            return function(sch)

    return schedule


def schedule_from_file(path: FileName, program: Program) -> Schedule:
    """Returns the schedule that a file makes of a program. Any samples are drawn with seed 0."""
    sch = Schedule(program, seed=0)
    returned = load_schedule(path)(sch)
    return returned if isinstance(returned, Schedule) else sch
