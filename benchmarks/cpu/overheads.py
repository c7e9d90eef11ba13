"""Measures the time and memory of tuning, and the overhead of a call. Linux only."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.memory import sampled_memory
from tilewright.scheduler.search.evolution import EvolutionarySearch
from tilewright.scheduler.spaces.target_rules import space_for


def tuning_costs(program: tw.Program, seconds: float) -> tuple[int, float, int]:
    """Tunes a program, and returns the trial count, the seconds taken and the peak memory."""
    with tempfile.TemporaryDirectory() as folder, sampled_memory() as samples:
        start = time.monotonic()
        result = tw.tune(program, seconds=seconds, db=Path(folder, "tuning.db"), progress=False)
        return result.trials, time.monotonic() - start, max(samples)


def ranked_per_second(program: tw.Program) -> float:
    """Returns how many candidates the cost model ranks a second, after 200 made-up trials."""
    space, rng = space_for(program, tw.target()), np.random.default_rng(0)
    search = EvolutionarySearch(space, 0)
    for vector in space.sample(rng, 200):
        search.observe(vector, 1 + rng.random())
    search.propose(1)
    return 384 / min(timeit.repeat(lambda: search.scores(space.sample(rng, 384)), number=1))


def call_overhead(is_parallel: bool) -> float:
    """Returns the seconds of one call to a kernel that does almost nothing."""
    sch = tw.Schedule(tw.workloads.matmul(2, 2, 2))
    if is_parallel:
        sch.parallel(sch.get_loops("matmul")[0])
    kernel, arrays = tw.compile(sch), [np.ones((2, 2), np.float32) for _ in range(3)]
    return statistics.median(timeit.repeat(lambda: kernel(*arrays), number=10_000)) / 10_000


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    command = [Path(sys.executable).with_name("tilewright"), "--help"]
    help_times = timeit.repeat(lambda: subprocess.check_output(command), number=1)
    cube = tw.workloads.matmul(512, 512, 512)
    trials, spent, _ = tuning_costs(cube, 30)
    _, short, memory = tuning_costs(tw.workloads.matmul(), 10)
    rows = {
        "Trials per second, matmul 512³, start-up included": f"{trials / spent:.1f}",
        "Candidates ranked per second, matmul": f"{ranked_per_second(cube):,.0f}",
        "Ranked per second, convolution": f"{ranked_per_second(tw.workloads.conv_relu()):,.0f}",
        "Peak memory tuning matmul 1024³, workers included": f"{memory / 1e9:.2f} GB",
        "One call of a 2³ matmul": f"{call_overhead(False) * 1e6:.1f} µs",
        "The same with a parallel loop": f"{call_overhead(True) * 1e6:.1f} µs",
        "`tilewright --help`": f"{statistics.median(help_times):.2f} s",
        "Time taken for `seconds=30`, and for `seconds=10`": f"{spent:.1f} s, {short:.1f} s",
    }
    print(f"{tw.target().machine}\n\n| Measure | Result |\n|---|---|")
    print("\n".join(f"| {name} | {value} |" for name, value in rows.items()))


if __name__ == "__main__":
    main()
