"""``Kernel``: checking arguments, allocating outputs and binding constants, on any target.

Importing this module does not import TVM.
"""

import itertools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from tilewright.programs.dlpack import is_foreign_tensor, view_of
from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.files import FileName
from tilewright.programs.limits import MAX_ELEMENTS
from tilewright.programs.signature import Argument, ArgumentValue, solve_sizes

Origin: TypeAlias = Literal["tuned", "predicted", "given", "unscheduled"]

_CACHE_LINE = 64
_MIN_BYTES_TO_ALIGN = 1 << 15


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    """Like ``np.empty``, but a large array starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MIN_BYTES_TO_ALIGN:
        return np.empty(shape, dtype)
    # A vector store that straddles two cache lines takes twice as long.
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def check_within_limits(name: str, shape: tuple[int, ...]) -> None:
    # An empty array can have an axis that is too long for a kernel's 32-bit sizes.
    if max((math.prod(shape), *shape)) > MAX_ELEMENTS:
        raise TargetError(
            f"argument {name} has the shape {shape}, and the limit is {MAX_ELEMENTS:,} elements."
        )


class ScheduleSource(Protocol):
    """What the compiler leaves on a kernel to tell how it was scheduled."""

    def source_forms(self) -> dict[str, Callable[[], str]]: ...


class Kernel(ABC):
    """A compiled program.

    ``kernel(a, b, c)`` takes every argument and writes the outputs in place. ``c = kernel(a, b)``
    takes all but the outputs, allocates them, and returns the one output or a tuple of several.
    """

    def __init__(self, name: str, arguments: Sequence[Argument]) -> None:
        self.name = name
        self.arguments = tuple(arguments)
        self.is_checked = False
        """Whether its results have been compared with those of the unscheduled program."""
        self.origin: Origin | None = None
        """Where its schedule came from. None for a kernel whose export does not say."""
        self._provenance: ScheduleSource | None = None
        self._dtypes = [numpy_type(argument.dtype) for argument in arguments]
        self._outputs = [n for n, argument in enumerate(arguments) if argument.role == "output"]
        self._is_symbolic = any(not isinstance(s, int) for a in arguments for s in a.shape)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}({', '.join(argument.name for argument in self.arguments)})>"

    def __call__(self, *args: ArgumentValue) -> ArgumentValue:
        if len(args) == len(self.arguments):
            self._run(args, self._sizes_of_call(args) if self._is_symbolic else {})
            return None
        if len(args) + len(self._outputs) != len(self.arguments):
            raise TargetError(self._wrong_count_message(len(args)))
        values = list(args)
        for n in self._outputs:
            values.insert(n, None)
        sizes = self._sizes_of_call(values) if self._is_symbolic else {}
        for n in self._outputs:
            values[n] = self._allocate(n, sizes, args)
        self._run(values, sizes)
        if len(self._outputs) == 1:
            return values[self._outputs[0]]
        return tuple(values[n] for n in self._outputs)

    @abstractmethod
    def _run(self, values: Sequence[ArgumentValue], sizes: dict[str, int]) -> None:
        """Checks the arguments and runs the kernel. ``values`` includes the outputs."""

    def _public_state(self) -> dict[str, object]:
        """The attributes that the compiler sets, which a copy or a bound kernel keeps."""
        return {name: getattr(self, name) for name in ("is_checked", "origin", "_provenance")}

    def _prepare_first_call(self) -> None:  # noqa: B027
        """Does now whatever would otherwise wait for the first call."""

    def _remarks(self) -> list[str]:
        """Returns sentences on what the generated code spends its time on, for ``tw.explain``."""
        return []

    def source(self, form: str) -> str:
        """Returns the kernel as text, in any of the forms that ``tilewright show --as`` takes.

        ``"tir"`` is the scheduled program and ``"schedule"`` its steps. The generated code is
        ``"asm"`` or ``"llvm"`` on the CPU, ``"spirv"`` on Vulkan, and ``"plan"`` on MPI.
        """
        forms = self._code_forms() | (self._provenance.source_forms() if self._provenance else {})
        if not forms:
            raise TargetError(f"{self.name} has no code of its own.")
        if form not in forms:
            raise TargetError(f"the kernel {self.name} has an {unknown_name('form', form, forms)}")
        return forms[form]()

    def _code_forms(self) -> dict[str, Callable[[], str]]:
        """Returns, by the name of each form, a function that prints the generated code."""
        return {}

    def bind(self, /, **constants: ArgumentValue) -> "Kernel":
        """Returns a kernel that no longer takes these inputs.

        The values are copied now, and packed or uploaded once, so later changes to them have no
        effect.
        """
        positions = {a.name: n for n, a in enumerate(self.arguments)}
        sizes = (
            self._infer_sizes([constants.get(a.name) for a in self.arguments])
            if self._is_symbolic
            else {}
        )
        snapshots = {}
        for name, value in constants.items():
            if name not in positions:
                raise TargetError(f"{self.name} has an {unknown_name('argument', name, positions)}")
            if sum(argument.name == name for argument in self.arguments) > 1:
                raise TargetError(f"{self.name} has several arguments with the name {name}.")
            if (argument := self.arguments[positions[name]]).is_written:
                raise TargetError(f"argument {name} is written, so it cannot be bound.")
            snapshots[name] = (
                self._checked_scalar(positions[name], value)
                if argument.role == "scalar"
                else self._snapshot(positions[name], value, sizes)
            )
        kernel = self._with_constants(snapshots)
        vars(kernel).update(self._public_state())
        return kernel

    def _snapshot(self, n: int, value: ArgumentValue, sizes: dict[str, int]) -> ArgumentValue:
        """Returns a checked, private copy of argument ``n``, for ``bind``."""
        self._check_type_and_shape(n, array := self._as_numpy(n, value), sizes)
        return aligned_copy(array)

    def _with_constants(self, constants: dict[str, ArgumentValue]) -> "Kernel":
        """Returns the bound kernel. A subclass may precompute what depends on the constants."""
        return BoundKernel(self, constants)

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        """Writes the kernel to a folder, from which ``tw.load_kernel`` runs it without a compiler.

        ``name`` replaces the program's name. On the CPU, the C function is ``tw_`` plus that name.
        """
        raise TargetError(f"{self.name} was loaded from an export. Copy that folder instead.")

    def _wrong_count_message(self, count: int) -> str:
        names = [argument.name for argument in self.arguments]
        inputs = [name for n, name in enumerate(names) if n not in self._outputs]
        short = f", or {len(inputs)} ({', '.join(inputs)}) to get its outputs" * bool(self._outputs)
        return (
            f"{self.name} takes {len(names)} arguments ({', '.join(names)}){short}; it got {count}."
        )

    def _infer_sizes(self, values: Sequence[ArgumentValue]) -> dict[str, int]:
        """Returns the symbolic sizes that the arguments determine. None marks a missing value."""
        shapes, scalars = {}, {}
        for n, (argument, value) in enumerate(zip(self.arguments, values, strict=True)):
            if value is None:
                continue
            if argument.role != "scalar":
                shapes[argument.name] = self._as_numpy(n, value).shape
            elif self._dtypes[n].kind in "iu":
                scalars[argument.name] = int(self._checked_scalar(n, value))
        return self._solve_sizes(shapes, scalars)

    def _solve_sizes(
        self, shapes: Mapping[str, Sequence[int]], scalars: Mapping[str, int]
    ) -> dict[str, int]:
        """Returns the sizes that follow from some arguments' shapes and integers, by name."""
        return solve_sizes(self.arguments, shapes, scalars)

    def _sizes_of_call(self, values: Sequence[ArgumentValue]) -> dict[str, int]:
        """Returns the symbolic sizes, after checking that they give every argument a shape."""
        sizes = self._infer_sizes(values)
        for n, (argument, value) in enumerate(zip(self.arguments, values, strict=True)):
            shape = argument.shape_given(sizes)
            if not all(isinstance(size, int) and size >= 0 for size in shape):
                if value is not None:
                    self._check_type_and_shape(n, self._as_numpy(n, value), sizes)
                advice = " Pass it too." * (value is None)
                raise TargetError(
                    f"argument {argument.name}: the inputs give it the shape {shape}.{advice}"
                )
        return sizes

    def _allocate(
        self, n: int, sizes: dict[str, int], values: Sequence[ArgumentValue]
    ) -> ArgumentValue:
        """Returns an array for output ``n``. A subclass may put it where the ``values`` are."""
        argument = self.arguments[n]
        shape: Any = argument.shape
        if self._is_symbolic:
            shape = argument.shape_given(sizes)
            check_within_limits(argument.name, shape)
        try:
            return aligned_empty(shape, self._dtypes[n])
        except (MemoryError, ValueError) as error:
            raise TargetError(f"argument {argument.name} cannot be allocated: {error}") from None

    def _checked_scalar(self, n: int, value: ArgumentValue) -> int | float | bool:
        """Returns scalar argument ``n`` as a Python number, after checking its type and range."""
        argument, dtype, number = self.arguments[n], self._dtypes[n], value
        if type(value) not in (int, float, bool):
            number = (
                view_of(value, f"argument {argument.name}") if is_foreign_tensor(value) else value
            )
            if isinstance(number, np.ndarray | np.generic) and number.ndim == 0:
                number = number.item()
        if isinstance(number, int) and abs(number) > sys.float_info.max:
            raise TargetError(f"argument {argument.name} is too large for the type {dtype}.")
        if dtype.kind == "b" and isinstance(number, bool):
            return number
        if dtype.kind in "iu" and isinstance(number, Integral):
            if np.iinfo(dtype).min <= int(number) <= np.iinfo(dtype).max:
                return int(number)
        elif dtype.kind not in "biu" and isinstance(number, Real):
            return float(dtype.type(float(number)))
        raise TargetError(
            f"argument {argument.name} must be a number of type {dtype}, not {value!r}."
        )

    def _as_numpy(self, n: int, value: ArgumentValue) -> ArgumentValue:
        """Returns argument ``n``, an array or a DLPack tensor, as a NumPy array without a copy."""
        if isinstance(value, np.ndarray):
            return value
        name, kind = self.arguments[n].name, type(value).__name__
        if not is_foreign_tensor(value):
            raise TargetError(
                f"argument {name} must be a NumPy array or a DLPack tensor, not {kind}."
            )
        return view_of(value, f"argument {name}")

    def _check_type_and_shape(self, n: int, array: ArgumentValue, sizes: dict[str, int]) -> None:
        """A size that ``sizes`` leaves open, as it may in ``bind``, matches any number."""
        argument = self.arguments[n]
        shape, name = argument.shape_given(sizes), argument.name
        if array.dtype != self._dtypes[n]:
            raise TargetError(
                f"argument {name} must have type {argument.dtype}, not {array.dtype}."
            )
        if array.shape != shape and (
            len(array.shape) != len(shape)
            or any(
                isinstance(s, int) and s != own for s, own in zip(shape, array.shape, strict=True)
            )
        ):
            raise TargetError(f"argument {name} must have shape {shape}, not {array.shape}.")
        if self._is_symbolic:
            check_within_limits(name, array.shape)

    def _checked_array(self, n: int, value: ArgumentValue, sizes: dict[str, int]) -> Array:
        """Returns argument ``n`` as a NumPy array that machine code can use in place."""
        argument, array = self.arguments[n], self._as_numpy(n, value)
        self._check_type_and_shape(n, array, sizes)
        if not array.flags.c_contiguous:
            raise TargetError(
                f"argument {argument.name} must be C-contiguous, and has strides {array.strides}. "
                "np.ascontiguousarray makes such a copy."
            )
        if argument.is_written and not array.flags.writeable:
            raise TargetError(f"argument {argument.name} is written, but the array is read-only.")
        return array

    def _check_no_overlap(self, values: Sequence[ArgumentValue]) -> None:
        """Raises ``TargetError`` if a written argument overlaps another one.

        NumPy arrays are compared by their memory, and device arrays and shards by identity.
        """
        arrays = [n for n, argument in enumerate(self.arguments) if argument.role != "scalar"]
        for n, m in itertools.permutations(arrays, 2):
            written, other = values[n], values[m]
            on_host = isinstance(written, np.ndarray) and isinstance(other, np.ndarray)
            if self.arguments[n].is_written and (
                np.may_share_memory(written, other) if on_host else written is other
            ):
                raise self._overlap_error(n, m)

    def _overlap_error(self, written: int, other: int) -> TargetError:
        names = self.arguments[written].name, self.arguments[other].name
        return TargetError("argument {} is written, so it must not overlap {}.".format(*names))


