"""Expressions as pairs: TVMScript text, and a function that computes the same thing in NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from . import operators
from .data import FLOATS, register_type, storage_type
from .operators import Operator

UNSPECIFIED, EITHER_ZERO = np.uint8(1), np.uint8(2)
"""Flags of an element: any value is right, or a zero of either sign is."""


@dataclass(frozen=True)
class Values:
    array: np.ndarray
    flags: np.ndarray = field(default_factory=lambda: np.zeros((), "uint8"))


@dataclass
class Scope:
    """The buffers, scalars, sizes and loop variables that an expression may read, by name."""

    values: dict[str, Values]
    flushes_subnormals: bool

    def result(self, array: np.ndarray, flags: np.ndarray) -> Values:
        array = np.asarray(array)
        if self.flushes_subnormals and array.dtype.kind == "f":
            is_subnormal = (array != 0) & (np.abs(array) < np.finfo(array.dtype).smallest_normal)
            flags = flags | UNSPECIFIED * is_subnormal
        return Values(*np.broadcast_arrays(array, flags))


@dataclass(frozen=True)
class Term:
    text: str
    dtype: str
    evaluate: Callable[[Scope], Values]
    is_constant: bool = False
    is_float_sum: bool = False
    """Whether it is a sum's result, to which a further addend is one more term in any order."""


def literal(value, dtype: str) -> Term:
    array = np.asarray(value).astype(storage_type(dtype)).astype(register_type(dtype))
    number = array.item()
    spelled = repr(number) if np.isfinite(array) else f'"{number}"'
    return Term(
        f"T.{dtype}({spelled})", dtype, lambda scope: scope.result(array, np.uint8(0)), True
    )


def variable(name: str, dtype: str) -> Term:
    return Term(name, dtype, lambda scope: scope.values[name])


def applied(operator: Operator, operands: Sequence[Term], dtype: str | None = None) -> Term:
    def evaluate(scope: Scope) -> Values:
        values = [operand.evaluate(scope) for operand in operands]
        arrays = [value.array for value in values]
        flags = reduce(np.bitwise_or, (value.flags for value in values))
        if operator.sees_sign_of_zero:
            flags = flags | UNSPECIFIED * (flags > 0)
        if operator is operators.COPY_SIGN:
            flags = flags | UNSPECIFIED * np.isnan(arrays[1])
        if operator in (operators.MAXIMUM, operators.MINIMUM) and operands[0].dtype in FLOATS:
            flags = flags | EITHER_ZERO * ((arrays[0] == 0) & (arrays[1] == 0))
        if operator in operators.APPROXIMATE:
            arrays = [array.astype("float64") for array in arrays]
        return scope.result(operator.compute(*arrays), flags)

    text = operator.spelling.format(*(operand.text for operand in operands))
    return Term(text, dtype or operands[0].dtype, evaluate)


def rounded(values: Values, dtype: str, scope: Scope) -> Values:
    """The values after a cast to a type, or a store into a buffer of that type."""
    flags = values.flags
    if dtype == "bfloat16" and values.array.dtype != np.float32:
        # The oracle rounds twice, through float32, which is wrong only if that lands on a tie.
        bits = values.array.astype("float32").view("uint32")
        flags = flags | UNSPECIFIED * (bits & 0xFFFF == 0x8000)
    return scope.result(operators.converted(values.array, dtype), flags)


def cast(term: Term, dtype: str) -> Term:
    if term.dtype == dtype:
        return term
    text = f'T.Cast("{dtype}", {term.text})'
    return Term(text, dtype, lambda s: rounded(term.evaluate(s), dtype, s), term.is_constant)


def reinterpreted(term: Term, dtype: str) -> Term:
    def evaluate(scope: Scope) -> Values:
        values = term.evaluate(scope)
        stored = values.array.astype(storage_type(term.dtype))
        # The sign and the payload of a NaN are not specified.
        flags = UNSPECIFIED * ((values.flags > 0) | (values.array != values.array))
        return scope.result(stored.view(storage_type(dtype)).astype(register_type(dtype)), flags)

    return Term(f'T.reinterpret("{dtype}", {term.text})', dtype, evaluate)


def chosen(function: str, condition: Term, yes: Term, no: Term) -> Term:
    def evaluate(scope: Scope) -> Values:
        test, first, second = (term.evaluate(scope) for term in (condition, yes, no))
        flags = test.flags & UNSPECIFIED | np.where(test.array, first.flags, second.flags)
        return scope.result(np.where(test.array, first.array, second.array), flags)

    return Term(f"T.{function}({condition.text}, {yes.text}, {no.text})", yes.dtype, evaluate)


def load(name: str, dtype: str, indices: Sequence[Term], is_float_sum: bool = False) -> Term:
    """An index out of range reads the nearest element, so a guard or an error must cover it."""

    def evaluate(scope: Scope) -> Values:
        source, positions = scope.values[name], [index.evaluate(scope) for index in indices]
        at = tuple(
            np.clip(position.array.astype("int64"), 0, max(size - 1, 0))
            for position, size in zip(positions, source.array.shape, strict=True)
        )
        flags = reduce(np.bitwise_or, (p.flags & UNSPECIFIED for p in positions), source.flags[at])
        return scope.result(source.array[at], flags)

    text = f"{name}[{', '.join(index.text for index in indices) or '()'}]"
    return Term(text, dtype, evaluate, is_float_sum=is_float_sum)
