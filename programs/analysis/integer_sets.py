"""The bridge to isl: printing index expressions in its syntax, and limiting its effort."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, reduce
from typing import TypeAlias

import islpy as isl
from tvm import tirx

from .. import ir
from ..ir import Expr, Var
from ..locking import COMPILER_LOCK
from ..sizes import Operation, Size, Term
from .size_expressions import as_size

Relation: TypeAlias = isl.Map | isl.UnionMap
Points: TypeAlias = isl.Set

IN, OUT, SET = isl.dim_type.in_, isl.dim_type.out, isl.dim_type.set
_MAX_OPERATIONS = 3_000_000
_OPERATIONS_PER_STATEMENT = 15_000
_TUPLE_NAMES = re.compile(r"\{ (\w*)(\[[^]]*\] -> )(\w*)")
_INFIX = {
    tirx.Add: "+",
    tirx.Sub: "-",
    tirx.LT: "<",
    tirx.LE: "<=",
    tirx.GT: ">",
    tirx.GE: ">=",
    tirx.EQ: "=",
    tirx.NE: "!=",
}
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "=": "!=", "!=": "="}


@lru_cache(maxsize=4096)
def isl_name(prefix: str, name: str) -> str:
    """Returns an isl identifier for any name. Characters that isl refuses become hex escapes."""
    return prefix + re.sub(r"[^A-Za-z0-9]", lambda found: f"_{ord(found[0]):x}_", name)


class _NotAffineError(Exception):
    """An expression cannot be written in isl's syntax."""


def is_affine(term: Term) -> bool:
    """Whether isl's syntax has the outermost operation of a size's term."""
    if isinstance(term, str) or term.operator in ("min", "max"):
        return True
    divisor = term.operands[-1]
    return term.operator in ("//", "%") and isinstance(divisor, int) and divisor > 0


class IslPrinter:
    """Prints integer expressions in isl's syntax.

    ``known`` has the text of each variable in scope, or None if the variable's value is not affine.
    ``size_terms`` has the isl parameter for each size, and for each term such as ``n * m``.
    """

    def __init__(
        self, known: dict[Var, str | None], size_terms: Mapping[Term, str] | None = None
    ) -> None:
        self.known, self._size_terms = known, size_terms

    def value(self, expr: Expr) -> str | None:
        """Returns the text of an integer expression, or None if it is not quasi-affine."""
        try:
            return self._value(expr)
        except _NotAffineError:
            return None

    def _value(self, expr: Expr) -> str:
        if isinstance(expr, tirx.Var):
            if (text := self.known.get(expr)) is None:
                raise _NotAffineError
            return text
        if isinstance(expr, tirx.IntImm):
            return f"({expr.value})"
        if ir.dtype_of(expr) not in ("int32", "int64"):
            raise _NotAffineError
        if isinstance(expr, tirx.Cast):
            return self._value(expr.value)
        if isinstance(expr, tirx.Add | tirx.Sub):
            return f"({self._value(expr.a)} {_INFIX[type(expr)]} {self._value(expr.b)})"
        if isinstance(expr, tirx.Min | tirx.Max):
            return f"{type(expr).__name__.lower()}({self._value(expr.a)}, {self._value(expr.b)})"
        if isinstance(expr, tirx.Mul):
            for factor, other in ((expr.b, expr.a), (expr.a, expr.b)):
                if (number := ir.constant_int(factor)) is not None:
                    return f"({number} * {self._value(other)})"
        if isinstance(expr, tirx.FloorDiv | tirx.FloorMod) and (ir.constant_int(expr.b) or 0) > 0:
            dividend, divisor = self._value(expr.a), expr.b.value
            if isinstance(expr, tirx.FloorDiv):
                return f"floor({dividend}/{divisor})"
            return f"({dividend} mod {divisor})"
        if self._size_terms:
            return self._size(as_size(expr, lambda var: self.known.get(var) or ""))
        raise _NotAffineError

    def _size(self, size: int | Size | None) -> str:
        if size is None:
            raise _NotAffineError
        if isinstance(size, int):
            return f"({size})"
        terms = [f"({factor} * {self._size_term(term)})" for term, factor in size.terms]
        return f"({' + '.join(terms)} + ({size.offset}))"

    def _size_term(self, term: Term) -> str:
        if self._size_terms and term in self._size_terms:
            return self._size_terms[term]
        if not isinstance(term, Operation) or not is_affine(term):
            raise _NotAffineError
        a, b = term.operands
        if term.operator in ("min", "max"):
            return f"{term.operator}({self._size(a)}, {self._size(b)})"
        return (
            f"floor({self._size(a)}/{b})" if term.operator == "//" else f"({self._size(a)} mod {b})"
        )

    def condition(self, expr: Expr, holds: bool = True) -> tuple[str, bool]:
        """Returns a constraint that ``expr == holds`` implies, and whether the two are equivalent.

        A part that is not affine becomes ``0 = 0``, which is always true.
        """
        if isinstance(expr, tirx.IntImm):
            return ("0 = 0" if bool(expr.value) == holds else "0 = 1"), True
        if isinstance(expr, tirx.Not):
            return self.condition(expr.a, not holds)
        if ir.call_name(expr) == "likely":
            return self.condition(expr.args[0], holds)
        if isinstance(expr, tirx.And | tirx.Or):
            (a, a_exact), (b, b_exact) = (self.condition(e, holds) for e in (expr.a, expr.b))
            word = "and" if isinstance(expr, tirx.And) == holds else "or"
            return f"(({a}) {word} ({b}))", a_exact and b_exact
        if (sign := _INFIX.get(type(expr))) in _OPPOSITE:
            left, right = self.value(expr.a), self.value(expr.b)
            if left is not None and right is not None:
                return f"{left} {sign if holds else _OPPOSITE[sign]} {right}", True
        return "0 = 0", False


