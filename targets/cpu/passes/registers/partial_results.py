"""Gives each lane of a vectorized reduction loop a partial result, and combines them at the end.

Before::

    for k in range(K):
        for j in unrolled(4):
            for lane in vectorized(8): Y[j] += W[j, 8 * k + lane] * X[8 * k + lane]

After::

    held[0:4, 0:8] = 0
    for k in range(K):
        for j in unrolled(4):
            for lane in vectorized(8): held[j, lane] += W[j, 8 * k + lane] * X[8 * k + lane]
    totals[0:4] = the sums of the rows of held
    for j in vectorized(4): Y[j] += totals[j]

For an argmin, each lane keeps its best term and that term's position. What a NaN does depends on
the order of the terms, so an element that meets one is computed again by the original loops.
"""

from collections.abc import Collection

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.intervals import fits
from tilewright.programs.analysis.linear import INDEX_TYPES, Linear, Ranges, reads_data
from tilewright.programs.analysis.reductions import (
    Selection,
    as_selection,
    identity_of,
    update_operators,
)
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt
from tilewright.programs.lowering.block_lowering import folded_if

from ....passes.reduction_nests import (
    ReductionNest,
    first_init,
    index_forms,
    init_runs_first,
    over_tile,
)
from ....passes.tails import is_straight_line
from ..loop_fitting import TERMS_OF_A_LANE
from .lane_folding import LaneAccumulator

_MAX_PARTIAL_VECTORS = 8
_MAX_RESULT_LANES = 16


def with_partial_results(
    nest: ReductionNest,
    guards: list[Expr | bool],
    ranges: Ranges,
    scratch: Collection[Buffer],
    registers: list[Buffer],
) -> Stmt | None:
    """Returns the nest with partial results, or None if it has no such lanes or needs its order."""
    if not (partials := _partial_loops(nest)) or not init_runs_first(nest, ranges):
        return None
    held = {element.source for element in nest.elements}
    if (operators := update_operators(nest.body)) is not None:
        is_whole = operators.keys() == held
        return _updates(nest, guards, partials, operators, ranges, registers) if is_whole else None
    choice = as_selection(nest.body)
    if choice is None or not all(buffer in scratch for buffer in choice.scratch):
        return None
    is_whole = held == {x.source for x in (choice.best, choice.index) if x is not None}
    if not is_whole or not (choice.position is None or _increases(choice.position, nest, ranges)):
        return None
    return _selection(nest, guards, partials, choice, ranges, registers)


def _partial_loops(nest: ReductionNest) -> list[Loop]:
    """Returns the reduction loops whose iterations each keep a partial result.

    These are an innermost vectorized one, and a short unrolled one that lies directly around it.
    """
    *outer, last = (loop for loop in nest.loops if TERMS_OF_A_LANE not in loop.annotations)
    reducing = nest.reduction_vars
    if last.kind != ir.VECTORIZED or last.loop_var not in reducing or not is_straight_line(last):
        return []
    around = [o for o in outer[-1:] if o.kind == ir.UNROLLED and o.loop_var in reducing]
    return [*(o for o in around if int(o.extent) <= _MAX_PARTIAL_VECTORS), last]


def _in_output_order(nest: ReductionNest, ranges: Ranges) -> list[Loop]:
    """Returns the tile's loops, with one that is contiguous in the output last, and vectorized."""
    offsets = index_forms(nest.elements[0], ranges)[-1:]
    for loop in nest.tile:
        is_contiguous = offsets[0].split({loop.loop_var})[0].terms == {loop.loop_var: 1}
        if is_contiguous and int(loop.extent) <= _MAX_RESULT_LANES:
            others = [other for other in nest.tile if other is not loop]
            return [*others, ir.replace(loop, kind=ir.VECTORIZED)]
    return nest.tile


def _updates(
    nest: ReductionNest,
    guards: list[Expr | bool],
    partials: list[Loop],
    operators: dict[Buffer, type[Expr]],
    ranges: Ranges,
    registers: list[Buffer],
) -> Stmt:
    """The partial results start at the identity, and are combined with the output at the end."""
    tile, body = _in_output_order(nest, ranges), nest.body
    before, after, results = list[Stmt](), list[Stmt](), list[Stmt]()
    for element in nest.elements:
        dtype, operator = ir.dtype_of(element), operators[element.source]
        held = LaneAccumulator(tile, partials, dtype, registers)
        body = held.in_place_of(element.source, body)
        before.append(held.fill(identity_of(operator, dtype)))
        folds, total = held.folded(operator)
        after += folds
        results.append(_store(element, operator(element, total)))
    finish = ir.sequence([folded_if(*first_init(nest, ranges)), *results])
    reduction = ir.nest(nest.loops, ir.guarded(nest.guards, body))
    return ir.sequence([*before, reduction, *after, over_tile(tile, guards, finish)])


