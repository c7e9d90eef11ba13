"""What a rank does on request: it keeps kernels and shards, runs them, and measures its links."""

import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm_ffi

from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Func
from tilewright.programs.program import Program

from ...cpu.target import CpuTarget
from ...runtime.kernel import Kernel
from ..planning.sharded_program import Part
from .executor import Executor
from .transport import Channel, post, wait

_KERNELS_KEPT = 64
_SMALL, _LARGE = 8, 4 << 20
_ROUNDS = 9

CpuOptions = Mapping[str, str]
"""Those of each rank's CPU target. With no ``isa``, a rank compiles for its own CPU."""


@dataclass(frozen=True)
class Held:
    """Stands for a shard that a rank keeps. An output's is made when it is first written."""

    key: str


class Host:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._kept: dict[str, Any] = {}
        self._compiled: dict[Any, Kernel] = {}

    def _kernel(self, program: Program, func: Func, cpu: CpuOptions) -> Kernel:
        key = tvm_ffi.StructuralKey(func), *cpu.items()
        kernel = self._compiled.pop(key, None)
        kernel = kernel or CpuTarget(cpu).build(program, func)
        self._compiled = dict([*self._compiled.items(), (key, kernel)][-_KERNELS_KEPT:])
        return kernel

    def executor(self, part: Part, cpu: CpuOptions) -> Executor:
        CpuTarget(cpu).check_runnable()
        kernels = {n: self._kernel(*share, cpu) for n, share in part.kernels.items()}
        return Executor(part.script, part.arguments, kernels, self.channel.comm)

    def serve(self, dropped: Sequence[str], method: str, arguments: Sequence[Any]) -> Any:
        for key in dropped:
            self._kept.pop(key, None)
        return getattr(self, method)(*arguments)

    def clear(self) -> None:
        self._kept.clear()

    def load(self, key: str, part: Part, cpu: CpuOptions) -> str:
        """Gives what went wrong, if anything."""
        try:
            self._kept[key] = self.executor(part, cpu), part.arguments
        except TargetError as error:
            return str(error)
        return ""

    def process(self) -> int:
        return os.getpid()

    def keep(self, key: str, shard: Any) -> None:
        self._kept[key] = np.array(shard, order="C")

    def fetch(self, key: str) -> Any:
        return self._kept[key]

    def run(self, key: str, values: Sequence[Any], calls: int) -> tuple[float, list[Any]]:
        """The seconds of a call, and the written shards that it does not keep."""
        (executor, arguments), shards, written = self._kept[key], [], []
        for argument, value in zip(arguments, values, strict=True):
            if isinstance(value, Held):
                if value.key not in self._kept:
                    self._kept[value.key] = executor.allocate(argument)
                value = self._kept[value.key]
            elif argument.is_written:
                is_new = argument.role == "output"
                written.append(value := executor.allocate(argument) if is_new else np.array(value))
                if is_new:
                    # Stale results of another kernel must not pass a check.
                    value.reshape(-1).view(np.uint8).fill(0xFF)
            shards.append(value)

        def run_all() -> None:
            for _ in range(calls):
                executor.run(shards)

        return self._timed(run_all) / calls, written

    def _timed(self, action: Callable[[], Any]) -> float:
        wait([self.channel.comm.Ibarrier()])
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    def calibrate(self) -> tuple[float, float, float, float]:
        """Seconds for a message, bytes a second sent and copied, and the share that work hides.

        All ranks trade at once with the one half the job away, as they would in a plan.
        """
        comm = self.channel.comm
        to, source = ((comm.rank + sign * (comm.size // 2)) % comm.size for sign in (1, -1))
        out, back = np.ones((2, _LARGE), np.uint8)

        def start(size: int) -> Any:
            return post(comm, [(out[:size], to)], [(back[:size], source)])

        def typical(action: Callable[[], Any]) -> float:
            return statistics.median(self._timed(action) for _ in range(_ROUNDS))

        def left_after_work() -> float:
            requests = start(_LARGE)
            time.sleep(min(3 * large, 0.01))
            begun = time.perf_counter()
            wait(requests)
            return time.perf_counter() - begun

        small, large = typical(lambda: wait(start(_SMALL))), typical(lambda: wait(start(_LARGE)))
        copied = typical(lambda: np.copyto(back, out))
        left = statistics.median(left_after_work() for _ in range(_ROUNDS))
        return small, _LARGE / large, _LARGE / copied, max(0.0, 1 - left / large)
