"""Tests that run scripts under mpiexec, as a user would."""

import json
import sqlite3
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from clusters import under
from support import ROOT

from benchmarks.mpi.hosts import on_this_host
from tilewright.targets.mpi.runtime.transport import post

RANKS = ROOT / "tests/targets/mpi/ranks"


def mpiexec(count, *arguments, mpi="mpich"):
    return on_this_host(mpi, count).run(sys.executable, *arguments, timeout=180)


@pytest.mark.parametrize(
    ("mpi", "grid", "count", "piece_bytes"),
    [
        under("mpich", "5", 5, 7),
        under("mpich", "2x1x3", 6, 1 << 30),
        under("openmpi", "3", 3, 40),
    ],
)
def test_collectives_match_numpy(mpi, grid, count, piece_bytes):
    script = RANKS / "in_pieces.py", piece_bytes, RANKS / "collectives.py"
    done = mpiexec(count, *script, grid, mpi=mpi)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == f"gathered (3, {4 * count})\n" * count


@pytest.mark.parametrize(("mpi", "piece_bytes"), [under("mpich", 1 << 30), under("openmpi", 5000)])
def test_every_rank_gets_the_kernel_and_the_errors(mpi, piece_bytes, db):
    done = mpiexec(2, RANKS / "in_pieces.py", piece_bytes, RANKS / "launched.py", db, mpi=mpi)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "done\n" * 2)


def test_no_piece_of_a_long_message_overflows_a_32_bit_count():
    def note(piece, *_):
        return piece.ctypes.data, piece.size

    untouched, comm = np.empty(3 << 28, np.float32), SimpleNamespace(Isend=note, Irecv=note)
    for messages in ([(untouched, 1)], []), ([], [(untouched, 1)]):
        starts, counts = np.transpose(post(comm, *messages))
        assert counts.max() < 2**31
        assert (counts.sum(), starts[0]) == (untouched.nbytes, untouched.ctypes.data)
        assert (np.diff(starts) == counts[:-1]).all()


@pytest.mark.parametrize(
    ("mpi", "how", "message"),
    [
        under("mpich", "raises", "as asked"),
        under("mpich", "exits", "rank 1 has ended"),
        under("mpich", "killed", ""),
        under("openmpi", "raises", "as asked"),
        under("openmpi", "killed", "rank 1 "),
    ],
)
def test_a_rank_that_ends_ends_the_job(mpi, how, message):
    done = mpiexec(3, RANKS / "failing.py", how, mpi=mpi)
    assert done.returncode != 0
    assert message in done.stderr
    assert how == "killed" or "killed or crashed" not in done.stderr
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
