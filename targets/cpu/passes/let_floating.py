"""Moves each ``Let`` out of the operands of an expression, as far as lazy evaluation allows.

Before::

    Y[i] = (let t = X[i] in t * t) * 3

After::

    Y[i] = let t = X[i] in t * t * 3

TVM's vectorizer and its lowering of intrinsics visit some operands twice, and fail on a ``Let``
that they have seen before.
"""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.ir import Expr, Stmt, Var

from .formulas import opaque


def _with_lets_outermost(expr: Expr) -> Expr:
    bindings: list[tuple[Var, Expr]] = []
    result = _without_lets(expr, bindings)
    for var, value in reversed(bindings):
        # TVM's analyzer also fails if it can simplify a value to a constant on its second visit.
        result = tirx.Let(var, opaque(value), result)
    return result


def _without_lets(expr: Expr, bindings: list[tuple[Var, Expr]]) -> Expr:
    """Returns an expression with no ``Let``, and appends the bindings that it needs."""
    while isinstance(expr, tirx.Let):
        bindings.append((expr.var, _without_lets(expr.value, bindings)))
        expr = expr.body
    if not (operands := ir.operands(expr)) or not ir.collect(expr, tirx.Let):
        return expr
    if ir.call_name(expr) != "if_then_else":
        return ir.with_operands(expr, [_without_lets(operand, bindings) for operand in operands])
    condition = _without_lets(operands[0], bindings)
    chosen = ir.with_operands(expr, [condition, *map(_with_lets_outermost, operands[1:])])
    bindings.append((tirx.Var("chosen", ir.dtype_of(expr)), chosen))
    return bindings[-1][0]


def with_floated_lets(body: Stmt) -> Stmt:
    def rule(stmt: Stmt) -> Stmt:
        if isinstance(stmt, tirx.BufferStore):
            indices = list(map(_with_lets_outermost, stmt.indices))
            return ir.replace(stmt, value=_with_lets_outermost(stmt.value), indices=indices)
        if isinstance(stmt, tirx.IfThenElse | tirx.While):
            return ir.replace(stmt, condition=_with_lets_outermost(stmt.condition))
        if isinstance(stmt, tirx.For):
            return ir.replace(stmt, extent=_with_lets_outermost(stmt.extent))
        return stmt

    return ir.transform(body, rule) if ir.collect(body, tirx.Let) else body
