"""The bounds of float sums and products, which hold for any order of their terms.

A sum is accumulated in float64, so its value is accurate and its bound only has to cover a kernel's
roundings. On random data these mostly cancel, and the bound is a typical one. On regular data, such
as a row of equal numbers, they may all point the same way, and the bound is that of the worst case.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from .. import ir
from ..analysis.reductions import Update, as_update, reads_own_element
from ..dtypes import float_limits, roundoff
from ..ir import Expr, Loop, Stmt, Store
from .emitter import Emitter
from .error_bounds import (
    ONE,
    UNKNOWN,
    ZERO,
    Bounded,
    error_sum,
    is_exact_nan,
    is_known,
    product_error,
    smallest_normal,
    unknown_if,
)
from .operators import F64, f64, is_finite, is_nonzero, libm, magnitude, widened

_DEVIATIONS = 4
"""Typically, n roundings add up to no more than this many times sqrt(n) of them."""


@dataclass(frozen=True)
class Reduction:
    """An update of floats whose result depends on the schedule."""

    update: Update
    loops: list[Loop]
    """The loops that surely run over the terms of one element."""
    possible_loops: list[Loop]
    """All the loops that may do so, as both do in ``Y[i + k] += ...``."""


def _reads_midway(loop: Stmt, store: Store) -> bool:
    """Whether a loop always reads a store's buffer, other than to update it."""
    for path in ir.walk(loop):
        other = path[-1]
        is_always = not any(isinstance(outer, tirx.IfThenElse) for outer in path)
        if isinstance(other, tirx.BufferStore) and is_always:
            loads = [x for x in ir.collect(other, ir.Load) if x.source.same_as(store.buffer)]
            if loads and not (as_update(other) and all(reads_own_element(x, other) for x in loads)):
                return True
    return False


def _as_reduction(path: Sequence[Stmt]) -> Reduction | None:
    store = path[-1]
    if not isinstance(store, tirx.BufferStore) or not ir.is_float(ir.dtype_of(store.buffer)):
        return None
    if (update := as_update(store)) is None or update.operator not in (tirx.Add, tirx.Mul):
        return None
    indices, loops, may_repeat = list(store.indices), list[Loop](), False
    for outer in reversed(path):
        if isinstance(outer, ir.BlockRealize):
            indices = list(ir.substitute(indices, ir.bindings(outer)))
        elif isinstance(outer, tirx.For | tirx.While):
            if _reads_midway(outer, store):
                break
            may_repeat |= isinstance(outer, tirx.While)
            loops += [outer] if isinstance(outer, tirx.For) else []
    possible = [loop for loop in loops if not any(map(loop.loop_var.same_as, indices))]
    may_fuse = update.operator is tirx.Add and ir.collect(update.term, tirx.Mul)
    if not (possible or may_repeat or may_fuse):
        return None
    return Reduction(update, [x for x in possible if not ir.uses(indices, {x.loop_var})], possible)


def find_reductions(nest: Stmt) -> dict[Store, Reduction]:
    """Returns the updates that a schedule may reorder or fuse.

    A running sum that is read at each step, as a compensated sum is, is not among them.
    """
    return {path[-1]: found for path in ir.walk(nest) if (found := _as_reduction(path))}


def product_term(a: Bounded, b: Bounded) -> Bounded:
    """Returns a product as the term of a sum: not rounded, since a kernel may fuse it."""
    value, error = tirx.Mul(widened(a.value), widened(b.value)), product_error(a, b)
    if error is not None:
        # An error of 0 times an infinity or a NaN would be NaN, which means unknown.
        is_exact = tirx.any(tirx.EQ(a.bound + b.bound, ZERO), is_exact_nan(a), is_exact_nan(b))
        error = tirx.Select(is_exact, ZERO, error)
    if ir.dtype_of(a.value) == F64:
        # An overflow is unknown, because fusing would avoid it.
        overflows = tirx.all(tirx.Not(is_finite(value)), is_finite(a.value), is_finite(b.value))
        error = error_sum(error, unknown_if(overflows))
    return Bounded(value, error)


