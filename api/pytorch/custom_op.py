"""``tw.torch_op``. This module never imports TVM, and imports PyTorch only when called."""

import itertools
import re
import zlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tilewright.programs.catalogue.library_calls import as_array
from tilewright.programs.errors import TargetError
from tilewright.programs.signature import Argument, ArgumentValue
from tilewright.targets.runtime.kernel import Kernel, check_within_limits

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
    # A SymInt is signed, and so lacks the upper half of a uint64.
    kind = {"bool": "bool", "uint64": "Scalar"}.get(argument.dtype, "SymInt")
    return f"{kind} arg{n}"


class _TorchOperator:
    """The real and the fake implementation of a kernel's custom op."""

    def __init__(self, kernel: Kernel, torch: ModuleType) -> None:
        self._kernel, self._torch, self._openmp = kernel, torch, OpenMpRuntime(torch._C.__file__)
        self.inputs = [argument for argument in kernel.arguments if argument.role != "output"]
        self.outputs = [argument for argument in kernel.arguments if argument.role == "output"]

    def _device_of(self, tensors: "Sequence[tuple[Argument, Tensor]]") -> str:
        """Returns ``"cpu"`` or ``"meta"``, after checking that all the tensors are there."""
        device = "meta" if tensors and tensors[0][1].is_meta else "cpu"
        for argument, tensor in tensors:
            if tensor.device.type != device:
                raise TargetError(
                    f"{self._kernel.name} takes tensors that are all on the CPU, or all on the "
                    f"meta device, and argument {argument.name} is on {tensor.device}."
                )
        return device

    def _check_meta_tensor(
        self, argument: Argument, tensor: "Tensor", sizes: dict[str, int]
    ) -> None:
        """Refuses what a real call would, since no kernel runs that could."""
        wanted = f"{argument.dtype}{list(argument.shape_given(sizes))}"
        given = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        if given != wanted and all(isinstance(size, int) for size in tensor.shape):
            raise TargetError(f"argument {argument.name} must be {wanted}, not {given}.")

    def _allocate_outputs(self, values: Sequence[ArgumentValue]) -> "list[Tensor]":
        """Returns empty output tensors. During tracing, their sizes may be symbolic."""
        pairs = list(zip(self.inputs, values, strict=True))
        tensors = [(a, value) for a, value in pairs if a.role != "scalar"]
        sizes = self._kernel._solve_sizes(
            {a.name: tensor.shape for a, tensor in tensors},
            {a.name: value for a, value in pairs if a.role == "scalar" and "int" in a.dtype},
        )
        device, outputs = self._device_of(tensors), []
        for argument, tensor in tensors if device == "meta" else ():
            self._check_meta_tensor(argument, tensor, sizes)
        for argument in self.outputs:
            shape: Any = argument.shape_given(sizes)
            # Comparing a traced size would make PyTorch specialize the graph on it.
            if not any(isinstance(size, self._torch.SymInt) for size in shape):
                if not all(isinstance(size, int) and size >= 0 for size in shape):
                    raise TargetError(
                        f"argument {argument.name}: the inputs give it the shape {shape}."
                    )
                check_within_limits(argument.name, shape)
            dtype = getattr(self._torch, argument.dtype)
            outputs.append(self._torch.empty(shape, dtype=dtype, device=device))
        return outputs

    def run_fake(self, *values: ArgumentValue) -> "Tensor | tuple[Tensor, ...] | None":
        """Returns outputs of the right shapes without running, for tracing and meta tensors."""
        outputs = self._allocate_outputs(values)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def run(self, *values: ArgumentValue) -> "Tensor | tuple[Tensor, ...] | None":
        """Runs the kernel. A strided tensor is copied first, and copied back if it is written."""
        outputs, arrays, copy_back = self._allocate_outputs(values), [], []
        given, made = iter(values), iter(outputs)
        for argument in self._kernel.arguments:
            value = next(made if argument.role == "output" else given)
            if argument.role == "scalar":
                arrays.append(value)
                continue
            if value.dtype != getattr(self._torch, argument.dtype):
                raise TargetError(
                    f"argument {argument.name} must have type {argument.dtype}, not {value.dtype}."
                )
            arrays.append(as_array(contiguous := value.contiguous()))
            if argument.is_written and contiguous is not value:
                copy_back.append((value, contiguous))
        with self._openmp.workers_blocked(self._torch.get_num_threads()):
            self._kernel(*arrays)
        for value, contiguous in copy_back:
            value.copy_(contiguous)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def torch_op(kernel: Kernel, name: str | None = None) -> Callable[..., ArgumentValue]:
    """Returns a PyTorch custom op that takes a kernel's inputs and returns its outputs.

    The op takes CPU tensors, does not copy contiguous ones, and works under ``torch.compile``. Meta
    tensors give meta outputs. It has no gradient unless you register one. With a ``name``, it is
    also ``torch.ops.tilewright.<name>``.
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
        schema=f"({parameters}) -> ({', '.join(['Tensor'] * len(operator.outputs))})",
    )
    op.register_fake(operator.run_fake)
    return op
