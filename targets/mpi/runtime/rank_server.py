"""What a rank does on request: store kernels and shards, run them, and measure the network."""

import os
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

import tvm_ffi

from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Func
from tilewright.programs.program import Program
from tilewright.programs.reference.by_regions.contents import Contents
from tilewright.programs.reference.expectations import GuardedArray, has_poison, poison
from tilewright.programs.signature import Argument, ArgumentValue

from ...cpu.target import CpuTarget
from ...runtime.kernel import Kernel, aligned_copy, aligned_empty
from ..planning.sharded_program import RankPlan
from . import links
from .executor import RankFailure, ScriptExecutor, Values, Workspace
from .layout import Layout
from .shards.npy_files import StagedFile, read_shard
from .shards.resharding import reshard
from .transport import Channel, as_bytes

_KERNEL_CACHE_SIZE = 64
_Parameters = ParamSpec("_Parameters")

CpuOptions = Mapping[str, str]
"""The options of each rank's CPU target. With no ``isa``, a rank compiles for its own CPU."""


@dataclass(frozen=True)
class ShardHandle:
    """Refers to a shard that a rank stores. An output's shard is allocated when first written."""

    key: str


def _returning_its_error(method: Callable[_Parameters, None]) -> Callable[_Parameters, str]:
    """Makes a request return its error's message, or else nothing. Raising would end all ranks."""

    @wraps(method)
    def reporting(*args: _Parameters.args, **options: _Parameters.kwargs) -> str:
        try:
            method(*args, **options)
        except TargetError as error:
            return str(error)
        except MemoryError as error:
            return f"the memory ran out: {error}"
        return ""

    return reporting


