"""The NumPy call that does a program's work, for showing speeds side by side."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .program import Program
from .workloads import matmul


def numpy_version_of(program: Program) -> Callable[..., Any] | None:
    """``np.matmul`` if the program has the structure of a float matrix product, else None."""
    shapes: list[Any] = [argument.shape for argument in program.arguments]
    dtype = program.arguments[0].dtype
    if program.sizes or list(map(len, shapes)) != [2, 2, 2] or dtype not in ("float32", "float64"):
        return None
    (m, k), (_, n) = shapes[:2]
    return np.matmul if shapes[2] == (m, n) and program.key == matmul(m, n, k, dtype).key else None
