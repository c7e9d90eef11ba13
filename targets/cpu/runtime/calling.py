"""Handing the caller's own arrays to machine code. Importing this module does not import TVM."""

import ctypes
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.programs.signature import Argument

from ...runtime.kernel import Kernel

# The data pointer follows the object header in NumPy's array struct, a fixed part of its ABI.
_DATA_OFFSET = object.__basicsize__


def address_of(array: Any) -> ctypes.c_void_p:
    """The address of a NumPy array's data. ``array.ctypes`` takes eight times as long."""
    return ctypes.c_void_p.from_address(id(array) + _DATA_OFFSET)


class NativeKernel(Kernel):
    def __init__(self, name: str, arguments: Sequence[Argument], sizes: Sequence[str]) -> None:
        super().__init__(name, arguments)
        self._size_names = sizes
        self._expected = [
            (None if a.role == "scalar" else dtype, a.shape, a.is_written)
            for a, dtype in zip(arguments, self._dtypes, strict=True)
        ]
        arrays = [n for n, argument in enumerate(arguments) if argument.role != "scalar"]
        written = [n for n in arrays if arguments[n].is_written]
        self._must_be_apart = [(n, m) for n in written for m in arrays if m < n or m not in written]

    @abstractmethod
    def _enter(self, raw: Sequence[Any]) -> None:
        """Run on an address for each array and a number for each scalar, then on the sizes."""

    def _run(self, values: Sequence[Any], sizes: dict[str, int]) -> None:
        raw: list[Any] = []
        arrays = list(values)
        for n, (dtype, shape, is_written) in enumerate(self._expected):
            array = arrays[n]
            if dtype is None:
                raw.append(self._scalar(n, array))
                continue
            # The usual case is tested first and briefly, as it sets the cost of a small call.
            if not (
                type(array) is np.ndarray
                and array.dtype is dtype
                and array.shape == shape
                and (array.flags.carray if is_written else array.flags.c_contiguous)
            ):
                array = arrays[n] = self._checked_array(n, array, sizes)
            raw.append(address_of(array))
        for n, m in self._must_be_apart:
            gap = raw[m].value - raw[n].value
            if -arrays[m].nbytes < gap < arrays[n].nbytes:
                raise self._overlap(n, m)
        if sizes:
            raw += [sizes[name] for name in self._size_names]
        self._enter(raw)
