"""Counts the vector instructions in a block, or in a part of its arithmetic."""

import tvm_ffi
from tvm import tirx

from tilewright.cost_model.loop_nest import Work
from tilewright.programs import ir
from tilewright.targets.cpu.passes.math_functions import SINGLE_INSTRUCTIONS

_GUARD_INSTRUCTIONS = 3
"""The cost of a condition on indices around a load, as in padding."""
_DIVISION_INSTRUCTIONS = 7
_LOOPS = (tirx.For, tirx.While)
"""These run one lane at a time. A condition becomes a mask."""


def _is_guard(expr: ir.Expr) -> bool:
    sides = ir.select_operands(expr)
    return sides is not None and not ir.collect(sides[0], ir.Load)


def _instructions(expr: ir.Expr) -> float:
    """Counts one node's own instructions. Its operands include some data."""
    dtype, operands = ir.dtype_of(expr), ir.operands(expr)
    if isinstance(expr, tirx.Cast):
        source = ir.dtype_of(expr.value)
        # A cast to the same type only keeps a product from fusing, and a load widens for free.
        is_widening_load = isinstance(expr.value, ir.Load) and not ir.is_float(dtype)
        return 0 if source == dtype else 0.25 if is_widening_load else 1
    if isinstance(expr, tirx.Add | tirx.Sub) and ir.is_float(dtype):
        return not any(isinstance(operand, tirx.Mul) for operand in operands)
    if isinstance(expr, tirx.Max | tirx.Min) and ir.is_float(dtype):
        return 2  # It also has to keep NaN.
    if _is_guard(expr):
        return _GUARD_INSTRUCTIONS
    return _DIVISION_INSTRUCTIONS if isinstance(expr, ir.DIVISIONS) else 1


def work_of(node: ir.Stmt | ir.Expr) -> Work:
    """Estimates the instructions in a block's body or in an expression. Equal parts count once."""
    seen: dict[tvm_ffi.StructuralKey, bool] = {}
    operations, guards, calls = 0.0, 0, list[str]()

    def is_data(expr: ir.Expr) -> bool:
        nonlocal operations, guards
        if isinstance(expr, ir.Load) or not (operands := ir.operands(expr)):
            return isinstance(expr, ir.Load) or expr in bound
        if (key := tvm_ffi.StructuralKey(expr)) not in seen:
            seen[key] = sum(map(is_data, operands)) > 0 or ir.is_float(ir.dtype_of(expr))
            operations += seen[key] and _instructions(expr)
            guards += seen[key] and _is_guard(expr)
            if (name := ir.call_name(expr)) and name not in SINGLE_INSTRUCTIONS:
                calls.append(name)
        return seen[key]

    statements = ir.collect(node, (tirx.BufferStore, tirx.Bind))
    bound = {stmt.var for stmt in statements if isinstance(stmt, tirx.Bind)}
    for value in [stmt.value for stmt in statements] or [node] * (not isinstance(node, tirx.Stmt)):
        is_data(value)
    return Work(max(operations, 1), tuple(calls), bool(ir.collect(node, _LOOPS)), guards)
