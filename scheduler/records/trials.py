"""The trials of one program on one machine, in a database that holds any number of both."""

import copy
import json
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version

import tvm

from tilewright.primitives.core.trace import Trace
from tilewright.programs.algebra.identities import STEPS
from tilewright.programs.files import FileName, JsonObject
from tilewright.programs.frontends.former_form import former_form
from tilewright.programs.keys import structural_key, structural_names
from tilewright.programs.program import Program
from tilewright.programs.size_ranges.values import DEFAULT_VALUES, describe_range

from ..measuring.outcome import Outcome
from .database import OF_PROGRAM, OF_TRACE, RANGE, Database
from .trace_columns import as_columns, with_names

_COMPILER = f"tilewright {version('tilewright')}, tvm {version('apache-tvm')}"
_SHORTEST_LATENCY = 1e-9
"""Stands for a call that a device's clock could not tell from none. Speeds divide by it."""
_WITHOUT_ALGEBRA = " ".join(f"""AND NOT instr(trace, '["{step}",[')""" for step in STEPS)


@dataclass(frozen=True)
class Trial:
    """One measured candidate, as the database holds it."""

    id: int
    trace_json: str
    """The stored trace. ``Records.trace_of`` returns it under the current program's names."""
    decisions: JsonObject
    """The value of each knob, by name."""
    outcome: Outcome
    space: str | None = None


