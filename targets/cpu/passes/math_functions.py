"""``exp``, ``log``, ``erf`` and ``tanh`` as plain arithmetic, so that they run on whole vectors.

The C library's versions take one lane at a time. docs/tuning.md states the errors of these.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.ir import Expr, Stmt

from ...passes.polynomials import LN2_PARTS, erf_over_root, fit, powers, tanh_over_root


def _exp_remainder(x: float) -> float:
    return sum(x**n / math.factorial(n + 2) for n in range(20))


def _log_remainder(square: float) -> float:
    return sum(2 * square**n / (2 * n + 3) for n in range(20))


def _log_erfc(x: float) -> float:
    return math.log(math.erfc(x))


def _erfc_weight(x: float) -> float:
    return float(math.erfc(x) ** 0.75)


class _Formulas:
    """Builds one call's expression. A value that is used twice gets a name."""

    def __init__(self, dtype: str) -> None:
        self._dtype, self._is_double = dtype, dtype == "float64"
        self._word = "uint64" if self._is_double else "uint32"
        self._limits = np.finfo(dtype)
        self._digits, self._bias = int(self._limits.nmant), int(self._limits.maxexp) - 1
        self._names: list[tuple[Expr, Expr]] = []

    def of(self, function: str, argument: Expr) -> Expr:
        result = getattr(self, function)(self._named(argument))
        for var, value in reversed(self._names):
            result = tirx.Let(var, value, result)
        return result

    def _named(self, value: Expr) -> Expr:
        self._names.append((tirx.Var("t", ir.dtype_of(value)), value))
        return self._names[-1][0]

    def _number(self, value: float) -> Expr:
        return tirx.const(float(value), self._dtype)

    def _mask(self, value: int) -> Expr:
        return tirx.const(value, self._word)

    def _bits(self, x: Expr) -> Expr:
        return self._named(tirx.reinterpret(self._word, x))

    def _float(self, bits: Expr) -> Expr:
        return tirx.reinterpret(self._dtype, bits)

    def _times_plus(self, a: Expr, b: Expr | float, c: Expr | float) -> Expr:
        return tirx.Add(tirx.Mul(a, ir.cast(b, self._dtype)), ir.cast(c, self._dtype))

    def _horner(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        total = self._number(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self._times_plus(total, x, float(coefficient))
        return total

    def _powers(
        self, function: Callable[[float], float], low: float, high: float, degrees: tuple[int, int]
    ) -> list[float]:
        """Near zero, plain powers of the argument lose no precision."""
        return powers(fit(function, low, high, degrees[self._is_double]))

    def _clamped(self, x: Expr, low: float | None, high: float) -> Expr:
        """A NaN stays one."""
        if low is not None:
            x = self._named(tirx.Select(self._number(low) > x, self._number(low), x))
        return self._named(tirx.Select(self._number(high) < x, self._number(high), x))

    def _with_sign_of(self, size: Expr, x: Expr) -> Expr:
        top = self._mask(self._limits.bits - 1)
        return self._float(self._bits(size) | (self._bits(x) >> top << top))

    def _exp_parts(self, x: Expr, bias: int) -> tuple[Expr, Expr]:
        """A value near 1, and a word whose low bits are the biased power of 2 that it lacks."""
        # Adding this rounds to a whole number.
        magic = 1.5 * 2.0**self._digits + bias
        shifted = self._named(self._times_plus(x, 1 / math.log(2), magic))
        count = self._named(tirx.Sub(shifted, self._number(magic)))
        for part in LN2_PARTS:
            x = self._named(self._times_plus(count, -part, x))
        series = [1, 1, *self._powers(_exp_remainder, -0.347, 0.347, (4, 9))]
        return self._horner(x, series), self._bits(shifted)

    def _moderate_exp(self, x: Expr) -> Expr:
        near_one, power = self._exp_parts(self._named(x), self._bias)
        return near_one * self._float(power << self._mask(self._digits))

    def exp(self, x: Expr) -> Expr:
        x = self._clamped(x, *((-746, 710) if self._is_double else (-104, 89)))
        near_one, power = self._exp_parts(x, 2 * self._bias)
        # In two steps, since the power alone may be too large or too small for a float.
        exponent = self._mask(2 * self._bias + 1 << self._digits)
        half = self._named(power << self._mask(self._digits - 1) & exponent)
        rest = (power << self._mask(self._digits)) - half
        return near_one * self._float(half) * self._float(rest)

    def sigmoid(self, x: Expr) -> Expr:
        return self._number(1) / (self.exp(self._named(self._number(0) - x)) + self._number(1))

    def tanh(self, x: Expr) -> Expr:
        square, size = self._named(x * x), self._clamped(self._named(tirx.abs(x)), None, 20)
        near = x * self._horner(square, self._powers(tanh_over_root, 0, 0.4, (5, 12)))
        far = self._number(1) - self._number(2) / (
            self._moderate_exp(size + size) + self._number(1)
        )
        return tirx.Select(square >= self._number(0.4), self._with_sign_of(far, x), near)

    def erf(self, x: Expr) -> Expr:
        limit, degree = (6, 20) if self._is_double else (4, 7)
        square, size = self._named(x * x), self._clamped(self._named(tirx.abs(x)), None, limit)
        near = x * self._horner(square, self._powers(erf_over_root, 0, 1, (6, 12)))
        # In powers of the distance from 1, rounding is least where it would count the most.
        series = powers(fit(_log_erfc, 1, limit, degree, _erfc_weight), origin=1)
        beyond = self._named(tirx.Sub(size, self._number(1)))
        missing = self._moderate_exp(self._horner(beyond, series))
        far = self._with_sign_of(self._number(1) - missing, x)
        return tirx.Select(square >= self._number(1), far, near)

    def log(self, x: Expr) -> Expr:
        is_tiny = x < self._number(2.0 ** (1 - self._bias))
        normal = self._bits(tirx.Select(is_tiny, x * self._number(2.0**self._digits), x))
        # The fraction is taken from sqrt(1/2) up to sqrt(2), so that it is near 1.
        one, root = (int(np.array(v, self._dtype).view(self._word)) for v in (1, 0.5**0.5))
        bits = self._named(
            (normal & self._mask(2 ** (self._limits.bits - 1) - 1)) + self._mask(one - root)
        )
        fraction = self._float((bits & self._mask(2**self._digits - 1)) + self._mask(root))
        biased = ir.cast(ir.cast(bits >> self._mask(self._digits), "int32"), self._dtype)
        bias = tirx.Select(
            is_tiny, self._number(self._bias + self._digits), self._number(self._bias)
        )
        power, excess = self._named(biased - bias), self._named(fraction - self._number(1))
        ratio = self._named(excess / (excess + self._number(2)))
        square = self._named(ratio * ratio)
        rest = square * self._horner(square, self._powers(_log_remainder, 0, 0.0295, (2, 6)))
        small = self._times_plus(ratio, rest - excess, power * self._number(LN2_PARTS[1]))
        usual = self._times_plus(power, LN2_PARTS[0], small + excess)
        zero, infinity = self._number(0), self._number(math.inf)
        edge = tirx.Select(tirx.EQ(x, zero), self._number(-math.inf), self._number(math.nan))
        return tirx.Select(x > zero, tirx.Select(x < infinity, usual, x), edge)


INSTRUCTIONS = {"exp": 16, "sigmoid": 24, "tanh": 32, "erf": 36, "log": 32}
"""About how many each takes."""


def with_vector_functions(body: Stmt) -> Stmt:
    def rule(call: Expr) -> Expr:
        name, dtype = ir.call_name(call), ir.dtype_of(call)
        if name not in INSTRUCTIONS or dtype not in ("float32", "float64"):
            return call
        return _Formulas(dtype).of(name, call.args[0])

    return ir.rewrite(body, ir.Call, rule)
