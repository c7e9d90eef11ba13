"""What tuning and calling cost, apart from the kernels themselves. Linux only."""

import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.scheduler.search.evolution import Search
from tilewright.scheduler.spaces.rules import space_for


def resident_bytes(process: Path) -> int:
    """The memory of a process and its descendants."""
    try:
        pages = int((process / "statm").read_text().split()[1])
        lists = [file.read_text() for file in process.glob("task/*/children")]
    except OSError:
        return 0
    return pages * 4096 + sum(resident_bytes(Path("/proc", c)) for c in " ".join(lists).split())


def tuning(program: tw.Program, seconds: float) -> tuple[int, float, int]:
    """The trials, the seconds taken and the peak memory of one run."""
    samples, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.25):
            samples.append(resident_bytes(Path("/proc/self")))

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        result = tw.tune(program, seconds=seconds, db=Path(folder, "tuning.db"), progress=False)
        done.set()
        return result.trials, time.monotonic() - start, max(samples)


def ranked_per_second(program: tw.Program) -> float:
    space, rng = space_for(program, tw.target()), np.random.default_rng(0)
    search = Search(space, 0)
    for vector in space.sample(rng, 200):
        search.observe(vector, 1 + rng.random())
    search.propose(1)
    return 384 / min(timeit.repeat(lambda: search.scores(space.sample(rng, 384)), number=1))


def call_overhead(threads: bool) -> float:
    sch = tw.Schedule(tw.workloads.matmul(2, 2, 2))
    if threads:
        sch.parallel(sch.get_loops("matmul")[0])
    kernel, arrays = tw.compile(sch), [np.ones((2, 2), np.float32) for _ in range(3)]
    return statistics.median(timeit.repeat(lambda: kernel(*arrays), number=10_000)) / 10_000


def main() -> None:
    command = [Path(sys.executable).with_name("tilewright"), "--help"]
    helps = timeit.repeat(
        lambda: subprocess.run(command, capture_output=True, check=True), number=1
    )
    cube = tw.workloads.matmul(512, 512, 512)
    trials, spent, _ = tuning(cube, 30)
    _, short, memory = tuning(tw.workloads.matmul(), 10)
    rows = {
        "Trials per second, matmul 512³, start-up included": f"{trials / spent:.1f}",
        "Candidates ranked per second, matmul": f"{ranked_per_second(cube):,.0f}",
        "Ranked per second, convolution": f"{ranked_per_second(tw.workloads.conv_relu()):,.0f}",
        "Peak memory tuning matmul 1024³, workers included": f"{memory / 1e9:.2f} GB",
        "One call of a 2³ matmul": f"{call_overhead(False) * 1e6:.1f} µs",
        "The same with a parallel loop": f"{call_overhead(True) * 1e6:.1f} µs",
        "`tilewright --help`": f"{statistics.median(helps):.2f} s",
        "Time taken for `seconds=30`, and for `seconds=10`": f"{spent:.1f} s, {short:.1f} s",
    }
    print(f"{tw.target().machine}\n\n| Measure | Result |\n|---|---|")
    print("\n".join(f"| {name} | {value} |" for name, value in rows.items()))


if __name__ == "__main__":
    main()
