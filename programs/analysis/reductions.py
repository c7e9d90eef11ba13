"""Recognizing reductions: updates such as ``C[i] = C[i] + term``, tuples of them, and argmin."""

from dataclasses import dataclass
from functools import reduce
from itertools import product

from tvm import tirx

from .. import ir
from ..ir import Buffer, Expr, SBlock, Stmt, Store

_OPERATORS = (
    *(tirx.Add, tirx.Mul, tirx.Max, tirx.Min, tirx.And, tirx.Or),
    *(tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor),
)


@dataclass(frozen=True)
class Update:
    """``element = operator(element, term)``, where the order of the terms does not matter."""

    operator: type[Expr]
    term: Expr

    @property
    def identity(self) -> Expr:
        return identity_of(self.operator, ir.dtype_of(self.term))


def identity_of(operator: type[Expr], dtype: str) -> Expr:
    """The value that an operator leaves a term unchanged with, such as 0 for a sum."""
    if operator in (tirx.Max, tirx.Min):
        lowest = operator is tirx.Max
        if ir.is_float(dtype):
            return tirx.const(float("-inf" if lowest else "inf"), dtype)
        if dtype == "bool":
            return tirx.const(not lowest, dtype)
        return tirx.min_value(dtype) if lowest else tirx.max_value(dtype)
    if operator is tirx.BitwiseAnd:
        return tirx.BitwiseNot(tirx.const(0, dtype))
    return tirx.const(int(operator in (tirx.Mul, tirx.And)), dtype)


def summands(expr: Expr) -> list[tuple[int, Expr]]:
    """The signed terms of a chain of additions and subtractions."""
    if isinstance(expr, tirx.Add | tirx.Sub):
        sign = 1 if isinstance(expr, tirx.Add) else -1
        return summands(expr.a) + [(sign * s, term) for s, term in summands(expr.b)]
    return [(1, expr)]


def signed_sum(terms: list[tuple[int, Expr]]) -> Expr:
    """Returns the expression that adds up signed terms. The inverse of ``summands``."""
    sign, total = terms[0]
    if sign < 0:
        total = tirx.Sub(tirx.const(0, ir.dtype_of(total)), total)
    for sign, term in terms[1:]:
        total = (tirx.Add if sign > 0 else tirx.Sub)(total, term)
    return total


def _chain(expr: Expr, operator: type[Expr]) -> list[Expr]:
    """Returns the operands of a chain of one operator, such as ``a * b * c``."""
    if isinstance(expr, operator):
        return _chain(expr.a, operator) + _chain(expr.b, operator)
    return [expr]


def reads_own_element(expr: Expr, store: Store) -> bool:
    """Whether an expression is a load of the very element that the store writes."""
    return (
        isinstance(expr, ir.Load)
        and expr.source.same_as(store.buffer)
        and ir.same(expr.indices, store.indices)
    )


def as_update(store: Store) -> Update | None:
    """Returns the reduction update that a store makes, or None if it is not one."""
    value = store.value
    operator = tirx.Add if isinstance(value, tirx.Sub) else type(value)
    if operator not in _OPERATORS:
        return None
    if sum(reads_own_element(load, store) for load in ir.collect(value, ir.Load)) != 1:
        return None
    parts = summands(value) if operator is tirx.Add else [(1, e) for e in _chain(value, operator)]
    others = [(sign, e) for sign, e in parts if sign < 0 or not reads_own_element(e, store)]
    if len(others) == len(parts):
        return None
    term = signed_sum(others) if operator is tirx.Add else reduce(operator, (e for _, e in others))
    return Update(operator, term)


def update_operators(body: Stmt) -> dict[Buffer, type[Expr]] | None:
    """Returns each written buffer's operator, if all stores are updates that read no other's."""
    stores, operators = ir.collect(body, tirx.BufferStore), dict[Buffer, type[Expr]]()
    for store in stores:
        update = as_update(store)
        if not update or operators.setdefault(store.buffer, update.operator) is not update.operator:
            return None
    reads = sum(load.source in operators for load in ir.collect(body, ir.Load))
    return operators if stores and reads == len(stores) else None


