"""Expands ``exp``, ``log``, ``erf``, ``tanh`` and ``sigmoid`` into arithmetic that vectorizes.

Before::

    y = exp(x)

After, in outline::

    n = round(x / ln2)
    y = polynomial(x - n * ln2) * reinterpret_as_float((n + bias) << mantissa_bits)

The C library's versions take one lane at a time. docs/tuning.md states the errors of ours.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.ir import Expr, Stmt

from ...passes.polynomials import (
    LN2_PARTS,
    erf_over_root,
    fit_polynomial,
    power_coefficients,
    tanh_over_root,
)
from .integer_operators import wrapping


def _exp_remainder(x: float) -> float:
    """Returns ``(exp(x) - 1 - x) / x**2``, by a series that has no cancellation near zero."""
    return sum(x**n / math.factorial(n + 2) for n in range(20))


def _log_remainder(square: float) -> float:
    """Returns ``(2 * atanh(r) / r - 2) / r**2`` as a function of ``r**2``."""
    return sum(2 * square**n / (2 * n + 3) for n in range(20))


def _log_erfc(x: float) -> float:
    return math.log(math.erfc(x))


def _erfc_weight(x: float) -> float:
    """Weights the fit of ``log(erfc(x))``, whose error matters less as erfc gets smaller."""
    return float(math.erfc(x) ** 0.75)


class _FormulaBuilder:
    """Builds the expression for one call. Each public formula is named after its function.

    ``_digits`` is the number of mantissa bits, and ``_bias`` is the bias of the exponent.
    """

    def __init__(self, dtype: str) -> None:
        self._dtype, self._is_double = dtype, dtype == "float64"
        self._uint_type = "uint64" if self._is_double else "uint32"
        self._limits = np.finfo(dtype)
        self._digits, self._bias = int(self._limits.nmant), int(self._limits.maxexp) - 1
        self._bindings: list[tuple[Expr, Expr]] = []

    def expand(self, function: str, argument: Expr) -> Expr:
        """Returns the formula for ``function(argument)``, inside its ``Let`` bindings."""
        result = getattr(self, function)(self._let(argument))
        for var, value in reversed(self._bindings):
            result = tirx.Let(var, value, result)
        return result

    def _let(self, value: Expr) -> Expr:
        """Binds a value to a variable, so that it is computed once however often it is used."""
        self._bindings.append((tirx.Var("t", ir.dtype_of(value)), value))
        return self._bindings[-1][0]

    def _const(self, value: float) -> Expr:
        return tirx.const(float(value), self._dtype)

    def _uint(self, value: int) -> Expr:
        return tirx.const(value, self._uint_type)

    def _bits(self, x: Expr) -> Expr:
        return self._let(tirx.reinterpret(self._uint_type, x))

    def _float(self, bits: Expr) -> Expr:
        return tirx.reinterpret(self._dtype, bits)

    def _mul_add(self, a: Expr, b: Expr | float, c: Expr | float) -> Expr:
        return tirx.Add(tirx.Mul(a, ir.cast(b, self._dtype)), ir.cast(c, self._dtype))

    def _horner(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        total = self._const(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self._mul_add(total, x, float(coefficient))
        return total

    def _coefficients(
        self, function: Callable[[float], float], low: float, high: float, degrees: tuple[int, int]
    ) -> list[float]:
        """Returns a fit in plain powers of the argument, which lose no precision near zero.

        ``degrees`` holds the degree for float32, then that for float64.
        """
        return power_coefficients(fit_polynomial(function, low, high, degrees[self._is_double]))

    def _clamped(self, x: Expr, low: float | None, high: float) -> Expr:
        """Returns ``x`` clamped to a range. A NaN passes through."""
        if low is not None:
            x = self._let(tirx.Select(self._const(low) > x, self._const(low), x))
        return self._let(tirx.Select(self._const(high) < x, self._const(high), x))

    def _with_sign_of(self, magnitude: Expr, x: Expr) -> Expr:
        top = self._uint(self._limits.bits - 1)
        return self._float(self._bits(magnitude) | (self._bits(x) >> top << top))

    def _exp_parts(self, x: Expr, bias: int) -> tuple[Expr, Expr]:
        """Splits ``exp(x)`` into ``near_one * 2**n``.

        Returns ``near_one``, and an integer whose low bits are ``n + bias``.
        """
        # Adding this constant rounds to an integer, which lands in the mantissa's low bits.
        magic = 1.5 * 2.0**self._digits + bias
        shifted = self._let(self._mul_add(x, 1 / math.log(2), magic))
        count = self._let(tirx.Sub(shifted, self._const(magic)))
        for part in LN2_PARTS:
            x = self._let(self._mul_add(count, -part, x))
        series = [1, 1, *self._coefficients(_exp_remainder, -0.347, 0.347, (4, 9))]
        return self._horner(x, series), self._bits(shifted)

    def _exp_in_range(self, x: Expr) -> Expr:
        """Returns ``exp(x)`` for an ``x`` whose result is known to be a normal number."""
        near_one, power = self._exp_parts(self._let(x), self._bias)
        return near_one * self._float(power << self._uint(self._digits))

    def exp(self, x: Expr) -> Expr:
        x = self._clamped(x, *((-746, 710) if self._is_double else (-104, 89)))
        near_one, power = self._exp_parts(x, 2 * self._bias)
        # Scale by two factors, since 2**n alone may be too large or too small for a float.
        exponent = self._uint(2 * self._bias + 1 << self._digits)
        half = self._let(power << self._uint(self._digits - 1) & exponent)
        rest = wrapping(tirx.Sub, power << self._uint(self._digits), half)
        return near_one * self._float(half) * self._float(rest)

    def sigmoid(self, x: Expr) -> Expr:
        # With an exponent that is never positive, nothing overflows where the result is tiny.
        small, one = self._let(self.exp(self._let(-tirx.abs(x)))), self._const(1)
        return tirx.Select(x < self._const(0), small, one) / (small + one)

    def tanh(self, x: Expr) -> Expr:
        square, size = self._let(x * x), self._clamped(self._let(tirx.abs(x)), None, 20)
        near = x * self._horner(square, self._coefficients(tanh_over_root, 0, 0.4, (5, 12)))
        far = self._const(1) - self._const(2) / (self._exp_in_range(size + size) + self._const(1))
        return tirx.Select(square >= self._const(0.4), self._with_sign_of(far, x), near)

    def erf(self, x: Expr) -> Expr:
        limit, degree = (6, 20) if self._is_double else (4, 7)
        square, size = self._let(x * x), self._clamped(self._let(tirx.abs(x)), None, limit)
        near = x * self._horner(square, self._coefficients(erf_over_root, 0, 1, (6, 12)))
        # Expand around 1, where erfc is largest and so rounding errors matter the most.
        series = power_coefficients(
            fit_polynomial(_log_erfc, 1, limit, degree, _erfc_weight), origin=1
        )
        beyond = self._let(tirx.Sub(size, self._const(1)))
        erfc = self._exp_in_range(self._horner(beyond, series))
        far = self._with_sign_of(self._const(1) - erfc, x)
        return tirx.Select(square >= self._const(1), far, near)

    def log(self, x: Expr) -> Expr:
        is_tiny = x < self._const(2.0 ** (1 - self._bias))
        normal = self._bits(tirx.Select(is_tiny, x * self._const(2.0**self._digits), x))
        # The fraction is taken from sqrt(1/2) up to sqrt(2), so that it is near 1.
        one, root = (int(np.array(v, self._dtype).view(self._uint_type)) for v in (1, 0.5**0.5))
        bits = self._let(
            (normal & self._uint(2 ** (self._limits.bits - 1) - 1)) + self._uint(one - root)
        )
        fraction = self._float((bits & self._uint(2**self._digits - 1)) + self._uint(root))
        biased = ir.cast(ir.cast(bits >> self._uint(self._digits), "int32"), self._dtype)
        bias = tirx.Select(is_tiny, self._const(self._bias + self._digits), self._const(self._bias))
        power, offset = self._let(biased - bias), self._let(fraction - self._const(1))
        ratio = self._let(offset / (offset + self._const(2)))
        square = self._let(ratio * ratio)
        rest = square * self._horner(square, self._coefficients(_log_remainder, 0, 0.0295, (2, 6)))
        small = self._mul_add(ratio, rest - offset, power * self._const(LN2_PARTS[1]))
        usual = self._mul_add(power, LN2_PARTS[0], small + offset)
        zero, infinity = self._const(0), self._const(math.inf)
        edge = tirx.Select(tirx.EQ(x, zero), self._const(-math.inf), self._const(math.nan))
        return tirx.Select(x > zero, tirx.Select(x < infinity, usual, x), edge)


SINGLE_INSTRUCTIONS = frozenset(
    """
    if_then_else fabs floor ceil trunc nearbyint round sqrt rsqrt fma reinterpret isnan
    bitwise_and bitwise_or bitwise_xor bitwise_not shift_left shift_right
    """.split()
)
"""The calls that take about one instruction, on a scalar or on a vector."""
INSTRUCTION_COUNTS = {"exp": 16, "sigmoid": 24, "tanh": 32, "erf": 36, "log": 32}
"""The functions that this pass expands, and about how many instructions each one takes."""


def with_vector_functions(body: Stmt) -> Stmt:
    """Replaces each float32 or float64 call of these functions by its formula."""

    def rule(call: Expr) -> Expr:
        name, dtype = ir.call_name(call), ir.dtype_of(call)
        if name not in INSTRUCTION_COUNTS or dtype not in ("float32", "float64"):
            return call
        return _FormulaBuilder(dtype).expand(name, call.args[0])

    return ir.rewrite(body, ir.Call, rule)
