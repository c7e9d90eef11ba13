"""A machine's peak arithmetic rate and bandwidths. This module does not import TVM."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Roofline:
    """Measured limits of one machine. The field names are stored in the tuning database."""

    flops: float
    """Float32 operations per second."""
    sizes: list[int]
    """The working-set sizes, in bytes, at which the bandwidth was measured."""
    bandwidths: list[float]
    """Bytes per second when a working set of each size is read repeatedly."""
    byte_dot_factor: float
    """The ratio of int8 operations to float32 operations in one instruction."""

    def peak(self, dtype: str) -> float:
        """Returns the peak operations per second for an element type."""
        factors = {"float64": 0.5, "int8": self.byte_dot_factor, "uint8": self.byte_dot_factor}
        return self.flops * factors.get(dtype, 1)

    def bandwidth(self, size: float) -> float:
        """Returns the bytes per second for a working set, interpolated on a log scale."""
        return float(np.interp(np.log(size), np.log(self.sizes), self.bandwidths))

    def seconds(self, operations: float, size: float, dtype: str) -> float:
        """Returns the least time in which ``operations`` can run on ``size`` bytes of arguments."""
        return max(operations / self.peak(dtype), size / self.bandwidth(size))
