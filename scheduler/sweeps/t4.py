"""Trials in T4, the Open Autotuning Results format that Kernel Tuner writes."""

import json
from datetime import UTC, datetime

from tilewright.programs.files import JsonObject

from ..records.database import OF_PROGRAM, Database

_INVALIDITY = {
    "ok": "correct",
    "compile": "compile",
    "crash": "runtime",
    "timeout": "timeout",
    "wrong": "correctness",
}
"""T4's name for each status of a trial."""


def t4_of(database: Database, row: JsonObject) -> str:
    """Returns the T4 file of one point: every trial of its program on its machine.

    Each point gets a file of its own, because a T4 file describes a single search space.
    """
    results = []
    for trial in database.select("trials", f"{OF_PROGRAM} ORDER BY id", row["key"], row["machine"]):
        runtimes = [] if trial["latency"] is None else [trial["latency"] * 1e3]
        results.append(
            {
                "timestamp": datetime.fromtimestamp(trial["created"], UTC).isoformat(" "),
                "configuration": trial["decisions"],
                "times": {"runtimes": runtimes, "framework": trial["spent"] * 1e3},
                "invalidity": _INVALIDITY[trial["status"]],
                "correctness": int(trial["status"] == "ok"),
                "measurements": [{"name": "time", "value": ms, "unit": "ms"} for ms in runtimes],
                "objectives": ["time"],
            }
        )
    metadata = {"timeunit": "milliseconds", "program": row["program"], "machine": row["machine"]}
    return json.dumps({"schema_version": "1.0.0", "metadata": metadata, "results": results})
