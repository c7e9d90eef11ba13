"""Cuts a link or kills a host's ranks in the middle of a job, and reports how the job ends.

    python -m benchmarks.mpi.failures [--timeout SECONDS] [WORD ...]

The words select among the scenes, as in ``openmpi cut``. The hosts are those of ``hosts.py``.
"""

import argparse
import itertools
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmarks.mpi.hosts import MPIS, Hosts, Launcher

_STEPS_BEFORE_THE_FAULT = 2
_SECONDS_TO_START = 240
_SECONDS_OF_PATIENCE = 30
"""A job that outlasts the timeout by this much counts as hanging."""
_SECONDS_TO_LINGER = 15
_WORK = """
import sys
import numpy as np
import tilewright as tw
from tilewright.cli import main
from tilewright.scheduler.records.trials import Records

work, db = sys.argv[1:]
add = Records.add

def announcing(records, trace, space, *rest):
    trial = add(records, trace, space, *rest)
    # While a script tunes the kernels of local programs, it makes no use of its ranks.
    uses_ranks = work == "spread" or space == "mpi"
    print("finished\\n" + "progress\\n" * uses_ranks, end="", flush=True)
    return trial

Records.add = announcing
if work == "call":
    sch = tw.Schedule(tw.workloads.matmul(64, 64, 64))
    sch.distribute(sch.get_loops("matmul")[0], [0])
    sch.shard("B", 0, [0])
    kernel, ones = tw.compile(sch, "mpi:2", db=db, check=False), np.ones((64, 64), "float32")
    while (kernel(ones, ones) == 64).all():
        print("progress\\n", end="", flush=True)
else:
    how = "--spread --trials 2000" if work == "spread" else "--target mpi:2 --trials 20"
    sys.exit(main(["tune", "matmul:m=64,n=64,k=64", "--db", db, *how.split()]))
"""


class Scene(NamedTuple):
    mpi: str
    way: str
    """``launched`` under mpiexec, or ``spawned`` by a plain script that has a host file."""
    work: str
    """``call`` a kernel again and again, ``tune`` on an MPI target, or tune with ``spread``."""
    fault: str
    """``cut`` host 1's link, ``kill`` its ranks, or ``crash`` it, which does both and more."""


SCENES = [
    Scene(*words)
    for words in itertools.product(
        MPIS, ("launched", "spawned"), ("call", "tune", "spread"), ("cut", "kill", "crash")
    )
    # Only a launcher spreads trials. A script that tunes replaces killed ranks, and goes on.
    if words[1:3] != ("spawned", "spread") and words[1:] != ("spawned", "tune", "kill")
]


@dataclass(frozen=True)
class Aftermath:
    status: int | None
    """The job's exit status, or None if it hangs."""
    seconds: float
    """From the fault to the end of the job."""
    output: str
    left_behind: list[str]
    """The command lines of the processes that remain on either host."""
    finished: int
    """How many trials the job had finished."""
    stored: list[str]
    """The status of each trial in the database."""


def _command_line(pid: int) -> str:
    return subprocess.run(["ps", "-o", "args=", str(pid)], capture_output=True, text=True).stdout


def play(hosts: Hosts, launcher: Launcher, work: str, fault: str, timeout: int) -> Aftermath:
    """Starts a job, lets the fault strike host 1 once the work is under way, and watches."""
    db, log, both = hosts.folder / "trials.db", hosts.folder / "log", range(2)
    before = {pid for host in both for pid in hosts.pids(host)}
    variables = launcher.environment | {"TILEWRIGHT_MPI_TIMEOUT": str(timeout)}
    with log.open("w") as file:
        command = [*launcher.prefix, sys.executable, "-c", _WORK, work, db]
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        job = subprocess.Popen(command, env=variables, **streams)
    deadline = time.monotonic() + _SECONDS_TO_START
    while log.read_text().count("progress\n") < _STEPS_BEFORE_THE_FAULT:
        if job.poll() is not None or time.monotonic() > deadline:
            raise OSError(f"the job did not get under way:\n{log.read_text()}")
        time.sleep(0.1)
    start = time.monotonic()
    if fault != "kill":
        hosts.cut(1)
    if fault != "cut":
        hosts.kill(1, only_ranks=fault == "kill")
    while job.poll() is None and time.monotonic() < start + timeout + _SECONDS_OF_PATIENCE:
        time.sleep(0.05)
    ended, text = time.monotonic(), log.read_text()
    output, finished = re.sub("(progress|finished)\n", "", text), text.count("finished\n")
    found = Aftermath(job.poll(), ended - start, output, [], 0, [])
    while left := {pid for host in both for pid in hosts.pids(host)} - before:
        if time.monotonic() > ended + _SECONDS_TO_LINGER:
            found = replace(found, left_behind=list(map(_command_line, left)))
            break
        time.sleep(0.1)
    job.kill()
    job.wait()
    if work == "call":
        return found
    with closing(sqlite3.connect(db)) as records:
        stored = [status for (status,) in records.execute("SELECT status FROM trials")]
    return replace(found, finished=finished, stored=stored)


def aftermath_of(scene: Scene, timeout: int) -> Aftermath:
    with Hosts(2, rate=1e9) as hosts:
        launcher = (hosts.launcher if scene.way == "launched" else hosts.script)(scene.mpi)
        return play(hosts, launcher, scene.work, scene.fault, timeout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--timeout", type=int, default=3)
    parser.add_argument("--verbose", action="store_true", help="print all of each job's output")
    options = parser.parse_args()
    for scene in (scene for scene in SCENES if set(options.words) <= set(scene)):
        found = aftermath_of(scene, options.timeout)
        lines = found.output.splitlines()
        causes = lines if options.verbose else [line for line in lines if "node1" in line][:1]
        print(
            f"{' '.join(scene)}: status {found.status} after {found.seconds:.1f} s, "
            f"{found.stored.count('ok')} good trials stored of {found.finished} finished, "
            f"{len(found.left_behind)} processes left",
            *(line[:160].strip() for line in [*causes, *found.left_behind]),
            sep="\n    ",
            flush=True,
        )


if __name__ == "__main__":
    main()