def commutes(block: SBlock) -> bool:
    """Whether a block's terms may come in any order, as those of one sum or of several do.

    Its reduction loops may then be reordered, vectorized and factored. An argmin's terms may not,
    since a NaN or a tie makes its result depend on their order; but see ``reduces_in_lanes``.
    """
    return update_operators(block.body) is not None


def reduces_in_lanes(block: SBlock) -> bool:
    """Whether a block's innermost loop may be vectorized even if it is a reduction loop."""
    return commutes(block) or as_selection(block.body) is not None


@dataclass(frozen=True)
class Selection:
    """An argmin or an argmax, or a minimum or a maximum that is written with comparisons.

    This describes the body only where no operand is NaN. Programs differ in what they do then.
    """

    operator: type[Expr]
    """``Min`` or ``Max``."""
    best: Expr
    """A load of the element that holds the best term so far."""
    term: Expr
    index: Expr | None
    """A load of the element that holds the position of that term, if there is one."""
    position: Expr | None
    on_tie: bool | type[Expr]
    """Whether an equal term replaces the index: never, always, or by ``LT`` or ``GT`` on it."""
    scratch: frozenset[Buffer]
    """The body's local variables."""

    @property
    def prefers_last(self) -> bool:
        """Whether the last of several equal terms wins, given that the positions increase."""
        return self.on_tie in (True, tirx.GT)


class _NoSelectionError(Exception):
    """A body does more than choose between its old values and one new term for each."""


_SIGNS = {
    tirx.LT: (-1,),
    tirx.LE: (-1, 0),
    tirx.EQ: (0,),
    tirx.GT: (1,),
    tirx.GE: (0, 1),
    tirx.NE: (-1, 1),
}
"""The signs of ``a - b`` for which each comparison holds."""


class _ChoiceInterpreter:
    """Runs a body symbolically, given only how each old value compares with its new term."""

    def __init__(self, elements: dict[Buffer, Expr]) -> None:
        self.terms: dict[Buffer, Expr] = {}
        self.tested_for_nan: list[Expr] = []
        self._elements = elements

    def replaced(self, body: Stmt, signs: dict[Buffer, int]) -> tuple[bool, ...]:
        """Tells for each buffer in ``signs`` whether the body leaves the new term in it."""
        self._signs, self._values = signs, dict(self._elements)
        self._run(body)
        return tuple(self._is_term(buffer, self._values[buffer]) for buffer in signs)

    def _is_term(self, buffer: Buffer, value: Expr) -> bool:
        if value is self._elements[buffer]:
            return False
        is_new = not ir.uses(value, self._elements)
        if not is_new or not ir.same(self.terms.setdefault(buffer, value), value):
            raise _NoSelectionError
        return True

    def _run(self, stmt: Stmt | None) -> None:
        if isinstance(stmt, tirx.BufferStore):
            self._values[stmt.buffer] = self._value(stmt.value)
        elif isinstance(stmt, tirx.IfThenElse):
            self._run(stmt.then_case if self._holds(stmt.condition) else stmt.else_case)
        elif isinstance(stmt, tirx.SeqStmt):
            for part in ir.children(stmt):
                self._run(part)
        elif stmt is not None:
            raise _NoSelectionError

    def _value(self, expr: Expr) -> Expr:
        if not ir.uses(expr, self._elements):
            return expr
        if isinstance(expr, ir.Load) and expr.source in self._values:
            return self._values[expr.source]
        if isinstance(expr, tirx.Cast) and ir.dtype_of(expr) == ir.dtype_of(expr.value):
            return self._value(expr.value)
        if ir.dtype_of(expr) == "bool":
            return tirx.const(self._holds(expr), "bool")
        if sides := ir.select_operands(expr):
            return self._value(sides[1] if self._holds(sides[0]) else sides[2])
        if isinstance(expr, tirx.Min | tirx.Max):
            a, b = map(self._value, ir.operands(expr))
            return a if (self._sign(a, b) < 0) == isinstance(expr, tirx.Min) else b
        raise _NoSelectionError

    def _holds(self, test: Expr) -> bool:
        operands = ir.operands(test)
        if isinstance(test, tirx.And | tirx.Or):
            return (all if isinstance(test, tirx.And) else any)(map(self._holds, operands))
        if isinstance(test, tirx.Not):
            return not self._holds(operands[0])
        if sides := ir.select_operands(test):
            return self._holds(sides[1] if self._holds(sides[0]) else sides[2])
        if isinstance(test, ir.COMPARISONS):
            return self._sign(*map(self._value, operands)) in _SIGNS[type(test)]
        if ir.call_name(test) == "isnan":
            return self._sign(value := self._value(operands[0]), value) != 0
        value = self._value(test) if isinstance(test, ir.Load) else test
        if (constant := ir.constant_int(value)) is None:
            raise _NoSelectionError
        return bool(constant)

    def _sign(self, a: Expr, b: Expr) -> int:
        if ir.same(a, b):
            self.tested_for_nan.append(a)
            return 0
        for buffer, sign in self._signs.items():
            for old, new, side in ((a, b, 1), (b, a, -1)):
                if old is self._elements[buffer] and self._is_term(buffer, new):
                    return sign * side
        raise _NoSelectionError


