"""Running an unscheduled program with its floats in float64, and a bound on each value's error.

The program is translated to one that computes both, which is compiled with LLVM and run.
"""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import tirx

from .. import ir
from ..analysis.reductions import as_update, reads_own_element
from ..dtypes import Array, numpy_type, roundoff
from ..encodings import buffers_of
from ..errors import ProgramError
from ..ir import Buffer, Expr, Func, Loop, Stmt, Store
from ..lowering import llvm
from .error_bounds import (
    BAD_INDEX,
    UNKNOWN,
    ZERO,
    Bounded,
    Evaluator,
    Storage,
    error_sum,
    f64,
    magnitude,
    storage_type,
    unknown_unless_exact,
)

_MAX_TERMS = 60_000_000
"""Of a reduction with more terms in all than this, only a sample of the results is computed."""
_DEVIATIONS = 4
"""Roundings in a sum mostly cancel: n of them are taken to add up to this many times sqrt(n)."""
_HASH_RANGE = 1 << 16


class BadDataError(ProgramError):
    """The inputs make the program index outside a buffer, or divide an integer by zero."""


@dataclass(frozen=True)
class Evaluation:
    """The values of the written arguments and the bounds on their errors, by argument name."""

    values: dict[str, Array]
    errors: dict[str, NDArray[np.float64]]
    is_sampled: bool
    """Whether some elements were skipped. Their bounds are infinite."""
    longest_sum: int
    """The most terms in any float sum."""


def _on_sampled_line(indices: Sequence[Expr], shape: Sequence[Expr], fraction: float) -> Expr:
    """Returns the condition under which an element is computed, true for about ``fraction``.

    A hash picks some indices of each dimension, always with the first and the last. An element is
    computed if at most one of its indices is not picked. So every edge is computed, and so are
    whole rows and columns, which later blocks may reduce.
    """
    dims = sum(int(size) > 1 for size in shape)
    chance = (fraction / dims) ** (1 / (dims - 1)) if dims > 1 else 1.0
    misses = tirx.const(0, "int32")
    for index, size in zip(indices, shape, strict=True):
        at = ir.cast(index, "int64")
        drawn = (at * 2654435761) // _HASH_RANGE % _HASH_RANGE < int(chance * _HASH_RANGE)
        misses += ir.cast(tirx.Not(tirx.any(drawn, at == 0, at == int(size) - 1)), "int32")
    return misses <= 1


