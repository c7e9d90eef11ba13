"""Tests the tuning database at large sizes, and when the processes that write it are killed.

    python -m benchmarks.database.stress COMMAND

sizes    times a report over 100,000 trials, and a look-up among 1,000,000
kills    sends SIGKILL at random moments of tuning and sweeping

The large databases repeat one real run's trials under other keys, with made-up latencies.
"""

import argparse
import os
import random
import shutil
import signal
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import tilewright as tw
from tilewright.scheduler.building.known_schedules import recorded_traces

COMMAND = str(Path(sys.executable).with_name("tilewright"))
# Installed as sitecustomize.py, this appends each trial's id to a plain file once the tuner has
# recorded the trial. After a kill, every id in that file must be in the database.
TRIAL_LOGGER = """
import os, sys
class ImportHook:
    def find_spec(self, name, path, target=None):
        if name == "tilewright.scheduler.search.tuning_run":
            from tilewright.scheduler.records.trials import Records
            add = Records.add
            def add_and_log(self, *arguments):
                trial = add(self, *arguments)
                with open(os.environ["FINISHED_TRIALS"], "a") as file:
                    file.write(f"{trial.id}\\n")
                return trial
            Records.add = add_and_log
sys.meta_path.insert(0, ImportHook())
"""


def write_large_database(source: Path, path: Path, programs: int, each: int) -> None:
    """Copies the database ``source``, and adds ``each`` made-up trials for each of ``programs``.

    The first program keeps its real key, so that it can be looked up.
    """
    shutil.copy(source, path)
    with closing(sqlite3.connect(path)) as db, db:
        db.row_factory, rng = sqlite3.Row, random.Random(0)
        program, trials = (
            [dict(row) for row in db.execute(f"SELECT * FROM {table}")]
            for table in ("programs", "trials")
        )
        for number in range(programs):
            key = f"{number:064x}" if number else program[0]["key"]
            scale = rng.uniform(1, 50) if number else 1
            sizes = {"operations": program[0]["operations"] * scale, "key": key}
            row = program[0] | sizes | {"bytes": program[0]["bytes"] * scale**0.5}
            db.execute(
                f"REPLACE INTO programs VALUES ({','.join('?' * len(row))})", [*row.values()]
            )
            copies = (
                trial
                | {"id": None, "program": key, "digest": f"{rng.getrandbits(256):064x}"}
                | {"latency": trial["latency"] * scale * rng.lognormvariate(0.5, 0.3)}
                for trial in rng.choices(trials, k=each)
            )
            placeholders = ",".join("?" * len(trials[0]))
            db.executemany(
                f"INSERT INTO trials VALUES ({placeholders})", ([*t.values()] for t in copies)
            )


def sizes(folder: Path) -> None:
    """Times a report and a look-up on large databases."""
    program, target, large = tw.workloads.matmul(96, 96, 96), tw.target("cpu"), folder / "large.db"
    tw.tune(program, trials=16, db=folder / "real.db", progress=False)
    for programs in (10, 400, 10_000):
        write_large_database(folder / "real.db", large, programs, 100_000 // programs)
        start, page = time.monotonic(), folder / "report.html"
        subprocess.run(
            [COMMAND, "report", "--db", large, "-o", page], check=True, capture_output=True
        )
        spent, size = time.monotonic() - start, page.stat().st_size / 1e6
        print(f"| Report, 100,000 trials of {programs:,} programs | {spent:.1f} s, {size:.1f} MB |")
    write_large_database(folder / "real.db", large, 2, 500_000)
    times = []
    for _ in range(21):
        start = time.perf_counter()
        assert recorded_traces(program, target, large)
        times.append(time.perf_counter() - start)
    found = f"{statistics.median(times) * 1e3:.1f} ms; the slowest of 21, {max(times) * 1e3:.1f} ms"
    print(f"| Opening 1,000,000 trials and looking up the best | {found} |")


def kills(folder: Path, count: int) -> None:
    """Kills tuning runs and sweeps at random moments, and checks the database after each."""
    rng, db, log = random.Random(0), folder / "tuning.db", folder / "finished"
    (folder / "sitecustomize.py").write_text(TRIAL_LOGGER)
    shapes = "[[programs]]\nprogram = 'matmul:n=40,k=24'\ngrid.m = " + str(list(range(8, 108)))
    (folder / "sweep.toml").write_text(f"trials = 8\n{shapes}")
    environment = {**os.environ, "PYTHONPATH": str(folder), "FINISHED_TRIALS": str(log)}
    log.touch()
    for number in range(count):
        task = ["sweep", "sweep.toml"] if number % 2 else ["tune", "matmul:m=48,n=56,k=40"]
        before = log.stat().st_size
        with subprocess.Popen(
            [COMMAND, *task, "--db", db], cwd=folder, env=environment, stderr=subprocess.DEVNULL
        ) as process:
            # Start-up is mostly imports, with nothing to lose, so four in five kills wait for a
            # trial to finish first.
            deadline = time.monotonic() + (rng.uniform(0, 6) if number % 5 == 4 else 60)
            while log.stat().st_size == before and time.monotonic() < deadline:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 1) ** 2)
            assert process.poll() is None
            workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            for pid in [*map(int, workers), process.pid]:
                os.kill(pid, signal.SIGKILL)
        finished = set(map(int, log.read_text().split()))
        subprocess.run([COMMAND, "db", "list", "--db", db], check=True, capture_output=True)
        with closing(sqlite3.connect(db)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)
            assert finished <= {n for (n,) in connection.execute("SELECT id FROM trials")}
    print(f"| {count} SIGKILLs | Intact each time, with all {len(finished)} finished trials |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("sizes", "kills"))
    parser.add_argument("--kills", type=int, default=50)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sizes(Path(folder)) if options.command == "sizes" else kills(Path(folder), options.kills)


if __name__ == "__main__":
    main()
