"""The tuning database: one SQLite file. Opening it never runs code."""

import hashlib
import json
import math
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from ..primitives.trace import Trace
from ..programs.errors import Error
from ..programs.program import Program
from .outcome import Outcome

FORMAT_VERSION = 1
_APPLICATION_ID = 0x54574442
_SECONDS_TO_WAIT_FOR_LOCK = 30
_SCHEMA = """
CREATE TABLE programs (
    key TEXT PRIMARY KEY, name TEXT NOT NULL, names TEXT NOT NULL, script TEXT NOT NULL,
    operations REAL NOT NULL, family TEXT NOT NULL, extents TEXT NOT NULL
);
CREATE INDEX programs_by_family ON programs (family);
CREATE TABLE trials (
    id INTEGER PRIMARY KEY, program TEXT NOT NULL REFERENCES programs, machine TEXT NOT NULL,
    digest TEXT NOT NULL, trace TEXT NOT NULL, space TEXT, decisions TEXT NOT NULL,
    status TEXT NOT NULL, latency REAL, message TEXT NOT NULL, compiler TEXT NOT NULL,
    created REAL NOT NULL, UNIQUE (program, machine, digest)
);
CREATE INDEX trials_by_speed ON trials (program, machine, latency);
CREATE TABLE winners (
    program TEXT NOT NULL, machine TEXT NOT NULL, trial INTEGER NOT NULL REFERENCES trials,
    latency REAL NOT NULL, newest_trial INTEGER NOT NULL, PRIMARY KEY (program, machine)
)
"""
_COLUMNS = "trials.id, trace, decisions, status, trials.latency, message"


def default_path() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache) / "tilewright" / "tuning.db"


@dataclass(frozen=True)
class Trial:
    id: int
    trace_json: str
    decisions: dict[str, Any]
    outcome: Outcome


