"""The memory of the reference's code: each buffer's values and errors, and a few settings.

Every index is checked, so no data can make the code crash.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce

from tvm import tirx

from .. import ir
from ..analysis.statements import size_variables
from ..encodings import buffers_of
from ..ir import Buffer, Expr, Func, Var
from ..lowering import llvm
from .emitter import Emitter
from .error_bounds import UNKNOWN, ZERO, Bounded, error_sum
from .operators import F64, f64, is_nonzero, register_type, widened

_MAX_ELEMENTS_MARKED = 1024
_ANY_LENGTH = 2**31 - 1


class Slot(IntEnum):
    """The elements of the int64 array through which the code is set up and reports back."""

    ZERO = 0
    IS_WORST_CASE = 1
    MAX_TERMS = 2
    """Of a reduction with more terms in all than this, only a sample of the results is computed."""
    MAX_WORK = 3
    """How long a loop whose length depends on data may run, in stores."""
    HAS_BAD_INDEX = 4
    IS_ENDLESS = 5
    IS_SAMPLED = 6
    IS_IN_DOUBT = 7
    """Whether an error could have changed an index, or the length of a loop."""
    MAY_FLUSH = 8
    """Whether a kernel may flush subnormals to zero."""


@dataclass(frozen=True)
class Storage:
    """The flat buffers that stand for one of the program's buffers, scalars or sizes."""

    shape: Buffer
    values: Buffer
    errors: Buffer | None
    """None if all values are exact."""
    shared_error: Buffer | None
    """One more error for all elements, which becomes unknown if any of them may have been hit."""

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for buffer in vars(self).values() if buffer is not None]


def _int64(number: int) -> Expr:
    return tirx.const(number, "int64")


class Memory:
    """Declares the code's arguments, ``slots`` and the ``storage``, and emits accesses to them.

    ``inexact_inputs`` names the inputs that have subnormals. The ``summed`` buffers are float64.
    """

    def __init__(
        self, code: Emitter, func: Func, inexact_inputs: Collection[str], summed: set[Buffer]
    ) -> None:
        self._code, self.summed = code, summed
        self.holding_sums = set(summed)
        """The buffers that hold the result of a sum, perhaps with something added to it."""
        self.slots = llvm.flat_argument("slots", len(Slot), "int64")
        self.written = {store.buffer for store in ir.collect(func.body, tirx.BufferStore)}
        scalars = [param for param in func.params if not tirx.is_buffer_var(param)]
        self.scalars = list(dict.fromkeys([*scalars, *size_variables(func)]))
        self.storage = {
            var: self._storage_for(var, str(var.name) in inexact_inputs)
            for var in (*buffers_of(func), *self.scalars)
        }
        self.shapes = {
            buffer: [
                code.bind(self.storage[buffer].shape[dim]) if size is None else _int64(size)
                for dim, size in enumerate(map(ir.constant_int, buffer.shape))
            ]
            for buffer in buffers_of(func)
        }

    def _storage_for(self, var: Buffer | Var, is_inexact: bool) -> Storage:
        dtype = F64 if var in self.summed else register_type(ir.dtype_of(var))
        shape = llvm.flat_argument(f"{var.name}_shape", _ANY_LENGTH, "int64")
        values = llvm.flat_argument(var.name, _ANY_LENGTH, dtype)
        if var not in self.written and not is_inexact:
            return Storage(shape, values, None, None)
        errors = llvm.flat_argument(f"{var.name}_error", _ANY_LENGTH, F64)
        return Storage(shape, values, errors, llvm.flat_argument(f"{var.name}_shared", 1, F64))

    def slot(self, slot: Slot) -> Expr:
        return self.slots[int(slot)]

    def report(self, slot: Slot, condition: Expr = ir.TRUE) -> None:
        self._code.when(condition, lambda: self._code.assign(self.slot(slot), _int64(1)))

    def flat_index(self, buffer: Buffer, indices: Sequence[Bounded], reports: bool) -> Bounded:
        """Returns the row-major index for some int64 indices, or 0 if one is out of bounds."""
        code, flat, error, checks = self._code, _int64(0), None, [ir.TRUE]
        for at, size in zip(indices, self.shapes[buffer], strict=True):
            checks.append(tirx.LT(tirx.Cast("uint64", at.value), tirx.Cast("uint64", size)))
            flat = tirx.Add(tirx.Mul(flat, size), at.value)
            error = error_sum(None if error is None else error * widened(size), at.error)
        result = code.variable(flat)
        if error is not None:
            error = code.bind(error)
            self.report(Slot.IS_IN_DOUBT, is_nonzero(error))

        def outside() -> None:
            code.assign(result, _int64(0))
            if reports:
                self.report(Slot.HAS_BAD_INDEX, ir.TRUE if error is None else tirx.EQ(error, ZERO))

        code.when(tirx.Not(reduce(tirx.And, checks)), outside)
        return Bounded(result, error)

    def read(self, buffer: Buffer | Var, at: Expr) -> Bounded:
        storage, bind = self.storage[buffer], self._code.bind
        if storage.errors is None or storage.shared_error is None:
            return Bounded(bind(storage.values[at]))
        error = bind(storage.errors[at] + storage.shared_error[0])
        is_float = ir.is_float(ir.dtype_of(buffer))
        return Bounded(bind(storage.values[at]), error, is_float, buffer in self.holding_sums)

    def errors_of(self, buffer: Buffer) -> tuple[Buffer, Expr]:
        """Returns a written buffer's errors, and the error that all of its elements share."""
        storage = self.storage[buffer]
        assert storage.errors is not None and storage.shared_error is not None
        return storage.errors, storage.shared_error[0]

    def mark_unknown(self, buffer: Buffer, at: Bounded) -> None:
        """Emits code that makes unknown every element that a flat index could stand for."""
        code, (errors, shared_error) = self._code, self.errors_of(buffer)
        if at.error is None:
            code.assign(errors[at.value], UNKNOWN)
            return

        def mark_neighbours() -> None:
            reach, step = code.bind(ir.cast(at.bound, "int64")), tirx.Var("step", "int64")
            last = reduce(tirx.Mul, self.shapes[buffer], _int64(1)) - 1
            near = tirx.Max(tirx.Min(at.value - reach + step, last), _int64(0))
            code.emit(ir.loop(step, 2 * reach + 1, tirx.BufferStore(errors, UNKNOWN, [near])))

        is_near = at.error <= f64(_MAX_ELEMENTS_MARKED)
        code.when(is_near, mark_neighbours, lambda: code.assign(shared_error, UNKNOWN))
