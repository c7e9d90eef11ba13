"""Symbolic sizes as plain data, and solving for their variables. This does not import TVM."""

import bisect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import TypeAlias

Extent: TypeAlias = "int | Size"
"""One dimension of a buffer."""
Equation: TypeAlias = tuple["Size", int]
"""A symbolic size, and the value that an array gives it."""


def _truncated_quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


_OPERATORS: dict[str, tuple[Callable[..., int], str]] = {
    "//": (lambda a, b: a // b if b else 0, "({1} ? __builtin_floor({0} / {1}) : 0.0)"),
    "%": (lambda a, b: a % b if b else 0, "({1} ? {0} - {1} * __builtin_floor({0} / {1}) : 0.0)"),
    "truncdiv": (_truncated_quotient, "({1} ? __builtin_trunc({0} / {1}) : 0.0)"),
    "truncmod": (
        lambda a, b: a - b * _truncated_quotient(a, b) if b else 0,
        "({1} ? __builtin_fmod({0}, {1}) : 0.0)",
    ),
    "min": (min, "__builtin_fmin({0}, {1})"),
    "max": (max, "__builtin_fmax({0}, {1})"),
    "<": (lambda a, b: int(a < b), "({0} < {1} ? 1.0 : 0.0)"),
}
"""What each binary operator computes, in Python and in C."""


@dataclass(frozen=True)
class Operation:
    """A term of a size that is not linear: a product of terms, or one of ``_OPERATORS``."""

    operator: str
    operands: tuple[Extent, ...]

    def __repr__(self) -> str:
        if self.operator.isalpha():
            return f"{self.operator}({', '.join(map(repr, self.operands))})"
        texts = (f"({text})" if " " in text else text for text in map(repr, self.operands))
        return ("*" if self.operator == "*" else f" {self.operator} ").join(texts)


Term: TypeAlias = str | Operation
"""The name of a variable, or an operation."""


@dataclass(frozen=True)
class Size:
    """A symbolic size: ``offset + sum(coefficient * term)``.

    Products are multiplied out, so that ``m * (n + 1)`` and ``n * m + m`` have the same terms.
    """

    terms: tuple[tuple[Term, int], ...]
    offset: int = 0

    def __repr__(self) -> str:
        is_alone = not self.offset and [factor for _, factor in self.terms] == [1]
        parts = []
        for term, factor in self.terms:
            is_infix = isinstance(term, Operation) and term.operator in ("//", "%", "<")
            text = f"({term})" if is_infix and not is_alone else str(term)
            parts.append(text if factor == 1 else f"{factor}*{text}")
        return " + ".join(parts + [str(self.offset)] * bool(self.offset))

    def __add__(self, other: Extent) -> Extent:
        other = other if isinstance(other, Size) else Size((), other)
        terms = dict(self.terms)
        for term, factor in other.terms:
            terms[term] = terms.get(term, 0) + factor
        kept = tuple((term, factor) for term, factor in terms.items() if factor)
        return Size(kept, self.offset + other.offset) if kept else self.offset + other.offset

    def __mul__(self, other: Extent) -> Extent:
        if isinstance(other, int):
            scaled = tuple((term, factor * other) for term, factor in self.terms)
            return Size(scaled, self.offset * other) if other else 0
        total = self * other.offset + Size(other.terms) * self.offset
        for one, factor in self.terms:
            for another, other_factor in other.terms:
                product = product_of([*factors_of(one), *factors_of(another)])
                total += product * (factor * other_factor)
        return total

    __radd__, __rmul__ = __add__, __mul__

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset(term for term in self.all_terms() if isinstance(term, str))

    def all_terms(self) -> Iterator[Term]:
        """Yields the terms, and those of their operands."""
        for term, _ in self.terms:
            yield term
            for operand in () if isinstance(term, str) else term.operands:
                if isinstance(operand, Size):
                    yield from operand.all_terms()

    def evaluate(self, sizes: Mapping[str, int]) -> int | None:
        """Returns the size for these values of the variables, or None if one is missing."""
        return _value_of(self, sizes) if self.variables <= sizes.keys() else None

    def renamed(self, names: Mapping[str, str]) -> "Size":
        """Returns the size over other variables. ``names`` maps each old name to its new one."""

        def rename(term: Term) -> Term:
            if isinstance(term, str):
                return names[term]
            operands = (o if isinstance(o, int) else o.renamed(names) for o in term.operands)
            return Operation(term.operator, tuple(operands))

        return Size(tuple((rename(term), factor) for term, factor in self.terms), self.offset)

    def as_c(self, names: Mapping[str, str]) -> str:
        """Returns a C expression for the size. ``names`` has the C name of each variable.

        Its type is ``double``, which cannot overflow and is exact up to 2**53.
        """

        def text_of(term: Term) -> str:
            if isinstance(term, str):
                return f"(double){names[term]}"
            texts = [f"({o}.0)" if isinstance(o, int) else o.as_c(names) for o in term.operands]
            is_product = term.operator == "*"
            return " * ".join(texts) if is_product else _OPERATORS[term.operator][1].format(*texts)

        parts = [f"{factor}.0 * " * (factor != 1) + text_of(term) for term, factor in self.terms]
        return f"({' + '.join(parts + [f'{self.offset}.0'] * bool(self.offset))})"


def _value_of(size: Extent, sizes: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    total = size.offset
    for term, factor in size.terms:
        if isinstance(term, str):
            total += factor * sizes[term]
        else:
            values = [_value_of(operand, sizes) for operand in term.operands]
            is_product = term.operator == "*"
            value = math.prod(values) if is_product else _OPERATORS[term.operator][0](*values)
            total += factor * value
    return total


def factors_of(term: Term) -> list[Term]:
    """Returns the factors of a product, or a list of the term itself if it is not one."""
    if isinstance(term, str) or term.operator != "*":
        return [term]
    return [operand.terms[0][0] for operand in term.operands if isinstance(operand, Size)]


def product_of(factors: Sequence[Term]) -> Extent:
    """Returns the product of terms that are not products themselves."""
    operands = tuple(Size(((factor, 1),)) for factor in sorted(factors, key=str))
    if len(operands) < 2:
        return operands[0] if operands else 1
    return Size(((Operation("*", operands), 1),))


def apply_operator(operator: str, a: Extent, b: Extent) -> Extent:
    """Returns one of ``_OPERATORS`` applied to two sizes."""
    if isinstance(a, int) and isinstance(b, int):
        return _OPERATORS[operator][0](a, b)
    return Size(((Operation(operator, (a, b)), 1),))


def solve(equations: Sequence[Equation], sizes: dict[str, int]) -> None:
    """Adds to ``sizes`` the variables that the equations determine.

    Where no whole number fits, a variable gets a nearby one, so the caller must compare shapes.
    """
    pending = []
    for size, actual in equations:
        (term, factor), *others = size.terms
        if isinstance(term, str) and factor == 1 and not others and not size.offset:
            sizes.setdefault(term, actual)
        else:
            pending.append((size, actual))
    while pending := [(size, n) for size, n in pending if not size.variables <= sizes.keys()]:
        rows = [row for equation in pending if (row := _linear_row(equation, sizes))]
        found = _solve_rows(rows) or _solve_powers(pending, sizes)
        if not found:
            return
        sizes.update(found)


_Row: TypeAlias = tuple[dict[str, int], int]
"""A linear equation: the coefficient of each unknown, and the right side."""


def _linear_row(equation: Equation, sizes: Mapping[str, int]) -> _Row | None:
    """Returns an equation as a row, or None if it is not linear in its unknown variables."""
    size, actual = equation
    coefficients: dict[str, int] = {}
    actual = actual - size.offset
    for term, factor in size.terms:
        unknown = []
        for part in factors_of(term):
            if (value := Size(((part, 1),)).evaluate(sizes)) is None:
                unknown.append(part)
            else:
                factor = factor * value
        if not unknown:
            actual = actual - factor
        elif len(unknown) == 1 and isinstance(name := unknown[0], str):
            coefficients[name] = coefficients.get(name, 0) + factor
        else:
            return None
    return {name: factor for name, factor in coefficients.items() if factor != 0}, actual


def _solve_rows(rows: Sequence[_Row]) -> dict[str, int]:
    """Returns some of the unknowns that linear equations determine, or none if there are none."""
    for coefficients, actual in rows:
        if len(coefficients) == 1:
            return {name: actual // factor for name, factor in coefficients.items()}
    names = list(dict.fromkeys(name for coefficients, _ in rows for name in coefficients))
    matrix = [[*(Fraction(int(c.get(x, 0))) for x in names), Fraction(int(n))] for c, n in rows]
    # This is Gauss-Jordan elimination.
    for number in range(len(matrix)):
        pivot = matrix[number]
        if (column := next((n for n, x in enumerate(pivot[:-1]) if x), None)) is not None:
            for row in (*matrix[:number], *matrix[number + 1 :]):
                ratio = row[column] / pivot[column]
                row[:] = [x - ratio * y for x, y in zip(row, pivot, strict=True)]
    found = {}
    for row in matrix:
        if len(columns := [n for n, x in enumerate(row[:-1]) if x]) == 1:
            found[names[columns[0]]] = row[-1] // row[columns[0]]
    return found


def _solve_powers(equations: Sequence[Equation], sizes: Mapping[str, int]) -> dict[str, int]:
    """Solves an equation with one unknown in which the size strictly grows, as ``n * n`` does."""
    for size, actual in equations:
        if len(unknown := size.variables - sizes.keys()) != 1 or not _never_shrinks(size):
            continue
        (name,) = unknown

        def value_at(n: int, size: Size = size, name: str = name) -> int:
            return _value_of(size, {**sizes, name: n})

        least = bisect.bisect_left(range(2**31), actual, key=value_at)
        # A size such as (n + 31) // 32 fits many values of n, so it does not determine n.
        if value_at(least) < value_at(least + 1) < value_at(least + 2):
            return {name: least}
    return {}


def _never_shrinks(size: Extent) -> bool:
    """Whether a size is sure not to get smaller as any of its variables gets larger."""
    if isinstance(size, int):
        return True
    for term, factor in size.terms:
        if factor < 0:
            return False
        if isinstance(term, Operation):
            divisor = term.operands[-1]
            is_scaling = term.operator == "//" and isinstance(divisor, int) and divisor > 0
            if not (is_scaling or term.operator in ("*", "min", "max")):
                return False
            if not all(map(_never_shrinks, term.operands)):
                return False
    return True
