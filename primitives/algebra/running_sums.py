"""The form of a tiled softmax that rescales its sums after each tile, and so keeps only one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.algebra.definitions import Axes, Definition
from tilewright.programs.algebra.factors import Factor, product
from tilewright.programs.dtypes import float_limits
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr, Stmt

from .factoring import Grouping, grouping_of, with_initial_value
from .nests import Rewrite, plain_nest, used_axes, variables_of

MIN_RUNNING_TILE = 32
"""With this many terms in a tile, the roundings of its one rescaling fit a sum's own bound."""


@dataclass(frozen=True)
class SumOfPowers:
    block: Definition
    peak: Expr
    """Its load of the maximum."""
    others: Sequence[Factor]
    """The factors of its term beside the power."""


def _stored(load: Expr, value: Expr) -> Stmt:
    return tirx.BufferStore(load.source, value, load.indices)


def _element(rewrite: Rewrite, block: Definition, suffix: str, axes: Axes) -> tuple[str, Expr]:
    """Returns the name of a new block, and the element of a new temporary that it writes."""
    old = block.store.buffer
    buffer = rewrite.temporary(f"{old.name}_{suffix}", (n for _, n in axes), ir.dtype_of(old))
    return rewrite.block_name(f"{block.name}_{suffix}"), tirx.BufferLoad(buffer, variables_of(axes))


def _sum_nests(
    rewrite: Rewrite, tiles: Grouping, total: SumOfPowers, of_tile: Sequence[Expr], last: Expr
) -> list[Stmt]:
    """Replaces a sum by its final nest, which multiplies by ``last``. Returns those of a tile.

    ``of_tile`` has the loads of a power and of the tile's weight, in terms of the maximum's axes.
    """
    block, maximum = total.block, tiles.block
    split, dtype = grouping_of(block, tiles.inner[0][1]), ir.dtype_of(block.store.buffer)
    tile, zero = split.outer[0][0], tirx.const(0, dtype)
    pairs = zip((*tiles.outer, *tiles.inner), (*split.outer, *split.inner), strict=True)
    values = maximum.at(total.peak.indices) | {old[0]: new[0] for old, new in pairs}
    powers, weight = (ir.substitute(load, values) for load in of_tile)
    others = [replace(other, value=split.applied(other.value)) for other in total.others]
    varying = [f for f in others if ir.uses(f.value, variables_of([*split.outer, *split.inner]))]
    term = product([Factor(powers), *varying], dtype)
    if any(load.source in rewrite.written_from(maximum) for load in ir.collect(term, ir.Load)):
        raise ScheduleError(f'needs the operands of "{block.name}" before "{maximum.name}" runs.')
    rows = used_axes(block.spatial, total.peak)
    rest = [axis for axis in used_axes(block.spatial, term) if not ir.uses(total.peak, {axis[0]})]
    name, partial = _element(rewrite, block, "partial", axes := [*rows, *split.outer, *rest])
    update, init = _stored(partial, tirx.Add(partial, term)), _stored(partial, zero)
    nests = [plain_nest(name, axes, update, split.inner, init, split.conditions)]
    name, running = _element(rewrite, block, "running", axes := [*rows, *rest])
    earlier = tirx.if_then_else(tile == 0, zero, tirx.Mul(running, ir.cast(weight, dtype)))
    nests.append(plain_nest(name, axes, _stored(running, tirx.Add(earlier, partial)), split.outer))
    fixed = [f for f in others if not any(f is other for other in varying)]
    value = with_initial_value(block, product([Factor(running), Factor(last), *fixed], dtype))
    rewrite.replace(block, plain_nest(block.name, block.spatial, value))
    return nests


def with_running_sums(
    rewrite: Rewrite,
    maximum: Definition,
    sums: Sequence[SumOfPowers],
    size: int,
    power: Callable[[Expr, Expr], Expr],
) -> ir.Func:
    """``power`` gives ``exp(score - peak)`` as the program spells it."""
    assert maximum.update is not None
    grouping, dtype = grouping_of(maximum, size), ir.dtype_of(maximum.store.buffer)
    score, tile = grouping.applied(maximum.update.term), grouping.outer[0][0]
    rows, peak = (
        [*maximum.spatial, *grouping.outer],
        tirx.BufferLoad(maximum.store.buffer, maximum.store.indices),
    )
    name, own = _element(rewrite, maximum, "tile", rows)
    update, init = _stored(own, tirx.Max(own, score)), _stored(own, maximum.update.identity)
    nests = [plain_nest(name, rows, update, grouping.inner, init, grouping.conditions)]
    (_, shift), (_, weight) = (_element(rewrite, maximum, x, rows) for x in ("shift", "weights"))
    old, lowest = peak, tirx.const(float(float_limits(dtype).min), dtype)
    if maximum.init is not None:
        first = ir.substitute(maximum.init.value, dict.fromkeys(variables_of(maximum.reducing), 0))
        old = tirx.if_then_else(tile == 0, first, peak)
    new = tirx.Max(old, own)
    finite = tirx.Select(tirx.LT(new, lowest), lowest, new)
    scan = [_stored(shift, finite), _stored(weight, power(old, finite)), _stored(peak, new)]
    nests.append(plain_nest(maximum.name, maximum.spatial, ir.sequence(scan), grouping.outer))
    name, powers = _element(rewrite, maximum, "powers", cells := [*rows, *grouping.inner])
    value = _stored(powers, power(score, shift))
    nests.append(plain_nest(name, cells, value, conditions=grouping.conditions))
    for total in sums:
        # This factor is 1, or NaN as in the program if the maximum is not finite.
        last = power(total.peak, total.peak)
        nests += _sum_nests(rewrite, grouping, total, (powers, weight), last)
    rewrite.replace(maximum, *nests)
    return rewrite.result()
