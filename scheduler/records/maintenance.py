"""Listing, merging and pruning databases. Importing this module does not import TVM."""

from tilewright.programs.errors import Error, unknown_name
from tilewright.programs.files import FileName, JsonObject

from .database import OF_PROGRAM, OF_TRACE, Database, open_existing
from .row_checks import as_stored
from .trace_columns import as_columns, with_names


def selected_programs(database: Database, wanted: str | None) -> dict[str, JsonObject]:
    """Returns the rows of the programs that ``--program`` selects, by key.

    Those are the programs named ``wanted``, or else those whose key starts with it. None selects
    all.
    """
    rows = database.select(
        "programs", "ORDER BY rowid", only="key name signature operations bytes dtype"
    )
    programs = {row["key"]: row for row in rows}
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
        known = programs.get(row["program"])
        if not isinstance(row["machine"], str) or not (known or program):
            database.report_damage("trials", "belongs to no known program or machine")
        elif known:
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
    for row in source.select("programs"):
        kept = next(target.select("programs", "WHERE key = ?", row["key"]), None)
        if kept is None:
            target.insert("programs", as_stored(kept := row), replaces=True)
        if len(kept["names"]) != len(row["names"]):
            raise Error(
                f"the database {source.path} or {target.path} is damaged: they disagree about the "
                f"blocks and buffers of {row['name']}."
            )
        names[row["key"]] = row["names"], kept["names"]
    winners = {row["trial"]: row for row in source.select("winners")}
    # A winner of the source has already beaten the source's other trials. So it competes only with
    # the target's best trial, which is looked up before anything is copied.
    to_beat = {n: target.best_trials(w["program"], w["machine"], 1) for n, w in winners.items()}
    for row in source.select("trials", "ORDER BY id"):
        if row["program"] not in names:
            source.report_damage("trials", "belongs to no known program")
            continue
        trial, (source_names, target_names) = {**row, "id": None}, names[row["program"]]
        if source_names != target_names:
            trace = source.stored_trace(row["trace"])
            trial |= as_columns(with_names(trace, source_names, target_names))
        added += target.add_trial(as_stored(trial))
        if (winner := winners.get(row["id"])) and all(
            winner[k] == row[k] for k in ("program", "machine")
        ):
            digests[row["id"]] = trial["digest"]
    if len(digests) < len(winners):
        source.report_damage("winners", "names a trial that is not there")
    (newest,) = next(target.rows("SELECT max(id) FROM trials"))
    for number, digest in digests.items():
        winner = winners[number]
        if all(winner["latency"] <= best["latency"] for best in to_beat[number]):
            query = f"SELECT id FROM trials {OF_TRACE}"
            (found,) = target.rows(query, winner["program"], winner["machine"], digest)
            winner |= {"trial": found["id"], "newest_trial": newest}
            target.insert("winners", winner, replaces=True)
            where = winner["program"], winner["machine"]
            target.change(f"DELETE FROM explanations {OF_PROGRAM}", *where)
            for explanation in list(source.select("explanations", OF_PROGRAM, *where)):
                target.insert("explanations", as_stored(explanation))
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
                    for row in source.select(table):
                        target.insert(table, as_stored(row))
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
                    if not best:
                        database.change(f"DELETE FROM explanations {OF_PROGRAM}", *where)
        if removed and not is_dry:
            database.change("VACUUM")
    return removed
