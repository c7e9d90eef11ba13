"""The commands that work only on stored results, and so never wait for TVM to import.

Each public function is named after its command, and returns the text to print and the exit status.
"""

import json
from argparse import Namespace

from tilewright.scheduler.measuring.timing import format_seconds
from tilewright.scheduler.records import maintenance
from tilewright.scheduler.reports.tables import aligned, printable
from tilewright.scheduler.sweeps.regressions import compare_sweeps


def _listing(options: Namespace) -> str:
    """Returns the output of ``db list``: JSON, or a table for each machine."""
    summaries = maintenance.listing(options.db, options.program, options.machine)
    if options.json:
        return json.dumps(summaries)
    parts = []
    for machine in dict.fromkeys(summary["machine"] for summary in summaries):
        rows = [["Key", "Program", "Trials", "Failed", "Best", "Arguments"]]
        for s in (summary for summary in summaries if summary["machine"] == machine):
            best = format_seconds(s["latency"]) if s["latency"] else ""
            rows.append([s["key"][:12], s["name"], s["trials"], s["failed"], best, s["signature"]])
        parts.append(f"{printable(machine)}\n{aligned(rows)}")
    return "\n\n".join(parts) or "There are no such trials."


def db(options: Namespace) -> tuple[str, int]:
    if options.action == "list":
        return _listing(options), 0
    if options.action == "merge":
        return f"Added {maintenance.merge(options.sources, options.db):,} trials.", 0
    selection = options.keep, options.program, options.machine
    count = maintenance.prune(options.db, *selection, is_dry=options.dry_run)
    return f"{'Would remove' if options.dry_run else 'Removed'} {count:,} trials.", 0


def report(options: Namespace) -> tuple[str, int]:
    from tilewright.scheduler.reports import page

    page.report(options.file, db=options.db, program=options.program)
    return f"Wrote {options.file}.", 0


def compare(options: Namespace) -> tuple[str, int]:
    changes = compare_sweeps(options.old, options.new, threshold=options.threshold)
    return str(changes), int(bool(changes.regressions))