class BoundKernel(Kernel):
    """The result of ``Kernel.bind``: it inserts the constants and calls the original kernel."""

    def __init__(self, kernel: Kernel, constants: dict[str, ArgumentValue]) -> None:
        super().__init__(kernel.name, [a for a in kernel.arguments if a.name not in constants])
        self._kernel, self._constants = kernel, constants
        inputs = [argument for argument in kernel.arguments if argument.role != "output"]
        # A call passes either all the arguments or only the inputs. For each of the two argument
        # counts, this lists the positions at which the constants are inserted.
        self._constants_by_count = {
            len(signature) - len(constants): [
                (n, constants[a.name]) for n, a in enumerate(signature) if a.name in constants
            ]
            for signature in (inputs, kernel.arguments)
        }

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle_bound_kernel, (self._kernel, self._constants), self._public_state()

    def __call__(self, *args: ArgumentValue) -> ArgumentValue:
        if len(args) not in self._constants_by_count:
            raise TargetError(self._wrong_count_message(len(args)))
        values = list(args)
        for position, constant in self._constants_by_count[len(args)]:
            values.insert(position, constant)
        return self._kernel(*values)

    def _run(self, values: Sequence[ArgumentValue], sizes: dict[str, int]) -> None:
        self(*values)

    def _solve_sizes(
        self, shapes: Mapping[str, Sequence[int]], scalars: Mapping[str, int]
    ) -> dict[str, int]:
        constants = self._constants.items()
        return self._kernel._solve_sizes(
            {**shapes, **{name: c.shape for name, c in constants if hasattr(c, "shape")}},
            {**scalars, **{name: c for name, c in constants if isinstance(c, int)}},
        )

    def _snapshot(self, n: int, value: ArgumentValue, sizes: dict[str, int]) -> ArgumentValue:
        return self._kernel._snapshot(self._kernel.arguments.index(self.arguments[n]), value, sizes)

    def _code_forms(self) -> dict[str, Callable[[], str]]:
        return self._kernel._code_forms()

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        raise TargetError(
            "a bound kernel is not exported. Export the kernel, and bind after loading."
        )


def _unpickle_bound_kernel(kernel: Kernel, constants: dict[str, ArgumentValue]) -> BoundKernel:
    """Puts the constants on cache lines again, as ``bind`` had them."""
    arrays = {name: aligned_copy(c) for name, c in constants.items() if isinstance(c, np.ndarray)}
    return BoundKernel(kernel, constants | arrays)
