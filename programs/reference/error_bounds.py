"""Generating code for operations on values that each come with a bound on their error.

The bound says how far a correct kernel's value may be from this one. Values are computed in the
program's own types, where nearly every result is specified bit for bit and has a bound of 0. Errors
start only at reductions, at math functions, and at subnormals, which a GPU may flush to zero.

A bound that is not finite means that the value is unknown: it was not computed, it is unspecified,
or it depends on a comparison that an error could flip. NaN and infinity are exact or unknown.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
from tvm import tirx

from .. import ir
from ..dtypes import float_limits, roundoff
from ..ir import Expr
from . import operators
from .emitter import Emitter
from .operators import F64, f64, is_finite, is_nan, is_nonzero, magnitude, register_type, widened

ZERO, ONE, UNKNOWN = f64(0), f64(1), f64(math.inf)
_FUNCTION_ROUNDINGS = 36
"""The error of a math function, in roundings of half an ulp: 16 ulps, and 2 for the C library."""
_CANCELLING_ROUNDINGS = 8
_NO_CANCELLATION = frozenset("exp exp2 exp10 rsqrt pow hypot".split())
"""The other functions may compute a small result as a difference of numbers near 1, so their error
has an absolute part besides the relative one.
"""
_SEES_SIGN_OF_ZERO = frozenset("copysign atan2 pow rsqrt".split())


@dataclass(frozen=True)
class Bounded:
    """The expressions for a value and for a bound on its absolute error, which is a float64."""

    value: Expr
    error: Expr | None = None
    """None where the value is exact."""
    may_be_either_zero: bool = False
    """Whether it may come from a maximum, a minimum or a sum, whose zero has no specified sign."""
    is_sum: bool = False
    """Whether it is the result of a sum, into which a schedule may move what is added to it."""

    @property
    def bound(self) -> Expr:
        return ZERO if self.error is None else self.error


def error_sum(*errors: Expr | None) -> Expr | None:
    """Returns the sum of error bounds, or None if all of them are None, which means exact."""
    present = [error for error in errors if error is not None]
    return reduce(tirx.Add, present) if present else None


def is_known(error: Expr) -> Expr:
    return tirx.LT(error, UNKNOWN)


def unknown_if(condition: Expr) -> Expr:
    return tirx.Select(condition, UNKNOWN, ZERO)


def unknown_unless_exact(error: Expr | None) -> Expr | None:
    """Returns the bound for a result that jumps with its operand."""
    return None if error is None else unknown_if(is_nonzero(error))


def smallest_normal(dtype: str) -> Expr:
    """Returns the size up to which a value may be flushed to zero."""
    return f64(float_limits(register_type(dtype)).smallest_normal)


def product_error(a: Bounded, b: Bounded) -> Expr | None:
    """Returns what the factors' errors contribute to that of their product."""
    from_a = None if a.error is None else a.error * error_sum(magnitude(b.value), b.error)
    return error_sum(from_a, None if b.error is None else b.error * magnitude(a.value))


def _stays_within(dtype: str, value: Expr, error: Expr) -> Expr:
    """Returns whether all that is within an error of a value fits an integer type, and so does
    not wrap.
    """
    limits, centre = np.iinfo(dtype), widened(value)
    low, high = max(limits.min, -(2**52)) - 1, min(limits.max, 2**52) + 1
    return tirx.And(centre - error > f64(low), centre + error < f64(high))


def is_exact_nan(x: Bounded) -> Expr:
    return tirx.And(is_nan(x.value), tirx.EQ(x.bound, ZERO))


def _has_unspecified_sign(x: Bounded) -> Expr:
    return tirx.And(tirx.const(x.may_be_either_zero, "bool"), tirx.Not(is_nonzero(x.value)))


