"""``tw.torch_op``. This module never imports TVM, and imports PyTorch only when called."""

import itertools
import re
import zlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from tilewright.programs.catalogue.library_calls import as_array
from tilewright.programs.errors import TargetError
from tilewright.programs.signature import Argument, ArgumentValue, Size
from tilewright.targets.runtime.kernel import Kernel

from .openmp import OpenMpRuntime

if TYPE_CHECKING:
    from torch import Tensor

_op_numbers = itertools.count()


def _schema_parameter(n: int, argument: Argument) -> str:
    """Returns the declaration of parameter ``n`` in PyTorch's schema language."""
    if argument.role != "scalar":
        return f"Tensor(a{n}!) arg{n}" if argument.is_written else f"Tensor arg{n}"
    if "float" in argument.dtype:
        return f"float arg{n}"
    return f"bool arg{n}" if argument.dtype == "bool" else f"SymInt arg{n}"


class _TorchOperator:
    """The real and the fake implementation of a kernel's custom op."""

    def __init__(self, kernel: Kernel, torch: ModuleType) -> None:
        self._kernel, self._torch, self._openmp = kernel, torch, OpenMpRuntime(torch._C.__file__)
        self.inputs = [argument for argument in kernel.arguments if argument.role != "output"]
        self.outputs = [argument for argument in kernel.arguments if argument.role == "output"]

    def _allocate_outputs(self, values: Sequence[ArgumentValue]) -> "list[Tensor]":
        """Returns empty output tensors. During tracing, their sizes may be symbolic."""
        pairs = list(zip(self.inputs, values, strict=True))
        sizes = {a.name: value for a, value in pairs if a.role == "scalar"}
        for argument, value in pairs:
            if argument.role != "scalar":
                argument.learn_sizes(value.shape, sizes)
        shapes = [a.shape_given(sizes) for a in self.outputs]
        if any(isinstance(size, Size) for shape in shapes for size in shape):
            raise TargetError(
                f"the inputs of {self._kernel.name} do not determine its outputs' shapes."
            )
        return [
            self._torch.empty(shape, dtype=getattr(self._torch, a.dtype), device="cpu")
            for a, shape in zip(self.outputs, shapes, strict=True)
        ]

    def run_fake(self, *values: ArgumentValue) -> "Tensor | tuple[Tensor, ...] | None":
        """Returns outputs of the right shapes without running, for ``torch.compile``'s tracing."""
        outputs = self._allocate_outputs(values)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def run(self, *values: ArgumentValue) -> "Tensor | tuple[Tensor, ...] | None":
        """Runs the kernel. A strided tensor is copied first, and copied back if it is written."""
        outputs, copy_back = self._allocate_outputs(values), []
        named = {a.name: tensor for a, tensor in zip(self.outputs, outputs, strict=True)}
        for argument, value in zip(self.inputs, values, strict=True):
            named[argument.name] = value if argument.role == "scalar" else value.contiguous()
            if argument.is_written and named[argument.name] is not value:
                copy_back.append((value, named[argument.name]))
        arrays = [
            named[a.name] if a.role == "scalar" else as_array(named[a.name])
            for a in self._kernel.arguments
        ]
        with self._openmp.workers_blocked(self._torch.get_num_threads()):
            self._kernel(*arrays)
        for value, contiguous in copy_back:
            value.copy_(contiguous)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def torch_op(kernel: Kernel, name: str | None = None) -> Callable[..., ArgumentValue]:
    """Returns a PyTorch custom op that takes a kernel's inputs and returns its outputs.

    The op takes CPU tensors, does not copy contiguous ones, and works under ``torch.compile``. It
    has no gradient unless you register one. With a ``name``, it is also
    ``torch.ops.tilewright.<name>``.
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
    operator = _TorchOperator(kernel, torch)
    # PyTorch caches compiled graphs on disk by an op's name, so the name depends on the shapes.
    name = name or f"kernel{next(_op_numbers)}_{zlib.crc32(repr(kernel.arguments).encode()):08x}"
    parameters = ", ".join(itertools.starmap(_schema_parameter, enumerate(operator.inputs)))
    op = torch.library.custom_op(
        f"tilewright::{name}",
        operator.run,
        mutates_args=[f"arg{n}" for n, a in enumerate(operator.inputs) if a.is_written],
        device_types="cpu" if any(a.role != "scalar" for a in operator.inputs) else None,
        schema=f"({parameters}) -> ({', '.join(['Tensor'] * len(operator.outputs))})",
    )
    op.register_fake(operator.run_fake)
    return op
