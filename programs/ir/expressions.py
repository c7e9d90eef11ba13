"""Taking expressions apart, and building them: constants, casts, operands and conditions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, reduce

import tvm
from tvm import tirx

from .nodes import TRUE, Call, Expr, Load, all_same, dtype_of, listed


def constant_int(expr: Expr) -> int | None:
    """Returns the value of an integer or boolean constant, or None for any other expression."""
    if type(expr) is tirx.IntImm:
        return int(expr.value)
    return expr if isinstance(expr, int) else None


@lru_cache(maxsize=4096)
def integer(value: int, dtype: str = "int32") -> Expr:
    return tirx.const(value, dtype)


def cast(expr: Expr, dtype: str) -> Expr:
    """Returns an expression or a Python number as ``dtype``, with a ``Cast`` only where needed.

    A ``Cast`` of a float to its own type, which this never makes, marks a stored value that was
    inlined: it is rounded there, and never fused. A pass that rebuilds a cast must keep that one.
    """
    if isinstance(expr, (int, float)):
        return integer(expr, dtype) if type(expr) is int else tirx.const(expr, dtype)
    if dtype_of(expr) == dtype:
        return expr
    if isinstance(expr, tirx.IntImm) and dtype in ("int32", "int64") and abs(expr.value) < 2**31:
        return tirx.const(expr.value, dtype)
    return tirx.Cast(dtype, expr)


def call_name(expr: Expr) -> str | None:
    """The short name of the intrinsic that an expression calls, such as ``exp``."""
    if type(expr) is Call and isinstance(expr.op, tvm.ir.Op):
        return str(expr.op.name).rpartition(".")[2]
    return None


_OPERANDS: dict[type, Callable[[Expr], list[Expr]]] = {
    **dict.fromkeys((tirx.Var, tirx.IntImm, tirx.FloatImm), lambda _: []),
    **dict.fromkeys((tirx.Add, tirx.Sub, tirx.Mul), lambda e: [e.a, e.b]),
    **dict.fromkeys((tirx.Cast, tirx.Broadcast), lambda e: [e.value]),
    **dict.fromkeys((tirx.Not, tirx.BitwiseNot), lambda e: [e.a]),
    Load: lambda e: listed(e.indices),
    Call: lambda e: listed(e.args),
    tirx.Select: lambda e: [e.condition, e.true_value, e.false_value],
    tirx.Let: lambda e: [e.value, e.body],
    tirx.Ramp: lambda e: [e.base, e.stride],
    tirx.Shuffle: lambda e: listed(e.vectors),
}


def operands(expr: Expr) -> list[Expr]:
    if (fields := _OPERANDS.get(type(expr))) is not None:
        return fields(expr)
    return [expr.a, expr.b] if hasattr(expr, "b") else []


def with_operands(expr: Expr, new: Sequence[Expr]) -> Expr:
    """Returns the same operation on new operands, which have the types of the old ones."""
    if all_same(operands(expr), new):
        return expr
    kind = type(expr)
    if kind is Load:
        return tirx.BufferLoad(expr.source, list(new))
    if kind is Call:
        return Call(expr.op, list(new), ret_ty=expr.ty)
    if kind is tirx.Let:
        return tirx.Let(expr.var, *new)
    if kind in (tirx.Broadcast, tirx.Ramp):
        return kind(*new, expr.lanes)
    if kind is tirx.Shuffle:
        return tirx.Shuffle(list(new), expr.indices)
    return tirx.Cast(dtype_of(expr), *new) if kind is tirx.Cast else kind(*new)


def select_operands(expr: Expr) -> list[Expr] | None:
    """Returns the condition and both values of a ``Select`` or ``if_then_else``, else None."""
    if type(expr) is tirx.Select or call_name(expr) == "if_then_else":
        return operands(expr)
    return None


def conjuncts(condition: Expr) -> list[Expr]:
    """Returns the operands of a chain of ``and``, without ``likely`` and without true constants."""
    if isinstance(condition, tirx.And):
        return conjuncts(condition.a) + conjuncts(condition.b)
    if call_name(condition) == "likely":
        return conjuncts(condition.args[0])
    return [] if constant_int(condition) else [condition]


def all_of(conditions: Iterable[Expr]) -> Expr:
    """Returns the conjunction of the conditions, which is true if there are none."""
    parts = [part for condition in conditions for part in conjuncts(condition)]
    return reduce(tirx.And, parts) if parts else TRUE


def leaves_of(expr: Expr) -> list[Expr]:
    """Returns the variables and the outermost loads of an expression, from left to right."""
    if isinstance(expr, Load | tirx.Var):
        return [expr]
    return [leaf for operand in operands(expr) for leaf in leaves_of(operand)]


def with_leaves(expr: Expr, leaves: Iterator[Expr]) -> Expr:
    """Returns an expression with others, cast to their types, in place of its ``leaves_of``."""
    if isinstance(expr, Load | tirx.Var):
        return cast(next(leaves), dtype_of(expr))
    return with_operands(expr, [with_leaves(operand, leaves) for operand in operands(expr)])
