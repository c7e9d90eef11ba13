"""Passes the caller's arrays to machine code without a copy. This does not import TVM."""

import ctypes
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewright.programs.signature import Argument, ArgumentValue, BoundSizes

from ...runtime.kernel import BoundKernel, Kernel, aligned_empty

# The data pointer follows the object header in NumPy's array struct, a fixed part of its ABI.
# Reading it from there is eight times faster than ``array.ctypes``.
_DATA_OFFSET = object.__basicsize__
_Expected: TypeAlias = Sequence[tuple[np.dtype[np.generic] | None, Any, bool]]
"""For each argument, its type unless it is a scalar, its shape, and whether it is written."""
_KEYED_TYPES = ((np.ndarray,), (int, float, bool))
_MAX_KNOWN_CALLS = 4096


class NativeKernel(Kernel):
    """A kernel whose machine code runs in this process, on the addresses of its arrays."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[Argument],
        sizes: Sequence[str],
        bound: BoundSizes | None = None,
    ) -> None:
        super().__init__(name, arguments, bound)
        self._size_names = sizes
        self._known_calls: dict[tuple[object, ...], tuple[dict[str, int], _Expected]] = {}
        self._expected: _Expected = [
            (None if a.role == "scalar" else dtype, a.shape, a.is_written)
            for a, dtype in zip(arguments, self._dtypes, strict=True)
        ]
        arrays = [n for n, argument in enumerate(arguments) if argument.role != "scalar"]
        written = [n for n in arrays if arguments[n].is_written]
        self._disjoint_pairs = [
            (n, m) for n in written for m in arrays if m < n or m not in written
        ]

    @abstractmethod
    def _invoke(self, raw: Sequence[object]) -> None:
        """Calls the machine code with the addresses and scalars, then the symbolic sizes."""

    def _shortcut_for(self, bound: BoundKernel) -> Kernel:
        return _KnownAddresses(self, bound)

    def __call__(self, *args: ArgumentValue) -> ArgumentValue:
        """Solving for symbolic sizes takes longer than a small kernel, so they are remembered."""
        if not self._is_symbolic:
            return super().__call__(*args)
        key = tuple(
            [
                x.shape if type(x) is np.ndarray else x if type(x) is int else x.__class__
                for x in args
            ]
        )
        if (known := self._known_calls.get(key)) is None:
            return self._first_call(key, args)
        sizes, expected = known
        if len(args) == len(expected):
            self._run_expecting(args, sizes, expected)
            return None
        values = list(args)
        for n in self._outputs:
            values.insert(n, aligned_empty(expected[n][1], self._dtypes[n]))
        self._run_expecting(values, sizes, expected)
        results = [values[n] for n in self._outputs]
        return results[0] if len(results) == 1 else tuple(results)

    def _first_call(self, key: tuple[object, ...], args: Sequence[ArgumentValue]) -> ArgumentValue:
        result, values = super().__call__(*args), list(args)
        for n in self._outputs if len(args) < len(self.arguments) else ():
            values.insert(n, None)
        # The key shows the shapes of NumPy arrays and the values of Python's integers, and no more.
        pairs = zip(self.arguments, values, strict=True)
        if all(x is None or type(x) in _KEYED_TYPES[a.role == "scalar"] for a, x in pairs):
            sizes = self._sizes_of_call(values)
            shapes = (argument.shape_given(sizes) for argument in self.arguments)
            pairs_of_shapes = zip(self._expected, shapes, strict=True)
            if len(self._known_calls) > _MAX_KNOWN_CALLS:
                self._known_calls.clear()
            self._known_calls[key] = sizes, [(a, shape, c) for (a, _, c), shape in pairs_of_shapes]
        return result

    def _run(self, values: Sequence[ArgumentValue], sizes: dict[str, int]) -> None:
        self._run_expecting(values, sizes, self._expected)

    def _run_expecting(
        self, values: Sequence[ArgumentValue], sizes: dict[str, int], expected: _Expected
    ) -> None:
        raw: list[Any] = []
        arrays = list(values)
        for n, (dtype, shape, is_written) in enumerate(expected):
            array = arrays[n]
            if dtype is None:
                raw.append(self._checked_scalar(n, array))
                continue
            # A quick test accepts the usual case, since the full check would slow small calls.
            if not (
                type(array) is np.ndarray
                and array.dtype is dtype
                and array.shape == shape
                and (array.flags.carray if is_written else array.flags.c_contiguous)
            ):
                array = arrays[n] = self._checked_array(n, array, sizes)
            raw.append(ctypes.c_void_p.from_address(id(array) + _DATA_OFFSET))
        for n, m in self._disjoint_pairs:
            distance = raw[m].value - raw[n].value
            if -arrays[m].nbytes < distance < arrays[n].nbytes and arrays[n].size * arrays[m].size:
                raise self._overlap_error(n, m)
        if sizes:
            raw += [sizes[name] for name in self._size_names]
        self._invoke(raw)


class _KnownAddresses(NativeKernel):
    """Makes a bound kernel's calls. A model has too many constants to check them in each."""

    def __init__(self, kernel: NativeKernel, bound: BoundKernel) -> None:
        super().__init__(bound.name, bound.arguments, kernel._size_names, bound._bound)
        self._kernel, self._constants = kernel, bound._constants
        values = [self._constants.get(argument.name) for argument in kernel.arguments]
        self._raw: list[object] = [
            ctypes.c_void_p(value.ctypes.data) if isinstance(value, np.ndarray) else value
            for value in (*values, *(None for _ in kernel._size_names))
        ]
        self._gaps = [n for n, value in enumerate(self._raw) if value is None]

    def _invoke(self, raw: Sequence[object]) -> None:
        merged = self._raw.copy()
        for n, value in zip(self._gaps, raw, strict=True):
            merged[n] = value
        self._kernel._invoke(merged)
