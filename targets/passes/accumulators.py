"""Keeps a reduction's output tile in registers while its reduction loops run.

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
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import INDEX_TYPES, Ranges, reads_data
from tilewright.programs.analysis.reductions import Update, as_update, reads_own_element
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt, Var
from tilewright.programs.lowering.block_lowering import fold_condition, folded_if

from .tails import is_straight_line

_MAX_TILE_ELEMENTS = 1024


@dataclass(frozen=True)
class ReductionNest:
    """Perfectly nested loops around one reduction update, with its guards and its ``init``."""

    loops: list[Loop]
    guards: list[Expr]
    init: Stmt | None
    store: Stmt

    @property
    def tile(self) -> list[Loop]:
        """The spatial loops: those whose variables index the output."""
        return [loop for loop in self.loops if ir.uses(self.store.indices, {loop.loop_var})]

    @property
    def reduction_vars(self) -> dict[Var, int]:
        """The variables of the reduction loops, each mapped to its first value, zero."""
        tile = {loop.loop_var for loop in self.tile}
        return {loop.loop_var: 0 for loop in self.loops if loop.loop_var not in tile}


def accumulate_in_registers(stmt: Stmt, ranges: Ranges, registers: list[Buffer]) -> Stmt:
    """Rewrites each nest that allows it. Appends the new local buffers to ``registers``."""
    nest = match_reduction_nest(stmt, ranges) if isinstance(stmt, tirx.For) else None
    if nest is not None and (rewritten := _with_accumulator(nest, ranges, registers)) is not None:
        return rewritten
    return ir.map_children(stmt, lambda child: accumulate_in_registers(child, ranges, registers))


def match_reduction_nest(top: Loop, ranges: Ranges) -> ReductionNest | None:
    """Returns the nest that starts at the reduction loop ``top``, or None if there is none.

    The nest must have no parallel loop, and its spatial loops must be unrolled or vectorized and
    cover a small tile. It may access no other element of the output than the one that it updates.
    """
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
    nest = ReductionNest(loops, guards, init, store)
    variables = {loop.loop_var for loop in loops}
    is_supported = (
        all(loop.kind != ir.PARALLEL and not ir.uses(loop.extent, variables) for loop in loops)
        and ir.dtype_of(store.value) == ir.dtype_of(store.buffer)
        and all(map(is_straight_line, nest.tile))
        and math.prod(int(loop.extent) for loop in nest.tile) <= _MAX_TILE_ELEMENTS
        and not ir.collect([store.indices, *guards, *(loop.extent for loop in loops)], ir.Load)
        and all(ir.same(a.indices, store.indices) for a in ir.accesses(node, store.buffer))
        and (init is None or init.then_case.buffer.same_as(store.buffer))
        and _tile_is_injective(nest, ranges)
    )
    return nest if is_supported else None


def is_injective(loops: Iterable[tuple[int, int]]) -> bool:
    """Whether loops, as pairs of a stride and an extent, provably never repeat an index.

    That holds if each stride exceeds the whole span of the loops with smaller strides.
    """
    span = 0
    for stride, extent in sorted(loops, key=lambda loop: loop[0]):
        if stride <= span:
            return False
        span += stride * (extent - 1)
    return True


def _tile_is_injective(nest: ReductionNest, ranges: Ranges) -> bool:
    """Whether the iterations of the spatial loops provably all write different elements."""
    extents = {loop.loop_var: int(loop.extent) for loop in nest.tile}
    distinguished = {var for var, extent in extents.items() if extent == 1}
    for index in nest.store.indices:
        moving = ranges.linear(index).split(extents)[0]
        if moving.is_affine and is_injective((abs(s), extents[v]) for v, s in moving.terms.items()):
            distinguished |= moving.terms.keys()
    return len(distinguished) == len(extents)


def tile_guards(nest: ReductionNest, ranges: Ranges) -> list[Expr | bool] | None:
    """Returns the conditions under which an element of the tile is updated at all.

    They are the guards at the first iteration of the reduction. Returns None if a guard could fail
    there and hold later, since the first iteration then does not decide the matter.
    """
    reduction_vars = nest.reduction_vars
    guards = [loop.extent > 0 for loop in nest.loops if ir.constant_int(loop.extent) is None]
    for guard in nest.guards:
        if ir.uses(guard, reduction_vars):
            form = ranges.inequality_form(guard)
            moving = None if form is None else form.split(reduction_vars)[0]
            if moving is None or not moving.is_affine or min(moving.terms.values(), default=1) < 0:
                return None
        guards.append(ir.substitute(guard, reduction_vars))
    return [fold_condition(guard, ranges) for guard in guards]


def init_runs_first(nest: ReductionNest, ranges: Ranges) -> bool:
    """Whether the ``init`` can run only when all the reduction loops are at zero."""
    at_zero = {loop.loop_var for loop in nest.loops if ir.constant_int(loop.extent) == 1}
    for condition in ir.conjuncts(nest.init.condition) if nest.init is not None else ():
        is_equation = isinstance(condition, tirx.EQ) and ir.dtype_of(condition.a) in INDEX_TYPES
        if is_equation and not reads_data(condition):
            difference = ranges.linear(condition.a) - ranges.linear(condition.b)
            if ranges.bounds(difference)[0] == 0 and min(difference.terms.values(), default=0) > 0:
                at_zero |= {term for term in difference.terms if isinstance(term, tirx.Var)}
    return nest.init is None or at_zero >= nest.reduction_vars.keys()


def _partial_loops(nest: ReductionNest) -> list[Loop]:
    """Returns the reduction loops whose iterations each keep a partial result.

    These are an innermost vectorized reduction loop and, if it is short, the nearest unrolled one.
    """
    last = nest.loops[-1]
    if (
        last.kind != ir.VECTORIZED
        or last.loop_var not in nest.reduction_vars
        or not is_straight_line(last)
    ):
        return []
    unrolled = [
        o for o in nest.loops if o.kind == ir.UNROLLED and o.loop_var in nest.reduction_vars
    ]
    return [*(o for o in unrolled[-1:] if int(o.extent) <= 8), last]


def _with_accumulator(nest: ReductionNest, ranges: Ranges, registers: list[Buffer]) -> Stmt | None:
    """Returns the nest as three parts: fill the accumulator, reduce into it, and store it."""
    guards, store, tile = tile_guards(nest, ranges), nest.store, nest.tile
    if guards is None:
        return None
    is_hoistable, update = init_runs_first(nest, ranges), as_update(store)
    partials = _partial_loops(nest) if update is not None and is_hoistable else []
    shape = [loop.extent for loop in (*tile, *partials)]
    registers.append(acc := ir.new_buffer("held", shape, ir.dtype_of(store.buffer), "local"))
    at = [loop.loop_var for loop in (*tile, *partials)]

    def in_registers(stmt: Stmt) -> Stmt:
        return ir.redirect(stmt, store.buffer, acc, lambda _: at)

    def over_tile(body: Stmt) -> Stmt | None:
        guarded = folded_if(guards, body)
        return None if guarded is None else ir.nest(tile, guarded)

    # The init that can run before the reduction loops, and the tests that say whether it runs.
    tests, init = list[Expr | bool]([False]), None
    if nest.init is not None and is_hoistable:
        first = ir.substitute(nest.init, nest.reduction_vars)
        tests, init = (
            [fold_condition(c, ranges) for c in ir.conjuncts(first.condition)],
            first.then_case,
        )
    body = ir.sequence([None if is_hoistable else nest.init, store])
    reduction = ir.nest(nest.loops, ir.guarded(nest.guards, in_registers(body)))
    output = tirx.BufferLoad(store.buffer, store.indices)
    if partials and update is not None:
        # The partial results start at the identity, and are combined with the output at the end.
        clear = ir.nest(partials, tirx.BufferStore(acc, update.identity, at))
        total = tirx.BufferLoad(acc, [*at[: len(tile)], *[0] * len(partials)])
        finish = [
            *_fold_partials(acc, tile, partials, update),
            ir.replace(store, value=update.operator(output, total)),
        ]
        prologue = over_tile(ir.sequence([folded_if(tests, init), clear]))
        return ir.sequence([prologue, reduction, over_tile(ir.sequence(finish))])
    # The accumulator starts from the init where that runs, and otherwise from the output.
    fetch = tirx.BufferStore(acc, output, at)
    if init is not None and any(reads_own_element(x, store) for x in ir.collect(init, ir.Load)):
        load = over_tile(ir.sequence([fetch, folded_if(tests, in_registers(init))]))
    elif init is None or ir.uses([s for s in tests if not isinstance(s, bool)], at):
        load = over_tile(folded_if(tests, init and in_registers(init), fetch))
    else:
        load = folded_if(tests, over_tile(in_registers(init)), over_tile(fetch))
    return ir.sequence(
        [load, reduction, over_tile(ir.replace(store, value=tirx.BufferLoad(acc, at)))]
    )


def _fold_partials(
    acc: Buffer, tile: Sequence[Loop], lanes: Sequence[Loop], update: Update
) -> list[Stmt]:
    """Returns statements that combine an element's partial results into the first of them.

    Whole vectors are combined first, and then the halves of the one that remains.
    """
    element, width = [loop.loop_var for loop in tile], int(lanes[-1].extent)
    vectors = [[n] for n in range(int(lanes[0].extent))] if len(lanes) > 1 else [[]]
    pairs = [(vector, 0, width) for vector in vectors[1:]]
    while width > 1:
        pairs.append((vectors[0], width - width // 2, width // 2))
        width -= width // 2
    stmts = []
    for vector, offset, count in pairs:
        lane = tirx.Var("lane", "int32")
        into, other = [*element, *vectors[0], lane], [*element, *vector, lane + offset]
        value = update.operator(tirx.BufferLoad(acc, into), tirx.BufferLoad(acc, other))
        stmts.append(ir.loop(lane, count, tirx.BufferStore(acc, value, into), ir.VECTORIZED))
    return stmts