class BoundedOperators:
    """Emits operations and the bounds on their results. All expressions in a result are cheap.

    With ``perturbs``, math functions are a little off, as a kernel's are, and have no bound.
    ``may_flush`` is a bool that is known at run time.
    """

    def __init__(
        self, code: Emitter, exact: operators.Operators, perturbs: bool, may_flush: Expr
    ) -> None:
        self._code, self._exact, self._perturbs, self._may_flush = code, exact, perturbs, may_flush

    def with_error(self, x: Bounded, *more: Expr | None) -> Bounded:
        """Returns a value whose bound is wider by the sum of ``more``."""
        error = error_sum(x.error, *more)
        return x if error is None else replace(x, error=self._code.bind(error))

    def _if_inexact(self, operands: Sequence[Bounded], error: Callable[[], Expr]) -> Expr | None:
        """Returns 0 if the operands are exact, ``error()`` if they are known, and else unknown."""
        code, incoming = self._code, error_sum(*(x.error for x in operands))
        if incoming is None:
            return None
        result = code.variable(incoming)
        is_needed = tirx.And(tirx.GT(result, ZERO), is_known(result))
        code.when(is_needed, lambda: code.assign(result, error()))
        return code.bind(result)

    def _deviation(
        self, value: Expr, operands: Sequence[Bounded], apply: Callable[[list[Expr]], Expr]
    ) -> Expr:
        """Returns how far a function of float64s moves, as each operand goes to its extremes."""
        centres, total = [widened(x.value) for x in operands], ZERO
        for n, operand in enumerate(operands):
            if operand.error is not None:
                gaps = []
                for end in (tirx.Add, tirx.Sub):
                    at = self._code.bind(end(centres[n], operand.error))
                    moved = self._code.bind(widened(apply([*centres[:n], at, *centres[n + 1 :]])))
                    gap = magnitude(tirx.Sub(moved, widened(value)))
                    gap = tirx.Select(is_known(gap), gap, UNKNOWN)
                    gaps.append(tirx.Select(tirx.EQ(moved, widened(value)), ZERO, gap))
                total = total + tirx.Max(*gaps)
        return total

    def flushed(self, x: Bounded) -> Bounded:
        """Allows for a float that is, or may be, subnormal to have become zero."""
        tiny, size = smallest_normal(ir.dtype_of(x.value)), magnitude(x.value)
        is_subnormal = tirx.all(self._may_flush, size + x.bound > ZERO, size - x.bound <= tiny)
        return self.with_error(x, tirx.Select(is_subnormal, tiny, ZERO))

    def convert(self, x: Bounded, dtype: str) -> Bounded:
        """Returns a value after a cast to ``dtype``, or a store as that type."""
        source, exact = ir.dtype_of(x.value), self._exact
        if source == dtype:
            return x
        if dtype == "bool":
            return self.binary(tirx.NE, x, Bounded(tirx.const(0, source)))
        result = replace(x, value=exact.convert(x.value, dtype), error=None)
        if not ir.is_float(source) and not ir.is_float(dtype):
            kept = tirx.Select(_stays_within(dtype, x.value, x.bound), x.bound, UNKNOWN)
            return replace(result, error=self._if_inexact([x], lambda: kept))
        if dtype == "bfloat16" and source != "float32":
            # NumPy rounds twice here, through float32, and so may a kernel.
            x = self.with_error(x, tirx.Min(magnitude(x.value), f64(2.0**128)) * f64(2.0**-23))

        def deviation() -> Expr:
            moved = self._deviation(result.value, [x], lambda at: exact.convert(at[0], dtype))
            if ir.is_float(dtype):
                return moved
            return moved + unknown_if(tirx.Not(_stays_within(dtype, x.value, x.bound)))

        result = replace(result, error=self._if_inexact([x], deviation))
        may_underflow = source == F64 and ir.is_float(dtype)
        return self.flushed(result) if may_underflow else result

    def binary(self, kind: type[Expr], a: Bounded, b: Bounded) -> Bounded:
        """Returns the result of the operator whose node class is ``kind``."""
        dtype, value = ir.dtype_of(a.value), self._exact.apply(kind, a.value, b.value)
        result = Bounded(value, None, a.may_be_either_zero or b.may_be_either_zero)
        if kind in operators.COMPARISONS:
            gap = magnitude(tirx.Sub(widened(a.value), widened(b.value)))
            may_flip = tirx.LE(gap, a.bound + b.bound)
            return Bounded(value, self._if_inexact([a, b], lambda: widened(may_flip)))
        if kind in (tirx.Min, tirx.Max) and dtype != "bool":
            return Bounded(value, self._extreme_error(value, a, b), ir.is_float(dtype))
        if ir.is_float(dtype):
            return self._float_result(kind, result, a, b)
        if kind not in (tirx.Add, tirx.Sub, tirx.Mul) or dtype == "bool":
            return self.with_error(result, unknown_unless_exact(error_sum(a.error, b.error)))

        def error() -> Expr:
            spread = product_error(a, b) if kind is tirx.Mul else a.bound + b.bound
            unwrapped = kind(widened(a.value), widened(b.value))
            return tirx.Select(_stays_within(dtype, unwrapped, spread), spread, UNKNOWN)

        return replace(result, error=self._if_inexact([a, b], error))

    def _extreme_error(self, value: Expr, a: Bounded, b: Bounded) -> Expr | None:
        def error() -> Expr:
            is_close = magnitude(tirx.Sub(widened(a.value), widened(b.value))) <= a.bound + b.bound
            winners = tirx.Select(tirx.EQ(value, a.value), a.bound, b.bound)
            clear = tirx.Select(is_nan(value), ZERO, winners)
            return tirx.Select(is_close, tirx.Max(a.bound, b.bound), clear)

        return self._if_inexact([a, b], error)

    def _float_result(self, kind: type[Expr], result: Bounded, a: Bounded, b: Bounded) -> Bounded:
        size = magnitude(result.value)

        def spread() -> Expr:
            if kind in (tirx.Add, tirx.Sub):
                return a.bound + b.bound
            if kind is tirx.Mul:
                return product_error(a, b)
            if kind is tirx.Div:
                least = magnitude(b.value) - b.bound
                return tirx.Select(least > ZERO, (a.bound + b.bound * size) / least, UNKNOWN)
            # These jump, at most once if the dividend's error is small beside an exact divisor.
            apply = partial(self._exact.apply, kind)
            moved = self._deviation(result.value, [a, Bounded(b.value)], lambda at: apply(*at))
            is_tame = tirx.And(tirx.EQ(b.bound, ZERO), f64(4) * a.bound < magnitude(b.value))
            return tirx.Select(is_tame, moved + f64(2) * a.bound, UNKNOWN)

        def error() -> Expr:
            rounded = self._with_rounding(result.value, spread(), 2)
            # An infinite operand settles the result, if the sign of the other is beyond doubt.
            is_settled = tirx.Not(tirx.And(is_finite(a.value), is_finite(b.value)))
            if kind in (tirx.Mul, tirx.Div):
                for x in (a, b):
                    is_settled = tirx.And(is_settled, tirx.Not(magnitude(x.value) <= x.bound))
            elif kind not in (tirx.Add, tirx.Sub):
                return rounded
            return tirx.Select(is_settled, ZERO, rounded)

        if (bound := self._if_inexact([a, b], error)) is not None:
            is_surely_nan = tirx.Or(is_exact_nan(a), is_exact_nan(b))
            result = self.with_error(result, tirx.Select(is_surely_nan, ZERO, bound))
        if kind in (tirx.Div, tirx.FloorDiv) and b.may_be_either_zero:
            is_either = tirx.And(_has_unspecified_sign(b), tirx.Not(is_nan(result.value)))
            result = self.with_error(result, unknown_if(is_either))
        return self.flushed(result)

    def _with_rounding(self, value: Expr, error: Expr, roundings: int) -> Expr:
        """Returns a float's error with that of rounding, or unknown if the float may overflow."""
        dtype, size = ir.dtype_of(value), magnitude(value)
        unit = f64(roundings * roundoff(dtype))
        error = self._code.bind(error * (ONE + unit) + unit * size + smallest_normal(dtype))
        return tirx.Select(size + error <= f64(float_limits(dtype).max), error, UNKNOWN)

    def function(self, name: str, operands: Sequence[Bounded]) -> Bounded:
        """Returns a math function of floats."""
        if name == "fmod":
            return self.binary(tirx.Mod, *operands)
        if name == "fma":
            return self._fused_multiply_add(*operands)
        code, dtype = self._code, ir.dtype_of(operands[0].value)
        apply = partial(operators.function, name)
        precise = code.bind(apply([widened(x.value) for x in operands]))
        is_exact = name in operators.EXACT_FUNCTIONS
        if self._perturbs and not is_exact:
            precise = code.bind(precise * f64(1 + 4 * roundoff(dtype)))
        value = self._exact.convert(precise, dtype)

        def moved() -> Expr:
            x, error = operands[0], self._deviation(precise, operands, apply)
            if name in ("sin", "cos"):
                return x.bound
            if name == "sqrt":
                return self._with_rounding(value, error, 2)
            # The extremes of an operand say nothing about a pole that lies between them.
            if name == "tan":
                distance = magnitude(operators.libm("cos", widened(x.value)))
                return error + unknown_if(distance <= x.bound)
            is_at_zero = tirx.And(x.bound > ZERO, magnitude(x.value) <= x.bound)
            if name == "pow":
                return error + unknown_if(tirx.And(is_at_zero, widened(operands[1].value) < ONE))
            return error

        error = self._if_inexact(operands, moved)
        result = Bounded(value, error, any(x.may_be_either_zero for x in operands))
        if not is_exact and not self._perturbs:
            result = Bounded(value, code.bind(self._function_error(name, precise, result)))
        if name in _SEES_SIGN_OF_ZERO:
            signed = operands[-1:] if name == "copysign" else operands
            doubts = [_has_unspecified_sign(x) for x in signed if x.may_be_either_zero]
            doubts += [is_nan(operands[1].value)] if name == "copysign" else []
            result = self.with_error(result, *map(unknown_if, doubts))
        return result

    def _function_error(self, name: str, precise: Expr, result: Bounded) -> Expr:
        dtype, error = ir.dtype_of(result.value), result.bound
        if name not in _NO_CANCELLATION:
            error = error + f64(_CANCELLING_ROUNDINGS * roundoff(dtype))
        error = self._with_rounding(result.value, error, _FUNCTION_ROUNDINGS)
        # NaN, and a result that is far beyond the largest float, are exact if the operands are.
        is_beyond = tirx.Not(magnitude(precise) * f64(0.5) <= f64(float_limits(dtype).max))
        return tirx.Select(is_beyond, unknown_unless_exact(result.bound), error)

    def _fused_multiply_add(self, a: Bounded, b: Bounded, c: Bounded) -> Bounded:
        operands, value = (
            (a, b, c),
            self._code.bind(operators.libm("fma", a.value, b.value, c.value)),
        )

        def error() -> Expr:
            rounded = self._with_rounding(value, error_sum(product_error(a, b), c.bound), 2)
            # NaN or an infinity settles the result wherever it settles the unfused one.
            unfused = self.binary(tirx.Add, self.binary(tirx.Mul, a, b), c)
            are_finite = tirx.all(*(is_finite(x.value) for x in operands))
            return tirx.Select(are_finite, rounded, unknown_unless_exact(unfused.bound))

        is_either_zero = any(x.may_be_either_zero for x in operands)
        return self.flushed(Bounded(value, self._if_inexact(operands, error), is_either_zero))

    def classify(self, name: str, x: Bounded) -> Bounded:
        """Returns ``isnan``, ``isinf`` or ``isfinite``, which no finite error can change."""
        wide = self._code.bind(widened(x.value))
        tests = {"isnan": is_nan(wide), "isfinite": is_finite(wide)}
        value = self._code.bind(tests.get(name, tirx.EQ(magnitude(wide), UNKNOWN)))
        return Bounded(value, self._if_inexact([x], lambda: ZERO))

    def reinterpret(self, x: Bounded, source: str, dtype: str) -> Bounded:
        x = self.convert(x, source)
        result = Bounded(self._exact.reinterpret(x.value, source, dtype))
        result = self.with_error(result, unknown_unless_exact(x.error))
        if ir.is_float(source):
            is_unspecified = tirx.Or(is_nan(x.value), _has_unspecified_sign(x))
            result = self.with_error(result, unknown_if(is_unspecified))
        return self.flushed(result) if ir.is_float(dtype) else result
