"""``Kernel``: checking arguments, allocating outputs and binding constants, on any target.

Importing this module does not import TVM.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol, TypeAlias

import numpy as np

from tilewright.programs.dlpack import is_foreign_tensor, view_of
from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.files import FileName
from tilewright.programs.limits import MAX_ELEMENTS
from tilewright.programs.signature import Argument, ArgumentValue, BoundSizes, checked_scalar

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

    def built_for(self, constants: dict[str, ArgumentValue], check: bool) -> "Kernel | None":
        """Returns the kernel built again around some constants, or None if nothing is gained."""

    def confirms(self, staged: "Kernel", constants: Collection[str]) -> bool:
        """Checks a kernel that was built again for some constants, and warns if it fails."""


class Kernel(ABC):
    """A compiled program.

    ``kernel(a, b, c)`` takes every argument and writes the outputs in place. ``c = kernel(a, b)``
    takes all but the outputs, allocates them, and returns the one output or a tuple of several.
    """

    _is_rebuilt_by_bind: ClassVar[bool] = False
    """Whether ``bind`` may compile it again, to take the work on the constants out of the call."""

    def __init__(
        self, name: str, arguments: Sequence[Argument], bound: BoundSizes | None = None
    ) -> None:
        self.name = name
        self.arguments = tuple(arguments)
        self._bound = bound or BoundSizes()
        self.is_checked = False
        """Whether its results have been compared with those of the unscheduled program."""
        self.origin: Origin | None = None
        """Where its schedule came from. None for a kernel whose export does not say."""
        self._provenance: ScheduleSource | None = None
        self._dtypes = [numpy_type(argument.dtype) for argument in arguments]
        self._outputs = [n for n, argument in enumerate(arguments) if argument.role == "output"]
        self._is_symbolic = any(a.is_symbolic for a in (*arguments, *self._bound.arguments))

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

    def _algebra(self) -> frozenset[Any]:
        """Returns the identities that its target has applied, beyond those of its schedule."""
        return frozenset()

    def _local_schedules(self) -> list[Any]:
        """If it runs on ranks, returns the first one's local programs and their scheduled forms."""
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

        The values are copied now, so later changes to them have no effect. Work that depends on
        them alone, such as packing or uploading, is done once. The schedule stays as it is, so
        ``constants=`` on ``compile`` or ``tune`` may give a faster kernel.
        """
        positions = {name: self._bindable_position(name) for name in constants}
        given = {name: self._on_host(value) for name, value in constants.items()}
        values = [given.get(argument.name) for argument in self.arguments]
        sizes = self._infer_sizes(values) if self._is_symbolic else {}
        for name, value in given.items():
            if self.arguments[n := positions[name]].role == "scalar":
                given[name] = self._checked_scalar(n, value)
            else:
                given[name] = self._as_numpy(n, value)
                self._check_type_and_shape(n, given[name], sizes)
        source = self._provenance if self._is_rebuilt_by_bind else None
        if source and (kernel := source.built_for(given, self.is_checked)):
            kernel.is_checked, kernel.origin = self.is_checked, self.origin
            return kernel
        kernel = self._holding({k: self._snapshot(positions[k], v) for k, v in given.items()})
        vars(kernel).update(self._public_state())
        return kernel

    def _bindable_position(self, name: str) -> int:
        if name not in (names := [argument.name for argument in self.arguments]):
            raise TargetError(f"{self.name} has an {unknown_name('argument', name, names)}")
        if names.count(name) > 1:
            raise TargetError(f"{self.name} has several arguments with the name {name}.")
        if self.arguments[n := names.index(name)].is_written:
            raise TargetError(f"argument {name} is written, so it cannot be bound.")
        return n

    def _prepared(self, constants: Mapping[str, ArgumentValue]) -> "Kernel":
        """Like ``bind``, but the constants that it was compiled for may be among them."""
        return self.bind(**constants) if constants else self

    def _on_host(self, value: ArgumentValue) -> ArgumentValue:
        """Returns a device array as a NumPy array, and any other value as it is."""
        return value

    def _resident(self, array: Array) -> ArgumentValue:
        """Returns an array that nobody else refers to in the form in which calls pass it."""
        return array

    def _snapshot(self, n: int, value: ArgumentValue) -> ArgumentValue:
        """Returns a private copy of a valid value of argument ``n``."""
        if self.arguments[n].role == "scalar":
            return self._checked_scalar(n, value)
        return self._resident(aligned_copy(value))

    def _holding(self, snapshots: dict[str, ArgumentValue]) -> "Kernel":
        return BoundKernel(self, snapshots)

    def _shortcut_for(self, bound: "BoundKernel") -> "Kernel | None":
        """Returns a kernel that makes a bound kernel's calls without checking its constants."""
        return None

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        """Writes the kernel to a folder, from which ``tw.load_kernel`` runs it without a compiler.

        ``name`` replaces the program's name. On the CPU, the C function is ``tw_`` plus that name.
        Constants and bound inputs go with it, in the form in which they were prepared.
        """
        self._export_as(self, {}, folder, name)

    def _export_as(
        self, front: "Kernel", held: Mapping[str, ArgumentValue], folder: FileName, name: str | None
    ) -> None:
        """Exports ``front``, which is this kernel with the values of some arguments ``held``."""
        if held:
            raise TargetError(
                f"{self.name} cannot be exported with bound inputs, since it is for MPI or was "
                "loaded from an export. Bind them after loading."
            )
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
        return self._bound.solve(self.arguments, shapes, scalars)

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
        self._bound.check(sizes)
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
        return checked_scalar(self.arguments[n].name, self._dtypes[n], value)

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
        for n in (n for n in arrays if self.arguments[n].is_written):
            for m in (m for m in arrays if m != n):
                written, other = values[n], values[m]
                on_host = isinstance(written, np.ndarray) and isinstance(other, np.ndarray)
                if np.may_share_memory(written, other) if on_host else written is other:
                    raise self._overlap_error(n, m)

    def _overlap_error(self, written: int, other: int) -> TargetError:
        names = self.arguments[written].name, self.arguments[other].name
        return TargetError("argument {} is written, so it must not overlap {}.".format(*names))


