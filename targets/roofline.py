"""The most that a machine can compute and stream. Importing this module does not import TVM."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Roofline:
    flops: float
    """The measured rate of float32 operations."""
    sizes: list[int]
    bandwidths: list[float]
    """Bytes a second in reading arrays of each size again and again."""
    byte_dot_factor: float
    """How many more int8 operations than float32 ones an instruction makes."""

    def peak(self, dtype: str) -> float:
        factors = {"float64": 0.5, "int8": self.byte_dot_factor, "uint8": self.byte_dot_factor}
        return self.flops * factors.get(dtype, 1)

    def bandwidth(self, size: float) -> float:
        return float(np.interp(np.log(size), np.log(self.sizes), self.bandwidths))

    def seconds(self, operations: float, size: float, dtype: str) -> float:
        """The least time for some operations on arguments of so many bytes."""
        return max(operations / self.peak(dtype), size / self.bandwidth(size))
