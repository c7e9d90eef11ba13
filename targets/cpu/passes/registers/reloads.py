"""Makes each unrolled step of a full register tile load its operands again.

Before, where step ``k + 1`` needs five of the six values that step ``k`` has broadcast::

    for k in unrolled(3):
        for x, c in unrolled(6, 2): held[x, c] += X[x + k] * W[k, c]

After::

    for k in unrolled(3):
        for x, c in unrolled(6, 2): held[x, c] += X[x + k] * W[k, c]
        barrier()

LLVM would keep those values for the next step, and spill the tile to make room. The barrier is no
instruction.
"""

import tvm
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.ir import Expr, Loop, Stmt

from ..vectors.vector_code import perfect_nest

_BARRIER = """
define void @tilewright_barrier() {
  fence syncscope("singlethread") seq_cst
  ret void
}
"""


def with_reloads(body: Stmt, registers: int) -> Stmt:
    """Rewrites a body over flat buffers. ``registers`` is the CPU's number of vector registers."""
    unrolled = (loop for loop in ir.collect(body, tirx.For) if loop.kind == ir.UNROLLED)
    if not (crowded := {hash(loop) for loop in unrolled if _would_spill(loop, registers)}):
        return body
    barrier = tirx.Evaluate(tirx.call_extern("void", "tilewright_barrier"))

    def visit(stmt: Stmt) -> Stmt:
        if hash(stmt) not in crowded:
            return ir.map_children(stmt, visit)
        return ir.replace(stmt, body=ir.sequence([visit(stmt.body), barrier]))

    return tirx.AttrStmt("default", "pragma_import_llvm", tvm.ir.StringImm(_BARRIER), visit(body))


def _would_spill(step: Loop, registers: int) -> bool:
    """Whether a loop's iterations update one tile, and share more loads than fit beside it."""
    loops, body = perfect_nest(step.body)
    if (
        len(loops) < 2
        or type(body) is not tirx.BufferStore
        or ir.uses(body.indices, [step.loop_var])
    ):
        return False
    ranges, tile = Ranges(), [loop for loop in loops if loop.kind == ir.UNROLLED]

    def offsets(element: Expr) -> tuple[set[int], int]:
        """Returns the offsets of an access's vectors in one iteration, and its stride."""
        index, found = element.indices[0], {0}
        terms = ranges.linear(index.base if type(index) is tirx.Ramp else index).terms
        for loop in tile:
            stride = terms.get(loop.loop_var, 0)
            found = {x + n * stride for x in found for n in range(int(loop.extent))}
        return found, terms.get(step.loop_var, 0)

    loads = [x for x in ir.collect(body.value, ir.Load) if not x.source.same_as(body.buffer)]
    operands = list(map(offsets, loads))
    is_shared = any(
        stride and x + n * stride in found
        for found, stride in operands
        for x in found
        for n in range(1, int(step.extent))
    )
    return is_shared and sum(len(found) for found, _ in (offsets(body), *operands)) > registers
