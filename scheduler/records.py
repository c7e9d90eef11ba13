"""The trials of one program on one machine, in a database that holds any number of both."""

import hashlib
import json
import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import tvm

from ..primitives.trace import Trace
from ..programs.program import Program
from .database import Database
from .outcome import Outcome

_COLUMNS = "trials.id, trace, decisions, status, trials.latency, message"


@dataclass(frozen=True)
class Trial:
    id: int
    trace_json: str
    decisions: dict[str, Any]
    outcome: Outcome


class Records(Database):
    def __init__(
        self, path: str | os.PathLike[str] | None, program: Program, machine: str, *, writes: bool
    ) -> None:
        self._where, self._program = (program.key, machine), program
        self._names = self._recorded_names = program.names
        self._compiler = f"tilewright {version('tilewright')}, tvm {version('apache-tvm')}"
        super().__init__(path, writes=writes)

    def _prepare(self, writes: bool) -> None:
        super()._prepare(writes)
        program = self._program
        if writes:
            row = (
                program.key,
                program.name,
                json.dumps(program.names),
                program.script(),
                float(program.operations),
                program.family,
                json.dumps(program.extents),
                tvm.ir.save_json(program.func),
            )
            self._db.execute("INSERT OR IGNORE INTO programs VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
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
