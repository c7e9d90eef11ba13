"""``tw.from_torch``. This module imports PyTorch only when that is called."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...errors import ProgramError
from ...program import Program


def from_torch(
    model: Callable[..., object],
    example_inputs: Sequence[object] | Mapping[str, object],
    dynamic_shapes: object = None,
) -> Program:
    """The program of a PyTorch module or function, whose weights become its constants.

    Args:
        model: What ``torch.export`` can trace. Put a module in ``eval()`` mode first.
        example_inputs: The arguments of one call, in order or by name. The program takes their
            tensors, in that order, and keeps the values of the others.
        dynamic_shapes: As for ``torch.export.export``. Each ``Dim`` becomes a symbolic size of
            its name.

    Raises:
        ProgramError: It cannot be traced, or has operators that are not supported. All are listed.
    """
    try:
        import torch
    except ImportError:
        raise ProgramError("from_torch needs PyTorch: pip install torch.") from None
    from .exported_programs import exported, program_of

    if not callable(model):
        raise ProgramError(f"from_torch takes a module or a function, not {type(model).__name__}.")
    inputs: Any = [example_inputs] if isinstance(example_inputs, torch.Tensor) else example_inputs
    if not isinstance(inputs, list | tuple | Mapping):
        kind = type(inputs).__name__
        raise ProgramError(f"example_inputs is a tuple or a dict of arguments, not {kind}.")
    name = getattr(model, "__name__", type(model).__name__).strip("<>")
    return program_of(exported(model, inputs, dynamic_shapes), name)
