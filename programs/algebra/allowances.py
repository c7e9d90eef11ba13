"""How far each identity may move a result, written into the program that the reference runs.

The term of an affected reduction becomes ``within(term, bound, typical)``. That has the term's
value, and an error that is larger by ``bound``, or by the share ``typical`` of it on tame data. A
bound that is not finite leaves the result unspecified, unless another term makes it NaN.

A bound is a float64 expression. In it, a cast to float64 stands for its operand's magnitude.
docs/semantics.md states the same bounds in words.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import reduce
from itertools import product

import numpy as np
import tvm
from tvm import tirx

from .. import ir
from ..analysis.dataflow import Dataflow
from ..analysis.integer_sets import exclusive_context
from ..analysis.reductions import as_update
from ..analysis.set_expressions import condition_of
from ..dtypes import float_limits, roundoff
from ..ir import Expr, Func, Stmt
from .convolutions import TAPS, TRANSFORMS, Convolution, as_convolution
from .definitions import Definition, Definitions
from .factors import Factor, Factorizer, float_term, is_quantized, offset_parts
from .identities import Identity
from .masks import Masks

_WITHIN = "tilewright.within"
if _WITHIN not in tvm.ir.Op.list_op_names():
    tvm.ir.register_op_attr(_WITHIN, "TCallEffectKind", tirx.CallEffectKind.Pure.value)

_ROUNDINGS_PER_FACTOR = 4
"""Each factor is rounded in the program and in the kernel, perhaps with a cast in each."""
_WINOGRAD_ROUNDINGS = 32
"""Those of its three transforms, in two directions each."""
_WINOGRAD_HEADROOM = 2.0**14
"""No intermediate value exceeds the sum of the products' magnitudes by more than this."""


def _f64(number: float) -> Expr:
    return tirx.const(float(number), "float64")


def _size(expr: Expr) -> Expr:
    return tirx.Cast("float64", expr)


def _total(terms: Iterable[Expr]) -> Expr:
    return reduce(tirx.Add, terms)


def _within(term: Expr, bound: Expr, typical: float) -> Expr:
    return ir.Call(tvm.ir.Op.get(_WITHIN), [term, bound, _f64(typical)], ret_ty=term.ty)


def _underflow(dtype: str) -> float:
    """The largest absolute error of a result that is too small for its type."""
    flushed = float_limits("float64" if dtype == "float64" else "float32").smallest_normal
    return max(float(flushed), float(float_limits(dtype).smallest_subnormal))


class _Magnitudes:
    """Bounds the products that a term may be taken apart into."""

    def __init__(self, definitions: Definitions, block: Definition, moves_offsets: bool) -> None:
        self._moves_offsets = moves_offsets
        self._factorizer = Factorizer(definitions, block, lambda f: type(f.value) is not ir.Load)
        self.count, self.types = 0, set[str]()
        """How many factors there are, and the types that they are rounded to."""

    def _has_quantized(self, expr: Expr) -> bool:
        return any(is_quantized(factor.value) for factor in self._factorizer.factors(expr))

    def _of_factor(self, factor: Factor) -> tuple[Expr, Expr]:
        self.count, self.types = self.count + 1, self.types | factor.types
        parts = offset_parts(factor.value) if self._moves_offsets and not factor.divides else None
        if parts and any(map(self._has_quantized, parts)):
            sizes, peaks = zip(*map(self.of, parts), strict=True)
            return _total(sizes), _total(peaks)
        size = tirx.Div(_f64(1), _size(factor.value)) if factor.divides else _size(factor.value)
        return size, tirx.Add(_f64(1), size)

    def of(self, expr: Expr) -> tuple[Expr, Expr]:
        """Returns the product of the factors' magnitudes, and a bound on that of any few."""
        sizes, peaks = zip(*map(self._of_factor, self._factorizer.factors(expr)), strict=True)
        return reduce(tirx.Mul, sizes), reduce(tirx.Mul, peaks)


def _factored(
    definitions: Definitions, block: Definition, identity: Identity
) -> tuple[Expr, float]:
    term, magnitudes = float_term(block), _Magnitudes(definitions, block, bool(identity.variant))
    (size, peak), dtype = magnitudes.of(term), ir.dtype_of(term)
    extents = [extent for _, extent in block.reducing]
    count = math.prod(extent for extent in extents if isinstance(extent, int))
    # A symbolic extent scales the whole bound, which is a little more than it needs.
    symbolic = (tirx.Max(_size(x), _f64(1)) for x in extents if not isinstance(x, int))
    scale = reduce(tirx.Mul, symbolic, _f64(1))
    # The partial sums are rounded at the size of their own terms, which may not cancel.
    roundings = 2 * count
    if identity.step == "tile_softmax":
        # A rounding of an exponent is a relative error of the power, in proportion to its size.
        roundings += 3 * int(float_limits(dtype).maxexp)
    steps = _ROUNDINGS_PER_FACTOR * magnitudes.count * max(map(roundoff, magnitudes.types))
    error = steps + roundings * roundoff(dtype)
    typical = (steps + math.sqrt(roundings) * roundoff(dtype)) / error
    floor = _ROUNDINGS_PER_FACTOR * magnitudes.count * max(map(_underflow, magnitudes.types))
    largest = [float(float_limits(x).max) for x in (dtype, *magnitudes.types)]
    limit = _f64(min(largest[0] / count, *largest) / 4) / scale
    bound = tirx.Add(tirx.Mul(size, _f64(error) * scale), tirx.Mul(peak, _f64(floor)))
    # A factor that is NaN fails both tests. It makes the result NaN in any order.
    beyond = tirx.Select(tirx.GE(peak, limit), _f64(math.inf), _f64(0))
    return tirx.Select(tirx.LT(peak, limit), bound, beyond), typical


