"""``tw.sweep``: each point in turn, in a process that may die without ending the sweep."""

import json
import os
import platform
import sys
import time
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tilewright.programs.errors import Error
from tilewright.programs.files import FileName, write_whole
from tilewright.targets.mpi.runtime.transport import is_launched

from ..measuring.outcome import Outcome
from ..measuring.processes import SECONDS_TO_START, OutOfTimeError, Process
from ..records.database import Database
from ..reports.tables import printable
from .point_worker import Surveyor
from .points import TUNED, Point, Sweep, read_sweep
from .results import EMPTY_ROW, Results, summary_of
from .t4 import t4_of

_SECONDS_BESIDE_TUNING, _SECONDS_FOR_A_TRIAL = 2, 0.3
"""First guesses for the time left. The bar corrects them by what has passed."""
_SHORTEST_BUDGET = 1
_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left{postfix}"


def _versions(points: list[Point]) -> dict[str, str]:
    names = ["tilewright", "apache-tvm", "numpy"]
    names += ["torch"] * any("torch" in point.baselines for point in points)
    return {"python": platform.python_version(), **{name: version(name) for name in names}}


def _expected_seconds(point: Point) -> float:
    limits = [point.seconds, point.trials and point.trials * _SECONDS_FOR_A_TRIAL]
    return _SECONDS_BESIDE_TUNING + min(filter(None, limits), default=0)


def _environment(threads: int) -> dict[str, str]:
    # These two make OpenBLAS use slower code than the CPU can run.
    kept = {
        k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    return kept | {f"{name}_NUM_THREADS": str(threads) for name in ("OPENBLAS", "OMP", "MKL")}


class _Runner:
    def __init__(self, plan: Sweep, database: Database, bar: Any) -> None:
        self._name, self._database, self._bar = plan.name, database, bar
        self._process: Process | None = None
        self._threads = 0

    def close(self) -> None:
        if self._process:
            self._process.stop()

    def _what_is_left(self, point: Point, key: str) -> tuple[Point, int]:
        """The point less the budget that a killed run spent on it, and that run's trials."""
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

    def _answer(self, point: Point) -> Any:
        if not self._process or self._process.is_stopped or self._threads != point.threads:
            self.close()
            self._process, self._threads = Process(_environment(point.threads)), point.threads
            self._process.ask((Surveyor, [self._database.path.absolute()]), SECONDS_TO_START)
            if failure := self._process.answer(self._process.due):
                raise Error(f"the sweep's process could not start: {failure.message}")
        self._process.ask(("measure", [point]), (point.seconds or 0) + point.timeout)
        end = self._bar.n + _expected_seconds(point)
        while True:
            with suppress(OutOfTimeError):
                return self._process.answer(time.monotonic() + 1)
            self._bar.update(min(1, max(0, end - 1 - self._bar.n)))

    def measured(self, point: Point, key: str) -> dict[str, Any]:
        start, end = time.monotonic(), self._bar.n + _expected_seconds(point)
        rest, earlier = self._what_is_left(point, key)
        if isinstance(answer := self._answer(rest), Outcome):
            answer = {"status": answer.status, "message": answer.message}
        facts = {
            name: getattr(point, name) for name in ("options", "target", "machine", "schedule")
        }
        row = EMPTY_ROW | facts | answer | {"program": point.label, "key": point.program.key}
        row |= {"trials": row["trials"] + earlier, "seconds": time.monotonic() - start}
        self._database.change(
            "UPDATE points SET result = ? WHERE sweep = ? AND key = ?",
            json.dumps(row),
            self._name,
            key,
        )
        self._bar.update(max(0, min(end, self._bar.total) - self._bar.n))
        return row


def _write(results: Results, database: Database, folder: Path) -> None:
    files = {}
    for number, row in enumerate(results.rows, 1):
        row["t4"] = f"t4/{number}.json" if row["schedule"] == TUNED else None
        if row["t4"]:
            files[folder / row["t4"]] = t4_of(database, row)
    files |= {folder / "results.json": results.to_json(), folder / "results.csv": results.to_csv()}
    write_whole({path: text.encode() for path, text in files.items()})


def results_folder(path: FileName) -> Path:
    return Path(path).with_name(f"{Path(path).stem}-results")


def sweep(
    path: FileName,
    *,
    db: FileName | None = None,
    folder: FileName | None = None,
    fresh: bool = False,
    progress: bool = True,
) -> Results:
    """Run the sweep in a TOML file, and write its results to ``folder``, by default beside it.

    Points that succeeded in an earlier run are taken from the database, unless ``fresh`` is set.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a sweep is a file name, not {type(path).__name__}.")
    if is_launched():
        raise Error("a sweep starts its own ranks. Run it without mpiexec.")
    plan = read_sweep(Path(path))
    place, versions = Path(folder or results_folder(path)), _versions(plan.points)
    points = {point.key(versions): point for point in plan.points}
    # Better now than after a night's work.
    write_whole({place / ".writable": b""})
    (place / ".writable").unlink()
    with Database(plan.db if db is None else db, writes=True) as database:
        if fresh:
            database.change("DELETE FROM points WHERE sweep = ?", plan.name)
        query = "SELECT key, result FROM points WHERE sweep = ? AND result NOT NULL"
        known = {key: database.parsed(text) for key, text in database.rows(query, plan.name)}
        rows = {key: known[key] for key in points if known.get(key, {}).get("status") == "ok"}
        todo = [key for key in points if key not in rows]
        if rows and progress:
            done = f"{len(rows)} of {len(points)} points are on record"
            print(f"{done}. --fresh measures them again.", file=sys.stderr)
        total = sum(_expected_seconds(points[key]) for key in todo)
        shown = {"bar_format": _LAYOUT, "smoothing": 0, "disable": not (progress and todo)}
        with tqdm(total=total, desc=printable(plan.name), **shown) as bar:  # type: ignore[call-overload]
            runner = _Runner(plan, database, bar)
            try:
                for key in todo:
                    bar.set_postfix_str(f"point {len(rows) + 1} of {len(points)}")
                    rows[key] = runner.measured(points[key], key)
                    if progress:
                        bar.write(summary_of(rows[key]), file=sys.stderr)
            finally:
                runner.close()
        results = Results(plan.name, versions, [rows[key] for key in points])
        _write(results, database, place)
    return results
