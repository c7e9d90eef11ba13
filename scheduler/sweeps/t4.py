"""Trials in T4, the Open Autotuning Results format that Kernel Tuner writes."""

import json
from datetime import UTC, datetime
from typing import Any

from ..records.database import Database

_INVALIDITY = {
    "ok": "correct",
    "compile": "compile",
    "crash": "runtime",
    "timeout": "timeout",
    "wrong": "correctness",
}


def t4_of(database: Database, row: dict[str, Any]) -> str:
    """Every trial of a point's program on its machine. A file holds one search space."""
    query = "SELECT * FROM trials WHERE program = ? AND machine = ? ORDER BY id"
    results = []
    for trial in database.rows(query, row["key"], row["machine"]):
        runtimes = [] if trial["latency"] is None else [trial["latency"] * 1e3]
        results.append(
            {
                "timestamp": datetime.fromtimestamp(trial["created"], UTC).isoformat(" "),
                "configuration": database.parsed(trial["decisions"]),
                "times": {"runtimes": runtimes, "framework": trial["spent"] * 1e3},
                "invalidity": _INVALIDITY[trial["status"]],
                "correctness": int(trial["status"] == "ok"),
                "measurements": [{"name": "time", "value": ms, "unit": "ms"} for ms in runtimes],
                "objectives": ["time"],
            }
        )
    metadata = {"timeunit": "milliseconds", "program": row["program"], "machine": row["machine"]}
    return json.dumps({"schema_version": "1.0.0", "metadata": metadata, "results": results})
