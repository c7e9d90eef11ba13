"""A sweep's results as a table, CSV and JSON. Importing this module does not import TVM."""

import csv
import io
import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tilewright.programs.errors import Error
from tilewright.programs.files import FileName, JsonObject, read_json

from ..measuring.timing import format_seconds
from ..reports.tables import aligned, printable

FORMAT_VERSION = 2
_FORMAT = "tilewright sweep"
EMPTY_ROW: JsonObject = {
    **dict.fromkeys("program options target requested schedule origin status".split()),
    **dict.fromkeys("latency low high gflops baseline ratio".split()),
    "unstable": False,
    "baselines": {},
    "untimed_baselines": {},
    "trials": 0,
    "failures": {},
    "message": "",
    "warning": "",
    **dict.fromkeys("seconds tuning_seconds timing_seconds".split(), 0.0),
    **dict.fromkeys("machine key code t4".split()),
}
"""Every field of a point's result row, with its default."""
HEADINGS = "Program Target Schedule Trials Time Spread GFLOP/s Ratio Baseline".split()
MAX_SPREAD = 0.5
"""A point is unstable if its rounds differ from their median by more than about this fraction."""
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def fastest_baseline(row: JsonObject) -> dict[str, float]:
    """Returns the least median, fastest round and slowest round among a point's baselines.

    A baseline that was disturbed may have lost its place as the fastest, so all of them count.
    """
    times = row["baselines"].values()
    return {key: min(own[key] for own in times) for key in ("latency", "low", "high")}


def spread_of(row: JsonObject) -> float:
    """Returns half the range of the rounds over their median: the kernel's or the baselines'."""
    timed = [row, fastest_baseline(row)] if row["ratio"] and row["baselines"] else [row]
    return float(max((times["high"] - times["low"]) / times["latency"] / 2 for times in timed))


def is_unstable(row: JsonObject) -> bool:
    """Returns whether a point's rounds differ too much for its time and ratio to mean anything."""
    return row["status"] == "ok" and spread_of(row) > MAX_SPREAD


def completed(row: JsonObject) -> JsonObject:
    """Returns a result row with every field, whichever version of the format it was stored in."""
    row = EMPTY_ROW | row
    return row | {"requested": row["requested"] or row["schedule"], "unstable": is_unstable(row)}


def identity_of(row: JsonObject) -> str:
    """Returns what identifies a point in every run of its sweep, however that run ended."""
    return name_of(row | {"schedule": row["requested"] or row["schedule"]})


def name_of(row: JsonObject) -> str:
    """Returns a point's name, which ends with the schedule that it got."""
    return printable(f"{row['program']} on {row['target']}, {row['schedule']}")


def summary_of(row: JsonObject) -> str:
    """Returns one line with a point's name, and its time or its failure."""
    if row["status"] != "ok":
        return f"{name_of(row)}: {row['status']}: {printable(row['message'])}"
    versus = f", {row['ratio']:.2f} times the speed of {row['baseline']}" if row["ratio"] else ""
    flag = f", but unstable (±{spread_of(row):.0%})" if is_unstable(row) else ""
    return f"{name_of(row)}: {format_seconds(row['latency'])}{printable(versus)}{flag}"


def cells_of(row: JsonObject) -> list[str]:
    """Returns a point's row of the table, in the order of ``HEADINGS``."""
    named = [row["program"], row["target"], row["schedule"], str(row["trials"])]
    if row["status"] != "ok":
        return [*named, row["status"], "", "", "", ""]
    variation = f"±{spread_of(row):.0%}" + " unstable" * is_unstable(row)
    versus = [f"{row['ratio']:.2f}", row["baseline"]] if row["ratio"] else ["", ""]
    return [*named, format_seconds(row["latency"]), variation, f"{row['gflops']:.1f}", *versus]


def _csv_safe(value: object) -> object:
    """Returns a value for a CSV file, quoting text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text


@dataclass(frozen=True)
class Results:
    """What ``tw.sweep`` returns. It prints as a table."""

    name: str
    versions: dict[str, str]
    """The versions of Python and of the libraries, by name."""
    rows: list[JsonObject]
    """The result of each point, as in ``results.json``."""

    @property
    def failed(self) -> list[JsonObject]:
        """The rows of the points that raised an error, crashed or timed out."""
        return [row for row in self.rows if row["status"] != "ok"]

    def __str__(self) -> str:
        lines = [aligned([HEADINGS, *map(cells_of, self.rows)]), ""]
        for schedule in dict.fromkeys(row["schedule"] for row in self.rows):
            rows = [row for row in self.rows if row["schedule"] == schedule and row["ratio"]]
            if ratios := [row["ratio"] for row in rows if not is_unstable(row)]:
                mean = f"geometric mean ratio {statistics.geometric_mean(ratios):.2f}"
                lines.append(f"{printable(schedule)}: {mean}, lowest {min(ratios):.2f}")
        lines += (
            f"{summary_of(row)}, so it is in no mean" for row in self.rows if is_unstable(row)
        )
        lines += map(summary_of, self.failed)
        lines += (printable(f"{name_of(r)}: {r['warning']}") for r in self.rows if r["warning"])
        untimed = (
            f"{name} has no time for {row['program']}: {reason}"
            for row in self.rows
            for name, reason in row["untimed_baselines"].items()
        )
        machines = (f"{row['target']} is {row['machine']}" for row in self.rows)
        lines += map(printable, dict.fromkeys([*untimed, *machines]))
        return "\n".join([*lines, ", ".join(map(" ".join, self.versions.items()))])

    def to_json(self) -> str:
        """Returns the text of ``results.json``."""
        return json.dumps({"format": _FORMAT, "version": FORMAT_VERSION, **vars(self)}, indent=1)

    def to_csv(self) -> str:
        """Returns the text of ``results.csv``: a line for each point, without its code."""
        flat = []
        for row in self.rows:
            cells = {k: v for k, v in row.items() if not isinstance(v, dict) and k != "code"}
            cells |= {f"option {name}": value for name, value in row["options"].items()}
            for name, times in row["baselines"].items():
                cells |= {f"{name} {key}": seconds for key, seconds in times.items()}
            cells |= {f"{name} version": text for name, text in self.versions.items()}
            flat.append(cells)
        columns, text = list(dict.fromkeys(key for cells in flat for key in cells)), io.StringIO()
        lines: list[Iterable[object]] = [columns, *(map(cells.get, columns) for cells in flat)]
        csv.writer(text).writerows(map(_csv_safe, line) for line in lines)
        return text.getvalue()


def read_results(source: Results | FileName) -> Results:
    """Reads ``results.json``, or the one in a folder. Results are returned as they are."""
    if isinstance(source, Results):
        return source
    path = Path(source, "results.json") if Path(source).is_dir() else Path(source)
    data = read_json(path, _FORMAT, FORMAT_VERSION)
    try:
        results = Results(data["name"], data["versions"], list(map(completed, data["rows"])))
        str(results)  # Formatting reads the rows' fields, and so fails here on a damaged one.
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise Error(f"{path} is damaged: {type(error).__name__}: {error}.") from None
    return results
