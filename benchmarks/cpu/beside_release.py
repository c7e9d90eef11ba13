"""Times kernels that were compiled with no trials, beside those of an earlier revision.

Each revision compiles and runs in a process of its own, and the two take turns.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tilewright as tw

_ROUNDS, _SECONDS_PER_TURN, _SECONDS_UNTIL_IDLE = 25, 0.08, 0.02


def _inputs(program: tw.Program) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    inputs = [argument for argument in program.arguments if argument.role == "input"]
    return [(3 * rng.standard_normal(a.shape)).astype(a.dtype) for a in inputs]


def serve(target: str) -> None:
    """Compiles each workload that is named on standard input. An empty line asks for a turn."""
    for line in sys.stdin:
        if spec := line.strip():
            program, start = tw.workloads.from_spec(spec), time.perf_counter()
            kernel = tw.compile(program, target)
            seconds, originals = time.perf_counter() - start, _inputs(program)
        else:
            # Where an array lies in memory moves the speed, so each turn has new copies.
            inputs, times = [array.copy() for array in originals], []
            while len(times) < 3 or sum(times) < _SECONDS_PER_TURN:
                start = time.perf_counter()
                kernel(*inputs)
                times.append(time.perf_counter() - start)
            seconds = min(times)
        time.sleep(_SECONDS_UNTIL_IDLE)
        print(json.dumps(seconds), flush=True)


def _ask(server: subprocess.Popen, request: str) -> float:
    print(request, file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def main() -> None:
    # A server runs as a plain script under another revision, which has no `benchmarks` package.
    from benchmarks.releases import FIRST_RELEASE, environment_of

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="such as gemv:m=1000; by default the twelve")
    parser.add_argument("--revision", default=FIRST_RELEASE)
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    command = [sys.executable, __file__, "--serve", options.target]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    print(f"{tw.target(options.target).machine}\n")
    print(f"| Workload | Now | Speed ÷ {options.revision}'s | Compiling now | Compiling then |")
    print("|---" * 5 + "|")
    ratios = []
    with (
        tempfile.TemporaryDirectory() as ours,
        tempfile.TemporaryDirectory() as theirs,
        subprocess.Popen(command, env=environment_of(None, Path(ours)), **pipes) as new,
        subprocess.Popen(
            command, env=environment_of(options.revision, Path(theirs)), **pipes
        ) as old,
    ):
        for spec in options.workloads or tw.workloads.CATALOGUE:
            compiling = " | ".join(f"{_ask(server, spec):.1f} s" for server in (new, old))
            turns = [(_ask(new, ""), _ask(old, "")) for _ in range(_ROUNDS)]
            ratios.append(statistics.median(then / now for now, then in turns))
            latency = statistics.median(now for now, _ in turns) * 1e6
            print(f"| `{spec}` | {latency:,.1f} µs | {ratios[-1]:.2f} | {compiling} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.3f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    if "--serve" in sys.argv:
        serve(sys.argv[-1])
    else:
        main()
