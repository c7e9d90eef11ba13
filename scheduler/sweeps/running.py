"""``tw.sweep``: measuring each point in a worker process, whose crash does not end the sweep."""

import json
import os
import platform
import time
from contextlib import closing, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from tilewright.programs.errors import Error, warn
from tilewright.programs.files import FileName, JsonObject, write_atomically
from tilewright.targets.mpi.runtime.transport import is_launched

from ..measuring.outcome import Outcome
from ..measuring.processes import SECONDS_TO_START, OutOfTimeError, WorkerProcess
from ..records.database import Database
from ..reports.tables import printable
from .point_worker import PointMeasurer
from .points import TUNED, Point, Sweep, read_sweep
from .progress import SweepProgress
from .results import Results, completed, name_of, summary_of
from .t4 import t4_of

_OVERHEAD_SECONDS, _SECONDS_PER_TRIAL = 2, 0.3
"""Rough costs, for showing progress. That corrects the time left by the time that has passed."""
_SHORTEST_BUDGET = 1
"""A resumed point with fewer seconds left than this takes its best trial so far."""


def _versions(points: list[Point]) -> dict[str, str]:
    names = ["tilewright", "apache-tvm", "numpy"]
    names += ["torch"] * any("torch" in point.baselines for point in points)
    return {"python": platform.python_version(), **{name: version(name) for name in names}}


def _expected_seconds(point: Point) -> float:
    limits = [point.seconds, point.trials and point.trials * _SECONDS_PER_TRIAL]
    return _OVERHEAD_SECONDS + min(filter(None, limits), default=0)


