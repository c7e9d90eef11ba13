"""A program's arguments as plain data. Importing this module does not import TVM."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias

import numpy as np

from .dlpack import is_foreign_tensor, view_of
from .dtypes import numpy_type
from .errors import TargetError
from .sizes import Size as Size
from .sizes import solve

ArgumentValue: TypeAlias = Any
"""What a call takes: a NumPy array, a DLPack tensor, a device array or a Python scalar."""
Inputs: TypeAlias = Mapping[str, ArgumentValue] | Sequence[ArgumentValue]
"""The ``inputs=`` option: values by argument name, or in the order of the arguments."""
Constants: TypeAlias = Mapping[str, ArgumentValue]
"""The ``constants=`` option: the values of some inputs or scalars, by name."""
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
    def is_symbolic(self) -> bool:
        return not all(isinstance(size, int) for size in self.shape)

    @property
    def size(self) -> int:
        """The size in bytes. A symbolic dimension counts as 1."""
        elements = math.prod(size for size in self.shape if isinstance(size, int))
        return elements * numpy_type(self.dtype).itemsize

    def shape_given(self, sizes: dict[str, int]) -> tuple[int | Size, ...]:
        """Returns the shape, with a number for each size whose variables are all in ``sizes``."""
        values = [size if isinstance(size, int) else size.evaluate(sizes) for size in self.shape]
        return tuple(s if v is None else v for s, v in zip(self.shape, values, strict=True))


def checked_scalar(name: str, dtype: np.dtype[Any], value: ArgumentValue) -> int | float | bool:
    """Returns a scalar argument as a Python number, after checking its type and range."""
    number = value
    if type(value) not in (int, float, bool):
        number = view_of(value, f"argument {name}") if is_foreign_tensor(value) else value
        if isinstance(number, np.ndarray | np.generic) and number.ndim == 0:
            number = number.item()
    if isinstance(number, int) and abs(number) > sys.float_info.max:
        raise TargetError(f"argument {name} is too large for the type {dtype}.")
    if dtype.kind == "b" and isinstance(number, bool):
        return number
    if dtype.kind in "iu" and isinstance(number, Integral):
        if np.iinfo(dtype).min <= int(number) <= np.iinfo(dtype).max:
            return int(number)
    elif dtype.kind not in "biu" and isinstance(number, Real):
        return float(dtype.type(float(number)))
    raise TargetError(f"argument {name} must be a number of type {dtype}, not {value!r}.")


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
    unknown = {name for size, _ in equations for name in size.variables} - sizes.keys()
    if unknown and not any(_may_tell(a, shapes, unknown) for a in arguments):
        # With n = 0, any m fits an empty axis of size n * m, so it takes the least value.
        empty = (size.variables for size, actual in equations if actual == 0)
        sizes.update(dict.fromkeys(unknown & set().union(*empty), 0))
        solve(equations, sizes)
        for size, _ in equations:
            for name in sorted(size.variables - sizes.keys()):
                raise TargetError(
                    f"the arguments do not determine {name} in the size {size}. "
                    f"Make {name} a scalar argument, or use program.specialize({name}=...)."
                )
    for size, actual in equations:
        for name in size.variables:
            if sizes.get(name, 0) < 0:
                raise TargetError(
                    f"an axis of length {actual} has the size {size}, "
                    f"but {name} cannot be negative ({sizes[name]})."
                )
    return sizes


def _may_tell(argument: Argument, shapes: Mapping[str, Sequence[int]], unknown: set[str]) -> bool:
    """Whether an argument is missing, and could help to determine some unknown sizes."""
    if argument.role == "scalar":
        return argument.name in unknown
    is_missing = len(shapes.get(argument.name, ())) != len(argument.shape)
    return is_missing and any(isinstance(s, Size) and s.variables & unknown for s in argument.shape)


@dataclass(frozen=True)
class BoundSizes:
    """What the arguments that a kernel holds itself tell of the symbolic sizes of each call."""

    arguments: tuple[Argument, ...] = ()
    """Those that have symbolic shapes."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    integers: Mapping[str, int] = field(default_factory=dict)

    def adding(self, arguments: Sequence[Argument], held: Constants) -> "BoundSizes":
        """Returns what is known once some of the arguments have these values too."""
        symbolic = [a for a in arguments if a.name in held and a.is_symbolic]
        return BoundSizes(
            (*self.arguments, *symbolic),
            {**self.shapes, **{a.name: tuple(held[a.name].shape) for a in symbolic}},
            {**self.integers, **{name: n for name, n in held.items() if type(n) is int}},
        )

    def solve(
        self,
        arguments: Sequence[Argument],
        shapes: Mapping[str, Sequence[int]],
        scalars: Mapping[str, int],
    ) -> dict[str, int]:
        """Like ``solve_sizes``. Where the arguments disagree, the held ones decide."""
        if not self.arguments and not self.integers:
            return solve_sizes(arguments, shapes, scalars)
        every = [*self.arguments, *arguments]
        return solve_sizes(every, {**shapes, **self.shapes}, {**scalars, **self.integers})

    def check(self, sizes: dict[str, int]) -> None:
        """Raises ``TargetError`` unless a call's sizes fit the held arguments."""
        for argument in self.arguments:
            if (shape := argument.shape_given(sizes)) != (actual := self.shapes[argument.name]):
                raise TargetError(
                    f"argument {argument.name} must have shape {shape}, not {actual}."
                )
