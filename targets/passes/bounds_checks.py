"""Checking at run time the indices that cannot be proved in range, such as those from data.

Before::

    for i, j in grid(n, 64):
        Y[i, j] = Table[Row[i], j]

After::

    for i in range(n):
        if not 0 <= Row[i] < 1000: status[0] = 1
    for i, j in grid(n, 64):
        Y[i, j] = Table[clamp(Row[i], 0, 999), j]

A load is clamped and a store is skipped, so nothing outside a buffer is touched. The tests that set
the status move into loops of their own, which leaves the hot loops in the shape that later passes
vectorize and keep in registers.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import islpy as isl
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.integer_sets import IslPrinter, exclusive_context
from tilewright.programs.analysis.intervals import Interval, interval_of
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.statements import assumed_lengths, size_variables
from tilewright.programs.ir import Buffer, Expr, Func, LoadOrStore, Loop, Stmt, Var
from tilewright.programs.limits import MAX_ELEMENTS


@dataclass(frozen=True)
class CheckedBody:
    body: Stmt
    status: Buffer
    """One int32, which the caller zeroes. Afterwards, ``n > 0`` stands for ``errors[n - 1]``."""
    errors: list[str]
    """Empty if nothing needed a check, in which case the body does not use the status."""


def with_bounds_checks(body: Stmt, func: Func, ranges: Ranges) -> CheckedBody:
    """Add the checks to a function's body whose blocks have been lowered."""
    sizes = size_variables(func)
    inserter = _CheckInserter(ranges)
    names: dict[Var, str | None] = {var: f"n{number}" for number, var in enumerate(sizes)}
    constraints = tuple(f"{name} >= 0" for name in names.values())
    names |= {var: f"s{number}" for number, var in enumerate(assumed_lengths(func))}
    # At fixed sizes, loading and scheduling have proved every access that data does not steer.
    # They have not proved a load in a binding, which by now looks like any other.
    blocks = ir.collect(func.body, ir.BlockRealize)
    is_proved = not names and not ir.collect([block.iter_values for block in blocks], ir.Load)
    context = _Context(names, constraints, dict.fromkeys(sizes, (0, MAX_ELEMENTS)), is_proved)
    checks, body = inserter.visit(body, context)
    return CheckedBody(ir.sequence([*checks, body]), inserter.status, inserter.errors)


@dataclass(frozen=True)
class _Context:
    """What is known at one place in the function, in isl's syntax."""

    names: dict[Var, str | None]
    """The sizes, and the variables of the loops whose extents do not depend on data."""
    constraints: tuple[str, ...]
    intervals: dict[Var, Interval]
    """The bounds of the sizes and of all the loop variables, for an index that is not affine."""
    is_proved: bool
    """Whether an access here is already known to be in range if all its indices are affine."""

    @property
    def unproved(self) -> "_Context":
        return replace(self, is_proved=False)

    def given(self, condition: Expr, holds: bool) -> "_Context":
        text, is_exact = IslPrinter(self.names).condition(condition, holds)
        known = self if is_exact else self.unproved
        return replace(known, constraints=(*self.constraints, f"({text})"))

    def inside(self, loop: Loop) -> "_Context":
        last = max(interval_of(loop.extent, self.intervals)[1] - 1, 0)
        intervals = {**self.intervals, loop.loop_var: (0, last)}
        if (extent := IslPrinter(self.names).value(loop.extent)) is None:
            return replace(self.unproved, intervals=intervals)
        name = f"l{len(self.names)}"
        constraints = (*self.constraints, f"0 <= {name} < {extent}")
        return _Context({**self.names, loop.loop_var: name}, constraints, intervals, self.is_proved)

    def is_affine(self, index: Expr) -> bool:
        return IslPrinter(self.names).value(index) is not None

    def proves_in_range(self, index: Expr, size: Expr) -> bool:
        low, high = interval_of(index, self.intervals)
        if low >= 0 and high < interval_of(size, self.intervals)[0]:
            return True
        printer = IslPrinter(self.names)
        if (text := printer.value(index)) is None:
            return False
        if (limit := printer.value(size)) is None:
            return False
        where = " and ".join((*self.constraints, f"({text} < 0 or {text} >= {limit})"))
        variables = ", ".join(map(str, self.names.values()))
        with exclusive_context():
            return bool(isl.Set(f"{{ [{variables}] : {where} }}").is_empty())


def _comparable(index: Expr, size: Expr) -> tuple[Expr, Expr]:
    """An index and a size in one type that holds both, and that needs no int64 if neither does."""
    dtype = ir.dtype_of(index)
    dtype = dtype if dtype.endswith(("32", "64")) else "int32"
    if dtype.startswith("u") and ir.constant_int(size) is None:
        # A size such as n - 2 may be negative.
        size = tirx.max(size, 0)
    return ir.cast(index, dtype), ir.cast(size, dtype)


