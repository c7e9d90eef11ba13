"""A sweep's results as a table, CSV and JSON. Importing this module does not import TVM."""

import csv
import io
import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.programs.errors import Error
from tilewright.programs.files import FileName, read_json

from ..measuring.timing import format_seconds
from ..reports.tables import aligned, printable

FORMAT_VERSION = 1
_FORMAT = "tilewright sweep"
EMPTY_ROW: dict[str, Any] = {
    **dict.fromkeys("program options target schedule status".split()),
    **dict.fromkeys("latency low high gflops baseline ratio".split()),
    "baselines": {},
    "untimed_baselines": {},
    "trials": 0,
    "failures": {},
    "message": "",
    **dict.fromkeys("seconds tuning_seconds timing_seconds".split(), 0.0),
    **dict.fromkeys("machine key code t4".split()),
}
_STARTS_OF_FORMULAS = ("=", "+", "-", "@")


def name_of(row: dict[str, Any]) -> str:
    return printable(f"{row['program']} on {row['target']}, {row['schedule']}")


def summary_of(row: dict[str, Any]) -> str:
    if row["status"] != "ok":
        return f"{name_of(row)}: {row['status']}: {printable(row['message'])}"
    beside = f", {row['ratio']:.2f} times the speed of {row['baseline']}" if row["ratio"] else ""
    return f"{name_of(row)}: {format_seconds(row['latency'])}{printable(beside)}"


def cells_of(row: dict[str, Any]) -> list[str]:
    """Under ``HEADINGS``."""
    named = [row["program"], row["target"], row["schedule"]]
    if row["status"] != "ok":
        return [*named, row["status"], "", "", "", ""]
    spread = f"±{(row['high'] - row['low']) / row['latency'] / 2:.0%}"
    beside = [f"{row['ratio']:.2f}", row["baseline"]] if row["ratio"] else ["", ""]
    return [*named, format_seconds(row["latency"]), spread, f"{row['gflops']:.1f}", *beside]


HEADINGS = ["Program", "Target", "Schedule", "Time", "Spread", "GFLOP/s", "Ratio", "Baseline"]


def _cell(value: Any) -> Any:
    """A spreadsheet would run a text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_STARTS_OF_FORMULAS) else text


@dataclass(frozen=True)
class Results:
    """What ``tw.sweep`` gives. It prints as a table."""

    name: str
    versions: dict[str, str]
    rows: list[dict[str, Any]]
    """One for each point, as in ``results.json``."""

    @property
    def failed(self) -> list[dict[str, Any]]:
        return [row for row in self.rows if row["status"] != "ok"]

    def __str__(self) -> str:
        lines = [aligned([HEADINGS, *map(cells_of, self.rows)]), ""]
        for schedule in dict.fromkeys(row["schedule"] for row in self.rows):
            if ratios := [
                r["ratio"] for r in self.rows if r["schedule"] == schedule and r["ratio"]
            ]:
                mean = f"geometric mean ratio {statistics.geometric_mean(ratios):.2f}"
                lines.append(f"{printable(schedule)}: {mean}, lowest {min(ratios):.2f}")
        lines += map(summary_of, self.failed)
        untimed = (
            f"{name} has no time for {row['program']}: {reason}"
            for row in self.rows
            for name, reason in row["untimed_baselines"].items()
        )
        machines = (f"{row['target']} is {row['machine']}" for row in self.rows)
        lines += map(printable, dict.fromkeys([*untimed, *machines]))
        return "\n".join([*lines, ", ".join(map(" ".join, self.versions.items()))])

    def to_json(self) -> str:
        return json.dumps({"format": _FORMAT, "version": FORMAT_VERSION, **vars(self)}, indent=1)

    def to_csv(self) -> str:
        flat = []
        for row in self.rows:
            cells = {k: v for k, v in row.items() if not isinstance(v, dict) and k != "code"}
            cells |= {f"option {name}": value for name, value in row["options"].items()}
            for name, times in row["baselines"].items():
                cells |= {f"{name} {key}": seconds for key, seconds in times.items()}
            cells |= {f"{name} version": text for name, text in self.versions.items()}
            flat.append(cells)
        columns, text = list(dict.fromkeys(key for cells in flat for key in cells)), io.StringIO()
        lines: list[Any] = [columns, *(map(cells.get, columns) for cells in flat)]
        csv.writer(text).writerows(map(_cell, line) for line in lines)
        return text.getvalue()


def read_results(source: Results | FileName) -> Results:
    """From ``results.json``, or the folder that has it."""
    if isinstance(source, Results):
        return source
    path = Path(source, "results.json") if Path(source).is_dir() else Path(source)
    data = read_json(path, _FORMAT, FORMAT_VERSION)
    try:
        results = Results(data["name"], data["versions"], [EMPTY_ROW | row for row in data["rows"]])
        str(results)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise Error(f"{path} is damaged: {type(error).__name__}: {error}.") from None
    return results
