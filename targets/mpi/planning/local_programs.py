"""Builds a local program: one rank's part of some nests, as a program for the CPU target.

Loops and buffers shrink to the rank's regions, and count from zero. Before::

    for i in range(8): Y[i] = X[i] + i

After, on the second of two ranks, whose ``X`` and ``Y`` hold the elements 4 to 7::

    for i in range(4): Y[i] = X[i] + (i + 4)
"""

from collections.abc import Hashable, Mapping

from tvm import s_tir, tirx

from tilewright.programs import ir
from tilewright.programs.analysis.footprints import Footprint
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.encodings import ENCODINGS, buffers_of, tags, with_tags
from tilewright.programs.ir import Buffer, Expr, Func, Stmt, Var
from tilewright.programs.program import Program
from tilewright.programs.regions import Region, shape_of

from .global_plan import FROM_IDENTITY, FROM_INIT, Compute

USE_TUNED_SCHEDULES = "tuned_shares"
"""A block annotation: local programs take recorded CPU schedules, whatever steps were applied."""


def _indexes_a_store(block: ir.SBlock, axis: ir.IterVar) -> bool:
    return ir.uses([store.indices for store in ir.collect(block, tirx.BufferStore)], {axis.var})


def _shift_block(realize: ir.Realize, spans: Mapping[Var, tuple[int, int]]) -> ir.Realize:
    """Adds each loop's start to the uses of its variable in a block.

    An axis that is bound directly to a loop counts from zero too, and the start moves into the
    body. The bindings thus stay trivial, as in the program written at the smaller size.
    """
    block, axes, values, shifted = realize.block, [], [], {}
    shifts = {var: var + start for var, (start, _) in spans.items()}
    for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
        is_from_zero = ir.constant_int(axis.dom.min) == 0
        is_loop = isinstance(value, tirx.Var) and value in spans and is_from_zero
        is_loop = is_loop and not (axis.iter_type == ir.REDUCE and _indexes_a_store(block, axis))
        if is_loop:
            start, end = spans[value]
            shifted[axis.var] = axis.var + start
        axes.append(ir.new_axis(axis.var, end - start, axis.iter_type) if is_loop else axis)
        values.append(value if is_loop else ir.substitute(value, shifts))
    first = {axis.var: axis.dom.min for axis in block.iter_vars if axis.iter_type == ir.REDUCE}
    init = block.init and ir.substitute(block.init, {**shifted, **first})
    block = ir.replace(block, iter_vars=axes, init=init, body=ir.substitute(block.body, shifted))
    return ir.BlockRealize(values, ir.substitute(realize.predicate, shifts), block)


def _shift_loops(stmt: Stmt, spans: Mapping[Var, tuple[int, int]]) -> Stmt:
    """Adds each loop's start to the uses of its variable, so that the loop can count from zero."""
    if isinstance(stmt, ir.BlockRealize):
        return _shift_block(stmt, spans)
    shifts = {var: var + start for var, (start, _) in spans.items()}
    if isinstance(stmt, tirx.For):
        stmt = ir.replace(stmt, extent=ir.substitute(stmt.extent, shifts))
    elif isinstance(stmt, tirx.IfThenElse | tirx.While):
        stmt = ir.replace(stmt, condition=ir.substitute(stmt.condition, shifts))
    return ir.map_children(stmt, lambda child: _shift_loops(child, spans))


def _restrict_nest(nest: Footprint, ranges: Region, start: int) -> Stmt:
    """Returns the nest with its outer loops cut to ``ranges``, and the ``init`` for ``start``."""

    def set_init(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, ir.BlockRealize) or nest.update is None or start == FROM_INIT:
            return stmt
        identity_store = ir.replace(stmt.block.body, value=nest.update.identity)
        return ir.replace_block(stmt, init=identity_store if start == FROM_IDENTITY else None)

    spans = {
        loop.loop_var: span
        for loop, span, extent in zip(nest.loops, ranges, nest.extents, strict=True)
        if span != (0, extent)
    }
    body = ir.transform(nest.loops[-1].body if nest.loops else nest.stmt, set_init)
    body = _shift_loops(body, spans)
    for loop, size in reversed(list(zip(nest.loops, shape_of(ranges), strict=True))):
        extent = ir.cast(size, ir.dtype_of(loop.loop_var))
        body = ir.replace(loop, extent=extent, body=body, annotations={})
    return body


