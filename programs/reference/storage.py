"""The memory of the reference's code: each buffer's values and errors, and a few settings.

Every index is either checked or known to be within bounds, so no data can make the code crash.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from itertools import count

from tvm import tirx

from .. import ir
from ..ir import Buffer, Expr, Var
from ..lowering import llvm
from .emitter import Emitter
from .error_bounds import UNKNOWN, ZERO, Bounded, error_sum
from .operators import F64, f64, is_nonzero, register_type, widened
from .templates import Template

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
    TERMS = 9
    """The most terms of any reduction in the nest that could be sampled."""


@dataclass(frozen=True)
class Variant:
    """All that decides the code of a nest. The sets hold positions of the template's operands."""

    template: Template
    inexact: frozenset[int]
    """The buffers that have errors: those that the program writes, and inputs with subnormals."""
    summed: frozenset[int]
    """The buffers that some nest sums into, which are held as float64."""
    holding_sums: frozenset[int]
    """The buffers that hold the result of a sum, perhaps with something added to it."""
    perturbs: bool
    """Whether sums and math functions make errors as a kernel's do, instead of bounding them."""


@dataclass(frozen=True)
class Storage:
    """The flat buffers that stand for one of the program's buffers."""

    values: Buffer
    errors: Buffer | None = None
    """None if all values are exact."""
    shared_error: Expr | None = None
    """One more error for all elements, which becomes unknown if any of them may have been hit."""


def _int64(number: int) -> Expr:
    return tirx.const(number, "int64")


class Memory:
    """Declares the ``parameters`` of a nest's code, and emits accesses to them. In order:

    - The slots.
    - The state that nests hand on, in float64: each variable's shared error, by its position in the
      program and starting from 1. The first element is ``most_roundings``.
    - The template's integers, and then each operand's position in the program and its shape.
    - The template's floats, as float64.
    - Each operand's values, and then its errors if it has any.
    """

    def __init__(self, code: Emitter, variant: Variant) -> None:
        self._code, template = code, variant.template
        self._within_bounds = template.within_bounds
        self.parameters: list[Buffer] = []
        self.slots, state, integers, floats = map(self._parameter, ("int64", F64, "int64", F64))
        self.summed = {template.operands[n] for n in variant.summed}
        self.holding_sums = {template.operands[n] for n in variant.holding_sums}
        self.most_roundings = code.variable(state[0])
        self._handed_on = [(state[0], self.most_roundings)]
        self.scalars = {
            var: Bounded(code.bind(ir.cast(table[n], register_type(ir.dtype_of(var)))))
            for table, constants in ((integers, template.integers), (floats, template.floats))
            for n, var in constants.items()
        }
        self.storage: dict[Buffer, Storage] = {}
        self.shapes: dict[Buffer, list[Expr]] = {}
        table = (integers[n] for n in count(len(template.integers)))
        for n, var in enumerate(template.operands):
            position = next(table)
            dtype = F64 if n in variant.summed else register_type(ir.dtype_of(var))
            storage = Storage(self._parameter(dtype))
            if n in variant.inexact:
                shared = state[position + 1]
                storage = Storage(storage.values, self._parameter(F64), code.variable(shared))
                self._handed_on += [(shared, storage.shared_error)] * (n in template.written)
            self.storage[var] = storage
            if tirx.is_buffer_var(var):
                self.shapes[var] = [
                    _int64(1) if ir.constant_int(size) == 1 else code.bind(given)
                    for size, given in zip(var.shape, table, strict=False)
                ]
            else:
                self.scalars[var] = self.read(var, _int64(0))

    def _parameter(self, dtype: str) -> Buffer:
        self.parameters.append(llvm.flat_argument(f"a{len(self.parameters)}", _ANY_LENGTH, dtype))
        return self.parameters[-1]

    def hand_on(self) -> None:
        """Emits code that saves the state for later nests."""
        for element, variable in self._handed_on:
            self._code.assign(element, variable)

    def slot(self, slot: Slot) -> Expr:
        return self.slots[int(slot)]

    def report(self, slot: Slot, condition: Expr = ir.TRUE) -> None:
        self._code.when(condition, lambda: self._code.assign(self.slot(slot), _int64(1)))

    def flat_index(
        self, access: ir.LoadOrStore, indices: Sequence[Bounded], reports: bool
    ) -> Bounded:
        """Returns the row-major index for some int64 indices, or 0 if one is out of bounds."""
        code, flat, error, checks = self._code, _int64(0), None, []
        shape, are_within = self.shapes[ir.buffer_of(access)], self._within_bounds[access]
        for at, size, is_within in zip(indices, shape, are_within, strict=True):
            if not is_within:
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

        if checks:
            code.when(tirx.Not(reduce(tirx.And, checks)), outside)
        return Bounded(result, error)

    def read(self, buffer: Buffer | Var, at: Expr) -> Bounded:
        storage, bind = self.storage[buffer], self._code.bind
        if storage.errors is None or storage.shared_error is None:
            return Bounded(bind(storage.values[at]))
        error = bind(storage.errors[at] + storage.shared_error)
        is_float = ir.is_float(ir.dtype_of(buffer))
        return Bounded(bind(storage.values[at]), error, is_float, buffer in self.holding_sums)

    def errors_of(self, buffer: Buffer) -> tuple[Buffer, Expr]:
        """Returns a written buffer's errors, and the error that all of its elements share."""
        storage = self.storage[buffer]
        assert storage.errors is not None and storage.shared_error is not None
        return storage.errors, storage.shared_error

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
