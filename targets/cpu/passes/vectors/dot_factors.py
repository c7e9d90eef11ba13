"""Recognizes the sums of products whose factors are narrow enough for a dot-product instruction.

A factor is a bfloat16 load, or an integer that fits 16 bits: a load, or one with a zero point
subtracted or a field cut out of it.
"""

from collections.abc import Collection
from typing import NamedTuple

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.intervals import fits, interval_of
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.reductions import as_update
from tilewright.programs.ir import Expr, Loop, Stmt, Var

from ....passes.reduction_nests import index_forms
from ...instruction_sets import InstructionSet
from ...micro_kernels import dot_instructions
from ..storage_types import from_storage

NARROW_INTEGERS = ("uint8", "int8", "int16")
_MIN_LANES = 4
_ELEMENTWISE = (
    *(tirx.Cast, tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, tirx.FloorDiv, tirx.FloorMod),
    *(tirx.LShift, tirx.RShift, tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor),
)


class NarrowFactor(NamedTuple):
    value: Expr
    """A bare load, if the factor is no more than that."""
    dtype: str
    """A narrow type that holds the value."""

    def moving_load(self, variables: Collection[Var]) -> Expr | None:
        """Returns the one load through which the value depends on some variables, if any."""
        leaves = [leaf for leaf in ir.leaves_of(self.value) if ir.uses(leaf, variables)]
        is_one = len(leaves) == 1 and isinstance(leaves[0], ir.Load)
        return leaves[0] if is_one and not ir.collect(leaves[0].indices, ir.Load) else None


def _is_integer_formula(expr: Expr) -> bool:
    if isinstance(expr, ir.Load) or not ir.operands(expr):
        return "int" in ir.dtype_of(expr)
    return isinstance(expr, _ELEMENTWISE) and all(map(_is_integer_formula, ir.operands(expr)))


def _narrow_factor(factor: Expr) -> NarrowFactor | None:
    if not (loads := ir.collect(factor, ir.Load)):
        return None
    element, stored = loads[-1], ir.dtype_of(loads[-1])
    is_bare = isinstance(factor, tirx.Cast) and factor.value.same_as(element)
    if ir.dtype_of(factor) == "float32":
        # Before its buffer becomes one of uint16, and after.
        widened = factor.value if isinstance(factor, tirx.Cast) else factor
        is_lowered = stored == "uint16" and ir.same(widened, from_storage(element, "bfloat16"))
        is_narrow = is_lowered or (is_bare and stored == "bfloat16")
        return NarrowFactor(element, "bfloat16") if is_narrow else None
    if not _is_integer_formula(factor):
        return None
    dtype = next((d for d in NARROW_INTEGERS if fits(interval_of(factor), d)), None)
    return None if dtype is None else NarrowFactor(element if is_bare else factor, dtype)


def narrow_factors(store: Stmt) -> list[NarrowFactor] | None:
    """Returns the two factors of ``c += a * b`` if ``c`` has 32 bits and they are narrow."""
    is_wide = isinstance(store, tirx.BufferStore) and ir.dtype_of(store.value) in (
        "int32",
        "float32",
    )
    update = as_update(store) if is_wide else None
    if update is None or update.operator is not tirx.Add or not isinstance(update.term, tirx.Mul):
        return None
    a, b = map(_narrow_factor, ir.operands(update.term))
    if a is None or b is None or ir.uses(update.term, [store.buffer]):
        return None
    for one, other in ((a, b), (b, a)):
        # One byte must be signed, which a field of a few bits can be as well.
        if one.dtype == other.dtype == "uint8" and fits(interval_of(one.value), "int8"):
            return [factor._replace(dtype="int8") if factor is one else factor for factor in (a, b)]
    return [a, b]


def terms_in_a_lane(loop: Loop, isa: InstructionSet, ranges: Ranges) -> int:
    """Returns how many iterations of a vectorized loop an instruction can add in each lane.

    That is 1, unless it is the reduction loop of a product whose factors are both contiguous.
    """
    if not any(ir.dtype_of(x) in (*NARROW_INTEGERS, "bfloat16") for x in ir.collect(loop, ir.Load)):
        return 1
    *inits, store = ir.collect(loop, tirx.BufferStore)
    var, factors = loop.loop_var, narrow_factors(store)
    if not factors or len(inits) > 1 or ir.uses([s.indices for s in (*inits, store)], [var]):
        return 1
    for factor in factors:
        load = factor.moving_load([var])
        if load is None or index_forms(load, ranges)[-1].split([var])[0].terms != {var: 1}:
            return 1
    most = (ir.constant_int(loop.extent) or isa.vector_bytes) // _MIN_LANES
    usable = dot_instructions([factor.dtype for factor in factors], isa)
    return next((dot.terms for dot in usable if dot.terms <= most), 1)
