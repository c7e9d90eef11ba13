"""Computes an index from data once, before the loops in which it does not change.

Before::

    for i, j in grid(n, 64):
        Y[i * 64 + j] = Table[clamp(Row[i]) * 64 + j]

After::

    for i in range(n):
        row[0] = clamp(Row[i])
        for j in range(64):
            Y[i * 64 + j] = Table[row[0] * 64 + j]

LLVM cannot do this inside a parallel loop, where it does not know that ``Y`` and ``Row`` are apart.
"""

from collections.abc import Iterator

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.ir import Expr, Loop, Stmt, Store, Var
from tilewright.programs.lowering import llvm


def with_hoisted_indices(stmt: Stmt) -> Stmt:
    if not any(ir.collect(access.indices, ir.Load) for access in ir.accesses(stmt)):
        return stmt
    return _visit(stmt)


def _visit(stmt: Stmt) -> Stmt:
    before: list[Stmt] = []
    if (store := _only_store(stmt)) is not None and isinstance(stmt, tirx.For):
        changing = {store.buffer, *(loop.loop_var for loop in ir.collect(stmt, tirx.For))}
        for index in list(_invariant_indices(store.value, changing, is_index=False)):
            if any(ir.same(index, hoisted.value) for hoisted in before[1::2]):
                continue
            local = ir.new_buffer("index", [1], ir.dtype_of(index), "local")
            before += [llvm.allocation(local), tirx.BufferStore(local, index, [0])]
            stmt = _replaced(stmt, index, local[0])
    if isinstance(stmt, tirx.For) and stmt.kind == ir.VECTORIZED:
        return ir.sequence([*before, stmt])
    return ir.sequence([*before, ir.map_children(stmt, _visit)])


def _only_store(stmt: Stmt) -> Store | None:
    """Returns the store of a perfect nest, if that nest surely runs it, and on one thread."""
    while isinstance(stmt, tirx.For):
        if stmt.kind == ir.PARALLEL or (ir.constant_int(stmt.extent) or 0) < 1:
            return None
        stmt = stmt.body
    return stmt if isinstance(stmt, tirx.BufferStore) else None


def _invariant_indices(expr: Expr, changing: set[Var], is_index: bool) -> Iterator[Expr]:
    """Yields the terms of indices that read data, do not change, and are always evaluated."""
    is_term = is_index and not isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul)
    is_scalar_index = ir.dtype_of(expr) in ("int32", "int64")
    if is_term and is_scalar_index and ir.collect(expr, ir.Load) and not ir.uses(expr, changing):
        yield expr
        return
    is_lazy = ir.select_operands(expr) is not None or isinstance(expr, tirx.And | tirx.Or)
    for operand in ir.operands(expr)[: 1 if is_lazy else None]:
        yield from _invariant_indices(operand, changing, is_index or isinstance(expr, ir.Load))


def _replaced(loop: Loop, old: Expr, new: Expr) -> Loop:
    return ir.rewrite(loop, type(old), lambda expr: new if ir.same(expr, old) else expr)
