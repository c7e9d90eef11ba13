"""The reference results of a program, and the check of a kernel's outputs against them."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import ir
from ..dtypes import Array, numpy_type, roundoff
from ..errors import ProgramError
from ..limits import usable_memory
from ..program import Program
from ..signature import ArgumentValue, Inputs
from .evaluation import BadDataError, Evaluation, evaluate
from .inputs import candidate_inputs, named_inputs, sizes_for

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
_CACHE_LINE = 64
_MIN_FINITE_FRACTION = 0.9


def _bits(array: Array) -> Array:
    """Returns a view of an array as unsigned integers of the same width."""
    return array.view(f"u{array.itemsize}")


def _check_memory(program: Program) -> None:
    """Refuse a check that would not fit in memory, which would kill the process with no message."""
    need = sum(16 * math.prod(map(int, b.shape)) for b in ir.temporaries(program.func))
    for argument in program.arguments:
        # Besides two copies of each argument, usable are float64 values, bounds and limits.
        extra = 32 if argument.is_written else 8 * ir.is_float(argument.dtype)
        need += 2 * argument.size + extra * (argument.size // numpy_type(argument.dtype).itemsize)
    if need > (usable := usable_memory()):
        raise ProgramError(
            f"checking {program.name} takes about {need / 1e9:,.1f} GB, and this process may use "
            f"{usable / 1e9:,.1f} GB. Take a smaller shape, or compile with check=False."
        )


class _Expected:
    """One written argument's values, and the margin by which each may be off.

    An infinite margin accepts any value.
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
                self.low = np.asarray(self.values - self.margin).astype(dtype)
                self.high = np.asarray(self.values + self.margin).astype(dtype)
            else:
                self.low = self.high = self.values

    def wrong_elements(self, got: Array) -> NDArray[np.intp]:
        """Returns the flat indices of the elements that are outside their margins."""
        with np.errstate(all="ignore"):
            suspects = np.flatnonzero(~((got >= self.low) & (got <= self.high)))
            found, values, margin = (
                a.reshape(-1)[suspects] for a in (got, self.values, self.margin)
            )
            if ir.is_float(self.dtype):
                accepted = np.isinf(margin) | (np.isnan(values) & np.isnan(found))
                accepted &= _bits(found) != _POISON_NAN[self.dtype]
            else:
                accepted = (margin > 0) & (np.abs(found - values.astype(np.float64)) <= margin)
        return suspects[~accepted]


