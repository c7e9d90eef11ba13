"""Unpacks the fields of bytes and 16-bit words in 32-bit lanes, as quantized weights need.

Before::

    for j in vectorized(8): Y[j] = float32(W[j] >> uint8((2 * j + h) % 2 * 4) & uint8(15))

After::

    for j in vectorized(8): Y[j] = float32(int32(W[j]) >> int32(uint8(h * 4)) & 15)

So all the fields of a byte share one widening load. x86 has no shifts of bytes, either.
"""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.intervals import before_wrapping, fits, whole_type
from tilewright.programs.analysis.linear import INDEX_TYPES, Ranges, reads_data
from tilewright.programs.ir import Expr, Stmt, Var

from ..formulas import converted, intrinsic, like

_NARROW = ("int8", "uint8", "int16", "uint16")
_UNPACKING = (tirx.RShift, tirx.BitwiseAnd, tirx.FloorDiv, tirx.FloorMod)
_NEVER_WRAPPING = (
    tirx.RShift,
    tirx.BitwiseAnd,
    tirx.BitwiseOr,
    tirx.BitwiseXor,
    tirx.Min,
    tirx.Max,
)
_WRAPPING = (tirx.Add, tirx.Sub, tirx.Mul, tirx.LShift, tirx.FloorDiv, tirx.FloorMod)


def with_simple_remainders(body: Stmt, ranges: Ranges) -> Stmt:
    """Simplifies the quotients and remainders of indices that serve as values, such as shifts."""

    def simplified(expr: Expr) -> Expr:
        if ir.dtype_of(expr) not in INDEX_TYPES or reads_data(expr):
            return expr
        # Arithmetic on values wraps, so the dividend must provably fit.
        dividend = ranges.linear(expr.a)
        is_exact = dividend.is_affine and not ir.collect(expr.a, _UNPACKING)
        return (
            ranges.simplify(expr) if is_exact and fits(ranges.bounds(dividend), "int32") else expr
        )

    def rule(user: Expr) -> Expr:
        operands = [
            x if reads_data(x) else ir.rewrite(x, _UNPACKING, simplified) for x in ir.operands(user)
        ]
        return ir.with_operands(user, operands)

    users = (tirx.Cast, tirx.RShift, tirx.EQ, tirx.NE)
    return ir.rewrite(
        body, users, lambda user: rule(user) if ir.collect(user, _UNPACKING) else user
    )


def has_narrow_fields(node: ir.Tree) -> bool:
    """Whether a node shifts, masks or divides a loaded integer of less than 32 bits."""
    loads = ir.collect([x.a for x in ir.collect(node, _UNPACKING)], ir.Load)
    return any(ir.dtype_of(load) in _NARROW for load in loads)


def with_wide_fields(expr: Expr, lane: Var) -> Expr:
    """Rewrites an expression of a vectorized loop whose lanes have room for 32 bits each."""
    if not has_narrow_fields(expr) or not ir.uses(expr, [lane]):
        return expr
    if isinstance(expr, tirx.Cast) and ir.dtype_of(expr.value) in _NARROW:
        return ir.cast(_as_int32(expr.value, lane), ir.dtype_of(expr))
    if isinstance(expr, _UNPACKING) and ir.dtype_of(expr) == "int32":
        return _as_int32(expr, lane)
    return ir.with_operands(expr, [with_wide_fields(x, lane) for x in ir.operands(expr)])


def _as_int32(expr: Expr, lane: Var) -> Expr:
    """Returns the value of an int32 or a narrower integer, computed in int32 throughout."""
    dtype = ir.dtype_of(expr)
    if not ir.uses(expr, [lane]):
        return ir.cast(expr, "int32")
    if isinstance(expr, ir.Load) and dtype in _NARROW:
        # Without a barrier, LLVM narrows the operations again. This one is no instruction.
        bits = tirx.reinterpret("float32", tirx.Cast("int32", expr))
        return tirx.reinterpret("int32", intrinsic("arithmetic.fence", bits))
    if sides := ir.select_operands(expr):
        return tirx.Select(sides[0], *(_as_int32(side, lane) for side in sides[1:]))
    if isinstance(expr, tirx.Cast) and ir.dtype_of(expr.value) in (*_NARROW, "int32"):
        wide = _as_int32(expr.value, lane)
    elif isinstance(expr, (*_NEVER_WRAPPING, *_WRAPPING)):
        wide = type(expr)(_as_int32(expr.a, lane), _as_int32(expr.b, lane))
    else:
        return converted(expr, "int32")
    exact = before_wrapping(expr, {})
    if dtype == "int32" or isinstance(expr, _NEVER_WRAPPING) or (exact and fits(exact, dtype)):
        return wide
    lowest, highest = whole_type(dtype)
    if lowest == 0:
        return tirx.BitwiseAnd(wide, like(wide, highest))
    spare = like(wide, 31 - highest.bit_length())
    return tirx.RShift(tirx.LShift(wide, spare), spare)
