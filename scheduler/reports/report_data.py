"""The data that a report shows, read from one consistent state of a database."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from tilewright.primitives.core.trace import Trace
from tilewright.programs.files import JsonObject
from tilewright.targets.roofline import Roofline

from ..records.database import RANGE, Database
from ..records.maintenance import selected_programs
from ..sweeps.results import completed, identity_of
from .explanation import Explanation


@dataclass
class TuningHistory:
    """The trials of one program on one machine, over all runs."""

    program: JsonObject
    """Its row in the table of programs."""
    machine: str
    label: str
    statuses: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    improvements: list[tuple[float, float]] = field(default_factory=list)
    """For each trial that beat all before it: the seconds of tuning so far, and its latency."""
    predictions: list[tuple[float, float]] = field(default_factory=list)
    """The estimate and the measured latency of each trial that has both."""
    winner: Any = None
    """The best trial's row, or None if no trial succeeded."""
    winning_trace: Trace = field(default_factory=Trace)

    @property
    def curve(self) -> list[tuple[JsonObject, float, float]]:
        """For a range of sizes, each timed point with the winner's operations and seconds."""
        decisions = (
            self.winner["decisions"] if self.winner and self.winner["space"] == RANGE else {}
        )
        columns = (decisions.get(key, ()) for key in ("points", "operations", "seconds"))
        return list(zip(*columns, strict=False))

    @property
    def gflops(self) -> float:
        return float(self.program["operations"] / self.winner["latency"] / 1e9)


@dataclass(frozen=True)
class ReportData:
    """Everything that one report draws."""

    tunings: list[TuningHistory]
    points: list[JsonObject]
    """The latest result of each point of each sweep."""
    rooflines: dict[str, Roofline]
    failures: Counter[tuple[str, str]]
    """How many trials failed, by status and message."""
    explanations: list[tuple[TuningHistory, Explanation]]


def _points(database: Database, programs: dict[str, JsonObject] | None) -> list[JsonObject]:
    """Returns the latest result of each sweep point, of the given programs or of all."""
    latest = {}
    for point in database.select("points", "WHERE result NOT NULL ORDER BY started"):
        row = {**completed(point["result"]), "sweep": (sweep := point["sweep"])}
        if programs is None or row["key"] in programs:
            latest[sweep, identity_of(row), row["machine"]] = row
    return list(latest.values())


def read_report_data(database: Database, program: str | None) -> ReportData:
    """Reads the data for the programs that ``program`` selects, or for all if it is None."""
    programs, failures = selected_programs(database, program), Counter[tuple[str, str]]()
    points = _points(database, programs if program else None)
    tunings: dict[tuple[str, str], TuningHistory] = {}
    labels = defaultdict(str, {row["key"]: row["program"] for row in points})
    for key, count in Counter(key for key, _ in {(r["key"], r["program"]) for r in points}).items():
        labels[key] *= count == 1  # The points of a range each have a label of their own.
    columns = itemgetter(*"program machine status latency estimate spent message".split())
    for trial in database.select("trials", "ORDER BY id"):
        key, machine, status, latency, estimate, spent, message = columns(trial)
        if (row := programs.get(key)) is None:
            if not program:
                database.report_damage("trials", "belongs to no known program")
            continue
        if (key, machine) not in tunings:
            label = labels[key] or f"{row['name']} {row['signature']}"
            tunings[key, machine] = TuningHistory(row, machine, label)
        tuning = tunings[key, machine]
        tuning.statuses[status] += 1
        tuning.seconds += spent
        if latency is None:
            failures[status, message] += 1
        elif not tuning.improvements or latency < tuning.improvements[-1][1]:
            tuning.improvements.append((tuning.seconds, latency))
        if estimate and latency is not None:
            tuning.predictions.append((estimate, latency))
    for (key, machine), tuning in tunings.items():
        for winner in database.best_trials(key, machine, 1):
            tuning.winner, tuning.winning_trace = winner, database.stored_trace(winner["trace"])
    rooflines = {r["machine"]: Roofline(**r["roofline"]) for r in database.select("rooflines")}
    explanations = [
        (history, Explanation.from_stored(row["explanation"], rooflines.get(row["machine"])))
        for row in database.select("explanations")
        if (history := tunings.get((row["program"], row["machine"])))
    ]
    return ReportData(list(tunings.values()), points, rooflines, failures, explanations)