class TooComplexError(Exception):
    """isl used up its allowance of operations before it reached an answer."""


@contextmanager
def bounded_effort() -> Iterator[None]:
    """Limit isl's work in a ``with`` block, and raise ``TooComplexError`` past the limit.

    The limit counts operations rather than seconds, so that the outcome is the same on every run.
    """
    context = isl.DEFAULT_CONTEXT
    with COMPILER_LOCK:
        outer_limit = context.get_max_operations()
        if not outer_limit:
            context.reset_operations()
            context.set_max_operations(_MAX_OPERATIONS)
        try:
            yield
        except isl.Error as error:
            if not _is_exhausted(context):
                raise
            raise TooComplexError(str(error)) from None
        finally:
            context.set_max_operations(outer_limit)


def _is_exhausted(context: isl.Context) -> bool:
    """Whether isl has no operations left. Its error may not say so: a parser blames the syntax."""
    try:
        isl.Val.zero(context)
    except isl.Error:
        return True
    return False


def renew_effort(statements: int = 1) -> None:
    """Within ``bounded_effort``, starts a new allowance for a question about some statements.

    A long program may then take long in all, but one that is too intricate is still refused soon.
    """
    context = isl.DEFAULT_CONTEXT
    if context.get_max_operations():
        context.reset_operations()
        context.set_max_operations(_MAX_OPERATIONS + _OPERATIONS_PER_STATEMENT * statements)


@contextmanager
def exclusive_context() -> Iterator[None]:
    """Use isl in a ``with`` block or a decorated function, outside another thread's allowance.

    All threads share isl's context, which counts the operations for ``bounded_effort``.
    """
    with COMPILER_LOCK:
        yield


@lru_cache(maxsize=4096)
def unnamed(text: str) -> str:
    """Returns a map's text without tuple names, under which equal statements share results."""
    return _TUPLE_NAMES.sub(r"{ \2", text, count=1)


@lru_cache(maxsize=4096)
def relation(text: str) -> Relation:
    """Parses a map in isl's syntax."""
    if (names := _TUPLE_NAMES.search(text)) is None or not (names[1] and names[3]):
        return isl.Map(text)
    return relation(unnamed(text)).set_tuple_name(IN, names[1]).set_tuple_name(OUT, names[3])


def union(relations: Iterable[Relation]) -> Relation:
    """Returns the union of relations, which may be between different tuples."""
    return reduce(isl.UnionMap.union, relations, isl.UnionMap("{ }"))


def maps_of(whole: Relation) -> list[Relation]:
    """Splits a union into one map for each pair of tuples."""
    found: list[Relation] = []
    whole.foreach_map(found.append)
    return found


def sample_point(points: Points) -> list[int]:
    """Returns the coordinates of some point of a set that is not empty."""
    point = points.sample_point()
    return [point.get_coordinate_val(SET, dim).to_python() for dim in range(points.dim(SET))]


@lru_cache(maxsize=4096)
def isl_tuple(name: str, letter: str, count: int) -> str:
    """Returns the text of an isl tuple: ``isl_tuple("S", "x", 2)`` is ``S[x0, x1]``."""
    return f"{name}[{', '.join(f'{letter}{n}' for n in range(count))}]"
