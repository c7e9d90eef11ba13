"""Runs one rank's script. Importing this module does not import TVM."""

import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.errors import TargetError
from tilewright.programs.regions import shape_of
from tilewright.programs.signature import Argument, ArgumentValue

from ...runtime.kernel import Kernel, aligned_empty
from .operations import (
    Agree,
    Allocation,
    Copy,
    Fill,
    Operation,
    RankScript,
    RunKernel,
    Transfer,
    View,
    Wait,
    views_of,
)
from .progress import making_progress
from .transport import Communicator, MpiRequest, least_of_all, post, wait

Values: TypeAlias = Sequence[ArgumentValue]
"""One value for each argument of a kernel, in order."""
_MIN_FLOPS_FOR_PROGRESS = 5e6
"""A smaller kernel ends before waking the progress thread could pay."""


@dataclass(frozen=True, order=True)
class RankFailure:
    """The error of a local kernel.

    The least of several is the one to report, since later ones may come from undefined results.
    """

    compute_index: int
    rank: int
    message: str


class Workspace:
    """The memory for a rank's intermediate arrays. Kernels that never run at once may share one."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)

    def arrays(self, allocations: Iterable[Allocation], size: int) -> dict[Allocation, Array]:
        if size > len(self._memory):
            self.release()
            self._memory = aligned_empty((size,), np.dtype(np.uint8))
        return {
            a: np.ndarray(shape_of(a.region), numpy_type(a.dtype), self._memory, a.offset)
            for a in allocations
        }


class ScriptExecutor:
    """Interprets a rank's script. ``kernels`` has the compiled kernel of each ``RunKernel``."""

    def __init__(
        self,
        script: RankScript,
        arguments: Sequence[Argument],
        kernels: Mapping[int, Kernel],
        comm: Communicator,
        workspace: Workspace | None = None,
    ) -> None:
        self._script, self.arguments, self._kernels, self._comm = script, arguments, kernels, comm
        self.workspace = workspace or Workspace()
        views = (view for op in script.operations for view in views_of(op))
        self._temporaries = {view.allocation for view in views if not view.allocation.is_argument}
        self.kernel_seconds = 0.0
        """The processor time that this thread has spent in the kernels of the last call."""
        self._shapes = {argument.name: list(argument.shape) for argument in arguments}

    def reserve(self) -> None:
        """Allocates the workspace now. In a call, a lack of memory would end all ranks."""
        self.workspace.arrays((), self._script.workspace_bytes)

    def shard_shape(self, argument: Argument) -> tuple[int, ...]:
        return shape_of(self._script.arguments[argument.name].region) if argument.shape else ()

    def _describe(self, error: TargetError) -> str:
        """Words a local kernel's error in terms of the whole program's buffers."""
        if not (found := re.search(r"an index into (.+)\[.*\] is out of range", str(error))):
            return str(error)
        return f"an index into {found[1]}{self._shapes.get(found[1], '')} is out of range."

    def run(self, values: Values) -> RankFailure | None:
        """Runs the script on this rank's shards. No transfer is pending when it returns."""
        named = {a.name: value for a, value in zip(self.arguments, values, strict=True)}
        scalars = [named[a.name] for a in self.arguments if a.role == "scalar"]

        def call(op: RunKernel, arrays: list[Array]) -> None:
            start = time.thread_time()
            self._kernels[op.compute_index](*arrays, *scalars)
            self.kernel_seconds += time.thread_time() - start

        self.kernel_seconds = 0.0
        return self._interpret(self._script.operations, named, call)

    def holding(self, constants: Mapping[str, ArgumentValue]) -> "ScriptExecutor | RankFailure":
        """Returns an executor that does not take some inputs, given this rank's shards of them.

        Their transfers happen now, so all ranks must call this. Each kernel keeps what it reads of
        them, packed if it was compiled for that.
        """
        scalars = [argument.name for argument in self.arguments if argument.role == "scalar"]
        kernels = dict(self._kernels)

        def prepare(op: RunKernel, arrays: list[Array]) -> None:
            own = {v.allocation.name: array for v, array in zip(op.views, arrays, strict=True)}
            own |= {name: constants[name] for name in scalars if name in constants}
            kernels[op.compute_index] = kernels[op.compute_index]._prepared(own)

        setup, script = self._script.split(constants.keys())
        failure = self._interpret(setup, constants, prepare)
        self.workspace.release()  # A call never touches the pages that held only constants.
        if failure:
            return failure
        arguments = [argument for argument in self.arguments if argument.name not in constants]
        bound = ScriptExecutor(script, arguments, kernels, self._comm, self.workspace)
        bound._shapes = self._shapes
        return bound

    def _interpret(
        self,
        operations: Sequence[Operation],
        shards: Mapping[str, ArgumentValue],
        call: Callable[[RunKernel, list[Array]], None],
    ) -> RankFailure | None:
        """After a kernel fails, the later ones are skipped.

        The transfers still happen, since the other ranks wait for them.
        """
        arrays = self.workspace.arrays(self._temporaries, self._script.workspace_bytes)
        for name, allocation in self._script.arguments.items():
            if name in shards:
                arrays[allocation] = shards[name].reshape(shape_of(allocation.region))
        pending, failure, may_compute = dict[Transfer, list[MpiRequest]](), None, True

        def array_of(view: View) -> Array:
            return arrays[view.allocation][view.slices]

        for op in operations:
            match op:
                case RunKernel() if may_compute:
                    is_long = op.flop_count > _MIN_FLOPS_FOR_PROGRESS
                    requests = [r for own in pending.values() for r in own] if is_long else []
                    try:
                        with making_progress(requests) if requests else nullcontext():
                            call(op, list(map(array_of, op.views)))
                    except TargetError as error:
                        message = self._describe(error)
                        failure = RankFailure(op.compute_index, self._comm.rank, message)
                        may_compute = False
                case Agree():
                    may_compute = bool(least_of_all(self._comm, may_compute))
                case Copy(combine=None):
                    array_of(op.target)[...] = array_of(op.source)
                case Copy():
                    total = array_of(op.target)
                    with np.errstate(all="ignore"):
                        getattr(np, str(op.combine))(total, array_of(op.source), out=total)
                case Fill():
                    array_of(op.target)[...] = op.value
                case Transfer():
                    sends = [(array_of(view), peer) for view, peer in op.sends]
                    receives = [(array_of(view), peer) for view, peer in op.receives]
                    pending[op] = post(self._comm, sends, receives)
                case Wait():
                    wait(pending.pop(op.transfer))
        return failure
