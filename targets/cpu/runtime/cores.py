"""The cores that this process may use. Importing this module does not import TVM."""

import math
import os
from pathlib import Path


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def quota_cores(cgroups: Path, membership: str) -> float:
    """Returns the tightest CPU quota on this process, in cores, under cgroup v1 or v2.

    ``cgroups`` is where the hierarchy is mounted, and ``membership`` is ``/proc/self/cgroup``'s
    text.
    """
    tightest = math.inf
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (cgroups / controllers / part for part in (group, *group.parents)):
            words = read_or_empty(folder / "cpu.max").split() or [
                read_or_empty(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")
            ]
            if len(words) == 2 and all(word.isdecimal() for word in words):
                tightest = min(tightest, int(words[0]) / int(words[1]))
    return tightest


def allowed_cpus() -> list[int]:
    """Returns the numbers of the CPUs in this thread's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Returns how many cores this process can keep busy, given its affinity and its quota."""
    quota = quota_cores(Path("/sys/fs/cgroup"), read_or_empty(Path("/proc/self/cgroup")))
    return max(1, int(min(len(allowed_cpus()), quota)))
