"""Listing, merging and pruning databases. Importing this module does not import TVM."""

import math
from typing import Any

from tilewright.primitives.core.trace import Trace
from tilewright.programs.errors import Error, unknown_name
from tilewright.programs.files import FileName

from .database import Database, existing
from .trace_columns import as_columns, translated


def chosen_programs(database: Database, wanted: str | None) -> dict[str, Any]:
    """By key: those with a name, or whose key starts with a text; with neither, all."""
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


def _groups(database: Database, program: str | None, machine: str | None) -> list[dict[str, Any]]:
    programs = chosen_programs(database, program)
    query = (
        "SELECT program, machine, count(*) AS trials, count(*) - count(latency) AS failed "
        "FROM trials WHERE instr(machine, ?) GROUP BY program, machine"
    )
    groups = []
    for row in list(database.rows(query, machine or "")):
        if known := programs.get(row["program"]):
            best = database.best_trials(row["program"], row["machine"], 1)
            facts = {"key": row["program"], "name": known["name"], "signature": known["signature"]}
            facts |= {name: row[name] for name in ("machine", "trials", "failed")}
            groups.append(facts | {"latency": best[0]["latency"] if best else None})
    return sorted(groups, key=lambda group: (group["machine"], group["name"], group["signature"]))


def listing(
    path: FileName | None, program: str | None, machine: str | None
) -> list[dict[str, Any]]:
    """Each program on each machine whose description has a text in it."""
    with existing(path, writes=False) as database, database.transaction(writes=False):
        return _groups(database, program, machine)


def _check_whole(database: Database) -> None:
    if (verdict := next(database.rows("PRAGMA quick_check(1)"))[0]) != "ok":
        raise Error(f"the database {database.path} is damaged: {verdict.splitlines()[-1]}.")


def _copy_trials(source: Database, target: Database) -> int:
    names, added = {}, 0
    for row in source.rows("SELECT * FROM programs"):
        target.insert("programs", dict(row))
        (kept,) = target.rows("SELECT names FROM programs WHERE key = ?", row["key"])
        names[row["key"]] = source.parsed(row["names"]), target.parsed(kept["names"])
    winners = {row["trial"]: dict(row) for row in source.rows("SELECT * FROM winners")}
    digests, own = {}, "WHERE program = ? AND machine = ?"
    # A source's winner has already beaten the source's other trials, so they are no rivals.
    rivals = {n: target.best_trials(w["program"], w["machine"], 1) for n, w in winners.items()}
    for row in source.rows("SELECT * FROM trials ORDER BY id"):
        trial, (theirs, ours) = {**row, "id": None}, names[row["program"]]
        if theirs != ours:
            trial |= as_columns(translated(Trace.from_json(row["trace"]), theirs, ours))
        added += target.insert("trials", trial)
        if row["id"] in winners:
            digests[row["id"]] = trial["digest"]
    (newest,) = next(target.rows("SELECT max(id) FROM trials"))
    for number, digest in digests.items():
        winner = winners[number]
        where = winner["program"], winner["machine"]
        if all(winner["latency"] <= (rival["latency"] or math.inf) for rival in rivals[number]):
            (found,) = target.rows(f"SELECT id FROM trials {own} AND digest = ?", *where, digest)
            winner |= {"trial": found["id"], "newest_trial": newest}
            target.insert("winners", winner, replaces=True)
    return added


def merge(sources: list[FileName], path: FileName | None) -> int:
    """Add what other databases hold, all or nothing. Gives the number of new trials."""
    for name in sources:
        with existing(name, writes=False) as source:
            _check_whole(source)
    added = 0
    with Database(path, writes=True) as target, target.transaction(writes=True):
        _check_whole(target)
        for name in sources:
            with existing(name, writes=False) as source, source.transaction(writes=False):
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
    """Delete all but the best trials of each program on each machine. Gives how many go."""
    if keep < 0:
        raise Error(f"the number of trials to keep must be from 0 up, not {keep}.")
    removed, own = 0, "WHERE program = ? AND machine = ?"
    with existing(path, writes=not is_dry) as database:
        with database.transaction(writes=not is_dry):
            _check_whole(database)
            for group in _groups(database, program, machine):
                where = group["key"], group["machine"]
                best = database.best_trials(*where, min(keep, group["trials"]))
                removed += group["trials"] - len(best)
                if not is_dry:
                    kept, others = (
                        str([row["id"] for row in best]),
                        "NOT IN (SELECT value FROM json_each(?))",
                    )
                    database.change(f"DELETE FROM trials {own} AND id {others}", *where, kept)
                    database.change(f"DELETE FROM winners {own} AND trial {others}", *where, kept)
        if removed and not is_dry:
            database.change("VACUUM")
    return removed
