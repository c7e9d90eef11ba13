"""One rank's share of some nests, as a program of its own for the CPU target."""

from collections.abc import Hashable, Mapping

from tvm import s_tir, tirx

from tilewright.programs import ir
from tilewright.programs.analysis.footprints import Footprint
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.encodings import ENCODINGS, buffers_of, tags, with_tags
from tilewright.programs.ir import Buffer, Expr, Func, Stmt, Var
from tilewright.programs.program import Program

from .global_plan import NEUTRAL_START, OWN_START, Compute
from .regions import Box, shape_of


def _indexes_a_store(block: Stmt, axis: Stmt) -> bool:
    return ir.uses([store.indices for store in ir.collect(block, tirx.BufferStore)], {axis.var})


def _shifted_block(realize: ir.Realize, spans: Mapping[Var, tuple[int, int]]) -> ir.Realize:
    """An axis that is a loop itself counts from zero too, so the block stays as plain as it was."""
    block, axes, values, moved = realize.block, [], [], {}
    shifts = {var: var + start for var, (start, _) in spans.items()}
    for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
        is_loop = (
            isinstance(value, tirx.Var) and value in spans and ir.constant_int(axis.dom.min) == 0
        )
        is_loop = is_loop and not (axis.iter_type == ir.REDUCE and _indexes_a_store(block, axis))
        if is_loop:
            start, end = spans[value]
            moved[axis.var] = axis.var + start
        axes.append(ir.new_axis(axis.var, end - start, axis.iter_type) if is_loop else axis)
        values.append(value if is_loop else ir.substitute(value, shifts))
    first = {axis.var: axis.dom.min for axis in block.iter_vars if axis.iter_type == ir.REDUCE}
    init = block.init and ir.substitute(block.init, {**moved, **first})
    block = ir.replace(block, iter_vars=axes, init=init, body=ir.substitute(block.body, moved))
    return ir.BlockRealize(values, ir.substitute(realize.predicate, shifts), block)


def _shifted(stmt: Stmt, spans: Mapping[Var, tuple[int, int]]) -> Stmt:
    if isinstance(stmt, ir.BlockRealize):
        return _shifted_block(stmt, spans)
    shifts = {var: var + start for var, (start, _) in spans.items()}
    if isinstance(stmt, tirx.For):
        stmt = ir.replace(stmt, extent=ir.substitute(stmt.extent, shifts))
    elif isinstance(stmt, tirx.IfThenElse | tirx.While):
        stmt = ir.replace(stmt, condition=ir.substitute(stmt.condition, shifts))
    return ir.map_children(stmt, lambda child: _shifted(child, spans))


def _stretch_of(nest: Footprint, ranges: Box, start: int) -> Stmt:
    def restart(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, ir.BlockRealize) or nest.update is None or start == OWN_START:
            return stmt
        neutral = ir.replace(stmt.block.body, value=nest.update.identity)
        return ir.replace_block(stmt, init=neutral if start == NEUTRAL_START else None)

    spans = {
        loop.loop_var: span
        for loop, span, extent in zip(nest.loops, ranges, nest.extents, strict=True)
        if span != (0, extent)
    }
    body = _shifted(ir.transform(nest.loops[-1].body if nest.loops else nest.stmt, restart), spans)
    for loop, size in reversed(list(zip(nest.loops, shape_of(ranges), strict=True))):
        extent = ir.cast(size, ir.dtype_of(loop.loop_var))
        body = ir.replace(loop, extent=extent, body=body, annotations={})
    return body


def _boxed(body: Stmt, buffer: Buffer, box: Box) -> tuple[Stmt, Buffer]:
    local = ir.new_buffer(buffer.name, shape_of(box), ir.dtype_of(buffer), buffer.scope())

    def shift(index: Expr, start: int) -> Expr:
        wide = index if ir.dtype_of(index) == "int32" else ir.cast(index, "int64")
        return Ranges().simplify(wide - start) if start else index

    def move(indices: list[Expr]) -> list[Expr]:
        return [
            shift(i, start)
            for i, (start, _) in zip(indices or [ir.cast(0, "int32")], box, strict=True)
        ]

    return ir.redirect(body, buffer, local, move), local


def share_of(func: Func, compute: Compute, rank: int) -> Program:
    """It takes the computation's slots that the rank has, in their order, and then any scalars."""
    pairs = zip(compute.nests, compute.ranges, strict=True)
    start = int(compute.starts[rank])
    body = ir.sequence(_stretch_of(n, r[rank], start) for n, r in pairs if r.exist[rank])
    buffers, local = {str(buffer.name): buffer for buffer in buffers_of(func)}, {}
    for name, slot in {**compute.slots, **compute.scratch}.items():
        if slot.boxes.exist[rank]:
            body, local[name] = _boxed(body, buffers[name], slot.boxes[rank])
    params = [local[name] for name in compute.slots if name in local]
    params += [param for param in func.params if not tirx.is_buffer_var(param)]
    scratch = [local[name] for name in compute.scratch if name in local]

    def refresh(stmt: Stmt) -> Stmt:
        is_block = isinstance(stmt, ir.BlockRealize)
        return ir.replace(stmt, block=ir.with_regions(stmt.block)) if is_block else stmt

    root = s_tir.SBlock([], [], [], "root", ir.transform(body, refresh), None, scratch)
    share = tirx.PrimFunc(params, ir.BlockRealize([], True, root))
    share = share.with_attr({"global_symbol": "main", "s_tir": True, "tirx.noalias": True})
    name = "_".join(nest.block for nest in compute.nests[:3])
    return Program(with_tags(share, ENCODINGS, tags(func, ENCODINGS)), name)


def likeness(compute: Compute, rank: int) -> Hashable:
    """Equal for ranks and panels whose shares are the same program, which saves making each."""
    slots, parts = {**compute.slots, **compute.scratch}, list[Hashable]()
    for nest, ranges in zip(compute.nests, compute.ranges, strict=True):
        low = ranges.low[rank]
        parts += [id(nest), shape_of(ranges[rank]), None if nest.is_uniform else low.tobytes()]
        for name, use in nest.uses.items():
            boxes = slots[name].boxes
            offsets = [(reach.steps @ low - boxes.low[rank]).tobytes() for reach in use.reaches]
            parts += [shape_of(boxes[rank]), *offsets]
    return (int(compute.starts[rank]), *parts)
