"""The step that gives each tile of a softmax's row a maximum of its own."""

import math
from dataclasses import dataclass, replace

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.algebra.definitions import Definition, Definitions, with_axes
from tilewright.programs.algebra.factors import (
    WIDE_FLOATS,
    Factor,
    Factorizer,
    float_term,
    is_float_cast,
)
from tilewright.programs.algebra.identities import Identity
from tilewright.programs.dtypes import float_limits
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr

from ..core.arguments import BlockLike, checked_int
from ..core.recording import primitive
from .factoring import factored_sum, grouping_of, with_groups
from .nests import AlgebraBase, Rewrite, plain_nest, used_axes, variables_of
from .running_sums import MIN_RUNNING_TILE, SumOfPowers, with_running_sums


@dataclass(frozen=True)
class _Power:
    """A factor ``exp(scale * (score - peak))``, in which ``peak`` is the scores' maximum."""

    call: Expr
    scale: float
    peak: Expr

    @property
    def kind(self) -> tuple[str | None, float]:
        return ir.call_name(self.call), self.scale

    def of(self, score: Expr, peak: Expr) -> Expr:
        exponent = tirx.Sub(score, peak)
        if self.scale != 1:
            exponent = tirx.Mul(exponent, tirx.const(self.scale, ir.dtype_of(score)))
        return ir.with_operands(self.call, [exponent])


class _PowerFinder:
    """Finds the powers in the term of one sum, for one block that takes a maximum."""

    def __init__(self, definitions: Definitions, maximum: Definition, total: Definition) -> None:
        self._definitions, self._maximum, self._total = definitions, maximum, total

    def _bare(self, expr: Expr) -> Expr:
        """Looks through temporaries, and through the casts that mark an inlined value."""
        while True:
            if is_float_cast(expr) and ir.dtype_of(expr.value) == ir.dtype_of(expr):
                expr = expr.value
            elif (value := self._definitions.value_of(expr, self._total)) is not None:
                expr = value
            else:
                return expr

    def _canonical(self, expr: Expr) -> Expr:
        axes = [*self._total.spatial, *self._total.reducing]
        return with_axes(self._definitions.expanded(expr, self._total), {}, axes)

    def power(self, factor: Factor) -> _Power | None:
        maximum, call, scale = self._maximum, factor.value, 1.0
        if factor.divides or ir.call_name(call) not in ("exp", "exp2"):
            return None
        exponent = self._bare(call.args[0])
        if type(exponent) is tirx.Mul:
            sides = sorted(ir.operands(exponent), key=lambda side: type(side) is tirx.FloatImm)
            if type(sides[1]) is tirx.FloatImm and 0 < sides[1].value < math.inf:
                exponent, scale = self._bare(sides[0]), float(sides[1].value)
        if type(exponent) is not tirx.Sub or type(peak := self._bare(exponent.b)) is not ir.Load:
            return None
        key = self._total.reducing[0][0]
        if self._definitions.last_writer(peak, self._total) is not maximum or ir.uses(peak, {key}):
            return None
        assert maximum.update is not None
        values = maximum.at(peak.indices) | {maximum.reducing[0][0]: key}
        scores = ir.substitute(maximum.update.term, values), exponent.a
        return _Power(call, scale, peak) if ir.same(*map(self._canonical, scores)) else None

    def factors(self) -> tuple[_Power, list[Factor]] | None:
        """Returns the power in the sum's term, and the other factors."""
        total, term = self._total, float_term(self._total)
        extents = [[extent for _, extent in block.reducing] for block in (total, self._maximum)]
        if term is None or extents[0] != extents[1]:
            return None
        factorizer = Factorizer(self._definitions, total, lambda f: self.power(f) is not None)
        factors = factorizer.factors(term)
        for factor in factors:
            if power := self.power(factor):
                return power, [other for other in factors if other is not factor]
        return None


def sums_of_powers(
    definitions: Definitions, maximum: Definition
) -> list[tuple[Definition, _Power, list[Factor]]]:
    """Returns the sums that share a kind of power, if a block is the maximum of a softmax."""
    update = maximum.update
    if update is None or update.operator is not tirx.Max or len(maximum.reducing) != 1:
        return []
    if ir.dtype_of(update.term) not in WIDE_FLOATS:
        return []
    if not definitions.reads_final_values(maximum, update.term):
        return []
    matches = ((b, _PowerFinder(definitions, maximum, b).factors()) for b in definitions.blocks)
    found = [(block, *match) for block, match in matches if match]
    return [match for match in found if match[1].kind == found[0][1].kind]