class Reference:
    """Inputs for a program, and its results on them as it is written, before any schedule.

    Integers must match exactly. A float may be off by a bound that follows from its type and from
    the operations that led to it, or by ``tolerance * (1 + abs(value))`` if that is given.
    """

    def __init__(
        self,
        program: Program,
        inputs: Inputs | None = None,
        tolerance: float | None = None,
    ) -> None:
        if tolerance is not None and not (
            isinstance(tolerance, Real) and 0 <= tolerance < math.inf
        ):
            raise ProgramError(f"tolerance= must be a number from 0 up, not {tolerance!r}.")
        given = named_inputs(program, inputs)
        self.sizes = sizes_for(program, given)
        self.arguments = program.arguments
        fixed = program.specialize(**self.sizes) if self.sizes else program
        self._func = fixed.func
        _check_memory(fixed)
        self.inputs, result = self._most_finite_run(fixed, given)
        self._is_sampled = result.is_sampled
        self._is_calibrated = tolerance is not None
        self._expected = {
            a.name: _Expected(
                a.dtype, result.values[a.name], _margin(result, a.name, a.dtype, tolerance)
            )
            for a in self.arguments
            if a.is_written
        }
        if tolerance is None and any(map(self._is_loose, self._expected.values())):
            self._calibrate()

    def _most_finite_run(
        self, program: Program, given: dict[str, Array]
    ) -> tuple[dict[str, Array], Evaluation]:
        """Returns inputs and their evaluation, preferring finite results.

        Where the reference is NaN, a wrong kernel would go unnoticed.
        """
        runs, failure = [], None
        for inputs in candidate_inputs(program, given):
            try:
                result = evaluate(self._func, inputs)
                corners = [e[np.ix_(*[[0, -1]] * e.ndim)] for e in result.errors.values()]
                if result.is_sampled and not all(np.isfinite(c).all() for c in corners):
                    result = evaluate(self._func, inputs, may_sample=False)
            except BadDataError as error:
                failure = error
                continue
            finite = min(float(np.isfinite(values).mean()) for values in result.values.values())
            runs.append((finite, inputs, result))
            if finite >= _MIN_FINITE_FRACTION:
                break
        if not runs:
            raise ProgramError(f"{failure} Pass inputs= with data that meets its constraints.")
        return max(runs, key=lambda run: run[0])[1:]

    def _is_loose(self, expected: _Expected) -> bool:
        """Whether most margins have grown so wide, over many operations, that anything passes."""
        known = np.isfinite(expected.values)
        if self._is_sampled:
            known &= np.isfinite(expected.margin)
        if not ir.is_float(expected.dtype) or not known.any():
            return False
        limit = math.sqrt(roundoff(expected.dtype)) * np.abs(expected.values[known]).mean()
        return bool((expected.margin[known] > limit).mean() > 0.5)

    def _calibrate(self) -> None:
        """Fit the margins to the error that the program itself makes in its own precision.

        Loose margins are capped, and margins that the unscheduled program would miss are widened.
        This takes a second evaluation, so it waits until it is needed.
        """
        self._is_calibrated = True
        rounded = evaluate(self._func, self.inputs, may_sample=self._is_sampled, rounds=True)
        for name, expected in self._expected.items():
            if not ir.is_float(expected.dtype):
                continue
            with np.errstate(all="ignore"):
                error = np.abs(rounded.values[name] - expected.values)
                is_unknown = np.isinf(expected.margin) & self._is_sampled
                usable = np.isfinite(error) & ~is_unknown
                if not usable.any():
                    continue
                if self._is_loose(expected):
                    magnitudes = np.abs(expected.values) + np.abs(expected.values[usable]).mean()
                    unit = roundoff(expected.dtype)
                    floor = min(math.sqrt(unit), 4096 * unit)
                    cap = np.fmax(4 * error[usable].max(), floor * magnitudes)
                    capped = np.fmin(expected.margin, cap)
                    expected.set_margin(np.where(is_unknown, np.inf, capped))
                excess = np.nan_to_num(error[usable] / expected.margin[usable], posinf=0).max()
                expected.set_margin(expected.margin * max(1, 2 * excess))

    def guarded_arguments(self) -> "GuardedArguments":
        """Returns new arrays to call a kernel with, which can then tell what it did wrong."""
        return GuardedArguments(self)

    def limits(self, name: str) -> tuple[Array, Array, NDArray[np.bool_]]:
        """Returns each element's least and greatest accepted value, and whether it goes unchecked.

        A batch stores these, so that another machine can check results without TVM.
        """
        if not self._is_calibrated:
            self._calibrate()
        expected = self._expected[name]
        is_unchecked = expected.margin > 0
        if ir.is_float(expected.dtype):
            is_unchecked = np.isinf(expected.margin) | np.isnan(expected.values)
        return expected.low, expected.high, np.asarray(is_unchecked)

    def compare(self, results: Mapping[str, Array]) -> str | None:
        """Describes the first wrong element among the written arguments, or returns None."""
        for name, expected in self._expected.items():
            got = results[name]
            wrong = expected.wrong_elements(got)
            if wrong.size and not self._is_calibrated:
                self._calibrate()
                wrong = expected.wrong_elements(got)
            if wrong.size:
                index = tuple(map(int, np.unravel_index(wrong[0], got.shape)))
                value, margin = expected.values[index], expected.margin[index]
                within = f" ± {margin:.2g}" if 0 < margin < np.inf else ""
                return (
                    f"{name}{list(index)} is {got[index]} instead of {value}{within} "
                    f"({wrong.size:,} of {got.size:,} elements differ)"
                )
        return None


