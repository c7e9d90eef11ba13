"""Tests that run scripts under mpiexec, as a user would."""

import json
import sqlite3
import subprocess
import sys
import time

import pytest
from support import ROOT

from tilewright.targets.mpi.runtime.spawned import find_mpiexec


def mpiexec(count, *arguments):
    command = [find_mpiexec(), "-n", str(count), sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, check=False)


@pytest.mark.parametrize(("grid", "count"), [("5", 5), ("2x1x3", 6)])
def test_collectives_match_numpy(grid, count):
    done = mpiexec(count, ROOT / "tests/targets/mpi/ranks/collectives.py", grid)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == f"gathered (3, {4 * count})\n" * count


def test_every_rank_gets_the_kernel_and_the_errors(db):
    done = mpiexec(2, ROOT / "tests/targets/mpi/ranks/launched.py", db)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "done\n" * 2)


@pytest.mark.parametrize(
    ("how", "message"), [("raises", "as asked"), ("exits", "rank 1 has ended"), ("killed", "")]
)
def test_a_rank_that_ends_ends_the_job(how, message):
    done = mpiexec(3, ROOT / "tests/targets/mpi/ranks/failing.py", how)
    assert done.returncode != 0
    assert message in done.stderr
    assert time.time() - float(done.stdout.split()[0]) < 10


def test_trials_run_on_other_ranks_while_rank_0_writes_the_records(db):
    options = ["--spread", "--trials", 5, "--db", db, "--json"]
    done = mpiexec(3, "-m", "tilewright", "tune", "matmul:m=32,n=32,k=32", *options)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["trials"] == 5
    with sqlite3.connect(db) as records:
        assert records.execute("SELECT count(latency) FROM trials").fetchone() == (5,)


def test_example():
    done = mpiexec(4, ROOT / "examples/mpi_shards.py")
    assert (done.returncode, done.stdout) == (0, "It matches NumPy.\n"), done.stderr
