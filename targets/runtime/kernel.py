"""What calling a kernel means on any target. Importing this module does not import TVM."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from tilewright.programs.dtypes import numpy_type
from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.files import FileName
from tilewright.programs.signature import Argument

_CACHE_LINE = 64
_LEAST_WORTH_ALIGNING = 1 << 15


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> Any:
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_WORTH_ALIGNING:
        return np.empty(shape, dtype)
    # A vector store that straddles two cache lines takes twice as long.
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)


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

    def bind(self, /, **constants: Any) -> "Kernel":
        """A kernel without these inputs. It keeps a snapshot of them, packed or uploaded once."""
        places = {a.name: n for n, a in enumerate(self.arguments)}
        sizes = self._sizes([constants.get(name) for name in places]) if self._is_symbolic else {}
        snapshots = {}
        for name, value in constants.items():
            if name not in places:
                raise TargetError(f"{self.name} has an {unknown_name('argument', name, places)}")
            if (argument := self.arguments[places[name]]).is_written:
                raise TargetError(f"argument {name} is written, so it cannot be bound.")
            is_scalar = argument.role == "scalar"
            snapshots[name] = (
                self._scalar(places[name], value)
                if is_scalar
                else self._snapshot(places[name], value, sizes)
            )
        kernel = self._bound(snapshots)
        kernel.is_checked = self.is_checked
        return kernel

    def _snapshot(self, n: int, value: Any, sizes: dict[str, int]) -> Any:
        self._check_type_and_shape(n, array := self._as_numpy(n, value), sizes)
        copy = aligned_empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    def _bound(self, constants: dict[str, Any]) -> "Kernel":
        return BoundKernel(self, constants)

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        """Write it to a folder, from which ``tw.load_kernel`` runs it with no compiler.

        ``name`` replaces the program's. On the CPU, the C function is ``tw_`` and that name.
        """
        raise TargetError(f"{self.name} was loaded from an export. Copy that folder instead.")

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
            if argument.role == "scalar" and self._dtypes[n].kind in "iu" and value is not None:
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
        return aligned_empty(shape, dtype)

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


class BoundKernel(Kernel):
    """What ``kernel.bind`` gives."""

    def __init__(self, kernel: Kernel, constants: dict[str, Any]) -> None:
        super().__init__(kernel.name, [a for a in kernel.arguments if a.name not in constants])
        self._kernel, self._constants = kernel, constants
        inputs = [argument for argument in kernel.arguments if argument.role != "output"]
        self._gaps = {
            len(taken) - len(constants): [
                (n, constants[a.name]) for n, a in enumerate(taken) if a.name in constants
            ]
            for taken in (inputs, kernel.arguments)
        }

    def __call__(self, *args: Any) -> Any:
        if len(args) not in self._gaps:
            raise TargetError(self._wrong_count(len(args)))
        values = list(args)
        for place, constant in self._gaps[len(args)]:
            values.insert(place, constant)
        return self._kernel(*values)

    def _run(self, values: Sequence[Any], sizes: dict[str, int]) -> None:
        self(*values)

    def _snapshot(self, n: int, value: Any, sizes: dict[str, int]) -> Any:
        return self._kernel._snapshot(self._kernel.arguments.index(self.arguments[n]), value, sizes)

    def source(self, form: str) -> str:
        return self._kernel.source(form)

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        raise TargetError(
            "a bound kernel is not exported. Export the kernel, and bind after loading."
        )
