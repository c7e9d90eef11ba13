"""Expressions evaluated in float64, beside a bound on how far their own type may stray.

Each operation adds its rounding error to the errors of its operands. An infinite bound means
that the value says nothing: it was not computed, or it hangs on a comparison too close to call.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tvm import tirx

from .. import ir
from ..dtypes import float_limits, numpy_type, roundoff
from ..ir import Buffer, Expr, Stmt, Var
from ..lowering import llvm

BAD_INDEX, BAD_DIVISOR = 1, 2

_WIDE = "float64"
_FUNCTION_ULPS = 8
_NO_CANCELLATION = frozenset(
    """
    exp exp2 exp10 sqrt rsqrt pow fabs floor ceil trunc round nearbyint copysign hypot
    """.split()
)
_EXACT_FUNCTIONS = frozenset(["fabs", "floor", "ceil", "trunc", "round", "nearbyint", "copysign"])
_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)


def wide(number: float) -> Expr:
    return tirx.const(float(number), _WIDE)


ZERO, UNKNOWN = wide(0), wide(float("inf"))


def storage_type(dtype: str) -> str:
    return _WIDE if ir.is_float(dtype) else dtype


@dataclass(frozen=True)
class Bounded:
    value: Expr
    error: Expr | None = None
    """None where the value is exact."""


@dataclass(frozen=True)
class Storage:
    """The flat buffers that hold a buffer's values and, if the program writes it, their bounds."""

    values: Buffer
    errors: Buffer | None


def total(*errors: Expr | None) -> Expr | None:
    present = [error for error in errors if error is not None]
    return reduce(tirx.Add, present) if present else None


def size_of(value: Expr) -> Expr:
    return tirx.abs(ir.cast(value, _WIDE))


def doubt(error: Expr | None) -> Expr | None:
    """No error if the given one is zero, else an unknown one."""
    return None if error is None else tirx.Select(tirx.EQ(error, ZERO), ZERO, UNKNOWN)


def _scaled(error: Expr | None, factor: Expr) -> Expr | None:
    return None if error is None else tirx.Mul(error, factor)


