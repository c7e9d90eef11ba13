"""The tuning database: one SQLite file. Opening it runs no code, and does not import TVM.

Its tables are:

    programs      each program or group that was tuned, under a key that depends on its structure
    trials        each measured candidate of a program on a machine, with its trace
    winners       the trial that won the latest run of a program on a machine
    explanations  where the time of that run's kernel goes, for the report
    rooflines     each machine's peak arithmetic and memory speed, for the report
    points        the start and the result of each point of a sweep
"""

import math
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Self

from tilewright.primitives.core.trace import Trace
from tilewright.programs.errors import Error, ScheduleError, warn
from tilewright.programs.files import FileName, JsonObject, cache_folder, cause_of, too_new_message

from .row_checks import COLUMNS, parse_row

FORMAT_VERSION = 2
_APPLICATION_ID = 0x54574442
_SECONDS_TO_WAIT_FOR_LOCK = 60
OF_PROGRAM = "WHERE program = ? AND machine = ?"
"""Selects the rows of one program on one machine, from the trials or the winners."""
OF_TRACE = f"{OF_PROGRAM} AND digest = ?"
RANGE = "sizes"
"""The space of a trial that stands for the variants that were chosen for a range of sizes."""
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
_ADDED_IN_VERSION_2 = """
TABLE explanations (
    program TEXT NOT NULL, machine TEXT NOT NULL, explanation TEXT NOT NULL,
    PRIMARY KEY (program, machine)
)
"""


def default_path() -> Path:
    return cache_folder() / "tuning.db"


