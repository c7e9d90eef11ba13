"""Converting a user's function of indices to a formula, and a formula to TVM's expressions."""

import math
import operator
from collections.abc import Callable, Sequence

import tvm
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import ScheduleError, last_line
from tilewright.programs.ir import Expr, Var

from .arguments import IndexMapLike, checked_int
from .cursor import Cursor
from .formulas import Formula, Term

_OPERATORS: dict[str, tuple[type, Callable[..., Expr]]] = {
    "+": (tirx.Add, operator.add),
    "-": (tirx.Sub, operator.sub),
    "*": (tirx.Mul, operator.mul),
    "//": (tirx.FloorDiv, operator.floordiv),
    "%": (tirx.FloorMod, operator.mod),
    "^": (tirx.BitwiseXor, operator.xor),
    "&": (tirx.BitwiseAnd, operator.and_),
    "|": (tirx.BitwiseOr, operator.or_),
    "<<": (tirx.LShift, operator.lshift),
    ">>": (tirx.RShift, operator.rshift),
    "T.min": (tirx.Min, tirx.min),
    "T.max": (tirx.Max, tirx.max),
}
_SYMBOLS = {node: symbol for symbol, (node, _) in _OPERATORS.items()}


class IndexFunction(Formula):
    """A formula that can be applied to TVM's expressions."""

    @classmethod
    def of(cls, function: IndexMapLike, inputs: int) -> "IndexFunction":
        """Converts a Python function, by calling it on ``inputs`` variables, or another map."""
        if isinstance(function, Formula):
            _check_term(function.result, function.inputs)
            return cls(function.inputs, function.result)
        if isinstance(function, tirx.IndexMap):
            variables, result = list(function.initial_indices), function.final_indices
        else:
            variables = [tirx.Var(f"x{n}", "int32") for n in range(inputs)]
            try:
                result = function(*variables)
            except Exception as error:
                problem = f"got a function that fails on {inputs} indices: {error}."
                raise ScheduleError(problem) from None
        return cls.of(Formula(len(variables), _encode(result, variables)), inputs)

    def __call__(self, *indices: Expr) -> Expr | list[Expr]:
        if len(indices) != self.inputs:
            raise ScheduleError(f"got a function of {self.inputs} indices, not of {len(indices)}.")
        try:
            return _decode(self.result, indices)
        except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
            # The formula is the user's, and may divide by zero or shift a float.
            raise ScheduleError(f"got a function that fails: {last_line(error)}.") from None

    def to_tvm(self, block: Cursor) -> tirx.IndexMap:
        """Returns TVM's form of the function, in the index type of a block's axes."""
        dtype = next((ir.dtype_of(axis.var) for axis in block.block.iter_vars), "int32")
        element = [tirx.Var(f"i{n}", dtype) for n in range(self.inputs)]
        return tirx.IndexMap(
            element, [ir.cast(part, dtype) for part in self.indices(element)], None
        )

    def indices(self, element: Sequence[Expr]) -> list[Expr]:
        """Applies the function, and returns a list even where it has one result."""
        result = self(*element)
        parts = result if isinstance(result, list) else [result]
        for part in parts:
            if isinstance(part, int):
                checked_int(part, "an index", -(2**31))
            elif isinstance(part, list | float) or ir.is_float(ir.dtype_of(part)):
                raise ScheduleError(f"got a function that returns {part}, which is not an index.")
        return [ir.cast(part, "int32") if isinstance(part, int) else part for part in parts]

    def shape_after(self, shape: Sequence[Expr]) -> list[Expr]:
        """Returns the smallest shape that holds the images of all elements of a shape."""
        element, ranges = [tirx.Var("c", ir.dtype_of(size)) for size in shape], Ranges()
        if not all(map(ir.constant_int, shape)):
            index_map = tirx.IndexMap(element, self.indices(element), None)
            try:
                return list(index_map.map_shape(list(shape)))
            except tvm.error.InternalError:
                raise ScheduleError(
                    "needs each new index to start at 0, since the shape is symbolic."
                ) from None
        for var, size in zip(element, shape, strict=True):
            ranges.bind(var, size)
        bounds = [ranges.bounds(ranges.linear(index)) for index in self.indices(element)]
        if any(low < 0 for low, _ in bounds) or math.prod(high + 1 for _, high in bounds) >= 2**31:
            raise ScheduleError(
                "got an index map that makes negative indices or too many elements."
            )
        return [high + 1 for _, high in bounds]


def _check_term(term: object, inputs: int, is_operand: bool = False) -> None:
    """Refuse what is not arithmetic on some indices, as a damaged trace may hold."""
    match term:
        case int() if abs(term) < 2**63:
            return
        case float():
            return
        case ["x", int(n)] if 0 <= n < inputs:
            return
        case ["tuple", *parts] if not is_operand:
            for part in parts:
                _check_term(part, inputs)
        case [str(symbol), a, b] if symbol in _OPERATORS:
            _check_term(a, inputs, is_operand=True)
            _check_term(b, inputs, is_operand=True)
        case _:
            raise ScheduleError(f"got a function with {term!r}, not arithmetic on its indices.")


def _encode(term: ir.Node, variables: list[Var]) -> Term:
    if isinstance(term, list | tuple | tvm.ir.Array):
        return ["tuple", *(_encode(part, variables) for part in term)]
    if isinstance(term, int | float):
        return term
    if isinstance(term, tirx.IntImm | tirx.FloatImm):
        return term.value
    if isinstance(term, tirx.Cast) and not ir.is_float(ir.dtype_of(term)):
        return _encode(term.value, variables)
    for n, var in enumerate(variables):
        if isinstance(term, tirx.Var) and term.same_as(var):
            return ["x", n]
    if type(term) not in _SYMBOLS:
        raise ScheduleError(f"got a function that returns {term}, not arithmetic on its indices.")
    return [_SYMBOLS[type(term)], _encode(term.a, variables), _encode(term.b, variables)]


def _decode(term: Term, indices: Sequence[Expr]) -> Expr | list[Expr]:
    if not isinstance(term, list):
        return term
    if term[0] == "x":
        return indices[term[1]]
    operands = [_decode(part, indices) for part in term[1:]]
    return operands if term[0] == "tuple" else _OPERATORS[term[0]][1](*operands)
