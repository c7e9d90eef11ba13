"""The data on which kernels are checked and timed: the user's, or random."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .. import ir
from ..dtypes import Array, numpy_type
from ..errors import ProgramError, unknown_name
from ..program import Program
from ..signature import Argument, ArgumentValue, Inputs

_MAX_MAGNITUDE = 1000
_SIZES_FOR_CHECKING = (37, 21, 13, 19, 11)


def named_inputs(program: Program, inputs: Inputs | None) -> dict[str, Array]:
    """Returns the ``inputs=`` option as arrays by name, without any outputs.

    A sequence must list either all the arguments, or all but the outputs.
    """
    needed = [argument for argument in program.arguments if argument.role != "output"]
    if inputs is None:
        return {}
    if isinstance(inputs, list | tuple):
        listed = program.arguments if len(inputs) == len(program.arguments) else needed
        if len(inputs) != len(listed):
            names = ", ".join(argument.name for argument in needed)
            raise ProgramError(f"inputs= needs {len(needed)} values ({names}), not {len(inputs)}.")
        inputs = {argument.name: value for argument, value in zip(listed, inputs, strict=True)}
    if not isinstance(inputs, Mapping):
        raise ProgramError(
            f"inputs= takes a dict or a list of arrays, not {type(inputs).__name__}."
        )
    known = [argument.name for argument in program.arguments]
    for name in inputs.keys() - set(known):
        raise ProgramError(f"inputs=: {unknown_name('argument', name, known)}")
    return {a.name: _as_array(a, inputs[a.name]) for a in needed if inputs.get(a.name) is not None}


def _as_array(argument: Argument, value: ArgumentValue) -> Array:
    if argument.role == "scalar":
        return np.asarray(value, numpy_type(argument.dtype))
    is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
    array = np.from_dlpack(value) if is_foreign else np.asarray(value)
    if array.dtype != numpy_type(argument.dtype):
        raise ProgramError(f"inputs=: {argument.name} must be {argument.dtype}, not {array.dtype}.")
    return array


def sizes_for(program: Program, given: Mapping[str, Array]) -> dict[str, int]:
    """Returns a value for each symbolic size: from the inputs, else a small odd one."""
    sizes = {name: int(given[name]) for name in program.sizes if name in given}
    for argument in program.arguments:
        if argument.name in given:
            argument.learn_sizes(given[argument.name].shape, sizes)
    for count, name in enumerate(program.sizes):
        sizes.setdefault(name, _SIZES_FOR_CHECKING[count % len(_SIZES_FOR_CHECKING)])
    for argument in program.arguments:
        shape = argument.shape_given(sizes)
        if argument.name in given and given[argument.name].shape != shape:
            actual = given[argument.name].shape
            raise ProgramError(f"inputs=: {argument.name} must have shape {shape}, not {actual}.")
    return sizes


def _index_limits(func: ir.Func) -> dict[str, int]:
    """For each integer argument that is used in an index, the smallest size that it indexes."""
    limits: dict[str, int] = {}
    for access in ir.accesses(func.body):
        for index, size in zip(access.indices, ir.buffer_of(access).shape, strict=True):
            for load in ir.collect(index, ir.Load):
                name = str(load.source.name)
                limits[name] = min(limits.get(name, int(size)), int(size))
    return limits


def _draw(argument: Argument, rng: Any, is_positive: bool, limit: int | None) -> Array:
    """Returns random data for an argument. Integers that serve as indices stay below ``limit``."""
    dtype, shape = numpy_type(argument.dtype), argument.shape
    if argument.dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if ir.is_float(argument.dtype):
        drawn = np.asarray(rng.random(shape, np.float64 if dtype.itemsize == 8 else np.float32))
        drawn *= 0.9 if is_positive else 2
        drawn += 0.1 if is_positive else -1
        return drawn.astype(dtype, copy=False)
    magnitude = 3 if argument.role == "scalar" else _MAX_MAGNITUDE
    low, high = max(np.iinfo(dtype).min, -magnitude), min(np.iinfo(dtype).max, magnitude)
    if limit is not None:
        low, high = 0, min(np.iinfo(dtype).max, limit - 1)
    elif is_positive or argument.role == "scalar":
        low = 1
    return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))


def candidate_inputs(program: Program, given: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
    """Yields the given inputs completed with random ones, for the reference to try in turn.

    The first set has values of either sign. The second is positive, for logarithms, roots and
    divisors.
    """
    limits = _index_limits(program.func)
    missing = [a for a in program.arguments if a.role != "output" and a.name not in given]
    for is_positive in (False, True) if missing else (False,):
        rng = np.random.default_rng(0)
        yield {**given, **{a.name: _draw(a, rng, is_positive, limits.get(a.name)) for a in missing}}
