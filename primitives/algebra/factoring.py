"""The step that moves factors out of a sum, or out of each group of its terms."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product as choices

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.algebra.definitions import Axes, Definition, Definitions, with_axes
from tilewright.programs.algebra.factors import (
    MAX_QUANTIZED,
    Factor,
    Factorizer,
    float_term,
    is_quantized,
    offset_parts,
    product,
)
from tilewright.programs.algebra.identities import Identity
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr, Stmt

from ..core.arguments import BlockLike, checked_int
from ..core.handles import Block
from ..core.recording import primitive
from .nests import AlgebraBase, Rewrite, plain_nest, used_axes, variables_of


@dataclass(frozen=True)
class Grouping:
    """A block's reduction axes, as those that count groups and those within a group."""

    block: Definition
    outer: Axes
    inner: Axes
    conditions: Sequence[Expr] = ()
    """These leave out what a last, partial group lacks."""
    position: Expr | None = None
    """The value of the last reduction axis, if it is split."""

    def applied(self, expr: Expr) -> Expr:
        """Returns one of the block's expressions in terms of the new axes."""
        values = {} if self.position is None else {self.block.reducing[-1][0]: self.position}
        return with_axes(expr, values, [*self.block.spatial, *self.outer, *self.inner])

    def is_invariant(self, expr: Expr) -> bool:
        return not ir.uses(expr, variables_of(self.inner))