class RunningSoftmax(AlgebraBase):
    """The ``tile_softmax`` method of ``Schedule``."""

    @primitive
    def tile_softmax(self, block: BlockLike, size: int, running: bool = False) -> None:
        """Let each tile of ``size`` scores be summed before the maximum of its row is known.

        ``block`` takes the maximum. The step rewrites every sum along the row that has the factor
        ``exp(score - maximum)``. Before::

            for i, j in grid(M, N): top[i] = max(top[i], S[i, j])
            for i, j in grid(M, N): total[i] += exp(S[i, j] - top[i])
            for i, d, j in grid(M, D, N): Y[i, d] += exp(S[i, j] - top[i]) / total[i] * V[j, d]

        After ``tile_softmax("top", 256)``, with ``j = 256 * t + c``::

            for t, i, c in ...: top_tile[t, i] = max(top_tile[t, i], S[i, j])
            for t, i, c in ...: top_powers[t, i, c] = exp(S[i, j] - top_tile[t, i])
            for t, i, c in ...: total_partial[t, i] += top_powers[t, i, c]
            for t, i, d, c in ...: Y_partial[t, i, d] += top_powers[t, i, c] * V[j, d]
            for i, t in ...: top[i] = max(top[i], top_tile[t, i])
            for t, i in ...: top_weights[t, i] = exp(top_tile[t, i] - top[i])
            for i, t in ...: total[i] += total_partial[t, i] * top_weights[t, i]
            for i, d, t in ...: Y[i, d] += Y_partial[t, i, d] * top_weights[t, i] / total[i]

        The first four nests may share a loop over tiles, and S then needs only a tile of memory.
        The identity is ``exp(s - top) = exp(s - m) * exp(m - top)``, for the tile's maximum ``m``,
        and then the distributive law. Both exponents are at most 0, so nothing new overflows.
        Where ``m`` is -inf, the first factor takes the lowest finite number in its place, and is 0.
        The second is then just what the program has for a score of -inf.

        With ``running``, ``m`` is the maximum of all the tiles so far, and each sum is rescaled
        when that grows. All the nests may then share the loop over tiles::

            for i, t in ...: top_weights[i, t] = exp(top[i] - m); top[i] = m
            for i, d, t in ...: R[i, d] = R[i, d] * top_weights[i, t] + Y_partial[i, t, d]
        """
        definitions, maximum = self._plain_block(block)
        if not (sums := sums_of_powers(definitions, maximum)):
            raise ScheduleError(
                f'needs "{maximum.name}" to be a float32 or float64 maximum along one axis, and a '
                "sum along that axis with the factor exp(score - maximum)."
            )
        for total, _, _ in sums:
            self._original_sum(definitions, total)
        if checked_int(size, "size", 2) >= (length := maximum.reducing[0][1]):
            raise ScheduleError(f"needs a size below the row's length, {length}.")
        if not isinstance(running, bool) or (running and size < MIN_RUNNING_TILE):
            raise ScheduleError(
                f"needs True or False as running, and with True a size from {MIN_RUNNING_TILE} up."
            )
        if running:
            parts = [SumOfPowers(total, power.peak, others) for total, power, others in sums]
            func = with_running_sums(Rewrite(self._func), maximum, parts, size, sums[0][1].of)
        else:
            func = _with_tiles(Rewrite(self._func), maximum, sums, size)
        self._commit_identities(func, (Identity("tile_softmax", b.name) for b, _, _ in sums))


def _with_tiles(
    rewrite: Rewrite,
    maximum: Definition,
    sums: list[tuple[Definition, _Power, list[Factor]]],
    size: int,
) -> ir.Func:
    assert maximum.update is not None
    store, grouping, power = maximum.store, grouping_of(maximum, size), sums[0][1]
    dtype, score = ir.dtype_of(store.buffer), grouping.applied(maximum.update.term)
    rows = with_groups(maximum.spatial, grouping.outer, maximum.spatial)

    def element(suffix: str, axes: list[tuple[ir.Var, int]]) -> tuple[str, Expr]:
        buffer = rewrite.temporary(f"{store.buffer.name}_{suffix}", (n for _, n in axes), dtype)
        name = rewrite.block_name(f"{maximum.name}_{suffix}")
        return name, tirx.BufferLoad(buffer, variables_of(axes))

    def stored(load: Expr, value: Expr) -> ir.Stmt:
        return tirx.BufferStore(load.source, value, load.indices)

    name, tile = element("tile", [*rows])
    update, init = stored(tile, tirx.Max(tile, score)), stored(tile, maximum.update.identity)
    first = [plain_nest(name, rows, update, grouping.inner, init, grouping.conditions)]
    name, powers = element("powers", cells := [*rows, *grouping.inner])
    lowest = tirx.const(float(float_limits(dtype).min), dtype)
    value = power.of(score, tirx.Select(tirx.LT(tile, lowest), lowest, tile))
    first.append(plain_nest(name, cells, stored(powers, value), conditions=grouping.conditions))
    peak = tirx.BufferLoad(store.buffer, store.indices)
    update = stored(peak, tirx.Max(peak, tile))
    last = [plain_nest(maximum.name, maximum.spatial, update, grouping.outer, _init_of(maximum))]
    name, weights = element("weights", [*rows])
    last.append(plain_nest(name, rows, stored(weights, power.of(tile, peak))))
    for total, own, others in sums:
        split = grouping_of(total, size)
        pairs = zip((*grouping.outer, *grouping.inner), (*split.outer, *split.inner), strict=True)
        values = maximum.at(own.peak.indices) | {old[0]: new[0] for old, new in pairs}
        factors = [Factor(ir.substitute(load, values)) for load in (powers, weights)]
        factors += [replace(other, value=split.applied(other.value)) for other in others]
        partial, final = factored_sum(rewrite, split, [factors], used_axes(total.spatial, own.peak))
        # A partial sum joins the tile's other nests, unless it reads what is computed after them.
        sources = {load.source for load in ir.collect(partial, ir.Load)}
        is_early = sources.isdisjoint(rewrite.written_from(maximum))
        first += [partial] * is_early
        rewrite.replace(total, *[partial] * (not is_early), final)
    rewrite.replace(maximum, *first, *last)
    return rewrite.result()


def _init_of(block: Definition) -> ir.Stmt | None:
    return block.init and ir.substitute(block.init, dict.fromkeys(variables_of(block.reducing), 0))
