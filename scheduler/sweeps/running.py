"""``tw.sweep``: measuring each point in a worker process, whose crash does not end the sweep."""

import json
import os
import platform
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from tilewright.programs.errors import Error
from tilewright.programs.files import FileName, JsonObject, write_atomically
from tilewright.targets.mpi.runtime.transport import is_launched

from ..measuring.outcome import Outcome
from ..measuring.processes import SECONDS_TO_START, OutOfTimeError, WorkerProcess
from ..records.database import Database
from ..reports.tables import printable
from .point_worker import PointMeasurer
from .points import TUNED, Point, Sweep, read_sweep
from .results import EMPTY_ROW, Results, summary_of
from .t4 import t4_of

_OVERHEAD_SECONDS, _SECONDS_PER_TRIAL = 2, 0.3
"""Rough costs, for the progress bar. It corrects the time left by the time that has passed."""
_SHORTEST_BUDGET = 1
"""A resumed point with fewer seconds left than this takes its best trial so far."""
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left{postfix}"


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
    """Sends points to the worker process, stores their results and advances the progress bar."""

    def __init__(self, plan: Sweep, database: Database, bar: "tqdm[NoReturn]") -> None:
        self._name, self._database, self._bar = plan.name, database, bar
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
        end = self._bar.n + _expected_seconds(point)
        while True:
            with suppress(OutOfTimeError):
                return self._process.answer(time.monotonic() + 1)
            self._bar.update(min(1, max(0, end - 1 - self._bar.n)))

    def measure(self, point: Point, key: str) -> JsonObject:
        """Measures a point, stores its result row under its key, and returns the row."""
        start, end = time.monotonic(), self._bar.n + _expected_seconds(point)
        remaining, earlier_trials = self._start(point, key)
        if isinstance(answer := self._ask_worker(remaining), Outcome):
            answer = {"status": answer.status, "message": answer.message}
        row: JsonObject = EMPTY_ROW | answer | {"program": point.label, "key": point.program.key}
        row |= {name: getattr(point, name) for name in ("options", "target", "machine", "schedule")}
        row |= {"trials": row["trials"] + earlier_trials, "seconds": time.monotonic() - start}
        statement = "UPDATE points SET result = ? WHERE sweep = ? AND key = ?"
        self._database.change(statement, json.dumps(row), self._name, key)
        self._bar.update(max(0, min(end, self._bar.total or 0) - self._bar.n))
        return row


def _write_results(results: Results, database: Database, folder: Path) -> None:
    """Writes ``results.json``, ``results.csv`` and a T4 file for each tuned point."""
    files = {}
    for number, row in enumerate(results.rows, 1):
        row["t4"] = f"t4/{number}.json" if row["schedule"] == TUNED else None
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
        progress: Whether to show a progress bar and each finished point on standard error.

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
        known = {point["key"]: EMPTY_ROW | point["result"] for point in finished}
        rows = {key: known[key] for key in points if known.get(key, {}).get("status") == "ok"}
        todo = [key for key in points if key not in rows]
        if rows and progress:
            done = f"{len(rows)} of {len(points)} points are on record"
            print(f"{done}. --fresh measures them again.", file=sys.stderr)
        total = sum(_expected_seconds(points[key]) for key in todo)
        with (
            tqdm(
                total=total,
                desc=printable(plan.name),
                bar_format=_BAR_FORMAT,
                smoothing=0,
                disable=not (progress and todo),
            ) as bar,
            closing(_PointRunner(plan, database, bar)) as runner,
        ):
            for key in todo:
                bar.set_postfix_str(f"point {len(rows) + 1} of {len(points)}")
                rows[key] = runner.measure(points[key], key)
                if progress:
                    bar.write(summary_of(rows[key]), file=sys.stderr)
        results = Results(plan.name, versions, [rows[key] for key in points])
        _write_results(results, database, place)
    return results
