"""The ``tilewright`` command: its output, its errors and its startup."""

import json
import subprocess
import sys

import pytest
from support import run_cli, script

SMALL = "matmul:m=24,n=32,k=16"


def test_tune_then_show_and_run_its_schedule(capsys, db, tmp_path):
    status, out, progress = run_cli(capsys, "tune", SMALL, "--trials", 3, "--db", db, "--json")
    result = json.loads(out)
    assert (status, result["trials"], result["checked"], result["origin"]) == (0, 3, True, "tuned")
    assert "3 trials" in progress
    assert run_cli(capsys, "show", SMALL, "--db", db, "--as", "schedule")[1] == result["schedule"]
    (tmp_path / "best.py").write_text(result["schedule"])
    out = run_cli(capsys, "run", SMALL, "--schedule", tmp_path / "best.py")[1]
    assert "NumPy's speed" in out
    assert "Schedule: given." in out


def test_show_and_targets(capsys):
    assert "T.sblock" in run_cli(capsys, "show", SMALL)[1]
    assert ".text" in run_cli(capsys, "show", SMALL, "--as", "asm")[1]
    assert "vector registers" in run_cli(capsys, "targets")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "matmull"], "Did you mean 'matmul'"),
        (["run", "matmul:mm=3"], "unknown option"),
        (["run", "matmul:m=three"], "three"),
        (["run", "matmul:dtype=flot32"], "'float32'"),
        (["run", "absent.py"], "absent.py"),
        (["run", "bad.py"], "bad.py, line 6"),
        (["run", SMALL, "--target", "gpu"], "unknown target"),
        (["run", SMALL, "--schedule", "steps.py"], "steps.py, line 2: get_loops"),
        (["tune", SMALL, "--trials", "0"], "trials must be a positive integer"),
        (["tunes"], "Did you mean 'tune'"),
    ],
)
def test_a_mistake_exits_with_2_and_its_cause(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.py").write_text(script("X[4] Y[4]", "", ("b", "i=4", "Y[i] = Z[i]")))
    (tmp_path / "steps.py").write_text("def schedule(sch):\n    sch.get_loops('nothing')\n")
    status, out, error = run_cli(capsys, *arguments)
    assert (status, out) == (2, "")
    assert message in error


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tilewright", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "tune" in done.stdout
    assert not {"tvm", "numpy", "xgboost"} & set(done.stderr.split())
