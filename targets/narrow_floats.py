"""Computing 16-bit floats in float32, rounding where the program casts or stores."""

from tvm import tirx

from ..programs import ir, native
from ..programs.ir import Expr

NARROW = ("float16", "bfloat16")


def storage_type(dtype: str) -> str:
    return "uint16" if dtype == "bfloat16" else dtype


def unpacked(stored: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return native.from_bfloat16(stored)
    return ir.cast(stored, "float32") if dtype == "float16" else stored


def packed(value: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return native.to_bfloat16(value)
    return ir.cast(value, "float16") if dtype == "float16" else value


def widened(expr: Expr, operands: list[Expr]) -> Expr:
    """An operation on operands that are already widened. It is not a load."""
    dtype = ir.dtype_of(expr)
    wide = "float32" if dtype in NARROW else dtype
    if isinstance(expr, tirx.FloatImm):
        return unpacked(packed(tirx.const(expr.value, wide), dtype), dtype)
    if not operands:
        return expr
    if isinstance(expr, tirx.Cast):
        return unpacked(packed(ir.cast(operands[0], wide), dtype), dtype)
    if ir.call_name(expr) == "reinterpret":
        bits = packed(operands[0], ir.dtype_of(expr.args[0]))
        return unpacked(tirx.reinterpret(storage_type(dtype), bits), dtype)
    if isinstance(expr, ir.Call):
        return ir.Call(expr.op, operands, ret_ty=wide)
    return type(expr)(*operands)
