"""Unrolls a time loop: one whose iterations run in order, around nests that ranks can share.

The function stays as it is. Only the plan of its ranks lists the nests once for each iteration.
"""

from .. import ir
from ..errors import ScheduleError
from ..ir import Expr, Loop, Stmt, Var
from .linear import Ranges

MAX_UNROLLED_NESTS = 4096
"""A rank's script has no loops, so it grows with every nest that it runs."""
_MAX_DISTINCT_ITERATIONS = 64
"""Iterations that differ in more than their indices each need kernels of their own."""


def _without_counter_axes(stmt: Stmt, counter: Var) -> Stmt:
    """Removes a block's axes that depend on the counter alone, and inlines their values."""
    if not isinstance(stmt, ir.BlockRealize):
        return ir.map_children(stmt, lambda child: _without_counter_axes(child, counter))
    block, pairs = stmt.block, list(zip(stmt.block.iter_vars, stmt.iter_values, strict=True))
    for axis, value in pairs if block.init is not None else ():
        if axis.iter_type == ir.REDUCE and ir.uses(value, {counter}):
            raise ScheduleError(f'cannot unroll {counter.name}: "{block.name_hint}" sums over it.')
    inlined = {axis.var: value for axis, value in pairs if ir.variables(value) == {counter}}
    kept = [(axis, value) for axis, value in pairs if axis.var not in inlined]
    block = ir.replace(
        block,
        iter_vars=[axis for axis, _ in kept],
        init=block.init and ir.substitute(block.init, inlined),
        body=_without_counter_axes(ir.substitute(block.body, inlined), counter),
        reads=[],
        writes=[],
    )
    return ir.BlockRealize([value for _, value in kept], stmt.predicate, block)


def _with_indices_at(body: Stmt, counter: Var, value: int) -> Stmt:
    """Puts a value for the counter into the indices, and folds those that become constant."""

    def fix(index: Expr) -> Expr:
        fixed = ir.substitute(index, {counter: value})
        is_constant = ir.variables(index) == {counter} and not ir.collect(index, ir.Load)
        return Ranges().simplify(fixed) if is_constant else fixed

    for buffer in dict.fromkeys(map(ir.buffer_of, ir.accesses(body))):
        body = ir.redirect(body, buffer, buffer, lambda indices: list(map(fix, indices)))
    return body


def check_unrolled_count(loop: Loop, count: int) -> None:
    if count > MAX_UNROLLED_NESTS:
        raise ScheduleError(
            f"cannot spread the nests inside {loop.loop_var.name} over ranks: they would run "
            f"{count:,} times in all, and the limit is {MAX_UNROLLED_NESTS:,}. Run fewer "
            "iterations in each call."
        )


def iterations_of(loop: Loop) -> list[Stmt]:
    """Returns the body of each iteration. Raises ``ScheduleError`` if it cannot.

    A body that does not use the loop's counter is the same object every time.
    """
    counter, count = loop.loop_var, int(loop.extent)
    check_unrolled_count(loop, count * len(ir.statements_of(loop.body)))
    body = _without_counter_axes(loop.body, counter)
    if not ir.uses(body, {counter}):
        return [body] * count
    if count > _MAX_DISTINCT_ITERATIONS and ir.uses(_with_indices_at(body, counter, 0), {counter}):
        raise ScheduleError(
            f"cannot spread the nests inside {counter.name} over ranks: they use it outside "
            f"their indices, which limits it to {_MAX_DISTINCT_ITERATIONS} iterations."
        )
    return [ir.substitute(_with_indices_at(body, counter, n), {counter: n}) for n in range(count)]
