"""The CPU target: ``cpu``, ``cpu:threads=1``, ``cpu:isa=avx2``."""

from collections.abc import Mapping
from typing import Any

from tvm import tirx

from ...programs import native
from ...programs.errors import TargetError, last_line, unknown_name
from ...programs.ir import Func
from ...programs.program import Program
from ..base import Target
from .kernel import CpuKernel
from .lowering import lower
from .machine import INSTRUCTION_SETS, this_machine, usable_cores

_OPTIONS = ("threads", "isa")
_MOST_THREADS = 1024


class CpuTarget(Target):
    kind = "cpu"

    def __init__(self, options: Mapping[str, str]) -> None:
        for option in options.keys() - set(_OPTIONS):
            raise TargetError(f"cpu: {unknown_name('option', option, _OPTIONS)}")
        self.host = this_machine()
        if not self.host.instruction_sets:
            raise TargetError(f"{self.host.architecture} is not supported; x86_64 and aarch64 are.")
        self.isa = options.get("isa", self.host.instruction_sets[0]).lower()
        if self.isa not in INSTRUCTION_SETS:
            raise TargetError(f"cpu: {unknown_name('isa', self.isa, INSTRUCTION_SETS)}")
        threads = options.get("threads", str(usable_cores()))
        if not threads.isdecimal() or len(threads) > 4 or not 1 <= int(threads) <= _MOST_THREADS:
            raise TargetError(f"cpu: threads must be from 1 to {_MOST_THREADS}, not {threads!r}.")
        self.threads = int(threads)
        self.vector_bytes = INSTRUCTION_SETS[self.isa].vector_bytes
        self.registers = INSTRUCTION_SETS[self.isa].registers

    @property
    def spec(self) -> str:
        return f"cpu:threads={self.threads},isa={self.isa}"

    @property
    def machine(self) -> str:
        caches = "/".join(f"{size >> 10}K" for size in self.host.caches)
        threads = f"{self.threads} threads on {min(self.threads, usable_cores())} cores"
        return f"cpu: {self.host.name}, {self.isa}, caches {caches}, {threads}"

    @property
    def cores(self) -> int:
        return usable_cores()

    def describe(self) -> dict[str, str]:
        return {
            "processor": self.host.name,
            "instructions": self.isa,
            "vector registers": f"{self.registers} of {self.vector_bytes * 8} bits",
            "caches": ", ".join(f"L{n} {s >> 10} KiB" for n, s in enumerate(self.host.caches, 1)),
            "threads": str(self.threads),
        }

    def check_runnable(self) -> None:
        if self.isa not in self.host.instruction_sets:
            raise TargetError(
                f"this CPU cannot run {self.isa} code, so it compiles only with check=False. "
                f"It runs: {', '.join(self.host.instruction_sets)}."
            )

    def _llvm_options(self) -> dict[str, Any]:
        isa = INSTRUCTION_SETS[self.isa]
        if self.isa == self.host.instruction_sets[0]:
            # A virtual machine may hide features that its model of CPU would imply.
            missing = [f"-{name}" for name, is_present in self.host.features if not is_present]
            return {"mcpu": self.host.llvm_cpu, "mattr": [*missing, *(f"+{n}" for n in isa.needs)]}
        if isa.architecture == self.host.architecture:
            return {"mcpu": isa.baseline}
        return {"mcpu": isa.baseline, "mtriple": f"{isa.architecture}-linux-gnu"}

    def build(self, program: Program, func: Func) -> CpuKernel:
        try:
            lowered = lower(func, self.vector_bytes, self.threads)
            module = native.build(lowered.params, lowered.body, self._llvm_options())
            sizes = [
                str(p.name) for p in lowered.params[len(func.params) :] if isinstance(p, tirx.Var)
            ]
            threads = self.threads if lowered.is_parallel else 1
            kernel = CpuKernel(program.name, program.arguments, module, sizes, threads)
            if self.isa in self.host.instruction_sets:
                kernel.load()
        except (RuntimeError, ValueError, TypeError) as error:
            raise TargetError(
                f"{program.name} does not compile for the CPU: {last_line(error)}"
            ) from error
        return kernel
