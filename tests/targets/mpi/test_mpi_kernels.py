"""Tests of kernels on ranks that this process spawns."""

import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import catalogue
import numpy as np
import pytest
import unusual_programs
from support import assert_matches_reference, chain, is_alive, program, random_inputs

import tilewright as tw
from benchmarks.correctness.schedule_fuzzing.sharding import failure_of
from tilewright.targets import registry

pytestmark = pytest.mark.xdist_group("ranks")
ONES = np.ones((10, 14), "float32")


@pytest.fixture(scope="module", autouse=True)
def stop_the_ranks():
    yield
    for count in (2, 6):
        tw.target(f"mpi:{count}").close()


@pytest.mark.parametrize("spec", catalogue.RAGGED)
def test_workload(spec):
    workload = tw.workloads.from_spec(spec)
    catalogue.assert_matches_numpy(spec, tw.compile(workload, "mpi:2x3"), random_inputs(workload))


@pytest.mark.parametrize("name", unusual_programs.UNUSUAL_PROGRAMS)
def test_odd_program(name):
    odd = tw.parse(unusual_programs.UNUSUAL_PROGRAMS[name][0])
    unusual_programs.assert_matches_numpy(name, tw.compile(odd, "mpi:2"), random_inputs(odd))


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_shardings(first):
    assert [f for seed in range(first, first + 10) if (f := failure_of(seed * 7, "mpi:2x3"))] == []


@pytest.mark.parametrize("panels", [1, 3])
@pytest.mark.parametrize("spec", ["int8_matmul_add:m=5,n=7,k=11", "dense_gelu:m=5,n=7,k=11"])
def test_an_epilogue_fused_into_a_distributed_reduction_counts_once(spec, panels):
    sch = tw.Schedule(tw.workloads.from_spec(spec))
    block, epilogue = sch.get_child_blocks("root")
    sch.fuse_blocks(block, epilogue)
    i, _, k = sch.get_loops(block)
    sch.distribute(i, [0])
    sch.distribute(k, [1])
    sch.stream(k, panels)
    assert_matches_reference(sch, "mpi:2x3")


def test_an_in_out_argument_and_a_scalar_with_more_ranks_than_terms():
    text = """
@T.prim_func
def main(X: T.Buffer((4, 2), "int32"), scale: T.int32, Y: T.Buffer((4,), "int32")):
    for i, k in T.grid(4, 2):
        Y[i] += X[i, k] * scale
"""
    sch = tw.Schedule(tw.parse(text))
    sch.distribute(sch.get_loops("Y")[1], [0, 1])
    y = np.arange(4, dtype="int32")
    tw.compile(sch, "mpi:2x3")(np.ones((4, 2), "int32"), 5, y)
    assert y.tolist() == [10, 11, 12, 13]


def test_shards_stay_on_the_ranks():
    kernel = tw.compile(chain(), "mpi:2")
    once = kernel.local(kernel.shard("X", ONES))
    assert (kernel.local(once).numpy() == 7).all()
    assert (once.numpy() == 3).all()
    with pytest.raises(tw.TargetError, match=r'kernel\.shard\("X", array\)'):
        kernel.local(ONES)
    with pytest.raises(tw.TargetError, match="must not overlap"):
        kernel.local(once, once)
    other = tw.Schedule(chain())
    other.shard("X", 1 - kernel.layout["X"].grid_axes.index((0,)), [0])
    with pytest.raises(tw.TargetError, match="its shard on rank 0 is another part"):
        tw.compile(other, "mpi:2").local(once)


def test_tuning_records_plans_and_kernels_and_keeps_a_pinned_layout(db):
    sch = tw.Schedule(tw.workloads.matmul(48, 64, 80))
    sch.shard("C", dim=1, grid_axes=[0])
    result = tw.tune(sch, "mpi:2", trials=8, db=db, progress=False)
    assert (result.trials, result.failures) == (8, {})
    assert result.kernel.layout["C"].grid_axes == ((), (0,))
    with sqlite3.connect(db) as records:
        assert set(records.execute("SELECT space FROM trials")) == {("cpu",), ("mpi",)}
    assert (
        tw.compile(sch.mod, "mpi:2", db=db).source("plan").split("\n")[1:]
        == result.kernel.source("plan").split("\n")[1:]
    )


