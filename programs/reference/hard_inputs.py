"""The data on which faults tend to show: NaN, infinities, masks, ties and extremes.

One NaN spoils every result that depends on it. So each kind of data gets rows of its own, and a
few sets of inputs cover many kinds.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from .. import ir
from ..dtypes import Array, float_limits, numpy_type
from ..regions import Region, blocks_of, slices_within, whole_region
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
_MAX_NAMES_LISTED = 8
_ELEMENTS_AT_A_TIME = 1 << 16


@dataclass(frozen=True)
class Recipe:
    """How to make one set of hard inputs from the tame ones."""

    label: str
    styles: dict[str, Style]
    """By name, for the inputs that change."""
    first_kind: int = 0
    """The kind of each input's first row. The others follow in turn. It also seeds the draws."""


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMES_LISTED
    return ", ".join(names[:_MAX_NAMES_LISTED]) + (f" and {more:,} more" if more > 0 else "")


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
        yield Recipe(f"{kinds} {_listed(arrays[1:])}", dict.fromkeys(arrays[1:], "rows"), 1)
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
            label = f"extreme values in {_listed(few)}"
            yield Recipe(label, dict.fromkeys(few, "special"), turn)


@cache
def _limits(dtype: str) -> tuple[float, float, float]:
    """Returns a float type's largest number, its smallest normal one, and its epsilon."""
    limits = float_limits(dtype)
    return float(limits.max), float(limits.smallest_normal), float(limits.eps)


@cache
def _special_floats(dtype: str) -> _Floats:
    huge, tiny, eps = _limits(dtype)
    sizes = [0, 0, 1, 0.5, 2.5, 0.1, 3, 1 + eps, 1 / eps, huge, huge**0.5, tiny**0.5, 4 * tiny]
    sizes += [min(huge, 1e30), 255.5, 2.0**31, math.inf]
    return np.array([math.nan, math.nan, *sizes, *np.negative(sizes)])


def _float_rows(
    first_kind: int, count: int, length: int, dtype: str, rng: np.random.Generator
) -> _Floats:
    """Returns rows of each kind in turn. All the rows of one kind are made at once."""
    huge, tiny, _ = _limits(dtype)
    mask, at, special = max(-1e30, -huge / 2), np.arange(length), _special_floats(dtype)
    rows, places = rng.uniform(-1, 1, (count, length)), rng.random((count, 1))

    def is_one(place: _Floats) -> NDArray[np.bool_]:
        return np.equal(at, np.floor(place * (length - 1)))

    def with_special(tame: _Floats) -> _Floats:
        drawn = special[rng.integers(len(special), size=tame.shape)]
        return np.where(rng.random(tame.shape) < 0.7, drawn, tame)

    # Each takes tame rows, and for each row a place in it, from 0 to 1.
    kinds: list[Callable[[_Floats, _Floats], _Floats | float]] = [
        lambda tame, _: with_special(tame),
        lambda *_: mask,
        lambda tame, place: np.where(is_one(place), math.nan, tame),
        lambda tame, place: np.where(at > place * length, -math.inf, tame),
        lambda *_: -huge,
        lambda tame, _: np.floor(2.5 * tame + 0.5),
        lambda tame, _: tame * 300,
        lambda *_: -math.inf,
        lambda tame, place: np.where(is_one(place), math.inf, tame),
        lambda tame, _: np.copysign(0, tame),
        lambda tame, _: tame * (4 * math.sqrt(huge)),
        lambda tame, _: tame * math.sqrt(tiny),
        lambda tame, place: np.where(at + 1 < place * length, mask, tame),
        lambda _, place: max(-1e10, -huge / 7) * (1 + place),
        lambda tame, _: np.copysign(huge ** (0.8 * np.abs(tame) - 0.4), tame),
        lambda tame, _: tame + 1000,
    ]
    for turn in range(min(count, _KINDS_OF_ROW)):
        chosen = slice(turn, None, _KINDS_OF_ROW)
        rows[chosen] = kinds[(first_kind + turn) % _KINDS_OF_ROW](rows[chosen], places[chosen])
    return rows


def _as_floats(values: _Floats, dtype: str) -> Array:
    """Rounds to a float type, without subnormals: a kernel may flush those, so they tell little."""
    values[np.abs(values) < _limits(register_type(dtype))[1]] *= 0
    with np.errstate(over="ignore"):
        return values.astype(numpy_type(dtype))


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
    array: Array,
    style: Style,
    first_kind: int,
    row_axis: int,
    rng: np.random.Generator,
    part: tuple[Region, tuple[int, ...]] | None = None,
) -> None:
    """Overwrites tame data in place. A row runs along ``row_axis``.

    ``part`` has the region that the array holds and the whole shape, if it is only a shard.
    """
    region, shape = part or (whole_region(array.shape), array.shape)
    dtype = str(array.dtype)
    if not array.size:
        return
    if style != "rows" or not array.ndim:
        pattern = _pattern(style, min(math.prod(shape), _PATTERN_LENGTH), dtype, rng)
        if part is None:
            array[...] = np.resize(pattern, array.shape)
        for block in blocks_of(region, _ELEMENTS_AT_A_TIME) if part else ():
            at = np.ravel_multi_index(np.ix_(*(np.arange(*span) for span in block)), shape)
            array[slices_within(block, region)] = pattern[at % len(pattern)]
        return
    spans, sizes = list(region), list(shape)
    columns, length = np.arange(*spans.pop(row_axis)), sizes.pop(row_axis)
    numbers = np.arange(min(count := math.prod(sizes), 2 * _MAX_HARD_ROWS))
    numbers[_MAX_HARD_ROWS:] += count - len(numbers)
    hard = _float_rows(first_kind, len(numbers), min(length, _PATTERN_LENGTH), dtype, rng)
    low, high = np.array(spans or [(0, 1)]).T
    places = np.transpose(np.unravel_index(numbers, sizes or (1,)))
    is_held = ((low <= places) & (places < high)).all(axis=1)
    hard, rows = _as_floats(hard, dtype)[is_held], np.moveaxis(array, row_axis, -1)
    index = tuple((places[is_held] - low).T) if sizes else (None,)
    for start in range(0, len(columns), _PATTERN_LENGTH):
        run = slice(start, start + _PATTERN_LENGTH)
        rows[(*index, run)] = hard[:, columns[run] % _PATTERN_LENGTH]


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