def _local_variables(body: Stmt) -> frozenset[Buffer]:
    """Returns the buffers that a body surely writes, and reads only afterwards."""
    found, earlier = set[Buffer](), set[Buffer]()
    for stmt in ir.statements_of(body):
        earlier |= {load.source for load in ir.collect(stmt, ir.Load)}
        if isinstance(stmt, tirx.BufferStore) and stmt.buffer not in earlier:
            found.add(stmt.buffer)
    return frozenset(found & earlier)


def as_selection(body: Stmt) -> Selection | None:
    """Returns the selection that a body makes, however it is spelled, or None."""
    stores, scratch = ir.collect(body, tirx.BufferStore), _local_variables(body)
    elements = {store.buffer: tirx.BufferLoad(store.buffer, store.indices) for store in stores}
    states = [buffer for buffer in elements if buffer not in scratch]
    is_regular = len(states) in (1, 2) and all(
        ir.same(access.indices, element.indices) and not ir.collect(access.indices, ir.Load)
        for buffer, element in elements.items()
        for access in ir.accesses(body, buffer)
    )
    for order in (states, states[::-1])[: len(states)] if is_regular else ():
        try:
            return _selection_by(order, body, elements, scratch)
        except _NoSelectionError:
            continue
    return None


def _selection_by(
    states: list[Buffer], body: Stmt, elements: dict[Buffer, Expr], scratch: frozenset[Buffer]
) -> Selection:
    """Reads a body as a selection whose best term is in the first buffer, and index in the rest."""
    interpreter, (key, *rest) = _ChoiceInterpreter(elements), states
    outcomes = {
        signs: interpreter.replaced(body, dict(zip(states, signs, strict=True)))
        for signs in product((-1, 0, 1), repeat=len(states))
    }
    below, above = (
        {x for signs, outcome in outcomes.items() if signs[0] == sign for x in outcome}
        for sign in (-1, 1)
    )
    if len(below) != 1 or len(above) != 1 or below == above:
        raise _NoSelectionError
    term, best, dtype = interpreter.terms[key], elements[key], ir.dtype_of(key)
    # A 16-bit float that is compared before it is rounded may beat the value that it is stored as.
    is_rounded = not dtype.endswith("float16") or isinstance(term, ir.Load | tirx.Cast)
    knows_nan = all(ir.same(x, term) or x is best for x in interpreter.tested_for_nan)
    if not (is_rounded and knows_nan and ir.dtype_of(term) == dtype != "bool"):
        raise _NoSelectionError
    operator = tirx.Min if above == {True} else tirx.Max
    if not rest:
        return Selection(operator, best, term, None, None, False, scratch)
    ties = [outcomes[0, sign][1] for sign in (-1, 0, 1)]
    position = interpreter.terms[rest[0]]
    if ties[0] == ties[2] != ties[1] or "int" not in ir.dtype_of(rest[0]):
        raise _NoSelectionError
    on_tie = ties[0] if ties[0] == ties[2] else (tirx.LT if ties[2] else tirx.GT)
    return Selection(operator, best, term, elements[rest[0]], position, on_tie, scratch)
