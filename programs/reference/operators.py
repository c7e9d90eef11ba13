"""What each operator computes, as docs/semantics.md states it, in plain scalar code.

Kernels get the same rules from the lowering passes. These are written apart from those, so that a
fault in a pass cannot hide in both. They build nodes directly, because Python's operators on TVM's
expressions fold ``x * 0``, and they use only instructions that LLVM defines for all operands.

Values are held in their register type. Operands must be cheap, since most are used several times.
"""

import math
from collections.abc import Sequence
from typing import SupportsFloat

from tvm import tirx

from .. import ir
from ..dtypes import float_limits, numpy_type
from ..ir import Expr
from .emitter import Emitter

F64 = "float64"
COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
EXACT_FUNCTIONS = ("fabs", "floor", "ceil", "trunc", "round", "nearbyint", "copysign", "sqrt")
"""Their results are specified bit for bit."""


def _differ(a: Expr, b: Expr) -> Expr:
    """TVM cannot compile ``!=`` on bools."""
    return tirx.Select(a, tirx.Not(b), b)


_ON_BOOL = {
    **dict.fromkeys((tirx.Add, tirx.Max, tirx.BitwiseOr), tirx.Or),
    **dict.fromkeys((tirx.Mul, tirx.Min, tirx.BitwiseAnd), tirx.And),
    **dict.fromkeys((tirx.Sub, tirx.BitwiseXor), _differ),
}


def register_type(dtype: str) -> str:
    """The type in which values of a type are computed: float32 for the 16-bit floats."""
    return "float32" if dtype.endswith("float16") else dtype


def f64(number: SupportsFloat) -> Expr:
    return tirx.const(float(number), F64)


def _like(expr: Expr, number: float) -> Expr:
    return tirx.const(number, ir.dtype_of(expr))


def _bits(dtype: str) -> int:
    return 8 * numpy_type(dtype).itemsize


def widened(value: Expr) -> Expr:
    """Returns any value as a float64."""
    is_bool = ir.dtype_of(value) == "bool"
    return tirx.Select(value, f64(1), f64(0)) if is_bool else ir.cast(value, F64)


def magnitude(value: Expr) -> Expr:
    return tirx.abs(widened(value))


def is_nan(value: Expr) -> Expr:
    return tirx.Not(tirx.EQ(value, value))


def is_finite(value: Expr) -> Expr:
    return tirx.LT(magnitude(value), f64(math.inf))


def is_nonzero(value: Expr) -> Expr:
    """True of NaN too, unlike TVM's ``!=``."""
    return tirx.Not(tirx.EQ(value, _like(value, 0)))


def libm(name: str, *operands: Expr) -> Expr:
    dtype = ir.dtype_of(operands[0])
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *operands)


def function(name: str, operands: Sequence[Expr]) -> Expr:
    """Returns a math function of float64 operands."""
    x = operands[0]
    if name == "sigmoid":
        return tirx.Div(f64(1), tirx.Add(f64(1), libm("exp", tirx.Mul(x, f64(-1)))))
    if name == "rsqrt":
        return tirx.Div(f64(1), libm("sqrt", x))
    if name == "exp10":
        return libm("pow", f64(10), x)
    return libm("nearbyint" if name == "round" else name, *operands)


def wrapping(kind: type[Expr], a: Expr, b: Expr) -> Expr:
    """Returns an integer ``+``, ``-`` or ``*`` that wraps, which TVM's own may not."""
    dtype = ir.dtype_of(a)
    signed, wide = dtype.removeprefix("u"), f"int{2 * _bits(dtype)}"
    return tirx.Cast(dtype, kind(*(tirx.Cast(wide, ir.cast(x, signed)) for x in (a, b))))


