"""The trials of one program on one machine, in a database that holds any number of both."""

import json
import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import tvm

from tilewright.primitives.core.trace import Trace
from tilewright.programs.program import Program

from ..measuring.outcome import Outcome
from .database import Database
from .trace_columns import as_columns, translated

_COMPILER = f"tilewright {version('tilewright')}, tvm {version('apache-tvm')}"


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
        super().__init__(path, writes=writes)

    def _prepare(self, writes: bool) -> None:
        super()._prepare(writes)
        program = self._program
        if writes:
            arrays = [argument for argument in program.arguments if argument.role != "scalar"]
            row = {
                "key": program.key,
                "name": program.name,
                "signature": " ".join(f"{a.dtype}{list(a.shape)}" for a in arrays),
                "names": json.dumps(program.names),
                "script": program.script(),
                "operations": float(program.operations),
                "bytes": sum(argument.size for argument in arrays),
                "dtype": arrays[0].dtype,
                "family": program.family,
                "extents": json.dumps(program.extents),
                "ir": tvm.ir.save_json(program.func),
            }
            self.insert("programs", row)
        for (names,) in self._db.execute("SELECT names FROM programs WHERE key = ?", [program.key]):
            self._recorded_names = json.loads(names)

    def trace_of(self, trial: Trial) -> Trace:
        return translated(Trace.from_json(trial.trace_json), self._recorded_names, self._names)

    def _stored(self, trace: Trace) -> dict[str, str]:
        return as_columns(translated(trace, self._names, self._recorded_names))

    def _trial(self, row: Any) -> Trial:
        outcome = Outcome(row["status"], row["latency"], row["message"])
        return Trial(row["id"], row["trace"], self.parsed(row["decisions"]), outcome)

    def _select(self, rest: str, *values: Any, where: tuple[str, str] | None = None) -> list[Trial]:
        query = f"SELECT * FROM trials WHERE program = ? AND machine = ? {rest}"
        return list(map(self._trial, self.rows(query, *(where or self._where), *values)))

    def find(self, trace: Trace) -> Trial | None:
        return next(iter(self._select("AND digest = ?", self._stored(trace)["digest"])), None)

    def of_space(self, space: str) -> list[Trial]:
        return self._select("AND space = ? ORDER BY id", space)

    def nearest(self, space: str, count: int) -> list[tuple[float, Trial]]:
        """The winners of the closest other shapes, each with its distance in doublings."""
        own, found = self._program.extents, []
        query = (
            "SELECT key, extents, trial FROM programs JOIN winners ON program = key "
            "WHERE family = ? AND key != ? AND machine = ?"
        )
        for key, extents, trial in self.rows(query, self._program.family, *self._where):
            pairs = zip(own, self.parsed(extents), strict=False)
            found.append((sum(abs(math.log2(a / b)) for a, b in pairs), key, trial))
        return [
            (distance, trial)
            for distance, key, n in sorted(found)[:count]
            for trial in self._select(
                "AND id = ? AND space = ?", n, space, where=(key, self._where[1])
            )
        ]

    def add(
        self,
        trace: Trace,
        space: str | None,
        decisions: Mapping[str, Any],
        outcome: Outcome,
        estimate: float | None = None,
        spent: float = 0.0,
    ) -> Trial:
        """Store a trial at once. If another process stored the same trace first, that one stays.

        ``estimate`` is the space's prediction, in units of its own. ``spent`` is the seconds since
        the run's last trial, or its start.
        """
        where, stored = (self._where[0], outcome.machine or self._where[1]), self._stored(trace)
        row: dict[str, Any] = {**vars(outcome), "program": where[0], "machine": where[1], **stored}
        row |= {"space": space, "decisions": json.dumps(decisions), "estimate": estimate}
        self.insert("trials", row | {"spent": spent, "created": time.time(), "compiler": _COMPILER})
        return self._select("AND digest = ?", stored["digest"], where=where)[0]

    def revise(self, trial: Trial, outcome: Outcome) -> None:
        statement = "UPDATE trials SET status = ?, latency = ?, message = ? WHERE id = ?"
        self.change(statement, outcome.status, outcome.latency, outcome.message, trial.id)

    def crown(self, trial: Trial, latency: float) -> None:
        """Note the winner of a run. Only a later trial with a lower latency can displace it."""
        statement = "REPLACE INTO winners VALUES (?, ?, ?, ?, (SELECT max(id) FROM trials))"
        self.change(statement, *self._where, trial.id, latency)

    def best(self, count: int) -> list[Trial]:
        return list(map(self._trial, self.best_trials(*self._where, count)))