class Records:
    """The trials of one program on one machine, in a database that holds any number of both."""

    def __init__(
        self, path: str | os.PathLike[str] | None, program: Program, machine: str, *, writes: bool
    ) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise Error(f"db= takes a file name, not {type(path).__name__}.")
        self.path = default_path() if path is None else Path(path).expanduser()
        self._where, self._program = (program.key, machine), program
        self._names = self._recorded_names = program.names
        self._compiler = f"tilewright {version('tilewright')}, tvm {version('apache-tvm')}"
        with self._explained():
            if writes:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            is_there = writes or self.path.exists()
            file = self.path if is_there else ":memory:"
            self._db = sqlite3.connect(file, _SECONDS_TO_WAIT_FOR_LOCK, isolation_level=None)
            try:
                self._prepare(program, writes)
            except BaseException:
                self._db.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._db.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            cause = getattr(error, "strerror", None) or error
            raise Error(f"the database {self.path} cannot be used: {cause}.") from None

    def _has_schema(self) -> bool:
        application, found, tables = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION_ID:
            raise Error(f"{self.path} is an SQLite file, but no Tilewright database.")
        if found > FORMAT_VERSION:
            raise Error(
                f"the database {self.path} has format {found}, and this Tilewright reads "
                f"formats up to {FORMAT_VERSION}. Upgrade Tilewright."
            )
        return bool(tables)

    def _prepare(self, program: Program, writes: bool) -> None:
        if not self._has_schema():
            if not writes:
                self._db.close()
                self._db = sqlite3.connect(":memory:", isolation_level=None)
            self._db.execute("BEGIN IMMEDIATE")
            if not self._has_schema():
                for statement in _SCHEMA.split(";"):
                    self._db.execute(statement)
                self._db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            self._db.execute("COMMIT")
        if writes:
            row = (
                program.key,
                program.name,
                json.dumps(program.names),
                program.script(),
                float(program.operations),
                program.family,
                json.dumps(program.extents),
            )
            self._db.execute("INSERT OR IGNORE INTO programs VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        for (names,) in self._db.execute("SELECT names FROM programs WHERE key = ?", [program.key]):
            self._recorded_names = json.loads(names)

    def _translated(self, trace: Trace, source: list[str], target: list[str]) -> Trace:
        # Blocks come first in the lists, and win where a block and a buffer share a name.
        pairs = reversed(list(zip(source, target, strict=True)))
        return trace if source == target else trace.renamed(dict(pairs))

    def trace_of(self, trial: Trial) -> Trace:
        return self._translated(
            Trace.from_json(trial.trace_json), self._recorded_names, self._names
        )

    def _stored(self, trace: Trace) -> tuple[str, str]:
        text = self._translated(trace, self._names, self._recorded_names).to_json()
        return hashlib.sha256(text.encode()).hexdigest(), text

    def _select(self, rest: str, *values: Any, where: tuple[str, str] | None = None) -> list[Trial]:
        query = f"SELECT {_COLUMNS} FROM trials WHERE program = ? AND machine = ? {rest}"
        with self._explained():
            rows = self._db.execute(query, [*(where or self._where), *values]).fetchall()
        return [
            Trial(n, trace, json.loads(decided), Outcome(*outcome))
            for n, trace, decided, *outcome in rows
        ]

    def find(self, trace: Trace) -> Trial | None:
        return next(iter(self._select("AND digest = ?", self._stored(trace)[0])), None)

    def of_space(self, space: str) -> list[Trial]:
        return self._select("AND space = ? ORDER BY id", space)

    def nearest(self, space: str, count: int) -> list[tuple[float, Trial]]:
        """The winners of the closest other shapes, each with its distance in doublings."""
        own, found = self._program.extents, []
        with self._explained():
            rows = self._db.execute(
                "SELECT key, extents, trial FROM programs JOIN winners ON program = key "
                "WHERE family = ? AND key != ? AND machine = ?",
                [self._program.family, *self._where],
            ).fetchall()
        for key, extents, trial in rows:
            pairs = zip(own, json.loads(extents), strict=False)
            found.append((sum(abs(math.log2(a / b)) for a, b in pairs), key, trial))
        return [
            (distance, trial)
            for distance, key, n in sorted(found)[:count]
            for trial in self._select(
                "AND id = ? AND space = ?", n, space, where=(key, self._where[1])
            )
        ]

    def add(
        self, trace: Trace, space: str | None, decisions: Mapping[str, Any], outcome: Outcome
    ) -> Trial:
        """Store a trial at once. If another process stored the same trace first, that one stays."""
        where = self._where[0], outcome.machine or self._where[1]
        row = (
            *where,
            *self._stored(trace),
            *(space, json.dumps(decisions), outcome.status, outcome.latency, outcome.message),
            *(self._compiler, time.time()),
        )
        with self._explained():
            self._db.execute(f"INSERT OR IGNORE INTO trials VALUES (NULL{', ?' * len(row)})", row)
        return self._select("AND digest = ?", row[2], where=where)[0]

    def revise(self, trial: Trial, outcome: Outcome) -> None:
        with self._explained():
            self._db.execute(
                "UPDATE trials SET status = ?, latency = ?, message = ? WHERE id = ?",
                [outcome.status, outcome.latency, outcome.message, trial.id],
            )

    def crown(self, trial: Trial, latency: float) -> None:
        """Note the winner of a run. Only later trials can now displace it,
        with a latency below the one given.
        """
        with self._explained():
            self._db.execute(
                "INSERT OR REPLACE INTO winners VALUES (?, ?, ?, ?, (SELECT max(id) FROM trials))",
                [*self._where, trial.id, latency],
            )

    def best(self, count: int) -> list[Trial]:
        """The fastest trials. The last winner comes before those that it has already beaten."""
        fastest = self._select("AND latency IS NOT NULL ORDER BY latency LIMIT ?", count)
        with self._explained():
            query = (
                "SELECT trial, latency, newest_trial FROM winners WHERE program = ? AND machine = ?"
            )
            crowned = self._db.execute(query, self._where).fetchone()
        if crowned is None:
            return fastest
        winner, latency, newest = crowned
        ahead = self._select(
            "AND latency < ? AND id > ? ORDER BY latency LIMIT ?", latency, newest, count
        )
        ordered = {
            trial.id: trial for trial in (*ahead, *self._select("AND id = ?", winner), *fastest)
        }
        return list(ordered.values())[:count]
