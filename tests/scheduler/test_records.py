"""The database under concurrent use, damage and full disks, and the ``db`` commands."""

import json
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest
from support import chain, output_of, program, run_cli, run_python

import tilewright as tw
from tilewright.scheduler.measuring.outcome import Outcome
from tilewright.scheduler.records.trials import Records

COMMAND = [sys.executable, "-c", "import sys, tilewright.cli as c; sys.exit(c.main())"]


def record(db, workload, latencies, machine="machine", winner=None):
    """Stores a trial for each split factor in ``latencies``. A latency of None is a failure."""
    trials = {}
    with Records(db, workload, machine, writes=True) as records:
        for factor, latency in latencies.items():
            sch = tw.Schedule(workload)
            sch.split(sch.get_loops(sch.get_child_blocks("root")[0])[1], [None, factor])
            outcome = Outcome("ok" if latency else "wrong", latency)
            trials[factor] = records.add(sch.trace, None, {"factor": factor}, outcome)
        if winner:
            records.set_winner(trials[winner], latencies[winner])


def best_factors(db, workload, machine="machine"):
    """Returns the split factors of the best trials, after checking that their traces replay."""
    with Records(db, workload, machine, writes=False) as records:
        for trial in records.best(9):
            tw.Schedule.from_trace(workload, records.trace_of(trial))
        return [trial.decisions["factor"] for trial in records.best(9)]


def listed(capsys, db, *options):
    return json.loads(run_cli(capsys, "db", "list", "--db", db, "--json", *options)[1])


def test_list_counts_filters_and_escapes(db, capsys):
    record(db, chain(), {2: 0.002, 3: 0.001, 4: None})
    record(db, chain(), {2: 0.5}, "other'; DROP TABLE trials; \x1b[2J")
    found = [(g["trials"], g["failed"], g["latency"]) for g in listed(capsys, db)]
    assert found == [(3, 1, 0.001), (1, 0, 0.5)]
    assert len(listed(capsys, db, "--machine", "'; DROP", "--program", chain().key[:8])) == 1
    assert "1 ms" in (table := run_cli(capsys, "db", "list", "--db", db)[1])
    assert "\x1b" not in table
    assert (
        "Did you mean 'main'" in run_cli(capsys, "db", "list", "--db", db, "--program", "mein")[2]
    )
    assert "no database" in run_cli(capsys, "db", "list", "--db", db.with_name("typo.db"))[2]
    assert not db.with_name("typo.db").exists()


def test_merge_translates_names_keeps_winners_and_adds_nothing_twice(db, tmp_path, capsys):
    renamed = program(
        "U[10, 14] V[10, 14]",
        "Q[10, 14]",
        ("double", "i=10, j=14", "Q[i, j] = U[i, j] * 2.0"),
        ("add", "i=10, j=14", "V[i, j] = Q[i, j] + 1.0"),
    )
    record(db, chain(), {2: 3.0, 3: 4.0}, winner=2)
    record(other := tmp_path / "other.db", renamed, {3: 4.5, 4: 2.0, 5: 1.9}, winner=4)
    for added in (2, 0):
        assert run_cli(capsys, "db", "merge", other, "--db", db)[:2] == (
            0,
            f"Added {added} trials.\n",
        )
        assert best_factors(db, chain()) == best_factors(db, renamed) == [4, 5, 2, 3]
    assert "into itself" in run_cli(capsys, "db", "merge", db, "--db", db)[2]


def test_prune_keeps_the_winner(db, capsys):
    record(db, chain(), {2: 1.0, 3: 0.9, 4: None, 5: 3.0}, winner=2)
    record(db, chain(), {2: 1.0, 3: 2.0}, "elsewhere")
    prune = "db", "prune", "--db", db, "--keep", 1, "--machine", "machine"
    assert run_cli(capsys, *prune, "--dry-run")[1] == "Would remove 3 trials.\n"
    assert best_factors(db, chain()) == [2, 3, 5]
    assert run_cli(capsys, *prune)[1] == "Removed 3 trials.\n"
    assert (best_factors(db, chain()), best_factors(db, chain(), "elsewhere")) == ([2], [2, 3])