def _margin(
    result: Evaluation, name: str, dtype: str, tolerance: float | None
) -> NDArray[np.float64]:
    """Returns how far each element of a written argument may be from its reference value."""
    errors = np.nan_to_num(result.errors[name], nan=np.inf, posinf=np.inf, copy=False)
    if not ir.is_float(dtype):
        return errors
    magnitudes = np.nan_to_num(np.abs(result.values[name]), nan=0, posinf=0)
    if tolerance is not None:
        return np.where(np.isinf(errors), np.inf, tolerance * (1 + magnitudes))
    # A schedule may start a sum from an addend, so each term may be rounded at the size of the
    # final result.
    reassociated = 2 * (math.sqrt(result.longest_sum) - 1) * roundoff(dtype) * magnitudes
    return np.asarray(
        errors * (2 if dtype == "float64" else 1) + np.minimum(reassociated, errors * 64)
    )


class GuardedArguments:
    """Arguments for a kernel: the reference's inputs, and outputs filled with a poison value.

    Each array lies between two guard zones of known bytes, which reveal writes out of bounds.
    ``values`` has the arguments in the order of the call.
    """

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._guards: dict[str, tuple[NDArray[np.uint8], ...]] = {}
        self.values: list[ArgumentValue] = []
        for argument in reference.arguments:
            if argument.role == "scalar":
                value = reference.sizes.get(argument.name) or reference.inputs[argument.name].item()
                self.values.append(value)
                continue
            shape: Any = argument.shape_given(reference.sizes)
            dtype = numpy_type(argument.dtype)
            size = math.prod(shape) * dtype.itemsize
            memory = np.empty(size + 2 * _GUARD_BYTES + _CACHE_LINE, np.uint8)
            # As in real calls, inputs are 16 bytes past a cache line, which is typical of NumPy,
            # and outputs are aligned, because kernels allocate them so.
            misalignment = 0 if argument.role == "output" else 16
            start = _GUARD_BYTES + (misalignment - memory.ctypes.data) % _CACHE_LINE
            self._guards[argument.name] = memory[:start], memory[start + size :]
            self.values.append(memory[start : start + size].view(dtype).reshape(shape))
        self.reset(everything=True)

    def reset(self, everything: bool = False) -> None:
        """Poison the outputs and restore the in-out arguments.

        With ``everything``, restore the inputs and the guard zones too.
        """
        for argument, array in zip(self._reference.arguments, self.values, strict=True):
            if argument.role == "output":
                poison = int.from_bytes(bytes([_POISON_BYTE]) * array.itemsize)
                _bits(array)[...] = (
                    1 if argument.dtype == "bool" else _POISON_NAN.get(argument.dtype, poison)
                )
            elif argument.role == "inout" or (everything and argument.role == "input"):
                array[...] = self._reference.inputs[argument.name]
        if everything:
            for zones in self._guards.values():
                for zone in zones:
                    zone.fill(_POISON_BYTE)

    def fault(self) -> str | None:
        """Describes what a kernel did wrong since the last reset, or returns None."""
        pairs = list(zip(self._reference.arguments, self.values, strict=True))
        for argument, array in pairs:
            name = argument.name
            if any((zone != _POISON_BYTE).any() for zone in self._guards.get(name, ())):
                self.reset(everything=True)
                return f"the kernel wrote outside {name}"
            if argument.role == "input" and not np.array_equal(
                _bits(array), _bits(self._reference.inputs[name])
            ):
                self.reset(everything=True)
                return f"the kernel changed its input {name}"
        return self._reference.compare({a.name: array for a, array in pairs if a.is_written})
