"""Limits on the size of a program or a sweep, well above real use. Loading checks them first."""

import os
from contextlib import suppress
from pathlib import Path

MAX_SOURCE_BYTES = 1 << 20
MAX_BLOCKS = 500
MAX_NESTED_LOOPS = 48
MAX_ELEMENTS = 2**31 - 1
"""The limit for one buffer, because kernels index with 32 bits."""
MAX_BYTES = 1 << 36
"""The limit for all of a program's buffers together."""
MAX_SWEEP_POINTS = 10_000


def usable_memory() -> int:
    """Returns the machine's memory in bytes, or the cgroup (v1 or v2) limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
