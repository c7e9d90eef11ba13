"""Reading and writing vector code over flat buffers, for the passes that pick instructions."""

from collections.abc import Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt


def perfect_nest(stmt: Stmt) -> tuple[list[Loop], Stmt]:
    loops = []
    while isinstance(stmt, tirx.For):
        loops.append(stmt)
        stmt = stmt.body
    return loops, stmt


def run_of(start: Linear, count: int) -> list[Expr]:
    """The index of some neighbouring cells."""
    first = start.expr()
    return [first if count == 1 else tirx.Ramp(first, ir.cast(1, ir.dtype_of(first)), count)]


def load(buffer: Buffer, start: Linear, count: int) -> Expr:
    return tirx.BufferLoad(buffer, run_of(start, count))


def shuffle(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    """Lanes of some vectors, which are numbered as if they were one."""
    return tirx.Shuffle(list(vectors), [tirx.const(lane, "int32") for lane in lanes])