class Records(Database):
    """A database, opened to read and add the trials of one program on one machine."""

    def __init__(
        self,
        path: FileName | None,
        program: Program,
        machine: str,
        *,
        writes: bool,
        algebra: bool = True,
    ) -> None:
        """Without ``algebra``, the trials that apply an identity are never among the best."""
        self._only = "" if algebra else _WITHOUT_ALGEBRA
        self._where, self.program, self._writes = (program.key, machine), program, writes
        super().__init__(path, writes=writes)

    def of(self, program: Program, registers: bool = True) -> "Records":
        """Returns the records of another program, on the same machine and the same connection."""
        other = copy.copy(self)
        other._where, other.program = (program.key, self._where[1]), program
        other._writes = self._writes and registers
        other._register_program()
        return other

    def _prepare(self, writes: bool) -> None:
        """Also registers the program, and reads the names that it was first recorded under."""
        super()._prepare(writes)
        self._register_program()

    def _register_program(self) -> None:
        with self.transaction(writes=self._writes):
            self._read_or_add_program()

    def _is_recorded_as(self, key: str, names: list[str]) -> bool:
        """Whether the database has a program of this key. If so, its trials are the ones to use."""
        for known in list(self.select("programs", "WHERE key = ?", key, only="names")):
            if len(known["names"]) == len(names):
                self._where = key, self._where[1]
                self._names, self._recorded_names = names, known["names"]
                return True
            self.report_damage("programs", "has a bad value in its column names")
        return False

    def _read_or_add_program(self) -> None:
        program = self.program
        self._names = self._recorded_names = program.names
        if not (is_known := self._is_recorded_as(program.key, self._names)):
            former = former_form(program.func)
            if not former.body.block.body.same_as(program.func.body.block.body):
                is_known = self._is_recorded_as(structural_key(former), structural_names(former))
        if self._writes and not is_known:
            arrays = [argument for argument in program.arguments if argument.role != "scalar"]
            shapes = [f"{argument.dtype}{list(argument.shape)}" for argument in arrays]
            sized = [replace(a, shape=a.shape_given(program.focus)) for a in arrays]
            row = {
                "key": program.key,
                "name": program.name,
                "signature": " ".join(filter(None, [*shapes, describe_range(program.size_range)])),
                "names": json.dumps(program.names),
                "script": program.script(),
                "operations": float(program.operations),
                "bytes": sum(argument.size for argument in sized),
                "dtype": arrays[0].dtype,
                "family": program.family,
                "extents": json.dumps(program.extents),
                "ir": tvm.ir.save_json(program.func),
            }
            self.insert("programs", row, replaces=True)

    def trace_of(self, trial: Trial) -> Trace:
        return with_names(self.stored_trace(trial.trace_json), self._recorded_names, self._names)

    def _trace_columns(self, trace: Trace) -> dict[str, str]:
        return as_columns(with_names(trace, self._names, self._recorded_names))

    def _to_trial(self, row: JsonObject) -> Trial:
        outcome = Outcome(row["status"], row["latency"], row["message"])
        return Trial(row["id"], row["trace"], row["decisions"], outcome, row["space"])

    def _select(self, where: str, *values: object, machine: str = "") -> list[Trial]:
        """Returns the trials that match a clause which starts with ``OF_PROGRAM``."""
        rows = self.select("trials", where, self._where[0], machine or self._where[1], *values)
        return list(map(self._to_trial, rows))

    def find(self, trace: Trace) -> Trial | None:
        """Returns the trial of this very trace, if it was measured before."""
        return next(iter(self._select(OF_TRACE, self._trace_columns(trace)["digest"])), None)

    def trials_of_space(self, space: str, count: int) -> list[Trial]:
        """Returns a space's ``count`` fastest and ``count`` newest trials, oldest first."""
        found = {
            trial.id: trial
            for rest in ("AND latency NOT NULL ORDER BY latency", "ORDER BY id DESC")
            for trial in self._select(
                f"WHERE id IN (SELECT id FROM trials {OF_PROGRAM} {self._only} AND space = ? "
                f"{rest} LIMIT ?)",
                space,
                count,
            )
        }
        return [found[number] for number in sorted(found)]

    def count(self) -> int:
        """Returns how many trials are on record."""
        return int(next(self.rows(f"SELECT count(*) FROM trials {OF_PROGRAM}", *self._where))[0])

    def nearest_winners(self, space: str, count: int) -> list[tuple[float, Trial]]:
        """Returns the winners of the ``count`` nearest other shapes, each after its distance.

        The distance is the sum of ``abs(log2(ratio))`` over the two shapes' loop lengths. A winner
        that came from another space is left out.
        """
        own, found, (key, machine) = self.program.extents, [], self._where
        query = "WHERE family = ? AND key != ? AND key IN (SELECT program FROM winners)"
        for other in list(
            self.select("programs", query, self.program.family, key, only="key extents")
        ):
            pairs = zip(own, other["extents"], strict=False)
            distance = sum(abs(math.log2(max(a, 1) / max(b, 1))) for a, b in pairs)
            winners = self.select("winners", OF_PROGRAM, other["key"], machine)
            found += [(distance, other["key"], winner["trial"]) for winner in winners]
        return [
            (distance, self._to_trial(row))
            for distance, _, n in sorted(found)[:count]
            for row in self.select("trials", "WHERE id = ? AND space = ?", n, space)
        ]

    def winners_of_ranges(self) -> list[Trace]:
        """Returns the winners of the program's ranges that span its present one.

        That of the very same range comes first, and then the newest. Any range spans a size that
        the user has said nothing of.
        """
        wanted, found = self.program.size_range.values(), []
        for other in list(
            self.select("programs", "WHERE family = ?", self.program.family, only="key names")
        ):
            for winner in list(self.select("winners", OF_PROGRAM, other["key"], self._where[1])):
                query = f"WHERE id = ? AND space = ? {self._only}"
                for row in list(self.select("trials", query, winner["trial"], RANGE)):
                    spans = zip(wanted, row["decisions"].get("spans", ()), strict=False)
                    if len(other["names"]) == len(self._names) and all(
                        own == DEFAULT_VALUES or low <= own.values[0] <= own.values[-1] <= high
                        for own, (low, high) in spans
                    ):
                        trace = self.stored_trace(row["trace"])
                        order = other["key"] != self._where[0], -row["created"]
                        found.append((order, with_names(trace, other["names"], self._names)))
        return [trace for _, trace in sorted(found, key=lambda pair: pair[0])]

    def add(
        self,
        trace: Trace,
        space: str | None,
        decisions: Mapping[str, object],
        outcome: Outcome,
        estimate: float | None = None,
        spent: float = 0.0,
    ) -> Trial:
        """Stores a trial at once. If the trace is on record already, see ``add_trial``.

        ``estimate`` is the space's prediction, in units of its own. ``spent`` is the seconds since
        the run's previous trial, or since its start.
        """
        machine, stored = outcome.machine or self._where[1], self._trace_columns(trace)
        row: JsonObject = {**vars(outcome), "program": self._where[0], "machine": machine}
        row |= {"space": space, "decisions": json.dumps(decisions), "estimate": estimate} | stored
        if outcome.latency == 0:
            row["latency"] = _SHORTEST_LATENCY
        self.add_trial(row | {"spent": spent, "created": time.time(), "compiler": _COMPILER})
        return self._select(OF_TRACE, stored["digest"], machine=machine)[0]

    def update_outcome(self, trial: Trial, outcome: Outcome) -> None:
        statement = "UPDATE trials SET status = ?, latency = ?, message = ? WHERE id = ?"
        self.change(statement, outcome.status, outcome.latency, outcome.message, trial.id)

    def set_winner(self, trial: Trial, latency: float) -> None:
        """Records the winner of a run. Only a later trial with a lower latency can displace it.

        A run without algebra leaves a faster winner that uses some in its place.
        """
        for winner in list(self.select("winners", OF_PROGRAM, *self._where)) if self._only else ():
            is_rival = self._select(f"{OF_PROGRAM} {self._only} AND id = ?", winner["trial"])
            if not is_rival and winner["latency"] < latency:
                return
        statement = "REPLACE INTO winners VALUES (?, ?, ?, ?, (SELECT max(id) FROM trials))"
        self.change(statement, *self._where, trial.id, latency)

    def best(self, count: int) -> list[Trial]:
        """Returns up to ``count`` successful trials, in the order of ``best_trials``."""
        return list(map(self._to_trial, self.best_trials(*self._where, count, self._only)))
