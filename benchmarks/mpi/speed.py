"""Times float64 products on two ranks, on shared memory and across a limited link. Needs root.

python -m benchmarks.mpi.speed libraries   beside ScaLAPACK's pdgemm and PyTorch's DTensor
python -m benchmarks.mpi.speed overlap     every plan, where transfers take as long as arithmetic
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.mpi.hosts import MPIS, Hosts, Launcher, on_this_host
from benchmarks.mpi.libraries import DTensor, Scalapack

SHAPES = {
    "square": ((2048, 2048, 2048), 0),
    "tall": ((16384, 512, 1024), 0),
    "deep": ((512, 1024, 16384), 1),
}
"""The sizes m, n and k, and the dimension along which A is cut. B and C are cut by rows."""
ROUNDS = 11
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    # The libraries allocate in every call. This spares them the page faults of fresh memory.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
}


def pinned(shape: str) -> "tw.Schedule":
    sizes, a_dim = SHAPES[shape]
    sch = tw.Schedule(tw.workloads.matmul_f64(*sizes))
    for name, dim in (("A", a_dim), ("B", 0), ("C", 0)):
        sch.shard(name, dim, [0])
    return sch


def _seconds(call: Callable[[], object]) -> float:
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    start = time.perf_counter()
    call()
    return MPI.COMM_WORLD.allreduce(time.perf_counter() - start, MPI.MAX)


def libraries_on_ranks(options: argparse.Namespace) -> None:
    rank, folder = tw.Grid(2).rank, Path(options.folder)
    peers = [Scalapack(folder, rank), DTensor(folder, rank)]
    for shape in options.shapes:
        (m, n, k), a_dim = SHAPES[shape]
        budget = {"seconds": options.seconds, "db": folder / f"{shape}.db", "progress": False}
        result = tw.tune(pinned(shape), "mpi:2", **budget)
        kernel, rng = result.kernel, np.random.default_rng(0)
        a, b = rng.uniform(-1, 1, (m, k)), rng.uniform(-1, 1, (k, n))
        shards, c = [kernel.shard("A", a), kernel.shard("B", b)], a @ b
        shards.append(kernel.local(*shards))
        np.testing.assert_allclose(shards[-1], kernel.shard("C", c), atol=1e-9)
        best = [("", partial(kernel.local, *shards))]
        for peer in peers:
            timed = (
                (min(_seconds(call) for _ in range(3)), name, call)
                for name, call in peer.routes(a, b, c, a_dim)
            )
            best.append(min(timed, key=lambda entry: entry[0])[1:])
        rounds = [
            [min(_seconds(call) for _ in range(2)) for _, call in best] for _ in range(ROUNDS)
        ]
        times = (f"{1e3 * seconds:.0f} ms" for seconds in np.median(rounds, axis=0))
        ratio = statistics.median(min(theirs) / ours for ours, *theirs in rounds)
        if rank == 0:
            cells = [
                f"{t} ({name})" if name else t for t, (name, _) in zip(times, best, strict=True)
            ]
            print(f"| {options.link} | {shape} | {' | '.join(cells)} | {ratio:.2f} |", flush=True)
            print(peers[0].blas, result.schedule.trace, sep="\n", file=sys.stderr)


def _time_all_plans(target, shape: str, options: argparse.Namespace) -> dict[str, object]:
    """Times every plan, beside the estimates that the tuner has before it times any but one."""
    from tilewright.primitives.schedule import scheduled_func, with_pinned_layouts
    from tilewright.scheduler.building.checks import Check
    from tilewright.scheduler.measuring import timing
    from tilewright.scheduler.search import over_ranks
    from tilewright.scheduler.search.budget import Budget
    from tilewright.scheduler.search.job import Job

    program, db = with_pinned_layouts(pinned(shape)), Path(options.folder, f"{shape}.db")
    target = over_ranks.with_records(target, db)
    check = Check(program, {}, None, rank_memory=target.rank_memory)
    job = Job(check, target, Budget(None, options.seconds), db, 0, progress=False)
    space = over_ranks.PlanTuner(job, target).calibrated_space()
    values, first = check.reference.guarded_arguments().values, space.first_pick
    numbers = [first] if options.only_first else range(len(space.candidates))
    kernels = [target.build(program, scheduled_func(space.build(np.array([n])))) for n in numbers]
    timers = [partial(target.time, kernel, values) for kernel in kernels]
    for timer in timers:
        timer(1)
    measured = timing.side_by_side(timers, 5 if options.only_first else 3 * len(timers))
    scripts = [plan.scripts[0] for plan in space.candidates]
    return {
        "plans": [plan.name for plan in space.candidates],
        "first": first,
        "measured": measured,
        "predicted": space.estimates.tolist(),
        "arithmetic": kernels[0].kernel_seconds(),
        "bytes": min(sum(view.nbytes for view in script.received) for script in scripts),
        "rates": str(space.rates),
    }


def overlap_on_ranks(options: argparse.Namespace) -> None:
    target = tw.target("mpi:2")
    found = target.run_on_lead(partial(_time_all_plans, target, options.shapes[0], options))
    if target.is_lead_process:
        print(json.dumps(found))


def _launch(launcher: Launcher, options: argparse.Namespace, folder: str, *more: object) -> str:
    command = [sys.executable, "-m", "benchmarks.mpi.speed", options.command, "--folder", folder]
    launcher = Launcher(launcher.prefix, launcher.environment | _ENVIRONMENT)
    done = launcher.run(*command, "--seconds", options.seconds, *more)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    print(done.stderr * options.verbose, end="", file=sys.stderr)
    return done.stdout


def libraries(options: argparse.Namespace) -> None:
    print("| Link | Shape | Ours | pdgemm | DTensor | The faster ÷ ours |", flush=True)
    with Hosts(2, 1e9) as hosts:
        launchers = {"shared": on_this_host("openmpi", 2), "1Gbit": hosts.launcher("openmpi")}
        for link in options.links:
            launchers[link].environment["GLOO_SOCKET_IFNAME"] = "lo" if link == "shared" else "eth0"
            with tempfile.TemporaryDirectory() as folder:
                more = ["--link", link, "--shapes", *options.shapes]
                print(_launch(launchers[link], options, folder, *more), end="", flush=True)


def overlap(options: argparse.Namespace) -> None:
    print(
        "| Shape | Link | Plans | No overlap | Overlap | Gain | Error | Worst | First pick ÷ best |"
    )
    for shape in options.shapes:
        with Hosts(2) as hosts, tempfile.TemporaryDirectory() as folder:
            run = partial(_launch, hosts.launcher(options.mpi), options, folder, "--shapes", shape)
            free = json.loads(run("--only-first"))
            hosts.limit(rate := 8 * free["bytes"] / free["arithmetic"])
            found = json.loads(run())
        measured, predicted = np.array(found["measured"]), np.array(found["predicted"])
        overlaps = np.array(["overlapped" in name for name in found["plans"]])
        without, best, first = (
            measured[~overlaps].min(),
            measured[overlaps].min(),
            found["first"],
        )
        errors = np.abs(predicted / measured - 1)
        cells = [shape, f"{rate / 1e9:.2f} Gbit/s", len(measured), f"{1e3 * without:.0f} ms"]
        cells += [f"{1e3 * best:.0f} ms", f"{without / best:.2f}", f"{np.median(errors):.0%}"]
        cells += [f"{errors.max():.0%}", f"{measured[first] / measured.min():.2f}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        if options.verbose:
            rows = sorted(zip(1e3 * measured, 1e3 * predicted, found["plans"], strict=True))
            print(found["rates"], *(f"{a:.0f} {b:.0f} {c}" for a, b, c in rows), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("libraries", "overlap"))
    parser.add_argument("--seconds", type=float, default=60, help="for each tuning")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--links", nargs="+", choices=("shared", "1Gbit"), default=["shared", "1Gbit"]
    )
    parser.add_argument("--mpi", choices=MPIS, default="openmpi", help="for overlap")
    parser.add_argument("--verbose", action="store_true", help="also print the plans")
    for name in ("--folder", "--link"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    parser.add_argument("--only-first", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    on_ranks = {"libraries": libraries_on_ranks, "overlap": overlap_on_ranks}
    (on_ranks if options.folder else {"libraries": libraries, "overlap": overlap})[options.command](
        options
    )


if __name__ == "__main__":
    main()
