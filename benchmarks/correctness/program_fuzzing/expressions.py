"""Drawing random expressions over the loops of one nest."""

import random
from dataclasses import dataclass, field

from . import operators, terms
from .data import DTYPES, FLOATS, INTEGERS, special_values, storage_type
from .operators import ADD, MINIMUM, REMAINDER, SUBTRACT, Operator
from .terms import Term, applied, cast, literal

Extent = int | str
"""A number, or the name of a symbolic size."""
_MOST_INPUTS = 6
_LESS = operators.TESTS[0]


@dataclass
class Tensor:
    name: str
    dtype: str
    shape: tuple[Extent, ...] | None
    """None for a scalar argument."""
    role: str
    """One of input, output, inout and temporary."""
    index_into: "Tensor | None" = None
    """The buffer whose first axis its values index, with no guard."""
    is_float_sum: bool = False
    is_read: bool = False


@dataclass
class Declarations:
    """The tensors of a program that is being drawn, and the types that it favours."""

    rng: random.Random
    dtypes: list[str]
    tensors: list[Tensor] = field(default_factory=list)

    def declare(self, dtype: str, shape: tuple[Extent, ...] | None, role: str) -> Tensor:
        letter = "s" if shape is None else "X" if role == "input" else "Y"
        self.tensors.append(Tensor(f"{letter}{len(self.tensors)}", dtype, shape, role))
        return self.tensors[-1]

    def dtype(self, allowed: tuple[str, ...] = DTYPES) -> str:
        favoured = [dtype for dtype in self.dtypes if dtype in allowed]
        return self.rng.choice(favoured if favoured and self.rng.random() < 0.85 else allowed)


def index_variable(name: str) -> Term:
    return terms.variable(name, "int32")


def _extent_term(extent: Extent) -> Term:
    return index_variable(extent) if isinstance(extent, str) else literal(extent, "int32")