def rank_pids(target):
    return target.rank_group.call_all("process", [()] * target.grid.count)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_is_named_and_the_next_call_starts_anew(rank):
    slow = program("X[2] Y[2]", "", ("sum", "i=2, k=2000000000R", "Y[i] += X[i]", "Y[i] = 0.0"))
    sch, target = tw.Schedule(slow), tw.target("mpi:2")
    sch.distribute(sch.split(sch.get_loops("sum")[0], [2, 1])[0], [0])
    kernel, pids = tw.compile(chain(), target), rank_pids(target)
    shards, start = kernel.shard("X", ONES), time.monotonic()
    threading.Timer(0.5, os.kill, [pids[rank], signal.SIGKILL]).start()
    # Rank 1 is killed in the middle of a call, and rank 0 between calls.
    busy = tw.compile(sch, target, check=False) if rank else time.sleep(1.5)
    with pytest.raises(tw.TargetError, match=f"rank {rank} was killed"):
        busy(np.ones(2, "float32")) if busy else kernel(ONES)
    assert time.monotonic() - start < 10
    assert not any(map(is_alive, pids))
    with pytest.raises(tw.TargetError, match="were lost"):
        kernel.local(shards)
    assert (kernel(ONES) == 3).all()


def test_a_rank_that_raises_is_named():
    target = tw.target("mpi:2")
    kernel, pids = tw.compile(chain(), target), rank_pids(target)
    with pytest.raises(tw.TargetError, match="rank 1 raised ValueError"):
        kernel.run_on_ranks([[ONES[:5], None], [ONES[:1], None]])
    assert not any(map(is_alive, pids))


def test_ranks_leave_no_shared_memory_behind():
    target = tw.target("mpi:2")
    tw.compile(tw.workloads.matmul(8, 8, 8), target)
    lines = Path(f"/proc/{rank_pids(target)[0]}/maps").read_text().splitlines()
    shared = [line for line in lines if "/dev/shm/" in line]
    assert shared
    assert all(line.endswith("(deleted)") for line in shared)


def descendants(pid):
    children = "".join(f.read_text() for f in Path(f"/proc/{pid}/task").glob("*/children")).split()
    return [found for child in map(int, children) for found in (child, *descendants(child))]


@pytest.mark.parametrize("has_started", [False, True])
def test_ranks_end_with_a_killed_script(has_started):
    start = "print(tw.target('mpi:2').rank_group.call_all('process', [(), ()]), flush=True)"
    command = [sys.executable, "-c", f"import tilewright as tw; {start}; input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        assert not has_started or script.stdout.readline()
        # The launcher, its proxy and two ranks.
        while len(pids := descendants(script.pid)) < 4:
            assert script.poll() is None
            time.sleep(0.05)
        script.kill()
    deadline = time.monotonic() + 30
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_alive, pids))


def test_timings_from_another_kind_of_machine_are_kept_apart(db, monkeypatch):
    own, other = tw.target("cpu"), tw.target("cpu:isa=sse2")
    target, claimed = registry.target, threading.Lock()

    def on_the_first_worker_another(text):
        is_worker = threading.current_thread() is not threading.main_thread()
        return other if is_worker and claimed.acquire(blocking=False) else target(text)

    monkeypatch.setattr(registry, "target", on_the_first_worker_another)
    with ThreadPoolExecutor(2) as executor:
        result = tw.tune(chain(), own, trials=6, db=db, progress=False, executor=executor)
    assert result.trials == 6
    with sqlite3.connect(db) as records:
        found = set(records.execute("SELECT machine, space FROM trials"))
        assert found == {(own.machine, "cpu"), (other.machine, None)}
        assert records.execute("SELECT machine FROM winners").fetchall() == [(own.machine,)]
