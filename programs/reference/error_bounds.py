"""Generating code that evaluates expressions in float64, each with a bound on its error.

The bound says how far the value could be off if it were computed in the program's own types. Each
operation adds its rounding error to the errors of its operands. An infinite bound means that the
value is unknown: it was not computed, or it depends on a comparison that rounding could flip.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from .. import ir
from ..dtypes import float_limits, numpy_type, roundoff
from ..ir import Buffer, Expr, Stmt, Var
from ..lowering import llvm

BAD_INDEX, BAD_DIVISOR = 1, 2
"""The codes that the generated code stores in its fault buffer."""

_F64 = "float64"
_FUNCTION_ULPS = 8
"""The error allowed to a math function, as a multiple of one rounding's."""
_NO_CANCELLATION = frozenset(
    """
    exp exp2 exp10 sqrt rsqrt pow fabs floor ceil trunc round nearbyint copysign hypot
    """.split()
)
_EXACT_FUNCTIONS = frozenset(["fabs", "floor", "ceil", "trunc", "round", "nearbyint", "copysign"])
_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)


def f64(number: float) -> Expr:
    return tirx.const(float(number), _F64)


ZERO, UNKNOWN = f64(0), f64(float("inf"))


def storage_type(dtype: str) -> str:
    """Returns the type in which values of a type are evaluated: float64 for every float."""
    return _F64 if ir.is_float(dtype) else dtype


@dataclass(frozen=True)
class Bounded:
    """The expressions for a value and for a bound on its absolute error."""

    value: Expr
    error: Expr | None = None
    """None where the value is exact."""


@dataclass(frozen=True)
class Storage:
    """The flat buffers that hold a buffer's values and, if the program writes it, their bounds."""

    values: Buffer
    errors: Buffer | None


def error_sum(*errors: Expr | None) -> Expr | None:
    """Returns the sum of error bounds, or None if all of them are None, which means exact."""
    present = [error for error in errors if error is not None]
    return reduce(tirx.Add, present) if present else None


def magnitude(value: Expr) -> Expr:
    return tirx.abs(ir.cast(value, _F64))


def unknown_unless_exact(error: Expr | None) -> Expr | None:
    """Returns the bound for a result that jumps with its operand: 0 if that is exact, else
    infinite.
    """
    return None if error is None else tirx.Select(tirx.EQ(error, ZERO), ZERO, UNKNOWN)


def _scaled(error: Expr | None, factor: Expr) -> Expr | None:
    return None if error is None else tirx.Mul(error, factor)


