"""TVMScript's operators, built as they are written.

TVM's own fold ``x * 0.0`` to 0, which is wrong for NaN, and refuse much that has a meaning here,
such as ``x // 0`` or ``x % y`` on floats. They are still used wherever they are right, because
their folding and type promotion are part of every program's key.
"""

import math
import operator
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import tvm
from tvm import tirx
from tvm.script import tirx as script

from .. import ir
from ..dtypes import SUPPORTED, numpy_type
from ..ir import Expr

Operand: TypeAlias = Expr | int | float

_FLOAT32_MAX = float(np.finfo("float32").max)
_SHIFTS = (tirx.LShift, tirx.RShift)
_TVM_OPERATORS: dict[type, Callable[[Operand, Operand], Expr]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Div: tirx.div,
    tirx.Mod: tirx.truncmod,
    tirx.FloorDiv: tirx.floordiv,
    tirx.FloorMod: tirx.floormod,
    tirx.Min: script.min,
    tirx.Max: script.max,
    tirx.LShift: operator.lshift,
    tirx.RShift: operator.rshift,
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
}


def is_scalar(value: object) -> bool:
    """Whether a value is an expression of one of the supported types."""
    return tvm.ir.is_prim_expr(value) and ir.dtype_of(value) in SUPPORTED


def are_operands(*values: object) -> bool:
    """Whether the values are scalar expressions or numbers, with at least one expression."""
    expressions = [value for value in values if not isinstance(value, int | float)]
    return bool(expressions) and all(map(is_scalar, expressions))


def widened(value: Operand) -> Operand:
    """Returns a number that TVM's conversions cannot hold as a constant of a 64-bit type."""
    if isinstance(value, float) and _FLOAT32_MAX < abs(value) < math.inf:
        return tirx.FloatImm("float64", value)
    if isinstance(value, int) and 2**63 <= value < 2**64:
        return tirx.IntImm("uint64", value)
    return value


def _as_expression(value: Operand) -> Expr:
    value = widened(value)
    if isinstance(value, float):
        return tirx.FloatImm("float32", value)
    return tirx.const(value) if isinstance(value, int) else value


def _is_constant(expr: Expr) -> bool:
    return isinstance(expr, tirx.IntImm | tirx.FloatImm)


def _fits(value: float, dtype: str) -> bool:
    """Whether a number is within a type's range."""
    if dtype == "bool":
        return value in (0, 1)
    if ir.is_float(dtype):
        limit = {"float16": 65504.0, "float64": math.inf}.get(dtype, _FLOAT32_MAX)
        return abs(value) <= limit or not math.isfinite(value)
    return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _promoted(expr: Expr, dtype: str) -> Expr:
    """Converts an operand as TVM does, except that it folds no constant that would not fit."""
    if ir.dtype_of(expr) == dtype:
        return expr
    if _is_constant(expr) and _fits(expr.value, dtype):
        is_float = ir.is_float(dtype)
        return (
            tirx.FloatImm(dtype, float(expr.value))
            if is_float
            else tirx.IntImm(dtype, int(expr.value))
        )
    return tirx.Cast(dtype, expr)


def matched(a: Operand, b: Operand) -> tuple[Expr, Expr]:
    """Returns two operands in the one type that TVM's promotion gives them."""
    a, b = _as_expression(a), _as_expression(b)
    if ir.dtype_of(a) == ir.dtype_of(b):
        return a, b
    dtype = ir.dtype_of(tirx.Var("a", ir.dtype_of(a)) + tirx.Var("b", ir.dtype_of(b)))
    return _promoted(a, dtype), _promoted(b, dtype)


def _is_mishandled(kind: type, a: Expr, b: Expr) -> bool:
    """Whether TVM's operator would refuse these operands, or fold them to a wrong value."""
    dtype = ir.dtype_of(a)
    x, y = (operand.value if _is_constant(operand) else None for operand in (a, b))
    are_constant = x is not None and y is not None
    if kind in ir.DIVISIONS and y == 0 and dtype != "bool":
        return True
    if ir.is_float(dtype):
        if kind in (tirx.Min, tirx.Max):
            return are_constant and (math.isnan(a.value) or math.isnan(b.value))
        if kind is tirx.Sub and y == 0 and math.copysign(1, b.value) > 0:
            return False
        if kind in (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div):
            return 0 in (x, y) and not (are_constant and dtype in ("float32", "float64"))
        return kind in ir.DIVISIONS
    if dtype == "bool":
        return are_constant and kind in (tirx.Add, tirx.Sub, tirx.Mul)
    if kind in _SHIFTS and y is not None and not 0 <= y < numpy_type(dtype).itemsize * 8:
        return True
    if kind is tirx.LShift and are_constant:
        return not _fits(a.value << b.value, dtype)
    return kind is tirx.Sub and are_constant and dtype.startswith("u") and a.value < b.value


