"""Translating expressions to code that computes each value and a bound on its error."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from tvm import tirx

from .. import ir
from ..dtypes import float_limits, numpy_type
from ..ir import Expr
from .emitter import Emitter
from .error_bounds import (
    ZERO,
    Bounded,
    BoundedOperators,
    error_sum,
    is_known,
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
from .reductions import ReductionBounds, product_term
from .storage import Memory, Slot

_TYPICAL_SHARE = 0.25
"""The part of an addend's bound that a perturbed run adds to the sum."""


class BoundedTranslator:
    """Emits the code of each expression at once, and returns cheap expressions for its result."""

    def __init__(self, code: Emitter, memory: Memory, perturbs: bool) -> None:
        self._code, self._memory, self._perturbs = code, memory, perturbs
        is_worst_case, may_flush = (
            code.bind(is_nonzero(memory.slot(x))) for x in (Slot.IS_WORST_CASE, Slot.MAY_FLUSH)
        )
        self._is_worst_case = is_worst_case
        self.exact = Operators(code, code.bind(memory.slot(Slot.ZERO)))
        self.bounded = BoundedOperators(code, self.exact, perturbs, may_flush)
        self.bounds = ReductionBounds(code, is_worst_case, memory.most_roundings)
        self.variables = dict(memory.scalars)
        """The value of each scalar and constant, and of the loop variables and axes in scope."""

    def flat_index(
        self, access: ir.LoadOrStore, reports: bool = True, indices: Iterable[Expr] = ()
    ) -> Bounded:
        """``indices`` may spell the access's own in terms of other variables."""
        positions = [
            Bounded(self._code.bind(self.exact.convert(at.value, "int64")), at.error)
            for at in map(self.evaluate, indices or access.indices)
        ]
        return self._memory.flat_index(access, positions, reports)

    def element(self, access: ir.LoadOrStore) -> Bounded:
        """Returns the element that a load reads, or that a store is about to overwrite."""
        buffer, at = ir.buffer_of(access), self.flat_index(access)
        element = self._memory.read(buffer, at.value)
        if buffer in self._memory.summed:
            element = self.bounded.convert(element, ir.dtype_of(buffer))
        return self.bounded.with_error(element, unknown_unless_exact(at.error))

    def evaluate(self, expr: Expr) -> Bounded:
        dtype, bounded = ir.dtype_of(expr), self.bounded
        if isinstance(expr, tirx.Var | tirx.IntImm):
            return self.variables.get(expr) or Bounded(expr)
        if isinstance(expr, tirx.FloatImm):
            number = float(numpy_type(dtype).type(expr.value))
            is_subnormal = 0 < abs(number) < float_limits(register_type(dtype)).smallest_normal
            literal = Bounded(tirx.const(number, register_type(dtype)))
            return bounded.flushed(literal) if is_subnormal else literal
        if isinstance(expr, ir.Load):
            return self.element(expr)
        if branches := ir.select_operands(expr):
            return self._select(*branches)
        if ir.call_name(expr) == "within":
            return self.term(expr)
        if isinstance(expr, tirx.And):
            return self._select(expr.a, expr.b, tirx.const(False, "bool"))
        if isinstance(expr, tirx.Or):
            return self._select(expr.a, ir.TRUE, expr.b)
        operands = [self.evaluate(operand) for operand in ir.operands(expr)]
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
            moved = [self.bounds.addend_error(x, dtype) for x, other in pairs if other.is_sum]
            error = self._code.bind(error_sum(*moved))
            is_exact = tirx.And(tirx.Not(is_finite(result.value)), is_known(error))
            error = tirx.Select(is_exact, ZERO, error)
            if self._perturbs:
                # As a bound, this would multiply along a chain of sums with biases.
                shift = tirx.Select(is_known(error), error * f64(_TYPICAL_SHARE), ZERO)
                shifted = self._code.bind(tirx.Add(widened(result.value), shift))
                shifted = self.exact.convert(shifted, register_type(dtype))
                value = self._code.bind(tirx.Select(shift > ZERO, shifted, result.value))
                result, error = replace(result, value=value), unknown_if(tirx.Not(is_known(error)))
            return replace(bounded.with_error(result, error), is_sum=True)
        return result

    def term(self, expr: Expr, share: Expr | None = None) -> Bounded:
        """Returns the term of a reduction, with any allowance for algebra around it.

        For a sum, whose products may be fused, ``share`` is that of its roundings that adds up.
        """
        if ir.call_name(expr) != "within":
            if share is not None and isinstance(expr, tirx.Mul):
                return product_term(self.evaluate(expr.a), self.evaluate(expr.b))
            return self.evaluate(expr)
        code, term = self._code, self.term(expr.args[0], share)
        bound, typical = map(self._bound, expr.args[1:])
        bound = code.bind(tirx.Select(self._is_worst_case, bound, tirx.Mul(bound, typical)))
        if self._perturbs and share is not None:
            shift = tirx.Select(is_known(bound), bound * share * f64(_TYPICAL_SHARE), ZERO)
            term = replace(term, value=code.bind(tirx.Add(widened(term.value), shift)))
            bound = unknown_if(tirx.Not(is_known(bound)))
        return self.bounded.with_error(term, bound)

    def _bound(self, expr: Expr) -> Expr:
        """Returns the value of an allowance, in which a cast stands for the largest magnitude."""
        code = self._code
        if isinstance(expr, tirx.Cast):
            operand = self.evaluate(expr.value)
            return code.bind(tirx.Add(magnitude(operand.value), operand.bound))
        if isinstance(expr, tirx.Select):
            result, test = code.variable(ZERO), self._bound(expr.condition)
            sides = (expr.true_value, expr.false_value)
            code.when(test, *(lambda x=x: code.assign(result, self._bound(x)) for x in sides))
            return result
        operands = ir.operands(expr)
        if not operands or ir.dtype_of(operands[0]) != F64:
            return self.evaluate(expr).value
        return code.bind(ir.with_operands(expr, list(map(self._bound, operands))))

    def _call(self, call: Expr, operands: list[Bounded]) -> Bounded:
        name, dtype, bounded = str(ir.call_name(call)), ir.dtype_of(call), self.bounded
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
            value = self.exact.count_bits(name, values[0], dtype)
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
        code, test, sides = self._code, self.evaluate(condition), list[Bounded]()
        value = code.variable(tirx.const(0, register_type(ir.dtype_of(yes))))
        error = code.variable(ZERO)

        def choose(side: Expr) -> None:
            sides.append(self.evaluate(side))
            code.assign(value, sides[-1].value)
            code.assign(error, sides[-1].bound)

        code.when(test.value, partial(choose, yes), partial(choose, no))
        self.doubt_indices(test, [yes, no])
        is_exact = all(side.error is None for side in sides)
        result = Bounded(
            value, None if is_exact else error, any(x.may_be_either_zero for x in sides)
        )
        return self.bounded.with_error(result, unknown_unless_exact(test.error))

    def doubt_indices(self, test: Bounded, guarded: ir.Tree) -> None:
        """Reports a guard that could flip, if data steers an index or a loop behind it."""
        if test.error is not None:
            steered = [access.indices for access in ir.accesses(guarded)]
            steered += [loop.extent for loop in ir.collect(guarded, tirx.For)]
            if ir.collect(steered, ir.Load) or ir.collect(guarded, tirx.While):
                self._memory.report(Slot.IS_IN_DOUBT, is_nonzero(test.error))