def _environment(threads: int) -> dict[str, str]:
    """Returns the worker's environment, which limits the baseline libraries to some threads."""
    # These two settings could make OpenBLAS use slower code than the CPU can run.
    kept = {k: os.environ[k] for k in os.environ.keys() - {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"}}
    return kept | {f"{name}_NUM_THREADS": str(threads) for name in ("OPENBLAS", "OMP", "MKL")}


class _PointRunner:
    """Sends points to the worker process, stores their results and shows the progress."""

    def __init__(self, plan: Sweep, database: Database, progress: SweepProgress) -> None:
        self._name, self._database, self._progress = plan.name, database, progress
        self._process: WorkerProcess | None = None
        self._threads = 0

    def close(self) -> None:
        if self._process:
            self._process.stop()

    def _start(self, point: Point, key: str) -> tuple[Point, int]:
        """Marks a point as started, and returns it with the budget that it has left.

        If a killed sweep had already started it, that sweep's trials and seconds are deducted. The
        number of those trials is returned too.
        """
        row = {"sweep": self._name, "key": key, "started": time.time()}
        self._database.change(
            "DELETE FROM points WHERE sweep = ? AND key = ? AND result NOT NULL", self._name, key
        )
        if self._database.insert("points", row) or point.schedule != TUNED:
            return point, 0
        query = (
            "SELECT count(*), total(spent) FROM trials WHERE program = ? AND machine = ? AND "
            "created >= (SELECT started FROM points WHERE sweep = ? AND key = ?)"
        )
        ((count, spent),) = self._database.rows(
            query, point.program.key, point.machine, self._name, key
        )
        trials = point.trials and max(point.trials - count, 0)
        seconds = point.seconds and max(point.seconds - spent, 0)
        is_spent = count and seconds is not None and seconds < _SHORTEST_BUDGET
        return replace(point, trials=trials, seconds=0 if is_spent else seconds), count

    def _ask_worker(self, point: Point) -> JsonObject | Outcome:
        """Measures a point in the worker, starting one if needed. A crash or hang is an Outcome."""
        if not self._process or self._process.is_stopped or self._threads != point.threads:
            self.close()
            self._process, self._threads = WorkerProcess(_environment(point.threads)), point.threads
            self._process.ask(PointMeasurer, [self._database.path.absolute()], SECONDS_TO_START)
            if failure := self._process.answer(self._process.due):
                raise Error(f"the sweep's process could not start: {failure.message}")
        self._process.ask(PointMeasurer.measure, [point], (point.seconds or 0) + point.timeout)
        while True:
            with suppress(OutOfTimeError):
                return self._process.answer(time.monotonic() + 1)
            self._progress.add_second()

    def measure(self, point: Point, key: str) -> JsonObject:
        """Measures a point, stores its result row under its key, and returns the row."""
        start = time.monotonic()
        self._progress.start_point(_expected_seconds(point))
        remaining, earlier_trials = self._start(point, key)
        if isinstance(answer := self._ask_worker(remaining), Outcome):
            answer = {"status": answer.status, "message": answer.message}
        row = {name: getattr(point, name) for name in ("options", "target", "machine", "schedule")}
        row |= {"program": point.label, "key": point.program.key, "requested": point.schedule}
        row = completed(row | answer)
        row |= {"trials": row["trials"] + earlier_trials, "seconds": time.monotonic() - start}
        statement = "UPDATE points SET result = ? WHERE sweep = ? AND key = ?"
        self._database.change(statement, json.dumps(row), self._name, key)
        self._progress.finish_point(summary_of(row))
        if row["warning"]:
            warn(f"{name_of(row)}: {printable(row['warning'])}")
        return row


def _is_finished(row: JsonObject) -> bool:
    """Returns whether a stored result stands. One whose budget allowed no trial does not."""
    return bool(row["status"] == "ok" and (row["trials"] or row["schedule"] == row["requested"]))


def _write_results(results: Results, database: Database, folder: Path) -> None:
    """Writes ``results.json``, ``results.csv`` and a T4 file for each tuned point."""
    files = {}
    for number, row in enumerate(results.rows, 1):
        row["t4"] = f"t4/{number}.json" if row["requested"] == TUNED else None
        if row["t4"]:
            files[folder / row["t4"]] = t4_of(database, row)
    files |= {folder / "results.json": results.to_json(), folder / "results.csv": results.to_csv()}
    write_atomically({path: text.encode() for path, text in files.items()})


def results_folder(path: FileName) -> Path:
    """Returns the default folder for the results of a sweep file."""
    return Path(path).with_name(f"{Path(path).stem}-results")


def sweep(
    path: FileName,
    *,
    db: FileName | None = None,
    folder: FileName | None = None,
    fresh: bool = False,
    progress: bool = True,
) -> Results:
    """Tunes and times every point of a sweep file beside its baselines, and writes the results.

    A point that fails, crashes or hangs is recorded as such, and the sweep continues. Running a
    killed sweep again resumes it.

    Args:
        path: The sweep's TOML file.
        db: The tuning database. By default it is the one that the file names, or else the one in
            your cache folder.
        folder: Where to write ``results.json``, ``results.csv`` and the T4 files. For
            ``NAME.toml``, the default is ``NAME-results`` beside it.
        fresh: Whether to measure every point again. Otherwise, points that succeeded in an earlier
            run are taken from the database.
        progress: Whether to show the time left and each finished point on standard error.

    Returns:
        The results, with one of ``rows`` for each point. They print as a table.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a sweep is a file name, not {type(path).__name__}.")
    if is_launched():
        raise Error("a sweep starts its own ranks. Run it without mpiexec.")
    plan = read_sweep(Path(path))
    place, versions = Path(folder or results_folder(path)), _versions(plan.points)
    points = {point.key(versions): point for point in plan.points}
    # Find out now whether the results can be written, and not after hours of tuning.
    write_atomically({place / ".writable": b""})
    (place / ".writable").unlink()
    with Database(plan.db if db is None else db, writes=True) as database:
        if fresh:
            database.change("DELETE FROM points WHERE sweep = ?", plan.name)
        finished = database.select("points", "WHERE sweep = ? AND result NOT NULL", plan.name)
        known = {point["key"]: completed(point["result"]) for point in finished}
        rows = {key: known[key] for key in points if key in known and _is_finished(known[key])}
        todo = [key for key in points if key not in rows]
        total = sum(_expected_seconds(points[key]) for key in todo)
        with (
            closing(SweepProgress(plan.name, len(rows), len(points), total, progress)) as shown,
            closing(_PointRunner(plan, database, shown)) as runner,
        ):
            for key in todo:
                rows[key] = runner.measure(points[key], key)
        results = Results(plan.name, versions, [rows[key] for key in points])
        _write_results(results, database, place)
    return results