def _in_range(index: Expr, size: Expr) -> Expr:
    index, size = _comparable(index, size)
    return tirx.And(tirx.GE(index, ir.cast(0, ir.dtype_of(index))), tirx.LT(index, size))


def _clamped(index: Expr, size: Expr) -> Expr:
    index, size = _comparable(index, size)
    zero, one = (ir.cast(number, ir.dtype_of(index)) for number in (0, 1))
    last = zero if ir.constant_int(size) == 0 else size - one
    if isinstance(index, ir.Load) and ir.constant_int(last) is not None:
        # As unsigned, a negative index is a large one, so one comparison does for both ends. A bare
        # load has no known bounds that an analysis could wrongly carry through this cast.
        unsigned = "u" + ir.dtype_of(index).removeprefix("u")
        bound = ir.integer(max(int(last), 0), unsigned)
        return ir.cast(tirx.Min(ir.cast(index, unsigned), bound), "int32")
    return ir.cast(tirx.Max(tirx.Min(index, last), zero), "int32")


def _written_in(stmt: Stmt | list[Stmt]) -> set[Buffer]:
    return {store.buffer for store in ir.collect(stmt, tirx.BufferStore)}


def _reads_any(check: Stmt, buffers: set[Buffer]) -> bool:
    return any(load.source in buffers for load in ir.collect(check, ir.Load))


def _only_if(condition: Expr, checks: Iterable[Stmt]) -> list[Stmt]:
    return [tirx.IfThenElse(condition, check, None) for check in checks]