class RankServer:
    """The state of one rank. ``RankGroup.call_all`` calls its methods by name."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.stored: dict[str, Any] = {}
        """Executors and shards, by their keys."""
        self._compiled: dict[Hashable, Kernel] = {}

    def _kernel(self, program: Program, func: Func, cpu: CpuOptions) -> Kernel:
        """Compiles a local program, or takes it from a cache of the most recently used."""
        # The names are in the key because a kernel's errors quote them.
        key = tvm_ffi.StructuralKey(func), *program.names, *cpu.items()
        kernel = self._compiled.pop(key, None) or CpuTarget(cpu).build(program, func)
        self._compiled = dict([*self._compiled.items(), (key, kernel)][-_KERNEL_CACHE_SIZE:])
        return kernel

    def executor(
        self, rank_plan: RankPlan, cpu: CpuOptions, workspace: Workspace | None = None
    ) -> ScriptExecutor:
        CpuTarget(cpu).check_runnable()
        kernels = {n: self._kernel(*local, cpu) for n, local in rank_plan.kernels.items()}
        comm = self.channel.comm
        return ScriptExecutor(rank_plan.script, rank_plan.arguments, kernels, comm, workspace)

    def serve(self, dropped: Sequence[str], method: str, arguments: Sequence[object]) -> object:
        for key in dropped:
            self.stored.pop(key, None)
        return getattr(self, method)(*arguments)

    def process(self) -> int:
        return os.getpid()

    def measure_link(self, to: int, origin: int) -> links.Link:
        return links.measure_link(self.channel.comm, to, origin)

    def measure_copying(self) -> float:
        return links.copy_bandwidth(self.channel.comm)

    # Shards

    def _shard(self, key: str) -> Array:
        found = self.stored[key]
        return found.array if isinstance(found, GuardedArray) else found

    @_returning_its_error
    def allocate(self, key: str, layout: Layout, guarded_as: Argument | None = None) -> None:
        shape = layout.local_shape(self.channel.rank)
        self.stored[key] = (
            GuardedArray(shape, guarded_as)
            if guarded_as
            else aligned_empty(shape, numpy_type(layout.dtype))
        )

    @_returning_its_error
    def draw(self, key: str, layout: Layout, contents: Contents) -> None:
        contents.fill(self._shard(key), layout.region(self.channel.rank))

    @_returning_its_error
    def read(self, key: str, layout: Layout, path: Path) -> None:
        self.stored[key] = read_shard(path, layout, self.channel.rank)

    @_returning_its_error
    def save(self, key: str, file: StagedFile) -> None:
        file.write(self._shard(key), self.channel.rank)

    def reshard(self, key: str, layout: Layout, source_key: str, source: Layout) -> str:
        self.stored[key] = reshard(self.channel.comm, self._shard(source_key), source, layout)
        return ""

    def write(self, key: str, blocks: Sequence[tuple[Any, Array]]) -> None:
        for index, values in blocks:
            self._shard(key)[index] = values

    def fetch(self, key: str, indices: Sequence[Any]) -> list[Array]:
        return [self._shard(key)[index] for index in indices]

    # Kernels

    @_returning_its_error
    def load(self, key: str, rank_plan: RankPlan, cpu: CpuOptions) -> None:
        """Compiles a kernel and stores it. All stored kernels share a workspace."""
        executors = (x for x in self.stored.values() if isinstance(x, ScriptExecutor))
        shared = next((executor.workspace for executor in executors), None)
        self.stored[key] = self.executor(rank_plan, cpu, shared)
        self.stored[key].reserve()

    def hold(self, key: str, kernel: str, constants: Mapping[str, ArgumentValue]) -> str:
        """Stores a kernel that holds some of the inputs of another."""
        own = {
            name: self._shard(value.key) if isinstance(value, ShardHandle) else value
            for name, value in constants.items()
        }
        self.stored[key] = bound = self.stored[kernel].holding(own)
        return bound.message if isinstance(bound, RankFailure) else ""

    def run(
        self, key: str, values: Values, calls: int
    ) -> tuple[float, list[Array], RankFailure | None]:
        """Runs a stored kernel. Returns the seconds of a call, the written arrays and any failure.

        Results that were passed as handles stay on the rank, and are not returned.
        """
        executor, shards, written = self.stored[key], [], []

        def new(argument: Argument) -> Array:
            return aligned_empty(executor.shard_shape(argument), numpy_type(argument.dtype))

        for argument, value in zip(executor.arguments, values, strict=True):
            if isinstance(value, ShardHandle):
                if value.key not in self.stored:
                    self.stored[value.key] = new(argument)
                value = self._shard(value.key)
            elif argument.role == "inout":
                written.append(value := aligned_copy(value))
            elif argument.role == "output":
                # Results that another kernel left in this memory must not pass a check.
                written.append(value := new(argument))
                poison(value)
            shards.append(value)

        failures: list[RankFailure | None] = []
        seconds = links.seconds_of(
            self.channel.comm, lambda: failures.extend(executor.run(shards) for _ in range(calls))
        )
        return seconds / calls, written, next(filter(None, failures), None)

    def kernel_seconds(self, key: str) -> float:
        return float(self.stored[key].kernel_seconds)

    def run_guarded(
        self, key: str, values: Values, calls: int
    ) -> tuple[float, dict[str, str], RankFailure | None]:
        """Like ``run``, on guarded shards. It returns what the kernel did wrong to each."""
        pairs = zip(self.stored[key].arguments, values, strict=True)
        guarded = {a: self.stored[v.key] for a, v in pairs if isinstance(v, ShardHandle)}

        def digest(argument: Argument) -> int | None:
            is_input = argument.role == "input"
            return zlib.crc32(as_bytes(guarded[argument].array).data) if is_input else None

        before, faults = {argument: digest(argument) for argument in guarded}, {}
        for argument, shard in guarded.items():
            shard.restore_guards()
            if argument.role == "output":
                poison(shard.array)
        seconds, _, failure = self.run(key, values, calls)
        for argument, shard in guarded.items():
            if shard.is_breached:
                faults[argument.name] = f"the kernel wrote outside {argument.name}"
            elif digest(argument) != before[argument]:
                faults[argument.name] = f"the kernel changed its input {argument.name}"
            elif argument.role == "output" and has_poison(shard.array):
                faults[argument.name] = f"the kernel left a part of {argument.name} unwritten"
        return seconds, faults, failure
