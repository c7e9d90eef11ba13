"""Everything that earlier releases stored still opens.

``tests/formats/write.py`` made each of the sample folders in ``tests/formats/``.
"""

import json
import math
import re
import shutil
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest
from support import ROOT, assert_matches_reference, output_of, random_inputs, run_cli

import tilewright as tw
from tilewright.scheduler.building.known_schedules import recorded_traces
from tilewright.scheduler.sweeps.results import read_results
from tilewright.targets.mpi.runtime.spawned import find_mpiexec

LAYER = tw.workloads.dense_gelu(m=6, n=20, k=12)
INPUTS = X, W, BIAS = random_inputs(LAYER)
DENSE = X.astype(float) @ W.T + BIAS
EXPECTED = DENSE * (1 + np.vectorize(math.erf)(DENSE / math.sqrt(2))) / 2


@pytest.fixture(params=sorted(ROOT.glob("tests/formats/[0-9]*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    """A copy of one sample folder, since opening a file may migrate it."""
    return shutil.copytree(request.param, tmp_path / "stored")


def test_the_database_lists_merges_and_reports_all_that_it_held(stored, db, capsys):
    expected = json.loads((stored / "listing.json").read_text())
    assert run_cli(capsys, "db", "merge", stored / "tuning.db", "--db", db)[0] == 0
    for path in (stored / "tuning.db", db):
        listed = json.loads(run_cli(capsys, "db", "list", "--json", "--db", path)[1])
        assert [{key: new[key] for key in expected[0]} for new in listed] == expected
    tw.report(stored / "report.html", db=stored / "tuning.db")
    trials = sum(group["trials"] for group in expected)
    assert f"{trials} trials" in (page := (stored / "report.html").read_text())
    assert "3 sweep points" in page


@pytest.mark.parametrize("number", range(3), ids=["cpu", "vulkan", "mpi"])
def test_a_program_finds_its_winner_which_still_works(stored, number):
    row = json.loads((stored / "results.json").read_text())["rows"][number]
    target, db = tw.target(row["target"]), stored / "tuning.db"
    with closing(sqlite3.connect(db)) as connection, connection:
        for table in ("trials", "winners"):
            move = f"UPDATE {table} SET machine = ? WHERE machine = ?"
            connection.execute(move, (target.machine, row["machine"]))
    winner = tw.Schedule.from_trace(LAYER, recorded_traces(LAYER, target, db)[0])
    assert str(winner.trace) == row["code"]
    np.testing.assert_allclose(tw.compile(winner, target)(*INPUTS), EXPECTED, atol=1e-5)
    if target.kind == "mpi":
        target.close()


def test_the_trace_replays_as_data_and_as_code(stored, capsys):
    sch = tw.Schedule.from_trace(LAYER, (stored / "trace.json").read_text())
    assert str(sch.trace) == (stored / "trace.txt").read_text()
    assert tw.Schedule.from_trace(LAYER, (stored / "trace.txt").read_text()).trace == sch.trace
    assert_matches_reference(sch)
    file = (stored / "trace.txt").rename(stored / "trace.py")
    shown = run_cli(capsys, "show", "dense_gelu:m=6,n=20,k=12", "--schedule", file)[1]
    assert shown.strip() == sch.mod.script().strip()


def test_the_model_ranks_the_trials_that_it_learned_from(stored, capsys):
    status, out, _ = run_cli(
        capsys, "model", "eval", "--db", stored / "tuning.db", "--model", stored / "model.ubj"
    )
    assert status == 0
    # A model of an older space has lost its features, and then ranks as the estimate does.
    scores = dict(re.findall(r"\| (model|analytic estimate) \| ([\d.]+)", out))
    assert float(scores["model"]) > 0.5 or scores["model"] == scores["analytic estimate"]


@pytest.mark.parametrize("kind", ["cpu", "vulkan"])
def test_an_export_runs(stored, kind):
    kernel = tw.load_kernel(stored / kind)
    assert kernel.is_checked
    np.testing.assert_allclose(kernel(*INPUTS), EXPECTED, atol=1e-5)


@pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/formats/*/lookup_*")), ids=lambda p: p.name
)
def test_an_export_checks_its_indices(folder):
    kernel, table, y = tw.load_kernel(folder), np.arange(4, dtype="float32"), np.zeros(5, "float32")
    kernel(table, np.array([3, 1, 2], "int32"), y)
    assert y.tolist() == [3, 3, 1, 1, 2]
    with pytest.raises(tw.TargetError, match="Table"):
        kernel(table, np.array([3, 4, 2], "int32"), y)


@pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/formats/*/constants_*")), ids=lambda p: p.name
)
def test_an_export_holds_its_constants(folder):
    a = np.arange(12, dtype="float32").reshape(3, 4)
    np.testing.assert_array_equal(tw.load_kernel(folder)(a), a @ np.arange(20).reshape(4, 5))


def test_the_exports_ask_for_no_more_than_any_x86_cpu_has(stored):
    for kind in ("cpu", "mpi"):
        manifest = (stored / kind / "manifest.json").read_text()
        assert set(re.findall(r'"isa": "(\w+)"', manifest)) == {"sse2"}


def test_an_mpi_export_runs(stored):
    np.savez(stored / "inputs", *INPUTS)
    code = (
        "import os, numpy as np, tilewright as tw\n"
        "np.save(f'out{os.getpid()}', tw.load_kernel('mpi')(*np.load('inputs.npz').values()))"
    )
    output_of(find_mpiexec(), "-n", 2, sys.executable, "-c", code, cwd=stored)
    results = list(map(np.load, stored.glob("out*.npy")))
    np.testing.assert_allclose(results, [EXPECTED] * 2, atol=1e-5)


def test_a_batch_and_a_sweeps_results_are_read(stored, db):
    assert tw.read_batch(LAYER, stored / "batch", db=db) == {"ok": 2}
    text = (stored / "results.json").read_text()
    (later := stored / "later.json").write_text(text.replace('"ok"', '"crash"', 1))
    changes = tw.compare_sweeps(stored, later)
    assert (changes.compared, len(changes.regressions)) == (3, 1)


def test_a_sweeps_results_tell_the_requested_schedule_from_the_one_used():
    rows = read_results(ROOT / "tests/formats/sweeps/results_2.json").rows
    rows += read_results(ROOT / "tests/formats/1").rows[:1]
    assert [(row["requested"], row["schedule"], row["origin"]) for row in rows] == [
        ("tuned", "tuned", "tuned"),
        ("tuned", "predicted", "predicted"),
        ("predicted", "predicted", "predicted"),
        ("tuned", "tuned", None),
    ]