def _increases(position: Expr, nest: ReductionNest, ranges: Ranges) -> bool:
    """Whether a position provably grows from each term to the next, and never wraps."""
    if ir.dtype_of(position) not in INDEX_TYPES or reads_data(position):
        return False
    form, reducing = ranges.linear(position), nest.reduction_vars
    moving, fixed = form.split(reducing)
    span, is_count = 0, not fixed.terms and not fixed.offset
    loops = [loop for loop in nest.loops if loop.loop_var in reducing]
    for loop in reversed(loops):
        if (stride := moving.terms.get(loop.loop_var, 0)) <= span:
            return False
        is_count &= stride == span + 1
        span += stride * ranges.bounds(Linear({loop.loop_var: 1}))[1]
    # The bounds of a symbolic loop are too wide, but the number of its iterations always fits.
    return moving.is_affine and (is_count or fits(ranges.bounds(form), "int32"))


def _selection(
    nest: ReductionNest,
    guards: list[Expr | bool],
    partials: list[Loop],
    choice: Selection,
    ranges: Ranges,
    registers: list[Buffer],
) -> Stmt:
    """Finds the best term among the new ones, and then offers it to the output."""
    dtype, is_min = ir.dtype_of(choice.best), choice.operator is tirx.Min
    beats, reaches = (tirx.LT, tirx.LE) if is_min else (tirx.GT, tirx.GE)
    wide = "float32" if dtype.endswith("float16") else dtype
    best, term = LaneAccumulator(nest.tile, partials, wide, registers), ir.cast(choice.term, wide)
    before = [best.fill(identity_of(choice.operator, wide))]
    steps = [best.store(choice.operator(best.element, term))]
    after, top = best.folded(choice.operator)
    top = ir.cast(top, dtype)
    offers = [_store(choice.best, choice.operator(choice.best, top))]
    if choice.index is not None and choice.position is not None:
        index_type = ir.dtype_of(choice.index)
        where = LaneAccumulator(nest.tile, partials, index_type, registers)
        # The lanes hold their vector's position, which is one broadcast. A term that equals the
        # identity may never be taken, so all lanes start at the first term.
        own, shared = ranges.linear(choice.position).split([loop.loop_var for loop in partials])
        offset, base = (ir.cast(form.expr(), index_type) for form in (own, shared))
        before.append(where.fill(tirx.Sub(ir.substitute(base, nest.reduction_vars), offset)))
        is_taken = (reaches if choice.prefers_last else beats)(term, best.element)
        steps.insert(0, where.store(tirx.Select(is_taken, base, where.element)))
        pick = tirx.Max if choice.prefers_last else tirx.Min
        is_best, found = tirx.EQ(best.element, ir.cast(top, wide)), tirx.Add(where.element, offset)
        after.append(where.fill(tirx.Select(is_best, found, identity_of(pick, index_type))))
        folds, position = where.folded(pick)
        after += folds
        wins = (reaches if choice.on_tie is True else beats)(top, choice.best)
        if not isinstance(choice.on_tie, bool):
            wins_tie = tirx.And(tirx.EQ(top, choice.best), choice.on_tie(position, choice.index))
            wins = tirx.Or(wins, wins_tie)
        offers.insert(0, _store(choice.index, tirx.Select(wins, position, choice.index)))
    finish = ir.sequence(offers)
    if ir.is_float(dtype):
        # A minimum is NaN if any term is, so the lanes need no flag for that.
        has_nan = tirx.Or(tirx.NE(top, top), tirx.NE(choice.best, choice.best))
        serial = [
            ir.replace(o, kind=ir.SERIAL) for o in nest.loops if o.loop_var in nest.reduction_vars
        ]
        again = ir.nest(serial, ir.guarded(nest.guards, nest.body))
        finish = tirx.IfThenElse(has_nan, again, finish)
    finish = ir.sequence([folded_if(*first_init(nest, ranges)), finish])
    reduction = ir.nest(nest.loops, ir.guarded(nest.guards, ir.sequence(steps)))
    return ir.sequence([*before, reduction, *after, over_tile(nest.tile, guards, finish)])


def _store(element: Expr, value: Expr) -> Stmt:
    return tirx.BufferStore(element.source, value, element.indices)
