"""Decides which conditional expressions may evaluate both sides, and so can be vectorized.

Before::

    Y[i] = if_then_else(X[i] > 0, X[i], Z[i]) + Select(i + 1 < n, X[i + 1], 0)
    B[i] = i > 0 and X[i - 1] > 0

After::

    Y[i] = Select(X[i] > 0, X[i], Z[i]) + if_then_else(i + 1 < n, X[i + 1], 0)
    B[i] = if_then_else(i > 0, X[i - 1] > 0, False)

In TVM's code, only ``if_then_else`` skips a side. Skipping matters only for a load that would be
out of bounds, since no operator traps.
"""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import INDEX_TYPES, Ranges, reads_data
from tilewright.programs.ir import Expr, Stmt


def _may_keep_in_bounds(condition: Expr) -> bool:
    """Whether the bounds checks could have relied on a condition. They rely on none about data."""
    if isinstance(condition, tirx.And | tirx.Or | tirx.Not) or ir.call_name(condition):
        return any(map(_may_keep_in_bounds, ir.operands(condition)))
    if isinstance(condition, ir.COMPARISONS):
        return ir.dtype_of(condition.a) in INDEX_TYPES and not reads_data(condition)
    return isinstance(condition, tirx.IntImm)


def _can_evaluate_both(condition: Expr, sides: list[Expr], ranges: Ranges) -> bool:
    def is_inside(index: Expr, size: Expr) -> bool:
        low, high = ranges.bounds(ranges.linear(index))
        return low >= 0 and high < (ir.constant_int(size) or 0)

    if not (loads := ir.collect(sides, ir.Load)) or not _may_keep_in_bounds(condition):
        return True
    # A condition with a call may itself skip a load.
    tested = [] if ir.collect(condition, ir.Call) else ir.collect(condition, ir.Load)
    return all(
        all(map(is_inside, load.indices, load.source.shape))
        or any(ir.same(load, x) for x in tested)
        for load in loads
    )


def with_eager_selects(body: Stmt, ranges: Ranges) -> Stmt:
    def rule(expr: Expr) -> Expr:
        is_logic = isinstance(expr, tirx.And | tirx.Or)
        parts = ir.operands(expr) if is_logic else ir.select_operands(expr)
        if not parts or "x" in ir.dtype_of(expr):
            return expr
        if _can_evaluate_both(parts[0], parts[1:], ranges):
            return expr if is_logic else tirx.Select(*parts)
        if isinstance(expr, tirx.And):
            parts.append(tirx.const(False, "bool"))
        elif isinstance(expr, tirx.Or):
            parts.insert(1, ir.TRUE)
        return tirx.if_then_else(*parts)

    return ir.rewrite(body, (ir.Call, tirx.Select, tirx.And, tirx.Or), rule)
