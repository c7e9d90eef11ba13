"""A program's arguments as plain data. Importing this module does not import TVM."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from .dtypes import numpy_type

ArgumentValue: TypeAlias = Any
"""What a call takes: a NumPy array, a DLPack tensor, a device array or a Python scalar."""
Inputs: TypeAlias = Mapping[str, ArgumentValue] | Sequence[ArgumentValue]
"""The ``inputs=`` option: values by argument name, or in the order of the arguments."""
Role: TypeAlias = Literal["input", "output", "inout", "scalar"]
"""How a program uses an argument. An ``inout`` buffer is read first, or only partly written."""


@dataclass(frozen=True)
class Size:
    """A symbolic size: ``offset + sum(coefficient * variable)``."""

    terms: tuple[tuple[str, int], ...]
    offset: int = 0

    def __repr__(self) -> str:
        parts = [name if factor == 1 else f"{factor}*{name}" for name, factor in self.terms]
        return " + ".join(parts + [str(self.offset)] * bool(self.offset))

    def evaluate(self, sizes: dict[str, int]) -> int | None:
        """Returns the size for these values of the variables, or None if one is missing."""
        if any(name not in sizes for name, _ in self.terms):
            return None
        return self.offset + sum(factor * sizes[name] for name, factor in self.terms)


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
        for size, actual in zip(self.shape, shape, strict=False):
            if isinstance(size, Size):
                unknown = [(name, factor) for name, factor in size.terms if name not in sizes]
                if len(unknown) == 1:
                    name, factor = unknown[0]
                    sizes[name] = (actual - (size.evaluate({**sizes, name: 0}) or 0)) // factor
