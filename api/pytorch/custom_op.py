"""``tw.torch_op``. This module imports neither TVM nor, until it is called, PyTorch."""

import itertools
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.programs.catalogue.library_calls import as_array
from tilewright.programs.errors import TargetError
from tilewright.programs.signature import Argument, Size
from tilewright.targets.runtime.kernel import Kernel

from .openmp import OpenMp

_numbers = itertools.count()


def _declared(n: int, argument: Argument) -> str:
    if argument.role == "scalar":
        kind = (
            "float"
            if "float" in argument.dtype
            else "bool"
            if argument.dtype == "bool"
            else "SymInt"
        )
    else:
        kind = f"Tensor(a{n}!)" if argument.is_written else "Tensor"
    return f"{kind} arg{n}"


class _Operator:
    def __init__(self, kernel: Kernel, torch: Any) -> None:
        self._kernel, self._torch, self._openmp = kernel, torch, OpenMp(torch._C.__file__)
        self.taken = [argument for argument in kernel.arguments if argument.role != "output"]
        self.outputs = [argument for argument in kernel.arguments if argument.role == "output"]

    def _allocated(self, values: Sequence[Any]) -> list[Any]:
        """While a graph is traced, the sizes may be PyTorch's symbols."""
        pairs = list(zip(self.taken, values, strict=True))
        sizes = {a.name: value for a, value in pairs if a.role == "scalar"}
        for argument, value in pairs:
            if argument.role != "scalar":
                argument.learn_sizes(value.shape, sizes)
        shapes = [a.shape_given(sizes) for a in self.outputs]
        if any(isinstance(size, Size) for shape in shapes for size in shape):
            raise TargetError(
                f"the inputs of {self._kernel.name} do not settle its outputs' shapes."
            )
        return [
            self._torch.empty(shape, dtype=getattr(self._torch, a.dtype), device="cpu")
            for a, shape in zip(self.outputs, shapes, strict=True)
        ]

    def shapes_only(self, *values: Any) -> Any:
        made = self._allocated(values)
        return made[0] if len(made) == 1 else tuple(made) or None

    def run(self, *values: Any) -> Any:
        made, written = self._allocated(values), []
        named = {a.name: tensor for a, tensor in zip(self.outputs, made, strict=True)}
        for argument, value in zip(self.taken, values, strict=True):
            named[argument.name] = value if argument.role == "scalar" else value.contiguous()
            if argument.is_written and named[argument.name] is not value:
                written.append((value, named[argument.name]))
        arrays = [
            named[a.name] if a.role == "scalar" else as_array(named[a.name])
            for a in self._kernel.arguments
        ]
        with self._openmp.asleep(self._torch.get_num_threads()):
            self._kernel(*arrays)
        for value, dense in written:
            value.copy_(dense)
        return made[0] if len(made) == 1 else tuple(made) or None


def torch_op(kernel: Kernel, name: str | None = None) -> Callable[..., Any]:
    """A PyTorch custom op that takes all but a kernel's outputs, and gives those.

    It works on CPU tensors, with no copy of a contiguous one, and under ``torch.compile``. It has
    no gradient unless you register one. With a ``name``, it is ``torch.ops.tilewright.<name>``.
    """
    try:
        import torch
    except ImportError:
        raise TargetError("torch_op needs PyTorch: pip install torch.") from None
    if not isinstance(kernel, Kernel):
        raise TargetError(f"torch_op takes a Kernel, not {type(kernel).__name__}.")
    if name is not None and not (
        isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name)
    ):
        raise TargetError(f"an op's name is ASCII letters, digits and underscores, not {name!r}.")
    if name is not None and hasattr(torch.ops.tilewright, name):
        raise TargetError(f"there is an op tilewright::{name} already.")
    operator = _Operator(kernel, torch)
    # PyTorch caches compiled graphs on disk by an op's name, so the name follows the shapes.
    name = name or f"kernel{next(_numbers)}_{zlib.crc32(repr(kernel.arguments).encode()):08x}"
    parameters = ", ".join(itertools.starmap(_declared, enumerate(operator.taken)))
    op = torch.library.custom_op(
        f"tilewright::{name}",
        operator.run,
        mutates_args=[f"arg{n}" for n, a in enumerate(operator.taken) if a.is_written],
        device_types="cpu" if any(a.role != "scalar" for a in operator.taken) else None,
        schema=f"({parameters}) -> ({', '.join(['Tensor'] * len(operator.outputs))})",
    )
    op.register_fake(operator.shapes_only)
    return op
