"""Index maps as data, so that a trace can hold one. Opening it runs no code, and needs no TVM."""

from dataclasses import dataclass
from typing import Any

_SYMBOLS = {symbol: symbol for symbol in "+ - * // % ^ & | << >> T.min T.max".split()}


@dataclass(frozen=True)
class Formula:
    """A function of indices. A term is a number, ``["x", n]``, or a symbol and its operands."""

    inputs: int
    result: Any

    def __repr__(self) -> str:
        names = ", ".join(f"x{n}" for n in range(self.inputs))
        return f"lambda {names}: {_text(self.result)}"


def _text(term: Any) -> str:
    if not isinstance(term, list):
        return repr(term) if isinstance(term, int) else f"float({str(float(term))!r})"
    if term[0] == "x":
        return f"x{int(term[1])}"
    parts = [_text(part) for part in term[1:]]
    if term[0] == "tuple":
        return f"({', '.join(parts)}{',' * (len(parts) == 1)})"
    symbol = _SYMBOLS[term[0]]
    return f"{symbol}({', '.join(parts)})" if "." in symbol else f"({parts[0]} {symbol} {parts[1]})"
