"""Helpers to match and build vector code over flat buffers, for instruction selection."""

from collections.abc import Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt

from ....passes.tails import is_straight_line

SHUFFLED_BYTES = 16
"""Shuffles are fast only within groups of this many bytes, so loads and stores arrange groups."""
MAX_DENSE_STRIDE = 4
"""Up to this stride, it pays to load the elements between a vector's lanes too."""


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def is_straight_code(stmt: Stmt) -> bool:
    """Whether a statement will be a list of stores once it is unrolled and vectorized."""
    if type(stmt) is tirx.For:
        is_plain = ir.constant_int(stmt.min) == 0 and is_straight_line(stmt)
        return is_plain and int(stmt.extent) > 0 and is_straight_code(stmt.body)
    if type(stmt) is tirx.SeqStmt:
        return all(map(is_straight_code, ir.children(stmt)))
    return type(stmt) is tirx.BufferStore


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
    # TVM refuses a result that is longer than the operands together.
    total = sum(int(ir.dtype_of(vector).partition("x")[2] or 1) for vector in vectors)
    return tirx.Shuffle(
        list(vectors) * -(-len(lanes) // total), [ir.integer(lane) for lane in lanes]
    )