class Evaluator:
    """Emits the statements that evaluate expressions. ``rounds`` imitates the program's types."""

    def __init__(self, storage: Mapping[Buffer, Storage], fault: Buffer, rounds: bool) -> None:
        self.storage = storage
        self.variables: dict[Var, Bounded] = {}
        self._fault = fault
        self._rounds = rounds
        self._emitted: list[Stmt] = []

    def emit(self, stmt: Stmt) -> None:
        self._emitted.append(stmt)

    @contextmanager
    def scope(self) -> Iterator[list[Stmt]]:
        """Gather what is emitted inside, instead of adding it to the enclosing statements."""
        outer, self._emitted = self._emitted, []
        yield self._emitted
        self._emitted = outer

    def body(self, emit: Callable[[], None]) -> Stmt:
        with self.scope() as emitted:
            emit()
        return ir.sequence(emitted) or ir.no_op()

    def name(self, expr: Expr) -> Expr:
        """An expression that is cheap to repeat, for the value that another has now."""
        is_named = isinstance(expr, ir.Load) and expr.source.scope() == "local"
        if is_named or isinstance(expr, tirx.Var | tirx.IntImm | tirx.FloatImm):
            return expr
        # Not a `let`: TVM's analyser expands those, which takes exponential time on a long chain.
        cell = ir.new_buffer("t", [1], ir.dtype_of(expr), "local")
        self.emit(llvm.allocation(cell))
        self.emit(tirx.BufferStore(cell, expr, [0]))
        return cell[0]

    def _require(self, condition: Expr, code: int) -> None:
        report = tirx.BufferStore(self._fault, tirx.const(code, "int32"), [0])
        self.emit(tirx.IfThenElse(tirx.Not(condition), report, None))

    def cell(self, buffer: Buffer, indices: Sequence[Expr], reports: bool = True) -> Bounded:
        """The flat index of a cell. Indices are checked, so that bad data cannot crash the run."""
        safe, errors = [], []
        for index, size in zip(indices, buffer.shape, strict=True):
            at = self.evaluate(index)
            value = self.name(ir.cast(at.value, "int64"))
            inside = tirx.all(value >= 0, value < ir.cast(size, "int64"))
            if reports:
                self._require(
                    inside if at.error is None else tirx.any(inside, at.error != ZERO), BAD_INDEX
                )
            safe.append(tirx.Select(inside, value, tirx.const(0, "int64")))
            errors.append(doubt(at.error))
        return Bounded(self.name(llvm.row_major(safe, buffer.shape)), total(*errors))

    def evaluate(self, expr: Expr) -> Bounded:
        result = self._evaluate(expr)
        error = None if result.error is None else self.name(result.error)
        return Bounded(self.name(result.value), error)

    def _evaluate(self, expr: Expr) -> Bounded:
        if isinstance(expr, tirx.Var):
            return self.variables.get(expr) or Bounded(expr)
        if isinstance(expr, tirx.IntImm):
            return Bounded(expr)
        if isinstance(expr, tirx.FloatImm):
            return Bounded(wide(float(numpy_type(ir.dtype_of(expr)).type(expr.value))))
        if isinstance(expr, ir.Load):
            return self._load(expr)
        if branches := ir.select_operands(expr):
            return self._choose(ir.dtype_of(expr), *branches)
        operands = [self.evaluate(operand) for operand in ir.operands(expr)]
        if isinstance(expr, tirx.Cast):
            return self._cast(expr, operands[0])
        if isinstance(expr, ir.Call):
            return self._call(expr, operands)
        if isinstance(expr, _COMPARISONS):
            return self._compare(expr, *operands)
        return self._arithmetic(expr, operands)

    def _load(self, load: Expr) -> Bounded:
        storage, at = self.storage[load.source], self.cell(load.source, load.indices)
        value = ir.cast(storage.values[at.value], storage_type(ir.dtype_of(load)))
        stored = None if storage.errors is None else storage.errors[at.value]
        return Bounded(value, total(stored, at.error))

    def _choose(self, dtype: str, condition: Expr, yes: Expr, no: Expr) -> Bounded:
        test = self.evaluate(condition)
        value = ir.new_buffer("chosen", [1], storage_type(dtype), "local")
        error = ir.new_buffer("chosen_error", [1], _WIDE, "local")
        branches = []
        for expr in (yes, no):
            with self.scope() as emitted:
                result = self.evaluate(expr)
                self.emit(tirx.BufferStore(value, result.value, [0]))
                self.emit(tirx.BufferStore(error, total(result.error, ZERO), [0]))
            branches.append(ir.sequence(emitted))
        for stmt in (llvm.allocation(value), llvm.allocation(error)):
            self.emit(stmt)
        self.emit(tirx.IfThenElse(test.value, *branches))
        return Bounded(value[0], total(error[0], doubt(test.error)))

    def narrow(self, value: Expr, dtype: str) -> Expr:
        """A value as the program's own type would hold it, if that is being imitated."""
        if not self._rounds or not ir.is_float(dtype):
            return value
        if dtype == "bfloat16":
            return ir.cast(llvm.from_bfloat16(llvm.to_bfloat16(ir.cast(value, "float32"))), _WIDE)
        return ir.cast(ir.cast(value, dtype), _WIDE)

    def _rounded(self, value: Expr, error: Expr | None, dtype: str, ulps: float = 1) -> Bounded:
        """The result of a float operation. An infinity or a NaN is exact, unless it is unknown."""
        limits = float_limits(dtype)
        value = self.name(self.narrow(value, dtype))
        size = self.name(size_of(value))
        rounding = size * wide(ulps * roundoff(dtype)) + wide(float(limits.smallest_normal))
        fits = size <= wide(float(limits.max))
        value = tirx.Select(fits, value, value * UNKNOWN)
        return Bounded(value, tirx.Select(fits, total(error, rounding), ZERO))

    def _cast(self, expr: Expr, operand: Bounded) -> Bounded:
        source, dtype = ir.dtype_of(expr.value), ir.dtype_of(expr)
        value, error = ir.cast(operand.value, storage_type(dtype)), operand.error
        if ir.is_float(dtype):
            if ir.is_float(source) and roundoff(dtype) < roundoff(source):
                return Bounded(value, error)
            return self._known_if(self._rounded(value, error, dtype), [operand])
        if ir.is_float(source) and error is not None and dtype != "bool":
            return Bounded(
                value, tirx.trunc(operand.value + error) - tirx.trunc(operand.value - error)
            )
        return Bounded(value, doubt(error) if dtype == "bool" else error)

    def _known_if(self, result: Bounded, operands: Sequence[Bounded]) -> Bounded:
        incoming = total(*(operand.error for operand in operands))
        if incoming is None:
            return result
        return Bounded(result.value, tirx.Select(incoming < UNKNOWN, result.error, UNKNOWN))

    def _compare(self, expr: Expr, a: Bounded, b: Bounded) -> Bounded:
        value, slack = type(expr)(a.value, b.value), total(a.error, b.error)
        if slack is None:
            return Bounded(value)
        gap = size_of(ir.cast(a.value, _WIDE) - ir.cast(b.value, _WIDE))
        return Bounded(value, tirx.Select(tirx.any(slack == ZERO, gap > slack), ZERO, wide(1)))

    def _arithmetic(self, expr: Expr, operands: list[Bounded]) -> Bounded:
        dtype, kind = ir.dtype_of(expr), type(expr)
        a, b = operands[0], operands[-1]
        values = [operand.value for operand in operands]
        if kind in ir.DIVISIONS and not ir.is_float(dtype) and not ir.constant_int(b.value):
            is_safe = b.value != tirx.const(0, dtype)
            self._require(
                is_safe if b.error is None else tirx.any(is_safe, b.error != ZERO), BAD_DIVISOR
            )
            values[1] = tirx.Select(is_safe, b.value, tirx.const(1, dtype))
        value, error = self.name(llvm.wrapped(kind(*values))), total(a.error, b.error)
        if kind in (tirx.Min, tirx.Max):
            if a.error is not None and b.error is not None:
                error = tirx.Select(error < UNKNOWN, tirx.Max(a.error, b.error), UNKNOWN)
            return Bounded(value, error)
        if kind is tirx.Mul:
            widest = total(size_of(b.value), b.error)
            error = total(_scaled(a.error, widest), _scaled(b.error, size_of(a.value)))
        elif kind is tirx.Div and ir.is_float(dtype):
            error = total(a.error, _scaled(b.error, size_of(value)))
            least = size_of(b.value) - total(b.error, ZERO)
            error = None if error is None else tirx.Select(least > ZERO, error / least, UNKNOWN)
        elif kind in (tirx.And, tirx.Or, tirx.Not):
            return Bounded(value, error)
        elif kind not in (tirx.Add, tirx.Sub):
            error = doubt(error)
        if not ir.is_float(dtype):
            return Bounded(value, error)
        return self._known_if(self._rounded(value, error, dtype), operands)

    def _call(self, call: Expr, operands: list[Bounded]) -> Bounded:
        name, dtype = ir.call_name(call), ir.dtype_of(call)
        values = [operand.value for operand in operands]
        incoming = total(*(operand.error for operand in operands))

        def apply(arguments: Sequence[Any]) -> Expr:
            return ir.Call(call.op, list(arguments), ret_ty=storage_type(dtype))

        if name == "reinterpret":
            bits = tirx.reinterpret(dtype, ir.cast(values[0], ir.dtype_of(call.args[0])))
            return Bounded(ir.cast(bits, storage_type(dtype)), doubt(incoming))
        if name in ("isnan", "isinf", "isfinite") and incoming is not None:
            return self._known_if(Bounded(apply(values), ZERO), operands)
        if not ir.is_float(dtype):
            return Bounded(apply(values), doubt(incoming))
        value = self.name(apply(values))
        # Implementations of the others reach a small result as a difference of numbers near 1.
        error = None if name in _NO_CANCELLATION else wide(_FUNCTION_ULPS * roundoff(dtype))
        for n, operand in enumerate(operands):
            if operand.error is not None:
                for step in (tirx.Add, tirx.Sub):
                    moved = apply(
                        [*values[:n], step(operand.value, operand.error), *values[n + 1 :]]
                    )
                    error = total(error, size_of(moved - value))
        if name in _EXACT_FUNCTIONS:
            return Bounded(value, error)
        return self._known_if(self._rounded(value, error, dtype, _FUNCTION_ULPS), operands)
