"""Computes indices in 64 bits where 32 could overflow on the way to an index that is in range.

Before, where ``n + 5`` overflows if ``n`` is near 2**31::

    for i, j in grid((n + 5) // 6, 6):
        if 6 * i + j < n: Y[6 * i + j] = 0

After, with int64 loop variables::

    for i, j in grid((int64(n) + 5) // 6, 6):
        if 6 * i + j < int64(n): Y[6 * i + j] = 0

TVM rounds up in the same way when it divides a parallel loop among threads.
"""

import math

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import INDEX_TYPES, Ranges, reads_data
from tilewright.programs.analysis.statements import assumed_lengths, size_variables
from tilewright.programs.ir import Expr, Func, Node, Stmt

from .formulas import converted, element_type

_MAX_NARROW = 2**30
"""No rounding up takes a count of at most this past an int32."""
_WIDENED = (
    *(tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, *ir.DIVISIONS),
    *(tirx.Ramp, tirx.Broadcast),
)


def needs_wide_indices(func: Func, ranges: Ranges) -> bool:
    """Whether a loop, an axis or a buffer may come near 2**31. ``ranges`` has all the loops."""
    if size_variables(func) or assumed_lengths(func):
        return True
    buffers = [*filter(tirx.is_buffer_var, func.params), *ir.temporaries(func)]
    counts = [loop.extent for loop in ir.collect(func.body, tirx.For)]
    counts += [a.dom.extent for block in ir.collect(func.body, ir.SBlock) for a in block.iter_vars]
    counts += [math.prod(buffer.shape) for buffer in buffers]
    return any(ranges.bounds(ranges.linear(count))[1] > _MAX_NARROW for count in counts)


def widened(expr: Expr) -> Expr:
    """Returns an index as an int64, with all of its signed arithmetic done at that width."""
    if (value := ir.constant_int(expr)) is not None:
        return tirx.const(value, "int64")
    if isinstance(expr, tirx.Cast) and element_type(expr.value) in INDEX_TYPES:
        return widened(expr.value)
    if isinstance(expr, _WIDENED) and element_type(expr) in INDEX_TYPES:
        return ir.with_operands(expr, list(map(widened, ir.operands(expr))))
    return converted(expr, "int64")


def with_wide_indices(body: Stmt) -> Stmt:
    def loop_rule(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, tirx.For) or ir.dtype_of(stmt.loop_var) not in INDEX_TYPES:
            return stmt
        var = tirx.Var(stmt.loop_var.name, "int64")
        start, extent = widened(stmt.min), widened(stmt.extent)
        inner = ir.substitute(stmt.body, {stmt.loop_var: var})
        return ir.replace(stmt, loop_var=var, min=start, extent=extent, body=inner)

    def use_rule(node: Node) -> Node:
        if isinstance(node, tirx.For):
            is_wide = ir.dtype_of(node.loop_var) == "int64"
            return (
                ir.replace(node, min=widened(node.min), extent=widened(node.extent))
                if is_wide
                else node
            )
        if isinstance(node, tirx.BufferStore):
            return ir.replace(node, indices=list(map(widened, node.indices)))
        sides = ir.operands(node)
        is_index = isinstance(node, ir.Load) or (
            ir.dtype_of(node.a) in INDEX_TYPES
            and any(ir.constant_int(side) is None and not reads_data(side) for side in sides)
        )
        return ir.with_operands(node, list(map(widened, sides))) if is_index else node

    kinds = (tirx.For, tirx.BufferStore, ir.Load, *ir.COMPARISONS)
    return ir.rewrite(ir.transform(body, loop_rule), kinds, use_rule)
