"""The tuning database: one SQLite file. Opening it never runs code."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import tvm

from ..programs.errors import Error
from ..programs.program import Program

FORMAT_VERSION = 1
_APPLICATION_ID = 0x54574442
_SECONDS_TO_WAIT_FOR_LOCK = 30
_SCHEMA = """
CREATE TABLE programs (
    key TEXT PRIMARY KEY, name TEXT NOT NULL, names TEXT NOT NULL, script TEXT NOT NULL,
    operations REAL NOT NULL, family TEXT NOT NULL, extents TEXT NOT NULL, ir TEXT NOT NULL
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

    def timings(self, space: str) -> Iterator[tuple[Program, str, list[tuple[Any, float]]]]:
        """Each program on each machine, with the decisions and latency of its timed trials."""
        query = (
            "SELECT key, machine, name, ir, decisions, latency FROM trials JOIN programs "
            "ON program = key WHERE space = ? AND latency IS NOT NULL ORDER BY key, machine, id"
        )
        with self._explained():
            for (_, machine, name, text), rows in groupby(
                self._db.execute(query, [space]), lambda row: row[:4]
            ):
                try:
                    # Parsing its script instead would run it.
                    program = Program(tvm.ir.load_json(text), name)
                except (RuntimeError, ValueError, TypeError, KeyError):
                    continue  # Another release of TVM wrote it.
                yield program, machine, [(json.loads(row[4]), row[5]) for row in rows]
