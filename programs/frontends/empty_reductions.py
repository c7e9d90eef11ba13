"""Giving a reduction with no terms its initial value.

A block runs its ``init`` in the first iteration of its reduction loops, and there may be none.

    for i, k in T.grid(4, 0):                 for i in range(4):
        with T.sblock("sum"):          ->         with T.sblock("sum"):
            with T.init(): Y[vi] = 0                  Y[vi] = 0
            Y[vi] += X[vi, vk]
"""

from collections.abc import Collection

from tvm import tirx

from .. import ir
from ..ir import Expr, Loop, Realize, Stmt, Var


def _reduces_over(realize: Realize, var: Var) -> bool:
    """Whether a block has an ``init``, and uses a loop for its reduction axes alone."""
    pairs = zip(realize.block.iter_vars, realize.iter_values, strict=True)
    kinds = {int(axis.iter_type) for axis, value in pairs if ir.uses(value, {var})}
    return realize.block.init is not None and kinds == {int(ir.REDUCE)}


def initial_values(loop: Loop) -> Stmt | None:
    """Returns what runs in place of a loop that has no iterations: the ``init`` of its blocks."""

    def keep(stmt: Stmt, loops: tuple[Var, ...]) -> Stmt | None:
        if isinstance(stmt, ir.BlockRealize):
            return _init_block(stmt, loops) if _reduces_over(stmt, loop.loop_var) else None
        if isinstance(stmt, tirx.For):
            body = keep(stmt.body, (*loops, stmt.loop_var))
            is_needed = body is not None and ir.uses(body, {stmt.loop_var})
            return ir.replace(stmt, body=body) if is_needed else body
        if isinstance(stmt, tirx.SeqStmt):
            return ir.sequence(keep(part, loops) for part in stmt.seq)
        return None

    kept = keep(loop, ())
    return None if kept is None or ir.uses(kept, {loop.loop_var}) else ir.with_fresh_variables(kept)


def _init_block(realize: Realize, loops: Collection[Var]) -> Realize:
    block, values = realize.block, ir.bindings(realize)
    axes = [axis for axis in block.iter_vars if axis.iter_type != ir.REDUCE]
    firsts = {axis.var: axis.dom.min for axis in block.iter_vars if axis.iter_type == ir.REDUCE}
    dropped = {var for var in loops if _reduces_over(realize, var)}
    conditions = [c for c in ir.conjuncts(realize.predicate) if not ir.uses(c, dropped)]
    body = ir.substitute(block.init, firsts)
    return ir.new_block(block.name_hint, axes, [values[a.var] for a in axes], body, conditions)


def has_no_iterations(stmt: Stmt) -> bool:
    """Whether a statement is a loop whose extent is a constant below 1."""
    extent = ir.constant_int(stmt.extent) if isinstance(stmt, tirx.For) else None
    return extent is not None and extent < 1


def with_empty_reductions(body: Stmt, scalars: Collection[Var]) -> Stmt:
    """Handles the reduction loops whose extent is zero, or follows from scalar arguments.

    Those whose extent follows from the sizes are left to ``with_edge_cases``, after scheduling.
    """
    if not scalars and not any(map(has_no_iterations, ir.collect(body, tirx.For))):
        return body
    return ir.sequence(_by_cases(_resolved(nest), scalars) for nest in ir.statements_of(body))


def _resolved(stmt: Stmt, extent: Expr | None = None) -> Stmt:
    """Replaces the reductions in loops with no iterations, or with ``extent``, by their init."""
    is_loop = isinstance(stmt, tirx.For)
    is_empty = has_no_iterations(stmt) or (
        is_loop and extent is not None and ir.same(stmt.extent, extent)
    )
    if not is_empty or (first := initial_values(stmt)) is None:
        return ir.map_children(stmt, lambda child: _resolved(child, extent))

    def without_reduction(inner: Stmt) -> Stmt | None:
        is_reduction = isinstance(inner, ir.BlockRealize) and _reduces_over(inner, stmt.loop_var)
        return None if is_reduction else inner

    # The loop's other stores never run, but they still make their buffers written arguments.
    return ir.sequence([first, ir.transform(stmt, without_reduction)])


def _by_cases(nest: Stmt, scalars: Collection[Var], known: tuple[Expr, ...] = ()) -> Stmt:
    """Branches on each reduction extent that depends on scalars. ``known`` are true conditions."""
    if isinstance(nest, tirx.IfThenElse) and not ir.collect(nest.condition, ir.Load):
        yes = _by_cases(nest.then_case, scalars, (*known, nest.condition))
        no = None if nest.else_case is None else _by_cases(nest.else_case, scalars, known)
        return tirx.IfThenElse(nest.condition, yes, no)
    inner = {loop.loop_var for loop in ir.collect(nest, tirx.For)}
    inner |= {axis.var for axis in ir.collect(nest, tirx.IterVar)}
    for loop in ir.collect(nest, tirx.For):
        extent = loop.extent
        if (
            ir.uses(extent, scalars)
            and not ir.uses(extent, inner)
            and not ir.collect(extent, ir.Load)
        ):
            has_terms = tirx.GT(extent, ir.cast(0, ir.dtype_of(extent)))
            if not any(ir.same(has_terms, c) for c in known) and initial_values(loop) is not None:
                otherwise = ir.with_fresh_variables(_resolved(nest, extent))
                return _by_cases(tirx.IfThenElse(has_terms, nest, otherwise), scalars, known)
    return nest
