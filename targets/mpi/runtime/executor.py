"""Running one rank's script. Importing this module does not import TVM."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.programs.dtypes import numpy_type
from tilewright.programs.signature import Argument

from ...runtime.kernel import aligned_empty
from ..planning.regions import shape_of
from .operations import Block, Copy, Fill, Run, Script, Transfer, View, Wait, views_of
from .transport import post, wait


class Executor:
    def __init__(
        self,
        script: Script,
        arguments: Sequence[Argument],
        kernels: Mapping[int, Callable[..., Any]],
        comm: Any,
    ) -> None:
        self._script, self._arguments, self._kernels, self._comm = script, arguments, kernels, comm
        memory = aligned_empty((script.workspace,), np.dtype(np.uint8))
        blocks = {view.block for step in script.steps for view in views_of(step)}
        self._workspace: dict[Block, Any] = {
            b: np.ndarray(shape_of(b.box), numpy_type(b.dtype), memory, b.offset)
            for b in blocks
            if not b.is_argument
        }

    def allocate(self, argument: Argument) -> Any:
        shape = shape_of(self._script.arguments[argument.name].box)
        return aligned_empty(shape if argument.shape else (), numpy_type(argument.dtype))

    def run(self, values: Sequence[Any]) -> None:
        """On this rank's shards. No transfer is pending when it returns."""
        arrays, scalars, pending = dict(self._workspace), [], {}
        for argument, value in zip(self._arguments, values, strict=True):
            if argument.role == "scalar":
                scalars.append(value)
            else:
                block = self._script.arguments[argument.name]
                arrays[block] = value.reshape(shape_of(block.box))

        def at(view: View) -> Any:
            return arrays[view.block][view.slices]

        for step in self._script.steps:
            match step:
                case Run():
                    self._kernels[step.number](*map(at, step.views), *scalars)
                case Copy(combine=None):
                    at(step.target)[...] = at(step.source)
                case Copy():
                    total = at(step.target)
                    with np.errstate(all="ignore"):
                        getattr(np, str(step.combine))(total, at(step.source), out=total)
                case Fill():
                    at(step.target)[...] = step.value
                case Transfer():
                    sides = ([(at(v), peer) for v, peer in s] for s in (step.sends, step.receives))
                    pending[step] = post(self._comm, *sides)
                case Wait():
                    wait(pending.pop(step.transfer))