class Evaluator:
    """Emits the statements that evaluate expressions and their error bounds.

    With ``rounds``, each result is rounded to the program's own type, as a kernel's is.
    """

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
        """Calls ``emit``, and returns what it emitted as one statement."""
        with self.scope() as emitted:
            emit()
        return ir.sequence(emitted) or ir.no_op()

    def bind(self, expr: Expr) -> Expr:
        """Emits code that saves an expression's value now. Returns a cheap expression for it."""
        is_bound = isinstance(expr, ir.Load) and expr.source.scope() == "local"
        if is_bound or isinstance(expr, tirx.Var | tirx.IntImm | tirx.FloatImm):
            return expr
        # Not a `let`: TVM's analyser expands those, which takes exponential time on a long chain.
        scalar = ir.new_buffer("t", [1], ir.dtype_of(expr), "local")
        self.emit(llvm.allocation(scalar))
        self.emit(tirx.BufferStore(scalar, expr, [0]))
        return scalar[0]

    def _require(self, condition: Expr, operand: Bounded, code: int) -> None:
        """Emits a check that stores a fault code if a condition on an exact operand fails."""
        if operand.error is not None:
            condition = tirx.any(condition, operand.error != ZERO)
        report = tirx.BufferStore(self._fault, tirx.const(code, "int32"), [0])
        self.emit(tirx.IfThenElse(tirx.Not(condition), report, None))

    def flat_index(self, buffer: Buffer, indices: Sequence[Expr], reports: bool = True) -> Bounded:
        """Returns an element's row-major index.

        An index out of bounds becomes 0, so that bad data cannot crash the run. With ``reports``,
        it also stores a fault code.
        """
        safe, errors = [], []
        for index, size in zip(indices, buffer.shape, strict=True):
            at = self.evaluate(index)
            value = self.bind(ir.cast(at.value, "int64"))
            inside = tirx.all(value >= 0, value < ir.cast(size, "int64"))
            if reports:
                self._require(inside, at, BAD_INDEX)
            safe.append(tirx.Select(inside, value, tirx.const(0, "int64")))
            errors.append(unknown_unless_exact(at.error))
        return Bounded(self.bind(llvm.row_major(safe, buffer.shape)), error_sum(*errors))

    def evaluate(self, expr: Expr) -> Bounded:
        result = self._evaluate(expr)
        error = None if result.error is None else self.bind(result.error)
        return Bounded(self.bind(result.value), error)

    def _evaluate(self, expr: Expr) -> Bounded:
        if isinstance(expr, tirx.Var | tirx.IntImm):
            return self.variables.get(expr) or Bounded(expr)
        if isinstance(expr, tirx.FloatImm):
            return Bounded(f64(float(numpy_type(ir.dtype_of(expr)).type(expr.value))))
        if isinstance(expr, ir.Load):
            return self._load(expr)
        if branches := ir.select_operands(expr):
            return self._select(ir.dtype_of(expr), *branches)
        operands = [self.evaluate(operand) for operand in ir.operands(expr)]
        if isinstance(expr, tirx.Cast):
            return self._cast(expr, operands[0])
        if isinstance(expr, ir.Call):
            return self._call(expr, operands)
        if isinstance(expr, _COMPARISONS):
            return self._compare(expr, *operands)
        return self._arithmetic(expr, operands)

    def _load(self, load: Expr) -> Bounded:
        storage, at = self.storage[load.source], self.flat_index(load.source, load.indices)
        value = ir.cast(storage.values[at.value], storage_type(ir.dtype_of(load)))
        stored = None if storage.errors is None else storage.errors[at.value]
        return Bounded(value, error_sum(stored, at.error))

    def _select(self, dtype: str, condition: Expr, yes: Expr, no: Expr) -> Bounded:
        """Evaluates only the chosen branch, because the other may index out of bounds."""
        test = self.evaluate(condition)
        value = ir.new_buffer("chosen", [1], storage_type(dtype), "local")
        error = ir.new_buffer("chosen_error", [1], _F64, "local")
        branches = []
        for expr in (yes, no):
            with self.scope() as emitted:
                result = self.evaluate(expr)
                self.emit(tirx.BufferStore(value, result.value, [0]))
                self.emit(tirx.BufferStore(error, error_sum(result.error, ZERO), [0]))
            branches.append(ir.sequence(emitted))
        self.emit(llvm.allocation(value))
        self.emit(llvm.allocation(error))
        self.emit(tirx.IfThenElse(test.value, *branches))
        return Bounded(value[0], error_sum(error[0], unknown_unless_exact(test.error)))

    def round_to(self, value: Expr, dtype: str) -> Expr:
        """Returns a value rounded to ``dtype`` if rounding is imitated, else the value itself."""
        if not self._rounds or not ir.is_float(dtype):
            return value
        if dtype == "bfloat16":
            return ir.cast(llvm.from_bfloat16(llvm.to_bfloat16(ir.cast(value, "float32"))), _F64)
        return ir.cast(ir.cast(value, dtype), _F64)

    def _rounded(self, value: Expr, error: Expr | None, dtype: str, ulps: float = 1) -> Bounded:
        """Returns a float operation's result with its own rounding added to ``error``.

        A result too large for ``dtype`` becomes an infinity. Infinities and NaNs count as exact.
        """
        limits = float_limits(dtype)
        value = self.bind(self.round_to(value, dtype))
        size = self.bind(magnitude(value))
        rounding = size * f64(ulps * roundoff(dtype)) + f64(float(limits.smallest_normal))
        fits = size <= f64(float(limits.max))
        value = tirx.Select(fits, value, value * UNKNOWN)
        return Bounded(value, tirx.Select(fits, error_sum(error, rounding), ZERO))

    def _cast(self, expr: Expr, operand: Bounded) -> Bounded:
        source, dtype = ir.dtype_of(expr.value), ir.dtype_of(expr)
        value, error = ir.cast(operand.value, storage_type(dtype)), operand.error
        if ir.is_float(dtype):
            if ir.is_float(source) and roundoff(dtype) < roundoff(source):
                return Bounded(value, error)
            return self._propagate_unknown(self._rounded(value, error, dtype), [operand])
        if ir.is_float(source) and error is not None and dtype != "bool":
            width = tirx.trunc(operand.value + error) - tirx.trunc(operand.value - error)
            return Bounded(value, width)
        return Bounded(value, unknown_unless_exact(error) if dtype == "bool" else error)

    def _propagate_unknown(self, result: Bounded, operands: Sequence[Bounded]) -> Bounded:
        """Returns the result, marked unknown wherever one of its operands is."""
        incoming = error_sum(*(operand.error for operand in operands))
        if incoming is None:
            return result
        return Bounded(result.value, tirx.Select(incoming < UNKNOWN, result.error, UNKNOWN))

    def _compare(self, expr: Expr, a: Bounded, b: Bounded) -> Bounded:
        """Returns a comparison, whose bound is 1 if the operands' errors could flip it, else 0."""
        value, error = type(expr)(a.value, b.value), error_sum(a.error, b.error)
        if error is None:
            return Bounded(value)
        gap = magnitude(ir.cast(a.value, _F64) - ir.cast(b.value, _F64))
        return Bounded(value, tirx.Select(tirx.any(error == ZERO, gap > error), ZERO, f64(1)))

    def _arithmetic(self, expr: Expr, operands: list[Bounded]) -> Bounded:
        dtype, kind = ir.dtype_of(expr), type(expr)
        a, b = operands[0], operands[-1]
        values = [operand.value for operand in operands]
        if kind in ir.DIVISIONS and not ir.is_float(dtype) and not ir.constant_int(b.value):
            is_safe = b.value != tirx.const(0, dtype)
            self._require(is_safe, b, BAD_DIVISOR)
            values[1] = tirx.Select(is_safe, b.value, tirx.const(1, dtype))
        value, error = self.bind(llvm.wrap_on_overflow(kind(*values))), error_sum(a.error, b.error)
        if kind in (tirx.Min, tirx.Max):
            if a.error is not None and b.error is not None:
                error = tirx.Select(error < UNKNOWN, tirx.Max(a.error, b.error), UNKNOWN)
            return Bounded(value, error)
        if kind is tirx.Mul:
            largest = error_sum(magnitude(b.value), b.error)
            error = error_sum(_scaled(a.error, largest), _scaled(b.error, magnitude(a.value)))
        elif kind is tirx.Div and ir.is_float(dtype):
            error = error_sum(a.error, _scaled(b.error, magnitude(value)))
            least = magnitude(b.value) - error_sum(b.error, ZERO)
            error = None if error is None else tirx.Select(least > ZERO, error / least, UNKNOWN)
        elif kind not in (tirx.Add, tirx.Sub, tirx.And, tirx.Or, tirx.Not):
            error = unknown_unless_exact(error)
        if not ir.is_float(dtype):
            return Bounded(value, error)
        return self._propagate_unknown(self._rounded(value, error, dtype), operands)

    def _call(self, call: Expr, operands: list[Bounded]) -> Bounded:
        """Evaluates an intrinsic. An operand's error is measured by calling it at both extremes."""
        name, dtype = ir.call_name(call), ir.dtype_of(call)
        values = [operand.value for operand in operands]
        incoming = error_sum(*(operand.error for operand in operands))

        def apply(arguments: Sequence[Expr]) -> Expr:
            return ir.Call(call.op, list(arguments), ret_ty=storage_type(dtype))

        if name == "reinterpret":
            bits = tirx.reinterpret(dtype, ir.cast(values[0], ir.dtype_of(call.args[0])))
            return Bounded(ir.cast(bits, storage_type(dtype)), unknown_unless_exact(incoming))
        if name in ("isnan", "isinf", "isfinite") and incoming is not None:
            return self._propagate_unknown(Bounded(apply(values), ZERO), operands)
        if not ir.is_float(dtype):
            return Bounded(apply(values), unknown_unless_exact(incoming))
        value = self.bind(apply(values))
        # Other functions may compute a small result as a difference of numbers near 1, so their
        # error has an absolute part besides the relative one.
        error = None if name in _NO_CANCELLATION else f64(_FUNCTION_ULPS * roundoff(dtype))
        for n, operand in enumerate(operands):
            if operand.error is not None:
                for end in (tirx.Add, tirx.Sub):
                    moved = apply([*values[:n], end(values[n], operand.error), *values[n + 1 :]])
                    error = error_sum(error, magnitude(moved - value))
        if name in _EXACT_FUNCTIONS:
            return Bounded(value, error)
        return self._propagate_unknown(self._rounded(value, error, dtype, _FUNCTION_ULPS), operands)
