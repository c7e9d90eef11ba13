"""Helpers to match and build vector code over flat buffers, for instruction selection."""

from collections.abc import Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt

SHUFFLED_BYTES = 16
"""Shuffles are fast only within groups of this many bytes, so loads and stores arrange groups."""


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def perfect_nest(stmt: Stmt) -> tuple[list[Loop], Stmt]:
    """Returns the directly nested loops that start at a statement, and their innermost body."""
    loops = []
    while isinstance(stmt, tirx.For):
        loops.append(stmt)
        stmt = stmt.body
    return loops, stmt


def ramp(start: Linear, count: int) -> list[Expr]:
    """Returns the indices that access ``count`` consecutive elements of a flat buffer."""
    first = start.expr()
    return [first if count == 1 else tirx.Ramp(first, ir.cast(1, ir.dtype_of(first)), count)]


def load(buffer: Buffer, start: Linear, count: int) -> Expr:
    """Returns a vector load of ``count`` consecutive elements."""
    return tirx.BufferLoad(buffer, ramp(start, count))


def shuffle(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    """Returns the given lanes of the concatenation of the vectors."""
    return tirx.Shuffle(list(vectors), [ir.integer(lane) for lane in lanes])