class _CheckInserter:
    """Each method returns the checks that must run just before its result, and that result."""

    def __init__(self, ranges: Ranges) -> None:
        self.status = ir.new_buffer("status", [1], "int32")
        self.errors: list[str] = []
        self._ranges = ranges

    def visit(self, stmt: Stmt, context: _Context) -> tuple[list[Stmt], Stmt]:
        if isinstance(stmt, tirx.BufferStore):
            return self._store(stmt, context)
        if isinstance(stmt, tirx.For):
            return self._loop(stmt, context)
        if isinstance(stmt, tirx.While):
            return self._while(stmt, context)
        if isinstance(stmt, tirx.IfThenElse):
            return self._branch(stmt, context)
        if isinstance(stmt, tirx.SeqStmt):
            return self._sequence(list(stmt.seq), context)
        return [], stmt

    def _sequence(self, parts: Sequence[Stmt], context: _Context) -> tuple[list[Stmt], Stmt]:
        first: list[Stmt] = []
        rest: list[Stmt] = []
        for part in parts:
            checks, part = self.visit(part, context)
            written = _written_in(rest) if checks else set()
            for check in checks:
                (rest if _reads_any(check, written) else first).append(check)
            rest.append(part)
        return first, ir.sequence(rest)

    def _branch(self, stmt: Stmt, context: _Context) -> tuple[list[Stmt], Stmt]:
        checks, condition = self._expression(stmt.condition, context.unproved)
        sides: list[Stmt | None] = [None, None]
        for number, side in enumerate(ir.children(stmt)):
            inner, sides[number] = self.visit(side, context.given(stmt.condition, number == 0))
            checks += _only_if(tirx.Not(condition) if number else condition, inner)
        return checks, tirx.IfThenElse(condition, *sides)

    def _while(self, stmt: Stmt, context: _Context) -> tuple[list[Stmt], Stmt]:
        context = context.unproved
        checks, condition = self._expression(stmt.condition, context)
        inner, body = self.visit(stmt.body, context)
        if self.errors:
            # A clamped index could send the loop round for ever, so an error ends it.
            condition = tirx.And(condition, tirx.EQ(self.status[0], ir.cast(0, "int32")))
        return checks, tirx.While(condition, ir.sequence([*inner, body, *checks]))

    def _loop(self, loop: Loop, context: _Context) -> tuple[list[Stmt], Stmt]:
        before, extent = self._expression(loop.extent, context.unproved)
        checks, body = self.visit(loop.body, context.inside(loop))
        written, kept = _written_in(body) if checks else set(), []
        is_task = loop.kind == ir.PARALLEL or ir.thread_axis(loop).startswith("blockIdx")
        for check in checks:
            if is_task or _reads_any(check, written):
                kept.append(check)
            else:
                before.append(self._for_each_iteration(check, ir.replace(loop, extent=extent)))
        return before, ir.replace(loop, extent=extent, body=ir.sequence([*kept, body]))

    def _for_each_iteration(self, check: Stmt, loop: Loop) -> Stmt:
        """A check that was inside a loop, as one that runs before the loop."""
        if self._first_iteration_suffices(check, loop.loop_var):
            has_iterations = loop.extent > 0
            return ir.guarded([has_iterations], ir.substitute(check, {loop.loop_var: 0}))
        kind = loop.kind if loop.kind == ir.THREAD_BINDING else ir.SERIAL
        copy = ir.with_fresh_variables(ir.replace(loop, kind=kind, body=check, annotations={}))
        for path in ir.walk(copy):
            if isinstance(path[-1], tirx.For):
                self._ranges.enter(path[-1])
        return copy

    def _first_iteration_suffices(self, check: Stmt, var: Var) -> bool:
        """Whether a check uses a variable only in upper bounds, as the guards of a split do."""
        if isinstance(check, tirx.For):
            is_fixed = not ir.uses(check.extent, {var})
            return is_fixed and self._first_iteration_suffices(check.body, var)
        if not isinstance(check, tirx.IfThenElse):
            return True
        for condition in ir.conjuncts(check.condition):
            if ir.uses(condition, {var}):
                form = self._ranges.inequality_form(condition)
                moving = None if form is None else form.split({var})[0]
                if moving is None or not moving.is_affine or moving.terms.get(var, 0) < 0:
                    return False
        return self._first_iteration_suffices(check.then_case, var)

    def _store(self, store: Stmt, context: _Context) -> tuple[list[Stmt], Stmt]:
        checks, value = self._expression(store.value, context)
        own_checks, indices, tests = self._access(store, context)
        if not checks and not own_checks:
            return [], store
        store = tirx.BufferStore(store.buffer, value, indices)
        return self._distinct([*checks, *own_checks]), ir.guarded(tests, store)

    def _access(
        self, access: LoadOrStore, context: _Context
    ) -> tuple[list[Stmt], list[Expr], list[Expr]]:
        """The checks, the clamped indices, and the tests of whether the indices were in range."""
        buffer = ir.buffer_of(access)
        checks, indices, tests = list[Stmt](), list[Expr](), list[Expr]()
        if context.is_proved and all(map(context.is_affine, access.indices)):
            return checks, list(access.indices), tests
        for index, size in zip(access.indices, buffer.shape, strict=True):
            inner, safe = self._expression(index, context)
            checks += inner
            # Only a tensor intrinsic has vectors, and the block that it replaces is proved instead.
            if "x" not in ir.dtype_of(index) and not context.proves_in_range(index, size):
                tests.append(_in_range(safe, size))
                safe = _clamped(safe, size)
            indices.append(safe)
        if tests:
            checks += _only_if(tirx.Not(ir.all_of(tests)), [self._report(buffer)])
        return checks, indices, tests

    def _expression(self, expr: Expr, context: _Context) -> tuple[list[Stmt], Expr]:
        if isinstance(expr, ir.Load):
            checks, indices, tests = self._access(expr, context)
            load = tirx.BufferLoad(expr.source, indices) if checks else expr
            sizes = [size for size in expr.source.shape if ir.constant_int(size) in (None, 0)]
            if tests and sizes:
                # An empty buffer has no element to clamp to.
                has_elements = ir.all_of(size > 0 for size in sizes)
                load = tirx.if_then_else(has_elements, load, ir.cast(0, ir.dtype_of(load)))
            return checks, load
        operands = ir.operands(expr)
        is_lazy = ir.select_operands(expr) is not None or isinstance(expr, tirx.And | tirx.Or)
        checks, changed = list[Stmt](), list[Expr]()
        for number, operand in enumerate(operands):
            if is_lazy and number:
                holds = number == 1 and not isinstance(expr, tirx.Or)
                inner, operand = self._expression(operand, context.given(operands[0], holds))
                checks += _only_if(changed[0] if holds else tirx.Not(changed[0]), inner)
            else:
                inner, operand = self._expression(operand, context)
                checks += inner
            changed.append(operand)
        return checks, ir.with_operands(expr, changed)

    def _report(self, buffer: Buffer) -> Stmt:
        shape = ", ".join(
            str(size.value if isinstance(size, tirx.IntImm) else size) for size in buffer.shape
        )
        error = f"an index into {buffer.name}[{shape}] is out of range"
        if error not in self.errors:
            self.errors.append(error)
        return tirx.BufferStore(self.status, ir.cast(self.errors.index(error) + 1, "int32"), [0])

    @staticmethod
    def _distinct(checks: Sequence[Stmt]) -> list[Stmt]:
        return [c for n, c in enumerate(checks) if not any(ir.same(c, o) for o in checks[:n])]
