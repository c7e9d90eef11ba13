"""What a kernel must compute on one set of data, and arguments that reveal what else it did."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import ir
from ..dtypes import Array, numpy_type
from ..signature import Argument, ArgumentValue

_POISON_BYTE = 0xA5
_POISON_NAN = {
    "float16": 0x7F5A,
    "bfloat16": 0x7FDA,
    "float32": 0x7FDA5A5A,
    "float64": 0x7FFA5A5A5A5A5A5A,
}
"""Outputs are filled with these NaNs beforehand, to tell an unwritten element from a computed NaN.
"""
_GUARD_BYTES = 4096
_GUARD = bytes([_POISON_BYTE]) * _GUARD_BYTES
_CACHE_LINE = 64
_ELEMENTS_AT_A_TIME = 1 << 20
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


def _bits(array: Array) -> Array:
    """Returns a view of an array as unsigned integers of the same width."""
    return array.view(f"u{array.itemsize}")


def _is_same(a: Array, b: Array) -> bool:
    """Whether two arrays of one shape and type have the same bits."""
    if a is b:
        return True
    if a.flags.c_contiguous and b.flags.c_contiguous:
        return not _memcmp(a.ctypes.data, b.ctypes.data, a.nbytes)
    return np.array_equal(_bits(a), _bits(b))


def poison(array: Array) -> None:
    """Fills an output with a value that shows where a kernel has written nothing."""
    dtype, repeated = str(array.dtype), int.from_bytes(bytes([_POISON_BYTE]) * array.itemsize)
    _bits(array)[...] = 1 if dtype == "bool" else _POISON_NAN.get(dtype, repeated)


def has_poison(array: Array) -> bool:
    """Whether a float is still poisoned. In an integer, a result could have the same bits."""
    if (value := _POISON_NAN.get(str(array.dtype))) is None:
        return False
    bits = _bits(array).reshape(-1)
    starts = range(0, bits.size, _ELEMENTS_AT_A_TIME)
    return any((bits[at : at + _ELEMENTS_AT_A_TIME] == value).any() for at in starts)


class GuardedArray:
    """An array between two guard zones of known bytes, which reveal writes out of bounds."""

    def __init__(self, shape: tuple[int, ...], argument: Argument) -> None:
        dtype = numpy_type(argument.dtype)
        size = math.prod(shape) * dtype.itemsize
        memory = np.empty(size + 2 * _GUARD_BYTES + _CACHE_LINE, np.uint8)
        # As in real calls, inputs are 16 bytes past a cache line, which is typical of NumPy,
        # and outputs are aligned, because kernels allocate them so.
        misalignment = 0 if argument.role == "output" else 16
        start = _GUARD_BYTES + (misalignment - memory.ctypes.data) % _CACHE_LINE
        self._zones = memory[:start][-_GUARD_BYTES:], memory[start + size :][:_GUARD_BYTES]
        self.array: Array = memory[start : start + size].view(dtype).reshape(shape)
        self.restore_guards()

    def restore_guards(self) -> None:
        for zone in self._zones:
            zone.fill(_POISON_BYTE)

    @property
    def is_breached(self) -> bool:
        return any(zone.tobytes() != _GUARD for zone in self._zones)


class Expected:
    """One written argument's values, and the margin by which each may be off.

    An infinite margin accepts any value, and one that is NaN accepts even an unwritten element.
    """

    def __init__(self, dtype: str, values: Array, margin: NDArray[np.float64]) -> None:
        self.dtype, self.values = dtype, values
        self.set_margin(margin)

    def set_margin(self, margin: NDArray[np.float64]) -> None:
        """Sets ``low`` and ``high`` too, in the argument's own type, so that comparing is quick."""
        self.margin = np.asarray(margin)
        dtype = numpy_type(self.dtype)
        with np.errstate(all="ignore"):
            if ir.is_float(self.dtype):
                self.low, self.high = (np.empty(self.values.shape, dtype) for _ in range(2))
                np.subtract(self.values, self.margin, out=self.low, casting="unsafe")
                np.add(self.values, self.margin, out=self.high, casting="unsafe")
            else:
                self.low = self.high = self.values

    def __reduce__(self) -> tuple[type["Expected"], tuple[object, ...]]:
        """``low`` and ``high`` are quicker to compute again than to send to a worker."""
        return Expected, (self.dtype, self.values, self.margin)

    @property
    def is_informative(self) -> bool:
        """Whether some element is a number, with a margin that a wrong kernel could miss."""
        if (np.isfinite(self.values) & (self.margin < 1)).any():
            return True
        known = np.isfinite(self.values) & np.isfinite(self.margin)
        if not known.any():
            return False
        return bool(self.margin[known].min() < np.abs(self.values[known].astype(np.float64)).max())

    def wrong_elements(self, got: Array) -> NDArray[np.intp]:
        """Returns the flat indices of the elements that are outside their margins."""
        with np.errstate(all="ignore"):
            is_within = got >= self.low
            is_within &= got <= self.high
            if is_within.all():
                return np.empty(0, np.intp)
            outside = np.flatnonzero(~is_within)
            got, values, margin = (np.take(x, outside) for x in (got, self.values, self.margin))
            is_right = np.isnan(margin)
            if ir.is_float(self.dtype):
                is_free = np.isinf(margin) | (np.isnan(values) & np.isnan(got))
                is_right |= is_free & (_bits(got) != _POISON_NAN[self.dtype])
            else:
                is_right |= (margin > 0) & (np.abs(got - values.astype(np.float64)) <= margin)
        return outside[~is_right]

    def describe_wrong(self, name: str, got: Array, corner: Sequence[int] = ()) -> str | None:
        """Describes the first wrong element, if any. ``corner`` is where a sample starts."""
        if not (wrong := self.wrong_elements(got)).size:
            return None
        index = np.unravel_index(wrong[0], got.shape)
        value, margin = self.values[index], self.margin[index]
        within = f" ± {margin:.2g}" if 0 < margin < np.inf else ""
        place = [int(n) for n in np.add(index, corner or 0)]
        return (
            f"{name}{place} is {got[index]} instead of {value}{within} "
            f"({wrong.size:,} of {got.size:,} {'sampled ' * bool(corner)}elements differ)"
        )


