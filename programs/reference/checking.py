"""The result that every kernel of a program is compared with."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import ir
from ..dtypes import numpy_type, roundoff
from ..errors import ProgramError
from ..limits import usable_memory
from ..program import Program
from .evaluation import BadDataError, Evaluated, evaluate
from .inputs import candidate_inputs, named_inputs, sizes_for

_POISON_BYTE = 0xA5
_POISON_NAN = {
    "float16": 0x7F5A,
    "bfloat16": 0x7FDA,
    "float32": 0x7FDA5A5A,
    "float64": 0x7FFA5A5A5A5A5A5A,
}
_GUARD_BYTES = 4096
_CACHE_LINE = 64
_ENOUGH_INFORMATIVE = 0.9


def _bits(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"u{array.itemsize}")


def _check_room(program: Program) -> None:
    """Running out of memory would end the process with no message."""
    held = [(a.size // numpy_type(a.dtype).itemsize, a) for a in program.arguments]
    need = sum(
        2 * a.size + cells * (32 if a.is_written else 8 * ir.is_float(a.dtype)) for cells, a in held
    )
    need += sum(16 * math.prod(map(int, b.shape)) for b in ir.temporaries(program.func))
    if need > (there := usable_memory()):
        raise ProgramError(
            f"checking {program.name} takes about {need / 1e9:,.1f} GB, and this process may use "
            f"{there / 1e9:,.1f} GB. Take a smaller shape, or compile with check=False."
        )


@dataclass
class _Expected:
    """One written argument: its values, and how far each may be off. Infinity means any value."""

    dtype: str
    values: NDArray[Any]
    slack: NDArray[np.float64]

    def __post_init__(self) -> None:
        self._narrow()

    def _narrow(self) -> None:
        """Keep the limits in the argument's own type, which makes the usual comparison quick."""
        dtype = numpy_type(self.dtype)
        with np.errstate(all="ignore"):
            if ir.is_float(self.dtype):
                self.low = np.asarray(self.values - self.slack).astype(dtype)
                self.high = np.asarray(self.values + self.slack).astype(dtype)
            else:
                self.low = self.high = self.values

    def change_slack(self, slack: NDArray[np.float64]) -> None:
        self.slack = np.asarray(slack)
        self._narrow()

    def wrong_cells(self, got: NDArray[Any]) -> NDArray[np.intp]:
        with np.errstate(all="ignore"):
            suspects = np.flatnonzero(~((got >= self.low) & (got <= self.high)))
            found, values, slack = (a.reshape(-1)[suspects] for a in (got, self.values, self.slack))
            if ir.is_float(self.dtype):
                excused = np.isinf(slack) | (np.isnan(values) & np.isnan(found))
                excused &= _bits(found) != _POISON_NAN[self.dtype]
            else:
                excused = (slack > 0) & (np.abs(found - values.astype(np.float64)) <= slack)
        return suspects[~excused]


