"""What this CPU has: instructions, registers, caches, and the cores that we may use."""

import math
import os
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tvm


@dataclass(frozen=True)
class InstructionSet:
    architecture: str
    vector_bytes: int
    registers: int
    needs: tuple[str, ...]
    baseline: str
    """The LLVM name of the plainest CPU that has it."""
    has_byte_dots: bool = False


_AVX512, _AVX2 = ("avx512f", "avx512bw", "avx512dq", "avx512vl"), ("avx2", "fma")
INSTRUCTION_SETS = {
    "avx512vnni": InstructionSet("x86_64", 64, 32, (*_AVX512, "avx512vnni"), "x86-64-v4", True),
    "avx512": InstructionSet("x86_64", 64, 32, _AVX512, "x86-64-v4"),
    "avxvnni": InstructionSet("x86_64", 32, 16, (*_AVX2, "avxvnni"), "x86-64-v3", True),
    "avx2": InstructionSet("x86_64", 32, 16, _AVX2, "x86-64-v3"),
    "sse2": InstructionSet("x86_64", 16, 16, (), "x86-64"),
    "neon": InstructionSet("aarch64", 16, 32, (), "generic"),
}

_USUAL_CACHES = (32 << 10, 512 << 10, 8 << 20)


@dataclass(frozen=True)
class Machine:
    name: str
    architecture: str
    llvm_cpu: str
    features: tuple[tuple[str, bool], ...]
    caches: tuple[int, int, int]
    """Bytes of data cache: a thread's share of levels 1 and 2, and all of level 3."""

    @property
    def instruction_sets(self) -> list[str]:
        """Those that it can run, best first."""
        present = {feature for feature, is_present in self.features if is_present}
        return [
            name
            for name, isa in INSTRUCTION_SETS.items()
            if isa.architecture == self.architecture and present.issuperset(isa.needs)
        ]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _count_cpus(listed: str) -> int:
    spans = [part.split("-") for part in listed.split(",") if part]
    return max(1, sum(int(span[-1]) - int(span[0]) + 1 for span in spans))


def read_caches(cpu_folder: Path) -> tuple[int, int, int]:
    sizes, siblings = list(_USUAL_CACHES), 1
    for folder in sorted(cpu_folder.glob("cache/index*")):
        level, size = _read(folder / "level"), _read(folder / "size")
        if level in ("1", "2", "3") and size and _read(folder / "type") != "Instruction":
            total = int(size.rstrip("KMG")) << {"K": 10, "M": 20, "G": 30}.get(size[-1], 0)
            siblings = _count_cpus(_read(folder / "shared_cpu_list"))
            sizes[int(level) - 1] = total if level == "3" else total // siblings
    return sizes[0], sizes[1], sizes[2]


def quota_cores(cgroups: Path, membership: str) -> float:
    """The tightest CPU quota on this process, in cores, under cgroup v1 or v2."""
    tightest = math.inf
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (cgroups / controllers / part for part in (group, *group.parents)):
            words = _read(folder / "cpu.max").split() or [
                _read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")
            ]
            if len(words) == 2 and all(word.isdecimal() for word in words):
                tightest = min(tightest, int(words[0]) / int(words[1]))
    return tightest


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    quota = quota_cores(Path("/sys/fs/cgroup"), _read(Path("/proc/self/cgroup")))
    return max(1, int(min(len(allowed_cpus()), quota)))


@cache
def this_machine() -> Machine:
    llvm_cpu = str(tvm.target.codegen.llvm_get_system_cpu())
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    features = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    architecture = platform.machine().lower()
    return Machine(
        name=f"{models[0]} ({llvm_cpu})" if models else llvm_cpu,
        architecture={"amd64": "x86_64", "arm64": "aarch64"}.get(architecture, architecture),
        llvm_cpu=llvm_cpu,
        features=tuple(sorted((str(name), bool(has)) for name, has in features.items())),
        caches=read_caches(Path(f"/sys/devices/system/cpu/cpu{allowed_cpus()[0]}")),
    )