@dataclass(eq=False)
class Case:
    """One set of data, and the results that are expected on it."""

    arguments: Sequence[Argument]
    sizes: dict[str, int]
    inputs: dict[str, Array]
    expected: dict[str, Expected]

    @property
    def is_informative(self) -> bool:
        return any(expected.is_informative for expected in self.expected.values())

    def guarded_arguments(self) -> "GuardedArguments":
        """Returns new arrays to call a kernel with, which can then tell what it did wrong."""
        return GuardedArguments(self)

    def compare(self, results: Mapping[str, Array]) -> str | None:
        """Describes the first wrong element among the written arguments, or returns None."""
        for name, expected in self.expected.items():
            if mismatch := expected.describe_wrong(name, results[name]):
                return mismatch
        return None


class GuardedArguments:
    """Arguments for a kernel: a case's inputs, and outputs filled with a poison value.

    ``values`` has the arguments in the order of the call.
    """

    def __init__(self, case: Case) -> None:
        self._case = case
        self._guards: dict[str, GuardedArray] = {}
        self.arrays: dict[str, Array] = {}
        for argument in case.arguments:
            if argument.role == "scalar":
                continue
            shape: Any = argument.shape_given(case.sizes)
            self._guards[argument.name] = guarded = GuardedArray(shape, argument)
            self.arrays[argument.name] = guarded.array
        self.load(case)

    def load(self, case: Case) -> None:
        """Switches to a case of the same sizes, whose inputs may be these very arrays."""
        self._case = case
        self.values: list[ArgumentValue] = [
            case.inputs[a.name].item() if a.role == "scalar" else self.arrays[a.name]
            for a in case.arguments
        ]
        self.reset(everything=True)

    def reset(self, everything: bool = False) -> None:
        """Poison the outputs and restore the in-out arguments.

        With ``everything``, restore the inputs and the guard zones too.
        """
        for argument, array in zip(self._case.arguments, self.values, strict=True):
            if argument.role == "output":
                poison(array)
            elif argument.role == "inout" or (everything and argument.role == "input"):
                array[...] = self._case.inputs[argument.name]
        if everything:
            for guarded in self._guards.values():
                guarded.restore_guards()

    def fault(self, case: Case | None = None) -> str | None:
        """Describes what a kernel did wrong since the last reset, or returns None.

        Another ``case`` may have the same inputs, and other margins.
        """
        for argument in self._case.arguments:
            name = argument.name
            if name in self._guards and self._guards[name].is_breached:
                self.reset(everything=True)
                return f"the kernel wrote outside {name}"
            if argument.role == "input" and not _is_same(
                self.arrays[name], self._case.inputs[name]
            ):
                self.reset(everything=True)
                return f"the kernel changed its input {name}"
        return (case or self._case).compare(self.arrays)