class ExpressionDrawer:
    def __init__(self, declared: Declarations, axes: dict[str, Extent]) -> None:
        self.declared, self.axes, self.rng = declared, axes, declared.rng
        self.drawn: list[Term] = []
        """Terms to use again, since faults hide in ``x - x`` and in products with two readers."""

    def term(self, dtype: str, depth: int) -> Term:
        """An expression that reads data, and whose value is specified bit for bit."""
        earlier = [term for term in self.drawn if term.dtype == dtype]
        if earlier and self.rng.random() < 0.2:
            return self.rng.choice(earlier)
        self.drawn.append(self._compound(dtype, depth - 1) if depth else self._leaf(dtype))
        return self.drawn[-1]

    def operation(self, operator: Operator, dtype: str, depth: int) -> list[Term]:
        """Operands for an operator. One of two may be a literal."""
        operands = [self.term(dtype, self.rng.randint(0, depth)) for _ in range(operator.arity)]
        if operator.arity == 2 and self.rng.random() < 0.35:
            position = int(self.rng.random() < 0.75)
            operands[position] = self._literal(dtype, operator if position else None)
        return operands

    def _literal(self, dtype: str, right_of: Operator | None = None) -> Term:
        values = [*special_values(dtype), *map(storage_type(dtype).type, (1, 2, 3, 5, 100))]
        if dtype in FLOATS:
            values += [0.3, 0.3, -1.7]
        elif right_of in operators.SHIFTS:
            # The parser refuses a literal shift past the width, and a literal divisor of zero.
            values = range(8 * storage_type(dtype).itemsize)
        if right_of in operators.DIVISIONS:
            values = [value for value in values if value != 0]
        return literal(self.rng.choice(values), dtype)

    def _compound(self, dtype: str, depth: int) -> Term:
        draw = self.rng.random()
        if dtype == "bool" and draw < 0.6:
            test = self.rng.choice(operators.TESTS)
            compared = self.declared.dtype(test.dtypes)
            return applied(test, self.operation(test, compared, depth), "bool")
        if draw < 0.12:
            function = self.rng.choice(("if_then_else", "Select"))
            sides = self.operation(ADD, dtype, depth)
            return terms.chosen(function, self.term("bool", max(depth, 1)), *sides)
        if draw < 0.27:
            return cast(self.term(self.declared.dtype(), depth), dtype)
        width = storage_type(dtype).itemsize
        twins = [
            d for d in (*FLOATS, *INTEGERS) if storage_type(d).itemsize == width and d != dtype
        ]
        if draw < 0.30:
            return terms.reinterpreted(self.term(self.rng.choice(twins), depth), dtype)
        operator = self.rng.choice([o for o in operators.EXACT if dtype in o.dtypes])
        operands = self.operation(operator, dtype, depth)
        if operator in (ADD, SUBTRACT) and any(operand.is_float_sum for operand in operands):
            operator = operators.MULTIPLY
        return applied(operator, operands)

    def _leaf(self, dtype: str) -> Term:
        rng, tensors = self.rng, self.declared.tensors
        extents = set(self.axes.values())
        readable = [
            tensor
            for tensor in tensors
            if all(isinstance(size, int) or size in extents for size in tensor.shape or ())
        ]
        unread = [tensor for tensor in readable if not tensor.is_read]
        is_full = sum(tensor.role == "input" for tensor in tensors) >= _MOST_INPUTS
        if unread and rng.random() < 0.85:
            tensor = rng.choice(unread)
        elif readable and (is_full or rng.random() < 0.5):
            tensor = rng.choice(readable)
        elif self.axes and rng.random() < 0.08:
            return cast(index_variable(rng.choice(list(self.axes))), dtype)
        else:
            tensor = self.new_input(dtype)
        return cast(self.read(tensor), dtype)

    def new_input(self, dtype: str) -> Tensor:
        rng, shape = self.rng, list(self.axes.values())
        if rng.random() < 0.1:
            return self.declared.declare(dtype, None, "input")
        if rng.random() < 0.3:
            shape = rng.sample(shape, rng.randint(min(len(shape), 1), len(shape)))
        return self.declared.declare(dtype, tuple(shape), "input")

    def read(self, tensor: Tensor) -> Term:
        tensor.is_read = True
        if tensor.shape is None:
            return terms.variable(tensor.name, tensor.dtype)
        unused, indices, guard = list(self.axes), [], None
        for size in tensor.shape:
            matching = [name for name in (*unused, *self.axes) if self.axes[name] == size]
            unused = [name for name in unused if name not in matching[:1]]
            if matching and guard is None and self.rng.random() < 0.06:
                indices.append(applied(ADD, [index_variable(matching[0]), literal(1, "int32")]))
                guard = applied(_LESS, [indices[-1], _extent_term(size)], "bool")
            else:
                indices.append(self._index(size, matching))
        value = terms.load(tensor.name, tensor.dtype, indices, tensor.is_float_sum)
        if guard is None:
            return value
        return terms.chosen("if_then_else", guard, value, self._literal(tensor.dtype))

    def _index(self, size: Extent, matching: list[str]) -> Term:
        """An index that is in range, whatever the data."""
        draw = self.rng.random()
        last = applied(SUBTRACT, [_extent_term(size), literal(1, "int32")])
        if matching and (draw < 0.9 or isinstance(size, str)):
            axis = index_variable(matching[0])
            halved = applied(operators.DIVISIONS[1], [axis, literal(2, "int32")])
            return self.rng.choices([axis, applied(SUBTRACT, [last, axis]), halved], (16, 1, 1))[0]
        if draw > 0.9 or not self.axes:
            return self.hashed_index(int(size))
        axis = index_variable(self.rng.choice(list(self.axes)))
        wrapped = applied(REMAINDER, [axis, _extent_term(size)])
        fixed = literal(self.rng.randrange(int(size)), "int32")
        return self.rng.choice([wrapped, applied(MINIMUM, [axis, last]), fixed])

    def hashed_index(self, size: int) -> Term:
        dtype = self.declared.dtype(INTEGERS)
        hashed = self.term(dtype, self.rng.randint(0, 2))
        return applied(REMAINDER, [hashed, literal(size, dtype)])
