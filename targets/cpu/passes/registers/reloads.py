"""Makes each unrolled step of a full register tile load its operands again.

Before, where step ``k + 1`` needs five of the six values that step ``k`` has broadcast::

    for k in unrolled(3):
        for x, c in unrolled(6, 2): held[x, c] += X[x + k] * W[k, c]

After::

    for k in unrolled(3):
        for x, c in unrolled(6, 2): held[x, c] += X[x + k] * W[k, c]
        barrier(X)

LLVM would keep those values for the next step, and spill the tile to make room. The barrier is no
instruction, but for all that LLVM knows, it changes the operand.
"""

import tvm
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt

from ..vectors.vector_code import perfect_nest

_BARRIER = """
define void @tilewright_barrier(ptr %operand) {
  call void asm sideeffect "", "r,~{memory}"(ptr %operand)
  ret void
}
"""


def with_reloads(body: Stmt, registers: int) -> Stmt:
    """Rewrites a body over flat buffers. ``registers`` is the CPU's number of vector registers."""
    unrolled = (loop for loop in ir.collect(body, tirx.For) if loop.kind == ir.UNROLLED)
    crowded = {hash(o): found for o in unrolled if (found := _spilling_operands(o, registers))}
    if not crowded:
        return body

    def visit(stmt: Stmt) -> Stmt:
        if hash(stmt) not in crowded:
            return ir.map_children(stmt, visit)
        addresses = (tirx.address_of(buffer[0]) for buffer in crowded[hash(stmt)])
        calls = (
            tirx.Evaluate(tirx.call_extern("void", "tilewright_barrier", x)) for x in addresses
        )
        return ir.replace(stmt, body=ir.sequence([visit(stmt.body), *calls]))

    return tirx.AttrStmt("default", "pragma_import_llvm", tvm.ir.StringImm(_BARRIER), visit(body))


def _spilling_operands(step: Loop, registers: int) -> list[Buffer]:
    """Returns the buffers whose loads the steps of one tile share, if they do not fit beside it."""
    loops, body = perfect_nest(step.body)
    if (
        len(loops) < 2
        or type(body) is not tirx.BufferStore
        or ir.uses(body.indices, [step.loop_var])
    ):
        return []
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
    if sum(len(found) for found, _ in (offsets(body), *operands)) <= registers:
        return []
    later = range(1, int(step.extent))
    return [
        element.source
        for element, (found, stride) in zip(loads, operands, strict=True)
        if element.source.scope() != "local" and stride
        if any(x + n * stride in found for x in found for n in later)
    ]
