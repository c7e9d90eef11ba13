"""Putting tensor intrinsics in the place of the blocks that they stand for.

A schedule keeps each tensorized block's own loops, which can be analysed, under an annotation.
"""

import tvm
from tvm import s_tir

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError, last_line
from tilewright.programs.ir import Func
from tilewright.programs.lowering.block_lowering import IMPLEMENTATION

from .core import tvm_bridge
from .core.cursor import find_block

INTRINSIC = "tilewright.intrinsic"


def with_intrinsics(func: Func) -> Func:
    for realize in ir.blocks_in(func.body):
        if INTRINSIC in realize.block.annotations:
            name, intrinsic = ir.name_of(realize), str(realize.block.annotations[INTRINSIC])
            try:
                func = tvm_bridge.run(func, "tensorize", find_block(func, name), intrinsic)[0]
            except ScheduleError as error:
                raise ScheduleError(
                    f'needs "{name}" to match the intrinsic {intrinsic}, which {error}'
                ) from None
    return func


def for_targets(func: Func) -> Func:
    """The function, carrying the code of its intrinsics so that another process can compile it."""
    tensorized = with_intrinsics(func)
    if tensorized.same_as(func):
        return func
    try:
        plain = s_tir.transform.LowerMatchBuffer()(tvm.IRModule({"main": tensorized}))["main"]
    except (RuntimeError, ValueError) as error:
        cause = last_line(error).rpartition("is false: ")[2]
        raise ScheduleError(
            f"would give an intrinsic buffers that it does not accept: {cause}"
        ) from None
    return func.with_attr(IMPLEMENTATION, plain.body)
