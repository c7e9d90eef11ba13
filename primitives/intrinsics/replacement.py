"""Replacing tensorized blocks by their tensor intrinsics.

``tensorize`` only annotates a block. The schedule keeps the block's own loops, because proofs can
analyze those and cannot analyze an intrinsic. The replacement is made for printing and compiling.
"""

from collections.abc import Sequence

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import TensorIntrin

from tilewright.programs import ir
from tilewright.programs.errors import ScheduleError, last_line
from tilewright.programs.ir import Func
from tilewright.programs.lowering.block_lowering import TENSORIZED_BODY

from ..core import tvm_bridge
from ..core.cursor import Cursor, find_again, find_block
from .matching import IntrinsicMatch, OperandWindow, match_description, mismatch

INTRINSIC = "tilewright.intrinsic"
"""The annotation of a tensorized block: the name of its intrinsic."""


def _window(operand: OperandWindow, spans: Sequence[tvm.ir.Range]) -> tvm.ir.TensorRegion:
    """Returns the region of a block's buffer that a description's parameter stands for."""
    sizes = [1] * (len(operand.start) - len(spans)) + [span.extent for span in spans]
    ranges = [
        tvm.ir.Range.from_min_extent(at, ir.cast(size, ir.dtype_of(at)))
        for at, size in zip(operand.start, sizes, strict=True)
    ]
    return tirx.BufferRegion(operand.buffer, ranges)


def _replaced(block: Cursor, intrinsic: TensorIntrin, match: IntrinsicMatch) -> Func:
    """Returns the function with an implementation in the place of a block's body.

    TVM binds the implementation's buffers, but only for a block that is spelled exactly like the
    description. So it is shown both with their regions and with one trivial store for a body.
    """
    root = intrinsic.desc.body.block
    reads, writes = (
        [_window(match.operands[own.source], own.region) for own in regions]
        for regions in (root.reads, root.writes)
    )
    theirs, ours = (
        tirx.BufferStore(region.source, value, [span.min for span in region.region])
        for region in (root.writes[0], writes[0])
        for value in [tirx.const(0, ir.dtype_of(region.source))]
    )
    description = intrinsic.desc.with_body(ir.replace_block(intrinsic.desc.body, body=theirs))
    node = ir.replace_block(block.node, body=ours, reads=reads, writes=writes)
    # TVM fails an internal check on a block that has axes and is in no loop, so it gets one.
    unit = tirx.Var("unit", "int32")
    block = find_again(block.replaced_by(ir.loop(unit, 1, node)), block)
    name = f"{INTRINSIC}.{block.block.annotations[INTRINSIC]}"
    TensorIntrin.register(name, description, intrinsic.impl, override=True)
    func, _ = tvm_bridge.run_in_plain_sight(block.func, "tensorize", block, name)
    return func.with_body(
        ir.rewrite(func.body, tirx.For, lambda o: o.body if o.loop_var.same_as(unit) else o)
    )


def with_intrinsics(func: Func) -> Func:
    """Returns the function with each annotated block replaced, and refuses one that differs."""
    original = func
    for realize in ir.blocks_in(func.body):
        if INTRINSIC not in realize.block.annotations:
            continue
        name, intrinsic = ir.name_of(realize), str(realize.block.annotations[INTRINSIC])
        before, block = find_block(original, name), find_block(func, name)
        if before is None or block is None:
            raise ScheduleError(f'would put the tensorized "{name}" inside another such block.')
        description = TensorIntrin.get(intrinsic).desc
        if (match := match_description(before, intrinsic, description)).loop_order:
            raise mismatch(before, intrinsic, description, "the orders of their loops differ.")
        func = _replaced(block, TensorIntrin.get(intrinsic), match)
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
