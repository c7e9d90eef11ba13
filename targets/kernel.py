"""What calling a kernel means on any target. Importing this module does not import TVM."""

import itertools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..programs.dtypes import numpy_type
from ..programs.errors import TargetError
from ..programs.signature import Argument

_CACHE_LINE = 64
_LEAST_WORTH_ALIGNING = 1 << 15


class Kernel(ABC):
    """A compiled program.

    ``kernel(a, b, c)`` takes every argument and writes the outputs in place. ``c = kernel(a, b)``
    takes all but the outputs, allocates them, and gives one, or a tuple of several.
    """

    def __init__(self, name: str, arguments: Sequence[Argument]) -> None:
        self.name = name
        self.arguments = tuple(arguments)
        self.is_checked = False
        """Whether its results have been compared with those of the unscheduled program."""
        self._dtypes = [numpy_type(argument.dtype) for argument in arguments]
        self._outputs = [n for n, argument in enumerate(arguments) if argument.role == "output"]
        self._is_symbolic = any(not isinstance(s, int) for a in arguments for s in a.shape)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}({', '.join(argument.name for argument in self.arguments)})>"

    def __call__(self, *args: Any) -> Any:
        if len(args) == len(self.arguments):
            self._run(args, self._sizes(args) if self._is_symbolic else {})
            return None
        if len(args) + len(self._outputs) != len(self.arguments):
            raise TargetError(self._wrong_count(len(args)))
        values = list(args)
        for n in self._outputs:
            values.insert(n, None)
        sizes = self._sizes(values) if self._is_symbolic else {}
        for n in self._outputs:
            values[n] = self._allocate(n, sizes, args)
        self._run(values, sizes)
        if len(self._outputs) == 1:
            return values[self._outputs[0]]
        return tuple(values[n] for n in self._outputs)

    @abstractmethod
    def _run(self, values: Sequence[Any], sizes: dict[str, int]) -> None:
        """Check the arguments, all of which are given, and run."""

    def source(self, form: str) -> str:
        """The generated code, such as ``"asm"``."""
        raise TargetError(f"{self.name} has no code of its own.")

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write it to a folder, from which ``tw.load_kernel`` runs it with no compiler."""
        raise TargetError("only Vulkan kernels can be exported.")

    def _wrong_count(self, count: int) -> str:
        names = [argument.name for argument in self.arguments]
        inputs = [name for n, name in enumerate(names) if n not in self._outputs]
        short = f", or {len(inputs)} ({', '.join(inputs)}) to get its outputs" * bool(self._outputs)
        return (
            f"{self.name} takes {len(names)} arguments ({', '.join(names)}){short}; it got {count}."
        )

    def _sizes(self, values: Sequence[Any]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for n, (argument, value) in enumerate(zip(self.arguments, values, strict=True)):
            if argument.role == "scalar" and self._dtypes[n].kind in "iu":
                sizes[argument.name] = int(self._scalar(n, value))
        for n, (argument, value) in enumerate(zip(self.arguments, values, strict=True)):
            if argument.role != "scalar" and value is not None:
                argument.learn_sizes(self._as_numpy(n, value).shape, sizes)
        return sizes

    def _allocate(self, n: int, sizes: dict[str, int], values: Sequence[Any]) -> Any:
        argument, dtype = self.arguments[n], self._dtypes[n]
        shape: Any = argument.shape_given(sizes) if self._is_symbolic else argument.shape
        if self._is_symbolic and not all(isinstance(size, int) and size > 0 for size in shape):
            raise TargetError(
                f"argument {argument.name}: the inputs give it the shape {shape}. Pass it too."
            )
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_WORTH_ALIGNING:
            return np.empty(shape, dtype)
        # A vector store that straddles two cache lines takes twice as long.
        memory = np.empty(size + _CACHE_LINE, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)

    def _scalar(self, n: int, value: Any) -> int | float | bool:
        argument, dtype = self.arguments[n], self._dtypes[n]
        if dtype.kind == "b" and isinstance(value, bool | np.bool_):
            return bool(value)
        if dtype.kind in "iu" and isinstance(value, Integral):
            if np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max:
                return int(value)
        elif dtype.kind not in "biu" and isinstance(value, Real):
            return float(dtype.type(value))
        raise TargetError(
            f"argument {argument.name} must be a number of type {dtype}, not {value!r}."
        )

    def _as_numpy(self, n: int, value: Any) -> Any:
        """A NumPy view of an array or a DLPack tensor."""
        if isinstance(value, np.ndarray):
            return value
        name = self.arguments[n].name
        if not hasattr(value, "__dlpack__"):
            kind = type(value).__name__
            raise TargetError(
                f"argument {name} must be a NumPy array or a DLPack tensor, not {kind}."
            )
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TargetError(f"argument {name} cannot be shared through DLPack: {error}") from None

    def _check_type_and_shape(self, n: int, array: Any, sizes: dict[str, int]) -> None:
        argument = self.arguments[n]
        shape, name = argument.shape_given(sizes), argument.name
        if array.dtype != self._dtypes[n]:
            raise TargetError(
                f"argument {name} must have type {argument.dtype}, not {array.dtype}."
            )
        if array.shape != shape:
            raise TargetError(f"argument {name} must have shape {shape}, not {array.shape}.")
        if self._is_symbolic and not 0 < (size := math.prod(array.shape)) < 2**31:
            raise TargetError(f"argument {name} has {size:,} elements, not 1 to {2**31 - 1:,}.")

    def _checked_array(self, n: int, value: Any, sizes: dict[str, int]) -> Any:
        argument, array = self.arguments[n], self._as_numpy(n, value)
        self._check_type_and_shape(n, array, sizes)
        name = argument.name
        if not array.flags.c_contiguous:
            raise TargetError(
                f"argument {name} must be C-contiguous, and has strides {array.strides}. "
                "np.ascontiguousarray makes such a copy."
            )
        if argument.is_written and not array.flags.writeable:
            raise TargetError(f"argument {name} is written, but the array is read-only.")
        return array

    def _check_apart(self, values: Sequence[Any]) -> None:
        """Values are scalars, NumPy arrays, or handles on arrays that lie elsewhere."""
        arrays = [n for n, argument in enumerate(self.arguments) if argument.role != "scalar"]
        for n, m in itertools.permutations(arrays, 2):
            written, other = values[n], values[m]
            on_host = isinstance(written, np.ndarray) and isinstance(other, np.ndarray)
            if self.arguments[n].is_written and (
                np.may_share_memory(written, other) if on_host else written is other
            ):
                raise self._overlap(n, m)

    def _overlap(self, written: int, other: int) -> TargetError:
        names = self.arguments[written].name, self.arguments[other].name
        return TargetError("argument {} is written, so it must not overlap {}.".format(*names))
