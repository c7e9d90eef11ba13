"""The data on which faults tend to show: NaN, infinities, masks, ties and extremes.

One NaN spoils every result that depends on it. So each kind of data gets rows of its own, and a
few sets of inputs cover many kinds.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from .. import ir
from ..dtypes import Array, float_limits, numpy_type
from ..signature import Argument
from .nests import Nests
from .operators import register_type

Style = Literal["rows", "special", "ties"]
_Floats = NDArray[np.float64]

_PATTERN_LENGTH = 4099
"""Longer data repeats a pattern, whose length is prime so that no tile divides it."""
_MAX_HARD_ROWS = 128
"""At each end of an array. The rows in between stay as they are."""
_KINDS_OF_ROW = 16
_FEW_ELEMENTS, _MORE_TURNS = 16, 8


@dataclass(frozen=True)
class Recipe:
    """How to make one set of hard inputs from the tame ones."""

    label: str
    styles: dict[str, Style]
    """By name, for the inputs that change."""
    first_kind: int = 0
    """The kind of each input's first row. The others follow in turn. It also seeds the draws."""


def recipes(arguments: Sequence[Argument], shapes: dict[str, tuple[int, ...]]) -> Iterator[Recipe]:
    """Yields recipes for these inputs, the most telling first."""
    floats = [a.name for a in arguments if ir.is_float(a.dtype)]
    floats.sort(key=lambda name: -math.prod(shapes[name]))
    integers = [a.name for a in arguments if not ir.is_float(a.dtype)]
    extremes: dict[str, Style] = dict.fromkeys(integers, "special")
    arrays = [name for name in floats if shapes[name]]
    kinds = "NaN, infinities, masked rows and extremes in"
    if floats:
        yield Recipe(f"{kinds} {floats[0]}", extremes | {floats[0]: "rows"})
    if arrays[1:]:
        yield Recipe(f"{kinds} {', '.join(arrays[1:])}", dict.fromkeys(arrays[1:], "rows"), 1)
    if not arguments:
        return
    yield Recipe("extreme values in all inputs", dict.fromkeys(floats + integers, "special"))
    yield Recipe("ties and zeros in all inputs", dict.fromkeys(floats + integers, "ties"))
    for name in floats[1:]:
        yield Recipe(f"{kinds} {name}", {name: "rows"})
    for name in arrays[:1]:
        rows = max(1, math.prod(shapes[name]) // max(1, *shapes[name]))
        for kind in range(rows, _KINDS_OF_ROW, rows):
            yield Recipe(f"{kinds} {name}", {name: "rows"}, kind)
    # A scalar or a short array holds only a few of the special values at a time.
    if few := [a.name for a in arguments if math.prod(shapes[a.name]) < _FEW_ELEMENTS]:
        for turn in range(1, _MORE_TURNS + 1):
            label = f"extreme values in {', '.join(few)}"
            yield Recipe(label, dict.fromkeys(few, "special"), turn)


def _special_floats(dtype: str) -> _Floats:
    limits = float_limits(dtype)
    huge, tiny, eps = float(limits.max), float(limits.smallest_normal), float(limits.eps)
    sizes = [0, 0, 1, 0.5, 2.5, 0.1, 3, 1 + eps, 1 / eps, huge, huge**0.5, tiny**0.5, 4 * tiny]
    sizes += [min(huge, 1e30), 255.5, 2.0**31, math.inf]
    return np.array([math.nan, math.nan, *sizes, *np.negative(sizes)])


def _float_row(kind: int, length: int, dtype: str, rng: np.random.Generator) -> _Floats:
    limits, tame = float_limits(dtype), rng.uniform(-1, 1, length)
    lowest, tiny = float(limits.min), float(limits.smallest_normal)
    mask, at = max(-1e30, lowest / 2), np.arange(length)
    is_one = at == rng.integers(max(1, length - 1))
    kinds: list[Callable[[], _Floats | float]] = [
        lambda: np.where(
            rng.random(length) < 0.7, rng.choice(_special_floats(dtype), length), tame
        ),
        lambda: mask,
        lambda: np.where(is_one, math.nan, tame),
        lambda: np.where(at > rng.integers(length), -math.inf, tame),
        lambda: lowest,
        lambda: rng.integers(-2, 3, length).astype(float),
        lambda: tame * 300,
        lambda: -math.inf,
        lambda: np.where(is_one, math.inf, tame),
        lambda: np.copysign(0, tame),
        lambda: tame * 4 * math.sqrt(-lowest),
        lambda: tame * math.sqrt(tiny),
        lambda: np.where(at < rng.integers(length), mask, tame),
        lambda: max(-1e10, lowest / 7) * (1 + abs(tame[0])),
        lambda: np.sign(tame) * (-lowest) ** (rng.uniform(-0.4, 0.4, length)),
        lambda: tame + 1000,
    ]
    return np.broadcast_to(kinds[kind % _KINDS_OF_ROW](), length)


def _as_floats(values: _Floats, dtype: str) -> Array:
    """Rounds to a float type, without subnormals: a kernel may flush those, so they tell little."""
    tiny = float(float_limits(register_type(dtype)).smallest_normal)
    with np.errstate(over="ignore"):
        return np.where(np.abs(values) < tiny, np.copysign(0, values), values).astype(
            numpy_type(dtype)
        )


def _pattern(style: Style, length: int, dtype: str, rng: np.random.Generator) -> Array:
    ties = rng.integers(-2 if dtype.startswith(("int", "float", "bfloat")) else 0, 3, length)
    if style == "ties" or dtype == "bool":
        return ties.astype(numpy_type(dtype))
    if ir.is_float(dtype):
        return _as_floats(rng.choice(_special_floats(dtype), length), dtype)
    low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
    special = [low, low, low + 1, high, high, high - 1, high // 2 + 1, 0, 0, 1, bits - 1, bits]
    extremes = rng.choice(np.array(special + [-1, -1] * (low < 0), dtype), length)
    any_bits = rng.integers(low, high, length, numpy_type(dtype), endpoint=True)
    return np.where(rng.random(length) < 0.6, extremes, any_bits)


def harden(
    array: Array, style: Style, first_kind: int, row_axis: int, rng: np.random.Generator
) -> None:
    """Overwrites tame data in place. A row runs along ``row_axis``."""
    dtype = str(array.dtype)
    if not array.size:
        return
    if style != "rows" or not array.ndim:
        pattern = _pattern(style, min(array.size, _PATTERN_LENGTH), dtype, rng)
        array[...] = np.resize(pattern, array.shape)
        return
    rows = np.moveaxis(array, row_axis, -1)
    count, length = math.prod(rows.shape[:-1]), rows.shape[-1]
    first = range(min(count, _MAX_HARD_ROWS))
    numbers = [*first, *range(max(len(first), count - _MAX_HARD_ROWS), count)]
    for turn, number in enumerate(numbers):
        row = _float_row(first_kind + turn, min(length, _PATTERN_LENGTH), dtype, rng)
        rows[np.unravel_index(number, rows.shape[:-1])] = np.resize(_as_floats(row, dtype), length)


def row_axes(program: Nests) -> dict[str, int]:
    """For each buffer argument, the axis that it or a buffer of its shape is reduced along.

    Where there is none, it is the last axis.
    """
    own: dict[str, int] = {}
    alike: dict[object, int] = {}
    for nest in program.nests:
        for operand, dims in nest.template.reduced:
            variable = program.variables[nest.operands[operand]]
            own.setdefault(variable.name, dims[-1])
            alike.setdefault(variable.shape, dims[-1])
    arguments = (variable for variable in program.variables if variable.kind == "argument")
    return {v.name: own.get(v.name, alike.get(v.shape, -1)) for v in arguments}
