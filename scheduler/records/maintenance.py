"""Listing, merging and pruning databases. Importing this module does not import TVM."""

import math
import sqlite3

from tilewright.primitives.core.trace import Trace
from tilewright.programs.errors import Error, unknown_name
from tilewright.programs.files import FileName, JsonObject

from .database import OF_PROGRAM, Database, open_existing
from .trace_columns import as_columns, with_names


def selected_programs(database: Database, wanted: str | None) -> dict[str, sqlite3.Row]:
    """Returns the rows of the programs that ``--program`` selects, by key.

    Those are the programs named ``wanted``, or else those whose key starts with it. None selects
    all.
    """
    query = "SELECT key, name, signature, operations, bytes, dtype FROM programs ORDER BY rowid"
    programs = {row["key"]: row for row in database.rows(query)}
    if wanted is None:
        return programs
    found = {key: row for key, row in programs.items() if row["name"] == wanted} or {
        key: row for key, row in programs.items() if len(wanted) > 3 and key.startswith(wanted)
    }
    if not found:
        raise Error(unknown_name("program", wanted, {r["name"]: 0 for r in programs.values()}))
    return found


def _summaries(database: Database, program: str | None, machine: str | None) -> list[JsonObject]:
    """Returns the trial counts and the best latency of each selected program on each machine."""
    programs = selected_programs(database, program)
    query = (
        "SELECT program, machine, count(*) AS trials, count(*) - count(latency) AS failed "
        "FROM trials WHERE instr(machine, ?) GROUP BY program, machine"
    )
    summaries = []
    for row in list(database.rows(query, machine or "")):
        if known := programs.get(row["program"]):
            best = database.best_trials(row["program"], row["machine"], 1)
            fields = {"key": row["program"], "name": known["name"], "signature": known["signature"]}
            fields |= {name: row[name] for name in ("machine", "trials", "failed")}
            summaries.append(fields | {"latency": best[0]["latency"] if best else None})
    return sorted(
        summaries, key=lambda summary: (summary["machine"], summary["name"], summary["signature"])
    )


def listing(path: FileName | None, program: str | None, machine: str | None) -> list[JsonObject]:
    """Returns what ``db list`` shows, for the machines whose description contains ``machine``."""
    with open_existing(path, writes=False) as database, database.transaction(writes=False):
        return _summaries(database, program, machine)


def _check_integrity(database: Database) -> None:
    if (verdict := next(database.rows("PRAGMA quick_check(1)"))[0]) != "ok":
        raise Error(f"the database {database.path} is damaged: {verdict.splitlines()[-1]}.")


def _copy_trials(source: Database, target: Database) -> int:
    """Copies the programs, trials and winners, and returns the number of trials that were new."""
    names, digests, added = {}, {}, 0
    for row in source.rows("SELECT * FROM programs"):
        target.insert("programs", dict(row))
        (kept,) = target.rows("SELECT names FROM programs WHERE key = ?", row["key"])
        names[row["key"]] = source.parsed(row["names"]), target.parsed(kept["names"])
    winners = {row["trial"]: dict(row) for row in source.rows("SELECT * FROM winners")}
    # A winner of the source has already beaten the source's other trials. So it competes only with
    # the target's best trial, which is looked up before anything is copied.
    to_beat = {n: target.best_trials(w["program"], w["machine"], 1) for n, w in winners.items()}
    for row in source.rows("SELECT * FROM trials ORDER BY id"):
        trial, (source_names, target_names) = {**row, "id": None}, names[row["program"]]
        if source_names != target_names:
            trial |= as_columns(
                with_names(Trace.from_json(row["trace"]), source_names, target_names)
            )
        added += target.insert("trials", trial)
        if row["id"] in winners:
            digests[row["id"]] = trial["digest"]
    (newest,) = next(target.rows("SELECT max(id) FROM trials"))
    for number, digest in digests.items():
        winner = winners[number]
        if all(winner["latency"] <= (best["latency"] or math.inf) for best in to_beat[number]):
            query = f"SELECT id FROM trials {OF_PROGRAM} AND digest = ?"
            (found,) = target.rows(query, winner["program"], winner["machine"], digest)
            winner |= {"trial": found["id"], "newest_trial": newest}
            target.insert("winners", winner, replaces=True)
    return added


def merge(sources: list[FileName], path: FileName | None) -> int:
    """Adds what other databases hold, all or nothing. Returns the number of new trials."""
    for name in sources:
        with open_existing(name, writes=False) as source:
            _check_integrity(source)
    added = 0
    with Database(path, writes=True) as target, target.transaction(writes=True):
        _check_integrity(target)
        for name in sources:
            with open_existing(name, writes=False) as source, source.transaction(writes=False):
                if source.path.samefile(target.path):
                    raise Error(f"{name} cannot be merged into itself.")
                added += _copy_trials(source, target)
                for table in ("rooflines", "points"):
                    for row in source.rows(f"SELECT * FROM {table}"):
                        target.insert(table, dict(row))
    return added


def prune(
    path: FileName | None, keep: int, program: str | None, machine: str | None, *, is_dry: bool
) -> int:
    """Deletes all but the ``keep`` best trials of each program on each machine.

    Returns the number of trials deleted. With ``is_dry``, it only counts them.
    """
    if keep < 0:
        raise Error(f"the number of trials to keep must be from 0 up, not {keep}.")
    removed, others = 0, "NOT IN (SELECT value FROM json_each(?))"
    with open_existing(path, writes=not is_dry) as database:
        with database.transaction(writes=not is_dry):
            _check_integrity(database)
            for summary in _summaries(database, program, machine):
                where = summary["key"], summary["machine"]
                best = database.best_trials(*where, min(keep, summary["trials"]))
                removed += summary["trials"] - len(best)
                if not is_dry:
                    values = *where, str([row["id"] for row in best])
                    database.change(f"DELETE FROM trials {OF_PROGRAM} AND id {others}", *values)
                    database.change(f"DELETE FROM winners {OF_PROGRAM} AND trial {others}", *values)
        if removed and not is_dry:
            database.change("VACUUM")
    return removed
