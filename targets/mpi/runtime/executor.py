"""Runs one rank's script. Importing this module does not import TVM."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.errors import TargetError
from tilewright.programs.signature import Argument, ArgumentValue

from ...runtime.kernel import Kernel, aligned_empty
from ..planning.regions import shape_of
from .operations import (
    Agree,
    Allocation,
    Copy,
    Fill,
    RankScript,
    RunKernel,
    Transfer,
    View,
    Wait,
    views_of,
)
from .transport import Communicator, least_of_all, post, wait

Values: TypeAlias = Sequence[ArgumentValue]
"""One value for each argument of a kernel, in order."""


@dataclass(frozen=True, order=True)
class RankFailure:
    """The error of a local kernel.

    The least of several is the one to report, since later ones may come from undefined results.
    """

    compute_index: int
    rank: int
    message: str


class ScriptExecutor:
    """Owns a rank's workspace and compiled kernels, and interprets its script."""

    def __init__(
        self,
        script: RankScript,
        arguments: Sequence[Argument],
        kernels: Mapping[int, Kernel],
        comm: Communicator,
    ) -> None:
        self._script, self._arguments, self._kernels, self._comm = script, arguments, kernels, comm
        memory = aligned_empty((script.workspace_bytes,), np.dtype(np.uint8))
        self._workspace: dict[Allocation, Array] = {
            a: np.ndarray(shape_of(a.region), numpy_type(a.dtype), memory, a.offset)
            for a in {view.allocation for op in script.operations for view in views_of(op)}
            if not a.is_argument
        }

    def allocate(self, argument: Argument) -> Array:
        """Returns uninitialized memory for this rank's shard of an argument."""
        shape = shape_of(self._script.arguments[argument.name].region)
        return aligned_empty(shape if argument.shape else (), numpy_type(argument.dtype))

    def _describe(self, error: TargetError) -> str:
        """Words a local kernel's error in terms of the whole program's buffers."""
        if not (found := re.search(r"an index into (.+)\[.*\] is out of range", str(error))):
            return str(error)
        shape = next((list(a.shape) for a in self._arguments if a.name == found[1]), "")
        return f"an index into {found[1]}{shape} is out of range."

    def run(self, values: Values) -> RankFailure | None:
        """Runs the script on this rank's shards. No transfer is pending when it returns.

        After a kernel fails, the later ones are skipped. The transfers still happen, since the
        other ranks wait for them.
        """
        arrays, scalars, pending = dict(self._workspace), [], {}
        failure, may_compute = None, True
        for argument, value in zip(self._arguments, values, strict=True):
            if argument.role == "scalar":
                scalars.append(value)
            else:
                allocation = self._script.arguments[argument.name]
                arrays[allocation] = value.reshape(shape_of(allocation.region))

        def array_of(view: View) -> Array:
            return arrays[view.allocation][view.slices]

        for op in self._script.operations:
            match op:
                case RunKernel() if may_compute:
                    try:
                        self._kernels[op.compute_index](*map(array_of, op.views), *scalars)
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
