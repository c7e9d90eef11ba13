"""Sweeps: their files, results, resuming and reports, and comparing two of them."""

import csv
import json
import sqlite3
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from support import ROOT, is_alive, run_cli, wait_for

import tilewright as tw
from tilewright.scheduler.measuring import timing
from tilewright.scheduler.reports import plots
from tilewright.scheduler.reports.report_data import ReportData
from tilewright.scheduler.sweeps import progress as sweep_progress
from tilewright.scheduler.sweeps.point_worker import time_beside_baselines
from tilewright.scheduler.sweeps.points import read_sweep
from tilewright.scheduler.sweeps.results import EMPTY_ROW, Results, completed

SWEEP = """
db = "records.db"
baselines = ["numpy", "same.py", "other.py"]
trials = 3

[[programs]]
program = "matmul:k=8"
shapes = [{ m = 8, n = 16 }, { m = 16, n = 16 }]

[[programs]]
program = "=product.py"
grid = { n = [6] }
trials = 0
timeout = 4
schedules = ["refused.py", "dies.py", "hangs.py", "reordered.py"]
"""
FILES = {
    "=product.py": """
@T.prim_func
def main(a: T.handle, b: T.handle, c: T.handle):
    n = T.int32()
    A, B, C = T.match_buffer(a, (n, 4)), T.match_buffer(b, (4, 5)), T.match_buffer(c, (n, 5))
    for i, j, k in T.grid(n, 5, 4):
        with T.block("dot"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = 0.0
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]
""",
    "same.py": "def baseline(a, b):\n    return (b.T @ a.T).T\n",
    "other.py": "def baseline(a, b):\n    return abs(a @ b)\n",
    "refused.py": "def schedule(sch):\n    sch.get_block('<b>absent</b>')\n",
    "dies.py": "import os\ndef schedule(sch):\n    os.kill(os.getpid(), 9)\n",
    "hangs.py": "import time\ndef schedule(sch):\n    time.sleep(60)\n",
    "reordered.py": "def schedule(sch):\n    sch.reorder(*sch.get_loops('dot')[::-1])\n",
}
same_worker = pytest.mark.xdist_group("sweep")


def write_sweep(folder, text=SWEEP):
    """Writes a sweep file and the files that it names, and returns its path."""
    for name, content in {**FILES, "sweep.toml": text}.items():
        (folder / name).write_text(content)
    return folder / "sweep.toml"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """The folder and the results of one run of ``SWEEP``, which several tests share."""
    path = write_sweep(tmp_path_factory.mktemp("sweep"))
    return path.parent, tw.sweep(path, progress=False)


@same_worker
def test_a_sweep_continues_past_failed_points(swept):
    rows = swept[1].rows
    assert [(row["schedule"], row["status"], row["trials"]) for row in rows] == [
        *[("tuned", "ok", 3)] * 2,
        ("predicted", "ok", 0),
        ("refused.py", "error", 0),
        ("dies.py", "crash", 0),
        ("hangs.py", "timeout", 0),
        ("reordered.py", "ok", 0),
    ]
    assert "refused.py, line 2" in rows[3]["message"]
    assert "sch.reorder(" in rows[6]["code"]
    for row in (row for row in rows if row["status"] == "ok"):
        assert 0 < row["low"] <= row["latency"] <= row["high"]
        assert row["untimed_baselines"] == {"other.py": "its result differs from the program's"}
        fastest = min(row["baselines"][name]["latency"] for name in ("numpy", "same.py"))
        assert row["ratio"] == fastest / row["latency"]


