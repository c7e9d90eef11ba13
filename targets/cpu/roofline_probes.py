"""Two kernels that find a CPU's roofline: one only multiplies and adds, and one only reads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.programs.frontends.loading import parse

from ..runtime.kernel import aligned_empty

_STEPS, _STREAMS = 1 << 17, 4
_PROBE = """
@T.prim_func
def probe(X: T.Buffer(({threads}, {rows}, {stored}, {lanes}), "float32"),
          Y: T.Buffer(({threads}, {rows}, {lanes}), "float32")):
    for t in T.parallel({threads}):
        for k in range({steps}):
            for r in T.unroll({rows}):
                for v in T.vectorized({lanes}):
                    Y[t, r, v] = {value}
"""


def _probe(target: Any, rows: int, steps: int, stored: int, value: str) -> Callable[[], Any]:
    facts = {"threads": target.threads, "lanes": target.vector_bytes // 4, "value": value}
    program = parse(_PROBE.format(rows=rows, steps=steps, stored=stored, **facts))
    arrays = [aligned_empty(a.shape, np.dtype("float32")) for a in program.arguments]  # type: ignore[arg-type]
    for array in arrays:
        array.fill(1)
    return partial(target.build(program, program.func), *arrays)


def arithmetic(target: Any) -> tuple[Callable[[], Any], int]:
    """A call, and its operations. Three quarters of the registers hold sums of their own."""
    rows = target.registers * 3 // 4
    call = _probe(target, rows, _STEPS, 1, "Y[t, r, v] * 0.75 + 1.0")
    return call, 2 * target.threads * _STEPS * rows * target.vector_bytes // 4


def reading(target: Any, size: int) -> tuple[Callable[[], Any], int]:
    """A call that reads about so many bytes, and the exact number."""
    each = target.threads * _STREAMS * target.vector_bytes
    steps = size // each // 64 * 64 + 22  # Streams a power of two apart would share cache sets.
    return _probe(target, _STREAMS, steps, steps, "Y[t, r, v] + X[t, r, k, v]"), each * steps
