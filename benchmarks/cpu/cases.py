"""A program beside the forms in which its peers compute the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import tilewright as tw


@dataclass(frozen=True)
class Case:
    program: tw.Program
    torch: Callable[..., object]
    """It takes tensors, and is also what ``torch.compile`` is given."""
    numpy: Callable[..., np.ndarray] | None = None
    runtime: Callable[..., Callable[[], np.ndarray]] | None = None
    """It takes the arrays, and returns a call into ONNX Runtime."""
    prepacked: Sequence[str] = ()
    """The inputs that the peer prepares ahead, and which are therefore our constants."""