class Operators:
    """Emits the operations that take more than one expression."""

    def __init__(self, code: Emitter, zero: Expr) -> None:
        """``zero`` is an int64 that is 0, and that the compiler cannot know to be."""
        self._bind, self._zero = code.bind, zero

    def apply(self, kind: type[Expr], a: Expr, b: Expr) -> Expr:
        """Returns the result of the binary operator whose node class is ``kind``."""
        dtype = ir.dtype_of(a)
        if dtype == "bool":
            if kind in _ON_BOOL:
                return _ON_BOOL[kind](a, b)
            result = self.apply(kind, *(self.convert(x, "uint8") for x in (a, b)))
            return self.convert(result, "bool")
        if kind in COMPARISONS:
            result = tirx.Not(tirx.EQ(a, b)) if kind is tirx.NE else kind(a, b)
        elif ir.is_float(dtype):
            result = self._on_floats(kind, a, b)
        elif kind in (tirx.Add, tirx.Sub, tirx.Mul):
            result = wrapping(kind, a, b)
        elif kind in ir.DIVISIONS:
            result = self._divide_integers(kind, a, b)
        elif kind in (tirx.LShift, tirx.RShift):
            result = self._shift(kind, a, b)
        else:
            result = kind(a, b)
        return self._bind(result)

    def _on_floats(self, kind: type[Expr], a: Expr, b: Expr) -> Expr:
        dtype = ir.dtype_of(a)
        if kind is tirx.Mul:
            # LLVM would fuse the product into an add, unless its bits take this detour.
            integer = dtype.replace("float", "int")
            bits = tirx.reinterpret(integer, tirx.Mul(a, b))
            return tirx.reinterpret(dtype, tirx.BitwiseXor(bits, ir.cast(self._zero, integer)))
        if kind in (tirx.Max, tirx.Min):
            wins = tirx.GT(a, b) if kind is tirx.Max else tirx.LT(a, b)
            return tirx.Select(tirx.Or(wins, is_nan(a)), a, b)
        if kind is tirx.Mod:
            return libm("fmod", a, b)
        if kind in (tirx.FloorDiv, tirx.FloorMod):
            return self._floor_divide_floats(kind, a, b)
        return kind(a, b)

    def _floor_divide_floats(self, kind: type[Expr], a: Expr, b: Expr) -> Expr:
        """NumPy's ``floor_divide`` and ``remainder``, which both start from the exact ``fmod``."""
        zero, one, rest = _like(a, 0), _like(a, 1), self._bind(libm("fmod", a, b))
        steps_down = tirx.And(is_nonzero(rest), _differ(tirx.LT(rest, zero), tirx.LT(b, zero)))
        if kind is tirx.FloorMod:
            kept = tirx.Select(is_nonzero(rest), rest, libm("copysign", zero, b))
            return tirx.Select(steps_down, tirx.Add(rest, b), kept)
        near = tirx.Div(tirx.Sub(a, rest), b)
        near = self._bind(tirx.Select(steps_down, tirx.Sub(near, one), near))
        whole = self._bind(libm("floor", near))
        is_short = tirx.GT(tirx.Sub(near, whole), _like(a, 0.5))
        whole = tirx.Select(is_short, tirx.Add(whole, one), whole)
        whole = tirx.Select(is_nonzero(near), whole, libm("copysign", zero, tirx.Div(a, b)))
        return tirx.Select(is_nonzero(b), whole, tirx.Div(a, b))

    def _divide_integers(self, kind: type[Expr], a: Expr, b: Expr) -> Expr:
        zero, one, is_signed = _like(a, 0), _like(a, 1), ir.dtype_of(a).startswith("int")
        negates = tirx.EQ(b, _like(a, -1)) if is_signed else tirx.const(False, "bool")
        divisor = self._bind(tirx.Select(tirx.Or(tirx.EQ(b, zero), negates), one, b))
        rest = self._bind(tirx.Mod(a, divisor))
        steps_down = tirx.And(is_nonzero(rest), _differ(tirx.LT(rest, zero), tirx.LT(b, zero)))
        if kind in (tirx.Mod, tirx.FloorMod):
            floored = tirx.Select(steps_down, wrapping(tirx.Add, rest, b), rest)
            return rest if kind is tirx.Mod else floored
        quotient = self._bind(tirx.Div(a, divisor))
        if kind is tirx.FloorDiv:
            quotient = tirx.Select(steps_down, wrapping(tirx.Sub, quotient, one), quotient)
        quotient = tirx.Select(negates, wrapping(tirx.Sub, zero, a), quotient)
        return tirx.Select(is_nonzero(b), quotient, zero)

    def _shift(self, kind: type[Expr], a: Expr, b: Expr) -> Expr:
        dtype = ir.dtype_of(a)
        fits = tirx.And(tirx.GE(b, _like(b, 0)), tirx.LT(b, _like(b, _bits(dtype))))
        count = ir.cast(tirx.Select(fits, b, _like(b, _bits(dtype) - 1)), dtype)
        keeps_sign = kind is tirx.RShift and dtype.startswith("int")
        return kind(a, count) if keeps_sign else tirx.Select(fits, kind(a, count), _like(a, 0))

    def count_bits(self, name: str, value: Expr, dtype: str) -> Expr:
        """Returns ``popcount`` or ``clz``, as ``dtype``."""
        width = _bits(ir.dtype_of(value))
        bits = self._bind(ir.cast(ir.cast(value, f"uint{width}"), "uint64"))
        if name == "popcount":
            return ir.cast(tirx.popcount(bits), dtype)
        for distance in (1, 2, 4, 8, 16, 32):
            bits = self._bind(tirx.BitwiseOr(bits, tirx.RShift(bits, _like(bits, distance))))
        return ir.cast(tirx.Sub(_like(bits, width), tirx.popcount(bits)), dtype)

    def convert(self, value: Expr, dtype: str) -> Expr:
        """Returns a value after a cast to ``dtype``, or a store as that type."""
        source = ir.dtype_of(value)
        if source == dtype:
            return value
        if source == "bool":
            result = tirx.Select(value, *(tirx.const(n, register_type(dtype)) for n in (1, 0)))
        elif dtype == "bool":
            result = is_nonzero(value)
        elif dtype != register_type(dtype):
            result = self._round_to_16_bits(self._bind(widened(value)), dtype)
        elif ir.is_float(source) and not ir.is_float(dtype):
            result = self._truncate(self._bind(widened(value)), dtype)
        else:
            result = tirx.Cast(dtype, value)
        return self._bind(result)

    def _round_to_16_bits(self, value: Expr, dtype: str) -> Expr:
        """Rounds a float64 by adding, and taking away, a number whose ulp is that of the result."""
        limits, size = float_limits(dtype), self._bind(magnitude(value))
        capped = tirx.Min(tirx.Max(size, f64(limits.smallest_normal)), f64(limits.max))
        exponent = tirx.RShift(tirx.reinterpret("int64", capped), tirx.const(52, "int64"))
        exponent = tirx.Add(exponent, tirx.const(52 - int(limits.nmant), "int64"))
        large = self._bind(tirx.reinterpret(F64, tirx.LShift(exponent, tirx.const(52, "int64"))))
        rounded = self._bind(tirx.Sub(tirx.Add(size, large), large))
        rounded = tirx.Select(tirx.GT(rounded, f64(limits.max)), f64(math.inf), rounded)
        return tirx.Cast("float32", libm("copysign", rounded, value))

    def _truncate(self, value: Expr, dtype: str) -> Expr:
        carrier = "int64" if dtype in ("uint32", "int64", "uint64") else "int32"
        limit = 2.0 ** (_bits(carrier) - 1)
        if dtype == "uint64":
            is_past_int64 = tirx.And(tirx.GE(value, f64(limit)), tirx.LT(value, f64(2 * limit)))
            value = self._bind(tirx.Select(is_past_int64, tirx.Sub(value, f64(2 * limit)), value))
        fitted = tirx.Select(tirx.LT(magnitude(value), f64(limit)), value, f64(-limit))
        return ir.cast(tirx.Cast(carrier, fitted), dtype)

    def reinterpret(self, value: Expr, source: str, dtype: str) -> Expr:
        """Returns the ``dtype`` that has the bits of a value, which is exact in ``source``."""
        sixteen = tirx.const(16, "uint32")
        if source == "bfloat16":
            value = tirx.Cast("uint16", tirx.RShift(tirx.reinterpret("uint32", value), sixteen))
        elif source == "float16":
            value = tirx.Cast(source, value)
        if dtype == "bfloat16":
            bits = tirx.Cast("uint32", tirx.reinterpret("uint16", value))
            return self._bind(tirx.reinterpret("float32", tirx.LShift(bits, sixteen)))
        return self._bind(ir.cast(tirx.reinterpret(dtype, value), register_type(dtype)))
