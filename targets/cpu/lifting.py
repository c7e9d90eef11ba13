"""Moves blocks that depend on constants alone out of their loop nests, into nests of their own.

Only top-level nests run at build time. A schedule that was made before its constants were known,
as for ``Kernel.bind``, has no reason to put its packing there.

Before, with ``B`` constant::

    for j in parallel(4):
        B_packed[j] = pack(B, j)
        C[:, j] = matmul(A, B_packed[j])

After::

    for j in range(4):    B_packed[j] = pack(B, j)
    for j in parallel(4): C[:, j] = matmul(A, B_packed[j])
"""

from collections import Counter
from collections.abc import Collection

from tvm import tirx

from tilewright.primitives.core.cursor import Cursor, leaf_blocks
from tilewright.primitives.core.legality import prove_equivalent
from tilewright.primitives.core.value_flow import ValueFlow
from tilewright.programs import ir
from tilewright.programs.analysis.integer_sets import TooComplexError, bounded_effort
from tilewright.programs.analysis.outlining import outline, top_level_nests
from tilewright.programs.analysis.statements import size_variables
from tilewright.programs.constants import constant_buffers, constant_names
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Func, Stmt, Var
from tilewright.programs.keys import structural_key
from tilewright.programs.lowering.block_lowering import TENSORIZED_BODY


def _without_blocks(nest: Stmt, dropped: Collection[str]) -> Stmt | None:
    def rule(stmt: Stmt) -> Stmt | None:
        return None if isinstance(stmt, ir.BlockRealize) and ir.name_of(stmt) in dropped else stmt

    return ir.transform(nest, rule)


def _serialized(stmt: Stmt) -> Stmt:
    """Makes a parallel loop serial: threads that packed private panels now share one buffer."""
    is_parallel = isinstance(stmt, tirx.For) and stmt.kind in (ir.PARALLEL, ir.THREAD_BINDING)
    return ir.replace(stmt, kind=ir.SERIAL, thread_binding=None) if is_parallel else stmt


def _has_same_results(piece: Func, body: Stmt) -> bool:
    try:
        with bounded_effort():
            prove_equivalent(ValueFlow(piece), ValueFlow(ir.with_root(piece, body)))
    except (ScheduleError, TooComplexError):
        return False
    return True


class _Lifter:
    """Takes a function's top-level nests in order, each as a function of its own."""

    def __init__(self, func: Func) -> None:
        names, self._known = constant_names(func), constant_buffers(func)
        self._unknown: set[Var] = {param for param in func.params if param.name not in names}
        self._unknown.update(size_variables(func), set(ir.temporaries(func)) - self._known)
        writers = Counter(buffer for cursor in leaf_blocks(func) for buffer in cursor.written)
        self._written_once = {buffer for buffer in ir.temporaries(func) if writers[buffer] == 1}
        self._proofs: dict[tuple[str, tuple[bool, ...]], bool] = {}

    def _is_constant(self, cursor: Cursor, lifted: set[Buffer]) -> bool:
        control = [s.condition for s in cursor.path if isinstance(s, tirx.IfThenElse | tirx.While)]
        control += [loop.extent for loop in cursor.all_loops]
        control += [s.predicate for s in cursor.path if isinstance(s, ir.BlockRealize)]
        shapes = [buffer.shape for buffer in (*cursor.read, *cursor.written)]
        needed = ir.variables([cursor.node, shapes]) - lifted - set(cursor.written)
        return (
            bool(cursor.read)
            and self._written_once.issuperset(cursor.written)
            and self._unknown.isdisjoint(needed | ir.variables(control))
        )

    def lifted(self, piece: Func) -> Stmt:
        """Returns a piece's nest as two if that is proved to keep its results, or else as it is."""
        nest, cursors = piece.body.block.body, leaf_blocks(piece)
        buffers, names = set[Buffer](), set[str]()
        for cursor in cursors:
            if self._is_constant(cursor, buffers):
                buffers.update(cursor.written)
                names.add(cursor.name)
        others = {cursor.name for cursor in cursors} - names
        if names and others:
            first = ir.transform(_without_blocks(nest, others), _serialized)
            both = ir.sequence([ir.with_fresh_variables(first), _without_blocks(nest, names)])
            key = structural_key(piece), tuple(cursor.name in names for cursor in cursors)
            if key not in self._proofs:
                self._proofs[key] = _has_same_results(piece, both)
            if not self._proofs[key]:
                return nest
            nest = both
        self._unknown -= buffers
        return nest


def with_constant_blocks_lifted(func: Func) -> Func:
    """Returns the function with as much of its work on constants at the top level as is proved."""
    if TENSORIZED_BODY in func.attrs:
        return func
    lifter, pieces = _Lifter(func), outline(func, range(len(top_level_nests(func))))
    return ir.with_root(func, ir.sequence(map(lifter.lifted, pieces)))
