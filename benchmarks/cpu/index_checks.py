"""Times embedding look-ups beside the same kernels built without their index checks."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from timeit import timeit
from unittest import mock

import numpy as np

import tilewright as tw
from tilewright.programs import ir
from tilewright.scheduler.measuring.timing import format_seconds
from tilewright.targets.cpu import lowering
from tilewright.targets.passes.bounds_checks import CheckedBody

VOCABULARY = 30_522
SHAPES = ((128, 384), (4096, 768), (65_536, 16))
SECONDS_PER_PAIR, SECONDS_PER_BATCH = 2.0, 1e-4
LOOKUP = """
@T.prim_func
def main(Table: T.Buffer(({rows}, {width}), "float32"), Token: T.Buffer(({tokens},), "{dtype}"),
         Y: T.Buffer(({tokens}, {width}), "float32")):
    for i, j in T.grid({tokens}, {width}):
        Y[i, j] = Table[Token[i], j]
"""


def no_checks(body: ir.Stmt, *_: object) -> CheckedBody:
    """Only narrows the indices to 32 bits, as the checks do, since wider ones compile worse."""

    def narrowed(load: ir.Expr) -> ir.Expr:
        return ir.with_operands(load, [ir.cast(index, "int32") for index in load.indices])

    body = ir.rewrite(body, ir.Load, narrowed)
    return CheckedBody(body, ir.new_buffer("status", [1], "int32"), [])


def exported(kernel: tw.Kernel, folder: Path) -> tw.Kernel:
    kernel.export(folder)
    return tw.load_kernel(folder)


def paired(checked: Callable[[], object], unchecked: Callable[[], object]) -> tuple[float, float]:
    """Returns the median time of the first call, and its median ratio to the second.

    Short batches alternate as ABBA, since the machine's speed drifts by more than the checks cost.
    """
    count = 1 + int(SECONDS_PER_BATCH / min(timeit(checked, number=1) for _ in range(20)))
    times, ratios, end = [], [], time.monotonic() + SECONDS_PER_PAIR
    while time.monotonic() < end:
        a, b, c, d = (timeit(f, number=count) for f in (checked, unchecked, unchecked, checked))
        times.append((a + d) / 2 / count)
        ratios.append((a + d) / (b + c))
    return statistics.median(times), statistics.median(ratios)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{tw.target('cpu').machine}\n")
    print(f"| Tokens | Width | Time | ÷ unchecked | Exported |\n{'|---' * 5}|")
    rng = np.random.default_rng(0)
    for dtype, (tokens, width) in product(("int32", "int64"), SHAPES):
        program = tw.parse(LOOKUP.format(rows=VOCABULARY, tokens=tokens, width=width, dtype=dtype))
        kernels = [tw.compile(program)]
        with mock.patch.object(lowering, "with_bounds_checks", no_checks):
            kernels.append(tw.compile(program, check=False))
        with tempfile.TemporaryDirectory() as folder:
            kernels += [exported(k, Path(folder, str(n))) for n, k in enumerate(kernels)]
        table, rows = (
            rng.random((VOCABULARY, width), "float32"),
            rng.integers(0, VOCABULARY, tokens, dtype),
        )
        output = kernels[0](table, rows)
        calls = [partial(kernel, table, rows, output) for kernel in kernels]
        (seconds, ratio), (_, as_export) = paired(*calls[:2]), paired(*calls[2:])
        figures = f"{format_seconds(seconds)} | {ratio:.3f} | {as_export:.3f}"
        print(f"| {tokens:,} {dtype} | {width} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
