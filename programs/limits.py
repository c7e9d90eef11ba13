"""Limits on the size of a program or a sweep, well above real use. Loading checks them first."""

import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

MAX_SOURCE_BYTES = 1 << 24
MAX_STORES = 20_000
"""The limit for a program once its calls are inlined."""
MAX_CALLS = 100_000
"""The limit on the calls that are inlined, with those that the called functions make."""
MAX_NESTED_LOOPS = 48
MAX_ELEMENTS = 2**31 - 1
"""The limit for one buffer, because kernels index with 32 bits."""
MAX_BYTES = 1 << 36
"""The limit for all of a program's buffers together."""
MAX_SWEEP_POINTS = 10_000


def cgroup_memory_limits(cgroups: Path, membership: str) -> Iterator[int]:
    """Yields the memory limit of this process's cgroup and of each one above it, v1 or v2.

    ``cgroups`` is where they are mounted, and ``membership`` is ``/proc/self/cgroup``'s text.
    """
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, group = cgroups / controllers, Path(path.lstrip("/"))
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        # A container may see only the lower end of the path, mounted as the root.
        for depth in range(len(group.parts) + 1):
            if os.access(root / (own := Path(*group.parts[depth:])), os.X_OK):
                texts = (_text_of(root / part / name) for part in (own, *own.parents))
                yield from (int(text) for text in texts if text.isdecimal())
                break


def _text_of(file: Path) -> str:
    """Returns a file of the kernel's, or nothing where this system does not offer it."""
    return file.read_text().strip() if os.access(file, os.R_OK) else ""


def _room_under_resource_limits() -> Iterator[int]:
    """Yields what this process may still allocate under ``ulimit -v`` and ``ulimit -d``."""
    status = _text_of(Path("/proc/self/status"))
    for kind, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - 1024 * sum(map(int, re.findall(rf"{field}:\s*(\d+)", status)))


def usable_memory(processes: int = 1) -> int:
    """Returns the bytes that each of some processes like this one can have on this machine.

    That is its share of the memory or of the tightest cgroup limit, or its own resource limit.
    """
    limits = cgroup_memory_limits(Path("/sys/fs/cgroup"), _text_of(Path("/proc/self/cgroup")))
    shared = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])
    return min([shared // processes, *_room_under_resource_limits()])
