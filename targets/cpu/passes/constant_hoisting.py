"""Splits off the part of a function that depends only on constants, for ``Kernel.bind``.

Before, with ``B`` constant::

    def main(A, B, C):
        B_packed = pack(B)
        C = matmul(A, B_packed)

After::

    def setup(B, B_packed):       B_packed = pack(B)
    def main(A, B, C, B_packed):  C = matmul(A, B_packed)
"""

from collections.abc import Collection
from dataclasses import dataclass

from tvm import tirx

from tilewright.primitives.core.cursor import leaf_blocks
from tilewright.primitives.core.legality import prove_equivalent
from tilewright.primitives.core.value_flow import ValueFlow
from tilewright.programs import ir
from tilewright.programs.analysis.integer_sets import TooComplexError, bounded_effort
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Func, Stmt
from tilewright.programs.lowering.block_lowering import TENSORIZED_BODY


@dataclass(frozen=True)
class HoistedFunctions:
    """The two functions that a function is split into, and the temporaries passed between them."""

    setup: Func
    """Runs once. Its parameters are the constants, then the ``buffers`` that it writes."""
    main: Func
    """Runs in each call. Its parameters are the original ones, then the ``buffers``."""
    buffers: list[Buffer]


def _keep_blocks(func: Func, blocks: Collection[str]) -> Stmt:
    """Returns the function's body with only the named leaf blocks."""
    dropped = {cursor.name for cursor in leaf_blocks(func)}.difference(blocks)

    def rule(stmt: Stmt) -> Stmt | None:
        return None if isinstance(stmt, ir.BlockRealize) and ir.name_of(stmt) in dropped else stmt

    return ir.transform(func.body.block.body, rule)


def _serialized(stmt: Stmt) -> Stmt:
    """Makes a parallel loop serial: threads that packed private panels now share one buffer."""
    is_parallel = isinstance(stmt, tirx.For) and stmt.kind in (ir.PARALLEL, ir.THREAD_BINDING)
    return ir.replace(stmt, kind=ir.SERIAL, thread_binding=None) if is_parallel else stmt


def hoist_constants(func: Func, names: Collection[str]) -> HoistedFunctions | None:
    """Splits off the blocks that depend only on the named parameters.

    Returns None if there are none, or if running them first is not proved to keep the results.
    """
    constants = [param for param in func.params if param.name in names]
    cursors, temporaries, buffers = leaf_blocks(func), set(ir.temporaries(func)), list[Buffer]()
    varying = set(func.params).difference(constants)
    hoisted: set[str] = set()
    for cursor in cursors:
        written = set(cursor.written)
        is_only_writer = sum(not written.isdisjoint(other.written) for other in cursors) == 1
        reads_constants = cursor.read and {*cursor.read} <= {*constants, *buffers, *written}
        control = [s.condition for s in cursor.path if isinstance(s, tirx.IfThenElse | tirx.While)]
        control += [loop.extent for loop in cursor.all_loops]
        varies = ir.uses(cursor.node, varying) or ir.uses(control, varying | temporaries)
        if written <= temporaries and is_only_writer and reads_constants and not varies:
            hoisted.add(cursor.name)
            buffers += cursor.written
    if not hoisted or TENSORIZED_BODY in func.attrs:
        return None
    setup = ir.with_fresh_variables(ir.transform(_keep_blocks(func, hoisted), _serialized))
    main = _keep_blocks(func, {cursor.name for cursor in cursors} - hoisted)
    try:
        with bounded_effort():
            prove_equivalent(
                ValueFlow(func), ValueFlow(ir.with_root(func, ir.sequence([setup, main])))
            )
    except (ScheduleError, TooComplexError):
        return None

    def as_func(params: list[Buffer], body: Stmt) -> Func:
        remaining = [buffer for buffer in ir.temporaries(func) if buffer not in set(buffers)]
        return ir.with_root(
            tirx.PrimFunc([*params, *buffers], func.body, attrs=func.attrs), body, remaining
        )

    return HoistedFunctions(as_func(constants, setup), as_func(list(func.params), main), buffers)
