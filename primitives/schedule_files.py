"""Schedule files: Python that defines ``schedule(sch)``."""

import os
from collections.abc import Callable
from typing import Any

from tilewright.programs.errors import ProgramError, ScheduleError
from tilewright.programs.frontends.user_scripts import blamed_on, read_script, run_script
from tilewright.programs.program import Program

from .schedule import Schedule


def load_schedule(path: str | os.PathLike[str]) -> Callable[[Any], Any]:
    """The function in a schedule file. Errors in it name the file and the line."""
    if not isinstance(path, str | os.PathLike):
        raise ScheduleError(f"a space is a function or a file name, not {type(path).__name__}.")
    try:
        function = run_script(read_script(path), str(path), ScheduleError).get("schedule")
    except ProgramError as error:
        raise ScheduleError(str(error)) from None
    if not callable(function):
        raise ScheduleError(f"{path} must define a function schedule(sch).")

    def schedule(sch: Any) -> Any:
        with blamed_on(str(path), ScheduleError):
            return function(sch)

    return schedule


def scheduled_by(path: str | os.PathLike[str], program: Program) -> Schedule:
    sch = Schedule(program, seed=0)
    returned = load_schedule(path)(sch)
    return returned if isinstance(returned, Schedule) else sch
