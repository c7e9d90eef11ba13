"""Replacing loop variables by expressions in new ones, as splitting and fusing do."""

from collections.abc import Mapping, Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.ir import Expr, Stmt, Var

from .cursor import Cursor


def rebound(
    site: Cursor,
    loops: Sequence[tuple[Var, Expr]],
    values: Mapping[Var, Expr],
    body: Stmt,
    guards: Sequence[Expr] = (),
    preserve_unit_iters: bool = True,
) -> Stmt:
    """New loops, for the place of a site, around a body whose old variables have new values."""
    ranges = Ranges()

    def enter(var: Var, extent: Expr) -> None:
        # A variable with no known range is never simplified away.
        if ir.constant_int(extent) != 1 or not preserve_unit_iters:
            ranges.bind(var, extent)

    def rebind(expr: Expr) -> Expr:
        return ranges.simplify(ir.substitute(expr, values)) if ir.uses(expr, values) else expr

    def condition(expr: Expr) -> Expr:
        if isinstance(expr, tirx.LT) and ir.dtype_of(expr.a) in ("int32", "int64"):
            return tirx.LT(rebind(expr.a), rebind(expr.b))
        return ir.substitute(expr, values)

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, ir.BlockRealize):
            predicate = ir.all_of([*map(condition, ir.conjuncts(stmt.predicate)), *guards])
            return ir.BlockRealize(list(map(rebind, stmt.iter_values)), predicate, stmt.block)
        if isinstance(stmt, tirx.For) and not ir.collect(stmt.extent, ir.Load):
            stmt = ir.replace(stmt, extent=rebind(stmt.extent))
            enter(stmt.loop_var, stmt.extent)
        elif not isinstance(stmt, tirx.SeqStmt):
            # It may read memory before it reaches a block, so the guard goes around it.
            return ir.guarded(guards, ir.substitute(stmt, values))
        return ir.map_children(stmt, visit)

    for var, extent in (*((o.loop_var, o.extent) for o in site.loops), *loops):
        enter(var, extent)
    return ir.grid(loops, visit(body))