def test_two_processes_tune_into_one_file_while_it_is_reported(db, tmp_path, capsys):
    tune = [*COMMAND, "tune", "matmul:m=24,n=32,k=16", "--trials", "12", "--db", db, "--seed"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    processes, reports = [subprocess.Popen([*tune, seed], **quiet) for seed in "01"], 0
    while any(process.poll() is None for process in processes):
        if db.exists() and listed(capsys, db) and reports < 2:
            tw.report(tmp_path / "report.html", db=db)
            reports += 1
        with suppress(subprocess.TimeoutExpired):
            processes[0].wait(0.1)
    assert [process.returncode for process in processes] == [0, 0]
    assert 12 < listed(capsys, db)[0]["trials"] <= 24
    assert "def schedule(sch):" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("damage", ["cut short", "overwritten", "newer"])
@pytest.mark.parametrize("command", ["list", "prune", "merge into", "merge from", "report", "tune"])
def test_a_damaged_or_newer_file_is_named_and_left_alone(damage, command, db, tmp_path, capsys):
    good, small = tmp_path / "good.db", "matmul:m=4,n=8,k=4"
    for path in (db, good):
        record(path, tw.workloads.from_spec(small), {2: 1.0, 3: 2.0}, tw.target("cpu").machine)
    intact = db.read_bytes()
    damaged = {
        "cut short": intact[: len(intact) // 2],
        "overwritten": intact[:4096] + b"\x55" * (len(intact) - 4096),
        "newer": intact[:63] + b"\x63" + intact[64:],
    }
    db.write_bytes(damaged[damage])
    before = good.read_bytes()
    arguments = {
        "list": ["db", "list", "--db", db],
        "prune": ["db", "prune", "--keep", 0, "--db", db],
        "merge into": ["db", "merge", good, "--db", db],
        "merge from": ["db", "merge", db, "--db", good],
        "report": ["report", "--db", db, "-o", tmp_path / "report.html"],
        "tune": ["tune", small, "--trials", 1, "--db", db],
    }
    status, _, error = run_cli(capsys, *arguments[command])
    assert (status, str(db) in error) == (2, True)
    # The path is removed first, because it contains this test's name, and so the word "damaged".
    assert re.search(
        "format 99" if damage == "newer" else "malformed|damaged", error.replace(str(db), "")
    )
    assert (db.read_bytes(), good.read_bytes()) == (damaged[damage], before)


def test_a_full_disk_leaves_the_data_as_it_was(db, tmp_path):
    record(db, chain(), {2: 1.0})
    record(other := tmp_path / "other.db", chain(10, 99), dict.fromkeys(range(2, 99), 1.0))
    (page := tmp_path / "report.html").write_text("the last report")
    code = """
        import resource, sys, tilewright.cli as c, tilewright.scheduler.reports.page
        sys.stderr = sys.stdout
        for limit, command in ((int(sys.argv[1]), "db merge other.db"), (999, "report")):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
            assert c.main([*command.split(), "--db", "tuning.db"]) == 2
    """
    before = db.read_bytes()
    errors = run_python(code, len(before), cwd=tmp_path).splitlines()
    assert "tuning.db cannot be used: disk" in errors[0]
    assert "report.html cannot be written" in errors[1]
    assert (db.read_bytes(), page.read_text()) == (before, "the last report")
    assert {path.name for path in tmp_path.glob("*.*")} == {db.name, other.name, page.name}


def test_a_read_only_folder_can_be_read_and_says_why_it_cannot_be_written(tmp_path):
    (folder := tmp_path / "shelf").mkdir()
    record(db := folder / "tuning.db", chain(), {2: 1.0, 3: 2.0})
    before = db.read_bytes()
    folder.chmod(0o555)
    # Root ignores file permissions unless it drops this capability.
    as_user = ["setpriv", "--bounding-set=-dac_override"] * (os.getuid() == 0)
    assert "main" in output_of(*as_user, *COMMAND, "db", "list", "--db", db)
    prune = [*as_user, *COMMAND, "db", "prune", "--keep", "1", "--db", db]
    done = subprocess.run(prune, capture_output=True, text=True, check=False)
    folder.chmod(0o755)
    assert (done.returncode, db.read_bytes()) == (2, before)
    assert "readonly" in done.stderr


def test_the_best_is_found_through_an_index(db):
    record(db, chain(), {2: 1.0}, winner=2)
    with Records(db, chain(), "machine", writes=False) as records:
        records._db.set_trace_callback((queries := []).append)
        records.best(1)
    with closing(sqlite3.connect(db)) as connection:
        plans = [connection.execute(f"EXPLAIN QUERY PLAN {s.replace('Inf', '9')}") for s in queries]
        assert {row[3].split()[0] for plan in plans for row in plan} == {"SEARCH"}


def test_listing_and_reporting_do_not_import_tvm(db, tmp_path):
    record(db, chain(), {2: 1.0})
    code = """
        import sys, tilewright.cli as c
        for command in ("db list", "report"):
            assert c.main([*command.split(), "--db", "tuning.db"]) == 0
        print({"tvm", "xgboost"} & set(sys.modules))
    """
    assert run_python(code, cwd=tmp_path).endswith("set()\n")
    assert "sch.split(" in (tmp_path / "report.html").read_text()
    with pytest.raises(tw.Error, match="would replace the database"):
        tw.report(db, db=db)


def test_what_cannot_fit_is_refused_before_it_is_allocated(monkeypatch):
    buffers = " ".join(f"X{n}[2000000000]:float64" for n in range(5))
    with pytest.raises(tw.ProgramError, match="80,000,000,000 bytes; the limit"):
        program(buffers, "", ("b", "i=4", "X0[i] = X1[i]"))
    monkeypatch.setattr("tilewright.programs.reference.checking.usable_memory", lambda: 10**9)
    with pytest.raises(tw.ProgramError, match=r"takes about 115\.2 GB, and this process may use 1"):
        tw.tune(tw.workloads.matmul(40_000, 40_000, 40_000), trials=1)
