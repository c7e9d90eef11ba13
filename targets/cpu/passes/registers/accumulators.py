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

The terms keep their order, so the body may be any update of one or several buffers.
"""

from collections.abc import Collection

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.ir import Buffer, Expr, Stmt
from tilewright.programs.lowering.block_lowering import folded_if

from ....passes.reduction_nests import (
    ReductionNest,
    first_init,
    init_runs_first,
    match_guarded_nest,
    match_reduction_nest,
    over_tile,
    tile_guards,
)
from .partial_results import with_partial_results
from .scans import with_carried_value

_TILE = "held tile"
SPARE_LANES = "held whole"
"""The name of an accumulator whose lanes beyond a ragged edge are never stored, and so may hold
anything. Their updates need no mask."""


def accumulate_in_registers(
    stmt: Stmt, ranges: Ranges, scratch: Collection[Buffer], registers: list[Buffer]
) -> Stmt:
    """Rewrites each reduction and scan that allows it. Appends new local buffers to ``registers``.

    ``scratch`` has the buffers that hold no results and stay as they are, such as the temporaries
    that are private to the lanes of a vectorized loop.
    """
    if isinstance(stmt, tirx.For) and (guarded := match_guarded_nest(stmt)):
        nest = match_reduction_nest(guarded, ranges, scratch)
        if nest is not None and (guards := tile_guards(nest, ranges)) is not None:
            in_lanes = with_partial_results(nest, guards, ranges, scratch, registers)
            return (
                _with_accumulator(nest, guards, ranges, registers) if in_lanes is None else in_lanes
            )
        if (scan := with_carried_value(guarded, ranges, registers)) is not None:
            return scan
    return ir.map_children(stmt, lambda x: accumulate_in_registers(x, ranges, scratch, registers))


def _with_accumulator(
    nest: ReductionNest, guards: list[Expr | bool], ranges: Ranges, registers: list[Buffer]
) -> Stmt:
    """Returns the nest as three parts: fill the accumulator, reduce into it, and store it."""
    at, shape = [loop.loop_var for loop in nest.tile], [loop.extent for loop in nest.tile]
    is_hoistable, reducing = init_runs_first(nest, ranges), nest.reduction_vars
    is_plain = is_hoistable and not ir.collect(nest.body, tirx.IfThenElse)
    is_plain &= not any(ir.uses(guard, at) and ir.uses(guard, reducing) for guard in nest.guards)
    name = SPARE_LANES if is_plain else _TILE
    held = {x.source: ir.new_buffer(name, shape, ir.dtype_of(x), "local") for x in nest.elements}
    registers += held.values()

    def in_registers(stmt: Stmt) -> Stmt:
        for buffer, accumulator in held.items():
            stmt = ir.redirect(stmt, buffer, accumulator, lambda _: at)
        return stmt

    def tiled(body: Stmt | None) -> Stmt | None:
        return over_tile(nest.tile, guards, body)

    tests, init = first_init(nest, ranges) if is_hoistable else ([False], None)
    body = ir.sequence([None if is_hoistable else nest.init, nest.body])
    reduction = ir.nest(nest.loops, ir.guarded(nest.guards, in_registers(body)))
    # The accumulator starts from the init where that runs, and otherwise from the output.
    fetch = ir.sequence(tirx.BufferStore(held[x.source], x, at) for x in nest.elements)
    if init is None:
        load = tiled(fetch)
    elif not _sets_afresh(init, held):
        load = tiled(ir.sequence([fetch, folded_if(tests, in_registers(init))]))
    elif ir.uses([test for test in tests if not isinstance(test, bool)], at):
        load = tiled(folded_if(tests, in_registers(init), fetch))
    else:
        load = folded_if(tests, tiled(in_registers(init)), tiled(fetch))
    finished, staging = dict(held), []
    for element in (x for x in nest.elements if _is_scattered(x, nest, ranges)):
        # Such stores may become a loop over the lanes, whose index would keep the tile in memory.
        copy = finished[element.source] = ir.new_buffer(
            "finished", shape, ir.dtype_of(element), "local"
        )
        staging.append(tirx.BufferStore(copy, tirx.BufferLoad(held[element.source], at), at))
        registers.append(copy)
    results = (
        tirx.BufferStore(x.source, tirx.BufferLoad(finished[x.source], at), x.indices)
        for x in nest.elements
    )
    staged = tiled(ir.sequence(staging)) if staging else None
    return ir.sequence([load, reduction, staged, tiled(ir.sequence(results))])


def _is_scattered(element: Expr, nest: ReductionNest, ranges: Ranges) -> bool:
    """Whether the lanes of a vector of results are not neighbours in memory."""
    lanes = {loop.loop_var for loop in nest.tile if loop.kind == ir.VECTORIZED}
    form = ranges.flat_index(element.indices, element.source.shape)
    form = form or ranges.linear(element.indices[-1]) if element.indices else None
    moving = form and form.split(lanes)[0]
    return bool(lanes and moving and (not moving.is_affine or list(moving.terms.values()) != [1]))


def with_own_accumulators(stmt: Stmt, registers: list[Buffer]) -> Stmt:
    """Gives each copy that peeling has made of a reduction its own accumulator, added to the list.

    A ragged tile has narrower vectors. If it shared the full tile's accumulator, LLVM would insert
    each update into a whole vector, on the stack.
    """

    def visit(own: Stmt, buffer: Buffer, copies: list[Buffer]) -> Stmt:
        parts = ir.statements_of(own)
        kinds = [set(map(type, ir.accesses(part, buffer))) for part in parts]
        # Only the last of an accumulator's three parts reads it and does not write it.
        if {ir.Load} not in kinds:
            is_used = any(kinds)
            return ir.map_children(own, lambda x: visit(x, buffer, copies)) if is_used else own
        is_finished = True
        for n in (n for n, kind in enumerate(kinds) if kind):
            if is_finished and kinds[n] != {ir.Load}:
                copies.append(tirx.Var(buffer.name, buffer.ty) if copies else buffer)
            parts[n] = ir.redirect(parts[n], buffer, copies[-1] if copies else buffer)
            is_finished = kinds[n] == {ir.Load}
        return ir.sequence(parts)

    for buffer in [buffer for buffer in registers if buffer.name in (_TILE, SPARE_LANES)]:
        copies: list[Buffer] = []
        stmt = visit(stmt, buffer, copies)
        registers += copies[1:]
    return stmt


def _sets_afresh(init: Stmt, buffers: Collection[Buffer]) -> bool:
    """Whether an init writes all the buffers, and reads none of them."""
    stores = ir.statements_of(init)
    is_complete = len({store.buffer for store in stores}) == len(buffers)
    return is_complete and not ir.uses([store.value for store in stores], buffers)