def _image_sizes(found: Convolution, reach: int) -> Iterator[Expr]:
    """Yields the magnitudes in an output's window, and up to ``reach`` places beyond it."""
    for offsets in product(range(-reach, TAPS + reach), repeat=2):
        at = [window.output + n for window, n in zip(found.windows, offsets, strict=True)]
        if reach:
            ends = (window.length + TAPS - 2 for window in found.windows)
            at = [tirx.max(tirx.min(x, end), 0) for x, end in zip(at, ends, strict=True)]
        yield _size(found.image_at(*at))


def _winograd(_: Definitions, block: Definition, identity: Identity) -> tuple[Expr, float]:
    found, dtype = as_convolution(block), ir.dtype_of(block.store.buffer)
    assert found is not None
    matrices = [np.abs(matrix) for matrix in TRANSFORMS[identity.variant]]
    growth = float(np.einsum("ai,ar,pa->pri", *matrices).max()) ** 2
    count = math.prod(extent for _, extent in found.channels)
    image = _total(_image_sizes(found, identity.variant - 2))
    taps = _total(_size(found.filter_at(*at)) for at in product(range(TAPS), repeat=2))
    peak = tirx.Mul(tirx.Add(_f64(1), image), tirx.Add(_f64(1), taps))
    error = _f64(growth * (count + _WINOGRAD_ROUNDINGS) * roundoff(dtype))
    floor = _f64(_WINOGRAD_HEADROOM * _underflow(dtype))
    bound = tirx.Add(tirx.Mul(tirx.Mul(image, taps), error), tirx.Mul(peak, floor))
    limit = _f64(float(float_limits(dtype).max) / _WINOGRAD_HEADROOM / count)
    bound = tirx.Select(tirx.LT(peak, limit), bound, _f64(math.inf))
    # The bound covers all the taps of a channel, so only one of them carries it.
    is_first = ir.all_of(tirx.EQ(w.tap, ir.cast(0, ir.dtype_of(w.tap))) for w in found.windows)
    typical = 1 / math.sqrt(growth * (count + _WINOGRAD_ROUNDINGS)) / (identity.variant - 1)
    return tirx.Select(is_first, bound, _f64(0)), typical


_BOUNDS: dict[str, Callable[[Definitions, Definition, Identity], tuple[Expr, float]]] = {
    "factor_out": _factored,
    "tile_softmax": _factored,
    "winograd": _winograd,
}


@exclusive_context()
def _skipped(func: Func, blocks: Collection[str]) -> Iterator[tuple[str, Expr]]:
    """Yields the bound for each block's terms: a masked one that is NaN may be left out."""
    masks = Masks(Dataflow(func))
    for statement in (s for s in masks.dataflow.statements if s.block in blocks):
        realize, update = masks.block_of(statement), as_update(statement.store)
        if realize and update and (masked := masks.masked_terms(statement)) is not None:
            is_masked = condition_of(masked, [axis.var for axis in realize.block.iter_vars])
            is_number = tirx.LE(_size(update.term), _f64(math.inf))
            bound = tirx.Select(is_number, _f64(0), _f64(math.inf))
            yield statement.block, tirx.Select(is_masked, bound, _f64(0))


def with_allowances(func: Func, identities: Collection[Identity]) -> Func:
    """Returns an unscheduled function, with the errors that some identities add to its terms."""
    definitions = Definitions(func, only_plain=False, symbolic=True)
    bounds = dict[str, list[tuple[Expr, float]]]()
    for identity in sorted(identities):
        if identity.step in _BOUNDS and (block := definitions.named(identity.block)):
            found = _BOUNDS[identity.step](definitions, block, identity)
            bounds.setdefault(block.name, []).append(found)
    if skipping := {x.block for x in identities if x.step in ("skip_masked", "skip_phases")}:
        for name, bound in list(_skipped(func, skipping)):
            bounds.setdefault(name, []).append((bound, 1))

    def rule(stmt: Stmt) -> Stmt:
        if type(stmt) is not ir.BlockRealize or ir.name_of(stmt) not in bounds:
            return stmt
        store, update = stmt.block.body, as_update(stmt.block.body)
        assert update is not None
        if not ir.is_float(ir.dtype_of(term := update.term)):
            return stmt
        for bound, typical in bounds[ir.name_of(stmt)]:
            term = _within(term, bound, typical)
        value = update.operator(tirx.BufferLoad(store.buffer, store.indices), term)
        return ir.replace_block(stmt, body=ir.replace(store, value=value))

    return func.with_body(ir.transform(func.body, rule))
