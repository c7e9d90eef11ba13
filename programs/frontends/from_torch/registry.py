"""The table of the operators of ATen, and of PyTorch's primitives, that are lowered directly.

All others reach these through PyTorch's own decompositions. A lowering takes what PyTorch has
inferred about the result, and then the operator's arguments. Its result is cast and broadcast.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from ..graphs import scalars
from ..graphs.dimensions import Dim, Shape
from ..graphs.graph import GraphTensor, Operand, TensorGraph

Tensor: TypeAlias = GraphTensor
Results: TypeAlias = Sequence[GraphTensor | None]
"""None stands for a result that is not computed, which is fine as long as nothing uses it."""
_Lowering = TypeVar("_Lowering", bound=Callable[..., Any])

LOWERINGS: dict[str, Callable[..., Any]] = {}
"""By an operator's name with its overload, or without one for all of its overloads."""


@dataclass(frozen=True)
class Inferred:
    """The shapes of an operator's results, and the type of the first."""

    graph: TensorGraph
    shapes: Sequence[Shape]
    dtype: str
    promoted: Callable[[], str]
    """Returns the type in which PyTorch compares the first two arguments."""
    layout: Callable[[], tuple[list[Dim], Dim]]
    """Returns the strides and the storage offset that the first argument has in PyTorch."""

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def operand(self, x: Operand, dtype: str | None = None) -> Tensor:
        """Returns a tensor or a number in a type, by default that of the result's arithmetic."""
        dtype = dtype or scalars.wide_type(self.dtype)
        return x.astype(dtype) if isinstance(x, GraphTensor) else self.graph.full((), x, dtype)


def lowers(names: str) -> Callable[[_Lowering], _Lowering]:
    def register(function: _Lowering) -> _Lowering:
        for name in names.split():
            LOWERINGS[name if name.startswith("prims.") else f"aten.{name}"] = function
        return function

    return register
