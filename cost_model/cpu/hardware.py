"""What the cost model needs to know about a CPU."""

from dataclasses import dataclass

CACHE_LINE_BYTES = 64
PAGE_BYTES = 4096


@dataclass(frozen=True)
class CpuHardware:
    registers: int
    """The number of vector registers."""
    vector_bytes: int
    caches: tuple[int, int, int]
    """The bytes of L1, L2 and L3. Each core has its own of the first two."""
    threads: int
