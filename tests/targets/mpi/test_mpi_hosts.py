"""Jobs on several hosts, which are network namespaces, and how they end when one is lost."""

import json
import socket
import sys
from concurrent.futures import Executor, Future

import pytest
from clusters import needs_hosts, needs_open_mpi, under, with_either_mpi
from support import ROOT, chain

import tilewright as tw
from benchmarks.mpi.failures import Scene, aftermath_of
from benchmarks.mpi.hosts import Hosts, Launcher, measured_rate
from tilewright.scheduler.measuring.executor_workers import ExecutorWorkers
from tilewright.scheduler.measuring.outcome import Outcome
from tilewright.targets.mpi.runtime.jobs.lifelines import timeout_seconds
from tilewright.targets.mpi.runtime.jobs.sockets import Listener, connect

TIMEOUT = 2
PATIENT = """
import ctypes, time, numpy as np, tilewright as tw
grid, data = tw.Grid(2), np.arange(500_000)
if grid.rank:
    ctypes.PyDLL(None).sleep(3)  # This holds the interpreter's lock, as a compiler may.
start = time.monotonic()
assert (grid.shift(data) == data).all()
if grid.rank:
    print(time.monotonic() - start)
"""


@needs_hosts
@with_either_mpi
def test_messages_between_hosts_cross_the_limited_link(mpi):
    with Hosts(2, rate=1e8) as hosts:
        assert 1e7 < measured_rate(hosts.launcher(mpi), 2 << 20) < 1e8


@needs_hosts
def test_neither_a_busy_rank_nor_a_slow_link_counts_as_lost():
    with Hosts(2, rate=1e7) as hosts:
        launcher = hosts.launcher("mpich")
        hasty = launcher.environment | {"TILEWRIGHT_MPI_TIMEOUT": str(TIMEOUT)}
        done = Launcher(launcher.prefix, hasty).run(sys.executable, "-c", PATIENT, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert float(done.stdout) > TIMEOUT


@needs_hosts
@needs_open_mpi
def test_a_script_uses_the_hosts_of_a_host_file():
    with Hosts(2) as hosts:
        script = ROOT / "tests/targets/mpi/ranks/spawning.py"
        done = hosts.script("openmpi").run(sys.executable, script, timeout=120)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)[:2] == [[0, 1], 2]


@needs_hosts
@pytest.mark.parametrize(
    ("mpi", "way", "work", "fault"),
    [
        under("openmpi", "launched", "call", "cut"),
        under("mpich", "spawned", "tune", "cut"),
        under("mpich", "launched", "spread", "crash"),
    ],
)
def test_a_lost_host_ends_the_job_and_costs_no_trial(mpi, way, work, fault):
    found = aftermath_of(Scene(mpi, way, work, fault), TIMEOUT)
    assert found.status not in (0, None)
    assert "rank 1 on node1 cannot be reached: its host has not answered for 2 s" in found.output
    assert found.seconds < TIMEOUT + 20
    assert found.left_behind == []
    assert set(found.stored) <= {"ok"}
    assert len(found.stored) >= found.finished >= 2 * (work != "call")


def test_trials_that_end_together_with_a_failed_worker_are_still_reported():
    class EveryOtherFails(Executor):
        submitted = 0

        def submit(self, *_):
            future, self.submitted = Future(), self.submitted + 1
            if self.submitted % 2:
                future.set_exception(OSError("gone"))
            else:
                future.set_result(Outcome("ok", 1.0))
            return future

    workers = ExecutorWorkers(EveryOtherFails(), chain(), tw.target("cpu"), float("inf"))
    reported = []
    with pytest.raises(tw.TargetError, match="gone"):
        reported.extend(key for key, _ in workers.measure([(n, None) for n in range(20)], 1.0))
    assert sorted(reported) == list(range(1, 20, 2))


def test_a_listener_admits_only_those_who_know_the_secret():
    with Listener(is_public=False) as listener, socket.socket(socket.AF_UNIX) as silent:
        invitation = listener.invitation
        silent.connect(f"\0{invitation.unix_name}")
        with pytest.raises(OSError, match="does not know this job's secret"):
            connect(invitation._replace(secret="a guess"), 1)
        with connect(invitation, 2) as ours:
            label, theirs = listener.accepted.get(timeout=10)
            ours.send(b"x")
            assert (label, theirs.recv(1)) == (2, b"x")
            theirs.close()
        assert listener.accepted.empty()
    assert invitation.port == 0


@pytest.mark.parametrize("text", ["1", "2.5", "soon", "-3"])
def test_a_bad_timeout_is_named(text, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_MPI_TIMEOUT", text)
    with pytest.raises(tw.TargetError, match="TILEWRIGHT_MPI_TIMEOUT must be a whole number"):
        timeout_seconds()
