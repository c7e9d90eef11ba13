"""Measures the MPI target. Run it from the repository root, on an otherwise idle machine.

mpiexec -n 2 python -m benchmarks.mpi.ranks speed   against one thread, and mpi4py with NumPy
python -m benchmarks.mpi.ranks predictions   predicted against measured times on two ranks
python -m benchmarks.mpi.ranks bounds        simulated words moved, against the lower bound
python -m benchmarks.mpi.ranks memory        a rank's peak memory over gathers and over calls
python -m benchmarks.mpi.ranks fuzz          random shardings of random programs, on real ranks
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.correctness.schedule_fuzzing.sharding import AXES, failure_of
from benchmarks.mpi.rank_cases import chain_of_gathers, lower_bound
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.building.checks import Check
from tilewright.scheduler.measuring import timing
from tilewright.scheduler.search import over_ranks
from tilewright.scheduler.search.budget import Budget
from tilewright.scheduler.search.job import Job
from tilewright.targets.mpi.runtime.transport import wait

SIZE, ROUNDS = 2048, 15


def speed(options: argparse.Namespace, db: Path) -> None:
    from mpi4py import MPI

    comm, program = MPI.COMM_WORLD, tw.workloads.matmul(SIZE, SIZE, SIZE)
    tune = partial(tw.tune, seconds=options.seconds, db=db, progress=False)
    sch, target = tw.Schedule(program), tw.target("mpi:2,threads=1")
    for name in "ABC":
        sch.shard(name, dim=0, grid_axes=[0])
    alone = None if comm.rank else tune(program, "cpu:threads=1").kernel
    result = tune(sch, target)
    a, b = np.random.default_rng(0).random((2, SIZE, SIZE), "float32")
    own_a, own_b, gathered = result.kernel.shard("A", a), result.kernel.shard("B", b), b.copy()

    def with_numpy() -> np.ndarray:
        comm.Allgather(own_b, gathered)
        return own_a @ gathered

    np.testing.assert_allclose(result.kernel.local(own_a, own_b), with_numpy(), rtol=1e-4)
    calls = {
        "Ours, two ranks": lambda: result.kernel.local(own_a, own_b),
        "Ours, one thread": lambda: alone and alone(a, b),
        "mpi4py and NumPy, two ranks": with_numpy,
    }
    rounds = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            samples = []
            for _ in range(3):
                # The idle rank sleeps, and then both start together.
                wait([comm.Ibarrier()], lambda: None)
                comm.Barrier()
                start = time.perf_counter()
                call()
                seconds = time.perf_counter() - start
                wait([comm.Ibarrier()], lambda: time.sleep(0.01))
                samples.append(comm.allreduce(seconds, MPI.MAX))
            rounds[name].append(min(samples))
    ours, one, theirs = medians = list(map(statistics.median, rounds.values()))
    if comm.rank == 0:
        print(f"{target.machine}\n\n{result.schedule.trace}")
        for name, seconds in zip(rounds, medians, strict=True):
            print(f"| {name} | {timing.format_seconds(seconds)} |")
        print(f"\nEfficiency {one / ours / 2:.1%}; {theirs / ours:.2f} times NumPy's speed")


def predictions(options: argparse.Namespace, db: Path) -> None:
    """Times every plan, and compares with the estimates that the tuner has after calibrating."""
    print("| Program | Plans | Fastest | Slowest | Median error | First pick / best |")
    target = over_ranks.with_records(tw.target("mpi:2,threads=1"), db)
    for spec in ("m=1024,n=1024,k=1024", "m=4096,n=512,k=512", "m=128,n=256,k=16384"):
        program = tw.workloads.from_spec(f"matmul:{spec}")
        job = Job(
            Check(program, {}, None), target, Budget(None, options.seconds), db, 0, progress=False
        )
        space = over_ranks.PlanTuner(job, target).calibrated_space()
        values, timers = Reference(program).guarded_arguments().values, []
        for number in range(len(space.candidates)):
            kernel = target.build(program, scheduled_func(space.build(np.array([number]))))
            target.warm_up(kernel, values)
            timers.append(partial(target.time, kernel, values))
        measured = np.array(timing.side_by_side(timers, 15))
        error = np.median(np.abs(space.estimates / measured - 1))
        ends = " | ".join(map(timing.format_seconds, (measured.min(), measured.max())))
        regret = measured[space.first_pick] / measured.min()
        print(f"| `{spec}` | {len(timers)} | {ends} | {error:.0%} | {regret:.2f} |", flush=True)


def bounds(options: argparse.Namespace, db: Path) -> None:
    counts = (64, 96, 256, 1000, 1024, 4096)
    print(f"Simulated\n\n| Matmul | {' | '.join(map(str, counts))} | Longest planning |")
    for sizes in ((16384,) * 3, (262144, 1024, 1024), (1024, 1024, 262144), (32768, 32768, 512)):
        program, ratios, longest = tw.workloads.matmul(*sizes), [], 0.0
        for ranks in counts:
            start = time.perf_counter()
            ratios.append(f"{tw.simulate(program, ranks).words / lower_bound(sizes, ranks):.2f}")
            longest = max(longest, time.perf_counter() - start)
        print(
            "|",
            "x".join(map(str, sizes)),
            "|",
            " | ".join(ratios),
            f"| {longest:.1f} s |",
            flush=True,
        )


def memory(options: argparse.Namespace, db: Path) -> None:
    target, x = tw.target("mpi:2"), np.ones((1024, 1024), "float32")

    def resident() -> str:
        pid = target.rank_group.call_all("process", [(), ()])[0]
        status = Path(f"/proc/{pid}/status").read_text()
        return f"{int(status.split('VmHWM:')[1].split()[0]) / 1000:.1f} MB"

    print("| Gathers | Calls | Planned peak | Peak resident memory of rank 0 |")
    for count, calls in ((3, 10), (10, 10), (10, 1000)):
        target.close()
        kernel = tw.compile(chain_of_gathers(count, len(x)), target, db=db)
        shards = kernel.shard("X", x)
        for _ in range(calls):
            kernel.local(shards)
        planned = kernel.plan.script(0).peak_bytes / 1e6
        print(f"| {count} | {calls} | {planned:.1f} MB | {resident()} |", flush=True)


def fuzz(options: argparse.Namespace, db: Path) -> None:
    seeds = range(options.first, options.first + options.sequences)
    failures = 0
    for seed in seeds:
        if failure := failure_of(seed, list(AXES)[seed % len(AXES)]):
            print(failure, flush=True)
            failures += 1
    print(f"{failures} of {len(seeds)} sequences failed")


def main() -> None:
    commands = {f.__name__: f for f in (speed, predictions, bounds, memory, fuzz)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("--seconds", type=float, default=60, help="for each tuning")
    parser.add_argument("--sequences", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        commands[options.command](options, Path(folder, "tuning.db"))


if __name__ == "__main__":
    main()
