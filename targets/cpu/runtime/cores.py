"""The cores that this process may use. Importing this module does not import TVM."""

import ctypes
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OPENMP_MAPPING = re.compile(r"^\S+ r-xp [^/\n]*(/.*/lib[gi]?omp[^/\s]*)$", re.MULTILINE)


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


def _openmp_places(path: str) -> list[set[int]]:
    """Returns the sets of CPUs that a loaded OpenMP runtime binds its threads to."""
    library, places = ctypes.CDLL(path, os.RTLD_NOLOAD), []
    for place in range(getattr(library, "omp_get_num_places", int)()):
        cpus = (ctypes.c_int * library.omp_get_place_num_procs(place))()
        library.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places


def allowed_cpus() -> list[int]:
    """Returns the numbers of the CPUs in this thread's affinity mask, before OpenMP narrowed it.

    Under ``OMP_PROC_BIND``, an OpenMP runtime pins the thread that loads it to its first place.
    Its places together are what the process was given. ``runtime.c`` makes the same correction.
    """
    mask = os.sched_getaffinity(0)
    cpus = set(mask)
    if any(name in os.environ for name in _OPENMP_BINDING):
        for path in set(_OPENMP_MAPPING.findall(read_or_empty(Path("/proc/self/maps")))):
            if (places := _openmp_places(path)) and places[0] == mask:
                cpus.update(*places)
    return sorted(cpus)


@contextmanager
def on_allowed_cpus() -> Iterator[None]:
    """Lifts OpenMP's pinning of this thread, so that a process started meanwhile has every core."""
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed_cpus())
    try:
        yield
    finally:
        os.sched_setaffinity(0, mask)


def usable_cores() -> int:
    """Returns how many cores this process can keep busy, given its affinity and its quota."""
    quota = quota_cores(Path("/sys/fs/cgroup"), read_or_empty(Path("/proc/self/cgroup")))
    return max(1, int(min(len(allowed_cpus()), quota)))