class Database:
    """An open database. Failures of SQLite are raised as ``Error``, with the file's name.

    With ``writes``, a missing file is created. Without, it reads as an empty database.
    """

    def __init__(self, path: FileName | None, *, writes: bool) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise Error(f"db= takes a file name, not {type(path).__name__}.")
        self.path = default_path() if path is None else Path(path).expanduser()
        self._reported: set[str] = set()
        with self._translating_errors():
            if writes:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            file = self.path if writes or self.path.exists() else ":memory:"
            self._db = sqlite3.connect(file, _SECONDS_TO_WAIT_FOR_LOCK, isolation_level=None)
            try:
                self._prepare(writes)
            except BaseException:
                self._db.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turns the failures of SQLite and of the file system into ``Error``."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise Error(f"the database {self.path} cannot be used: {cause_of(error)}.") from None
        except UnicodeDecodeError as error:
            raise Error(f"the database {self.path} is damaged: {error}.") from None

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[None]:
        """A reader sees one consistent state of the file. A writer makes all changes or none.

        One inside another is only a part of that one.
        """
        if self._db.in_transaction:
            yield
            return
        with self._translating_errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield

    def rows(self, query: str, *values: object) -> Iterator[sqlite3.Row]:
        with self._translating_errors():
            cursor = self._db.cursor()
            cursor.row_factory = sqlite3.Row
            yield from cursor.execute(query, values)

    def report_damage(self, table: str, fault: str) -> None:
        """Warns that a row is left out, unless this connection has done so for the table."""
        if table not in self._reported:
            self._reported.add(table)
            warn(
                f"the database {self.path} is damaged: a row of {table} {fault}. Such rows are "
                "left out, as they are by `tilewright db merge` into a new file."
            )

    def select(
        self, table: str, rest: str = "", *values: object, only: str = ""
    ) -> Iterator[JsonObject]:
        """Yields the intact rows that match the ``rest`` of a query, with their JSON parsed.

        Damaged rows are left out, with a warning. ``only`` names the columns, by default all.
        Writers wait until the iteration ends.
        """
        columns = only.split() or list(COLUMNS[table])
        for stored in self.rows(f"SELECT {', '.join(columns)} FROM {table} {rest}", *values):
            if column := parse_row(table, row := dict(zip(columns, stored, strict=True))):
                self.report_damage(table, f"has a bad value in its column {column}")
            else:
                yield row

    def change(self, statement: str, *values: object) -> int:
        """Executes a statement that writes, and returns the number of rows that it changed."""
        with self._translating_errors():
            return self._db.execute(statement, values).rowcount

    def insert(self, table: str, row: Mapping[str, object], *, replaces: bool = False) -> int:
        """Adds a row, and returns 1, or 0 if its key is taken and ``replaces`` is not set.

        The table and column names go into the SQL as they are, so they must never come from a user.
        """
        verb, marks = "REPLACE" if replaces else "IGNORE", ", ".join("?" * len(row))
        statement = f"INSERT OR {verb} INTO {table} ({', '.join(row)}) VALUES ({marks})"
        return self.change(statement, *row.values())

    def add_trial(self, row: JsonObject) -> int:
        """Adds a trial, and returns 1, or 0 if the same trace is on record already.

        It replaces a damaged record. Its timing replaces a crash or a timeout, since a worker can
        be killed or stalled through no fault of the candidate.
        """
        if self.insert("trials", row):
            return 1
        where = row["program"], row["machine"], row["digest"]
        for known in list(self.select("trials", OF_TRACE, *where)):
            if row["status"] == "ok" and known["status"] in ("crash", "timeout"):
                self.insert("trials", {**row, "id": known["id"]}, replaces=True)
            return 0
        return self.insert("trials", row, replaces=True)

    def stored_trace(self, text: str) -> Trace:
        try:
            return Trace.from_json(text)
        except ScheduleError as error:
            raise Error(f"the database {self.path} cannot be used: {error}") from None

    def best_trials(
        self, program: str, machine: str, count: int, only: str = ""
    ) -> list[JsonObject]:
        """Returns up to ``count`` successful trials, best first. ``only`` adds to their clause.

        The latest run's winner was confirmed by repeated timings, so it ranks above every trial
        that existed then, even one with a lower latency. Only faster, newer trials precede it.
        """
        where, found = (program, machine), list[JsonObject]()

        def fastest(below: float, after: int) -> Iterator[JsonObject]:
            query = f"{OF_PROGRAM} {only} AND latency < ? AND id > ? ORDER BY latency"
            return islice(self.select("trials", query, *where, below, after), count)

        for winner in list(self.select("winners", OF_PROGRAM, *where)):
            found += fastest(winner["latency"], winner["newest_trial"])
            query = f"{OF_PROGRAM} {only} AND id = ?"
            own = list(self.select("trials", query, *where, winner["trial"]))
            if not own and not only:
                self.report_damage("winners", "names a trial that is not there")
            found += (trial for trial in own if trial["latency"])
        found += fastest(math.inf, 0)
        return list({row["id"]: row for row in found}.values())[:count]

    def _version(self) -> int:
        """Returns 0 if there are no tables. Raises if the file is another program's, or too new."""
        application, version, tables = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION_ID:
            raise Error(f"{self.path} is an SQLite file, but not a Tilewright database.")
        if version > FORMAT_VERSION:
            raise Error(too_new_message(f"the database {self.path}", version, FORMAT_VERSION))
        return max(version, 1) if tables else 0

    def _prepare(self, writes: bool) -> None:
        """Creates the tables that are missing. A reader creates them in memory instead."""
        if (version := self._version()) == FORMAT_VERSION:
            return
        if version and not writes:
            self._db.execute(f"CREATE TEMPORARY {_ADDED_IN_VERSION_2}")
            return
        if not writes:
            self._db.close()
            self._db = sqlite3.connect(":memory:", isolation_level=None)
        self._db.execute("BEGIN IMMEDIATE")
        version = self._version()  # Another process may have been quicker.
        for statement in _SCHEMA.split(";") if version < 1 else ():
            self._db.execute(statement)
        if version < 2:
            self._db.execute(f"CREATE {_ADDED_IN_VERSION_2}")
        self._db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self._db.execute("COMMIT")


def open_existing(path: FileName | None, *, writes: bool) -> Database:
    """Opens a database that must exist already, so that a mistyped name does not create one."""
    if not (file := default_path() if path is None else Path(path).expanduser()).exists():
        raise Error(f"there is no database {file}.")
    return Database(file, writes=writes)
