"""A program's arguments as plain data. Importing this module does not import TVM."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from .dtypes import numpy_type
from .errors import TargetError
from .sizes import Size as Size
from .sizes import solve

ArgumentValue: TypeAlias = Any
"""What a call takes: a NumPy array, a DLPack tensor, a device array or a Python scalar."""
Inputs: TypeAlias = Mapping[str, ArgumentValue] | Sequence[ArgumentValue]
"""The ``inputs=`` option: values by argument name, or in the order of the arguments."""
Role: TypeAlias = Literal["input", "output", "inout", "scalar"]
"""How a program uses an argument. An ``inout`` buffer is read first, or only partly written."""


@dataclass(frozen=True)
class Argument:
    """One parameter of a program: a buffer, or a scalar, whose shape is empty."""

    name: str
    shape: tuple[int | Size, ...]
    dtype: str
    role: Role

    @property
    def is_written(self) -> bool:
        return self.role in ("output", "inout")

    @property
    def size(self) -> int:
        """The size in bytes. A symbolic dimension counts as 1."""
        elements = math.prod(size for size in self.shape if isinstance(size, int))
        return elements * numpy_type(self.dtype).itemsize

    def shape_given(self, sizes: dict[str, int]) -> tuple[int | Size, ...]:
        """Returns the shape, with a number for each size whose variables are all in ``sizes``."""
        values = [size if isinstance(size, int) else size.evaluate(sizes) for size in self.shape]
        return tuple(s if v is None else v for s, v in zip(self.shape, values, strict=True))

    def learn_sizes(self, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
        """Add to ``sizes`` the variables whose values follow from an actual array's shape."""
        pairs = zip(self.shape, shape, strict=False)
        solve([(size, actual) for size, actual in pairs if isinstance(size, Size)], sizes)


def solve_sizes(
    arguments: Sequence[Argument], shapes: Mapping[str, Sequence[int]], scalars: Mapping[str, int]
) -> dict[str, int]:
    """Returns the scalars, and the symbolic sizes that follow from them and from actual shapes.

    Both are given by argument name. The caller must still compare each shape with ``shape_given``.
    Raises ``TargetError`` if a size is negative, or if one is unknown although nothing is missing.
    """
    sizes = dict(scalars)
    equations = [
        (size, actual)
        for argument in arguments
        for size, actual in zip(argument.shape, shapes.get(argument.name, ()), strict=False)
        if isinstance(size, Size)
    ]
    solve(equations, sizes)
    for size, actual in equations:
        for name in size.variables:
            if sizes.get(name, 0) < 0:
                raise TargetError(
                    f"an axis of length {actual} has the size {size}, "
                    f"but {name} cannot be negative ({sizes[name]})."
                )
            if name not in sizes and all(_is_given(a, shapes, scalars, name) for a in arguments):
                raise TargetError(
                    f"the arguments do not determine {name} in the size {size}. "
                    f"Make {name} a scalar argument, or use program.specialize({name}=...)."
                )
    return sizes


def _is_given(
    argument: Argument, shapes: Mapping[str, Sequence[int]], scalars: Mapping[str, int], size: str
) -> bool:
    """Whether all that an argument could tell about one of the sizes is at hand."""
    if argument.role == "scalar":
        return argument.name != size or size in scalars
    return len(shapes.get(argument.name, ())) == len(argument.shape)
