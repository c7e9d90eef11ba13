"""The table of the ONNX operators that are lowered directly.

A lowering takes a ``NodeContext`` and the node's inputs, and then its attributes by name. So one
that does not name an attribute refuses a node that has it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from ..graphs.dimensions import UnsupportedError
from ..graphs.graph import GraphTensor, TensorGraph
from ..graphs.movement import integers_in

Tensor: TypeAlias = GraphTensor
Listed: TypeAlias = GraphTensor | Sequence[int] | None
"""Some integers, which older versions of an operator take as an attribute."""
_Lowering = TypeVar("_Lowering", bound=Callable[..., Any])

LOWERINGS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class NodeContext:
    graph: TensorGraph
    version: int
    outputs: int


def lowers(names: str) -> Callable[[_Lowering], _Lowering]:
    def register(function: _Lowering) -> _Lowering:
        LOWERINGS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def dims_in(listed: Listed) -> list[Any]:
    return integers_in(listed) if isinstance(listed, GraphTensor) else list(listed or ())


def numbers_in(listed: Listed) -> list[int]:
    found = dims_in(listed)
    if not all(isinstance(number, int) for number in found):
        raise UnsupportedError("an axis, a step or a count depends on sizes")
    return found
