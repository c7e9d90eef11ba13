"""Whole runs: workers, failures, records and interruptions."""

import math
import os
import re
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import chain, is_alive, random_inputs, run_python, wait_for

import tilewright as tw
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.building.checks import Check
from tilewright.scheduler.measuring import local_workers
from tilewright.scheduler.measuring.outcome import Outcome
from tilewright.scheduler.measuring.processes import WorkerProcess
from tilewright.scheduler.records.trials import Records, Trial
from tilewright.scheduler.search.budget import Budget
from tilewright.scheduler.search.job import Job
from tilewright.scheduler.search.leaderboard import Leaderboard
from tilewright.scheduler.spaces.cpu.space import CpuSpace
from tilewright.targets.cpu.target import CpuTarget

SCRIPT = """
import sys
import tilewright as tw
result = tw.tune(tw.workloads.matmul(48, 48, 48), seconds=600, db=sys.argv[1])
print("trials", result.trials)
"""


def query(db, sql):
    with closing(sqlite3.connect(db)) as connection:
        return connection.execute(sql).fetchall()


def descendants(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return children + [other for child in children for other in descendants(child)]


def start_tuning(tmp_path, db):
    """Starts a script with no ``__main__`` guard, and waits for its first few trials.

    Returns its process, and the process ids of its workers.
    """
    (tmp_path / "run.py").write_text(SCRIPT)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # If the tests run as a shell's background job, the child would inherit an ignored SIGINT.
    options["preexec_fn"] = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen([sys.executable, tmp_path / "run.py", db], **options)
    wait_for(lambda: db.exists() and query(db, "PRAGMA user_version") != [(0,)])
    wait_for(lambda: len(query(db, "SELECT id FROM trials")) >= 3)
    workers = descendants(process.pid)
    assert len(workers) > 2
    return process, workers


def test_a_killed_run_leaves_no_worker_and_resumes(tmp_path, db):
    process, workers = start_tuning(tmp_path, db)
    process.kill()
    process.communicate()
    wait_for(lambda: not any(map(is_alive, workers)))
    before = query(db, "SELECT id, trace FROM trials")
    workload = tw.workloads.matmul(48, 48, 48)
    result = tw.tune(workload, trials=10, db=db)
    after = query(db, "SELECT id, trace FROM trials")
    assert (result.trials, result.failures) == (10, {})
    assert (after[: len(before)], len(after)) == (before, len(before) + 10)
    a, b = random_inputs(workload)
    np.testing.assert_allclose(result.kernel(a, b), a @ b, atol=1e-5)
    assert tw.compile(workload, db=db).source("asm") == result.kernel.source("asm")


def test_ctrl_c_returns_the_best_so_far(tmp_path, db):
    process, workers = start_tuning(tmp_path, db)
    process.send_signal(signal.SIGINT)
    out, progress = process.communicate(timeout=120)
    assert process.returncode == 0
    assert int(out.split()[1]) >= 2
    assert re.search(r"GFLOP/s, \d+ s left", progress)
    assert "\r" not in progress
    assert progress.count("\n") < 10
    wait_for(lambda: not any(map(is_alive, workers)))


class FaultyKernel(tw.Kernel):
    def __init__(self, program, action):
        super().__init__(program.name, program.arguments)
        self._action = action

    def _run(self, values, sizes):
        self._action()


class FaultyTarget(CpuTarget):
    """A target that fails in the way that a function's ``fault`` attribute names."""

    def build_candidate(self, program, func, pieces):
        fault = func.attrs.get("fault")
        if fault == "compile":
            raise tw.TargetError("as asked")
        if fault == "internal":
            raise KeyError("a slip")
        if fault == "crash":
            return FaultyKernel(program, lambda: os.kill(os.getpid(), signal.SIGKILL))
        if fault == "timeout":
            return FaultyKernel(program, lambda: time.sleep(600))
        return (
            FaultyKernel(program, lambda: None) if fault == "wrong" else self.build(program, func)
        )

    def warm_up(self, kernel, values):
        pass


def test_each_failure_has_its_class_and_costs_one_trial(monkeypatch):
    monkeypatch.setattr(local_workers, "SECONDS_FOR_A_FIRST_RUN", 3)
    workload, faults = chain(), ["ok", "compile", "crash", "ok", "wrong", "timeout", "ok"]
    jobs = {str(n): workload.func.with_attr("fault", fault) for n, fault in enumerate(faults)}
    with local_workers.LocalWorkers(workload, FaultyTarget({}), time.monotonic() + 300) as workers:
        workers.check_against(Reference(workload))
        outcomes = dict(workers.measure(jobs.items(), best_so_far=1))
    assert [outcomes[key].status for key in jobs] == faults
    assert [outcomes[key].latency is not None for key in jobs] == [f == "ok" for f in faults]


def test_an_internal_error_in_a_worker_comes_with_its_traceback():
    workload = chain()
    with local_workers.LocalWorkers(workload, FaultyTarget({}), math.inf, max_workers=1) as workers:
        workers.check_against(Reference(workload))
        workers._workers[0].process.kill()  # One that dies while it starts is replaced.
        with pytest.warns(RuntimeWarning, match=r"(?s)Traceback.*in build.*KeyError: 'a slip'"):
            outcome = workers.retime("key", workload.func.with_attr("fault", "internal"), 1)
    assert (outcome.status, "a slip" in outcome.message) == ("crash", True)


def test_a_suspended_worker_is_off_the_cpu_and_keeps_its_time():
    worker = WorkerProcess()
    try:
        worker.ask(dict, (), 300)
        worker.has_started(300)
        due, status = worker.due, Path(f"/proc/{worker.process.pid}/status")
        with worker.suspended():
            wait_for(lambda: "(stopped)" in status.read_text())
        assert worker.due > due
        assert worker.answer(math.inf) is None
    finally:
        worker.stop()


class FailingAgain(local_workers.Measurer):
    """Times every candidate alike at first, and fails with one status whenever it times again."""

    def __init__(self, status):
        self.status, self.retimed = status, 0

    def check_against(self, reference):
        pass

    def measure(self, jobs, best_so_far):
        return [(key, Outcome("ok", 1.0)) for key, _ in jobs]

    def retime(self, key, func, best_so_far):
        self.retimed += 1
        return Outcome(self.status, message="as asked")


def search_with(measurer, db):
    workload, target = tw.workloads.matmul(16, 16, 16), tw.target("cpu")
    job = Job(Check(workload, {}, None), target, Budget(3, None), db, seed=0, progress=False)
    return job.search(partial(CpuSpace, workload, target), measurer)


@pytest.mark.parametrize("status", ["crash", "timeout", "compile", "wrong"])
def test_only_a_wrong_result_erases_a_good_timing(status, db, recwarn):
    run = search_with(measurer := FailingAgain(status), db)
    erased = measurer.retimed if status == "wrong" else 0
    assert 1 <= measurer.retimed <= 6
    assert query(db, "SELECT count(latency), count(*) FROM trials") == [(3 - erased, 3)]
    assert len(run.winners) == 3 - erased
    assert ["as asked" in str(w.message) for w in recwarn] == [True] * (
        status in ("crash", "wrong")
    )


def test_a_recorded_trace_that_no_longer_applies_is_dropped_with_a_warning(db):
    stale = tw.Schedule(chain())
    stale.compute_inline("scale")
    with Records(db, tw.workloads.matmul(16, 16, 16), tw.target("cpu").machine, writes=True) as old:
        old.add(stale.trace, None, {}, Outcome("ok", 0.1))
    with pytest.warns(RuntimeWarning, match=r"tuning\.db no longer applies.*scale"):
        winners = search_with(FailingAgain("timeout"), db).winners
    assert stale.trace not in [winner.trace for winner in winners]


def test_one_lucky_timing_does_not_win():
    leaderboard, truth = Leaderboard(), {1: 1.0, 2: 1.1, 3: 5.0}
    for number, first in {1: 1.0, 2: 0.9, 3: 5.0}.items():
        leaderboard.enter(Trial(number, "", {}, Outcome("ok", first)), None)
    while entry := leaderboard.next_to_retime():
        entry.timings.append(truth[entry.trial.id])
    assert [entry.trial.id for entry in leaderboard.final_order()] == [1, 2, 3]
    assert len(leaderboard[3].timings) == 1


def test_a_budget_too_short_for_a_trial_warns_and_still_returns_a_checked_kernel(db):
    with pytest.warns(RuntimeWarning, match="no candidate for main was measured.*not tuned"):
        result = tw.tune(chain(), seconds=0.001, db=db, progress=False)
    assert (result.trials, (kernel := result.kernel).origin) == (0, "predicted")
    assert kernel.is_checked
    assert kernel(np.ones((10, 14), "float32")).tolist() == [[3] * 14] * 10


def test_a_run_reads_only_the_fastest_and_the_newest_of_a_long_history(db):
    workload = tw.workloads.matmul(16, 16, 16)
    search_with(FailingAgain("timeout"), db)
    with Records(db, workload, tw.target("cpu").machine, writes=True) as records:
        (trial,), sch = records.best(1), tw.Schedule(workload)
        with records.transaction(writes=True):
            for n in range(1000):
                (copy := sch.copy()).annotate("matmul", "number", n)
                records.add(copy.trace, "cpu", trial.decisions, Outcome("ok", 2 + n))
    run = search_with(FailingAgain("timeout"), db)
    assert run.statuses == {"ok": 3}
    assert 3 < len(run.leaderboard) < 500


def test_workers_are_forked_from_one_server_that_has_no_pytorch(extras, tmp_path):
    code = """
    import os, sys, torch
    from pathlib import Path
    import tilewright as tw
    for seed in range(2):
        assert tw.tune(tw.workloads.matmul(8, 8, 8), trials=1, seed=seed, progress=False).trials
        (server,) = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
        print(server, "libtorch" in Path(f"/proc/{server}/maps").read_text())
    """
    first, second = run_python(code, env=extras | {"XDG_CACHE_HOME": str(tmp_path)}).splitlines()
    assert first == second
    assert first.endswith("False")


@pytest.mark.parametrize("budget", [{"trials": 0}, {"seconds": -1}, {"trials": 1.5}, {"seed": -1}])
def test_a_bad_budget_is_named(budget):
    with pytest.raises(tw.Error, match=next(iter(budget))):
        tw.tune(chain(), **budget)


def record(db, workload, machine, latency=1e-3):
    """Stores one trial, and returns its trace. A latency of None is a failure."""
    sch = tw.Schedule(workload)
    sch.compute_inline(sch.get_child_blocks("root")[0])
    with Records(db, workload, machine, writes=True) as records:
        records.add(sch.trace, None, {}, Outcome("ok" if latency else "wrong", latency))
    return sch.trace


def best_traces(db, workload, machine):
    with Records(db, workload, machine, writes=False) as records:
        return [records.trace_of(trial) for trial in records.best(5)]


def test_records_serve_only_their_own_machine_threads_and_shape(db):
    one, two = (tw.target(f"cpu:threads={n}").machine for n in (1, 2))
    trace = record(db, chain(), one)
    assert best_traces(db, chain(), one) == [trace]
    assert best_traces(db, chain(), two) == best_traces(db, chain(10, 15), one) == []


def test_a_wrong_candidate_is_never_the_best(db):
    record(db, chain(), "machine", latency=None)
    assert best_traces(db, chain(), "machine") == []


def test_a_file_that_is_not_a_database_is_left_as_it_was(db):
    db.write_text("my notes " * 50)
    with pytest.raises(tw.Error, match="not a database"):
        tw.tune(chain(), trials=1, db=db)
    assert db.read_text() == "my notes " * 50


def test_a_newer_format_is_refused(db):
    record(db, chain(), "machine")
    query(db, "PRAGMA user_version = 99")
    with pytest.raises(tw.Error, match="format 99"):
        tw.compile(chain(), db=db)