def grouping_of(block: Definition, size: int | None) -> Grouping:
    """Splits the last reduction axis into groups of a size. With None, all terms are one group."""
    *others, (var, extent) = block.reducing
    if size is None:
        return Grouping(block, (), block.reducing)
    if not isinstance(extent, int):
        raise ScheduleError(f"needs a constant number of terms to make groups, not {extent}.")
    if size >= extent:
        return Grouping(block, others, [(var, extent)])
    group, member = (tirx.Var(f"{var.name}_{n}", ir.dtype_of(var)) for n in range(2))
    position, outer = group * size + member, [*others, (group, -(-extent // size))]
    conditions = [position < extent] if extent % size else []
    return Grouping(block, outer, [(member, size)], conditions, position)


def with_groups(axes: Axes, groups: Axes, rows: Axes) -> Axes:
    """Puts the axes that count groups before the last of the ``rows``, which stays contiguous."""
    wanted = set(variables_of(rows))
    moving = (n for n, (var, extent) in enumerate(axes) if ir.constant_int(extent) != 1)
    at = max((n for n in moving if axes[n][0] in wanted), default=0)
    return [*axes[:at], *groups, *axes[at:]]


def factored_sum(
    rewrite: Rewrite,
    grouping: Grouping,
    monomials: Sequence[Sequence[Factor]],
    rows: Axes,
) -> list[Stmt]:
    """Returns a nest of partial sums for each monomial, and then the block, which adds them up."""
    block, nests, terms = grouping.block, [], []
    store, dtype = block.store, ir.dtype_of(block.store.buffer)
    for factors in monomials:
        inner = [f for f in factors if not grouping.is_invariant(f.value)]
        term = product(inner, dtype)
        count = math.prod(ir.constant_int(extent) or math.inf for _, extent in grouping.inner)
        are_integers = all(is_quantized(f.value) and not f.divides for f in inner)
        if inner and are_integers and count * MAX_QUANTIZED ** len(inner) < 2**31:
            term = product([Factor(f.value.value) for f in inner], "int32")
        used = [term, *grouping.conditions]
        axes = with_groups(used_axes(block.spatial, used), used_axes(grouping.outer, used), rows)
        shape, at = [extent for _, extent in axes], variables_of(axes)
        partial = rewrite.temporary(f"{store.buffer.name}_partial", shape, ir.dtype_of(term))
        total = tirx.BufferLoad(partial, at)
        update = tirx.BufferStore(partial, tirx.Add(total, term), at)
        init = tirx.BufferStore(partial, tirx.const(0, ir.dtype_of(term)), at)
        name = rewrite.block_name(f"{block.name}_partial")
        nests.append(plain_nest(name, axes, update, grouping.inner, init, grouping.conditions))
        outer = [f for f in factors if grouping.is_invariant(f.value)]
        terms.append(product([Factor(total), *outer], dtype))
    term, own = reduce(tirx.Add, terms), tirx.BufferLoad(store.buffer, store.indices)
    if not grouping.outer:
        return [*nests, plain_nest(block.name, block.spatial, with_initial_value(block, term))]
    update = ir.replace(store, value=tirx.Add(own, term))
    return [*nests, plain_nest(block.name, block.spatial, update, grouping.outer, block.init)]


def with_initial_value(block: Definition, total: Expr) -> Stmt:
    """Returns the store that gives a sum's element, from the total of all its terms."""
    store = block.store
    first = tirx.BufferLoad(store.buffer, store.indices) if block.init is None else block.init.value
    first = ir.substitute(first, dict.fromkeys(variables_of(block.reducing), 0))
    is_zero = type(first) is tirx.FloatImm and first.value == 0
    return ir.replace(store, value=total if is_zero else tirx.Add(first, total))


class _Monomials:
    """Takes a term apart into products, in terms of a grouping's axes."""

    def __init__(self, definitions: Definitions, grouping: Grouping, moves_offsets: bool) -> None:
        self._grouping, self._moves_offsets = grouping, moves_offsets
        self._factors: Callable[[Expr], list[Factor]]
        self._factors = Factorizer(definitions, grouping.block, self._is_wanted).factors

    def _is_invariant(self, expr: Expr) -> bool:
        return self._grouping.is_invariant(self._grouping.applied(expr))

    def _is_wanted(self, factor: Factor) -> bool:
        return self._is_invariant(factor.value) or self._offset_parts(factor) is not None

    def _is_scaled_weight(self, expr: Expr) -> bool:
        varying = [f for f in self._factors(expr) if not self._is_invariant(f.value)]
        return len(varying) == 1 and is_quantized(varying[0].value) and not varying[0].divides

    def _offset_parts(self, factor: Factor) -> tuple[Expr, Expr] | None:
        """Only a quantized weight loses its offset: with floats, the parts could cancel."""
        parts = offset_parts(factor.value) if self._moves_offsets and not factor.divides else None
        for weight, offset in (parts, parts[::-1]) if parts else ():
            if self._is_invariant(offset) and self._is_scaled_weight(weight):
                return weight, offset
        return None

    def of(self, expr: Expr) -> list[list[Factor]]:
        alternatives = []
        for factor in self._factors(expr):
            if parts := self._offset_parts(factor):
                alternatives.append([monomial for part in parts for monomial in self.of(part)])
            else:
                alternatives.append([[replace(factor, value=self._grouping.applied(factor.value))]])
        return [[f for part in chosen for f in part] for chosen in choices(*alternatives)]


class Factoring(AlgebraBase):
    """The ``factor_out`` method of ``Schedule``."""

    @primitive
    def factor_out(
        self, block: BlockLike, group: int | None = None, zero_points: bool = False
    ) -> Block:
        """Move out of a float sum the factors and divisors that are the same in all its terms.

        With ``group``, that is done for each run of so many terms along the last reduction axis.
        Before::

            for j, k in grid(N, 128): W[j, k] = float(Q[j, k]) * scale[j, k // 32]
            for j, k in grid(N, 128): Y[j] += X[k] * W[j, k]

        After ``factor_out("Y", 32)``::

            for g, j, c in grid(4, N, 32): Y_partial[g, j] += X[k] * float(Q[j, k])  # k = 32 g + c
            for j, g in grid(N, 4): Y[j] += Y_partial[g, j] * scale[j, g]

        This is the distributive law, ``sum(a * s) = sum(a) * s``. With ``zero_points`` it is used
        once more, for integers ``q`` of 8 bits: ``sum(x * (q - z)) = sum(x * q) - sum(x) * z``.
        A product of such integers alone is summed exactly, as an int32. Returns the first block of
        partial sums. docs/semantics.md has the error bound.
        """
        definitions, found = self._plain_block(block, symbolic=True)
        self._original_sum(definitions, found)
        if not isinstance(zero_points, bool):
            raise ScheduleError(f"needs True or False as zero_points, not {zero_points!r}.")
        grouping = grouping_of(found, None if group is None else checked_int(group, "group", 2))
        monomials = _Monomials(definitions, grouping, zero_points).of(float_term(found))
        if zero_points and len(monomials) == 1:
            raise ScheduleError(f'finds no zero point of a quantized operand in "{found.name}".')
        if not any(grouping.is_invariant(f.value) for factors in monomials for f in factors):
            terms = "all its terms" if group is None else f"each group of {group} terms"
            raise ScheduleError(f'finds no factor of "{found.name}" that is the same in {terms}.')
        rewrite = Rewrite(self._func)
        nests = factored_sum(rewrite, grouping, monomials, found.spatial)
        rewrite.replace(found, *nests)
        identity = Identity("factor_out", found.name, int(zero_points))
        self._commit_identities(rewrite.result(), [identity])
        return self._block_handle(ir.name_of(ir.blocks_in(nests[0])[0]))
