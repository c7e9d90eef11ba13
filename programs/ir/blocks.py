"""Reading and building blocks, and a function's root block."""

from collections.abc import Iterable, Sequence

import tvm
from tvm import s_tir, tirx

from .expressions import all_of, cast
from .nodes import (
    REDUCE,
    SPATIAL,
    BlockRealize,
    Buffer,
    Expr,
    Func,
    IterVar,
    Realize,
    SBlock,
    Stmt,
    Var,
    buffer_of,
    dtype_of,
    listed,
    replace_block,
)
from .regions import with_regions
from .statements import no_op, walk
from .traversal import accesses


def blocks_in(stmt: Stmt) -> list[Realize]:
    """Returns every block in a statement, the statement itself included, in program order."""
    return [path[-1] for path in walk(stmt) if type(path[-1]) is BlockRealize]


def name_of(realize: Realize) -> str:
    return str(realize.block.name_hint)


def bindings(realize: Realize) -> dict[Var, Expr]:
    """Maps each of a block's axis variables to the value that it is bound to."""
    pairs = zip(listed(realize.block.iter_vars), listed(realize.iter_values), strict=True)
    return {axis.var: value for axis, value in pairs}


def init_conditions(block: SBlock) -> list[Expr]:
    """The conditions under which a block runs its ``init``."""
    return [tirx.EQ(a.var, a.dom.min) for a in block.iter_vars if a.iter_type == REDUCE]


def new_axis(var: Var, extent: Expr, kind: int = SPATIAL) -> IterVar:
    """Returns a block axis that ranges from 0 to ``extent``."""
    dtype = dtype_of(var)
    domain = tvm.ir.Range.from_min_extent(tirx.const(0, dtype), cast(extent, dtype))
    return tirx.IterVar(domain, var, kind)


def new_block(
    name: str,
    axes: Sequence[IterVar],
    values: Sequence[Expr],
    body: Stmt,
    conditions: Iterable[Expr] = (),
    init: Stmt | None = None,
) -> Realize:
    """Returns a block whose axes are bound to ``values``, with ``conditions`` as its predicate."""
    block = with_regions(s_tir.SBlock(list(axes), [], [], name, body, init))
    typed = [cast(value, dtype_of(axis.var)) for axis, value in zip(axes, values, strict=True)]
    return BlockRealize(typed, all_of(conditions), block)


def temporaries(func: Func) -> list[Buffer]:
    """Returns the buffers that a normalized function allocates, all of them in its root block."""
    return list(func.body.block.alloc_buffers)


def with_root(func: Func, body: Stmt | None, allocated: Sequence[Buffer] | None = None) -> Func:
    """A function with another body under its root block. Unused temporaries are dropped."""
    body = no_op() if body is None else body
    used = set(map(buffer_of, accesses(body)))
    kept = [b for b in (temporaries(func) if allocated is None else allocated) if b in used]
    return func.with_body(replace_block(func.body, body=body, alloc_buffers=kept))