def binary(kind: type, a: Operand, b: Operand) -> Expr:
    """Returns the operation that a node class such as ``tirx.Add`` stands for."""
    if kind in (*_SHIFTS, tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor):
        # Unlike the others, these operators give a number the type of the other operand.
        a, b = _typed_like(a, b), _typed_like(b, a)
    a, b = matched(a, b)
    if not _is_mishandled(kind, a, b):
        return _TVM_OPERATORS[kind](a, b)
    # TVM's printer tries the operator too. A cast to its own type hides a constant from it.
    is_refused = _is_constant(b) and (kind is tirx.Div or not ir.is_float(ir.dtype_of(b)))
    return kind(a, tirx.Cast(ir.dtype_of(b), b) if is_refused else b)


def _typed_like(value: Operand, other: Operand) -> Operand:
    """Gives a number the type of the other operand, if it is an expression whose type holds it."""
    if not isinstance(value, int | float) or isinstance(other, int | float):
        return value
    dtype = ir.dtype_of(other)
    if not _fits(value, dtype) or (isinstance(value, float) and not ir.is_float(dtype)):
        return value
    return _promoted(_as_expression(value), dtype)


def compared(a: Operand, b: Operand) -> tuple[Expr, Expr]:
    """Returns the operands of a comparison in one type."""
    return matched(_typed_like(a, b), _typed_like(b, a))


def negative(x: Expr) -> Expr:
    is_unsigned = ir.dtype_of(x).startswith("u")
    return binary(tirx.Sub, tirx.IntImm(ir.dtype_of(x), 0), x) if is_unsigned else -x


def cast(value: Operand, dtype: str) -> Expr:
    """``T.cast``. A constant is folded only if that gives what the conversion would."""
    expr, dtype = _as_expression(value), str(dtype)
    if not is_scalar(expr) or dtype not in SUPPORTED:
        return script.cast(expr, dtype)
    if isinstance(value, tirx.FloatImm) and ir.dtype_of(value) != dtype:
        # A constant holds the digits that were written, which its own type may round.
        stored = float(numpy_type(ir.dtype_of(value)).type(value.value))
        is_narrowing = ir.is_float(dtype) and numpy_type(dtype).itemsize == 2
        expr = expr if is_narrowing else tirx.FloatImm(ir.dtype_of(value), stored)
    return _promoted(expr, dtype)


class _Constructor(script.DtypeConstructor):
    """``T.float64`` and its kin, for any number that the type holds."""

    def __call__(self, expr: Operand | str | None = None) -> Expr:
        if expr is None or isinstance(expr, str):
            return super().__call__(expr)
        is_cast = is_scalar(expr) or (isinstance(expr, int | float) and widened(expr) is not expr)
        return cast(widened(expr), self._dtype_str) if is_cast else super().__call__(expr)


def _on_operands(kind: type, original: Callable[..., Expr]) -> Callable[..., Expr]:
    def function(a: Operand, b: Operand, dtype: str | None = None) -> Expr:
        return binary(kind, a, b) if are_operands(a, b) else original(a, b)

    return function


def _test_of_floats(original: Callable[[Expr], Expr]) -> Callable[..., Expr]:
    def test(x: Operand, dtype: str | None = None) -> Expr:
        is_bfloat16 = is_scalar(x) and ir.dtype_of(x) == "bfloat16"
        return original(tirx.Cast("float32", x) if is_bfloat16 else x)

    return test


def _choice(original: Callable[..., Expr]) -> Callable[..., Expr]:
    def choose(condition: Expr, yes: Operand, no: Operand, dtype: str | None = None) -> Expr:
        return original(
            condition, *(matched(yes, no) if are_operands(yes, no) else (widened(yes), widened(no)))
        )

    return choose


def _power(x: Operand, y: Operand, dtype: str | None = None) -> Expr:
    if are_operands(x, y):
        x, y = matched(x, y)
        if ir.dtype_of(x) == "bfloat16":
            return tirx.call_intrin("bfloat16", "tirx.pow", x, y)
    return script.pow(x, y)


def _absolute(x: Operand, dtype: str | None = None) -> Expr:
    return x if is_scalar(x) and ir.dtype_of(x) == "bool" else script.abs(x)


def _infinity(dtype: str) -> Expr:
    return tirx.FloatImm(dtype, math.inf) if dtype == "bfloat16" else script.infinity(dtype)


if_then_else = _choice(script.if_then_else)
_BINARY_FUNCTIONS = {
    "min": tirx.Min,
    "max": tirx.Max,
    "floordiv": tirx.FloorDiv,
    "floormod": tirx.FloorMod,
    "truncdiv": tirx.Div,
    "truncmod": tirx.Mod,
    "shift_left": tirx.LShift,
    "shift_right": tirx.RShift,
}
FUNCTIONS: dict[str, object] = {
    **{name: _on_operands(kind, getattr(script, name)) for name, kind in _BINARY_FUNCTIONS.items()},
    **{name: _test_of_floats(getattr(script, name)) for name in ("isnan", "isinf", "isfinite")},
    **{
        name: _Constructor(getattr(script, name)._ffi_name, name)
        for name in SUPPORTED
        if name != "bool"
    },
    "if_then_else": if_then_else,
    "Select": _choice(script.Select),
    "abs": _absolute,
    "cast": cast,
    "infinity": _infinity,
    "pow": _power,
}
"""The members of ``T`` that stand in for TVM's."""
