"""Tunes, checks and runs a matmul whose operands are three times what a rank may allocate.

python -m benchmarks.mpi.capped

The cap is ``ulimit -d``, which counts all of a process's private memory, Python's and TVM's too.
The operands come from .npy files, the product goes to one, and NumPy judges rows of it.
"""

import argparse
import math
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.mpi.hosts import MPIS, on_this_host

RANKS, ROWS_JUDGED = 8, 64


def on_ranks(folder: Path, sizes: list[int], seconds: float) -> None:
    import tilewright as tw

    grid, start = tw.Grid(RANKS), time.monotonic()
    options = {"seconds": seconds, "db": folder / "tuning.db", "progress": False}
    result = tw.tune(tw.workloads.matmul(*sizes), "mpi", **options)
    kernel, taken = result.kernel, time.monotonic() - start
    operands = (kernel.load_shard(name, folder / f"{name}.npy") for name in "AB")
    kernel.save_shard("C", kernel.local(*operands), folder / "C.npy")
    peak = grid.all_reduce(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, "max")
    if grid.rank == 0:
        print(f"{result.trials} trials in {taken:.0f} s, failures: {result.failures}")
        print(f"{kernel.origin}, checked: {kernel.is_checked}\n{result.schedule.trace}")
        print(f"The largest resident memory of a rank: {peak / 1e3:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cap", type=int, default=1000, help="in MB")
    parser.add_argument("--side", type=int, default=2048, help="m and n; k follows from the cap")
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--mpi", choices=MPIS, default="mpich")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    sizes = [options.side, options.side, math.ceil(3e6 * options.cap / 8 / options.side)]
    if options.folder:
        on_ranks(options.folder, sizes, options.seconds)
        return
    m, n, k = sizes
    print(f"{m}x{n}x{k}: operands of {4 * (m + n) * k / 1e6:,.0f} MB, a cap of {options.cap:,} MB")
    with tempfile.TemporaryDirectory() as folder:
        rng = np.random.default_rng(0)
        a, b = (rng.random(shape, "float32") - 0.5 for shape in ((m, k), (k, n)))
        np.save(Path(folder, "A.npy"), a)
        np.save(Path(folder, "B.npy"), b)
        capped = ["prlimit", f"--data={options.cap * 10**6}", sys.executable, "-m", __spec__.name]
        launcher = on_this_host(options.mpi, RANKS)
        done = launcher.run(*capped, *sys.argv[1:], "--folder", folder, capture_output=False)
        done.check_returncode()
        rows = np.linspace(0, m - 1, ROWS_JUDGED).astype(int)
        expected = a[rows].astype("float64") @ b.astype("float64")
        error = (
            np.abs(np.load(Path(folder, "C.npy"))[rows] - expected).max() / np.abs(expected).max()
        )
    print(f"The largest error in {ROWS_JUDGED} rows, relative to the largest element: {error:.1e}")
    sys.exit(not error < 1e-4)


if __name__ == "__main__":
    main()
