"""Limits on a program or a sweep, well above real use. Past one, loading refuses at once."""

import os
from contextlib import suppress
from pathlib import Path

MOST_SOURCE_BYTES = 1 << 20
MOST_BLOCKS = 500
MOST_NESTED_LOOPS = 48
MOST_ELEMENTS = 2**31 - 1
"""In one buffer, because kernels index with 32 bits."""
MOST_BYTES = 1 << 36
"""In all of a program's buffers."""
MOST_SWEEP_POINTS = 10_000


def usable_memory() -> int:
    """The machine's bytes, or the container's under cgroup v1 or v2."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
