"""The term of a float sum as a product of factors, some of which may move out of the sum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tvm import tirx

from .. import ir
from ..analysis.intervals import interval_of
from ..ir import Expr
from .definitions import Definition, Definitions

WIDE_FLOATS = ("float32", "float64")
MAX_QUANTIZED = 256
_MAX_TEMPORARIES_IN_A_ROW = 8


@dataclass(frozen=True)
class Factor:
    value: Expr
    divides: bool = False
    types: frozenset[str] = frozenset()
    """The types to which the program rounds the products that it is a part of."""


def float_term(block: Definition) -> Expr | None:
    """Returns the term of a float32 or float64 sum, or None for any other block."""
    update = block.update
    if update is None or update.operator is not tirx.Add:
        return None
    return update.term if ir.dtype_of(update.term) in WIDE_FLOATS else None


def is_float_cast(expr: Expr) -> bool:
    return type(expr) is tirx.Cast and all(ir.is_float(ir.dtype_of(x)) for x in (expr, expr.value))


def _is_small(integer: Expr) -> bool:
    low, high = interval_of(integer)
    return max(-low, high) <= MAX_QUANTIZED


def is_quantized(expr: Expr) -> bool:
    """Whether a float is a cast of an integer of 8 bits or so."""
    is_integer = type(expr) is tirx.Cast and not ir.is_float(ir.dtype_of(expr.value))
    return is_integer and _is_small(expr.value)


class Factorizer:
    """Takes apart the expressions of one block.

    It looks into a temporary only if that brings out a factor which ``is_wanted``.
    """

    def __init__(
        self, definitions: Definitions, block: Definition, is_wanted: Callable[[Factor], bool]
    ) -> None:
        self._definitions, self._block, self._is_wanted = definitions, block, is_wanted

    def factors(self, expr: Expr, depth: int = _MAX_TEMPORARIES_IN_A_ROW) -> list[Factor]:
        own = Factor(expr, False, frozenset([ir.dtype_of(expr)]))
        if type(expr) is tirx.Mul:
            parts = self.factors(expr.a, depth) + self.factors(expr.b, depth)
        elif type(expr) is tirx.Div:
            parts = [*self.factors(expr.a, depth), Factor(expr.b, divides=True)]
        elif is_float_cast(expr):
            parts = self.factors(expr.value, depth)
        else:
            may_look = depth and not self._is_wanted(own)
            value = self._definitions.value_of(expr, self._block) if may_look else None
            parts = [] if value is None else self.factors(value, depth - 1)
            if not any(map(self._is_wanted, parts)):
                return [own]
        return [replace(part, types=part.types | own.types) for part in parts]


def offset_parts(expr: Expr) -> tuple[Expr, Expr] | None:
    """Returns two floats whose sum an expression is, such as a weight and minus its zero point."""
    dtype = ir.dtype_of(expr)
    inner = expr.value if type(expr) is tirx.Cast else expr
    if type(inner) not in (tirx.Add, tirx.Sub):
        return None
    # A sum of two small integers does not wrap if its type is signed and wider than they are.
    is_exact = ir.dtype_of(inner) in ("int16", "int32", "int64")
    if inner is not expr and ir.dtype_of(inner) == dtype:
        return offset_parts(inner)
    if inner is not expr and not (is_exact and _is_small(inner.a) and _is_small(inner.b)):
        return None
    a, b = ir.cast(inner.a, dtype), ir.cast(inner.b, dtype)
    return a, b if type(inner) is tirx.Add else tirx.Mul(b, tirx.const(-1, dtype))


def product(factors: Sequence[Factor], dtype: str) -> Expr:
    """Returns the product of some factors, computed in ``dtype``, with the divisions last."""
    values = [ir.cast(f.value, dtype) for f in factors if not f.divides] or [tirx.const(1, dtype)]
    divisors = (ir.cast(f.value, dtype) for f in factors if f.divides)
    return reduce(tirx.Div, divisors, reduce(tirx.Mul, values))