@same_worker
def test_results_as_a_table_json_and_csv(swept):
    folder, results = swept[0] / "sweep-results", swept[1]
    assert tw.target("cpu").machine in str(results)
    stored = json.loads((folder / "results.json").read_text())
    assert (stored["version"], stored["rows"]) == (2, results.rows)
    with (folder / "results.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    assert (lines[1]["option m"], float(lines[1]["latency"])) == ("16", results.rows[1]["latency"])
    assert lines[1]["numpy version"] == stored["versions"]["numpy"]
    assert lines[2]["program"] == "'=product.py:n=6"


@same_worker
def test_trials_are_valid_t4(swept, extras):
    schema = Path(
        extras["PYTHONPATH"].split(":")[0], "kernel_tuner/schema/T4/1.0.0/results-schema.json"
    )
    trials = json.loads((swept[0] / "sweep-results" / swept[1].rows[0]["t4"]).read_text())
    jsonschema.validate(trials, json.loads(schema.read_text()))
    assert [trial["invalidity"] for trial in trials["results"]] == ["correct"] * 3


@same_worker
def test_the_report_in_a_browser(swept, extras, tmp_path):
    hostile = "<script>alert(1)</script> $x^$ <img src=x>"
    (db := tmp_path / "<b>.db").write_bytes((swept[0] / "records.db").read_bytes())
    with sqlite3.connect(db) as connection:
        for table in ("trials", "winners", "rooflines"):
            connection.execute(f"UPDATE {table} SET machine = ?", [hostile])
        connection.execute("UPDATE programs SET name = ?", [hostile])
    tw.report(page := tmp_path / "report.html", db=db)
    browser = [sys.executable, ROOT / "tests/scheduler/in_a_browser.py", page]
    seen = json.loads(subprocess.check_output(browser, env=extras, timeout=120))
    assert (seen["events"], seen["foreign"], seen["overflows"]) == ([page.as_uri()], 0, False)
    assert len({name for name, _ in seen["figures"]}) == 6
    assert [name for name, is_whole in seen["figures"] if not is_whole] == []
    assert hostile in seen["text"]
    assert "<b>absent</b>" in seen["text"]
    assert seen["selected"].strip() == swept[1].rows[0]["code"].strip()


def row_count(db, table):
    """Returns the number of rows in a table, which may not exist yet."""
    try:
        return sqlite3.connect(db).execute(f"SELECT count(*) FROM {table}").fetchone()[0]
    except sqlite3.OperationalError:
        return 0


def test_a_killed_sweep_resumes_and_a_finished_one_is_not_repeated(tmp_path, capsys, db):
    path = write_sweep(
        tmp_path, 'trials = 12\n[[programs]]\nprogram = "gemv:k=64"\ngrid.m = [32, 48]'
    )
    code = "import sys, tilewright as tw; tw.sweep(sys.argv[1], db=sys.argv[2], progress=False)"
    with subprocess.Popen([sys.executable, "-c", code, path, db]) as process:
        while row_count(db, "trials") < 14 and process.poll() is None:
            time.sleep(0.01)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        process.kill()
    assert children
    wait_for(lambda: not any(map(is_alive, children)))
    status, out, progress = run_cli(capsys, "sweep", path, "--db", db, "--json")
    assert (status, row_count(db, "trials")) == (0, 24)
    assert [row["trials"] for row in json.loads(out)["rows"]] == [12, 12]
    assert "1 of 2 points are on record" in progress
    assert (progress.count(" left"), "\r" in progress) in {(1, False), (2, False)}
    assert run_cli(capsys, "sweep", path, "--db", db, "--json")[1] == out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("trials = 3", "trails = 3", "Did you mean 'trials'"),
        ("trials = 3", "trials = true", "trials must be an integer"),
        ("trials = 3", "seconds = nan", "seconds must be a number"),
        ("trials = 3", "trials = ", "line 4"),
        ("trials = 3", "targets = ['gpu']", "unknown target 'gpu'"),
        ("trials = 3", "targets = []", "targets is an empty list"),
        ('"numpy"', '"nunpy"', "Did you mean 'numpy'"),
        ("same.py", "dies.py", "must define a function baseline"),
        ("m = 16", "mm = 16", "program 1: matmul:k=8,mm=16,n=16: matmul: unknown option"),
        ("m = 16", "m = 8", "is listed twice"),
        ("m = 16", "m = 1.5", "m must be a size"),
        ("m = 16", "m = 1000000000", "the limit is"),
        ("n = [6]", "", "program 2: =product.py: give n values"),
        ("hangs.py", "absent.py", "absent.py"),
        ("n = [6]", ",".join(f"{c} = {list(range(1, 100))}" for c in "abcde"), "limit is 10,000"),
        ("n = [6]", "n = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_the_whole_file_is_checked_before_anything_runs(old, new, message, tmp_path, capsys):
    status, out, error = run_cli(capsys, "sweep", write_sweep(tmp_path, SWEEP.replace(old, new)))
    assert (status, out) == (2, "")
    assert message in error
    assert not (tmp_path / "records.db").exists()


def test_case_line_endings_and_a_byte_order_mark_do_not_matter(tmp_path):
    def keys():
        return [point.key({}) for point in read_sweep(path).points]

    path = write_sweep(tmp_path)
    clean, typed = keys(), SWEEP.replace("matmul", "MatMul").replace("baselines", "Baselines")
    for name, text in {**FILES, path.name: typed.replace("numpy", "NumPy")}.items():
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    assert keys() == clean
    path.write_text(SWEEP, "utf-16")
    with pytest.raises(tw.Error, match="'utf-8' codec"):
        keys()


def test_the_example_file_is_valid(tmp_path):
    text = (ROOT / "examples/sweep.toml").read_text().replace(', "torch"', "")
    assert len(read_sweep(write_sweep(tmp_path, text)).points) == 20


def results_with(*times):
    """Returns results with a point for each latency, its noise, and its baseline's latency."""
    rows = []
    for n, (latency, noise, baseline) in enumerate(times):
        row = {"program": f"p{n}", "target": "cpu", "schedule": "tuned", "options": {}, "gflops": 1}
        row |= {"latency": latency, "low": latency - noise, "high": latency + noise, "status": "ok"}
        rows.append(EMPTY_ROW | row | {"baselines": {"numpy": {"latency": baseline}}})
    return Results("sweep", {}, rows)


def test_only_changes_beyond_noise_are_regressions(tmp_path, capsys):
    old = results_with(*[(1, 0.01, 1)] * 7)
    new = results_with(
        (1.3, 0.01, 1), (1.3, 0.4, 1), (1.03, 0.001, 1), (1.3, 0.01, 1.3), (0.5, 0.01, 1), (1, 0, 1)
    )
    new.rows[5] |= {"status": "crash", "message": "the worker died"}
    changes = tw.compare_sweeps(old, new)
    found = changes.regressions, changes.improvements, changes.notes
    assert [[line[:2] for line in lines] for lines in found] == [["p0", "p5"], ["p4"], ["p3", "p6"]]
    for name, results in {"old": old, "new": new}.items():
        (tmp_path / name).write_text(results.to_json())
    assert run_cli(capsys, "compare", tmp_path / "old", tmp_path / "new")[:2] == (1, f"{changes}\n")
    assert run_cli(capsys, "compare", tmp_path / "old", tmp_path / "old")[0] == 0
    with pytest.raises(tw.Error, match="no point in common"):
        tw.compare_sweeps(old, results_with())


def test_a_point_with_no_trial_is_not_called_tuned(tmp_path, db):
    path = write_sweep(
        tmp_path, 'seconds = 1e-6\n[[programs]]\nprogram = "gemv:k=8"\ngrid.m = [4, 8]'
    )
    with pytest.warns(RuntimeWarning) as caught:
        results = tw.sweep(path, db=db, progress=False)
    # On a busy machine, a point may also be flagged as unstable.
    caught = [warning for warning in caught if "no candidate" in str(warning.message)]
    for row, warning in zip(results.rows, caught, strict=True):
        assert (row["requested"], row["trials"]) == ("tuned", 0)
        assert row["schedule"] == row["origin"] == "predicted"
        assert str(warning.message).startswith(f"{row['program']} on cpu, predicted: no candidate")
        assert str(warning.message) in str(results)
    assert "tuned" not in str(results).partition("\n\n")[0]
    tuned = Results("", {}, [row | {"schedule": "tuned"} for row in results.rows])
    assert str(tw.compare_sweeps(tuned, results)).count("it was tuned, and is predicted") == 2


STEADY, DISTURBED = [1, 1, 1.2], [1, 1, 26]


def timed_row(monkeypatch, name, *attempts):
    """Returns the row of a point whose attempts give these turns, and how many were not needed."""
    left = list(attempts)
    monkeypatch.setattr(timing, "time_turns", lambda *_: left.pop(0))
    row = {"program": name, "target": "cpu", "schedule": "tuned", "status": "ok", "options": {}}
    baselines = dict.fromkeys(["numpy", "torch"][: len(attempts[0]) - 1])
    return completed(row | time_beside_baselines(None, baselines) | {"gflops": 1}), len(left)


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [
        ([[STEADY, [2, 2, 2]]] * 3, (2, False, 2)),
        ([[DISTURBED, [70, 70, 70]], [STEADY, [2, 2, 2]], None], (2, False, 1)),
        ([[STEADY, [2, 70, 200]], [STEADY, [2, 2, 2]], None], (2, False, 1)),
        ([[STEADY, [2, 2, 2], [3, 9, 90]], None], (2, False, 1)),
        ([[DISTURBED, [7, 7, 7]], [[1, 1, 3], [5, 5, 5]], [DISTURBED, [6, 6, 6]]], (5, True, 0)),
        ([[DISTURBED], [STEADY], None], (None, False, 1)),
    ],
)
def test_an_unstable_point_is_timed_again(attempts, expected, monkeypatch):
    row, unused = timed_row(monkeypatch, "p", *attempts)
    assert (row["ratio"], row["unstable"], unused) == expected


def test_an_unstable_point_is_flagged_and_counts_nowhere(monkeypatch):
    turns = {"a": [STEADY, [8] * 3], "b": [STEADY, [0.5] * 3], "c": [DISTURBED, [70] * 3]}
    rows = [timed_row(monkeypatch, name, *[own] * 3)[0] for name, own in turns.items()]
    new = Results("sweep", {}, rows)
    assert "geometric mean ratio 2.00, lowest 0.50" in str(new)
    assert "±1250% unstable" in str(new)
    quicker = {"latency": 0.1, "low": 0.1, "high": 0.1}
    old = Results("sweep", {}, [row | quicker for row in rows])
    for changes in (tw.compare_sweeps(old, new), tw.compare_sweeps(new, old)):
        assert [line[0] for line in changes.regressions + changes.improvements] == ["a", "b"]
        assert "c on cpu, tuned is not compared, since it is unstable: ±1250%" in changes.notes[0]
    (figure,) = plots.ratios(ReportData([], rows, {}, {}, {}))
    axes = figure.axes[0]
    assert axes.get_xscale() == "log"
    assert [sorted(bar.get_bbox().intervalx) for bar in axes.patches] == [[1, 8], [0.5, 1], [1, 70]]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_redrawn_only_in_a_terminal(is_terminal, monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=iter(range(1000)).__next__)
    monkeypatch.setattr(sweep_progress, "time", clock)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    shown = sweep_progress.SweepProgress("models", 0, 2, 100, is_shown=True)
    for name in ("first", "second"):
        shown.start_point(50)
        for _ in range(50):
            shown.add_second()
        shown.finish_point(name)
    shown.close()
    text = capsys.readouterr().err
    assert ("\r" in text, "second\n" in text) == (is_terminal, True)
    if not is_terminal:
        assert text.count("\n") == 6
        assert "models: 31%, 00:32 so far, 01:11 left, point 1 of 2\n" in text
