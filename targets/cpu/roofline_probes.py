"""Two kernels that measure a CPU's roofline: one only multiplies and adds, one only reads."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tilewright.programs.frontends.loading import parse

from ..runtime.kernel import aligned_empty

if TYPE_CHECKING:
    from .target import CpuTarget

_ARITHMETIC_ITERATIONS, _STREAMS = 1 << 17, 4
_PROBE = """
@T.prim_func
def probe(X: T.Buffer(({threads}, {rows}, {stored}, {lanes}), "float32"),
          Y: T.Buffer(({threads}, {rows}, {lanes}), "float32")):
    for t in T.parallel({threads}):
        for k in range({count}):
            for r in T.unroll({rows}):
                for v in T.vectorized({lanes}):
                    Y[t, r, v] = {value}
"""


def _probe(
    target: "CpuTarget", rows: int, count: int, stored: int, value: str
) -> Callable[[], object]:
    """Returns a call of ``_PROBE``: ``count`` iterations, on ``stored`` vectors in each row."""
    fields = {"threads": target.threads, "lanes": target.vector_bytes // 4, "value": value}
    program = parse(_PROBE.format(rows=rows, count=count, stored=stored, **fields))
    arrays = [aligned_empty(a.shape, np.dtype("float32")) for a in program.arguments]  # type: ignore[arg-type]
    for array in arrays:
        array.fill(1)
    return partial(target.build(program, program.func), *arrays)


def arithmetic_probe(target: "CpuTarget") -> tuple[Callable[[], object], int]:
    """Returns a call that is bound by arithmetic, and its number of operations.

    Three quarters of the registers hold independent sums, which hides the latency of an FMA.
    """
    rows = target.registers * 3 // 4
    call = _probe(target, rows, _ARITHMETIC_ITERATIONS, 1, "T.fma(Y[t, r, v], 0.75, 1.0)")
    return call, 2 * target.threads * _ARITHMETIC_ITERATIONS * rows * target.vector_bytes // 4


def bandwidth_probe(target: "CpuTarget", size: int) -> tuple[Callable[[], object], int]:
    """Returns a call that reads about ``size`` bytes, and the exact number that it reads."""
    iteration_bytes = target.threads * _STREAMS * target.vector_bytes
    # The extra 22 keeps the streams from lying a power of two apart and sharing cache sets.
    count = size // iteration_bytes // 64 * 64 + 22
    call = _probe(target, _STREAMS, count, count, "Y[t, r, v] + X[t, r, k, v]")
    return call, iteration_bytes * count
