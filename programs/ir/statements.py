"""Building sequences, loops and guards, and walking over statements alone."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from tvm import tirx

from .expressions import all_of, cast, constant_int, integer
from .nodes import (
    SERIAL,
    THREAD_BINDING,
    BlockRealize,
    Expr,
    Loop,
    Stmt,
    Var,
    all_same,
    dtype_of,
    listed,
    replace,
    replace_block,
)


def sequence(stmts: Iterable[Stmt | None]) -> Stmt | None:
    """Joins statements into one flat sequence, skipping None. Returns None if none is left."""
    flat = [part for stmt in stmts if stmt is not None for part in statements_of(stmt)]
    if not flat:
        return None
    return flat[0] if len(flat) == 1 else tirx.SeqStmt(flat)


def statements_of(stmt: Stmt) -> list[Stmt]:
    """Returns the members of a sequence, or a list of the statement itself if it is not one."""
    return listed(stmt.seq) if type(stmt) is tirx.SeqStmt else [stmt]


def loop(var: Var, extent: Expr, body: Stmt, kind: int = SERIAL) -> Loop:
    """Returns a loop from 0 to ``extent``."""
    dtype = dtype_of(var)
    return tirx.For(var, integer(0, dtype), cast(extent, dtype), kind, body)


def thread_axis(loop: Loop) -> str:
    """The axis that a loop is bound to, such as ``threadIdx.x``, or an empty string."""
    return "" if loop.kind != THREAD_BINDING else str(loop.thread_binding.thread_tag)


def nest(loops: Sequence[Loop], body: Stmt) -> Stmt:
    """Returns copies of the given loops, outermost first, around a new body."""
    for outer in reversed(loops):
        body = replace(outer, body=body)
    return body


def grid(ranges: Sequence[tuple[Var, Expr]], body: Stmt) -> Stmt:
    """Returns serial loops around a body, one for each ``(variable, extent)``, outermost first."""
    for var, extent in reversed(ranges):
        body = loop(var, extent, body)
    return body


def guarded(conditions: Iterable[Expr], body: Stmt) -> Stmt:
    """Returns the body under an ``if`` of all the conditions, or bare if they are constant true."""
    condition = all_of(conditions)
    return body if constant_int(condition) else tirx.IfThenElse(condition, body, None)


def no_op() -> Stmt:
    return tirx.Evaluate(tirx.const(0, "int32"))


def children(stmt: Stmt) -> list[Stmt]:
    """Returns the statements directly inside a statement. A block's ``init`` precedes its body."""
    kind = type(stmt)
    if kind in (tirx.For, tirx.While, tirx.AttrStmt):
        return [stmt.body]
    if kind is tirx.SeqStmt:
        return listed(stmt.seq)
    if kind is BlockRealize:
        block = stmt.block
        return [block.body] if block.init is None else [block.init, block.body]
    if kind is tirx.IfThenElse:
        return [stmt.then_case] if stmt.else_case is None else [stmt.then_case, stmt.else_case]
    return []


def map_children(stmt: Stmt, change: Callable[[Stmt], Stmt | None]) -> Stmt | None:
    """Rebuild a statement with ``change`` applied to each of its children.

    A child for which ``change`` returns None is removed. If all are removed, the result is None.
    """
    if not (old := children(stmt)):
        return stmt
    new = [change(child) for child in old]
    if all_same(old, new):
        return stmt
    if all(child is None for child in new):
        return None
    if type(stmt) is tirx.SeqStmt:
        return sequence(new)
    if type(stmt) is BlockRealize:
        body = no_op() if new[-1] is None else new[-1]
        return replace_block(stmt, init=new[0] if len(new) == 2 else None, body=body)
    if type(stmt) is tirx.IfThenElse:
        if new[0] is None:
            return tirx.IfThenElse(tirx.Not(stmt.condition), new[1], None)
        return tirx.IfThenElse(stmt.condition, new[0], new[1] if len(new) == 2 else None)
    return replace(stmt, body=new[0])


def transform(stmt: Stmt, rule: Callable[[Stmt], Stmt | None]) -> Stmt | None:
    """Apply a rule to every statement, innermost first."""
    rebuilt = map_children(stmt, lambda child: transform(child, rule))
    return None if rebuilt is None else rule(rebuilt)


def walk(stmt: Stmt, above: tuple[Stmt, ...] = ()) -> Iterator[tuple[Stmt, ...]]:
    """Yields the path from the top down to each statement, parents first and in program order."""
    paths = [(*above, stmt)]
    while paths:
        yield (path := paths.pop())
        paths += [(*path, child) for child in reversed(children(path[-1]))]


def loops_on(path: Iterable[Stmt]) -> list[Loop]:
    return [stmt for stmt in path if isinstance(stmt, tirx.For)]


def trip_count(loops: Iterable[Loop]) -> int:
    """Returns the product of the loops' extents. One that is not constant counts as 1."""
    return math.prod(constant_int(loop.extent) or 1 for loop in loops)
