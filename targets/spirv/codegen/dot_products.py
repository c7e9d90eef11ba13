"""Emitting four terms of a sum of 8-bit products as one instruction.

It takes a vectorized loop of four iterations, over aligned neighbours in both operands::

    for k in vectorized(4): C[i, j] += int32(A[i, 4 * n + k]) * int32(B[j, 4 * n + k])
"""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.ir import Expr, Stmt

from .cooperative_matrices import multiplied_loads
from .expressions import ExpressionEmitter, is_contiguous
from .memory import LANES, ArrayBuffer
from .module import EmitCode
from .opcodes import Capability, Op
from .values import Value

DOT_FEATURES = frozenset(("integer_dot_product", "int8"))
_PACKED_4X8 = 0


def byte_factors(store: Stmt) -> list[Expr] | None:
    """Return the two 8-bit loads of a 32-bit ``C += A * B``, a signed one first, or None."""
    loads = multiplied_loads(store)
    if loads is None or ir.dtype_of(store.buffer) not in ("int32", "uint32"):
        return None
    is_narrow = all(ir.dtype_of(load) in ("int8", "uint8") for load in loads)
    return sorted(loads, key=ir.dtype_of) if is_narrow else None


def dot_operands(loop: Stmt, ranges: Ranges) -> list[Expr] | None:
    """Return the loads of a loop that is one dot product, or None if it is not."""
    if not isinstance(loop, tirx.For) or loop.kind != ir.VECTORIZED:
        return None
    if ir.constant_int(loop.extent) != LANES or (loads := byte_factors(loop.body)) is None:
        return None
    are_words = all(is_contiguous(ranges.linear(x.indices[0]), [loop.loop_var]) for x in loads)
    return loads if are_words and not ir.uses(loop.body.indices, {loop.loop_var}) else None


def translate_dot_product(
    loop: Stmt, expressions: ExpressionEmitter, may_go_unused: bool
) -> EmitCode | None:
    """Return a closure that emits a loop as a dot product, or None if it is not one."""
    module, ranges, store = expressions.module, expressions.ranges, loop.body
    loads = dot_operands(loop, ranges) or []
    arrays = [expressions.memory[load.source] for load in loads]
    bytewise = [x for x in arrays if isinstance(x, ArrayBuffer) and x.holds_words]
    if len(bytewise) != 2:
        return None
    module.capabilities |= {Capability.DotProduct, Capability.DotProductPacked, Capability.Int8}
    forms = [ranges.linear(load.indices[0]) for load in loads]
    indices, at = list(map(expressions.index, forms)), ranges.linear(store.indices[0])
    clamps = [may_go_unused and expressions.may_overrun(load) for load in loads]
    memory, position, dtype = (
        expressions.memory[store.buffer],
        expressions.index(at),
        ir.dtype_of(store.buffer),
    )
    signed = sum(ir.dtype_of(load) == "int8" for load in loads)
    op, kind = (Op.UDot, Op.SUDot, Op.SDot)[signed], "int32" if signed else "uint32"

    def run() -> None:
        expressions.slot(loop.loop_var)[0] = 0
        words = [x.load_word(i(), c) for x, i, c in zip(bytewise, indices, clamps, strict=True)]
        terms = Value(module, module.pure(op, module.scalar(kind), *words, _PACKED_4X8), kind)
        memory.store(position(), [memory.load(position(), False, False) + terms.bitcast(dtype)])

    return run
