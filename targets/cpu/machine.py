"""What this CPU has: instructions, registers and caches."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tvm

from .instruction_sets import INSTRUCTION_SETS, this_architecture
from .runtime.cores import allowed_cpus, text_of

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


def _count_cpus(listed: str) -> int:
    spans = [part.split("-") for part in listed.split(",") if part]
    return max(1, sum(int(span[-1]) - int(span[0]) + 1 for span in spans))


def read_caches(cpu_folder: Path) -> tuple[int, int, int]:
    sizes, siblings = list(_USUAL_CACHES), 1
    for folder in sorted(cpu_folder.glob("cache/index*")):
        level, size = text_of(folder / "level"), text_of(folder / "size")
        if level in ("1", "2", "3") and size and text_of(folder / "type") != "Instruction":
            total = int(size.rstrip("KMG")) << {"K": 10, "M": 20, "G": 30}.get(size[-1], 0)
            siblings = _count_cpus(text_of(folder / "shared_cpu_list"))
            sizes[int(level) - 1] = total if level == "3" else total // siblings
    return sizes[0], sizes[1], sizes[2]


@cache
def this_machine() -> Machine:
    llvm_cpu = str(tvm.target.codegen.llvm_get_system_cpu())
    lines = text_of(Path("/proc/cpuinfo")).splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    features = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    return Machine(
        name=f"{models[0]} ({llvm_cpu})" if models else llvm_cpu,
        architecture=this_architecture(),
        llvm_cpu=llvm_cpu,
        features=tuple(sorted((str(name), bool(has)) for name, has in features.items())),
        caches=read_caches(Path(f"/sys/devices/system/cpu/cpu{allowed_cpus()[0]}")),
    )
