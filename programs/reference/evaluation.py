"""Running an unscheduled program on data, to get its results and a bound on each one's error."""

import ctypes
import math
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import tirx

from .. import ir
from ..analysis.size_expressions import as_size
from ..dtypes import Array, float_limits
from ..errors import ProgramError
from ..ir import Func
from ..limits import MAX_ELEMENTS
from ..lowering import llvm
from ..sizes import Size
from .operators import register_type
from .storage import Slot
from .translation import translate

ALL_TERMS = 2**62


class BadDataError(ProgramError):
    """The data or the sizes make the program index outside a buffer, or loop without end."""


class EndlessLoopError(BadDataError):
    """A loop whose length depends on data does not end, or is absurdly long."""


@dataclass(frozen=True)
class Effort:
    """How thoroughly one evaluation works."""

    max_terms: int
    """Of a reduction with more terms in all than this, only a sample of the results is computed."""
    max_work: int
    """How many stores a loop whose length depends on data may run, before it counts as endless."""
    is_worst_case: bool = False
    """Whether the bounds of sums hold even if no roundings cancel."""
    may_flush: bool = True
    """Whether the bounds allow for a kernel that flushes subnormals to zero."""


@dataclass(frozen=True)
class Evaluation:
    """The values of the written arguments and the bounds on their errors, by argument name."""

    values: dict[str, Array]
    errors: dict[str, NDArray[np.float64]]
    """Infinite for a value that is unknown, and NaN for an element that was never written."""
    is_sampled: bool
    is_in_doubt: bool
    """Whether a correct kernel might use other indices, or run a loop for longer."""


def evaluate_size(size: ir.Expr, sizes: Mapping[str, int]) -> int | None:
    """Returns a dimension for values of the sizes and scalars, or None if one is missing."""
    plain = as_size(size)
    return plain.evaluate(sizes) if isinstance(plain, Size) else plain


def _thread_flushes() -> bool:
    """Whether some library has told this thread to flush subnormals, as PyTorch can.

    The reference then flushes them too, while a kernel's other threads may not.
    """
    return not sys.float_info.min / 2 > 0


def _subnormal_errors(values: Array) -> NDArray[np.float64]:
    tiny = float(float_limits(str(values.dtype)).smallest_normal)
    return np.asarray(tiny * ((values != 0) & (np.abs(values) < tiny)), order="C")


def with_subnormals(inputs: Mapping[str, Array]) -> set[str]:
    """Returns the names of the inputs that hold floats which a GPU may flush to zero."""
    floats = {name: x for name, x in inputs.items() if ir.is_float(str(x.dtype))}
    return {
        name
        for name, x in floats.items()
        if _subnormal_errors(np.asarray(x, register_type(str(x.dtype)))).any()
    }


class Evaluator:
    """A program's reference code, compiled once for any data and sizes.

    See ``translate`` for the options.
    """

    def __init__(self, func: Func, inexact_inputs: Collection[str], perturbs: bool = False) -> None:
        memory, body = translate(func, inexact_inputs, perturbs)
        self._storage, self._inexact_inputs = memory.storage, inexact_inputs
        self._params, self._temporaries = list(func.params), set(ir.temporaries(func))
        self._written = memory.written
        params = [memory.slots, *(b for kept in self._storage.values() for b in kept.buffers)]
        options = {"mcpu": tvm.target.codegen.llvm_get_system_cpu(), "opt-level": 1}
        self._module = llvm.build(params, body, options)

    def run(
        self, inputs: Mapping[str, Array], sizes: Mapping[str, int], effort: Effort
    ) -> Evaluation:
        slots = np.zeros(len(Slot), np.int64)
        slots[Slot.IS_WORST_CASE] = effort.is_worst_case
        slots[Slot.MAY_FLUSH] = may_flush = effort.may_flush or _thread_flushes()
        slots[Slot.MAX_TERMS], slots[Slot.MAX_WORK] = effort.max_terms, effort.max_work
        scalars = {name: x.item() for name, x in inputs.items() if not x.shape} | dict(sizes)
        known = {**inputs, **{name: np.asarray(size) for name, size in sizes.items()}}
        arrays = {
            var: self._arrays_for(
                var, None if var in self._temporaries else known, scalars, may_flush
            )
            for var in self._storage
        }
        flat = [slots, *(array for group in arrays.values() for array in group)]
        self._module["main"](*(array.ctypes.data_as(ctypes.c_void_p) for array in flat))
        subject = "on the inputs used to check it, the program"
        if slots[Slot.HAS_BAD_INDEX]:
            raise BadDataError(f"{subject} indexes outside a buffer.")
        if slots[Slot.IS_ENDLESS]:
            raise EndlessLoopError(
                f"{subject} is still in one loop after {effort.max_work:,} steps."
            )
        result = Evaluation({}, {}, bool(slots[Slot.IS_SAMPLED]), bool(slots[Slot.IS_IN_DOUBT]))
        for param in (param for param in self._params if param in self._written):
            shape, values, errors, shared_error = arrays[param]
            if shared_error[0]:
                errors[...] = np.inf
            for found, array in ((result.values, values), (result.errors, errors)):
                found[str(param.name)] = array if shape.all() else array[:0].reshape(shape)
        return result

    def _arrays_for(
        self,
        var: ir.Var,
        known: Mapping[str, Array] | None,
        scalars: Mapping[str, int],
        may_flush: bool,
    ) -> list[Array]:
        """Returns an array for each of the buffers of a variable's storage."""
        name, kept = str(var.name), self._storage[var]
        dims = var.shape if tirx.is_buffer_var(var) else ()
        shape = tuple(evaluate_size(size, scalars) or 0 for size in dims)
        if min(shape, default=0) < 0 or math.prod(shape) > MAX_ELEMENTS:
            raise BadDataError(f"at the sizes used to check it, {name} has the shape {shape}.")
        given, dtype = known.get(name) if known and all(shape) else None, ir.dtype_of(kept.values)
        if given is None:
            # An index that is out of range becomes 0, so even an empty buffer needs an element.
            values = np.zeros(shape if all(shape) else 1, dtype)
        else:
            values = np.array(given, dtype, order="C", copy=kept.errors is not None or None)
        arrays = [np.array(shape, np.int64), values]
        if kept.errors is None:
            return arrays
        if given is not None and may_flush and name in self._inexact_inputs:
            errors = _subnormal_errors(np.asarray(given, register_type(ir.dtype_of(var))))
        else:
            errors = np.full(values.shape, np.nan if given is None else 0.0)
        return [*arrays, errors, np.zeros(1)]
