"""Index maps as data, so that a trace can hold one.

Loading a formula runs no code, and this module does not import TVM.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

Term: TypeAlias = int | float | list[Any]
"""A number, ``["x", n]`` for the nth index, or an operator or ``"tuple"`` and then its operands."""

# A formula is printed into Python source, so looking its symbols up here rejects any other text.
_SYMBOLS = {symbol: symbol for symbol in "+ - * // % ^ & | << >> T.min T.max".split()}


@dataclass(frozen=True)
class Formula:
    """A function of ``inputs`` indices. Its ``repr`` is a Python lambda.

    ``lambda i: i // 4`` is ``Formula(1, ["//", ["x", 0], 4])``.
    """

    inputs: int
    result: Term

    def __repr__(self) -> str:
        names = ", ".join(f"x{n}" for n in range(self.inputs))
        return f"lambda {names}: {_as_python(self.result)}"


def _as_python(term: Term) -> str:
    if not isinstance(term, list):
        return repr(term) if isinstance(term, int) else f"float({str(float(term))!r})"
    if term[0] == "x":
        return f"x{int(term[1])}"
    parts = [_as_python(part) for part in term[1:]]
    if term[0] == "tuple":
        return f"({', '.join(parts)}{',' * (len(parts) == 1)})"
    symbol = _SYMBOLS[term[0]]
    return f"{symbol}({', '.join(parts)})" if "." in symbol else f"({parts[0]} {symbol} {parts[1]})"
