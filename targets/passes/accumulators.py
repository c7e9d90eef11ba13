"""Keeping a reduction's tile in registers while its loops run.

Before::

    for k in range(K):
        for j in vectorized(16):
            if k == 0: C[i, j] = 0
            C[i, j] += A[i, k] * B[k, j]

After::

    for j in vectorized(16): held[j] = 0
    for k in range(K):
        for j in vectorized(16): held[j] += A[i, k] * B[k, j]
    for j in vectorized(16): C[i, j] = held[j]
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.reductions import Update, as_update, reads_own_cell
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt, Var
from tilewright.programs.lowering.block_lowering import branch, decide

from .tails import is_static

_LARGEST_TILE = 1024


@dataclass(frozen=True)
class ReductionNest:
    """Perfectly nested loops around one store, with its guards and its ``init``."""

    loops: list[Loop]
    guards: list[Expr]
    init: Stmt | None
    store: Stmt

    @property
    def tile(self) -> list[Loop]:
        return [loop for loop in self.loops if ir.uses(self.store.indices, {loop.loop_var})]

    @property
    def steps(self) -> dict[Var, int]:
        """The variables of the loops that stay on one cell, each with its first value."""
        tile = {loop.loop_var for loop in self.tile}
        return {loop.loop_var: 0 for loop in self.loops if loop.loop_var not in tile}


def hold_in_registers(stmt: Stmt, ranges: Ranges, made: list[Buffer]) -> Stmt:
    """Rewrite each nest that allows it. The buffers that stand for registers are listed."""
    nest = nest_at(stmt, ranges) if isinstance(stmt, tirx.For) else None
    if nest is not None and (held := _rewritten(nest, ranges, made)) is not None:
        return held
    return ir.map_children(stmt, lambda child: hold_in_registers(child, ranges, made))


def nest_at(top: Loop, ranges: Ranges) -> ReductionNest | None:
    loops, guards, node = [], [], top
    while isinstance(node, tirx.For) or (
        isinstance(node, tirx.IfThenElse) and node.else_case is None
    ):
        if isinstance(node, tirx.For):
            loops.append(node)
        else:
            guards += ir.conjuncts(node.condition)
        node = ir.children(node)[0]
    *first, store = ir.statements_of(node)
    if not isinstance(store, tirx.BufferStore) or ir.uses(store.indices, {top.loop_var}):
        return None
    init = first[0] if first else None
    if init is not None and not (
        len(first) == 1
        and isinstance(init, tirx.IfThenElse)
        and init.else_case is None
        and isinstance(init.then_case, tirx.BufferStore)
    ):
        return None
    nest, own = (
        ReductionNest(loops, guards, init, store),
        tirx.BufferLoad(store.buffer, store.indices),
    )
    variables = {loop.loop_var for loop in loops}
    is_plain = (
        all(loop.kind != ir.PARALLEL and not ir.uses(loop.extent, variables) for loop in loops)
        and ir.dtype_of(store.value) == ir.dtype_of(store.buffer)
        and all(map(is_static, nest.tile))
        and math.prod(int(loop.extent) for loop in nest.tile) <= _LARGEST_TILE
        and not ir.collect([store.indices, *guards, *(loop.extent for loop in loops)], ir.Load)
        and all(ir.same(a.indices, own.indices) for a in ir.accesses(node, store.buffer))
        and (init is None or init.then_case.buffer.same_as(store.buffer))
        and _has_distinct_cells(nest, ranges)
    )
    return nest if is_plain else None


def _has_distinct_cells(nest: ReductionNest, ranges: Ranges) -> bool:
    extents = {loop.loop_var: int(loop.extent) for loop in nest.tile}
    told_apart = {var for var, extent in extents.items() if extent == 1}
    for index in nest.store.indices:
        moving, reach = ranges.linear(index).split(extents)[0], 0
        if not moving.is_affine:
            continue
        for var, step in sorted(moving.terms.items(), key=lambda term: abs(term[1])):
            if abs(step) <= reach:
                break
            reach += abs(step) * (extents[var] - 1)
        else:
            told_apart |= moving.terms.keys()
    return len(told_apart) == len(extents)


def tile_guards(nest: ReductionNest, ranges: Ranges) -> list[Expr | bool] | None:
    """When a cell gets any update at all. That must be so at the first step, or at none."""
    steps = nest.steps
    guards = [loop.extent > 0 for loop in nest.loops if ir.constant_int(loop.extent) is None]
    for guard in nest.guards:
        if ir.uses(guard, steps):
            form = ranges.below_zero(guard)
            moving = None if form is None else form.split(steps)[0]
            if moving is None or not moving.is_affine or min(moving.terms.values(), default=1) < 0:
                return None
        guards.append(ir.substitute(guard, steps))
    return [decide(guard, ranges) for guard in guards]


def starts_at_first_step(nest: ReductionNest, ranges: Ranges) -> bool:
    """Whether the ``init`` can only run when every loop over the steps is at zero."""
    pinned = {loop.loop_var for loop in nest.loops if ir.constant_int(loop.extent) == 1}
    for condition in ir.conjuncts(nest.init.condition) if nest.init is not None else ():
        if isinstance(condition, tirx.EQ):
            gap = ranges.linear(condition.a) - ranges.linear(condition.b)
            if ranges.bounds(gap)[0] == 0 and min(gap.terms.values(), default=0) > 0:
                pinned |= {term for term in gap.terms if isinstance(term, tirx.Var)}
    return nest.init is None or pinned >= nest.steps.keys()


def _lanes_of(nest: ReductionNest) -> list[Loop]:
    """A vectorized loop over the steps, and the unrolled one around it: each keeps a partial."""
    last = nest.loops[-1]
    if last.kind != ir.VECTORIZED or last.loop_var not in nest.steps or not is_static(last):
        return []
    unrolled = [o for o in nest.loops if o.kind == ir.UNROLLED and o.loop_var in nest.steps]
    return [*(o for o in unrolled[-1:] if int(o.extent) <= 8), last]


def _rewritten(nest: ReductionNest, ranges: Ranges, made: list[Buffer]) -> Stmt | None:
    guards, store, tile = tile_guards(nest, ranges), nest.store, nest.tile
    if guards is None:
        return None
    is_hoistable, update = starts_at_first_step(nest, ranges), as_update(store)
    lanes = _lanes_of(nest) if update is not None and is_hoistable else []
    held = ir.new_buffer(
        "held", [o.extent for o in (*tile, *lanes)], ir.dtype_of(store.buffer), "local"
    )
    made.append(held)
    at = [loop.loop_var for loop in (*tile, *lanes)]

    def in_registers(stmt: Stmt) -> Stmt:
        return ir.redirect(stmt, store.buffer, held, lambda _: at)

    def each_cell(body: Stmt) -> Stmt | None:
        guarded = branch(guards, body)
        return None if guarded is None else ir.nest(tile, guarded)

    starts: list[Expr | bool] = [False]
    start = None
    if nest.init is not None and is_hoistable:
        first = ir.substitute(nest.init, nest.steps)
        starts, start = [decide(c, ranges) for c in ir.conjuncts(first.condition)], first.then_case
    step = ir.sequence([None if is_hoistable else nest.init, store])
    steps = ir.nest(nest.loops, ir.guarded(nest.guards, in_registers(step)))
    own = tirx.BufferLoad(store.buffer, store.indices)
    if lanes and update is not None:
        clear = ir.nest(lanes, tirx.BufferStore(held, update.identity, at))
        total = tirx.BufferLoad(held, [*at[: len(tile)], *[0] * len(lanes)])
        finish = [
            *_fold(held, tile, lanes, update),
            ir.replace(store, value=update.operator(own, total)),
        ]
        return ir.sequence(
            [
                each_cell(ir.sequence([branch(starts, start), clear])),
                steps,
                each_cell(ir.sequence(finish)),
            ]
        )
    fetch = tirx.BufferStore(held, own, at)
    if start is not None and any(reads_own_cell(x, store) for x in ir.collect(start, ir.Load)):
        load = each_cell(ir.sequence([fetch, branch(starts, in_registers(start))]))
    elif start is None or ir.uses([s for s in starts if not isinstance(s, bool)], at):
        load = each_cell(branch(starts, start and in_registers(start), fetch))
    else:
        load = branch(starts, each_cell(in_registers(start)), each_cell(fetch))
    return ir.sequence([load, steps, each_cell(ir.replace(store, value=tirx.BufferLoad(held, at)))])


def _fold(held: Buffer, tile: Sequence[Loop], lanes: Sequence[Loop], update: Update) -> list[Stmt]:
    """Combine a cell's partial results into the first: whole vectors, then halves of one."""
    cell, width = [loop.loop_var for loop in tile], int(lanes[-1].extent)
    vectors = [[n] for n in range(int(lanes[0].extent))] if len(lanes) > 1 else [[]]
    pairs = [(vector, 0, width) for vector in vectors[1:]]
    while width > 1:
        pairs.append((vectors[0], width - width // 2, width // 2))
        width -= width // 2
    stmts = []
    for vector, offset, count in pairs:
        lane = tirx.Var("lane", "int32")
        into, other = [*cell, *vectors[0], lane], [*cell, *vector, lane + offset]
        value = update.operator(tirx.BufferLoad(held, into), tirx.BufferLoad(held, other))
        stmts.append(ir.loop(lane, count, tirx.BufferStore(held, value, into), ir.VECTORIZED))
    return stmts
