"""Times kernels that are tuned once for the sizes 1 to 512, at ten sizes across that range.

    python -m benchmarks.cpu.ranges [speed | choosing | every_size] [NAME ...]

speed        beside NumPy and PyTorch, with no trials, and beside kernels tuned for each exact size
choosing     what a call from C pays for picking one of five variants
every_size   compares the results at each size from 0 to 600 with NumPy's
"""

import argparse
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

# If these are set, OpenBLAS may use slower code than the CPU can run.
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ.pop("OPENBLAS_CORETYPE", None)

import numpy as np

import tilewright as tw
from tilewright.scheduler.measuring.timing import format_seconds, median_turns

from .symbolic_programs import FIVE, assert_right_at, constants_of, inputs_at

RANGE = {"n": range(1, 513)}
SIZES = (1, 2, 7, 16, 31, 64, 127, 200, 383, 512)
_TIMER_IN_C = """
#include <stdio.h>
#include <time.h>
#include "tw_timed.h"
int main(void) {
    float a[5] = {0}, b[5] = {0}, c[1];
    double best = 1e9;
    for (int round = 0; round < 50; round++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int call = 0; call < 100000; call++) if (tw_timed(a, b, c, 5)) return 1;
        clock_gettime(CLOCK_MONOTONIC, &end);
        double taken = (end.tv_sec - start.tv_sec) * 1e4 + (end.tv_nsec - start.tv_nsec) / 1e5;
        best = taken < best ? taken : best;
    }
    printf("%f", best);
}
"""


def _torch_calls(name: str, arrays: list[np.ndarray]) -> dict[str, Callable[[], object]]:
    import torch

    tensors, functional, fused = (
        list(map(torch.from_numpy, arrays)),
        torch.nn.functional,
        torch.ops.mkldnn,
    )
    if name == "linear":
        x, w, b = tensors
        packed = fused._reorder_linear_weight(w, len(x))
        return {
            "torch": partial(functional.linear, x, w, b),
            "torch, prepacked": partial(fused._linear_pointwise, x, packed, b, "none", [], ""),
        }
    if name == "softmax":
        return {"torch": partial(torch.softmax, tensors[0], -1)}
    if name == "gram":
        return {"torch": partial(torch.mm, tensors[0].T, tensors[1])}
    batched = [tensor[None] for tensor in tensors]
    return {"torch": partial(functional.scaled_dot_product_attention, *batched)}


def _ratios(name: str, options: argparse.Namespace, folder: Path) -> list[list[float]]:
    """Prints a program's rows, and returns the three ratios at each size."""
    program, oracle = FIVE[name][0](), FIVE[name][1]
    given = {"constants": constants_of(program), "target": options.target}
    tune = partial(tw.tune, progress=False, **given)
    untuned = tw.compile(program, db=folder / "none.db", **given)
    tuned = untuned
    if options.seconds:
        tuned = tune(program, sizes=RANGE, seconds=options.seconds, db=folder / f"{name}.db").kernel
    rows = []
    for n in SIZES:
        # The exact size starts from what the range has found, so its short budget goes far.
        fixed, db = program.specialize(n=n), folder / f"{name}.db"
        exact = tw.compile(fixed, db=db, **given)
        if options.exact_seconds:
            exact = tune(fixed, seconds=options.exact_seconds, db=db).kernel
        inputs = inputs_at(program, n)
        passed = [value for key, value in inputs.items() if key not in given["constants"]]
        ours = [partial(kernel, *passed) for kernel in (tuned, untuned, exact)]
        peers = {
            "numpy": partial(oracle, *inputs.values()),
            **_torch_calls(name, [*inputs.values()]),
        }
        expected = peers["numpy"]()
        for call in (*ours, *peers.values()):
            np.testing.assert_allclose(np.reshape(call(), expected.shape), expected, 1e-3, 1e-3)
        times = median_turns([*ours, *peers.values()], rounds=5, turn=0.01)
        fastest, peer = min(zip(times[3:], peers, strict=True))
        rows.append([fastest / times[0], fastest / times[1], times[2] / times[0]])
        cells = [f"`{name}`", str(n), f"{format_seconds(fastest)} ({peer})"]
        print(f"| {' | '.join([*cells, *(f'{x:.2f}' for x in rows[-1])])} |", flush=True)
    return rows


def speed(options: argparse.Namespace) -> None:
    import torch

    torch.set_num_threads((target := tw.target(options.target)).threads)
    columns = [f"{options.seconds:g} s", "No trials", "÷ the exact size's"]
    print(f"{target.machine}\n\n| Program | n | Fastest library | {' | '.join(columns)} |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        found = {
            name: _ratios(name, options, options.keep or Path(folder)) for name in options.names
        }
    found["all"] = [row for rows in found.values() for row in rows]
    print(f"\n| Geometric mean (lowest) | {' | '.join(columns)} |\n{'|---' * 4}|")
    for name, rows in found.items():
        cells = (f"{statistics.geometric_mean(x):.2f} ({min(x):.2f})" for x in np.transpose(rows))
        print(f"| {name} | {' | '.join(cells)} |")


def choosing(options: argparse.Namespace) -> None:
    """Both kernels run the same code on five numbers. One first tests the size four times."""
    nanoseconds = []
    for bounds in ((), (1, 2, 3, 4)):
        sch = tw.Schedule(FIVE["gram"][0](width=1))
        for bound in bounds:
            sch.split(sch.get_loops("compute")[-1], [None, bound])
            sch.end_variant({"n": bound})
        with tempfile.TemporaryDirectory() as folder:
            tw.compile(sch, options.target).export(folder, name="timed")
            Path(folder, "timer.c").write_text(_TIMER_IN_C)
            command = ["cc", "-O2", "timer.c", "-L.", "-ltw_timed", "-Wl,-rpath,.", "-o", "timer"]
            subprocess.run(command, cwd=folder, check=True)
            nanoseconds.append(float(subprocess.check_output(["./timer"], cwd=folder)))
    print("A call takes {:.1f} ns with one schedule, and {:.1f} ns with five.".format(*nanoseconds))


def every_size(options: argparse.Namespace) -> None:
    for name in options.names:
        program, oracle = FIVE[name][0](), FIVE[name][1]
        db = options.keep and options.keep / f"{name}.db"
        kernel = tw.compile(
            program, options.target, db=db, sizes=RANGE, constants=constants_of(program)
        )
        for n in (sizes := range(0, 601, options.step)):
            assert_right_at(kernel, program, oracle, n)
        print(f"{name}, {kernel.origin}: right at {len(sizes)} sizes", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parts = {"speed": speed, "choosing": choosing, "every_size": every_size}
    parser.add_argument("part", choices=parts, nargs="?", default="speed")
    parser.add_argument("names", nargs="*", default=list(FIVE), help=f"of {', '.join(FIVE)}")
    parser.add_argument("--seconds", type=float, default=60, help="0 leaves out tuning")
    parser.add_argument("--exact-seconds", type=float, default=5, help="for each exact size")
    parser.add_argument("--step", type=int, default=1, help="every_size takes every n-th size")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where the records are kept")
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
