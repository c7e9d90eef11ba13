"""The commands that only read or tend what is stored, and so never wait for TVM."""

import json
from argparse import Namespace

from tilewright.scheduler.measuring.timing import format_seconds
from tilewright.scheduler.records import maintenance
from tilewright.scheduler.reports.tables import aligned, printable
from tilewright.scheduler.sweeps.regressions import compare_sweeps


def _listing(options: Namespace) -> str:
    groups = maintenance.listing(options.db, options.program, options.machine)
    if options.json:
        return json.dumps(groups)
    parts = []
    for machine in dict.fromkeys(group["machine"] for group in groups):
        rows = [["Key", "Program", "Trials", "Failed", "Best", "Arguments"]]
        for g in (group for group in groups if group["machine"] == machine):
            best = format_seconds(g["latency"]) if g["latency"] else ""
            rows.append([g["key"][:12], g["name"], g["trials"], g["failed"], best, g["signature"]])
        parts.append(f"{printable(machine)}\n{aligned(rows)}")
    return "\n\n".join(parts) or "There are no such trials."


def db(options: Namespace) -> tuple[str, int]:
    if options.action == "list":
        return _listing(options), 0
    if options.action == "merge":
        return f"Added {maintenance.merge(options.sources, options.db):,} trials.", 0
    chosen = options.keep, options.program, options.machine
    count = maintenance.prune(options.db, *chosen, is_dry=options.dry_run)
    return f"{'Would remove' if options.dry_run else 'Removed'} {count:,} trials.", 0


def report(options: Namespace) -> tuple[str, int]:
    from tilewright.scheduler.reports import page

    page.report(options.file, db=options.db, program=options.program)
    return f"Wrote {options.file}.", 0


def compare(options: Namespace) -> tuple[str, int]:
    changes = compare_sweeps(options.old, options.new, threshold=options.threshold)
    return str(changes), int(bool(changes.regressions))
