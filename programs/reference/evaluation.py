"""Running a program as it is written, with floats in float64 and a bound on each value's error."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import tirx

from .. import ir
from ..analysis.reductions import as_update, reads_own_cell
from ..dtypes import numpy_type, roundoff
from ..errors import ProgramError
from ..ir import Buffer, Expr, Func, Loop, Stmt
from ..lowering import llvm
from .error_bounds import (
    BAD_INDEX,
    UNKNOWN,
    ZERO,
    Bounded,
    Evaluator,
    Storage,
    doubt,
    size_of,
    storage_type,
    total,
    wide,
)

_MOST_STEPS_PER_REDUCTION = 60_000_000
_DEVIATIONS = 4
"""Roundings in a sum mostly cancel: n of them are taken to add up to this many times sqrt(n)."""
_HASH_RANGE = 1 << 16


class BadDataError(ProgramError):
    """The inputs make the program index outside a buffer, or divide an integer by zero."""


@dataclass(frozen=True)
class Evaluated:
    values: dict[str, NDArray[Any]]
    errors: dict[str, NDArray[np.float64]]
    is_sampled: bool
    longest_sum: int


def _trips(loops: Sequence[Loop]) -> int:
    return math.prod(ir.constant_int(loop.extent) or 1 for loop in loops)


def _on_sampled_line(indices: Sequence[Expr], shape: Sequence[Expr], share: float) -> Expr:
    """Whether all of a cell's indices but one are sampled. The first and last always are.

    So every edge is computed, and so are whole rows and columns, which later blocks may reduce.
    """
    rank = sum(int(size) > 1 for size in shape)
    chance = (share / rank) ** (1 / (rank - 1)) if rank > 1 else 1.0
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
        self._doubts: list[Expr | None] = []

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
                self._bind_axes(stmt)
                if stmt.block.init is not None:
                    self._visit(ir.guarded(ir.init_conditions(stmt.block), stmt.block.init))
                self._visit(stmt.block.body)
            evaluator.emit(
                ir.guarded([evaluator.evaluate(stmt.predicate).value], ir.sequence(emitted))
            )
        elif isinstance(stmt, tirx.IfThenElse):
            self._branch(stmt)
        elif isinstance(stmt, tirx.While):
            going = ir.new_buffer("going", [1], "int32", "local")

            def test() -> None:
                holds = ir.cast(evaluator.evaluate(stmt.condition).value, "int32")
                evaluator.emit(tirx.BufferStore(going, holds, [0]))

            evaluator.emit(llvm.allocation(going))
            test()
            evaluator.emit(
                tirx.While(going[0] != 0, ir.sequence([self.body(stmt.body), evaluator.body(test)]))
            )
        else:
            for child in ir.children(stmt):
                self._visit(child)

    def _bind_axes(self, realize: Stmt) -> None:
        for var, value in ir.bindings(realize).items():
            self._evaluator.variables[var] = self._evaluator.evaluate(value)

    def _nest(self, loops: Sequence[Loop], inside: Any) -> None:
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
        self._doubts.append(doubt(test.error))
        branches = [self.body(child) for child in ir.children(stmt)]
        self._doubts.pop()
        evaluator.emit(tirx.IfThenElse(test.value, branches[0], (*branches, None)[1]))
        if test.error is not None:
            # The other branch might have been taken, so what it writes is in doubt too.
            stores = [s for child in ir.children(stmt) for s in ir.statements_of(child)]
            with evaluator.scope() as emitted:
                for store in stores:
                    if isinstance(store, tirx.BufferStore):
                        self._forget(store)
            if emitted:
                evaluator.emit(ir.guarded([test.error != ZERO], ir.sequence(emitted)))

    def _forget(self, store: Stmt) -> None:
        at = self._evaluator.cell(store.buffer, store.indices, reports=False).value
        errors = self._evaluator.storage[store.buffer].errors
        self._evaluator.emit(tirx.BufferStore(errors, UNKNOWN, [at]))

    def _sample(self, first: Loop) -> bool:
        """Compute only some cells of a large reduction, if the loop starts one."""
        loops = [first]
        while isinstance(loops[-1].body, tirx.For):
            loops.append(loops[-1].body)
        realize, work = loops[-1].body, _trips([*self._loops, *loops])
        if work <= _MOST_STEPS_PER_REDUCTION or not isinstance(realize, ir.BlockRealize):
            return False
        store = realize.block.body
        if not isinstance(store, tirx.BufferStore) or as_update(store) is None:
            return False
        placed = ir.substitute(store, ir.bindings(realize))
        outer = [loop for loop in loops if ir.uses(placed.indices, {loop.loop_var})]
        inner = [loop for loop in loops if not ir.uses(placed.indices, {loop.loop_var})]
        is_plain = len(ir.accesses(store, store.buffer)) == 2 and not ir.collect(
            placed.indices, ir.Load
        )
        if not (inner and is_plain and all(ir.constant_int(loop.extent) for loop in loops)):
            return False
        self.is_sampled = True
        evaluator, share = self._evaluator, _MOST_STEPS_PER_REDUCTION / work

        def one_cell() -> None:
            indices = [evaluator.evaluate(index).value for index in placed.indices]
            computed = evaluator.body(lambda: self._nest(inner, lambda: self._visit(realize)))
            skipped = evaluator.body(lambda: self._forget(placed))
            chosen = _on_sampled_line(indices, store.buffer.shape, share)
            evaluator.emit(tirx.IfThenElse(chosen, computed, skipped))

        self._nest(outer, one_cell)
        return True

    def _store(self, store: Stmt) -> None:
        evaluator, dtype = self._evaluator, ir.dtype_of(store.buffer)
        storage, at = evaluator.storage[store.buffer], evaluator.cell(store.buffer, store.indices)
        update = as_update(store)
        if update is not None and update.operator is tirx.Add and ir.is_float(dtype):
            result = self._accumulate(store, update.term, dtype)
        else:
            result = evaluator.evaluate(store.value)
        error = total(ZERO, result.error, at.error, *self._doubts)
        evaluator.emit(tirx.BufferStore(storage.values, result.value, [at.value]))
        evaluator.emit(tirx.BufferStore(storage.errors, error, [at.value]))

    def _accumulate(self, store: Stmt, term: Expr, dtype: str) -> Bounded:
        """One step of a float sum, with a bound that holds for any order of its terms."""
        evaluator = self._evaluator
        own = next(e for e in ir.collect(store.value, ir.Load) if reads_own_cell(e, store))
        length = max(1, _trips(self._loops) // math.prod(map(int, store.buffer.shape)))
        self.longest_sum = max(self.longest_sum, length)
        weight, unit = wide(min(1, _DEVIATIONS / math.sqrt(length))), wide(roundoff(dtype))
        before, added = evaluator.evaluate(own), evaluator.evaluate(term)
        value = evaluator.name(evaluator.narrow(before.value + added.value, dtype))
        rounding = unit * (weight * size_of(value) + wide(2) * size_of(added.value))
        rounding = tirx.Select(rounding < UNKNOWN, rounding, ZERO)
        inherited = None if added.error is None else weight * added.error
        return Bounded(value, tirx.Add(before.error, total(rounding, inherited)))


def evaluate(
    func: Func, inputs: Mapping[str, Any], *, may_sample: bool = True, rounds: bool = False
) -> Evaluated:
    """Run a function of fixed sizes. ``rounds`` keeps to the precision of the program's types."""
    written = {store.buffer for store in ir.collect(func.body, tirx.BufferStore)}
    fault = llvm.flat_argument("fault", 1, "int32")
    arrays: dict[Buffer, NDArray[Any]] = {fault: np.zeros(1, np.int32)}
    storage: dict[Buffer, Storage] = {}
    for buffer in (*filter(tirx.is_buffer_var, func.params), *ir.temporaries(func)):
        dtype, shape = ir.dtype_of(buffer), tuple(map(int, buffer.shape))
        held = "float32" if dtype in ("float16", "bfloat16") else dtype
        held = storage_type(dtype) if buffer in written else held
        values, errors = llvm.flat_argument(buffer.name, math.prod(shape), held), None
        given = inputs.get(str(buffer.name))
        arrays[values] = (
            np.zeros(shape, held)
            if given is None
            else np.array(given, held, order="C", copy=buffer in written or None)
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
    return Evaluated(
        values={name: arrays[kept.values] for name, kept in results.items()},
        errors={name: arrays[kept.errors] for name, kept in results.items()},
        is_sampled=translator.is_sampled,
        longest_sum=translator.longest_sum,
    )
