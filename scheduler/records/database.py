"""The tuning database: one SQLite file. Opening it runs no code, and does not import TVM."""

import json
import math
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from tilewright.programs.errors import Error
from tilewright.programs.files import cause_of, too_new

FORMAT_VERSION = 1
_APPLICATION_ID = 0x54574442
_SECONDS_TO_WAIT_FOR_LOCK = 60
_SCHEMA = """
CREATE TABLE programs (
    key TEXT PRIMARY KEY, name TEXT NOT NULL, signature TEXT NOT NULL, names TEXT NOT NULL,
    script TEXT NOT NULL, operations REAL NOT NULL, bytes INTEGER NOT NULL, dtype TEXT NOT NULL,
    family TEXT NOT NULL, extents TEXT NOT NULL, ir TEXT NOT NULL
);
CREATE INDEX programs_by_family ON programs (family);
CREATE TABLE trials (
    id INTEGER PRIMARY KEY AUTOINCREMENT, program TEXT NOT NULL REFERENCES programs,
    machine TEXT NOT NULL, status TEXT NOT NULL, latency REAL, estimate REAL, spent REAL NOT NULL,
    created REAL NOT NULL, space TEXT, compiler TEXT NOT NULL, message TEXT NOT NULL,
    digest TEXT NOT NULL, decisions TEXT NOT NULL, trace TEXT NOT NULL,
    UNIQUE (program, machine, digest)
);
CREATE INDEX trials_by_speed ON trials (program, machine, latency);
CREATE TABLE winners (
    program TEXT NOT NULL, machine TEXT NOT NULL, trial INTEGER NOT NULL REFERENCES trials,
    latency REAL NOT NULL, newest_trial INTEGER NOT NULL, PRIMARY KEY (program, machine)
);
CREATE TABLE rooflines (machine TEXT PRIMARY KEY, roofline TEXT NOT NULL);
CREATE TABLE points (
    sweep TEXT NOT NULL, key TEXT NOT NULL, started REAL NOT NULL, result TEXT,
    PRIMARY KEY (sweep, key)
)
"""


def default_path() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache) / "tilewright" / "tuning.db"


class Database:
    """The file. With no ``writes`` and no file, it is empty."""

    def __init__(self, path: str | os.PathLike[str] | None, *, writes: bool) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise Error(f"db= takes a file name, not {type(path).__name__}.")
        self.path = default_path() if path is None else Path(path).expanduser()
        with self._explained():
            if writes:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            is_there = writes or self.path.exists()
            file = self.path if is_there else ":memory:"
            self._db = sqlite3.connect(file, _SECONDS_TO_WAIT_FOR_LOCK, isolation_level=None)
            try:
                self._prepare(writes)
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
            raise Error(f"the database {self.path} cannot be used: {cause_of(error)}.") from None
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise Error(f"the database {self.path} is damaged: {error}.") from None

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[None]:
        """One state of the file for a reader; all of the changes or none for a writer."""
        with self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield

    def rows(self, query: str, *values: Any) -> Iterator[sqlite3.Row]:
        with self._explained():
            cursor = self._db.cursor()
            cursor.row_factory = sqlite3.Row
            yield from cursor.execute(query, values)

    def change(self, statement: str, *values: Any) -> int:
        """Gives the number of rows that changed."""
        with self._explained():
            return self._db.execute(statement, values).rowcount

    def insert(self, table: str, row: Mapping[str, Any], *, replaces: bool = False) -> int:
        """Table and column names are the schema's, never a user's."""
        verb, marks = "REPLACE" if replaces else "IGNORE", ", ".join("?" * len(row))
        statement = f"INSERT OR {verb} INTO {table} ({', '.join(row)}) VALUES ({marks})"
        return self.change(statement, *row.values())

    def parsed(self, text: str) -> Any:
        """A column that holds JSON."""
        with self._explained():
            return json.loads(text)

    def best_trials(self, program: str, machine: str, count: int) -> list[sqlite3.Row]:
        """The fastest trials. The last winner comes before those that it has already beaten."""
        own = "WHERE program = ? AND machine = ?"
        quickest = f"SELECT * FROM trials {own} AND latency < ? AND id > ? ORDER BY latency LIMIT ?"
        found: list[sqlite3.Row] = []
        for winner in list(self.rows(f"SELECT * FROM winners {own}", program, machine)):
            found += self.rows(
                quickest, program, machine, winner["latency"], winner["newest_trial"], count
            )
            found += self.rows("SELECT * FROM trials WHERE id = ?", winner["trial"])
        found += self.rows(quickest, program, machine, math.inf, 0, count)
        return list({row["id"]: row for row in found}.values())[:count]

    def _has_schema(self) -> bool:
        application, found, tables = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION_ID:
            raise Error(f"{self.path} is an SQLite file, but no Tilewright database.")
        if found > FORMAT_VERSION:
            raise Error(too_new(f"the database {self.path}", found, FORMAT_VERSION))
        return bool(tables)

    def _prepare(self, writes: bool) -> None:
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


def existing(path: str | os.PathLike[str] | None, *, writes: bool) -> Database:
    """For the commands that look at a database, where a mistyped name must not make a new one."""
    if not (file := default_path() if path is None else Path(path).expanduser()).exists():
        raise Error(f"there is no database {file}.")
    return Database(file, writes=writes)
