"""What a report shows, read from one state of a database."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from tilewright.targets.roofline import Roofline

from ..records.database import Database
from ..records.maintenance import chosen_programs


@dataclass
class Tuning:
    """The trials of one program on one machine."""

    program: Any
    """Its row."""
    machine: str
    label: str
    statuses: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    records: list[tuple[float, float]] = field(default_factory=list)
    """The seconds of tuning and the latency, for each trial that beat all before it."""
    predictions: list[tuple[float, float]] = field(default_factory=list)
    """Estimates beside latencies."""
    winner: Any = None
    """The best trial's row."""

    @property
    def gflops(self) -> float:
        return float(self.program["operations"] / self.winner["latency"] / 1e9)


@dataclass(frozen=True)
class Findings:
    tunings: list[Tuning]
    points: list[dict[str, Any]]
    """The latest result of each point of each sweep."""
    rooflines: dict[str, Roofline]
    causes: Counter[tuple[str, str]]
    """Failed trials, by class and message."""


def _points(database: Database, programs: dict[str, Any] | None) -> list[dict[str, Any]]:
    latest = {}
    for sweep, text in database.rows(
        "SELECT sweep, result FROM points WHERE result NOT NULL ORDER BY started"
    ):
        row = {**database.parsed(text), "sweep": sweep}
        if programs is None or row["key"] in programs:
            latest[sweep, row["program"], row["target"], row["machine"], row["schedule"]] = row
    return list(latest.values())


def findings_in(database: Database, program: str | None) -> Findings:
    programs, causes = chosen_programs(database, program), Counter[tuple[str, str]]()
    points, tunings = _points(database, programs if program else None), dict[Any, Tuning]()
    labels = defaultdict(str, {row["key"]: row["program"] for row in points})
    query = (
        "SELECT program, machine, status, latency, estimate, spent, message FROM trials ORDER BY id"
    )
    for key, machine, status, latency, estimate, spent, message in database.rows(query):
        if (row := programs.get(key)) is None:
            continue
        if (key, machine) not in tunings:
            label = labels[key] or f"{row['name']} {row['signature']}"
            tunings[key, machine] = Tuning(row, machine, label)
        tuning = tunings[key, machine]
        tuning.statuses[status] += 1
        tuning.seconds += spent
        if latency is None:
            causes[status, message] += 1
            continue
        if not tuning.records or latency < tuning.records[-1][1]:
            tuning.records.append((tuning.seconds, latency))
        if estimate:
            tuning.predictions.append((estimate, latency))
    for (key, machine), tuning in tunings.items():
        tuning.winner = next(iter(database.best_trials(key, machine, 1)), None)
        tuning.winner = tuning.winner if tuning.winner and tuning.winner["latency"] else None
    rooflines = {
        machine: Roofline(**database.parsed(text))
        for machine, text in database.rows("SELECT machine, roofline FROM rooflines")
    }
    return Findings(list(tunings.values()), points, rooflines, causes)
