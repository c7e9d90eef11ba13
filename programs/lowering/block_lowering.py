"""The first steps of lowering on any target: blocks are opened and temporaries shrunk."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from .. import ir
from ..analysis.linear import Linear, Ranges, is_negative
from ..ir import Buffer, Expr, Func, Loop, Stmt, Var
from . import llvm

IMPLEMENTATION = "tilewright.implementation"
"""A function's attribute: its body with tensor intrinsics in place, which is what gets compiled."""

_UNBOUNDED_WINDOW = 2**30
_MOST_PADDING = 4096


def decide(condition: Expr, ranges: Ranges) -> Expr | bool:
    """A comparison of indices in its linear form, or its truth if the ranges settle that."""
    if isinstance(condition, tirx.IntImm):
        return bool(condition.value)
    if isinstance(condition, tirx.EQ) and ir.dtype_of(condition.a) in ("int32", "int64"):
        gap = ranges.linear(condition.a) - ranges.linear(condition.b)
        return tirx.EQ(gap.expr("int64"), ir.cast(0, "int64")) if gap.terms else gap.offset == 0
    if (form := ranges.below_zero(condition)) is None:
        return condition
    low, high = ranges.bounds(form)
    return high < 0 if high < 0 or low >= 0 else is_negative(form)


def branch(
    conditions: Sequence[Expr | bool], yes: Stmt | None, no: Stmt | None = None
) -> Stmt | None:
    """An ``if``, or the one branch that is taken when the conditions are settled."""
    if any(condition is False for condition in conditions):
        return no
    test = ir.all_of(condition for condition in conditions if condition is not True)
    if ir.constant_int(test) or (yes is None and no is None):
        return yes
    return (
        tirx.IfThenElse(tirx.Not(test), no, None) if yes is None else tirx.IfThenElse(test, yes, no)
    )


def lower_blocks(stmt: Stmt, ranges: Ranges, values: Mapping[Var, Expr]) -> Stmt | None:
    """A statement without blocks: predicates and ``init`` become conditions on loop variables."""

    def conditions(condition: Expr, known: Mapping[Var, Expr]) -> list[Expr | bool]:
        return [decide(part, ranges) for part in ir.conjuncts(ir.substitute(condition, known))]

    if isinstance(stmt, ir.BlockRealize):
        block = stmt.block
        own = {var: ir.substitute(value, values) for var, value in ir.bindings(stmt).items()}
        inner = {**values, **own}
        init = None if block.init is None else lower_blocks(block.init, ranges, inner)
        first = branch(conditions(ir.all_of(ir.init_conditions(block)), inner), init)
        body = ir.sequence([first, lower_blocks(block.body, ranges, inner)])
        return branch(conditions(stmt.predicate, values), body)
    if isinstance(stmt, tirx.IfThenElse):
        branches = [lower_blocks(child, ranges, values) for child in ir.children(stmt)]
        return branch(conditions(stmt.condition, values), *branches)
    if isinstance(stmt, tirx.For):
        start, extent = ir.substitute([stmt.min, stmt.extent], values)
        if ir.constant_int(start) != 0:
            values = {**values, stmt.loop_var: stmt.loop_var + start}
        stmt = ir.replace(stmt, min=ir.cast(0, ir.dtype_of(stmt.loop_var)), extent=extent)
        ranges.enter(stmt)
    elif isinstance(stmt, tirx.While):
        stmt = ir.replace(stmt, condition=ir.substitute(stmt.condition, values))
    elif not isinstance(stmt, tirx.SeqStmt):
        return ir.substitute(stmt, values)
    return ir.map_children(stmt, lambda child: lower_blocks(child, ranges, values))


@dataclass(frozen=True)
class Window:
    """The box of a temporary that one iteration of its home loop touches."""

    starts: list[Linear]
    shape: list[Expr]


def window_of(
    buffer: Buffer, opened: Stmt, home: Sequence[Loop], ranges: Ranges, around: Collection[Var] = ()
) -> Window:
    """``around`` has the variables of any loops around the statement."""
    outer = {loop.loop_var for loop in home}
    inner = {*around, *(loop.loop_var for loop in ir.collect(opened, tirx.For))} - outer
    touched = [list(access.indices) for access in ir.accesses(opened, buffer)]
    starts, shape = [], []
    for dim, size in enumerate(buffer.shape):
        found = ranges.window([indices[dim] for indices in touched], inner)
        if found is None or found[1] >= (ir.constant_int(size) or _UNBOUNDED_WINDOW):
            starts.append(Linear())
            shape.append(size)
        else:
            starts.append(found[0])
            shape.append(ir.cast(found[1], "int32"))
    return Window(starts, shape)


def aligned(window: Window, buffer: Buffer, func: Func) -> Window:
    """A window with the padding that ``storage_align`` asked for."""
    shape = list(window.shape)
    for realize in ir.blocks_in(func.body):
        writes = realize.block.writes
        for index, dim, factor, offset in realize.block.annotations.get("buffer_dim_align", ()):
            sizes = [ir.constant_int(size) or 0 for size in shape[dim + 1 :]]
            if (
                index < len(writes)
                and writes[index].source.same_as(buffer)
                and sizes
                and all(sizes)
            ):
                longer = range(sizes[0], sizes[0] + min(factor, _MOST_PADDING))
                fits = (n for n in longer if n * math.prod(sizes[1:]) % factor == offset % factor)
                shape[dim + 1] = ir.cast(next(fits, sizes[0]), "int32")
    return Window(window.starts, shape)


def shrink(
    opened: Stmt,
    buffer: Buffer,
    window: Window,
    ranges: Ranges,
    copies: Sequence[tuple[Expr, int]] = (),
) -> tuple[Stmt, Buffer]:
    """Keep a temporary at the size of its window, with a copy for each value of some indices."""
    shape = [*(count for _, count in copies), *window.shape]
    small = ir.new_buffer(buffer.name, shape, ir.dtype_of(buffer), buffer.scope())

    def shift(indices: list[Expr]) -> list[Expr]:
        return [at for at, _ in copies] + [
            (ranges.linear(i) - start).expr()
            for i, start in zip(indices, window.starts, strict=True)
        ]

    return ir.redirect(opened, buffer, small, shift), small


def flatten(body: Stmt, flat: Mapping[Buffer, Buffer], ranges: Ranges) -> Stmt:
    """Send each access to a buffer of one dimension."""

    def move(node: Any) -> Any:
        if isinstance(node, ir.Call):
            is_pointer = ir.call_name(node) == "buffer_data" and node.args[0] in flat
            return tirx.buffer_data(flat[node.args[0]]) if is_pointer else node
        if (buffer := ir.buffer_of(node)) not in flat:
            return node
        index = llvm.row_major(node.indices, buffer.shape)
        is_vector = "x" in ir.dtype_of(index)
        cell = [ranges.analyzer.simplify(index) if is_vector else ranges.linear(index).expr()]
        if isinstance(node, ir.Load):
            return tirx.BufferLoad(flat[buffer], cell)
        return tirx.BufferStore(flat[buffer], node.value, cell)

    return ir.rewrite(body, (ir.Load, tirx.BufferStore, ir.Call), move)
