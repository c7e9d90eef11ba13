"""Computes 16-bit floats in float32, and rounds only where the program casts or stores.

Before, with float16 buffers::

    C[i] = A[i] * B[i] + C[i]

After::

    C[i] = float16(float32(A[i]) * float32(B[i]) + float32(C[i]))

A bfloat16 buffer becomes a uint16 buffer, and is converted with integer operations.
"""

from collections.abc import Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, Stmt, Var
from tilewright.programs.lowering import llvm

_NARROW_FLOATS = ("float16", "bfloat16")


def _from_storage(stored: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return llvm.from_bfloat16(stored)
    return ir.cast(stored, "float32") if dtype == "float16" else stored


def _to_storage(value: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return llvm.to_bfloat16(value)
    return ir.cast(value, "float16") if dtype == "float16" else value


def _lowered_var(var: Buffer | Var) -> Buffer | Var:
    """Returns a float32 for a 16-bit float scalar, and a uint16 buffer for a bfloat16 one."""
    if not tirx.is_buffer_var(var):
        return tirx.Var(var.name, "float32") if ir.dtype_of(var) in _NARROW_FLOATS else var
    if ir.dtype_of(var) != "bfloat16":
        return var
    return tirx.decl_buffer(
        var.shape,
        "uint16",
        var.name,
        scope=var.scope(),
        data_alignment=var.data_alignment,
        layout=None,
    )


def widen(body: Stmt, variables: Sequence[Buffer | Var]) -> tuple[Stmt, dict[Var, Var]]:
    """Returns the body without 16-bit float arithmetic, and each variable's replacement.

    ``variables`` lists the function's scalar parameters and all of its flattened buffers.
    """
    new_vars = {var: _lowered_var(var) for var in variables}
    sources = (*variables, *ir.collect(body, (tirx.Cast, tirx.FloatImm)))
    if not any(ir.dtype_of(node) in _NARROW_FLOATS for node in sources):
        return body, new_vars

    def widened(expr: Expr) -> Expr:
        dtype, operands = ir.dtype_of(expr), [widened(operand) for operand in ir.operands(expr)]
        wide = "float32" if dtype in _NARROW_FLOATS else dtype
        if isinstance(expr, ir.Load):
            return _from_storage(tirx.BufferLoad(new_vars[expr.source], operands), dtype)
        if isinstance(expr, tirx.FloatImm):
            return tirx.const(float(numpy_type(dtype).type(expr.value)), wide)
        if not operands:
            return new_vars.get(expr, expr)
        if isinstance(expr, tirx.Cast):
            return _from_storage(_to_storage(ir.cast(operands[0], wide), dtype), dtype)
        if ir.call_name(expr) == "reinterpret":
            bits = _to_storage(operands[0], ir.dtype_of(expr.args[0]))
            return _from_storage(tirx.reinterpret(dtype.replace("bfloat", "uint"), bits), dtype)
        if isinstance(expr, ir.Call):
            return ir.Call(expr.op, operands, ret_ty=wide)
        return type(expr)(*operands)

    def rule(stmt: Stmt) -> Stmt:
        if isinstance(stmt, tirx.BufferStore):
            stored = _to_storage(widened(stmt.value), ir.dtype_of(stmt.buffer))
            return tirx.BufferStore(new_vars[stmt.buffer], stored, list(map(widened, stmt.indices)))
        if isinstance(stmt, tirx.IfThenElse | tirx.While):
            return ir.replace(stmt, condition=widened(stmt.condition))
        return ir.replace(stmt, extent=widened(stmt.extent)) if isinstance(stmt, tirx.For) else stmt

    return ir.transform(body, rule), new_vars
