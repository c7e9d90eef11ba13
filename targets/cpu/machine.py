"""Detects this CPU's model, features and caches, and identifies a CPU in the tuning records."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tvm

from tilewright.programs.errors import TargetError

from .instruction_sets import INSTRUCTION_SETS, this_architecture
from .runtime.cores import allowed_cpus, read_or_empty

_DEFAULT_CACHES = (32 << 10, 512 << 10, 8 << 20)


@dataclass(frozen=True)
class Machine:
    """The hardware of a host, whatever the options of a target."""

    name: str
    architecture: str
    llvm_cpu: str
    features: tuple[tuple[str, bool], ...]
    caches: tuple[int, int, int]
    """Bytes of data cache: a thread's share of levels 1 and 2, and all of level 3."""

    @property
    def instruction_sets(self) -> list[str]:
        """The names of the instruction sets that this CPU can run, best first."""
        present = {feature for feature, is_present in self.features if is_present}
        return [
            name
            for name, isa in INSTRUCTION_SETS.items()
            if isa.architecture == self.architecture and present.issuperset(isa.features)
        ]


@dataclass(frozen=True)
class CpuKey:
    """All that a CPU kernel's timing depends on.

    The tuning database stores it as one text, in its ``machine`` columns, and finds records by
    that text. So ``encode`` and ``decode`` define a stored format, which must not change.
    """

    processor: str
    isa: str
    caches: tuple[int, int, int]
    threads: int
    cores: int

    def encode(self) -> str:
        caches = "/".join(f"{size >> 10}K" for size in self.caches)
        threads = f"{self.threads} threads on {self.cores} cores"
        return f"cpu: {self.processor}, {self.isa}, caches {caches}, {threads}"

    @classmethod
    def decode(cls, text: str) -> "CpuKey":
        pattern = r"cpu: (.*), (\w+), caches (\d+)K/(\d+)K/(\d+)K, (\d+) threads on (\d+) cores"
        if not (found := re.search(pattern, text)):
            raise TargetError(f"{text!r} does not describe a CPU.")
        l1, l2, l3, threads, cores = map(int, found.groups()[2:])
        return cls(found[1], found[2], (l1 << 10, l2 << 10, l3 << 10), threads, cores)


def _count_cpus(cpu_list: str) -> int:
    """Returns the number of CPUs in a Linux list such as ``0-3,8``."""
    spans = [part.split("-") for part in cpu_list.split(",") if part]
    return max(1, sum(int(span[-1]) - int(span[0]) + 1 for span in spans))


def read_caches(cpu_folder: Path) -> tuple[int, int, int]:
    """Returns ``Machine.caches`` from a CPU's sysfs folder, with defaults for missing levels."""
    sizes = list(_DEFAULT_CACHES)
    for folder in sorted(cpu_folder.glob("cache/index*")):
        level, size = read_or_empty(folder / "level"), read_or_empty(folder / "size")
        if level in ("1", "2", "3") and size and read_or_empty(folder / "type") != "Instruction":
            total = int(size.rstrip("KMG")) << {"K": 10, "M": 20, "G": 30}.get(size[-1], 0)
            siblings = _count_cpus(read_or_empty(folder / "shared_cpu_list"))
            sizes[int(level) - 1] = total if level == "3" else total // siblings
    return sizes[0], sizes[1], sizes[2]


@cache
def this_machine() -> Machine:
    llvm_cpu = str(tvm.target.codegen.llvm_get_system_cpu())
    lines = read_or_empty(Path("/proc/cpuinfo")).splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    features = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    return Machine(
        name=f"{models[0]} ({llvm_cpu})" if models else llvm_cpu,
        architecture=this_architecture(),
        llvm_cpu=llvm_cpu,
        features=tuple(sorted((str(name), bool(has)) for name, has in features.items())),
        caches=read_caches(Path(f"/sys/devices/system/cpu/cpu{allowed_cpus()[0]}")),
    )
