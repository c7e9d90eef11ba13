"""Loading the programs that a database stores as TVM's JSON.

One wrong digit in that JSON can crash TVM's loader, so a worker process tries each program first.
The JSON is used because parsing a program's script would execute code.
"""

import math
from collections.abc import Iterable

import tvm

from tilewright.programs.errors import TargetError, last_line, warn
from tilewright.programs.files import JsonObject
from tilewright.programs.program import Program

from ..measuring.outcome import Outcome
from ..measuring.processes import SECONDS_TO_START, WorkerProcess
from .database import Database


def _load(row: JsonObject) -> Program:
    return Program(tvm.ir.load_json(row["ir"]), row["name"])


class _ProgramProbe:
    def fault_of(self, row: JsonObject) -> str:
        """Returns why a row does not load as the program of its key, or nothing if it does."""
        try:
            return "" if _load(row).key == row["key"] else "it does not match its key"
        except Exception as error:
            # TVM's loader raises errors of many classes for JSON that it does not expect.
            return last_line(error)


def _started_loader() -> WorkerProcess:
    worker = WorkerProcess()
    worker.ask(_ProgramProbe, [], SECONDS_TO_START)
    if failure := worker.answer(math.inf):
        raise TargetError(f"a worker process could not start: {failure.message}")
    return worker


def load_programs(database: Database, rows: Iterable[JsonObject]) -> dict[str, Program]:
    """Returns the programs in some rows by key, and warns of those that do not load."""
    programs, worker = {}, None
    try:
        for row in rows:
            if worker is None or worker.is_stopped:
                worker = _started_loader()
            worker.ask(_ProgramProbe.fault_of, [row], SECONDS_TO_START)
            if fault := worker.answer(math.inf):
                cause = fault.message if isinstance(fault, Outcome) else fault
                warn(
                    f"{row['name']} in the database {database.path} is left out. It is damaged, or "
                    f"from another release: {cause}"
                )
            else:
                programs[row["key"]] = _load(row)
    finally:
        if worker is not None:
            worker.stop()
    return programs
