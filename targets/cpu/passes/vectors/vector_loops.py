"""Runs the passes that rewrite one vectorized loop at a time."""

from collections.abc import Callable, Collection

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.ir import Buffer, Loop, Stmt

from ...instruction_sets import InstructionSet
from .bit_fields import has_narrow_fields, with_wide_fields
from .lookups import with_permutes
from .masks import with_masks, with_ragged_accesses
from .staging import VectorStages, is_lazy, is_whole_vector


def _rewrite_loops(
    body: Stmt,
    applies: Callable[[Loop], object],
    rewrite: Callable[[VectorStages], Stmt],
    tiles: list[Buffer],
) -> Stmt:
    """Rewrites the vectorized loops that a pass applies to, and visits only the paths to them."""
    loops = filter(is_whole_vector, ir.collect(body, tirx.For))
    wanted = {hash(loop) for loop in loops if int(loop.extent) > 1 and applies(loop)}
    if not wanted:
        return body
    ranges = Ranges()

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, tirx.For):
            if wanted.isdisjoint(map(hash, ir.collect(stmt, tirx.For))):
                return stmt
            ranges.enter(stmt)
            if hash(stmt) in wanted:
                return rewrite(VectorStages(stmt, ranges, tiles))
        return ir.map_children(stmt, visit)

    return visit(body)


def without_conditions(
    body: Stmt, registers: Collection[Buffer], spare: Collection[Buffer], tiles: list[Buffer]
) -> Stmt:
    """Replaces the conditions inside vectorized loops by masks, or moves them outside."""

    def applies(loop: Loop) -> object:
        return ir.collect(loop, tirx.IfThenElse) or is_lazy(loop)

    return _rewrite_loops(
        body, applies, lambda s: with_masks(s, {*registers, *tiles}, {*spare}), tiles
    )


def with_vector_instructions(body: Stmt, isa: InstructionSet, tiles: list[Buffer]) -> Stmt:
    """Selects permutes for lookups, 32-bit lanes for bit fields, and masks for ragged vectors."""

    def is_plain(loop: Loop) -> bool:
        stores = ir.statements_of(loop.body)
        return all(type(store) is tirx.BufferStore for store in stores) and not is_lazy(loop)

    def has_lookup(loop: Loop) -> bool:
        indices = [load.indices for load in ir.collect(loop, ir.Load)]
        return bool(ir.collect(indices, ir.Load)) and is_plain(loop)

    def permuted(stages: VectorStages) -> Stmt:
        for store in ir.statements_of(stages.loop.body):
            stages.in_lanes(ir.replace(store, value=with_permutes(store.value, stages, isa)))
        return ir.sequence(stages.stmts)

    def has_fields(loop: Loop) -> bool:
        return (
            int(loop.extent) * 4 <= isa.vector_bytes and has_narrow_fields(loop) and is_plain(loop)
        )

    def widened(stages: VectorStages) -> Stmt:
        stores = ir.statements_of(stages.loop.body)
        wide = (ir.replace(s, value=with_wide_fields(s.value, stages.lane)) for s in stores)
        return ir.replace(stages.loop, body=ir.sequence(wide))

    def is_ragged(loop: Loop) -> bool:
        return int(loop.extent).bit_count() > 1 and is_plain(loop)

    def masked(stages: VectorStages) -> Stmt:
        for store in ir.statements_of(stages.loop.body):
            with_ragged_accesses(stages, store, isa)
        return ir.sequence(stages.stmts)

    if ir.collect([load.indices for load in ir.collect(body, ir.Load)], ir.Load):
        body = _rewrite_loops(body, has_lookup, permuted, tiles)
    if has_narrow_fields(body):
        body = _rewrite_loops(body, has_fields, widened, tiles)
    return _rewrite_loops(body, is_ragged, masked, tiles)