class _Translator:
    """Rewrites a function's statements to ones that compute values and bounds."""

    def __init__(self, evaluator: Evaluator, may_sample: bool) -> None:
        self.is_sampled = False
        self.longest_sum = 1
        self._evaluator = evaluator
        self._may_sample = may_sample
        self._loops: list[Loop] = []
        self._condition_errors: list[Expr | None] = []

    def body(self, stmt: Stmt) -> Stmt:
        return self._evaluator.body(lambda: self._visit(stmt))

    def _visit(self, stmt: Stmt) -> None:
        evaluator = self._evaluator
        if isinstance(stmt, tirx.BufferStore):
            self._store(stmt)
        elif isinstance(stmt, tirx.For):
            if not (self._may_sample and self._sample(stmt)):
                self._nest([stmt], lambda: self._visit(stmt.body))
        elif isinstance(stmt, ir.BlockRealize):
            with evaluator.scope() as emitted:
                for var, value in ir.bindings(stmt).items():
                    evaluator.variables[var] = evaluator.evaluate(value)
                if stmt.block.init is not None:
                    self._visit(ir.guarded(ir.init_conditions(stmt.block), stmt.block.init))
                self._visit(stmt.block.body)
            predicate = evaluator.evaluate(stmt.predicate).value
            evaluator.emit(ir.guarded([predicate], ir.sequence(emitted)))
        elif isinstance(stmt, tirx.IfThenElse):
            self._branch(stmt)
        elif isinstance(stmt, tirx.While):
            keep_going = ir.new_buffer("going", [1], "int32", "local")

            def test() -> None:
                holds = ir.cast(evaluator.evaluate(stmt.condition).value, "int32")
                evaluator.emit(tirx.BufferStore(keep_going, holds, [0]))

            evaluator.emit(llvm.allocation(keep_going))
            test()
            body = ir.sequence([self.body(stmt.body), evaluator.body(test)])
            evaluator.emit(tirx.While(keep_going[0] != 0, body))
        else:
            for child in ir.children(stmt):
                self._visit(child)

    def _nest(self, loops: Sequence[Loop], inside: Callable[[], None]) -> None:
        """Emits serial copies of the loops around what ``inside`` emits."""
        if not loops:
            inside()
            return
        extent = self._evaluator.evaluate(loops[0].extent).value
        self._loops.append(loops[0])
        body = self._evaluator.body(lambda: self._nest(loops[1:], inside))
        self._loops.pop()
        self._evaluator.emit(ir.loop(loops[0].loop_var, extent, body))

    def _branch(self, stmt: Stmt) -> None:
        evaluator = self._evaluator
        test = evaluator.evaluate(stmt.condition)
        self._condition_errors.append(unknown_unless_exact(test.error))
        branches = [self.body(child) for child in ir.children(stmt)]
        self._condition_errors.pop()
        evaluator.emit(tirx.IfThenElse(test.value, branches[0], (*branches, None)[1]))
        if test.error is not None:
            # A kernel might take the other branch, so what either branch writes is unknown.
            stores = [s for child in ir.children(stmt) for s in ir.statements_of(child)]
            with evaluator.scope() as emitted:
                for store in stores:
                    if isinstance(store, tirx.BufferStore):
                        self._mark_unknown(store)
            if emitted:
                evaluator.emit(ir.guarded([test.error != ZERO], ir.sequence(emitted)))

    def _mark_unknown(self, store: Store) -> None:
        """Emits code that sets the bound of the element that a store writes to infinity."""
        at = self._evaluator.flat_index(store.buffer, store.indices, reports=False).value
        errors = self._evaluator.storage[store.buffer].errors
        self._evaluator.emit(tirx.BufferStore(errors, UNKNOWN, [at]))

    def _sample(self, first: Loop) -> bool:
        """If a loop starts a large reduction, emits code for a sample of it and returns True."""
        loops = [first]
        while isinstance(loops[-1].body, tirx.For):
            loops.append(loops[-1].body)
        realize, work = loops[-1].body, ir.trip_count([*self._loops, *loops])
        if work <= _MAX_TERMS or not isinstance(realize, ir.BlockRealize):
            return False
        store = realize.block.body
        if not isinstance(store, tirx.BufferStore) or as_update(store) is None:
            return False
        bound = ir.substitute(store, ir.bindings(realize))
        spatial = [loop for loop in loops if ir.uses(bound.indices, {loop.loop_var})]
        reducing = [loop for loop in loops if not ir.uses(bound.indices, {loop.loop_var})]
        is_scatter = bool(ir.collect(bound.indices, ir.Load))
        is_plain = len(ir.accesses(store, store.buffer)) == 2 and not is_scatter
        if not (reducing and is_plain and all(ir.constant_int(loop.extent) for loop in loops)):
            return False
        self.is_sampled = True
        evaluator, fraction = self._evaluator, _MAX_TERMS / work

        def one_element() -> None:
            indices = [evaluator.evaluate(index).value for index in bound.indices]
            computed = evaluator.body(lambda: self._nest(reducing, lambda: self._visit(realize)))
            skipped = evaluator.body(lambda: self._mark_unknown(bound))
            chosen = _on_sampled_line(indices, store.buffer.shape, fraction)
            evaluator.emit(tirx.IfThenElse(chosen, computed, skipped))

        self._nest(spatial, one_element)
        return True

    def _store(self, store: Store) -> None:
        evaluator, dtype = self._evaluator, ir.dtype_of(store.buffer)
        storage = evaluator.storage[store.buffer]
        at = evaluator.flat_index(store.buffer, store.indices)
        update = as_update(store)
        if update is not None and update.operator is tirx.Add and ir.is_float(dtype):
            result = self._accumulate(store, update.term, dtype)
        else:
            result = evaluator.evaluate(store.value)
        error = error_sum(ZERO, result.error, at.error, *self._condition_errors)
        evaluator.emit(tirx.BufferStore(storage.values, result.value, [at.value]))
        evaluator.emit(tirx.BufferStore(storage.errors, error, [at.value]))

    def _accumulate(self, store: Store, term: Expr, dtype: str) -> Bounded:
        """Adds one term to a float sum, with a bound that holds for any order of the terms."""
        evaluator = self._evaluator
        own = next(e for e in ir.collect(store.value, ir.Load) if reads_own_element(e, store))
        length = max(1, ir.trip_count(self._loops) // math.prod(map(int, store.buffer.shape)))
        self.longest_sum = max(self.longest_sum, length)
        weight, unit = f64(min(1, _DEVIATIONS / math.sqrt(length))), f64(roundoff(dtype))
        before, added = evaluator.evaluate(own), evaluator.evaluate(term)
        value = evaluator.bind(evaluator.round_to(before.value + added.value, dtype))
        rounding = unit * (weight * magnitude(value) + f64(2) * magnitude(added.value))
        rounding = tirx.Select(rounding < UNKNOWN, rounding, ZERO)
        inherited = None if added.error is None else weight * added.error
        return Bounded(value, tirx.Add(before.error, error_sum(rounding, inherited)))


def evaluate(
    func: Func,
    inputs: Mapping[str, Array],
    *,
    may_sample: bool = True,
    rounds: bool = False,
) -> Evaluation:
    """Run a function of fixed sizes on the inputs.

    With ``rounds``, the values are those that the program's own precision produces.
    """
    written = {store.buffer for store in ir.collect(func.body, tirx.BufferStore)}
    fault = llvm.flat_argument("fault", 1, "int32")
    arrays: dict[Buffer, Array] = {fault: np.zeros(1, np.int32)}
    storage: dict[Buffer, Storage] = {}
    for buffer in buffers_of(func):
        dtype, shape = ir.dtype_of(buffer), tuple(map(int, buffer.shape))
        stored_type = "float32" if dtype in ("float16", "bfloat16") else dtype
        stored_type = storage_type(dtype) if buffer in written else stored_type
        values, errors = llvm.flat_argument(buffer.name, math.prod(shape), stored_type), None
        given = inputs.get(str(buffer.name))
        arrays[values] = (
            np.zeros(shape, stored_type)
            if given is None
            else np.array(given, stored_type, order="C", copy=buffer in written or None)
        )
        if buffer in written:
            errors = llvm.flat_argument(f"{buffer.name}_error", math.prod(shape), "float64")
            arrays[errors] = np.zeros(shape)
        storage[buffer] = Storage(values, errors)
    evaluator = Evaluator(storage, fault, rounds)
    for scalar in (param for param in func.params if not tirx.is_buffer_var(param)):
        dtype = ir.dtype_of(scalar)
        number = numpy_type(dtype).type(inputs[str(scalar.name)]).item()
        evaluator.variables[scalar] = Bounded(tirx.const(number, storage_type(dtype)))
    translator = _Translator(evaluator, may_sample)
    options = {"mcpu": tvm.target.codegen.llvm_get_system_cpu(), "opt-level": 1}
    module = llvm.build(list(arrays), translator.body(func.body), options)
    module["main"](*(array.ctypes.data_as(ctypes.c_void_p) for array in arrays.values()))
    if code := arrays[fault][0]:
        problem = "indexes outside a buffer" if code == BAD_INDEX else "divides an integer by zero"
        raise BadDataError(f"on the inputs used to check it, the program {problem}.")
    results = {str(p.name): storage[p] for p in func.params if p in written}
    return Evaluation(
        values={name: arrays[kept.values] for name, kept in results.items()},
        errors={name: arrays[kept.errors] for name, kept in results.items()},
        is_sampled=translator.is_sampled,
        longest_sum=translator.longest_sum,
    )