class Reference:
    """Inputs for a program, and its results on them as it is written, before any schedule.

    Integers must match exactly. A float may be off by a bound that follows from its type and from
    the operations that led to it, or by ``tolerance * (1 + abs(value))`` if that is given.
    """

    def __init__(
        self,
        program: Program,
        inputs: Mapping[str, Any] | Sequence[Any] | None = None,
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
        _check_room(fixed)
        self.inputs, result = self._informative_run(fixed, given)
        self._is_sampled = result.is_sampled
        self._is_calibrated = tolerance is not None
        self._expected = {
            a.name: _Expected(
                a.dtype, result.values[a.name], _slack(result, a.name, a.dtype, tolerance)
            )
            for a in self.arguments
            if a.is_written
        }
        if tolerance is None and any(map(self._is_loose, self._expected.values())):
            self._calibrate()

    def _informative_run(
        self, program: Program, given: dict[str, Any]
    ) -> tuple[dict[str, Any], Evaluated]:
        """A run whose results are mostly finite, as NaN would hide a wrong kernel."""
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
            share = min(float(np.isfinite(values).mean()) for values in result.values.values())
            runs.append((share, inputs, result))
            if share >= _ENOUGH_INFORMATIVE:
                break
        if not runs:
            raise ProgramError(f"{failure} Pass inputs= with data that meets its constraints.")
        return max(runs, key=lambda run: run[0])[1:]

    def _is_loose(self, expected: _Expected) -> bool:
        """Whether the bound has grown so wide, over many steps, that it would pass anything."""
        known = np.isfinite(expected.values)
        if self._is_sampled:
            known &= np.isfinite(expected.slack)
        if not ir.is_float(expected.dtype) or not known.any():
            return False
        limit = math.sqrt(roundoff(expected.dtype)) * np.abs(expected.values[known]).mean()
        return bool((expected.slack[known] > limit).mean() > 0.5)

    def _calibrate(self) -> None:
        """Fit the bounds to the error that the program itself makes in its own precision."""
        self._is_calibrated = True
        plain = evaluate(self._func, self.inputs, may_sample=self._is_sampled, rounds=True)
        for name, expected in self._expected.items():
            if not ir.is_float(expected.dtype):
                continue
            with np.errstate(all="ignore"):
                missed = np.abs(plain.values[name] - expected.values)
                is_unknown = np.isinf(expected.slack) & self._is_sampled
                usable = np.isfinite(missed) & ~is_unknown
                if not usable.any():
                    continue
                if self._is_loose(expected):
                    sizes = np.abs(expected.values) + np.abs(expected.values[usable]).mean()
                    floor = min(
                        math.sqrt(roundoff(expected.dtype)), 4096 * roundoff(expected.dtype)
                    )
                    cap = np.fmax(4 * missed[usable].max(), floor * sizes)
                    expected.change_slack(
                        np.where(is_unknown, np.inf, np.fmin(expected.slack, cap))
                    )
                excess = np.nan_to_num(missed[usable] / expected.slack[usable], posinf=0).max()
                expected.change_slack(expected.slack * max(1, 2 * excess))

    def specimen(self) -> "Specimen":
        return Specimen(self)

    def limits(self, name: str) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.bool_]]:
        """For a check elsewhere: each cell's least and greatest value, and whether it has none."""
        if not self._is_calibrated:
            self._calibrate()
        expected = self._expected[name]
        is_free = expected.slack > 0
        if ir.is_float(expected.dtype):
            is_free = np.isinf(expected.slack) | np.isnan(expected.values)
        return expected.low, expected.high, np.asarray(is_free)

    def compare(self, results: Mapping[str, NDArray[Any]]) -> str | None:
        """What is wrong with the written arguments, or None."""
        for name, expected in self._expected.items():
            got = results[name]
            wrong = expected.wrong_cells(got)
            if wrong.size and not self._is_calibrated:
                self._calibrate()
                wrong = expected.wrong_cells(got)
            if wrong.size:
                cell = tuple(map(int, np.unravel_index(wrong[0], got.shape)))
                slack = (
                    f" ± {expected.slack[cell]:.2g}" if 0 < expected.slack[cell] < np.inf else ""
                )
                return (
                    f"{name}{list(cell)} is {got[cell]} instead of {expected.values[cell]}{slack} "
                    f"({wrong.size:,} of {got.size:,} cells differ)"
                )
        return None


def _slack(
    result: Evaluated, name: str, dtype: str, tolerance: float | None
) -> NDArray[np.float64]:
    errors = np.nan_to_num(result.errors[name], nan=np.inf, posinf=np.inf, copy=False)
    if not ir.is_float(dtype):
        return errors
    sizes = np.nan_to_num(np.abs(result.values[name]), nan=0, posinf=0)
    if tolerance is not None:
        return np.where(np.isinf(errors), np.inf, tolerance * (1 + sizes))
    # A schedule may start a sum from an addend, so the result's own size counts at every step.
    reassociated = 2 * (math.sqrt(result.longest_sum) - 1) * roundoff(dtype) * sizes
    return np.asarray(
        errors * (2 if dtype == "float64" else 1) + np.minimum(reassociated, errors * 64)
    )


class Specimen:
    """Arguments for a kernel: the reference's inputs and poisoned outputs, between guard zones."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._guards: dict[str, tuple[NDArray[np.uint8], ...]] = {}
        self.values: list[Any] = []
        for argument in reference.arguments:
            if argument.role == "scalar":
                value = reference.sizes.get(argument.name) or reference.inputs[argument.name].item()
                self.values.append(value)
                continue
            shape: Any = argument.shape_given(reference.sizes)
            dtype = numpy_type(argument.dtype)
            size = math.prod(shape) * dtype.itemsize
            memory = np.empty(size + 2 * _GUARD_BYTES + _CACHE_LINE, np.uint8)
            # Inputs lie as NumPy lays them, off a cache line; kernels allocate aligned outputs.
            wanted = 0 if argument.role == "output" else 16
            start = _GUARD_BYTES + (wanted - memory.ctypes.data) % _CACHE_LINE
            self._guards[argument.name] = memory[:start], memory[start + size :]
            self.values.append(memory[start : start + size].view(dtype).reshape(shape))
        self.reset(everything=True)

    def reset(self, everything: bool = False) -> None:
        """Poison the outputs and restore the in-out arguments."""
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
        """What a kernel did wrong since the last reset, or None."""
        written = {}
        for argument, array in zip(self._reference.arguments, self.values, strict=True):
            name = argument.name
            if argument.is_written:
                written[name] = array
            if any((zone != _POISON_BYTE).any() for zone in self._guards.get(name, ())):
                self.reset(everything=True)
                return f"the kernel wrote outside {name}"
            if argument.role == "input" and not np.array_equal(
                _bits(array), _bits(self._reference.inputs[name])
            ):
                self.reset(everything=True)
                return f"the kernel changed its input {name}"
        return self._reference.compare(written)
