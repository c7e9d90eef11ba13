"""The data on which kernels are checked and timed: the user's, or random."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np

from .. import ir
from ..dlpack import is_foreign_tensor, view_of
from ..dtypes import Array, numpy_type
from ..errors import ProgramError, TargetError, unknown_name
from ..program import Program
from ..signature import Argument, ArgumentValue, Inputs, solve_sizes
from .steering import Steering

_MAX_MAGNITUDE = 1000
_SMALL_INDEX_LIMITS = (4, 2, 1)
_ODD_SIZES = (37, 21, 13, 19, 11)
_EQUAL_SIZES = (37, 64, 4, 1, 256, 1024)
_UNEQUAL_SIZES = ((64, 4), (4, 64))
_MAX_SIZES_VARIED = 2


def named_inputs(program: Program, inputs: Inputs | None) -> dict[str, Array]:
    """Returns the ``inputs=`` option and the program's constants, as arrays by name.

    A sequence must list either all that a kernel takes, or all but the outputs, which are left out.
    """
    needed = [argument for argument in program.arguments if argument.role != "output"]
    if inputs is None:
        return program.constants
    if isinstance(inputs, list | tuple):
        listed = program.passed(program.arguments)
        if len(inputs) != len(listed):
            listed = [argument for argument in listed if argument.role != "output"]
        if len(inputs) != len(listed):
            names = ", ".join(argument.name for argument in listed)
            raise ProgramError(f"inputs= needs {len(listed)} values ({names}), not {len(inputs)}.")
        inputs = {argument.name: value for argument, value in zip(listed, inputs, strict=True)}
    if not isinstance(inputs, Mapping):
        raise ProgramError(
            f"inputs= takes a dict or a list of arrays, not {type(inputs).__name__}."
        )
    known = [argument.name for argument in program.arguments]
    for name in inputs.keys() - set(known):
        raise ProgramError(f"inputs=: {unknown_name('argument', name, known)}")
    given = {a.name: _as_array(a, inputs[a.name]) for a in needed if inputs.get(a.name) is not None}
    for name in sorted(given.keys() & program.constants.keys()):
        raise ProgramError(f"inputs=: {name} is constant, so its value is known. Leave it out.")
    return program.constants | given


def _as_array(argument: Argument, value: ArgumentValue) -> Array:
    if argument.role == "scalar":
        return np.asarray(value, numpy_type(argument.dtype))
    what = f"inputs=: {argument.name}"
    array = view_of(value, what, ProgramError) if is_foreign_tensor(value) else np.asarray(value)
    if array.dtype != numpy_type(argument.dtype):
        raise ProgramError(f"{what} must be {argument.dtype}, not {array.dtype}.")
    return array


def candidate_sizes(program: Program, given: Mapping[str, Array]) -> list[dict[str, int]]:
    """Returns values for the symbolic sizes, to try in turn until the program is valid for one.

    A size that does not follow from the inputs is first the program's focus, if it has a range,
    and then a small odd number.
    """
    shapes = {name: array.shape for name, array in given.items()}
    names = list(program.size_range) or program.sizes
    scalars = {name: int(given[name]) for name in names if name in given}
    try:
        known = solve_sizes(program.arguments, shapes, scalars)
    except TargetError as error:
        raise ProgramError(f"inputs=: {error}") from None
    odd = list(islice(cycle(_ODD_SIZES), len(names)))
    options = [list(program.focus.values())] * bool(program.focus)
    options += [odd, odd[::-1], *([n] * len(names) for n in _EQUAL_SIZES)]
    # One size may have to be a multiple of another, or a part of it.
    options += [[a if m == n else b for m in names] for a, b in _UNEQUAL_SIZES for n in names]
    candidates = [dict(zip(names, values, strict=True)) | known for values in options]
    for argument in program.arguments:
        shape = argument.shape_given(candidates[0])
        if shapes.get(argument.name, shape) != shape:
            actual = shapes[argument.name]
            raise ProgramError(f"inputs=: {argument.name} must have shape {shape}, not {actual}.")
    return list({tuple(sizes.items()): sizes for sizes in candidates}.values())


def edge_sizes(sizes: Mapping[str, int]) -> list[dict[str, int]]:
    """Returns smaller sizes at which kernels tend to fail: 1, 0, and powers of two."""
    even = {name: min(32, 1 << max(size, 1).bit_length() - 1) for name, size in sizes.items()}
    options = [dict.fromkeys(sizes, 1), even, dict.fromkeys(sizes, 0)]
    options += [even | {name: n} for name in list(sizes)[:_MAX_SIZES_VARIED] for n in (1, 0)]
    return [other for n, other in enumerate(options) if other not in (sizes, *options[:n])]


def draw(argument: Argument, shape: Any, rng: Any, attempt: int, limit: int | None) -> Array:
    """Returns random data for an argument. Integers that steer stay below ``limit``.

    ``rng`` needs only the methods ``random`` and ``integers`` of NumPy's generators.
    """
    dtype, is_positive = numpy_type(argument.dtype), attempt > 0
    if argument.dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if ir.is_float(argument.dtype):
        drawn = np.asarray(rng.random(shape, np.float64 if dtype.itemsize == 8 else np.float32))
        drawn *= 0.9 if is_positive else 2
        drawn += 0.1 if is_positive else -1
        return drawn.astype(dtype, copy=False)
    is_scalar = argument.role == "scalar"
    magnitude = 3 if is_scalar else _MAX_MAGNITUDE
    low, high = max(np.iinfo(dtype).min, -magnitude), min(np.iinfo(dtype).max, magnitude)
    if limit is not None:
        high = min(high if is_scalar else np.iinfo(dtype).max, max(limit - 1, 0))
        low = min(int(is_scalar or attempt == 1), high)
    elif is_positive or is_scalar:
        low = 1
    return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))


def limits_of_attempts(
    steering: Steering, sizes: dict[str, int], drawn: Collection[str]
) -> Iterator[dict[str, int]]:
    """Yields, for each attempt at drawing some inputs, the limits of those that steer.

    The first attempt has values of either sign. The second is positive, for logarithms and roots.
    In the others, the integers that steer indices are ever smaller, since they may be offsets.
    """
    limits = {name: n for name, n in steering.index_limits(sizes).items() if name in drawn}
    for cap in [math.inf, math.inf, *(_SMALL_INDEX_LIMITS if limits else ())] if drawn else [0]:
        # A loop that never ran would go unchecked, so what steers one is not all zero.
        yield {
            name: int(min(limit, max(cap, 2 * (name in steering.of_loops))))
            for name, limit in limits.items()
        }


def candidate_inputs(
    arguments: Sequence[Argument],
    steering: Steering,
    sizes: dict[str, int],
    given: Mapping[str, Array],
) -> Iterator[dict[str, Array]]:
    """Yields the given inputs completed with random ones, for the reference to try in turn."""
    known = {a.name: np.asarray(sizes[a.name], a.dtype) for a in arguments if a.name in sizes}
    known |= given
    missing = [a for a in arguments if a.role != "output" and a.name not in known]
    shapes = {a.name: a.shape_given(sizes) for a in missing}
    for attempt, limits in enumerate(limits_of_attempts(steering, sizes, shapes)):
        rng = np.random.default_rng(0)
        yield known | {
            a.name: draw(a, shapes[a.name], rng, attempt, limits.get(a.name)) for a in missing
        }
