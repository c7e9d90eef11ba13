"""Replacing loop variables by expressions in new ones, as splitting and fusing do."""

from collections.abc import Mapping, Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.ir import Expr, Stmt, Var

from .cursor import Cursor
from .data_expressions import IndexArithmetic


def rebind_loops(
    cursor: Cursor,
    loops: Sequence[tuple[Var, Expr]],
    values: Mapping[Var, Expr],
    body: Stmt,
    guards: Sequence[Expr] = (),
    preserve_unit_iters: bool = True,
) -> Stmt:
    """Returns new loops around a body, in which the old loop variables are replaced by ``values``.

    ``loops`` has each new variable and its extent, and ``cursor`` is where the nest will stand. The
    guards become part of the predicate of each block in the body.
    """
    ranges, arithmetic = Ranges(), IndexArithmetic(cursor.func)

    def bind_range(var: Var, extent: Expr) -> None:
        # To preserve a loop of extent 1, hide its range, or its variable would simplify to 0.
        if ir.constant_int(extent) != 1 or not preserve_unit_iters:
            ranges.bind(var, extent)

    def rebind(expr: Expr) -> Expr:
        if not ir.uses(expr, values):
            return expr
        rebound = ir.substitute(expr, values)
        return ranges.simplify(rebound) if arithmetic.is_index(expr) else rebound

    def rebind_condition(expr: Expr) -> Expr:
        if isinstance(expr, tirx.LT) and ir.dtype_of(expr.a) in ("int32", "int64"):
            return tirx.LT(rebind(expr.a), rebind(expr.b))
        return ir.substitute(expr, values)

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, ir.BlockRealize):
            tests = list(map(rebind_condition, ir.conjuncts(stmt.predicate)))
            # A test that loads data may run only in the iterations that the guards allow.
            predicate = ir.all_of([*guards, *tests] if ir.accesses(tests) else [*tests, *guards])
            return ir.BlockRealize(list(map(rebind, stmt.iter_values)), predicate, stmt.block)
        if isinstance(stmt, tirx.For) and not ir.collect(stmt.extent, ir.Load):
            stmt = ir.replace(stmt, extent=rebind(stmt.extent))
            bind_range(stmt.loop_var, stmt.extent)
        elif not isinstance(stmt, tirx.SeqStmt):
            # This statement may read memory outside any block, where no predicate protects it.
            return ir.guarded(guards, ir.substitute(stmt, values))
        return ir.map_children(stmt, visit)

    for var, extent in (*((outer.loop_var, outer.extent) for outer in cursor.loops), *loops):
        bind_range(var, extent)
    return ir.grid(loops, visit(body))
