"""Translating a nest's template to code that computes each value and a bound on its error.

The code takes shapes, constants and its settings at run time, so that one compilation serves all
the nests of a template and all their data. No data can make it crash or run for ever.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from tvm import tirx

from .. import ir
from ..analysis.reductions import as_update, summands
from ..ir import Buffer, Expr, Loop, Stmt, Store, Var
from .emitter import Emitter
from .error_bounds import ONE, UNKNOWN, ZERO, Bounded, is_known
from .expressions import BoundedTranslator
from .operators import f64, is_nonzero, libm, widened
from .reductions import Reduction
from .storage import Memory, Slot, Variant
from .templates import Template

_HASH_RANGE = 1 << 16
_MAX_WORK_PER_ITERATION = 1 << 15
"""An iteration counts for no more than this, so that even a heavy loop may repeat often."""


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


@dataclass(frozen=True)
class Translation:
    """The code of a nest, and which of its operands hold the result of a sum afterwards."""

    parameters: list[Buffer]
    body: Stmt
    holding_sums: frozenset[int]


def translate(variant: Variant) -> Translation:
    code, template = Emitter(), variant.template
    memory = Memory(code, variant)
    _NestTranslator(code, memory, template, variant.perturbs).visit(template.body)
    memory.hand_on()
    holding_sums = (n for n, var in enumerate(template.operands) if var in memory.holding_sums)
    return Translation(memory.parameters, code.emitted(), frozenset(holding_sums))


class _NestTranslator:
    def __init__(self, code: Emitter, memory: Memory, template: Template, perturbs: bool) -> None:
        self._code, self._memory = code, memory
        self._reductions, self._perturbs = template.reductions, perturbs
        self._constants = set(template.integers.values())
        self._expressions = expressions = BoundedTranslator(code, memory, perturbs)
        self._evaluate, self._flat_index = expressions.evaluate, expressions.flat_index
        self._bounded, self._bounds = expressions.bounded, expressions.bounds
        self._variables = expressions.variables
        self._from_data = set(template.data_scalars)
        """The scalars that are not sizes, and the axes and loop variables that data decides."""
        self._extents: dict[Var, Expr] = {}
        """The length of each enclosing loop as a float64, by its variable."""
        self._open_loops = 0
        """How many of the enclosing loops have a length that depends on data."""
        self._work_left = code.variable(ZERO)

    # Stores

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
                code.assign(self._memory.errors_of(buffer)[1], UNKNOWN)
        elif isinstance(stmt, tirx.BufferStore):
            self._memory.mark_unknown(stmt.buffer, self._flat_index(stmt, False))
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
        dtype, at = ir.dtype_of(buffer), self._flat_index(store)
        reduction, errors = self._reductions.get(store), self._memory.errors_of(buffer)[0]
        values = self._memory.storage[buffer].values
        if reduction is not None and reduction.update.operator is tirx.Add:
            total = Bounded(code.bind(values[at.value]), code.bind(errors[at.value]))
            result = self._accumulate(total, reduction, dtype)
            error = result.bound
        else:
            result = self._evaluate(store.value)
            if reduction is not None and not self._perturbs:
                own = self._expressions.element(store)
                factor, count = self._evaluate(reduction.update.term), self._count(reduction)[0]
                step = self._bounds.product_step_error(own, factor, dtype, count)
                result = bounded.with_error(result, step)
            result = bounded.convert(result, dtype)
            self._memory.holding_sums |= {buffer} if result.is_sum else set()
            error = tirx.Select(is_known(result.bound), result.bound, UNKNOWN)
        code.assign(values[at.value], ir.cast(result.value, ir.dtype_of(values)))
        code.assign(errors[at.value], error)
        if at.error is not None:
            code.when(is_nonzero(at.error), partial(self._memory.mark_unknown, buffer, at))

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
            term = self._expressions.term(expr, share)
            value = self._code.bind(tirx.Mul(widened(term.value), f64(sign)))
            term = self._bounded.with_error(Bounded(value), term.error)
            if self._perturbs:
                self._bounds.note_roundings(count, share)
                rounded = self._expressions.exact.convert(
                    self._code.bind(total.value + value), dtype
                )
                total = Bounded(widened(rounded), total.bound + term.bound)
            else:
                total = self._bounds.add(total, term, dtype, count, share)
        return total

    # Statements

    def visit(self, stmt: Stmt) -> None:
        if isinstance(stmt, tirx.BufferStore):
            self._store(stmt)
        elif isinstance(stmt, tirx.For):
            if not self._sample(stmt):
                self._loop(stmt, partial(self.visit, stmt.body))
        elif isinstance(stmt, ir.BlockRealize):
            if ir.constant_int(stmt.predicate):
                self._block(stmt)
            else:
                self.visit(
                    tirx.IfThenElse(stmt.predicate, ir.replace(stmt, predicate=ir.TRUE), None)
                )
        elif isinstance(stmt, tirx.IfThenElse):
            test = self._evaluate(stmt.condition)
            self._code.when(test.value, *(partial(self.visit, x) for x in ir.children(stmt)))
            self._expressions.doubt_indices(test, ir.children(stmt))
            self._doubt_writes(test.error, stmt)
        elif isinstance(stmt, tirx.While):
            self._while(stmt)
        else:
            for child in ir.children(stmt):
                self.visit(child)

    def _bind_axes(self, realize: ir.Realize) -> None:
        for var, value in ir.bindings(realize).items():
            self._variables[var] = self._bounded.convert(self._evaluate(value), ir.dtype_of(var))
            self._from_data |= {var} if self._depends_on_data(value) else set()

    def _block(self, realize: ir.Realize) -> None:
        self._bind_axes(realize)
        if realize.block.init is not None:
            self.visit(ir.guarded(ir.init_conditions(realize.block), realize.block.init))
        self.visit(realize.block.body)

    def _depends_on_data(self, extent: Expr) -> bool:
        """Whether an extent uses more than sizes and other loops, which bound it."""
        return bool(ir.collect(extent, ir.Load)) or ir.uses(extent, self._from_data)

    def _trip_count(self, loops: Sequence[Loop]) -> Expr:
        """Returns the product of the extents that are constants, as a float64."""
        constants = [self._evaluate(x.extent).value for x in loops if x.extent in self._constants]
        return reduce(tirx.Mul, (tirx.Max(widened(x), ONE) for x in constants), ONE)

    def _open_loop(self, loop: Stmt, inside: Callable[[], None]) -> tuple[Stmt, Expr]:
        """Returns the body of a loop whose length depends on data, and whether it may go on."""
        code, stores = self._code, [p for p in ir.walk(loop.body) if not ir.children(p[-1])]
        work = reduce(tirx.Add, (self._trip_count(ir.loops_on(path)) for path in stores))
        work = code.bind(tirx.Min(work, f64(_MAX_WORK_PER_ITERATION)))
        if not self._open_loops:
            code.assign(self._work_left, widened(self._memory.slot(Slot.MAX_WORK)))
        self._open_loops += 1

        def iteration() -> None:
            inside()
            code.assign(self._work_left, self._work_left - work)
            self._memory.report(Slot.IS_ENDLESS, self._work_left < ZERO)

        body = code.body(iteration)
        self._open_loops -= 1
        failures = self._memory.slot(Slot.IS_ENDLESS) + self._memory.slot(Slot.HAS_BAD_INDEX)
        return body, tirx.Not(is_nonzero(failures))

    def _loop(self, loop: Loop, inside: Callable[[], None]) -> None:
        """Emits a serial copy of a loop around what ``inside`` emits."""
        code, var = self._code, loop.loop_var
        extent = self._bounded.convert(self._evaluate(loop.extent), ir.dtype_of(var))
        self._extents[var] = tirx.Max(widened(extent.value), ONE)
        if ir.constant_int(loop.extent) == 1:
            self._variables[var] = Bounded(tirx.const(0, ir.dtype_of(var)))
            inside()
        elif not self._depends_on_data(loop.extent):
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
            self._memory.report(Slot.IS_IN_DOUBT, is_nonzero(extent.bound))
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
            self.visit(loop.body)
            test()

        test()
        body, may_go_on = self._open_loop(loop, iteration)
        code.emit(tirx.While(tirx.And(holds, may_go_on), body))
        self._memory.report(Slot.IS_IN_DOUBT, is_nonzero(doubt))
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
        terms, most_terms = code.bind(reduce(tirx.Mul, lengths)), self._memory.slot(Slot.TERMS)
        code.assign(most_terms, tirx.Max(most_terms, ir.cast(tirx.Min(terms, f64(2**62)), "int64")))
        fraction = code.bind(widened(self._memory.slot(Slot.MAX_TERMS)) / terms)
        chance = libm("pow", fraction / f64(dims), f64(1 / (dims - 1)))
        threshold = code.bind(tirx.Select(fraction < ONE, chance, ONE) * f64(_HASH_RANGE))
        self._memory.report(Slot.IS_SAMPLED, fraction < ONE)

        def skip() -> None:
            self._memory.mark_unknown(store.buffer, self._flat_index(store, False, bound.indices))

        def one_element() -> None:
            indices = [self._evaluate(index).value for index in bound.indices]
            chosen = _on_sampled_line(indices, self._memory.shapes[store.buffer], threshold)
            code.when(chosen, partial(self._nest, reducing, partial(self.visit, realize)), skip)

        self._nest(spatial, one_element)
        return True
