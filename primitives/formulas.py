"""Index maps as data, so that a trace can hold one and opening it runs no code."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from ..programs import ir
from ..programs.errors import ScheduleError
from ..programs.ir import Expr
from ..programs.linear import Ranges
from .sites import Site

_OPERATORS: dict[str, tuple[Any, Callable[..., Any]]] = {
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


@dataclass(frozen=True)
class Formula:
    """A function of indices. A term is a number, ``["x", n]``, or a symbol and its operands."""

    inputs: int
    result: Any

    @classmethod
    def of(cls, function: Any, inputs: int) -> "Formula":
        if isinstance(function, Formula):
            return function
        if isinstance(function, tirx.IndexMap):
            variables, result = list(function.initial_indices), list(function.final_indices)
        else:
            variables = [tirx.Var(f"x{n}", "int32") for n in range(inputs)]
            try:
                result = function(*variables)
            except Exception as error:
                problem = f"got a function that fails on {inputs} indices: {error}."
                raise ScheduleError(problem) from None
        return cls(len(variables), _encode(result, variables))

    def __call__(self, *indices: Any) -> Any:
        if len(indices) != self.inputs:
            raise ScheduleError(f"got a function of {self.inputs} indices, not of {len(indices)}.")
        return _decode(self.result, indices)

    def index_map(self, site: Site) -> Any:
        """TVM's form of the function, in the index type of a block."""
        dtype = next((ir.dtype_of(axis.var) for axis in site.block.iter_vars), "int32")
        cell = [tirx.Var(f"i{n}", dtype) for n in range(self.inputs)]
        return tirx.IndexMap(cell, [ir.cast(part, dtype) for part in self.indices(cell)], None)

    def indices(self, cell: Sequence[Expr]) -> list[Expr]:
        result = self(*cell)
        parts = result if isinstance(result, list) else [result]
        return [ir.cast(part, "int32") if isinstance(part, int) else part for part in parts]

    def shape_after(self, shape: Sequence[Expr]) -> list[Expr]:
        """The smallest shape that holds the image of another."""
        cell, ranges = [tirx.Var("c", ir.dtype_of(size)) for size in shape], Ranges()
        if not all(map(ir.constant, shape)):
            return list(tirx.IndexMap(cell, self.indices(cell), None).map_shape(list(shape)))
        for var, size in zip(cell, shape, strict=True):
            ranges.bind(var, size)
        spans = [ranges.bounds(ranges.linear(index)) for index in self.indices(cell)]
        if any(low < 0 for low, _ in spans) or math.prod(high + 1 for _, high in spans) >= 2**31:
            raise ScheduleError("got an index map that gives negative indices, or too many cells.")
        return [high + 1 for _, high in spans]

    def __repr__(self) -> str:
        names = ", ".join(f"x{n}" for n in range(self.inputs))
        return f"lambda {names}: {_text(self.result)}"


def _encode(term: Any, variables: list[Any]) -> Any:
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
        raise ScheduleError(f"got a function that gives {term}, not arithmetic on its indices.")
    return [_SYMBOLS[type(term)], _encode(term.a, variables), _encode(term.b, variables)]


def _decode(term: Any, indices: tuple[Any, ...]) -> Any:
    if not isinstance(term, list):
        return term
    if term[0] == "x":
        return indices[term[1]]
    operands = [_decode(part, indices) for part in term[1:]]
    return operands if term[0] == "tuple" else _OPERATORS[term[0]][1](*operands)


def _text(term: Any) -> str:
    if not isinstance(term, list):
        return repr(term) if isinstance(term, int) else f"float({str(float(term))!r})"
    if term[0] == "x":
        return f"x{int(term[1])}"
    parts = [_text(part) for part in term[1:]]
    if term[0] == "tuple":
        return f"({', '.join(parts)}{',' * (len(parts) == 1)})"
    symbol = _SYMBOLS[_OPERATORS[term[0]][0]]
    return f"{symbol}({', '.join(parts)})" if "." in symbol else f"({parts[0]} {symbol} {parts[1]})"
