"""Printing a function as TVMScript that ``tw.parse`` reads back."""

import tvm
from tvm import tirx

from .. import ir
from ..ir import Expr, Func

_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_STAND_INS = {
    tirx.FloorDiv: "floordiv",
    tirx.FloorMod: "floormod",
    **{kind: kind.__name__ for kind in _COMPARISONS},
}
"""The function of ``T`` that is printed for an operator where TVM's printer fails."""

for _name in _STAND_INS.values():
    tvm.ir.register_op_attr(f"tilewright.{_name}", "TScriptPrinterName", _name)


def _printable(expr: Expr) -> Expr:
    # TVM raises an error for // and % on floats, and prints (a != b) > c as the chain a != b > c.
    is_chain = isinstance(expr, _COMPARISONS) and ir.dtype_of(expr.a) == "bool"
    if not is_chain and not ir.is_float(ir.dtype_of(expr)):
        return expr
    op = tvm.ir.Op.get(f"tilewright.{_STAND_INS[type(expr)]}")
    return ir.Call(op, [expr.a, expr.b], ret_ty=expr.ty)


def script_of(func: Func) -> str:
    return str(ir.rewrite(func, tuple(_STAND_INS), _printable).script())
