"""Helpers that build formulas over scalars or vectors, without TVM's constant folding."""

from collections.abc import Callable

import tvm
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.ir import Expr

_REINTERPRET = tvm.ir.Op.get("tirx.reinterpret")
_WIDENINGS = (("int32", "int64"), ("int64", "int128"), ("float16", "float32"))


def element_type(expr: Expr) -> str:
    """The type of an expression, or of one of its lanes."""
    return ir.dtype_of(expr).partition("x")[0]


def with_lanes_of(expr: Expr, element: str) -> str:
    """The type that has this element type, and as many lanes as an expression."""
    return element + "".join(ir.dtype_of(expr).partition("x")[1:])


def opaque(expr: Expr) -> Expr:
    """The same value, which LLVM sees through and TVM's simplifier does not.

    The simplifier raises an error where it finds constants that overflow or divide by zero.
    """
    if isinstance(expr, ir.Load) or ir.call_name(expr) in ("reinterpret", "call_llvm_pure_intrin"):
        return expr
    if ir.is_float(element_type(expr)):
        return ir.Call(_REINTERPRET, [expr], ret_ty=expr.ty)
    # TVM takes a reinterpreted integer zero for a null pointer.
    return intrinsic("umax", expr, like(expr, 0))


def converted(expr: Expr, element: str) -> Expr:
    if (source := element_type(expr)) == element:
        return expr
    always_fits = source == "bool" or (source, element) in _WIDENINGS
    return tirx.Cast(with_lanes_of(expr, element), expr if always_fits else opaque(expr))


def reinterpreted(expr: Expr, element: str) -> Expr:
    return tirx.reinterpret(with_lanes_of(expr, element), opaque(expr))


def like(expr: Expr, number: float) -> Expr:
    """A constant of the same type as an expression."""
    element, _, lanes = ir.dtype_of(expr).partition("x")
    constant = tirx.const(number, element)
    return tirx.Broadcast(constant, int(lanes)) if lanes else constant


def intrinsic(name: str, *arguments: Expr) -> Expr:
    """A call of an LLVM intrinsic whose result has the type of its first argument."""
    return tirx.call_llvm_pure_intrin(ir.dtype_of(arguments[0]), f"llvm.{name}", *arguments)


def shared(formula: Callable[..., Expr], *values: Expr) -> Expr:
    """Returns ``formula(*values)``, with each value computed once however often it is used."""
    names = [tirx.Var("t", ir.dtype_of(v)) if ir.operands(v) else v for v in values]
    result = formula(*names)
    for name, value in zip(names[::-1], values[::-1], strict=True):
        result = result if name is value else tirx.Let(name, value, result)
    return result