class ReductionBounds:
    """Emits the steps of reductions. ``is_worst_case`` is a bool that is known at run time.

    ``most_roundings`` is a variable: the most roundings that have added up in any sum so far.
    """

    def __init__(self, code: Emitter, is_worst_case: Expr, most_roundings: Expr) -> None:
        self._code, self._is_worst_case, self._most_roundings = code, is_worst_case, most_roundings

    def count(self, sure: Expr, possible: Expr) -> tuple[Expr, Expr]:
        """Returns a reduction's number of terms, and the share of their roundings that adds up."""
        code = self._code
        count = code.bind(tirx.Select(self._is_worst_case, possible, sure))
        typical = tirx.Min(ONE, f64(_DEVIATIONS) / tirx.sqrt(count))
        return count, code.bind(tirx.Select(self._is_worst_case, ONE, typical))

    def note_roundings(self, count: Expr, share: Expr) -> Expr:
        """Returns how many roundings of a sum add up, and keeps the most for later addends."""
        roundings = self._code.bind(count * share)
        self._code.assign(self._most_roundings, tirx.Max(self._most_roundings, roundings))
        return roundings

    def add(self, total: Bounded, term: Bounded, dtype: str, count: Expr, share: Expr) -> Bounded:
        """Returns a float64 total after one more term."""
        code, limits = self._code, float_limits(dtype)
        value = code.bind(tirx.Add(total.value, widened(term.value)))
        size, before = code.bind(magnitude(term.value)), code.bind(magnitude(total.value))
        roundings = self.note_roundings(count, share)
        # A float64 total has the same errors as a kernel's.
        unit = f64(roundoff(dtype) * (2 if dtype == F64 else 1))
        floor = tirx.Max(f64(2) * smallest_normal(dtype), f64(limits.smallest_subnormal))
        repeats = tirx.Select(self._is_worst_case, f64(2) * count + f64(2), f64(2))
        step = (unit * share) * magnitude(value) + (unit * repeats) * size + floor
        error = total.bound + step
        if term.error is not None:
            # An error that stands out has no others of its size to cancel against.
            stands_out = f64(_DEVIATIONS**2) * term.error > total.bound
            error = error + tirx.Select(stands_out, term.error, share * term.error)
        error, large = code.variable(error), f64(float(limits.max) / 4)
        is_small = size <= large / roundings, before <= large

        def near_overflow() -> None:
            # Infinities and NaN give the same result in any order, unless the finite terms may
            # overflow.
            pairs = zip(is_small, (size, before), strict=True)
            is_safe = tirx.all(*(tirx.Or(small, tirx.Not(is_finite(x))) for small, x in pairs))
            is_exact = tirx.And(is_safe, is_known(total.bound + term.bound))
            is_exact = tirx.any(is_exact, is_exact_nan(total), is_exact_nan(term))
            code.assign(error, unknown_if(tirx.Not(is_exact)))

        code.when(tirx.Not(tirx.And(*is_small)), near_overflow)
        return Bounded(value, error)

    def addend_error(self, addend: Bounded, dtype: str) -> Expr:
        """Returns the error that an addend causes as a sum's initial value, where every term is
        rounded at its size.
        """
        size = magnitude(addend.value)
        error = f64(roundoff(dtype)) * (self._most_roundings + f64(2)) * size
        is_small = size <= f64(float(float_limits(dtype).max) / 4)
        return tirx.Select(is_small, error, unknown_if(is_finite(addend.value)))

    def product_step_error(self, total: Bounded, factor: Bounded, dtype: str, count: Expr) -> Expr:
        """Returns what one step of a product adds to the error, beyond what it inherits."""
        # No order overflows or underflows while each factor keeps to its share of the exponents.
        exponents = f64(float_limits(dtype).maxexp // 2 - 2)
        risks = [
            tirx.all(
                self._is_worst_case,
                is_nonzero(x.value),
                is_finite(x.value),
                magnitude(libm("log2", magnitude(x.value))) > limit,
            )
            for x, limit in ((total, exponents), (factor, exponents / count))
        ]
        size = self._code.bind(magnitude(total.value) * magnitude(factor.value))
        rounding = tirx.Select(size < f64(math.inf), f64(4 * roundoff(dtype)) * size, ZERO)
        return tirx.Select(tirx.Or(*risks), UNKNOWN, rounding)
