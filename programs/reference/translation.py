"""Translating an unscheduled program to code that computes each value and a bound on its error.

The code takes the symbolic sizes and its settings at run time, so that one compilation serves all
the data that a kernel is tried on. No data can make it crash or run for ever.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial, reduce

from tvm import tirx

from .. import ir
from ..analysis.reductions import as_update, summands
from ..analysis.statements import size_variables
from ..dtypes import float_limits, numpy_type
from ..encodings import buffers_of
from ..ir import Buffer, Expr, Func, Loop, Stmt, Store, Var
from ..lowering import llvm
from .emitter import Emitter
from .error_bounds import (
    ONE,
    UNKNOWN,
    ZERO,
    Bounded,
    BoundedOperators,
    error_sum,
    is_known,
    smallest_normal,
    unknown_if,
    unknown_unless_exact,
)
from .operators import (
    F64,
    Operators,
    f64,
    is_finite,
    is_nonzero,
    libm,
    magnitude,
    register_type,
    widened,
)
from .reductions import Reduction, ReductionBounds, find_reductions, product_term

_HASH_RANGE = 1 << 16
_MAX_WORK_PER_ITERATION = 1 << 15
"""An iteration counts for no more than this, so that even a heavy loop may repeat often."""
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


def _on_sampled_line(indices: Sequence[Expr], shape: Sequence[Expr], threshold: Expr) -> Expr:
    """Returns the condition under which an element of a sampled reduction is computed.

    A hash picks some indices of each dimension, always with the first and the last. An element is
    computed if at most one of its indices is not picked. So every edge is computed, and so are
    whole rows and columns, which later blocks may reduce.
    """
    misses = tirx.const(0, "int32")
    for index, size in zip(indices, shape, strict=True):
        at = ir.cast(index, "int64")
        drawn = widened(((at * 2654435761) >> 16) & (_HASH_RANGE - 1)) < threshold
        misses += ir.cast(tirx.Not(tirx.any(drawn, at == 0, at == size - 1)), "int32")
    return misses <= 1


def _int64(number: int) -> Expr:
    return tirx.const(number, "int64")


class Translation:
    """The reference's code for a function: ``body``, which takes ``slots`` and the ``storage``.

    ``inexact_inputs`` names the inputs that have subnormals. With ``perturbs``, sums and math
    functions make errors as a kernel's do, instead of bounding them.
    """

    def __init__(self, func: Func, inexact_inputs: Collection[str], perturbs: bool) -> None:
        self.slots = llvm.flat_argument("slots", len(Slot), "int64")
        self._code = code = Emitter()
        self._perturbs = perturbs
        self._reductions = find_reductions(func)
        self._summed = {
            s.buffer for s, r in self._reductions.items() if r.update.operator is tirx.Add
        }
        self._holding_sums = set(self._summed)
        self.written = {store.buffer for store in ir.collect(func.body, tirx.BufferStore)}
        scalars = [param for param in func.params if not tirx.is_buffer_var(param)]
        self._scalars = list(dict.fromkeys([*scalars, *size_variables(func)]))
        self.storage = {
            var: self._storage_for(var, str(var.name) in inexact_inputs)
            for var in (*buffers_of(func), *self._scalars)
        }
        self._from_data = set(scalars) - set(size_variables(func))
        """The scalars that are not sizes, and the axes and loop variables that data decides."""
        self._variables: dict[Var, Bounded] = {}
        self._extents: dict[Var, Expr] = {}
        """The length of each enclosing loop as a float64, by its variable."""
        self._open_loops = 0
        """How many of the enclosing loops have a length that depends on data."""
        self.body = code.body(partial(self._function, func))

    def _storage_for(self, var: Buffer | Var, is_inexact: bool) -> Storage:
        dtype = F64 if var in self._summed else register_type(ir.dtype_of(var))
        shape = llvm.flat_argument(f"{var.name}_shape", _ANY_LENGTH, "int64")
        values = llvm.flat_argument(var.name, _ANY_LENGTH, dtype)
        if var not in self.written and not is_inexact:
            return Storage(shape, values, None, None)
        errors = llvm.flat_argument(f"{var.name}_error", _ANY_LENGTH, F64)
        return Storage(shape, values, errors, llvm.flat_argument(f"{var.name}_shared", 1, F64))

    def _slot(self, slot: Slot) -> Expr:
        return self.slots[int(slot)]

    def _report(self, slot: Slot, condition: Expr = ir.TRUE) -> None:
        self._code.when(condition, lambda: self._code.assign(self._slot(slot), _int64(1)))

    def _function(self, func: Func) -> None:
        code = self._code
        self._exact = Operators(code, code.bind(self._slot(Slot.ZERO)))
        self._bounded = BoundedOperators(code, self._exact, self._perturbs)
        self._bounds = ReductionBounds(code, code.bind(is_nonzero(self._slot(Slot.IS_WORST_CASE))))
        self._work_left = code.variable(ZERO)
        for var in self._scalars:
            self._variables[var] = self._read(var, _int64(0))
        self._shapes = {
            buffer: [
                code.bind(self.storage[buffer].shape[dim]) if size is None else _int64(size)
                for dim, size in enumerate(map(ir.constant_int, buffer.shape))
            ]
            for buffer in buffers_of(func)
        }
        self._visit(func.body)

    # Expressions

    def _evaluate(self, expr: Expr) -> Bounded:
        dtype, bounded = ir.dtype_of(expr), self._bounded
        if isinstance(expr, tirx.Var | tirx.IntImm):
            return self._variables.get(expr) or Bounded(expr)
        if isinstance(expr, tirx.FloatImm):
            number = float(numpy_type(dtype).type(expr.value))
            is_subnormal = 0 < abs(number) < float_limits(register_type(dtype)).smallest_normal
            error = smallest_normal(dtype) if is_subnormal else None
            return Bounded(tirx.const(number, register_type(dtype)), error)
        if isinstance(expr, ir.Load):
            at = self._flat_index(expr.source, expr.indices)
            element = self._read(expr.source, at.value)
            if expr.source in self._summed:
                element = bounded.convert(element, dtype)
            return bounded.with_error(element, unknown_unless_exact(at.error))
        if branches := ir.select_operands(expr):
            return self._select(*branches)
        if isinstance(expr, tirx.And):
            return self._select(expr.a, expr.b, tirx.const(False, "bool"))
        if isinstance(expr, tirx.Or):
            return self._select(expr.a, ir.TRUE, expr.b)
        operands = [self._evaluate(operand) for operand in ir.operands(expr)]
        if isinstance(expr, tirx.Cast):
            is_sum = operands[0].is_sum and ir.dtype_of(expr.value) == dtype
            return replace(bounded.convert(operands[0], dtype), is_sum=is_sum)
        if isinstance(expr, ir.Call):
            return self._call(expr, operands)
        if isinstance(expr, tirx.Not | tirx.BitwiseNot):
            inverted = (tirx.Not if dtype == "bool" else tirx.BitwiseNot)(operands[0].value)
            return Bounded(self._code.bind(inverted), operands[0].error)
        result = bounded.binary(type(expr), *operands)
        if isinstance(expr, tirx.Add | tirx.Sub) and any(x.is_sum for x in operands):
            pairs = zip(operands, reversed(operands), strict=True)
            moved = [self._bounds.addend_error(x, dtype) for x, other in pairs if other.is_sum]
            error = self._code.bind(error_sum(*moved))
            is_exact = tirx.And(tirx.Not(is_finite(result.value)), is_known(error))
            error = tirx.Select(is_exact, ZERO, error)
            return replace(bounded.with_error(result, error), is_sum=True)
        return result

    def _call(self, call: Expr, operands: list[Bounded]) -> Bounded:
        name, dtype, bounded = str(ir.call_name(call)), ir.dtype_of(call), self._bounded
        if name == "likely":
            return operands[0]
        if name == "reinterpret":
            return bounded.reinterpret(operands[0], ir.dtype_of(call.args[0]), dtype)
        if name in ("isnan", "isinf", "isfinite"):
            return bounded.classify(name, operands[0])
        if ir.is_float(dtype):
            return bounded.function(name, operands)
        values = [x.value for x in operands]
        error = unknown_unless_exact(error_sum(*(x.error for x in operands)))
        if name in ("popcount", "clz"):
            value = self._exact.count_bits(name, values[0], dtype)
        else:
            value = ir.Call(call.op, values, ret_ty=call.ty)
        if name == "q_multiply_shift":
            # TVM defines this only where its shifts are in range and nothing overflows.
            x, _, places, shift = map(widened, values)
            fits = magnitude(x) * libm("exp2", tirx.Max(shift, ZERO)) < f64(2**30)
            is_defined = tirx.all(fits, places >= 1, places <= 31, magnitude(shift) <= 30)
            error = error_sum(error, unknown_if(tirx.Not(is_defined)))
        return bounded.with_error(Bounded(self._code.bind(value)), error)

    def _select(self, condition: Expr, yes: Expr, no: Expr) -> Bounded:
        """Evaluates only the chosen side, because the other may index out of bounds."""
        code, test, sides = self._code, self._evaluate(condition), list[Bounded]()
        value = code.variable(tirx.const(0, register_type(ir.dtype_of(yes))))
        error = code.variable(ZERO)

        def choose(side: Expr) -> None:
            sides.append(self._evaluate(side))
            code.assign(value, sides[-1].value)
            code.assign(error, sides[-1].bound)

        code.when(test.value, partial(choose, yes), partial(choose, no))
        self._doubt_indices(test, [yes, no])
        is_exact = all(side.error is None for side in sides)
        result = Bounded(
            value, None if is_exact else error, any(x.may_be_either_zero for x in sides)
        )
        return self._bounded.with_error(result, unknown_unless_exact(test.error))

    def _doubt_indices(self, test: Bounded, guarded: ir.Tree) -> None:
        """Reports a guard that could flip, if data steers an index or a loop behind it."""
        if test.error is not None:
            steered = [access.indices for access in ir.accesses(guarded)]
            steered += [loop.extent for loop in ir.collect(guarded, tirx.For)]
            if ir.collect(steered, ir.Load) or ir.collect(guarded, tirx.While):
                self._report(Slot.IS_IN_DOUBT, is_nonzero(test.error))

    # Memory

    def _flat_index(self, buffer: Buffer, indices: Sequence[Expr], reports: bool = True) -> Bounded:
        """Returns an element's row-major index. One that is out of bounds becomes 0."""
        code, flat, error, checks = self._code, _int64(0), None, [ir.TRUE]
        for index, size in zip(indices, self._shapes[buffer], strict=True):
            at = self._evaluate(index)
            value = code.bind(self._exact.convert(at.value, "int64"))
            checks.append(tirx.LT(tirx.Cast("uint64", value), tirx.Cast("uint64", size)))
            flat = tirx.Add(tirx.Mul(flat, size), value)
            error = error_sum(None if error is None else error * widened(size), at.error)
        result = code.variable(flat)
        if error is not None:
            error = code.bind(error)
            self._report(Slot.IS_IN_DOUBT, is_nonzero(error))

        def outside() -> None:
            code.assign(result, _int64(0))
            if reports:
                self._report(Slot.HAS_BAD_INDEX, ir.TRUE if error is None else tirx.EQ(error, ZERO))

        code.when(tirx.Not(reduce(tirx.And, checks)), outside)
        return Bounded(result, error)

    def _read(self, buffer: Buffer | Var, at: Expr) -> Bounded:
        storage, bind = self.storage[buffer], self._code.bind
        if storage.errors is None or storage.shared_error is None:
            return Bounded(bind(storage.values[at]))
        error = bind(storage.errors[at] + storage.shared_error[0])
        is_float = ir.is_float(ir.dtype_of(buffer))
        return Bounded(bind(storage.values[at]), error, is_float, buffer in self._holding_sums)

    def _errors_of(self, buffer: Buffer) -> tuple[Buffer, Expr]:
        """Returns a written buffer's errors, and the error that all of its elements share."""
        storage = self.storage[buffer]
        assert storage.errors is not None and storage.shared_error is not None
        return storage.errors, storage.shared_error[0]

    def _mark_unknown(self, buffer: Buffer, at: Bounded) -> None:
        """Emits code that makes unknown every element that a flat index could stand for."""
        code, (errors, shared_error) = self._code, self._errors_of(buffer)
        if at.error is None:
            code.assign(errors[at.value], UNKNOWN)
            return

        def mark_neighbours() -> None:
            reach, step = code.bind(ir.cast(at.bound, "int64")), tirx.Var("step", "int64")
            last = reduce(tirx.Mul, self._shapes[buffer], _int64(1)) - 1
            near = tirx.Max(tirx.Min(at.value - reach + step, last), _int64(0))
            code.emit(ir.loop(step, 2 * reach + 1, tirx.BufferStore(errors, UNKNOWN, [near])))

        is_near = at.error <= f64(_MAX_ELEMENTS_MARKED)
        code.when(is_near, mark_neighbours, lambda: code.assign(shared_error, UNKNOWN))

    def _mark_writes_unknown(self, stmt: Stmt, stale: set[Buffer]) -> None:
        """Emits code that makes unknown all that a statement could write, whatever its branches.

        The ``stale`` buffers may change meanwhile, so an index from one of them could be any.
        """
        code = self._code
        head = [stmt.indices] if isinstance(stmt, tirx.BufferStore) else []
        head += [stmt.iter_values] if isinstance(stmt, ir.BlockRealize) else []
        is_lost = any(load.source in stale for load in ir.collect(head, ir.Load))
        if is_lost or (isinstance(stmt, tirx.For) and self._depends_on_data(stmt.extent)):
            for buffer in {store.buffer for store in ir.collect(stmt, tirx.BufferStore)}:
                code.assign(self._errors_of(buffer)[1], UNKNOWN)
        elif isinstance(stmt, tirx.BufferStore):
            self._mark_unknown(stmt.buffer, self._flat_index(stmt.buffer, stmt.indices, False))
        elif isinstance(stmt, tirx.For):
            self._loop(stmt, partial(self._mark_writes_unknown, stmt.body, stale))
        else:
            if isinstance(stmt, ir.BlockRealize):
                self._bind_axes(stmt)
            for child in ir.children(stmt):
                self._mark_writes_unknown(child, stale)

    def _doubt_writes(self, error: Expr | None, stmt: Stmt) -> None:
        """A kernel may run a statement that this code skips, or the reverse, unless error is 0."""
        if error is not None:
            stale = {store.buffer for store in ir.collect(stmt, tirx.BufferStore)}
            self._code.when(is_nonzero(error), partial(self._mark_writes_unknown, stmt, stale))

    def _store(self, store: Store) -> None:
        code, buffer, bounded = self._code, store.buffer, self._bounded
        dtype, at = ir.dtype_of(buffer), self._flat_index(buffer, store.indices)
        reduction, errors = self._reductions.get(store), self._errors_of(buffer)[0]
        values = self.storage[buffer].values
        if reduction is not None and reduction.update.operator is tirx.Add:
            total = Bounded(code.bind(values[at.value]), code.bind(errors[at.value]))
            result = self._accumulate(total, reduction, dtype)
            error = result.bound
        else:
            result = self._evaluate(store.value)
            if reduction is not None and not self._perturbs:
                own = self._evaluate(tirx.BufferLoad(buffer, store.indices))
                factor, count = self._evaluate(reduction.update.term), self._count(reduction)[0]
                step = self._bounds.product_step_error(own, factor, dtype, count)
                result = bounded.with_error(result, step)
            result = bounded.convert(result, dtype)
            self._holding_sums |= {buffer} if result.is_sum else set()
            error = tirx.Select(is_known(result.bound), result.bound, UNKNOWN)
        code.assign(values[at.value], ir.cast(result.value, ir.dtype_of(values)))
        code.assign(errors[at.value], error)
        if at.error is not None:
            code.when(is_nonzero(at.error), partial(self._mark_unknown, buffer, at))

    def _count(self, reduction: Reduction, terms_per_update: int = 1) -> tuple[Expr, Expr]:
        lengths = [
            reduce(tirx.Mul, (self._extents[x.loop_var] for x in loops), f64(terms_per_update))
            for loops in (reduction.loops, reduction.possible_loops)
        ]
        return self._bounds.count(*lengths)

    def _accumulate(self, total: Bounded, reduction: Reduction, dtype: str) -> Bounded:
        terms = summands(reduction.update.term)
        count, share = self._count(reduction, len(terms))
        for sign, expr in terms:
            if isinstance(expr, tirx.Mul):
                term = product_term(self._evaluate(expr.a), self._evaluate(expr.b))
            else:
                term = self._evaluate(expr)
            value = self._code.bind(tirx.Mul(widened(term.value), f64(sign)))
            term = self._bounded.with_error(Bounded(value), term.error)
            if self._perturbs:
                rounded = self._exact.convert(self._code.bind(total.value + value), dtype)
                total = Bounded(widened(rounded), total.bound + term.bound)
            else:
                total = self._bounds.add(total, term, dtype, count, share)
        return total

    # Statements

    def _visit(self, stmt: Stmt) -> None:
        if isinstance(stmt, tirx.BufferStore):
            self._store(stmt)
        elif isinstance(stmt, tirx.For):
            if not self._sample(stmt):
                self._loop(stmt, partial(self._visit, stmt.body))
        elif isinstance(stmt, ir.BlockRealize):
            if ir.constant_int(stmt.predicate):
                self._block(stmt)
            else:
                self._visit(
                    tirx.IfThenElse(stmt.predicate, ir.replace(stmt, predicate=ir.TRUE), None)
                )
        elif isinstance(stmt, tirx.IfThenElse):
            test = self._evaluate(stmt.condition)
            self._code.when(test.value, *(partial(self._visit, x) for x in ir.children(stmt)))
            self._doubt_indices(test, ir.children(stmt))
            self._doubt_writes(test.error, stmt)
        elif isinstance(stmt, tirx.While):
            self._while(stmt)
        else:
            for child in ir.children(stmt):
                self._visit(child)

    def _bind_axes(self, realize: ir.Realize) -> None:
        for var, value in ir.bindings(realize).items():
            self._variables[var] = self._bounded.convert(self._evaluate(value), ir.dtype_of(var))
            self._from_data |= {var} if self._depends_on_data(value) else set()

    def _block(self, realize: ir.Realize) -> None:
        self._bind_axes(realize)
        if realize.block.init is not None:
            self._visit(ir.guarded(ir.init_conditions(realize.block), realize.block.init))
        self._visit(realize.block.body)

    def _depends_on_data(self, extent: Expr) -> bool:
        """Whether an extent uses more than sizes and other loops, which bound it."""
        return bool(ir.collect(extent, ir.Load)) or ir.uses(extent, self._from_data)

    def _open_loop(self, loop: Stmt, inside: Callable[[], None]) -> tuple[Stmt, Expr]:
        """Returns the body of a loop whose length depends on data, and whether it may go on."""
        code, stores = self._code, [p for p in ir.walk(loop.body) if not ir.children(p[-1])]
        work = sum(ir.trip_count(ir.loops_on(path)) for path in stores)
        if not self._open_loops:
            code.assign(self._work_left, widened(self._slot(Slot.MAX_WORK)))
        self._open_loops += 1

        def iteration() -> None:
            inside()
            code.assign(self._work_left, self._work_left - min(work, _MAX_WORK_PER_ITERATION))
            self._report(Slot.IS_ENDLESS, self._work_left < ZERO)

        body = code.body(iteration)
        self._open_loops -= 1
        failures = self._slot(Slot.IS_ENDLESS) + self._slot(Slot.HAS_BAD_INDEX)
        return body, tirx.EQ(failures, _int64(0))

    def _loop(self, loop: Loop, inside: Callable[[], None]) -> None:
        """Emits a serial copy of a loop around what ``inside`` emits."""
        code, var = self._code, loop.loop_var
        extent = self._bounded.convert(self._evaluate(loop.extent), ir.dtype_of(var))
        self._extents[var] = tirx.Max(widened(extent.value), ONE)
        if not self._depends_on_data(loop.extent):
            counter = tirx.Var(var.name, ir.dtype_of(var))
            self._variables[var] = Bounded(counter)
            code.emit(ir.loop(counter, extent.value, code.body(inside)))
        else:
            self._from_data.add(var)
            counter = code.variable(tirx.const(0, ir.dtype_of(var)))
            self._variables[var] = Bounded(counter)
            body, may_go_on = self._open_loop(loop, inside)
            step = code.body(
                lambda: code.assign(counter, counter + tirx.const(1, ir.dtype_of(var)))
            )
            goes_on = tirx.And(tirx.LT(counter, extent.value), may_go_on)
            code.emit(tirx.While(goes_on, ir.sequence([body, step])))
            self._report(Slot.IS_IN_DOUBT, is_nonzero(extent.bound))
            self._doubt_writes(extent.error, loop)
        del self._extents[var]

    def _while(self, loop: Stmt) -> None:
        code = self._code
        holds, doubt = code.variable(ir.TRUE), code.variable(ZERO)

        def test() -> None:
            result = self._evaluate(loop.condition)
            code.assign(holds, result.value)
            code.assign(doubt, doubt + result.bound)

        def iteration() -> None:
            self._visit(loop.body)
            test()

        test()
        body, may_go_on = self._open_loop(loop, iteration)
        code.emit(tirx.While(tirx.And(holds, may_go_on), body))
        self._report(Slot.IS_IN_DOUBT, is_nonzero(doubt))
        self._doubt_writes(doubt, loop)

    def _nest(self, loops: Sequence[Loop], inside: Callable[[], None]) -> None:
        if loops:
            self._loop(loops[0], partial(self._nest, loops[1:], inside))
        else:
            inside()

    def _sample(self, first: Loop) -> bool:
        """If a loop may start a large reduction, emits code that can sample it and returns True."""
        loops = [first]
        while isinstance(loops[-1].body, tirx.For):
            loops.append(loops[-1].body)
        realize, extents = loops[-1].body, [loop.extent for loop in loops]
        if not isinstance(realize, ir.BlockRealize) or not ir.constant_int(realize.predicate):
            return False
        store = realize.block.body
        if not isinstance(store, tirx.BufferStore) or as_update(store) is None:
            return False
        bound = ir.substitute(store, ir.bindings(realize))
        spatial = [loop for loop in loops if ir.uses(bound.indices, {loop.loop_var})]
        reducing = [loop for loop in loops if not ir.uses(bound.indices, {loop.loop_var})]
        is_plain = len(ir.accesses(store, store.buffer)) == 2
        is_box = not ir.uses(extents, {loop.loop_var for loop in loops})
        dims = sum(ir.constant_int(size) != 1 for size in store.buffer.shape)
        if not (reducing and is_plain and is_box and dims > 1):
            return False
        if any(map(self._depends_on_data, (*extents, *bound.indices))):
            return False
        code = self._code
        lengths = [*self._extents.values(), *(widened(self._evaluate(x).value) for x in extents)]
        fraction = code.bind(widened(self._slot(Slot.MAX_TERMS)) / reduce(tirx.Mul, lengths))
        chance = libm("pow", fraction / f64(dims), f64(1 / (dims - 1)))
        threshold = code.bind(tirx.Select(fraction < ONE, chance, ONE) * f64(_HASH_RANGE))
        self._report(Slot.IS_SAMPLED, fraction < ONE)

        def skip() -> None:
            self._mark_unknown(bound.buffer, self._flat_index(bound.buffer, bound.indices, False))

        def one_element() -> None:
            indices = [self._evaluate(index).value for index in bound.indices]
            chosen = _on_sampled_line(indices, self._shapes[store.buffer], threshold)
            code.when(chosen, partial(self._nest, reducing, partial(self._visit, realize)), skip)

        self._nest(spatial, one_element)
        return True
