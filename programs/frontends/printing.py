"""Printing a function as TVMScript that ``tw.parse`` reads back."""

import tvm
from tvm import tirx

from .. import ir
from ..ir import Expr, Func

_STAND_INS = {tirx.FloorDiv: "floordiv", tirx.FloorMod: "floormod"}
"""TVM's printer raises an error for these on floats, so they are printed as calls."""

for _name in _STAND_INS.values():
    tvm.ir.register_op_attr(f"tilewright.{_name}", "TScriptPrinterName", _name)


def _printable(expr: Expr) -> Expr:
    if not ir.is_float(ir.dtype_of(expr)):
        return expr
    op = tvm.ir.Op.get(f"tilewright.{_STAND_INS[type(expr)]}")
    return ir.Call(op, [expr.a, expr.b], ret_ty=expr.ty)


def script_of(func: Func) -> str:
    return str(ir.rewrite(func, tuple(_STAND_INS), _printable).script())
