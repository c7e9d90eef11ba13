"""Constant parameters, and the work of a function that depends on them alone.

A function only marks which of its parameters are constant. The values are never in the IR, so that
keys, records and code serve any weights.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from . import ir
from .analysis.declarations import params_of
from .analysis.nests import TopLevelNest, top_level_nests
from .dlpack import is_foreign_tensor, view_of
from .dtypes import Array, numpy_type
from .encodings import CONSTANTS, tags, with_tags
from .errors import ProgramError, TargetError, unknown_name
from .ir import Buffer, Func
from .signature import Argument, ArgumentValue, Constants, checked_scalar, solve_sizes


def constant_names(func: Func) -> set[str]:
    """Returns the names of the parameters, buffers or scalars, that are marked as constant."""
    return set(tags(func, CONSTANTS))


def with_constant_names(func: Func, names: Iterable[str]) -> Func:
    """Returns the function with just these of its inputs marked as constant."""
    return with_tags(func, CONSTANTS, dict.fromkeys(names, "constant"))


def constant_buffers(func: Func) -> set[Buffer]:
    """Returns the buffers of a function, scheduled or not, whose contents precede any call.

    They are the constant parameters, and the temporaries that top-level nests compute from those
    alone. Such nests run once, when the kernel is built. With no constant parameter there are none.
    """
    if not (names := constant_names(func)):
        return set()
    nests = top_level_nests(func)
    prepared = {
        nests[n].buffers[at] for n in constant_nests(func, nests) for at in nests[n].written
    }
    return prepared | {buffer for buffer in params_of(func).buffers if buffer.name in names}


def _variables(nest: TopLevelNest) -> frozenset[int]:
    """Returns the addresses of all that a nest uses: buffers, their sizes, scalars and loops."""
    if _variables not in nest.memo:
        shapes = [buffer.shape for buffer in nest.buffers.values()]
        nest.memo[_variables] = nest.used.union(map(hash, ir.variables([nest.stmt, shapes])))
    found: frozenset[int] = nest.memo[_variables]
    return found


def unfinished_buffers(nests: Sequence[TopLevelNest]) -> list[set[int]]:
    """Returns, for each nest, the addresses of those of its buffers that it or a later one writes.

    A nest must keep its place among the writers of these.
    """
    last_write = {at: n for n, nest in enumerate(nests) for at in nest.written}
    return [{at for at in nest.used if last_write.get(at, -1) >= n} for n, nest in enumerate(nests)]


def constant_nests(func: Func, nests: Sequence[TopLevelNest]) -> set[int]:
    """Returns the numbers of those of a function's top-level nests that may run before any call."""
    if not (names := constant_names(func)):
        return set()
    params = params_of(func)
    varying = {at for at, name in params.names.items() if name not in names}
    varying.update(map(hash, params.sizes))
    users, unfinished = defaultdict[int, list[int]](list), unfinished_buffers(nests)
    for n, nest in enumerate(nests):
        for at in _variables(nest):
            users[at].append(n)
    constant = {n for n, nest in enumerate(nests) if nest.written}
    pending = [*varying]
    while pending:
        for n in constant.intersection(users[pending.pop()]):
            constant.remove(n)
            # What it reads before the last write must be computed in the call too.
            pending += (new := unfinished[n] - varying)
            varying |= new
    return constant


def checked_constants(arguments: Sequence[Argument], constants: Constants) -> dict[str, Array]:
    """Returns the ``constants=`` option as arrays, without copying. A scalar's has no axes."""
    if not isinstance(constants, Mapping):
        kind = type(constants).__name__
        raise ProgramError(f"constants= takes a dict of arrays by name, not {kind}.")
    by_name, arrays = {argument.name: argument for argument in arguments}, {}
    for name, value in constants.items():
        if name not in by_name:
            raise ProgramError(f"constants=: {unknown_name('argument', name, by_name)}")
        if by_name[name].is_written:
            raise ProgramError(f"constants=: the program writes {name}, so it cannot be constant.")
        try:
            arrays[name] = _as_array(by_name[name], value)
        except TargetError as error:
            raise ProgramError(f"constants=: {error}") from None
    return arrays


def _as_array(argument: Argument, value: ArgumentValue) -> Array:
    name, dtype = argument.name, numpy_type(argument.dtype)
    if argument.role == "scalar":
        return np.asarray(checked_scalar(name, dtype, value), dtype)
    array = view_of(value, name) if is_foreign_tensor(value) else value
    if not isinstance(array, np.ndarray | np.generic):
        kind = type(value).__name__
        raise TargetError(f"{name} must be a NumPy array or a DLPack tensor, not {kind}.")
    if array.dtype != dtype:
        raise TargetError(f"{name} must be {argument.dtype}, not {array.dtype}.")
    return np.asarray(array)


def sizes_of_constants(
    arguments: Sequence[Argument], arrays: Mapping[str, Array]
) -> dict[str, int]:
    """Returns the integers and symbolic sizes that constants fix, after checking their shapes."""
    given = [argument for argument in arguments if argument.name in arrays]
    shapes = {a.name: arrays[a.name].shape for a in given if a.role != "scalar"}
    integers = (a.name for a in given if a.role == "scalar" and "int" in a.dtype)
    try:
        sizes = solve_sizes(arguments, shapes, {name: int(arrays[name]) for name in integers})
    except TargetError as error:
        raise ProgramError(f"constants=: {error}") from None
    for argument in given:
        shape, actual = argument.shape_given(sizes), arrays[argument.name].shape
        pairs = zip(shape, actual, strict=False)
        if len(shape) != len(actual) or any(isinstance(a, int) and a != b for a, b in pairs):
            raise ProgramError(
                f"constants=: {argument.name} must have shape {shape}, not {actual}."
            )
    return sizes
