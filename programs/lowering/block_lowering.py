"""The first lowering passes of every target: remove blocks, compact temporaries, flatten buffers.

S: (4,), X: (4, 8)                            S: (1,), X: (32,)
for i in range(4):                            for i in range(4):
    for k in range(8):                            for k in range(8):
        with T.sblock("sum"):          ->             if k == 0:
            with T.init():                                S[0] = 0
                S[vi] = 0                             S[0] += X[i * 8 + k]
            S[vi] += X[vi, vk]                    Y[i] = S[0]
    with T.sblock("copy"):
        Y[vi] = S[vi]
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx

from .. import ir
from ..analysis.linear import INDEX_TYPES, Linear, Ranges, less_than_zero, narrows, reads_data
from ..ir import Buffer, Expr, Func, Loop, Node, Stmt, Var
from . import llvm

TENSORIZED_BODY = "tilewright.implementation"
"""The attribute that holds a function's body with its tensor intrinsics in place.

If a function has it, that body is compiled instead of the function's own.
"""

_MAX_PADDING = 4096


def fold_condition(condition: Expr, ranges: Ranges) -> Expr | bool:
    """Returns True or False if the ranges settle a condition, else the condition itself.

    A comparison of indices is returned in its linear form.
    """
    if isinstance(condition, tirx.IntImm):
        return bool(condition.value)
    is_equation = isinstance(condition, tirx.EQ) and ir.dtype_of(condition.a) in INDEX_TYPES
    if is_equation and not reads_data(condition):
        gap = ranges.linear(condition.a) - ranges.linear(condition.b)
        return tirx.EQ(gap.expr("int64"), ir.cast(0, "int64")) if gap.terms else gap.offset == 0
    if (form := ranges.inequality_form(condition)) is None:
        return condition
    low, high = ranges.bounds(form)
    return high < 0 if high < 0 or low >= 0 else less_than_zero(form)


def folded_if(
    conditions: Sequence[Expr | bool], yes: Stmt | None, no: Stmt | None = None
) -> Stmt | None:
    """Returns an ``if`` on all the conditions, or only the branch taken if they are settled."""
    if any(condition is False for condition in conditions):
        return no
    test = ir.all_of(condition for condition in conditions if condition is not True)
    if ir.constant_int(test) or (yes is None and no is None):
        return yes
    return (
        tirx.IfThenElse(tirx.Not(test), no, None) if yes is None else tirx.IfThenElse(test, yes, no)
    )


def lower_blocks(stmt: Stmt, ranges: Ranges, values: Mapping[Var, Expr]) -> Stmt | None:
    """Returns a statement without blocks, in which predicates and ``init`` have become ``if``.

    ``values`` has the bindings of the enclosing blocks' axes. Each loop is entered in ``ranges``.
    """

    def conditions(condition: Expr, known: Mapping[Var, Expr]) -> list[Expr | bool]:
        return [
            fold_condition(part, ranges) for part in ir.conjuncts(ir.substitute(condition, known))
        ]

    if isinstance(stmt, ir.BlockRealize):
        block = stmt.block
        own = {var: ir.substitute(value, values) for var, value in ir.bindings(stmt).items()}
        inner = {**values, **own}
        init = None if block.init is None else lower_blocks(block.init, ranges, inner)
        first = folded_if(conditions(ir.all_of(ir.init_conditions(block)), inner), init)
        body = ir.sequence([first, lower_blocks(block.body, ranges, inner)])
        return folded_if(conditions(stmt.predicate, values), body)
    if isinstance(stmt, tirx.IfThenElse):
        branches = [lower_blocks(child, ranges, values) for child in ir.children(stmt)]
        return folded_if(conditions(stmt.condition, values), *branches)
    if isinstance(stmt, tirx.For):
        start, extent = ir.substitute([stmt.min, stmt.extent], values)
        if ir.constant_int(start) != 0:
            values = {**values, stmt.loop_var: stmt.loop_var + start}
        stmt = ir.replace(stmt, min=ir.cast(0, ir.dtype_of(stmt.loop_var)), extent=extent)
        ranges.enter(stmt)
        ranges.note_shift(stmt, start)
    elif isinstance(stmt, tirx.While):
        stmt = ir.replace(stmt, condition=ir.substitute(stmt.condition, values))
    elif not isinstance(stmt, tirx.SeqStmt):
        return ir.substitute(stmt, values)
    return ir.map_children(stmt, lambda child: lower_blocks(child, ranges, values))


@dataclass(frozen=True)
class Window:
    """The region of a temporary that one iteration of the loops around its allocation touches."""

    starts: list[Linear]
    shape: list[Expr]


def window_of(
    buffer: Buffer,
    lowered: Stmt,
    outer_loops: Sequence[Loop],
    ranges: Ranges,
    around: Collection[Var] = (),
) -> Window:
    """Returns the window of a buffer that is allocated inside ``outer_loops``.

    ``lowered`` is a statement without blocks, and ``around`` has the variables of any loops around
    it. A dimension whose range cannot be narrowed keeps its full size.
    """
    outer = {loop.loop_var for loop in outer_loops}
    inner = {*around, *(loop.loop_var for loop in ir.collect(lowered, tirx.For))} - outer
    touched = [ir.listed(access.indices) for access in ir.accesses(lowered, buffer)]
    starts, shape = [], []
    for dim, size in enumerate(buffer.shape):
        found = ranges.window([indices[dim] for indices in touched], inner)
        if found is None or not narrows(found[1], size):
            starts.append(Linear())
            shape.append(size)
        else:
            starts.append(found[0])
            shape.append(ir.cast(found[1], "int32"))
    return Window(starts, shape)


def with_alignment(window: Window, buffer: Buffer, func: Func) -> Window:
    """Returns a window with the padding that ``storage_align`` asked for."""
    shape = list(window.shape)
    for realize in ir.blocks_in(func.body):
        writes = realize.block.writes
        for index, dim, factor, offset in realize.block.annotations.get("buffer_dim_align", ()):
            sizes = [ir.constant_int(size) or 0 for size in shape[dim + 1 :]]
            is_for_buffer = index < len(writes) and writes[index].source.same_as(buffer)
            if is_for_buffer and sizes and all(sizes):
                longer = range(sizes[0], sizes[0] + min(factor, _MAX_PADDING))
                fits = (n for n in longer if n * math.prod(sizes[1:]) % factor == offset % factor)
                shape[dim + 1] = ir.cast(next(fits, sizes[0]), "int32")
    return Window(window.starts, shape)


def _as_index(index: Expr) -> Expr:
    """Returns an index that is in range in a signed type that is wide enough to add it up."""
    return index if ir.dtype_of(index).startswith(INDEX_TYPES) else ir.cast(index, "int32")


def compact_buffer(
    lowered: Stmt,
    buffer: Buffer,
    window: Window,
    ranges: Ranges,
    copies: Sequence[tuple[Expr, int]] = (),
) -> tuple[Stmt, Buffer]:
    """Replace a temporary by one the size of its window. Returns the new statement and buffer.

    Each ``(index, count)`` in ``copies`` adds a leading dimension, so that each value of the index,
    such as a thread's number, has its own copy.
    """
    shape = [*(count for _, count in copies), *window.shape]
    compact = ir.new_buffer(buffer.name, shape, ir.dtype_of(buffer), buffer.scope())

    def shift(indices: list[Expr]) -> list[Expr]:
        return [at for at, _ in copies] + [
            (ranges.linear(_as_index(i)) - start).expr()
            for i, start in zip(indices, window.starts, strict=True)
        ]

    return ir.redirect(lowered, buffer, compact, shift), compact


def _flat_index(indices: list[Expr], shape: list[Expr], ranges: Ranges) -> Expr:
    if (form := ranges.flat_index(indices, shape)) is not None:
        return form.expr()
    flat = llvm.row_major(list(map(_as_index, indices)), shape)
    is_vector = "x" in ir.dtype_of(flat)
    return ranges.analyzer.simplify(flat) if is_vector else ranges.linear(flat).expr()


def flatten_accesses(body: Stmt, flat: Mapping[Buffer, Buffer], ranges: Ranges) -> Stmt:
    """Send each access to the buffer's one-dimensional version in ``flat``, in row-major order."""
    layouts = {
        hash(b): (new, ir.listed(b.shape)) for b, new in flat.items() if tirx.is_buffer_var(b)
    }

    def move(node: Node) -> Node:
        if type(node) is ir.Call:
            is_pointer = ir.call_name(node) == "buffer_data" and node.args[0] in flat
            return tirx.buffer_data(flat[node.args[0]]) if is_pointer else node
        if (found := layouts.get(hash(ir.buffer_of(node)))) is None:
            return node
        index = _flat_index(ir.listed(node.indices), found[1], ranges)
        if type(node) is ir.Load:
            return tirx.BufferLoad(found[0], [index])
        return tirx.BufferStore(found[0], node.value, [index])

    return ir.rewrite(body, (ir.Load, tirx.BufferStore, ir.Call), move)
