"""Replacing tensorized blocks by their tensor intrinsics.

``tensorize`` only annotates a block. The schedule keeps the block's own loops, because proofs can
analyze those and cannot analyze an intrinsic. The replacement is made for printing and compiling.
"""

import tvm
from tvm import s_tir, tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import ScheduleError, last_line
from tilewright.programs.ir import Func
from tilewright.programs.lowering.block_lowering import TENSORIZED_BODY

from ..core import tvm_bridge
from ..core.cursor import Cursor, find_again, find_block

INTRINSIC = "tilewright.intrinsic"
"""The annotation of a tensorized block: the name of its intrinsic."""


def _simplified(block: Cursor | None) -> Cursor:
    """Returns a block in the form to which TVM brings a description before it compares the two.

    This arithmetic never runs, since the intrinsic replaces it.
    """
    assert block is not None
    simplify = Ranges().analyzer.simplify
    node = ir.rewrite(
        block.node, tirx.BufferStore, lambda s: ir.replace(s, value=simplify(s.value))
    )
    return find_again(block.replaced_by(node), block)


def with_intrinsics(func: Func) -> Func:
    """Returns the function with each annotated block replaced, and refuses one that differs."""
    for realize in ir.blocks_in(func.body):
        if INTRINSIC in realize.block.annotations:
            name, intrinsic = ir.name_of(realize), str(realize.block.annotations[INTRINSIC])
            try:
                block = _simplified(find_block(func, name))
                func = tvm_bridge.run_in_plain_sight(block.func, "tensorize", block, intrinsic)[0]
            except ScheduleError as error:
                raise ScheduleError(
                    f'needs "{name}" to match the intrinsic {intrinsic}, which {error}'
                ) from None
    return func


def with_intrinsic_code(func: Func) -> Func:
    """Returns the function with its tensorized body attached as an attribute, if it has one.

    Intrinsics are registered in one process only, and this lets another process compile them.
    """
    tensorized = with_intrinsics(func)
    if tensorized.same_as(func):
        return func
    try:
        plain = s_tir.transform.LowerMatchBuffer()(tvm.IRModule({"main": tensorized}))["main"]
    except (RuntimeError, ValueError) as error:
        cause = last_line(error).rpartition("is false: ")[2]
        raise ScheduleError(
            f"would pass an intrinsic buffers that it does not accept: {cause}"
        ) from None
    return func.with_attr(TENSORIZED_BODY, plain.body)
