"""Computing 16-bit floats in float32, rounding where the program casts or stores."""

from collections.abc import Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, Stmt, Var
from tilewright.programs.lowering import llvm

_NARROW = ("float16", "bfloat16")


def _unpacked(stored: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return llvm.from_bfloat16(stored)
    return ir.cast(stored, "float32") if dtype == "float16" else stored


def _packed(value: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return llvm.to_bfloat16(value)
    return ir.cast(value, "float16") if dtype == "float16" else value


def _holder(var: Buffer | Var) -> Buffer | Var:
    """What holds a scalar or a flat buffer once LLVM sees no bfloat16 and no narrow scalar."""
    if not tirx.is_buffer_var(var):
        return tirx.Var(var.name, "float32") if ir.dtype_of(var) in _NARROW else var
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
    """The body with no narrow arithmetic, and what now holds each scalar and flat buffer."""
    holders = {var: _holder(var) for var in variables}
    sources = (*variables, *ir.collect(body, (tirx.Cast, tirx.FloatImm)))
    if not any(ir.dtype_of(node) in _NARROW for node in sources):
        return body, holders

    def value(expr: Expr) -> Expr:
        dtype, operands = ir.dtype_of(expr), [value(operand) for operand in ir.operands(expr)]
        wide = "float32" if dtype in _NARROW else dtype
        if isinstance(expr, ir.Load):
            return _unpacked(tirx.BufferLoad(holders[expr.source], operands), dtype)
        if isinstance(expr, tirx.FloatImm):
            return tirx.const(float(numpy_type(dtype).type(expr.value)), wide)
        if not operands:
            return holders.get(expr, expr)
        if isinstance(expr, tirx.Cast):
            return _unpacked(_packed(ir.cast(operands[0], wide), dtype), dtype)
        if ir.call_name(expr) == "reinterpret":
            bits = _packed(operands[0], ir.dtype_of(expr.args[0]))
            return _unpacked(tirx.reinterpret(dtype.replace("bfloat", "uint"), bits), dtype)
        if isinstance(expr, ir.Call):
            return ir.Call(expr.op, operands, ret_ty=wide)
        return type(expr)(*operands)

    def rule(stmt: Stmt) -> Stmt:
        if isinstance(stmt, tirx.BufferStore):
            stored = _packed(value(stmt.value), ir.dtype_of(stmt.buffer))
            return tirx.BufferStore(holders[stmt.buffer], stored, list(map(value, stmt.indices)))
        if isinstance(stmt, tirx.IfThenElse | tirx.While):
            return ir.replace(stmt, condition=value(stmt.condition))
        return ir.replace(stmt, extent=value(stmt.extent)) if isinstance(stmt, tirx.For) else stmt

    return ir.transform(body, rule), holders