def _restrict_buffer(
    body: Stmt, buffer: Buffer, region: Region, scalars: set[Var]
) -> tuple[Stmt, Buffer]:
    """Replaces a buffer by one that holds only a region. Returns the new body and buffer."""
    local = ir.new_buffer(buffer.name, shape_of(region), ir.dtype_of(buffer), buffer.scope())

    def shift(index: Expr, start: int) -> Expr:
        if not start:
            return index
        wide = index if ir.dtype_of(index) == "int32" else ir.cast(index, "int64")
        shifted = tirx.Sub(wide, ir.cast(start, ir.dtype_of(wide)))
        # Simplifying assumes that nothing wraps, which data and scalars may make untrue.
        is_from_data = ir.collect(index, ir.Load) or ir.uses(index, scalars)
        return shifted if is_from_data else Ranges().simplify(shifted)

    def shift_all(indices: list[Expr]) -> list[Expr]:
        pairs = zip(indices or [ir.cast(0, "int32")], region, strict=True)
        return [shift(index, start) for index, (start, _) in pairs]

    return ir.redirect(body, buffer, local, shift_all), local


def local_program(func: Func, compute: Compute, rank: int) -> Program:
    """Returns the program that a rank runs for a ``Compute``.

    Its parameters are the arrays that are not empty on this rank, in order, and then any scalars.
    """
    start = int(compute.starts[rank])
    body = ir.sequence(_restrict_nest(*member, start) for member in compute.on_rank(rank))
    buffers, local = {str(buffer.name): buffer for buffer in buffers_of(func)}, {}
    scalars = [param for param in func.params if not tirx.is_buffer_var(param)]
    for name, array in {**compute.arrays, **compute.scratch}.items():
        if array.regions.nonempty[rank]:
            body, local[name] = _restrict_buffer(
                body, buffers[name], array.regions[rank], set(scalars)
            )
    # A buffer with no elements is on no rank. A local one stands in, so that indices are checked.
    used = dict.fromkeys(map(ir.buffer_of, ir.accesses(body)))
    empty = [b for b in used if str(b.name) not in local and 0 in map(ir.constant_int, b.shape)]
    params = [local[name] for name in compute.arrays if name in local] + scalars
    scratch = [local[name] for name in compute.scratch if name in local] + empty

    def refresh_regions(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, ir.BlockRealize):
            return stmt
        kept = {k: v for k, v in stmt.block.annotations.items() if k != USE_TUNED_SCHEDULES}
        return ir.replace(stmt, block=ir.with_regions(ir.replace(stmt.block, annotations=kept)))

    root = s_tir.SBlock([], [], [], "root", ir.transform(body, refresh_regions), None, scratch)
    result = tirx.PrimFunc(params, ir.BlockRealize([], True, root)).with_attr(
        {"global_symbol": "main", "s_tir": True, "tirx.noalias": True}
    )
    name = "_".join(nest.block for nest, _ in compute.nests[:3])
    return Program(with_tags(result, ENCODINGS, tags(func, ENCODINGS)), name)


def local_program_key(compute: Compute, rank: int) -> Hashable:
    """Returns a key that is equal for ranks and panels that have the same local program.

    The key is much cheaper to compute than the program, which is then built only once.
    """
    arrays, parts = {**compute.arrays, **compute.scratch}, list[Hashable]()
    for nest, ranges in compute.nests:
        low = ranges.low[rank]
        parts += [
            id(nest),
            shape_of(ranges[rank]),
            None if nest.is_shift_invariant else low.tobytes(),
        ]
        for name, use in nest.uses.items():
            regions = arrays[name].regions
            offsets = [
                (access.strides @ low - regions.low[rank]).tobytes() for access in use.accesses
            ]
            parts += [shape_of(regions[rank]), *offsets]
    return (int(compute.starts[rank]), *parts)
