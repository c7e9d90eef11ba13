"""The dimensions of a graph's tensors: numbers, or polynomials in its symbolic sizes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import tvm
from tvm import tirx

from ... import ir
from ...analysis.size_expressions import as_size
from ...ir import Expr, Var
from ...limits import MAX_ELEMENTS
from ...sizes import Extent, Size, Term, factors_of, product_of

Dim: TypeAlias = int | Expr
"""A dimension or an index. An expression is an int32."""
Shape: TypeAlias = tuple[Dim, ...]

_OPERATORS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "//": tirx.floordiv,
    "%": tirx.floormod,
    "truncdiv": tirx.truncdiv,
    "truncmod": tirx.truncmod,
    "min": tirx.min,
    "max": tirx.max,
    "<": lambda a, b: ir.cast(a < b, "int32"),
}


class UnsupportedError(Exception):
    """An operator, or this use of it, cannot be written as a program. The message says why."""


def _expression(size: Extent, variables: Mapping[str, Var]) -> Dim:
    def of_term(term: Term) -> Expr:
        if isinstance(term, str):
            return ir.cast(variables[term], "int32")
        operands = [ir.cast(_expression(x, variables), "int32") for x in term.operands]
        return math.prod(operands) if term.operator == "*" else _OPERATORS[term.operator](*operands)

    if isinstance(size, int):
        return size
    return sum(of_term(term) * factor for term, factor in sorted(size.terms, key=str)) + size.offset


def _polynomial(dim: Dim) -> Extent:
    if (size := as_size(dim)) is None:
        raise UnsupportedError("a shape or an axis depends on data")
    return size


def _from_polynomial(size: Extent, *sources: Dim) -> Dim:
    used = ir.variables([dim for dim in sources if not isinstance(dim, int)])
    return _expression(size, {str(var.name): var for var in used})


def simplified(expr: Expr) -> Expr:
    """Simplifies an expression of sizes, which are never negative."""
    analyzer = tvm.sym.Analyzer()
    for var in ir.variables(expr):
        if not tirx.is_buffer_var(var) and ir.dtype_of(var) == "int32":
            analyzer.bind(var, tvm.ir.Range(0, MAX_ELEMENTS))
    return analyzer.simplify(expr)


def canonical(dim: Dim) -> Dim:
    """Returns the one form of a dimension, which is a Python number if it is constant."""
    if (number := ir.constant_int(dim)) is not None:
        return number
    return dim if type(dim) is tirx.Var else _from_polynomial(_polynomial(simplified(dim)), dim)


def is_equal(a: Dim, b: Dim) -> bool:
    """Whether two dimensions are the same at all sizes."""
    return _polynomial(a) + _polynomial(b) * -1 == 0


def is_one(dim: Dim) -> bool:
    return ir.constant_int(dim) == 1


def is_empty(shape: Iterable[Dim]) -> bool:
    return any(ir.constant_int(dim) == 0 for dim in shape)


def is_never_negative(dim: Dim) -> bool:
    """Whether that follows from the signs of its coefficients, or from TVM's bounds."""
    if isinstance(size := _polynomial(dim), int):
        return size >= 0
    return bool(ir.constant_int(simplified(_from_polynomial(size, dim) >= 0)))


def _leading_term(size: Extent) -> tuple[Counter[Term], int]:
    if isinstance(size, int):
        return Counter(), size
    terms = [(sorted(factors_of(term), key=str), factor) for term, factor in size.terms]
    factors, coefficient = max(terms, key=lambda pair: (len(pair[0]), list(map(str, pair[0]))))
    return Counter(factors), coefficient


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """Divides one polynomial by another. Returns None if there is a remainder."""
    rest, divisor = _polynomial(a), _polynomial(b)
    (factors, coefficient), quotient = _leading_term(divisor), list[int | Size]()
    while rest != 0:
        own_factors, own = _leading_term(rest)
        if not coefficient or own % coefficient or factors - own_factors:
            return None
        quotient.append(product_of(list((own_factors - factors).elements())) * (own // coefficient))
        rest += divisor * quotient[-1] * -1
    return _from_polynomial(sum(quotient), a, b)
