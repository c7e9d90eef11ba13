"""The CPU target: ``cpu``, ``cpu:threads=1``, ``cpu:isa=avx2``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.grouping import MAX_BLOCKS_IN_A_GROUP, group_starts
from tilewright.programs.analysis.outlining import corresponding_names, outline, top_level_nests
from tilewright.programs.errors import TargetError, last_line, unknown_name
from tilewright.programs.ir import Func, SBlock
from tilewright.programs.keys import structural_key, unkeyed_details
from tilewright.programs.lowering.block_lowering import TENSORIZED_BODY
from tilewright.programs.program import Program
from tilewright.programs.signature import ArgumentValue

from ..base import Pieces, Target
from ..group_calls import GroupCall, renamed_errors
from ..roofline import Roofline
from ..runtime.kernel import Kernel
from ..staging import Routine, StagedCalls, build_in_stages
from . import roofline_probes
from .code_versions import generate_code
from .driver import CodeCall, join
from .instruction_sets import INSTRUCTION_SETS, X86_BASE_FEATURES
from .lifting import with_constant_blocks_lifted
from .lowering import lower
from .machine import CpuKey, this_machine
from .micro_kernels import available, byte_dot_factor
from .passes.math_functions import INSTRUCTION_COUNTS, SINGLE_INSTRUCTIONS
from .passes.vectors.flipped_constants import with_flipped_constants
from .pieces import MIN_OPERATIONS_FOR_A_THREAD, key_of, pieces_of
from .runtime.cores import usable_cores
from .runtime.jit import KernelCode, with_own_runtime
from .runtime.kernel import CpuKernel

_OPTIONS = ("threads", "isa")
_MAX_THREADS = 1024
_ROOFLINE_SIZES = (1 << 19, 1 << 22, 1 << 24, 1 << 27)


def _is_long(func: Func) -> bool:
    return len(top_level_nests(func)) > 2 * MAX_BLOCKS_IN_A_GROUP


class CpuTarget(Target):
    """This host's CPU, with a choice of instruction set and thread count."""

    kind = "cpu"
    needs_vectors = True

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
        if not threads.isdecimal() or len(threads) > 4 or not 1 <= int(threads) <= _MAX_THREADS:
            raise TargetError(f"cpu: threads must be from 1 to {_MAX_THREADS}, not {threads!r}.")
        self.threads = int(threads)
        self.instructions = isa = INSTRUCTION_SETS[self.isa]
        self.vector_bytes, self.registers = isa.vector_bytes, isa.registers
        self.keeps_subnormals = not any(dot.flushes_subnormals for dot in available(isa))

    @property
    def spec(self) -> str:
        return f"cpu:threads={self.threads},isa={self.isa}"

    @property
    def machine(self) -> str:
        cores = min(self.threads, usable_cores())
        return CpuKey(self.host.name, self.isa, self.host.caches, self.threads, cores).encode()

    @property
    def stamp(self) -> str:
        return f"{super().stamp}, {self._llvm_options()}"

    @classmethod
    def from_record(cls, machine: str) -> "CpuTarget":
        """Returns a target with the instructions, threads and caches of a record's ``machine``.

        It is used to compute the features of candidates that were timed on that machine.
        """
        key = CpuKey.decode(machine)
        target = cls({"isa": key.isa, "threads": str(key.threads)})
        target.host = replace(target.host, caches=key.caches)
        return target

    @property
    def cores(self) -> int:
        return usable_cores()

    @property
    def host_threads(self) -> int:
        return self.threads

    @property
    def has_threads(self) -> bool:
        return self.threads > 1

    def obstacles_in(self, block: SBlock) -> list[str]:
        names = {ir.call_name(call) or "" for call in ir.collect(block.body, ir.Call)}
        found = [
            f"{block.name_hint} calls {name}, which has no vector form, for each element."
            for name in sorted(names - INSTRUCTION_COUNTS.keys() - SINGLE_INSTRUCTIONS)
        ]
        if ir.collect(block.body, tirx.While):
            found.append(f"{block.name_hint} has a while loop, which runs for each element alone.")
        return found

    def roofline(self, seconds_of: Callable[[Callable[[], object]], float]) -> Roofline:
        call, operations = roofline_probes.arithmetic_probe(self)
        flops, sizes, bandwidths = operations / seconds_of(call), [], []
        for call, size in (roofline_probes.bandwidth_probe(self, size) for size in _ROOFLINE_SIZES):
            sizes.append(size)
            bandwidths.append(size / seconds_of(call))
        return Roofline(flops, sizes, bandwidths, byte_dot_factor(self.instructions))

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

    def _llvm_options(self) -> dict[str, str | list[str]]:
        isa, enabled = self.instructions, [f"+{name}" for name in self.instructions.features]
        if self.isa == self.host.instruction_sets[0] and isa.architecture == "x86_64":
            # Tune for this CPU model, but use only the features that an exported kernel checks for.
            allowed = isa.features + X86_BASE_FEATURES
            disabled = [f"-{name}" for name, _ in self.host.features if name not in allowed]
            return {"mcpu": self.host.llvm_cpu, "mattr": disabled + enabled}
        if isa.architecture == self.host.architecture:
            return {"mcpu": isa.generic_cpu, "mattr": enabled}
        triple = f"{isa.architecture}-linux-gnu"
        return {"mcpu": isa.generic_cpu, "mattr": enabled, "mtriple": triple}

    @property
    def preparer(self) -> "CpuTarget":
        return self if self.runs_here else CpuTarget({})

    def with_constant_blocks_lifted(self, func: Func) -> Func:
        return with_constant_blocks_lifted(func)

    def _routine(self, program: Program, func: Func) -> Routine:
        if TENSORIZED_BODY not in func.attrs and not _is_long(func):
            func = with_flipped_constants(func, self.instructions)
        return Routine.of(program, func)

    def build(self, program: Program, func: Func) -> Kernel:
        return build_in_stages(self._routine(program, func), self.compile, self.preparer.compile)

    def build_candidate(self, program: Program, func: Func, pieces: Pieces) -> Kernel:
        if TENSORIZED_BODY in func.attrs or _is_long(func):
            return self.build(program, func)
        may_cut = program.operations >= MIN_OPERATIONS_FOR_A_THREAD * self.threads
        # A candidate runs here, so this target also prepares its constants.
        reusing = partial(self._compile_reusing, pieces, may_cut)
        return build_in_stages(self._routine(program, func), reusing, reusing)

    def _compile_reusing(self, known: Pieces, may_cut: bool, routine: Routine) -> CpuKernel:
        def code_of(piece: Func) -> KernelCode:
            if not isinstance(code := known.get(key := key_of(piece)), KernelCode):
                code = known[key] = replace(self._generate(routine.name, piece), llvm_ir="")
            return code

        if not may_cut or len(pieces := pieces_of(routine.func)) == 1:
            return CpuKernel(routine.name, routine.arguments, code_of(routine.func))
        calls = [
            CodeCall(code, [str(param.name) for param in piece.params], code.errors)
            for piece, code in zip(pieces, map(code_of, pieces), strict=True)
        ]
        joined = join(routine.func, calls, self._llvm_options(), shares_slots=False)
        return CpuKernel(routine.name, routine.arguments, joined)

    def warm_up(self, kernel: Kernel, values: Sequence[ArgumentValue]) -> None:
        kernel._prepare_first_call()

    def link(self, program: Program, calls: Sequence[GroupCall]) -> Kernel:
        staged, code_calls = StagedCalls(program, calls), []
        for call in staged.calls:
            assert isinstance(call.kernel, CpuKernel)
            errors = renamed_errors(call.kernel.code.errors, call.names)
            code_calls.append(CodeCall(call.kernel.code, call.arguments, errors, call.condition))
        code = join(staged.main.func, code_calls, self._llvm_options())
        return staged.kernel(CpuKernel(program.name, staged.main.arguments, code))

    def compile(self, routine: Routine) -> CpuKernel:
        name, arguments, func = routine.name, routine.arguments, routine.func
        if not _is_long(func) or TENSORIZED_BODY in func.attrs:
            return CpuKernel(name, arguments, self._generate(name, func))
        # Lowering and LLVM take more than linear time, so a long function is compiled in pieces.
        codes, calls = dict[object, tuple[KernelCode, Func]](), []
        for piece in outline(func, group_starts(func)):
            if (key := (structural_key(piece), unkeyed_details(piece))) not in codes:
                codes[key] = self._generate(name, piece), piece
            code, first = codes[key]
            errors = renamed_errors(code.errors, corresponding_names(first, piece))
            calls.append(CodeCall(code, [str(param.name) for param in piece.params], errors))
        return CpuKernel(name, arguments, join(func, calls, self._llvm_options()))

    def _generate(self, name: str, func: Func) -> KernelCode:
        isa, has_micro_kernels = self.instructions, TENSORIZED_BODY in func.attrs
        # Code with micro-kernels is loaded from its LLVM IR, which has room for only one version.
        isa = replace(isa, optional_features=()) if has_micro_kernels else isa
        lowered = lower(func, isa, self.threads)
        body = with_own_runtime(lowered.body, self.threads)
        try:
            llvm_ir, assembly = generate_code(lowered.params, body, isa, self._llvm_options())
        except (RuntimeError, ValueError, TypeError) as error:
            # Only a micro-kernel is the user's own code. Any other failure is an internal error.
            if not has_micro_kernels:
                raise
            raise TargetError(
                f"{name} does not compile for the CPU with its micro-kernels: {last_line(error)}"
            ) from error
        return KernelCode(
            llvm_ir,
            assembly,
            self.isa,
            self.threads,
            lowered.is_parallel,
            lowered.size_names,
            lowered.errors,
            has_micro_kernels,
        )
