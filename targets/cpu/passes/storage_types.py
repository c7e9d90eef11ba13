"""Converts at each load and store the types that are stored in one form and computed in another.

Before, with float16 ``A`` and ``C``, and a bool ``M``::

    C[i] = A[i] * C[i] if M[i] else 0

After::

    C[i] = float16(float32(A[i]) * float32(C[i]) if M[i] != 0 else 0)

A 16-bit float is rounded only where the program casts or stores it. A bfloat16 buffer becomes a
uint16 buffer, and is converted with integer operations. A bool buffer becomes a uint8 buffer, in
which every byte but zero is true, as in NumPy.
"""

from collections.abc import Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, Stmt, Var

from .formulas import converted, element_type, intrinsic, like, reinterpreted, shared

_NARROW_FLOATS = ("float16", "bfloat16")
_STORED_AS = {"bfloat16": "uint16", "bool": "uint8"}


def from_storage(stored: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        bits = converted(stored, "uint32")
        return reinterpreted(tirx.LShift(bits, like(bits, 16)), "float32")
    if dtype == "bool":
        return tirx.NE(stored, like(stored, 0))
    return converted(stored, "float32") if dtype == "float16" else stored


def _to_storage(value: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return converted(shared(_nearest_bfloat16, reinterpreted(value, "uint32")), "uint16")
    return converted(value, {"float16": "float16", "bool": "uint8"}.get(dtype, element_type(value)))


def _nearest_bfloat16(bits: Expr) -> Expr:
    """Rounds the bits of a float32 to their upper half. A tie goes to the even number."""
    one, shift = like(bits, 1), like(bits, 16)
    rounded = (bits + ((bits >> shift) & one) + like(bits, 0x7FFF)) >> shift
    is_nan = (bits & like(bits, 0x7FFFFFFF)) > like(bits, 0x7F800000)
    return tirx.Select(is_nan, (bits >> shift) | like(bits, 0x40), rounded)


def _odd_float64(whole: Expr) -> Expr:
    """Converts a 64-bit integer exactly, once the bits that do not fit are merged into one."""
    dropped, limit = like(whole, 0x7FF), 2**53
    sticky = tirx.Select(
        tirx.EQ(whole & dropped, like(whole, 0)), whole, whole | like(whole, 0x800)
    )
    is_large = whole > like(whole, limit)
    if ir.dtype_of(whole) == "int64":
        is_large = tirx.Or(is_large, whole < like(whole, -limit))
    return converted(tirx.Select(is_large, (sticky | dropped) ^ dropped, whole), "float64")


def _odd_float32(exact: Expr) -> Expr:
    """Rounds a float64 toward zero, and sets the last bit if that changed it."""

    def formula(nearest: Expr) -> Expr:
        sizes = [intrinsic("fabs", x) for x in (converted(nearest, "float64"), exact)]
        grew, changed = (converted(test(*sizes), "uint32") for test in (tirx.GT, tirx.NE))
        bits = tirx.Sub(reinterpreted(nearest, "uint32"), grew)
        return reinterpreted(tirx.BitwiseOr(bits, changed), "float32")

    return shared(formula, converted(exact, "float32"))


def _before_narrowing(value: Expr) -> Expr:
    """Returns a float32 that rounds to the same 16-bit float as a value of any type does.

    Rounding to nearest twice can land on a tie that the value was not at. Rounding to odd cannot.
    """
    dtype = ir.dtype_of(value)
    if dtype in ("int64", "uint64"):
        value = shared(_odd_float64, value)
    elif dtype not in ("int32", "uint32", "float64"):
        return converted(value, "float32")
    return shared(_odd_float32, converted(value, "float64"))


def _lowered_var(var: Buffer | Var) -> Buffer | Var:
    if not tirx.is_buffer_var(var):
        return tirx.Var(var.name, "float32") if ir.dtype_of(var) in _NARROW_FLOATS else var
    if ir.dtype_of(var) not in _STORED_AS:
        return var
    return tirx.decl_buffer(
        var.shape,
        _STORED_AS[ir.dtype_of(var)],
        var.name,
        scope=var.scope(),
        data_alignment=var.data_alignment,
        layout=None,
    )


def with_storage_types(
    body: Stmt, variables: Sequence[Buffer | Var]
) -> tuple[Stmt, dict[Var, Var]]:
    """Returns the body without 16-bit float arithmetic, and each variable's replacement.

    ``variables`` lists the function's scalar parameters and all of its flattened buffers.
    """
    new_vars = {var: _lowered_var(var) for var in variables}
    sources = (*variables, *ir.collect(body, (tirx.Cast, tirx.FloatImm, ir.Call)))
    has_bool_buffers = any(tirx.is_buffer_var(v) and ir.dtype_of(v) == "bool" for v in variables)
    if not has_bool_buffers and not any(ir.dtype_of(node) in _NARROW_FLOATS for node in sources):
        return body, new_vars

    def lowered(expr: Expr) -> Expr:
        dtype = ir.dtype_of(expr)
        if "x" in dtype and (isinstance(expr, tirx.Broadcast) or "float16" in dtype):
            # A tensor intrinsic's vectors of 16-bit floats stay as its author wrote them.
            return expr if "float16" in dtype else ir.with_operands(expr, [lowered(expr.value)])
        operands, is_narrow = list(map(lowered, ir.operands(expr))), dtype in _NARROW_FLOATS
        if isinstance(expr, ir.Load):
            stored = tirx.BufferLoad(new_vars[expr.source], operands)
            return from_storage(stored, ir.dtype_of(expr.source))
        if isinstance(expr, tirx.FloatImm) and is_narrow:
            return tirx.const(float(numpy_type(dtype).type(expr.value)), "float32")
        if not operands:
            return new_vars.get(expr, expr)
        if isinstance(expr, tirx.Cast) and is_narrow:
            return from_storage(_to_storage(_before_narrowing(operands[0]), dtype), dtype)
        if ir.call_name(expr) == "reinterpret" and "x" not in dtype:
            bits = _to_storage(operands[0], ir.dtype_of(expr.args[0]))
            return from_storage(reinterpreted(bits, _STORED_AS.get(dtype, dtype)), dtype)
        if isinstance(expr, ir.Call) and is_narrow:
            return ir.Call(expr.op, operands, ret_ty="float32")
        return ir.with_operands(expr, operands)

    def rule(stmt: Stmt) -> Stmt:
        if isinstance(stmt, tirx.BufferStore):
            stored = _to_storage(lowered(stmt.value), ir.dtype_of(stmt.buffer))
            return tirx.BufferStore(new_vars[stmt.buffer], stored, list(map(lowered, stmt.indices)))
        if isinstance(stmt, tirx.IfThenElse | tirx.While):
            return ir.replace(stmt, condition=lowered(stmt.condition))
        if isinstance(stmt, tirx.For):
            return ir.replace(stmt, extent=lowered(stmt.extent))
        # A tensor intrinsic may pass on the address of a buffer that was replaced.
        is_leaf = not ir.children(stmt)
        return ir.rewrite(stmt, tirx.Var, lambda var: new_vars.get(var, var)) if is_leaf else stmt

    return ir.transform(body, rule), new_vars
