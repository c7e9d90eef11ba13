"""Turns a loop of index checks into a reduction, which writes the status once.

Before::

    for i in range(n):
        if not 0 <= Row[i] < 1000: status[0] = 1

After::

    failed[0] = 0
    for i in range(n):
        failed[0] |= not 0 <= Row[i] < 1000
    if failed[0]: status[0] = 1

LLVM leaves the first loop scalar, or makes its store a masked scatter, which is slower still.
"""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.ir import Buffer, Stmt
from tilewright.programs.lowering import llvm


def with_checks_as_reductions(body: Stmt, status: Buffer) -> Stmt:
    def rule(loop: Stmt) -> Stmt:
        if not isinstance(loop, tirx.For) or loop.kind != ir.SERIAL:
            return loop
        test, report = None, loop.body
        while isinstance(report, tirx.IfThenElse) and report.else_case is None:
            test, report = report, report.then_case
        is_report = isinstance(report, tirx.BufferStore) and report.buffer.same_as(status)
        if test is None or not is_report:
            return loop
        failed, zero = ir.new_buffer("failed", [1], "int32", "local"), ir.integer(0)
        update = tirx.BufferStore(failed, failed[0] | ir.cast(test.condition, "int32"), [0])
        return ir.sequence(
            [
                llvm.allocation(failed),
                tirx.BufferStore(failed, zero, [0]),
                ir.transform(loop, lambda stmt: update if stmt.same_as(test) else stmt),
                tirx.IfThenElse(tirx.NE(failed[0], zero), report, None),
            ]
        )

    return ir.transform(body, rule)
