"""The CPU target: ``cpu``, ``cpu:threads=1``, ``cpu:isa=avx2``."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.errors import ProgramError, TargetError, last_line, unknown_name
from tilewright.programs.ir import Func
from tilewright.programs.lowering import llvm
from tilewright.programs.program import Program
from tilewright.programs.reference.checking import Reference
from tilewright.programs.signature import Argument

from ..base import Target
from ..roofline import Roofline
from ..runtime.kernel import BoundKernel, Kernel
from . import roofline_probes
from .instruction_sets import INSTRUCTION_SETS, ON_EVERY_X86
from .lowering import lower
from .machine import this_machine
from .passes.constant_hoisting import halves_of
from .runtime.cores import usable_cores
from .runtime.kernel import CpuKernel

_OPTIONS = ("threads", "isa")
_MOST_THREADS = 1024
_SIZES_STREAMED = (1 << 19, 1 << 22, 1 << 24, 1 << 27)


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
        self.instructions = INSTRUCTION_SETS[self.isa]
        self.vector_bytes, self.registers = (
            self.instructions.vector_bytes,
            self.instructions.registers,
        )

    @property
    def spec(self) -> str:
        return f"cpu:threads={self.threads},isa={self.isa}"

    @property
    def machine(self) -> str:
        caches = "/".join(f"{size >> 10}K" for size in self.host.caches)
        threads = f"{self.threads} threads on {min(self.threads, usable_cores())} cores"
        return f"cpu: {self.host.name}, {self.isa}, caches {caches}, {threads}"

    @classmethod
    def as_on(cls, machine: str) -> "CpuTarget":
        """The target that a record's ``machine`` describes, for ranking its candidates anew."""
        found = re.search(r", (\w+), caches (\d+)K/(\d+)K/(\d+)K, (\d+) threads", machine)
        if not found:
            raise TargetError(f"{machine!r} does not describe a CPU.")
        target = cls({"isa": found[1], "threads": found[5]})
        first, second, third = (int(size) << 10 for size in found.groups()[1:4])
        target.host = replace(target.host, caches=(first, second, third))
        return target

    @property
    def cores(self) -> int:
        return usable_cores()

    @property
    def host_threads(self) -> int:
        return self.threads

    def roofline(self, seconds_of: Callable[[Callable[[], Any]], float]) -> Roofline:
        call, operations = roofline_probes.arithmetic(self)
        flops, sizes, bandwidths = operations / seconds_of(call), [], []
        for call, size in (roofline_probes.reading(self, size) for size in _SIZES_STREAMED):
            sizes.append(size)
            bandwidths.append(size / seconds_of(call))
        return Roofline(flops, sizes, bandwidths, self.instructions.byte_dot_factor)

    def describe(self) -> dict[str, str]:
        return {
            "processor": self.host.name,
            "instructions": self.isa,
            "vector registers": f"{self.registers} of {self.vector_bytes * 8} bits",
            "caches": ", ".join(f"L{n} {s >> 10} KiB" for n, s in enumerate(self.host.caches, 1)),
            "threads": str(self.threads),
        }

    @property
    def runs_here(self) -> bool:
        return self.isa in self.host.instruction_sets

    def check_runnable(self) -> None:
        if not self.runs_here:
            raise TargetError(
                f"this CPU cannot run {self.isa} code, so it compiles only with check=False. "
                f"It runs: {', '.join(self.host.instruction_sets)}."
            )

    def _llvm_options(self) -> dict[str, Any]:
        isa = self.instructions
        if self.isa == self.host.instruction_sets[0] and isa.architecture == "x86_64":
            # Tuned for this model of CPU, but with no more than an exported kernel checks for.
            others = [f"-{n}" for n, _ in self.host.features if n not in isa.needs + ON_EVERY_X86]
            return {"mcpu": self.host.llvm_cpu, "mattr": [*others, *(f"+{n}" for n in isa.needs)]}
        if isa.architecture == self.host.architecture:
            return {"mcpu": isa.baseline, "mattr": [f"+{name}" for name in isa.needs]}
        return {"mcpu": isa.baseline, "mtriple": f"{isa.architecture}-linux-gnu"}

    def build(self, program: Program, func: Func) -> CpuKernel:
        kernel = self._kernel(program.name, program.arguments, func)
        kernel.prepare = partial(self._prepared, program, func)
        return kernel

    def _prepared(
        self, program: Program, func: Func, constants: dict[str, Any], checks: bool
    ) -> Kernel | None:
        """A kernel for which the work on some constants, such as packing them, is already done."""
        if program.sizes or not (halves := halves_of(func, constants)):
            return None
        made = [
            Argument(str(b.name), tuple(map(int, b.shape)), ir.dtype_of(b), "output")
            for b in halves.prepared
        ]
        given = [argument for argument in program.arguments if argument.name in constants]
        arrays = self._kernel(program.name, [*given, *made], halves.once)(
            *(constants[a.name] for a in given)
        )
        prepared = dict(
            zip((a.name for a in made), arrays if len(made) > 1 else [arrays], strict=True)
        )
        taken = [*program.arguments, *(replace(argument, role="input") for argument in made)]
        kernel = BoundKernel(self._kernel(program.name, taken, halves.rest), constants | prepared)
        try:
            specimen = Reference(program, constants).specimen() if checks else None
        except ProgramError:
            return None
        if specimen:
            pairs = zip(program.arguments, specimen.values, strict=True)
            kernel(*(value for argument, value in pairs if argument.name not in constants))
        return None if specimen and specimen.fault() else kernel

    def _kernel(self, name: str, arguments: Sequence[Argument], func: Func) -> CpuKernel:
        try:
            lowered = lower(func, self.instructions, self.threads)
            module = llvm.build(lowered.params, lowered.body, self._llvm_options())
            sizes = [
                str(p.name) for p in lowered.params[len(func.params) :] if isinstance(p, tirx.Var)
            ]
            threads = self.threads if lowered.is_parallel else 1
            kernel = CpuKernel(name, arguments, module, sizes, threads, self.isa)
            if self.runs_here:
                kernel.load()
        except (RuntimeError, ValueError, TypeError) as error:
            raise TargetError(f"{name} does not compile for the CPU: {last_line(error)}") from error
        return kernel