class BoundKernel(Kernel):
    """A kernel that holds the values of some of another's arguments: constants, or ``bind``'s."""

    def __init__(self, kernel: Kernel, constants: dict[str, ArgumentValue]) -> None:
        arguments = [a for a in kernel.arguments if a.name not in constants]
        super().__init__(kernel.name, arguments, kernel._bound.adding(kernel.arguments, constants))
        self._kernel, self._constants = kernel, constants
        self._shortcut = kernel._shortcut_for(self)
        self._with_other_values: Callable[[Mapping[str, ArgumentValue]], Kernel] | None = None
        """If it was compiled with constants, prepares the same code for other values of them."""

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle_bound_kernel, (self._kernel, self._constants), self._public_state()

    def __call__(self, *args: ArgumentValue) -> ArgumentValue:
        if self._shortcut is not None:
            return self._shortcut(*args)
        signature, constants, passed = self._kernel.arguments, self._constants, iter(args)
        if len(args) + len(self._outputs) == len(self.arguments):
            signature = tuple(argument for argument in signature if argument.role != "output")
        elif len(args) != len(self.arguments):
            raise TargetError(self._wrong_count_message(len(args)))
        return self._kernel(
            *[constants[a.name] if a.name in constants else next(passed) for a in signature]
        )

    @property
    def seconds(self) -> float:
        """On a target with a clock of its own, how long the last call took."""
        return float(self._kernel.seconds)  # type: ignore[attr-defined]

    def _run(self, values: Sequence[ArgumentValue], sizes: dict[str, int]) -> None:
        self(*values)

    def _on_host(self, value: ArgumentValue) -> ArgumentValue:
        return self._kernel._on_host(value)

    def _resident(self, array: Array) -> ArgumentValue:
        return self._kernel._resident(array)

    def _holding(self, snapshots: dict[str, ArgumentValue]) -> Kernel:
        return BoundKernel(self._kernel, self._constants | snapshots)

    def _code_forms(self) -> dict[str, Callable[[], str]]:
        return self._kernel._code_forms()

    def export(self, folder: FileName, *, name: str | None = None) -> None:
        self._kernel._export_as(self, self._constants, folder, name)


def _unpickle_bound_kernel(kernel: Kernel, constants: dict[str, ArgumentValue]) -> BoundKernel:
    """Puts the constants on cache lines again, or on the device."""
    arrays = {name: c for name, c in constants.items() if isinstance(c, np.ndarray)}
    placed = {name: kernel._resident(aligned_copy(array)) for name, array in arrays.items()}
    return BoundKernel(kernel, constants | placed)
