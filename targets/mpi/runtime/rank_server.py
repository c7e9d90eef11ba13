"""What a rank does on request: store kernels and shards, run them, and measure the network."""

import os
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm_ffi

from tilewright.programs.dtypes import Array
from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Func
from tilewright.programs.program import Program

from ...cpu.target import CpuTarget
from ...runtime.kernel import Kernel
from ..planning.sharded_program import RankPlan
from .executor import RankFailure, ScriptExecutor, Values
from .transport import Channel, MpiRequest, post, wait

_KERNEL_CACHE_SIZE = 64
_SMALL_BYTES, _LARGE_BYTES = 8, 4 << 20
_ROUNDS = 9

CpuOptions = Mapping[str, str]
"""The options of each rank's CPU target. With no ``isa``, a rank compiles for its own CPU."""


@dataclass(frozen=True)
class ShardHandle:
    """Refers to a shard that a rank stores. An output's shard is allocated when first written."""

    key: str


class RankServer:
    """The state of one rank. ``RankGroup.call_all`` calls its methods by name."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.stored: dict[str, Any] = {}
        self._compiled: dict[Hashable, Kernel] = {}

    def _kernel(self, program: Program, func: Func, cpu: CpuOptions) -> Kernel:
        """Compiles a local program, or takes it from a cache of the most recently used."""
        # The names are in the key because a kernel's errors quote them.
        key = tvm_ffi.StructuralKey(func), *program.names, *cpu.items()
        kernel = self._compiled.pop(key, None) or CpuTarget(cpu).build(program, func)
        self._compiled = dict([*self._compiled.items(), (key, kernel)][-_KERNEL_CACHE_SIZE:])
        return kernel

    def executor(self, rank_plan: RankPlan, cpu: CpuOptions) -> ScriptExecutor:
        CpuTarget(cpu).check_runnable()
        kernels = {n: self._kernel(*local, cpu) for n, local in rank_plan.kernels.items()}
        return ScriptExecutor(rank_plan.script, rank_plan.arguments, kernels, self.channel.comm)

    def serve(self, dropped: Sequence[str], method: str, arguments: Sequence[object]) -> object:
        for key in dropped:
            self.stored.pop(key, None)
        return getattr(self, method)(*arguments)

    def load(self, key: str, rank_plan: RankPlan, cpu: CpuOptions) -> str:
        """Compiles a kernel and stores it. Returns an error message, which is empty on success."""
        try:
            self.stored[key] = self.executor(rank_plan, cpu), rank_plan.arguments
        except TargetError as error:
            return str(error)
        return ""

    def process(self) -> int:
        return os.getpid()

    def keep(self, key: str, shard: Array) -> None:
        self.stored[key] = np.array(shard, order="C")

    def fetch(self, key: str) -> Array:
        return self.stored[key]

    def run(
        self, key: str, values: Values, calls: int
    ) -> tuple[float, list[Array], RankFailure | None]:
        """Runs a stored kernel. Returns the seconds of a call, the written arrays and any failure.

        Results that were passed as handles stay on the rank, and are not returned.
        """
        (executor, arguments), shards, written = self.stored[key], [], []
        for argument, value in zip(arguments, values, strict=True):
            if isinstance(value, ShardHandle):
                if value.key not in self.stored:
                    self.stored[value.key] = executor.allocate(argument)
                value = self.stored[value.key]
            elif argument.is_written:
                is_new = argument.role == "output"
                written.append(value := executor.allocate(argument) if is_new else np.array(value))
                if is_new:
                    # Poison the memory, so that results left by another kernel cannot pass a check.
                    value.reshape(-1).view(np.uint8).fill(0xFF)
            shards.append(value)

        failures: list[RankFailure | None] = []
        seconds = self._timed(lambda: failures.extend(executor.run(shards) for _ in range(calls)))
        return seconds / calls, written, next(filter(None, failures), None)

    def _timed(self, action: Callable[[], object]) -> float:
        wait([self.channel.comm.Ibarrier()])
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    def calibrate(self) -> tuple[float, float, float, float]:
        """Returns the latency, bandwidth, copy bandwidth and overlap, as ``Rates`` defines them.

        All ranks exchange messages at once, as they would in a plan, each with the ranks half the
        job away.
        """
        comm = self.channel.comm
        to, source = ((comm.rank + sign * (comm.size // 2)) % comm.size for sign in (1, -1))
        out, back = np.ones((2, _LARGE_BYTES), np.uint8)

        def start(size: int) -> list[MpiRequest]:
            return post(comm, [(out[:size], to)], [(back[:size], source)])

        def median_time(action: Callable[[], object]) -> float:
            return statistics.median(self._timed(action) for _ in range(_ROUNDS))

        def wait_after_sleep() -> float:
            requests = start(_LARGE_BYTES)
            time.sleep(min(3 * large, 0.01))
            begun = time.perf_counter()
            wait(requests)
            return time.perf_counter() - begun

        small = median_time(lambda: wait(start(_SMALL_BYTES)))
        large = median_time(lambda: wait(start(_LARGE_BYTES)))
        copied = median_time(lambda: np.copyto(back, out))
        remaining = statistics.median(wait_after_sleep() for _ in range(_ROUNDS))
        return small, _LARGE_BYTES / large, _LARGE_BYTES / copied, max(0.0, 1 - remaining / large)
