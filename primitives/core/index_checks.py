"""Keeping the run-time checks of indices that come from data or from a scalar argument.

Targets check the accesses of the scheduled function. So that a call fails for the same data under
every schedule, a step must not drop such an access, add one, or widen the range that it accepts.
"""

from collections.abc import Collection, Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.declarations import params_of
from tilewright.programs.analysis.integer_sets import union
from tilewright.programs.analysis.nests import nests_using
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Expr, Func, LoadOrStore

from .cursor import Cursor, find_block
from .data_expressions import IndexArithmetic
from .value_flow import ValueFlow


def checked_accesses(func: Func, node: ir.Tree) -> list[LoadOrStore]:
    """Returns the loads and stores in a part of a function that have an index from data."""
    arithmetic = IndexArithmetic(func)
    return [access for access in ir.accesses(node) if arithmetic.uses_data(access.indices)]


def has_checked_accesses(func: Func, buffer: Buffer) -> bool:
    """Whether any access of a buffer has an index from data."""
    nests = [nest.stmt for nest in nests_using(func, [buffer])]
    return bool(checked_accesses(func, ir.accesses(nests, buffer)))


def in_range(arithmetic: IndexArithmetic, access: LoadOrStore) -> Expr | None:
    """Returns the condition that an access's indices from data are in range, if it has any."""
    tests = []
    for index, size in zip(access.indices, ir.buffer_of(access).shape, strict=True):
        if arithmetic.uses_data(index):
            dtype = ir.dtype_of(index) if ir.dtype_of(index).endswith(("32", "64")) else "int32"
            zero, at, end = (ir.cast(number, dtype) for number in (0, index, size))
            tests += [tirx.LE(zero, at), tirx.LT(at, end)]
    return ir.all_of(tests) if tests else None


def _data_controls(block: Cursor) -> int:
    """Counts the conditions and the loops around a block that depend on data."""
    arithmetic, controls = IndexArithmetic(block.func), list[Expr]()
    for stmt in block.path:
        if isinstance(stmt, ir.BlockRealize):
            controls += ir.conjuncts(stmt.predicate)
        elif isinstance(stmt, tirx.IfThenElse | tirx.While):
            controls += ir.conjuncts(stmt.condition)
        elif isinstance(stmt, tirx.For):
            controls.append(stmt.extent)
    return sum(map(arithmetic.uses_data, controls))


def depends_on_data(block: Cursor) -> bool:
    """Whether data decides if a block runs, or where it stores."""
    indices = [store.indices for store in block.stores]
    return bool(_data_controls(block)) or IndexArithmetic(block.func).uses_data(indices)


def check_data_accesses_kept(
    before: ValueFlow, after: ValueFlow, funcs: tuple[Func, Func], skipped: Collection[str]
) -> None:
    """Refuse a step that changes what data steers, which integer sets only over-approximate.

    The flows may be of parts of ``funcs``, which alone show whether a scalar is a size or data.
    The instances of the ``skipped`` blocks have changed their meaning, and are not compared.
    """
    has_scalars = bool(params_of(funcs[0]).scalars)
    for name, old in before.statements.items():
        new = after.statements.get(name)
        is_exact = not has_scalars and all(a.is_exact for a in (old.write, *old.reads))
        if new is None or is_exact or (new.constraints, new.reads) == (old.constraints, old.reads):
            continue
        blocks = [find_block(func, old.block) for func in funcs]
        if not old.write.is_exact and len({_data_controls(b) for b in blocks if b}) > 1:
            raise ScheduleError(
                f'would change the conditions on data under which "{old.block}" runs.'
            )
        checked = [] if old.block in skipped else checked_accesses(funcs[0], old.store)
        if checked and not before.instances(name).is_equal(after.instances(name)):
            raise ScheduleError(
                f'would change which instances of "{old.block}" run, and each checks an index '
                f"into {ir.buffer_of(checked[0]).name} that comes from data."
            )


def inlining_skips_checks(flow: ValueFlow, producer: Cursor, readers: Sequence[Cursor]) -> bool:
    """Whether a producer has an index from data, and its readers may not need all its elements."""
    if not checked_accesses(producer.func, producer.block.body):
        return False
    buffer, names = producer.written[0], {reader.name for reader in readers}
    written, read = union([]).range(), union([]).range()
    for statement in flow.statements.values():
        loads = [r for r in statement.reads if r.is_exact and r.buffer.same_as(buffer)]
        if statement.block == producer.name:
            written = written.union(flow.dataflow.elements(statement, [statement.write]).range())
        elif loads and statement.block in names:
            read = read.union(flow.dataflow.elements(statement, loads).range())
    return not written.is_subset(read)


def is_conditional(block: Cursor, access: LoadOrStore) -> bool:
    """Whether an instance of a block may skip one of its accesses."""
    lazy = ir.collect(block.block, (ir.Call, tirx.Select, tirx.And, tirx.Or))
    sides = [
        side
        for expr in lazy
        if not isinstance(expr, ir.Call) or ir.select_operands(expr)
        for side in ir.operands(expr)[1:]
    ]
    branches = ir.collect(block.block, (tirx.IfThenElse, tirx.While, tirx.For))
    skippable = [*sides, *(child for stmt in branches for child in ir.children(stmt))]
    return bool(ir.accesses(skippable, ir.buffer_of(access))) or _data_controls(block) > 0


def check_copyable(block: Cursor, access: LoadOrStore) -> None:
    """Refuse to move an access into a copy, where it would be checked even if it is not needed."""
    if IndexArithmetic(block.func).uses_data(access.indices) and is_conditional(block, access):
        raise ScheduleError(
            f"would always use an index from data into {ir.buffer_of(access).name}, which "
            f'"{block.name}" uses only under a condition. Try cache_read.'
        )
