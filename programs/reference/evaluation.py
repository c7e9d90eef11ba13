"""Running an unscheduled program on data, to get its results and a bound on each one's error."""

import ctypes
import math
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import ir
from ..dtypes import Array, float_limits, numpy_type
from ..errors import ProgramError
from ..limits import MAX_ELEMENTS
from .compiled_nests import compile_nests
from .nests import Nests, Variable
from .operators import register_type
from .storage import Slot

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
    times: list[tuple[float, int]]
    """For each nest, its seconds, and its number of terms if it could be sampled, or else 0."""


def checked_shape(variable: Variable, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """Returns a variable's shape for values of the sizes and scalars. Raises if it is not valid."""
    shape = variable.shape_given(sizes)
    if min(shape, default=0) < 0 or math.prod(shape) > MAX_ELEMENTS:
        raise BadDataError(f"at the sizes used to check it, {variable.name} has the shape {shape}.")
    return shape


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


class _Buffer(NamedTuple):
    """A variable's arrays while it is live, and their addresses."""

    values: Array
    errors: NDArray[np.float64] | None
    addresses: list[ctypes.c_void_p]


def _address(array: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


class Evaluator:
    """A program's reference code, for any data and sizes.

    ``inexact_inputs`` names the inputs that have subnormals. With ``perturbs``, sums and math
    functions make errors as a kernel's do, instead of bounding them.
    """

    def __init__(
        self, program: Nests, inexact_inputs: Collection[str], perturbs: bool = False
    ) -> None:
        self.program = program
        self.inexact_inputs = {
            n for n, variable in enumerate(program.variables) if variable.name in inexact_inputs
        }
        self.code = compile_nests(program, program.written | self.inexact_inputs, perturbs)

    def run(
        self,
        inputs: Mapping[str, Array],
        sizes: Mapping[str, int],
        effort: Effort,
        before_nest: Callable[[int, Callable[[int], Array]], None] | None = None,
    ) -> Evaluation:
        """``before_nest`` gets each nest's number, and a function for a variable's values.

        It may change the inputs that no nest has used yet.
        """
        run, variables = ReferenceRun(self, inputs, sizes, effort), self.program.variables
        results = {n for n in self.program.written if variables[n].kind == "argument"}
        times = []
        for number, nest in enumerate(self.program.nests):
            if before_nest:
                before_nest(number, run.values_of)
            started = time.perf_counter()
            terms = run.execute(number, effort.max_terms)
            run.release(v for v in nest.operands if v not in results and run.is_dead(v, number))
            times.append((time.perf_counter() - started, terms))
        return Evaluation(
            {variables[n].name: run.values_of(n) for n in sorted(results)},
            {variables[n].name: run.errors_of(n) for n in sorted(results)},
            bool(run.slots[Slot.IS_SAMPLED]) or self.program.has_sampled_rows,
            run.is_in_doubt,
            times,
        )

    def values_before(
        self,
        inputs: Mapping[str, Array],
        sizes: Mapping[str, int],
        effort: Effort,
        wanted: Mapping[int, Collection[int]],
        unsampled: Collection[int],
    ) -> dict[int, dict[str, Array]]:
        """Returns the values of the ``wanted`` variables before nests, by the nest's number.

        Only the nests that those depend on are run. Those that an ``unsampled`` variable depends
        on compute all of their results.
        """
        nests, variables = self.program.nests, self.program.variables
        needed = self._nests_behind(wanted)
        whole = self._nests_behind({n: [v for v in wanted[n] if v in unsampled] for n in wanted})
        last_wanted = {v: number for number in sorted(wanted) for v in wanted[number]}
        run, found = ReferenceRun(self, inputs, sizes, effort), {}
        for number in range(max(wanted, default=-1) + 1):
            if number in wanted:
                with np.errstate(over="ignore"):
                    found[number] = {
                        variables[v].name: run.values_of(v).astype(numpy_type(variables[v].dtype))
                        for v in wanted[number]
                    }
            if number in needed:
                run.execute(number, ALL_TERMS if number in whole else effort.max_terms)
            used = [*wanted.get(number, ()), *(nests[number].operands if number in needed else ())]
            run.release(
                v for v in used if run.is_dead(v, number) and last_wanted.get(v, 0) <= number
            )
        return found

    def _nests_behind(self, wanted: Mapping[int, Collection[int]]) -> set[int]:
        """Returns the nests on which the values of some variables before some nests depend."""
        needed, found = set[int](), set[int]()
        for number in reversed(range(max(wanted, default=0))):
            needed.update(wanted.get(number + 1, ()))
            nest = self.program.nests[number]
            if any(nest.operands[n] in needed for n in nest.template.written):
                found.add(number)
                needed.update(nest.operands)
        return found


class ReferenceRun:
    """The memory of one evaluation. A variable gets its arrays when it is first used."""

    def __init__(
        self,
        evaluator: Evaluator,
        inputs: Mapping[str, Array],
        sizes: Mapping[str, int],
        effort: Effort,
    ) -> None:
        self._evaluator, self._program, self.effort = evaluator, evaluator.program, effort
        self.variables = self._program.variables
        self._known = {**inputs, **{name: np.asarray(size) for name, size in sizes.items()}}
        scalars = {name: x.item() for name, x in self._known.items() if not x.shape}
        self._shapes = [checked_shape(variable, scalars) for variable in self._program.variables]
        self._live: dict[int, _Buffer] = {}
        self.slots = np.zeros(len(Slot), np.int64)
        self.slots[Slot.IS_WORST_CASE] = effort.is_worst_case
        self.slots[Slot.MAY_FLUSH] = effort.may_flush or _thread_flushes()
        self.slots[Slot.MAX_WORK] = effort.max_work
        self._state = np.zeros(1 + len(self._shapes))
        self._state[0] = 1
        self._shared = _address(self.slots), _address(self._state)

    def execute(self, number: int, max_terms: int) -> int:
        """Runs a nest. Returns how many terms it has in a reduction that could be sampled."""
        nest, code, slots = self._program.nests[number], self._evaluator.code[number], self.slots
        # A uint64 constant travels as the int64 with the same bits.
        table, operands = [x - (x >> 63 > 0) * 2**64 for x in nest.integers], []
        for variable in nest.operands:
            table += (variable, *self._shapes[variable])
            operands += self._buffer(variable).addresses
        constants = np.array(table, np.int64), np.array(nest.floats, np.float64)
        addresses = [*self._shared, *map(_address, constants), *operands]
        slots[Slot.MAX_TERMS], slots[Slot.TERMS] = max_terms, 0
        code.function(code.case, *addresses, *addresses[:1] * (code.pointers - len(addresses)))
        subject = "on the inputs used to check it, the program"
        if slots[Slot.HAS_BAD_INDEX]:
            raise BadDataError(f"{subject} indexes outside a buffer.")
        if slots[Slot.IS_ENDLESS]:
            steps = int(slots[Slot.MAX_WORK])
            raise EndlessLoopError(f"{subject} is still in one loop after {steps:,} steps.")
        return int(slots[Slot.TERMS])

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.slots[Slot.IS_IN_DOUBT])

    def is_dead(self, variable: int, number: int) -> bool:
        """Whether no nest after this one uses a variable."""
        return self._program.last_use.get(variable, 0) <= number

    def release(self, variables: Iterable[int]) -> None:
        for variable in variables:
            self._live.pop(variable, None)

    def values_of(self, variable: int) -> Array:
        return self._shaped(variable, self._buffer(variable).values)

    def errors_of(self, variable: int) -> NDArray[np.float64]:
        errors = self._buffer(variable).errors
        assert errors is not None
        if self._state[1 + variable]:
            errors[...] = np.inf
        if self._program.has_sampled_rows:
            errors[np.isnan(errors)] = np.inf
        return self._shaped(variable, errors)

    def overwrite(self, variable: int, values: Array) -> None:
        """Gives a variable other values, which count as exact."""
        self.values_of(variable)[...] = values
        self._state[1 + variable] = 0
        if variable in self._program.written:
            self.errors_of(variable)[...] = 0

    def _shaped(self, variable: int, array: Array) -> Array:
        shape = self._shapes[variable]
        return array if all(shape) else array[:0].reshape(shape)

    def _buffer(self, number: int) -> _Buffer:
        if number not in self._live:
            values, errors = self._allocate(number)
            arrays = [values] if errors is None else [values, errors]
            self._live[number] = _Buffer(values, errors, list(map(_address, arrays)))
        return self._live[number]

    def _allocate(self, number: int) -> tuple[Array, NDArray[np.float64] | None]:
        variable, shape = self._program.variables[number], self._shapes[number]
        is_written = number in self._program.written
        is_inexact = number in self._evaluator.inexact_inputs
        dtype = "float64" if number in self._program.summed else register_type(variable.dtype)
        is_given = variable.kind != "temporary" and variable.name in self._known and all(shape)
        if not is_given:
            # An index that is out of range becomes 0, so even an empty buffer needs an element.
            values = np.zeros(shape if all(shape) else 1, dtype)
            return values, np.full(values.shape, np.nan) if is_written or is_inexact else None
        given = self._known[variable.name]
        values = np.array(given, dtype, order="C", copy=is_written or None)
        if is_inexact and self.slots[Slot.MAY_FLUSH]:
            return values, _subnormal_errors(np.asarray(given, register_type(variable.dtype)))
        return values, np.zeros(values.shape) if is_written or is_inexact else None
